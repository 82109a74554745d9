use std::process::Output;

use serde_json::{Value, json};

use super::rig::{CHAT, Server, TEXT, question, strata, with};

const LONG_CONTEXT: &str = "--max-context=32768";

/// A reply that takes minutes.
fn endless(stream: bool) -> Value {
    json!({"prompt": [1], "ignore_eos": true, "stream": stream})
}

#[track_caller]
fn only_error_line(output: Output) -> String {
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && log.starts_with("error: ") && log.lines().count() == 1, "{log}");
    log
}

#[test]
fn a_port_in_use_is_found_before_the_model_is_opened() {
    let holder = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port().to_string();
    let line = only_error_line(strata("serve").args(["--port", &port, "--model=missing.gguf"]).output().unwrap());
    assert!(line.contains(&format!("port {port}")), "{line}");
    let line = only_error_line(strata("serve").args(["--port=0", "--model=missing.gguf"]).output().unwrap());
    assert!(line.contains("missing.gguf"), "{line}");
}

#[test]
fn a_full_queue_gets_a_429_and_hang_ups_free_their_places() {
    let server = Server::start(&[LONG_CONTEXT, "--batch=2", "--queue=1"]);
    let running = [true, false].map(|stream| server.open(TEXT, &endless(stream)));
    server.wait_for("requests_running", 2.0);
    let waiting = server.open(TEXT, &endless(false));
    server.wait_for("requests_waiting", 1.0);
    let refused = server.post(CHAT, &question("Hi"));
    assert!(refused.status() == 429 && refused.headers().contains_key("retry-after"));

    drop(waiting);
    server.wait_for("requests_waiting", 0.0);
    drop(running);
    server.wait_for("requests_cancelled_total", 2.0);
    server.ask(CHAT, &question("Hi"));
}

#[cfg(unix)]
#[test]
fn sigterm_lets_a_reply_finish_but_not_for_ever() {
    let mut server = Server::start(&["--drain-seconds=300"]);
    let stream = server.post(TEXT, &with(&endless(true), json!({"max_tokens": 400})));
    server.terminate();
    assert_eq!(super::rig::chunks(&stream.text().unwrap()).last().unwrap()["usage"]["completion_tokens"], 400);
    assert!(server.process.wait().unwrap().success());

    let mut server = Server::start(&[LONG_CONTEXT, "--drain-seconds=0"]);
    let stream = server.post(TEXT, &endless(true));
    server.terminate();
    assert!(stream.text().is_err());
    assert!(server.process.wait().unwrap().success());
}

/// Serves requests until their lines are over `bytes` of log.
#[cfg(unix)]
fn fill_log(server: &Server, bytes: usize) -> usize {
    let count = bytes / "prompt of 1 tokens, 0 cached; read [1] at 1.0 tok/s (prompt-gemm f32, fused-experts on)".len();
    (0..count).for_each(|_| drop(server.ask(TEXT, &json!({"prompt": [1], "max_tokens": 1}))));
    count
}

#[cfg(unix)]
#[test]
fn a_log_that_nobody_reads_stops_neither_replies_nor_the_exit() {
    let (mut server, _unread) = Server::with_unread_log(&mut strata("serve"));
    fill_log(&server, 80 << 10);
    server.terminate();
    assert!(server.process.wait().unwrap().success());
}

#[cfg(unix)]
#[test]
fn a_changed_model_ends_the_server_with_its_name_and_a_late_reader_gets_the_whole_log() {
    use super::rig::TINY;
    use strata_engine::synth::Synthesis;

    let scratch = tempfile::tempdir().unwrap();
    let [model, other] = ["model.gguf", "other.gguf"].map(|name| scratch.path().join(name));
    Synthesis { seed: 2, ..Synthesis::new("tiny-granitemoe") }.write(&other).unwrap();
    for (log_bytes, contents) in [(80 << 10, std::fs::read(other).unwrap()), (0, Vec::new())] {
        std::fs::copy(&*TINY, &model).unwrap();
        let (mut server, log) = Server::with_unread_log(strata("serve").arg("--model").arg(&model));
        let requests = fill_log(&server, log_bytes);
        std::fs::write(&model, contents).unwrap();
        let response = server.post(CHAT, &question("Hi"));
        assert_eq!(response.status(), 500);
        let log = std::io::read_to_string(log).unwrap();
        assert_eq!(server.process.wait().unwrap().code(), Some(1));
        for text in [&response.text().unwrap(), log.lines().last().unwrap()] {
            assert!(text.contains("model.gguf: the file was changed"), "{text}");
        }
        assert_eq!(log.matches("prompt of 1 tokens").count(), requests);
    }
}

#[test]
fn run_prints_what_the_server_answers() {
    let output = strata("run").args(["Hello", "--seed=1", "--max-tokens=12"]).output().unwrap();
    assert!(output.status.success());
    let reply = Server::start(&[]).ask(CHAT, &with(&question("Hello"), json!({"ignore_eos": false})));
    let content = reply["choices"][0]["message"]["content"].as_str().unwrap();
    assert!(!content.is_empty());
    assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("{content}\n"));
    assert_eq!(String::from_utf8(output.stderr).unwrap().matches("wrote 12").count(), 1);
    assert!(only_error_line(strata("run").output().unwrap()).contains("the prompt is empty"));
}
