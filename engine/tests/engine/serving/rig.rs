use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder, Response};
use serde_json::{Value, json};
use strata_engine::synth::Synthesis;

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";

pub static TINY: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("serving-tiny.gguf");
    // Other test processes write the same bytes there.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let own = folder.path().join("serving-tiny.gguf");
    Synthesis::new("tiny-granitemoe").write(&own).unwrap();
    std::fs::rename(own, &path).unwrap();
    path
});

/// The binary on the tiny model and the reference back end; later flags override these.
pub fn strata(subcommand: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_strata"));
    command.args([subcommand, "--backend=reference", "--max-context=512", "--model"]).arg(&*TINY).stdin(Stdio::null());
    command
}

pub struct Server {
    pub process: Child,
    pub address: String,
    /// The log up to the line that says that it listens.
    pub log: String,
    client: Client,
}

impl Server {
    pub fn start(flags: &[&str]) -> Self {
        Self::of(strata("serve").args(flags))
    }

    pub fn of(command: &mut Command) -> Self {
        let (server, mut stderr) = Self::with_unread_log(command);
        std::thread::spawn(move || std::io::copy(&mut stderr, &mut std::io::sink()));
        server
    }

    /// The server, and its log after the line that says that it listens.
    #[allow(deprecated, reason = "the client needs some TLS provider, though it only speaks plain HTTP here")]
    pub fn with_unread_log(command: &mut Command) -> (Self, BufReader<ChildStderr>) {
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder().no_proxy().timeout(Duration::from_secs(300)).build().unwrap();
        let mut process = command.arg("--port=0").stderr(Stdio::piped()).spawn().unwrap();
        let mut stderr = BufReader::new(process.stderr.take().unwrap());
        let mut server = Self { process, address: String::new(), log: String::new(), client };
        while !server.log.contains("listening on") {
            assert!(stderr.read_line(&mut server.log).unwrap() > 0, "the server exited:\n{}", server.log);
        }
        server.address = server.log.trim_end().rsplit("http://").next().unwrap().into();
        (server, stderr)
    }

    #[cfg(unix)]
    pub fn terminate(&self) {
        let signal = format!("kill -TERM {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &signal]).status().unwrap().success());
    }

    pub fn request(&self, method: Method, route: &str) -> RequestBuilder {
        self.client.request(method, format!("http://{}{route}", self.address))
    }

    pub fn get(&self, route: &str) -> Response {
        self.request(Method::GET, route).send().unwrap()
    }

    pub fn post(&self, route: &str, body: &Value) -> Response {
        self.request(Method::POST, route).json(body).send().unwrap()
    }

    #[track_caller]
    pub fn ask(&self, route: &str, body: &Value) -> Value {
        let response = self.post(route, body);
        let (status, reply) = (response.status(), response.json().unwrap());
        assert_eq!(status, 200, "{reply}");
        reply
    }

    pub fn stream(&self, route: &str, body: &Value) -> Vec<Value> {
        chunks(&self.post(route, &with(body, json!({"stream": true}))).text().unwrap())
    }

    /// Sends a request and reads nothing. Dropping the socket hangs up.
    pub fn open(&self, route: &str, body: &Value) -> TcpStream {
        let (mut socket, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        let request =
            format!("POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        socket.write_all(request.as_bytes()).unwrap();
        socket
    }

    pub fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").text().unwrap();
        text.lines().find_map(|line| line.strip_prefix(&format!("strata_{name} "))).unwrap().parse().unwrap()
    }

    #[track_caller]
    pub fn wait_for(&self, metric: &str, value: f64) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while self.metric(metric) != value {
            assert!(Instant::now() < deadline, "{metric} never became {value}");
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The chunks of a stream that ended well.
pub fn chunks(stream: &str) -> Vec<Value> {
    let mut events: Vec<&str> = stream.lines().filter_map(|line| line.strip_prefix("data: ")).collect();
    assert_eq!(events.pop(), Some("[DONE]"), "{stream}");
    events.into_iter().map(|data| serde_json::from_str(data).unwrap()).collect()
}

/// The strings at `pointer` in each chunk, joined.
pub fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
}

pub fn with(body: &Value, more: Value) -> Value {
    body.as_object().unwrap().iter().chain(more.as_object().unwrap()).map(|(k, v)| (k.clone(), v.clone())).collect()
}

pub fn fixture(name: &str) -> Value {
    let path = format!("{}/tests/fixtures/chat/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn question(text: &str) -> Value {
    json!({"messages": [{"role": "user", "content": text}], "max_tokens": 12, "seed": 1, "ignore_eos": true})
}

#[track_caller]
pub fn wait_until(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(20));
    }
}
