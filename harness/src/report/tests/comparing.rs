use super::*;
use crate::report::compare_paths;

fn words(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn the_originals_files_give_ratios_and_no_interval_however_they_were_saved() {
    let folder = tempfile::tempdir().unwrap();
    save_original(folder.path());
    let [old, new] = ["results-default.json", "results-f16.json"].map(|name| folder.path().join(name));
    let clean = compare_paths(&old, &new).unwrap();
    assert!(
        words(&clean).contains("prompt_tps 4K 200.0 (190.0–201.0) 350.0 (349.0–360.0) 1.75 (+75.0%) Medians"),
        "{clean}"
    );
    assert!(clean.contains("No interval: a side is a single boot") && clean.contains("is not recorded"), "{clean}");
    let text = std::fs::read_to_string(&new).unwrap();
    std::fs::write(&new, with_mark_and_crlf(&text.replace("\"4K\"", "\"4k\""))).unwrap();
    assert_eq!(compare_paths(&old, &new).unwrap(), clean);

    for (text, error) in [
        (r#"{"schema": 2, "results": 1}"#, "schema 2 is not schema 1"),
        ("<html>", "not JSON"),
        ("[]", "not a result file"),
    ] {
        std::fs::write(&new, text).unwrap();
        let message = format!("{:#}", compare_paths(&old, &new).unwrap_err());
        assert!(message.contains(error) && message.contains("results-f16.json"), "{message}");
    }
}

#[test]
fn only_arms_of_one_experiment_get_intervals() {
    let (first, mut made) = (Folder::of(&full_run()), full_run());
    let within = compare_paths(&first.path.join("results-default.json"), &first.path.join("results-f16.json")).unwrap();
    assert!(words(&within).contains("1.21 (+20.7%) 1.180 to 1.235 faster"), "{within}");

    (made.records.experiment.id, made.records.experiment.machine.cpu) = ("other".into(), Some("Newer CPU".into()));
    let across = words(&compare_paths(&first.path, &Folder::of(&made).path).unwrap());
    assert!(across.find("cpu Example CPU Newer CPU").unwrap() < across.find("prompt_tps").unwrap(), "{across}");
    assert!(across.matches("were not interleaved").count() == 2 && !across.contains("faster"), "{across}");
}

#[test]
fn of_long_command_lines_the_flags_that_differ_are_shown() {
    let folder = |flags: &str| {
        let line = format!("strata serve --threads {flags} --model {}.gguf --batch {flags}", "long-name".repeat(30));
        let mut made = MadeUp::new("A", &["4K"]).run(|_, _, _| 100.0);
        made.plan().arms[0].command = line.split(' ').map(String::from).collect();
        Folder::of(&made)
    };
    let text = words(&compare_paths(&folder("1").path, &folder("4").path).unwrap());
    assert!(text.contains("launch … --threads 1 … --batch 1 … --threads 4 … --batch 4 "), "{text}");
}

#[test]
fn the_arms_that_are_compared_and_those_left_out_are_named() {
    let three = Folder::of(&MadeUp::new("ABC", &["4K"]).run(|_, _, _| 100.0));
    let text = compare_paths(&Folder::of(&full_run()).path, &three.path).unwrap();
    for part in
        ["paired in order", "old: arm default", "new: arm a", "old: arm f16", "new: arm b", "new side has it: c."]
    {
        assert!(text.contains(part), "no `{part}` in {text}");
    }
}
