//! The conversation cache of a real server on `qwen4exp`: in memory, on disk, and while the model is unloaded.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use strata_engine::synth::Synthesis;
use tempfile::TempDir;

use super::rig::{CHAT, Server, strata, wait_until, with};

/// A model, and a folder for its disk cache.
struct Home(TempDir);

impl Home {
    fn new(model: &str) -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        Synthesis::new(model).write(&home.model()).unwrap();
        home
    }

    fn model(&self) -> PathBuf {
        self.0.path().join("model.gguf")
    }

    fn folder(&self) -> PathBuf {
        self.0.path().join("conversations")
    }

    fn command(&self, flags: &[&str]) -> Command {
        let mut command = strata("serve");
        command.args(["--backend=cpu", "--threads=1", "--max-context=4096", "--disk-cache-mib=256"]).args(flags);
        command.arg("--model").arg(self.model()).env("STRATA_CACHE", self.0.path());
        command
    }

    fn serve(&self, flags: &[&str]) -> Server {
        Server::of(&mut self.command(flags))
    }

    /// The disk cache's files, by the position in their names.
    fn files(&self) -> Vec<PathBuf> {
        let position = |path: &Path| path.file_stem()?.to_str()?.split_once('-')?.1.parse::<usize>().ok();
        let paths = fs::read_dir(self.folder()).unwrap().map(|entry| entry.unwrap().path());
        let mut files = Vec::from_iter(paths.filter(|path| position(path).is_some()));
        files.sort_by_key(|path| position(path));
        files
    }

    /// Asks a server of its own, which then ends.
    #[cfg(unix)]
    fn ask_once(&self, flags: &[&str], request: &Value) -> Value {
        let server = self.serve(flags);
        let reply = server.ask(CHAT, request);
        stop(server);
        reply
    }
}

#[cfg(unix)]
fn stop(mut server: Server) {
    server.terminate();
    assert!(server.process.wait().unwrap().success());
}

/// Letters that the tiny vocabulary takes one by one.
fn text(seed: u64, tokens: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..tokens).map(|_| random.char('0'..='9')).collect()
}

fn chat(messages: &[(&str, &str)]) -> Value {
    let messages = Value::from_iter(messages.iter().map(|(role, content)| json!({"role": role, "content": content})));
    json!({"messages": messages, "max_tokens": 4, "temperature": 0, "ignore_eos": true, "logprobs": true})
}

fn count(reply: &Value, name: &str) -> usize {
    reply["timings"][name].as_u64().unwrap() as usize
}

fn logprobs(reply: &Value) -> Vec<f64> {
    let tokens = reply["choices"][0]["logprobs"]["content"].as_array().unwrap();
    tokens.iter().map(|token| token["logprob"].as_f64().unwrap()).collect()
}

#[track_caller]
fn assert_as_cold(server: &Server, request: &Value, reply: &Value) {
    let cold = server.ask(CHAT, &with(request, json!({"cache_prompt": false})));
    assert_eq!(cold["choices"][0]["message"], reply["choices"][0]["message"]);
    let (cold, warm) = (logprobs(&cold), logprobs(reply));
    assert!(cold.iter().zip(&warm).all(|(cold, warm)| (cold - warm).abs() < 0.02), "{warm:?} against {cold:?}");
}

fn status(server: &Server) -> Value {
    server.get("/status").json().unwrap()
}

const IN_MEMORY: [&str; 2] = ["--max-context=16384", "--disk-cache-mib=0"];

#[test]
fn a_second_chat_and_a_second_question_read_little_and_answer_as_a_cold_run() {
    let home = Home::new("tiny-qwen4exp");
    let (server, system, document) = (home.serve(&IN_MEMORY), text(1, 10_000), text(2, 3000));
    let first = server.ask(CHAT, &chat(&[("system", &system), ("user", "Hello")]));
    assert!(count(&first, "prompt_n") > 10_000);
    let request = chat(&[("system", &system), ("user", "What now?")]);
    let second = server.ask(CHAT, &request);
    assert!(count(&second, "prompt_n") <= 64, "{second}");
    assert_as_cold(&server, &request, &second);

    server.ask(CHAT, &chat(&[("user", &format!("{document}\nWho wrote this?"))]));
    let request = chat(&[("user", &format!("{document}\nSum it up."))]);
    let second = server.ask(CHAT, &request);
    assert!(count(&second, "prompt_n") <= 512, "{second}");
    assert_eq!(logprobs(&server.ask(CHAT, &request)), logprobs(&second));
    assert_as_cold(&server, &request, &second);
    assert!(!home.folder().exists());
}

