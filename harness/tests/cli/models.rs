//! The model that is measured is the one that was named, stays the same, and works.

use serde_json::json;

use crate::bench::{Bench, SEED, assert_near};

#[test]
fn of_several_models_the_named_one_is_measured_and_none_is_guessed() {
    let bench = Bench::new();
    let script = json!({"models": ["first", "models/Second.gguf"]});
    let url = format!("--url 127.0.0.1:{}", bench.listening(script.clone()));
    for server in [&url, &format!("--command '{}'", bench.server("router", script))] {
        let run = |flags: &str| bench.run(&format!("{server} --cells 300 --runs 1 {SEED} {flags}"));
        for name in ["models/Second.gguf", "second"] {
            let file = run(&format!("--model {name}")).exits(0).json("results-default.json");
            assert_near(&file["results"]["prompts"]["300"]["prompt_tps"]["median"], 2000.0);
            assert_eq!(file["machine"]["model"], "Second.gguf");
        }
        for flags in ["", "--model third"] {
            assert!(run(flags).exits(2).says("first, models/Second.gguf").folder.is_none());
        }
    }
    let lone = bench.listening(json!({}));
    bench.run(&format!("--url 127.0.0.1:{lone} --model other")).exits(2).says("no model `other`");
    bench.run("--model one.gguf -- --model other.gguf").exits(2).says("would not be measured");
}

#[test]
fn a_write_to_the_middle_of_any_model_file_stops_the_run_even_in_the_last_boot() {
    for (words, file, start) in [
        ("-m {model}", "model.gguf", 1),
        ("-m {model}", "model.gguf", 2),
        ("-m big-00001-of-00002.gguf", "big-00002-of-00002.gguf", 2),
        ("--mtp=draft.bin", "draft.bin", 2),
        ("--weights $PWD/other.gguf", "other.gguf", 2),
    ] {
        let bench = Bench::new();
        bench.server("real", json!({}));
        bench.executable("big-00001-of-00002.gguf", "#");
        // Its middle is beyond what a fingerprint reads.
        let model = std::fs::File::create(bench.path(file)).unwrap();
        model.set_len(33 << 20).unwrap();
        let long_ago = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1 << 30);
        model.set_modified(long_ago).unwrap();
        let write = format!("printf x | dd of={file} bs=1 seek={} conv=notrunc", (33 << 20) / 2);
        bench.program("wrapper", &format!("[ \"$(grep -c ^start journal)\" = {start} ] && {write}\nexec ./real $1"));

        let mut command =
            bench.command(&format!("--command './wrapper {{port}} {words}' --cells 300 --boots 2 {SEED}"));
        let ended = bench.ended(command.env("PWD", bench.path("")).output().unwrap()).exits(1);
        let records = ended.says(&format!("{file} has another size, content or time of writing")).records();
        assert_eq!(records.boots().iter().filter(|boot| boot.outcome().is_some()).count(), start - 1, "{words}");
    }
}

#[test]
fn null_logprobs_and_empty_answers_are_failures_and_give_no_speed() {
    for (script, cause) in [(json!({"logprobs": "NaN"}), "not finite"), (json!({"manner": "empty"}), "reply is empty")]
    {
        let ended = Bench::new().lone(script.clone(), "--quick").exits(1).says(cause);
        assert!(ended.text("README.md").contains("No speed was measured"));
        Bench::new().run(&format!("check '{}'", ended.folder().display())).exits(1).says("nothing was measured");

        let mut fast = script;
        fast["gain_pct"] = 50.into();
        let ended = Bench::new().abba(json!({}), fast, "--quick --cells 300").exits(1);
        assert_eq!(ended.row("b", "300", "prompt_tps")["verdict"], "invalid");
    }
}
