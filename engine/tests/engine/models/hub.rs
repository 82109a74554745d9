//! Downloads and the cache, against a stand-in for the hub.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Output;
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;
use strata_engine::hub::{Hub, HubId};
use strata_engine::synth::{self, Synthesis};
use strata_engine::weights::Weights;

use super::convert::write_shards;
use super::{TinyFolder, assert_refused, strata};

/// What the listing says of each file's contents.
#[derive(Clone, Copy, Default)]
enum Sums {
    #[default]
    Sha256,
    /// As the hub lists a gated model: Git's ids, and asterisks for the weights' SHA-256.
    Gated,
    MadeUp,
    Absent,
}

/// The one repository, `org/model`.
#[derive(Default)]
struct Repository {
    files: BTreeMap<String, Vec<u8>>,
    /// No file is sent beyond this byte.
    cut_at: Option<usize>,
    ignores_ranges: bool,
    /// A file, and the byte of it that arrives with a flipped bit.
    corrupts: Option<(&'static str, usize)>,
    sums: Sums,
    offline: bool,
    /// So many requests are told to come back in a second.
    busy_for: usize,
    /// A login portal answers for the weights.
    intercepted: bool,
    /// Each request's file, first byte and authorization.
    requests: Vec<(String, usize, String)>,
}

impl Repository {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines: Vec<_> =
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let header = |name| lines.iter().find_map(|line| line.strip_prefix(name));
        let path = lines[0].split(' ').nth(1).unwrap();
        let name = path.strip_prefix("/org/model/resolve/main/").unwrap_or(path);
        let range = header("range: bytes=").filter(|_| !self.ignores_ranges);
        let start = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        self.requests.push((name.into(), start, header("authorization: ").unwrap_or_default().into()));
        let (status, body, sent) = match self.files.get(name) {
            _ if self.offline => return,
            _ if self.busy_for > 0 => {
                self.busy_for -= 1;
                let head = "HTTP/1.1 429 -\r\nretry-after: 1\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";
                return stream.write_all(head.as_bytes()).unwrap();
            }
            _ if self.intercepted && name.ends_with(".safetensors") => {
                let page = "HTTP/1.1 200 -\r\ncontent-type: text/html\r\nconnection: close\r\n\r\n<html>Log in</html>";
                return stream.write_all(page.as_bytes()).unwrap();
            }
            Some(file) => {
                let mut body = file.clone();
                if let Some((_, byte)) = self.corrupts.filter(|&(damaged, _)| damaged == name) {
                    body[byte] ^= 1;
                }
                body.drain(..start);
                (if start > 0 { 206 } else { 200 }, body, self.cut_at.map(|end| end - start))
            }
            None if path.starts_with("/api/models/org/model/tree/main") => (200, self.listing(), None),
            None => (404, Vec::new(), None),
        };
        let head = format!("HTTP/1.1 {status} -\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len());
        stream.write_all(&[head.as_bytes(), &body[..sent.unwrap_or(usize::MAX).min(body.len())]].concat()).unwrap();
    }