#[test]
fn an_edit_among_300_turns_reads_an_interval_again_and_answers_as_a_cold_run() {
    let home = Home::new("tiny-qwen4exp");
    let (server, texts) = (home.serve(&IN_MEMORY), Vec::from_iter((0..599).map(|seed| text(seed, 10))));
    let history = Vec::from_iter(["user", "assistant"].into_iter().cycle().zip(texts.iter().map(String::as_str)));
    assert!(count(&server.ask(CHAT, &chat(&history)), "prompt_n") > 2 * 4096);
    for turn in [280, 150, 220] {
        let request = chat(&[&history[..2 * turn], &[("user", "No.")]].concat());
        let reply = server.ask(CHAT, &request);
        assert!(count(&reply, "prompt_n") <= 4096, "{reply}");
        if turn == 220 {
            assert!(count(&reply, "cache_n") > 0);
            assert_as_cold(&server, &request, &reply);
        }
    }
}

#[cfg(unix)]
#[test]
fn a_conversation_comes_back_from_a_private_folder_with_the_same_bits() {
    use std::os::unix::fs::PermissionsExt;
    for model in ["tiny-qwen4exp", "tiny-granitemoe"] {
        let (home, system) = (Home::new(model), text(1, 1000));
        let request = chat(&[("system", &system), ("user", &text(2, 300))]);
        let [first, again] = [(); 2].map(|()| home.ask_once(&[], &request));
        assert_eq!([count(&first, "cache_n"), count(&again, "prompt_n")], [0, 1]);
        assert_eq!(logprobs(&again), logprobs(&first));
        let mode = |path: &PathBuf| path.metadata().unwrap().permissions().mode() & 0o777;
        assert!(mode(&home.folder()) == 0o700 && home.files().iter().all(|file| mode(file) == 0o600));

        let (server, request) = (home.serve(&[]), chat(&[("system", &system), ("user", "Hello")]));
        let other = server.ask(CHAT, &request);
        assert!(count(&other, "cache_n") >= if model == "tiny-qwen4exp" { 1000 } else { 768 }, "{other}");
        assert_as_cold(&server, &request, &other);
    }
}

#[cfg(unix)]
#[test]
fn a_file_that_is_damaged_or_from_another_model_or_layout_is_never_used() {
    let home = Home::new("tiny-qwen4exp");
    let request = chat(&[("system", &text(1, 300)), ("user", &text(2, 400))]);
    let first = home.ask_once(&[], &request);
    let damages: [fn(&mut Vec<u8>); 3] = [|bytes| bytes.truncate(1000), |bytes| bytes[1000] ^= 1, Vec::clear];
    // The files: a page, the system prompt's end, a page, the prompt's end and the reply's.
    for (index, damage) in [0, 2, 3].into_iter().zip(damages) {
        let file = &home.files()[index];
        let mut bytes = fs::read(file).unwrap();
        damage(&mut bytes);
        fs::write(file, bytes).unwrap();
        let reply = home.ask_once(&[], &request);
        assert_eq!(count(&reply, "cache_n") > 300, index > 0);
        assert!(count(&reply, "prompt_n") > 400);
        assert_eq!(logprobs(&reply), logprobs(&first));
    }
    assert_eq!(count(&home.ask_once(&[], &request), "prompt_n"), 1, "the files were written anew");
    assert_eq!(count(&home.ask_once(&["--kv=int8"], &request), "cache_n"), 0);

    // Another model of the same name, size and date.
    let (mut bytes, date) = (fs::read(home.model()).unwrap(), home.model().metadata().unwrap().modified().unwrap());
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(home.model(), bytes).unwrap();
    fs::File::options().write(true).open(home.model()).unwrap().set_modified(date).unwrap();
    assert_eq!(count(&home.ask_once(&[], &request), "cache_n"), 0);
}

#[cfg(unix)]
#[test]
fn a_disk_that_takes_no_file_costs_only_the_cache() {
    let (home, request) = (Home::new("tiny-qwen4exp"), chat(&[("user", &text(1, 2500))]));
    let (plain, mut limited) = (home.command(&[]), Command::new("sh"));
    limited.args(["-c", "ulimit -f 1 && exec \"$@\"", "sh"]).arg(plain.get_program()).args(plain.get_args());
    let (server, log) = Server::with_unread_log(limited.env("STRATA_CACHE", home.0.path()));
    let [first, again] = [(); 2].map(|()| server.ask(CHAT, &request));
    assert_eq!((logprobs(&again), count(&again, "prompt_n")), (logprobs(&first), 1));
    stop(server);
    assert_eq!(std::io::read_to_string(log).unwrap().matches("the disk cache cannot keep").count(), 1);
    assert_eq!(fs::read_dir(home.folder()).unwrap().count(), 0);
}

