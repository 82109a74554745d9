//! Whatever a run is given that is private, none of it reaches the folder, its name or the indexes.

use std::fs;
use std::path::Path;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use crate::bench::{Bench, SEED, assert_near};

/// Makes up private values. Each is two cores of letters and digits, with awkward characters before and between them.
/// No spelling changes a core, so a search for the cores finds every leak.
struct Maker {
    random: fastrand::Rng,
    cores: Vec<String>,
    /// What a careless server prints.
    log: String,
}

impl Maker {
    fn value(&mut self, starts: &[&str], middles: &[&str]) -> String {
        let [first, second] = [(); 2].map(|()| {
            let letters: String = (0..8).map(|_| self.random.alphanumeric()).collect();
            format!("q{}{letters}", self.random.digit(10))
        });
        let [start, middle] = [starts, middles].map(|choices| *self.random.choice(choices).unwrap());
        let value = format!("{start}{first}{middle}{second}");
        self.cores.extend([first, second]);
        value
    }

    fn print(&mut self, value: &str) {
        let in_json = json!(value).to_string();
        let spellings = [
            value.into(),
            quoted(value),
            json!(in_json).to_string().replace('é', r"\u00e9"),
            in_json,
            url_encoded(value),
            url_encoded(value).replace("%20", "+"),
        ];
        self.log.extend(spellings.map(|spelling| format!("saw {spelling} today\n")));
    }

    fn secret(&mut self) -> String {
        let secret = self.value(
            &["", "", "*", "%", "-", "#", "{", "!"],
            &["", " ", ",", "'", "\"", "\\", "/", "é", "+", "=", "@", ":", "&"],
        );
        self.print(&secret);
        secret
    }

    /// Makes a file in a private folder, and returns its path, relative or absolute.
    fn file(&mut self, bench: &Bench, name: &str, text: &str) -> String {
        let folder = self.value(&["", "my ", "."], &[" ", " and ", "'s ", " (", ", ", "é", "/"]);
        let (relative, absolute) = (format!("{folder}/{name}"), bench.path(&folder).join(name).display().to_string());
        fs::create_dir_all(bench.path(&folder)).unwrap();
        fs::write(&absolute, text).unwrap();
        [&relative, &absolute].into_iter().for_each(|path| self.print(path));
        if self.random.bool() { relative } else { absolute }
    }
}

fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap().into_owned()
}

fn joined(words: &[&str]) -> String {
    words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ")
}