    fn listing(&self) -> Vec<u8> {
        let entry = |(path, bytes): (&String, &Vec<u8>)| {
            let hex = |algorithm, prefix: &str| -> String {
                let hash = digest(algorithm, &[prefix.as_bytes(), bytes].concat());
                hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
            };
            let git_id = || hex(&SHA1_FOR_LEGACY_USE_ONLY, &format!("blob {}\0", bytes.len()));
            let mut entry = match self.sums {
                Sums::Sha256 => json!({"oid": hex(&SHA256, ""), "lfs": {"oid": hex(&SHA256, "")}}),
                Sums::Gated if path.ends_with(".json") => json!({"oid": git_id()}),
                Sums::Gated => json!({"oid": git_id(), "lfs": {"oid": "*".repeat(64)}}),
                Sums::MadeUp => json!({"oid": "a".repeat(40)}),
                Sums::Absent => json!({}),
            };
            (entry["path"], entry["size"]) = (path.as_str().into(), bytes.len().into());
            entry
        };
        serde_json::to_vec(&self.files.iter().map(entry).collect::<Vec<_>>()).unwrap()
    }
}

struct Mock {
    hub: Hub,
    repository: Arc<Mutex<Repository>>,
    cache: tempfile::TempDir,
}

impl Mock {
    fn start() -> Mock {
        let checkpoint = TinyFolder::of("granitemoe");
        let files =
            [("config.json", checkpoint.config.to_string().into()), ("model.safetensors", checkpoint.safetensors())];
        let files = files.map(|(name, bytes)| (name.to_owned(), bytes)).into();
        let repository = Arc::new(Mutex::new(Repository { files, ..Repository::default() }));
        let (listener, cache) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let served = repository.clone();
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| served.lock().unwrap().answer(stream.unwrap()))
        });
        Mock {
            hub: Hub {
                endpoint,
                token: Some("secret".into()),
                cache: cache.path().into(),
                shared_cache: Some(cache.path().join("home/hub")),
                timeout: 60,
            },
            repository,
            cache,
        }
    }

    fn repository(&self) -> MutexGuard<'_, Repository> {
        self.repository.lock().unwrap()
    }

    fn open(&self, id: &str) -> anyhow::Result<Weights> {
        self.hub.open(&HubId::parse(id).unwrap())
    }

    /// With Hugging Face's own folder beside the cache's others.
    fn command(&self, arguments: &[&str]) -> Output {
        let (mut command, cache) = (strata(arguments), self.cache.path());
        command.env("HF_ENDPOINT", &self.hub.endpoint).env("STRATA_CACHE", cache).env("HF_HOME", cache.join("home"));
        for name in ["HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"] {
            command.env_remove(name);
        }
        command.env("NO_PROXY", "*").output().unwrap()
    }

    /// The output and the log of a command that succeeds.
    fn run(&self, arguments: &[&str]) -> [String; 2] {
        let Output { status, stdout, stderr } = self.command(arguments);
        let texts = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(status.success(), "{}", texts[1]);
        texts
    }

    fn fetch(&self) -> String {
        self.run(&["fetch", "--model=org/model"])[1].clone()
    }

    /// The files that were asked for since the last call.
    fn downloads(&self) -> Vec<String> {
        let requests = std::mem::take(&mut self.repository().requests).into_iter();
        requests.map(|request| request.0).filter(|name| !name.starts_with("/api")).collect()
    }

    fn publish(&self, name: &str, synthesis: Synthesis) -> Vec<u8> {
        let scratch = tempfile::tempdir().unwrap();
        synthesis.write(&scratch.path().join("file.gguf")).unwrap();
        let bytes = fs::read(scratch.path().join("file.gguf")).unwrap();
        self.repository().files.insert(name.into(), bytes.clone());
        bytes
    }

    fn entries(&self, folder: &str) -> usize {
        fs::read_dir(self.cache.path().join(folder)).map_or(0, Iterator::count)
    }

    /// The first byte of each request for the weights.
    fn weight_requests(&self) -> Vec<usize> {
        self.repository()
            .requests
            .iter()
            .filter(|request| request.0 == "model.safetensors")
            .map(|request| request.1)
            .collect()
    }
}

#[test]
fn a_model_is_fetched_and_converted_once_however_many_ask() {
    let mock = Mock::start();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(mock.open("org/model").unwrap().quantization(), "Q8_0"));
        }
    });
    assert_eq!((mock.weight_requests(), mock.entries("models"), mock.entries("downloads")), (vec![0], 1, 0));
    let requests = std::mem::take(&mut mock.repository().requests);
    assert!(requests.iter().all(|request| request.2 == "Bearer secret"));
    assert_eq!(mock.open("org/model").unwrap().name(), "org/model");
    assert!(mock.repository().requests.is_empty());
}