#[cfg(unix)]
#[test]
fn two_servers_share_a_folder_within_its_budget_and_leave_other_files_alone() {
    let home = Home::new("tiny-qwen4exp");
    let [writer, reader] = [(); 2].map(|()| home.serve(&["--disk-cache-mib=2"]));
    fs::write(home.folder().join("notes.page"), vec![0; 4 << 20]).unwrap();
    let requests = Vec::from_iter((0..12).map(|seed| chat(&[("user", &text(seed, 490))])));
    requests.iter().for_each(|request| _ = writer.ask(CHAT, request));
    let unsaved = chat(&[("user", &text(99, 490))]);
    writer.ask(CHAT, &with(&unsaved, json!({"cache_prompt": false})));
    stop(writer);
    let bytes: u64 = home.files().iter().map(|file| file.metadata().unwrap().len()).sum();
    assert!((1 << 20..=2 << 20).contains(&bytes) && home.folder().join("notes.page").exists(), "{bytes}");
    let is_cached = |request| count(&reader.ask(CHAT, request), "cache_n") > 0;
    assert_eq!([&requests[11], &requests[0], &unsaved].map(is_cached), [true, false, false]);
}

#[test]
fn a_conversation_outlives_a_kill_after_a_pause() {
    let (home, request) = (Home::new("tiny-qwen4exp"), chat(&[("user", &text(1, 400))]));
    let server = home.serve(&[]);
    server.ask(CHAT, &request);
    wait_until(|| status(&server)["conversation_cache"]["disk_bytes"] != 0);
    drop(server);
    assert_eq!(count(&home.serve(&[]).ask(CHAT, &request), "prompt_n"), 1);
}

#[test]
fn an_idle_model_is_unloaded_and_only_a_job_loads_it_again() {
    let (home, request) = (Home::new("tiny-qwen4exp"), chat(&[("user", &text(1, 400))]));
    let server = home.serve(&["--idle-unload-seconds=1"]);
    let first = server.ask(CHAT, &request);
    wait_until(|| status(&server)["state"] == "unloaded");
    for route in ["/health", "/props", "/metrics", "/v1/models"] {
        assert_eq!(server.get(route).status(), 200, "{route}");
    }
    server.ask("/tokenize", &request);
    let asleep = status(&server);
    assert_eq!((&asleep["state"], &asleep["memory"]["device_bytes"]), (&json!("unloaded"), &json!(0)));

    let again = server.ask(CHAT, &request);
    assert_eq!((logprobs(&again), count(&again, "prompt_n")), (logprobs(&first), 1));
    assert_eq!(server.metric("requests_total"), 2.0);
}

#[test]
fn a_model_that_cannot_be_loaded_again_fails_only_the_requests_of_that_time() {
    let (home, request) = (Home::new("tiny-qwen4exp"), chat(&[("user", "Hello")]));
    let block = home.0.path().join("mtp.gguf");
    Synthesis { mtp: true, ..Synthesis::new("tiny-qwen4exp") }.write(&block).unwrap();
    let server = home.serve(&["--idle-unload-seconds=1", &format!("--mtp={}", block.display())]);
    wait_until(|| status(&server)["state"] == "unloaded");
    let file = fs::File::options().write(true).open(&block).unwrap();
    let written = file.metadata().unwrap().modified().unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    let refusal = server.post(CHAT, &request);
    assert_eq!(refusal.status(), 500);
    assert!(refusal.text().unwrap().contains("cannot be loaded again"));
    file.set_modified(written).unwrap();
    assert_eq!(logprobs(&server.ask(CHAT, &request)).len(), 4);
}

/// A card rounds a prompt's tail otherwise than a cold run's, so the oracle is a server that reads all of the same chunks.
#[test]
#[ignore = "needs an NVIDIA card"]
fn on_a_card_checkpoints_serve_a_second_chat_and_outlast_an_unload() {
    let home = Home::new("tiny-qwen4exp");
    for (seed, kv) in [(1, "--kv-resident=1000000"), (2, "--kv-resident=1024")] {
        let (system, flags) = (text(seed, 1500), ["--backend=cuda", "--idle-unload-seconds=1", kv]);
        let request = chat(&[("system", &system), ("user", "What now?")]);
        let whole = home.serve(&[&flags[..], &["--disk-cache-mib=0"]].concat()).ask(CHAT, &request);
        assert_eq!(count(&whole, "cache_n"), 0);

        let server = home.serve(&flags);
        server.ask(CHAT, &chat(&[("system", &system), ("user", "Hello")]));
        let second = server.ask(CHAT, &request);
        assert!(count(&second, "prompt_n") <= 64, "{second}");
        assert_eq!(logprobs(&second), logprobs(&whole));

        wait_until(|| status(&server)["state"] == "unloaded");
        let again = server.ask(CHAT, &request);
        assert_eq!((logprobs(&again), count(&again, "prompt_n")), (logprobs(&whole), 1));
    }
}