fn url_encoded(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// The names and the text of all files below a folder.
fn everything_in(folder: &Path) -> String {
    let entries = folder.read_dir().unwrap().map(Result::unwrap);
    let content = |path: &Path| if path.is_dir() { everything_in(path) } else { fs::read_to_string(path).unwrap() };
    entries.map(|entry| format!("{}\n{}\n", entry.file_name().display(), content(&entry.path()))).collect()
}

#[test]
fn no_secret_and_no_private_folder_reaches_the_results() {
    for seed in 2..6 {
        let (bench, is_resumed) = (Bench::new(), seed % 2 == 1);
        let mut make = Maker { random: fastrand::Rng::with_seed(seed), cores: Vec::new(), log: String::new() };
        let config = json!({"api_keys": [make.secret(), make.secret()], "upstream": {"password": make.secret()}});
        let config = make.file(&bench, "server.json", &config.to_string());
        let (yaml, keys) = (format!("hf_token: {}\n", json!(make.secret())), make.secret());
        let keys = make.file(&bench, "keys.txt", &keys);
        let (yaml, model) = (make.file(&bench, "more.yaml", &yaml), make.file(&bench, "q8.gguf", ""));
        let proxy =
            format!("http://ann:{}@example.org/?id={}", url_encoded(&make.secret()), url_encoded(&make.secret()));
        let header = format!("Authorization: Token {}", make.secret());
        let command =
            joined(&["./careless", "{port}", "--config", &config, "-c", &yaml, "--api-key-file", &keys, "-m", &model]);
        let dollar = make.value(&["$"], &["", "."]);
        make.print(&dollar);
        let arms = [
            joined(&["--api-key", &make.secret(), &make.secret(), "-H", &header, "--max-tokens", "4096"]),
            format!(
                "MY_AUTH={} {}",
                quoted(&make.secret()),
                joined(&[&format!("--hf-token={}", make.secret()), "--token", &dollar])
            ),
        ];
        let [a, b] = [("a", &arms[0]), ("b", &arms[1])].map(|(name, words)| format!("{name}={words}"));
        // It goes into a header, where only ASCII can stand.
        let own_keys = [(); 2].map(|()| make.value(&["", "*", "%", "$"], &["", " ", "'", "\"", "\\", "/", "+"]));
        own_keys.iter().for_each(|key| make.print(key));
        let (own_key, setting) = (format!("--api-key={}", own_keys.join(",")), make.secret());
        let variables = [("HF_TOKEN", make.secret()), ("STRATA_AUTH", make.secret()), ("MY_PASSWORD", setting.clone())];

        bench.server("real", json!({"settings": {"upstream": setting}}));
        // Its fourth start is the second boot.
        let interrupt = "[ \"$(grep -c ^start journal)\" = 3 ] && mkdir once && kill -INT $PPID && sleep 60";
        let print = "cat said.log; printf '%s\\n' \"$*\" \"$MY_AUTH\" \"$PWD\"";
        bench.program("careless", &format!("{print}\n{}\nexec ./real $1", if is_resumed { interrupt } else { "" }));
        fs::write(bench.path("said.log"), &make.log).unwrap();
        fs::create_dir_all(bench.path("bench/results")).unwrap();
        fs::write(bench.path("bench/results/COMMUNITY.md"), "").unwrap();
        let words = joined(&["--command", &command, "--arm", &a, "--arm", &b, &own_key]);
        let line = format!("{words} --cells 600 --boots 1 --no-parity {SEED} -- --proxy {}", quoted(&proxy));
        let mut run = bench.command(&line);
        run.envs(variables.clone());
        if is_resumed {
            let stopped = bench.ended(run.output().unwrap()).exits(130);
            run = bench.command(&format!("resume '{}'", stopped.folder().display()));
            run.envs(variables);
        }
        let ended = bench.ended(run.output().unwrap()).exits(0);

        let published = (everything_in(&bench.path("bench")) + &everything_in(&bench.path("docs"))).to_lowercase();
        for core in make.cores.iter().map(|core| core.to_lowercase()) {
            let leak = published.lines().find(|line| line.contains(&core));
            assert!(leak.is_none(), "seed {seed}: {core} is in {leak:?}, from {line}");
        }
        assert!(ended.text("engine-log-b.txt").contains("saw <key> today") && published.contains("<path>/q8.gguf"));
        assert!(ended.text("pull-request.txt").contains("--max-tokens 4096"));
        assert_near(&ended.passes_check().row("b", "600", "prompt_tps")["ratio"], 1.0);
    }
}

#[test]
fn a_key_that_is_a_word_of_the_records_damages_nothing() {
    let bench = Bench::new();
    let keys = "default,completed,measured,prompt_tps,boot_started,request,format,600,1,chat,strata-bench";
    let ended = bench.lone(json!({}), &format!("--cells chat,600 --runs 1 --api-key {keys}")).exits(0).passes_check();
    assert_near(&ended.json("results-default.json")["results"]["prompts"]["600"]["prompt_tps"]["median"], 1000.0);
    assert!(ended.text("pull-request.txt").contains("--cells chat,600 --runs 1 --api-key '<key>'"));
}

#[test]
fn a_key_that_would_name_an_arm_or_cannot_be_sent_is_refused() {
    let bench = Bench::new();
    let server = bench.server("lone", json!({}));
    let ended = bench.run(&format!("sweep --command '{server}' --set api-key=sesame,barley --cells 300")).exits(2);
    assert!(ended.says("holds a key").folder.is_none());
    bench.lone(json!({}), "--api-key 'sesame\r' --cells 300 --ready-timeout 20").exits(2).says("printable ASCII");
}