#[test]
fn a_cut_off_download_leaves_no_entry_and_resumes() {
    for ignores_ranges in [false, true] {
        let mock = Mock::start();
        mock.repository().cut_at = Some(100_000);
        assert_refused(mock.open("org/model"), "model.safetensors", "cut off at 100000 of");
        assert_eq!(mock.entries("models"), 0);
        mock.repository().cut_at = None;
        mock.repository().ignores_ranges = ignores_ranges;
        mock.open("org/model").unwrap();
        assert_eq!(mock.weight_requests().pop(), Some(if ignores_ranges { 0 } else { 100_000 }));
    }
}

#[test]
fn a_web_page_in_place_of_a_file_is_named_and_costs_none_of_the_download() {
    let mock = Mock::start();
    mock.repository().cut_at = Some(100_000);
    assert_refused(mock.open("org/model"), "model.safetensors", "cut off");
    mock.repository().intercepted = true;
    assert_refused(mock.open("org/model"), "model.safetensors", "a web page");
    mock.repository().intercepted = false;
    mock.repository().cut_at = None;
    mock.open("org/model").unwrap();
    assert_eq!(mock.weight_requests().pop(), Some(100_000));
}

#[test]
fn a_corrupt_download_is_thrown_away() {
    let mock = Mock::start();
    mock.repository().corrupts = Some(("model.safetensors", 100_000));
    assert_refused(mock.open("org/model"), "model.safetensors", "checksum");
    mock.repository().corrupts = None;
    mock.open("org/model").unwrap();
    assert_eq!(mock.weight_requests(), [0, 0]);
}

#[test]
fn without_checksums_a_broken_file_is_thrown_away_and_the_log_names_what_went_unchecked() {
    let both = "config.json, model.safetensors";
    for (sums, unchecked) in [(Sums::Gated, "model.safetensors"), (Sums::MadeUp, both), (Sums::Absent, both)] {
        let mock = Mock::start();
        mock.repository().sums = sums;
        mock.repository().corrupts = Some(("model.safetensors", 8));
        assert_refused(mock.open("org/model"), "model.safetensors", "was deleted");
        assert_eq!(mock.entries("models"), 0);
        mock.repository().corrupts = None;
        let log = mock.fetch();
        assert!(log.contains(&format!("no checksum for {unchecked}:")), "{log}");
    }
    assert!(!Mock::start().fetch().contains("checksum"));
}

#[test]
fn a_small_file_is_held_to_its_git_id() {
    let mock = Mock::start();
    mock.repository().sums = Sums::Gated;
    mock.repository().files.insert("generation_config.json".into(), br#"{"eos_token_id": 2}"#.into());
    mock.repository().corrupts = Some(("generation_config.json", 17));
    assert_refused(mock.open("org/model"), "generation_config.json", "checksum");
    mock.repository().corrupts = None;
    mock.open("org/model").unwrap();
}

#[test]
fn parts_of_files_that_have_no_version_are_not_joined() {
    let mock = Mock::start();
    mock.repository().sums = Sums::Absent;
    mock.repository().cut_at = Some(100_000);
    assert_refused(mock.open("org/model"), "model.safetensors", "cut off");
    mock.repository().cut_at = None;
    mock.open("org/model").unwrap();
    assert_eq!(mock.weight_requests().pop(), Some(0));
}

#[test]
fn what_cannot_be_had_is_refused_before_the_weights_are_asked_for() {
    let mock = Mock::start();
    assert_refused(mock.open("org/unknown"), "org/unknown", "no such model");
    assert_refused(mock.open("org/model:Q4_K_M"), "org/model:Q4_K_M", "no GGUF model");
    mock.repository().files.insert("config.json".into(), br#"{"model_type": "bert"}"#.into());
    assert_refused(mock.open("org/model"), "org/model", "unknown architecture \"bert\"");
    mock.repository().offline = true;
    assert_refused(mock.open("org/model"), "org/model", "cannot reach");
    assert_eq!((mock.weight_requests().len(), mock.entries("models"), mock.entries("downloads")), (0, 0, 0));
}

#[test]
fn a_quantization_fetches_its_shards_and_nothing_else() {
    let (mock, scratch) = (Mock::start(), tempfile::tempdir().unwrap());
    for shard in write_shards(&synth::tiny("qwen3").unwrap(), scratch.path(), "Model-UD-Q4_K_XL") {
        let path = format!("UD-Q4_K_XL/{}", shard.file_name().unwrap().display());
        mock.repository().files.insert(path, fs::read(shard).unwrap());
    }
    mock.repository().files.insert("Model-Q8_0.gguf".into(), b"<html>".into());
    assert_eq!(mock.open("org/model:ud-q4_k_xl").unwrap().files().len(), 3);
    assert_eq!(mock.repository().requests.len(), 1 + 3);
    assert_refused(mock.open("org/model:Q8_0"), "Model-Q8_0.gguf", "web page");
    assert_eq!(mock.entries("models"), 1);
}

#[test]
fn a_vision_encoder_comes_with_its_model_and_a_repository_without_one_is_asked_once() {
    let encoder_of = |mock: &Mock, id: &str| {
        let [facts, _] = mock.run(&["fetch", "--json", "--model", id]);
        let facts: serde_json::Value = serde_json::from_str(&facts).unwrap();
        facts["mmproj"]
            .as_str()
            .map(|path| std::path::Path::new(path).file_name().unwrap().to_str().unwrap().to_owned())
    };
    let (scratch, [seeing, blind, checkpoint]) = (tempfile::tempdir().unwrap(), [(); 3].map(|()| Mock::start()));
    let synthesis = Synthesis { mmproj: true, ..Synthesis::new("tiny-qwen35") };
    synthesis.write(&scratch.path().join("m.gguf")).unwrap();
    for name in ["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-Q8_0.gguf"] {
        seeing.repository().files.insert(name.into(), fs::read(scratch.path().join("mmproj-m.gguf")).unwrap());
    }
    for (mock, wanted) in [(&seeing, Some("mmproj-BF16.gguf")), (&blind, None)] {
        mock.publish("m-Q8_0.gguf", synthesis.clone());
        assert_eq!(encoder_of(mock, "org/model:Q8_0").as_deref(), wanted);
        assert_eq!(mock.downloads(), Vec::from_iter(["m-Q8_0.gguf"].into_iter().chain(wanted)));
        assert!(encoder_of(mock, "org/model:Q8_0").as_deref() == wanted && mock.repository().requests.is_empty());
    }

    let (folder, _) = super::images::checkpoint("qwen35", scratch.path());
    let files = fs::read_dir(folder).unwrap().map(Result::unwrap);
    checkpoint.repository().files =
        files.map(|it| (it.file_name().into_string().unwrap(), fs::read(it.path()).unwrap())).collect();
    assert_eq!(encoder_of(&checkpoint, "org/model").as_deref(), Some("mmproj-model-Q8_0.gguf"));
}

#[test]
fn a_busy_hub_is_waited_for() {
    let mock = Mock::start();
    mock.repository().busy_for = 2;
    assert_eq!(mock.fetch().matches("the next request follows in 1 s").count(), 2);
}

#[test]
fn hugging_faces_token_is_sent_and_its_sound_files_are_used_even_offline() {
    for (is_sound, is_offline) in [(true, false), (false, false), (true, true)] {
        let mock = Mock::start();
        let mut bytes = mock.publish("Q8_0/M-Q8_0.gguf", Synthesis::new("tiny-llama"));
        bytes[100_000] ^= u8::from(!is_sound);
        let repository = mock.cache.path().join("home/hub/models--org--model");
        for (path, contents) in
            [("refs/main", &b"abc"[..]), ("snapshots/abc/Q8_0/M-Q8_0.gguf", &bytes), ("../../token", b"saved\r\n")]
        {
            fs::create_dir_all(repository.join(path).parent().unwrap()).unwrap();
            fs::write(repository.join(path), contents).unwrap();
        }
        mock.repository().offline = is_offline;
        mock.run(&["fetch", "org/model:Q8_0"]);
        assert_eq!(mock.repository().requests[0].2, "Bearer saved");
        assert_eq!(mock.downloads().len(), usize::from(!is_sound));
        mock.run(&["remove", "Q8_0"]);
        assert_eq!(fs::read(repository.join("snapshots/abc/Q8_0/M-Q8_0.gguf")).unwrap(), bytes);
    }
}

#[test]
fn equal_files_are_stored_once_and_models_are_listed_named_and_removed_by_their_ends() {
    let mock = Mock::start();
    let bytes = ["A-Q8_0.gguf", "B-Q8_0.gguf"].map(|name| mock.publish(name, Synthesis::new("tiny-llama")).len())[0];
    let paths = ["org/model:A-Q8_0.gguf", "org/model:b-q8_0"].map(|id| mock.run(&["fetch", id])[0].trim().to_owned());
    assert_eq!(mock.downloads(), ["A-Q8_0.gguf"]);
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::nlink(&fs::metadata(&paths[1]).unwrap()), 2);
    let listed = || {
        let entries: Vec<serde_json::Value> = serde_json::from_str(&mock.run(&["models", "--json"])[0]).unwrap();
        assert!(entries.iter().all(|entry| entry["bytes"] == bytes && entry["kind"] == "model"));
        Vec::from_iter(entries.iter().map(|entry| entry["id"].as_str().unwrap().to_owned()))
    };
    assert_eq!(listed(), ["org/model:A-Q8_0", "org/model:B-Q8_0"]);
    for (name, cause) in
        [("Q8_0", "several models"), ("Q4_0", "holds no model"), ("", "holds no model"), ("..", "holds no model")]
    {
        let refusal = mock.command(&["remove", name]);
        assert!(!refusal.status.success() && String::from_utf8(refusal.stderr).unwrap().contains(cause), "{name}");
    }
    mock.run(&["remove", "a-q8_0"]);
    assert_eq!(listed(), ["org/model:B-Q8_0"]);
    assert_eq!(mock.run(&["fetch", "Q8_0"])[0].trim(), paths[1]);
}

#[test]
fn a_draft_block_is_fetched_by_its_id_or_found_beside_the_model() {
    let mock = Mock::start();
    mock.publish("M-Q8_0.gguf", Synthesis::new("tiny-qwen4exp"));
    let block = mock.publish("MTP/mtp-M-Q8_0.gguf", Synthesis { mtp: true, ..Synthesis::new("tiny-qwen4exp") });
    let draft_of = |model: &str, flags: &[&str]| {
        let [_, log] = mock.run(&[&["run", "--backend=cpu", "--max-tokens=4", "--model", model, "Hi"], flags].concat());
        log.contains(r#""mtp":"mtp-M-Q8_0.gguf""#)
    };
    assert!(!draft_of("org/model:Q8_0", &[]) && draft_of("org/model:Q8_0", &["--mtp=org/model"]));
    assert!(mock.run(&["models"])[0].lines().any(|line| line.starts_with("org/model ") && line.ends_with(" mtp")));

    let (folder, model) = (tempfile::tempdir().unwrap(), mock.repository().files["M-Q8_0.gguf"].clone());
    let [path, beside] = ["Q8_0/M-Q8_0.gguf", "MTP/mtp-M-Q8_0.gguf"].map(|name| folder.path().join(name));
    for (path, bytes) in [(&path, model), (&beside, block)] {
        fs::create_dir(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
    }
    let path = path.to_str().unwrap();
    assert!(draft_of(path, &[]) && !draft_of(path, &["--mtp=none"]));
    fs::write(beside, "damaged").unwrap();
    assert!(!draft_of(path, &[]));
}
