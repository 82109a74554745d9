use super::*;
use crate::report::check::{Level, check};
use crate::report::manifest::digest;
use crate::report::write_folder;

fn found(folder: &Path, level: Level) -> String {
    check(folder).iter().filter(|finding| finding.level == level).map(|finding| format!("{finding}\n")).collect()
}

fn assert_fault(folder: &Folder, expected: &str) {
    let faults = found(&folder.path, Level::Fault);
    assert!(faults.contains(expected), "{expected:?} is not among:\n{faults}");
}

/// Makes the manifest vouch for a file as it is now, as that release's `report` would have.
fn reseal(folder: &Folder, name: &str, release: &str) {
    let mut manifest = folder.json("manifest.json");
    (manifest["derived"][name], manifest["release"]) = (digest(name, &folder.read(name)).into(), release.into());
    folder.write("manifest.json", &manifest.to_string());
}

#[test]
fn an_untouched_folder_passes_however_it_was_saved() {
    let folder = Folder::of(&full_run());
    folder.add_note("Pull request: #12\n\nAbout 1.2x, or 21% at 4K on the Example GPU, in 3 rounds, with gcc 10.3.0.");
    folder.write("scripts/run.sh", "#!/usr/bin/env bash\nstrata-bench --api-key \"$KEY\"\n");
    assert_eq!(check(&folder.path), []);
    let before = folder.files();
    before.iter().for_each(|(name, text)| folder.write(name, &with_mark_and_crlf(text)));
    assert_eq!(check(&folder.path), []);
    write_folder(&folder.path).unwrap();
    let derived = |files: Vec<(String, String)>| {
        files.into_iter().filter(|(_, text)| !text.starts_with('\u{feff}')).collect::<Vec<_>>()
    };
    assert!(derived(folder.files()).iter().all(|file| before.contains(file)));
}

#[test]
fn an_edit_is_found_in_any_file() {
    let edits = [
        ("README.md", "| 1.207 ", "| 1.307 ", "README.md: edited at line"),
        ("README.md", "are close", "are identical", "README.md: edited at line 3"),
        ("METHODS.md", "seed was 0", "seed was 1", "METHODS.md: edited"),
        ("pull-request.txt", "faster", "far faster", "pull-request.txt: edited"),
        ("ratios.svg", "+20.7%", "+30.7%", "ratios.svg: edited"),
        ("comparison.json", "\"ratio\": 1.2", "\"ratio\": 1.3", ".rows[0].ratio is 1.3"),
        ("comparison.json", "\"faster\"", "\"slower\"", ".rows[0].verdict is not what the records give"),
        ("parity.json", "\"close\"", "\"identical\"", ".rows[0].verdict"),
        ("results-f16.json", "\"median\": 3", "\"median\": 4", ".results.chat.decode_tps.median"),
        ("experiment.json", "\"seed\": 0", "\"seed\": 1", "experiment.json: edited"),
        ("requests.jsonl", "\"prompt_n\":4096", "\"prompt_n\":3096", "but the records give"),
        ("engine-log-f16.txt", "loaded", "flew", "engine-log-f16.txt: edited"),
        ("experiment.json", "\"format\": 1", "\"format\": 2", "format 2 is newer"),
    ];
    let folder = Folder::of(&full_run());
    for (name, old, new, expected) in edits {
        let before = folder.read(name);
        folder.replace(name, old, new);
        assert_fault(&folder, expected);
        folder.write(name, &before);
    }
    folder.write("results-fast.json", &folder.read("results-f16.json"));
    std::fs::remove_file(folder.path.join("engine-log-f16.txt")).unwrap();
    assert_fault(&folder, "results-fast.json: does not come from these records");
    assert_fault(&folder, "engine-log-f16.txt: missing");
}

#[test]
fn records_taken_out_are_found_even_after_a_new_report() {
    let without = |is_dropped: fn(&Entry) -> bool| {
        let mut made = full_run();
        made.records.entries.retain(|entry| !is_dropped(entry));
        Folder::of(&made)
    };
    assert_fault(&without(|entry| entry.boot == Some(2)), "missing boots: 3 of 6");
    let slow_request = |entry: &Entry| {
        entry.boot == Some(1) && matches!(&entry.event, Event::Request(request) if request.cell == "4K")
    };
    assert_fault(&without(slow_request), "boot 2 has 0 requests of 4K");

    let mut made = full_run();
    made.boot(1, |_| 5000.0);
    assert_fault(&Folder::of(&made), "boot 2 was run again");
    let mut made = full_run();
    made.records.entries.retain(|entry| entry.boot < Some(4));
    made.push(None, Event::Looked { boots: 4, decided: true });
    assert_fault(&Folder::of(&made), "no planned look there");
}

#[test]
fn a_leak_is_found_in_any_file_and_not_repeated() {
    let leaks = [
        ("engine-log-f16.txt", "open /home/alice/m.gguf", "engine-log-f16.txt: line 1 leaks a home path"),
        ("scripts/deep/run.ps1", "\ncd C:\\Users\\alice\\strata", "run.ps1: line 2 leaks a home path"),
        ("scripts/wide.txt", "m\0a\0i\0l\0 \0a\0l\0i\0c\0e\0@\0e\0x\0.\0o\0r\0g\0", "leaks an e-mail address"),
        ("scripts/config.json", r#"{"dir": "\/home\/alice\/x"}"#, "leaks a home path"),
        ("scripts/args.json", r#"["--api-key", "alice"]"#, "leaks a key"),
        (".env", "HF_TOKEN=alice", ".env: line 1 leaks a key"),
        ("scripts/gpu.txt", "GPU-8a1b2c3d-1111-2222-3333-444455556666", "leaks a serial number"),
        ("boots.svg", "<!-- 192.168.1.7 -->", "leaks a network address"),
    ];
    let folder = Folder::of(&full_run());
    leaks.iter().for_each(|(name, text, _)| folder.write(name, text));
    folder.add_note("Write to alice@example.org");
    let faults = found(&folder.path, Level::Fault);
    assert!(leaks.iter().all(|(_, _, expected)| faults.contains(expected)), "{faults}");
    assert!(faults.contains("README.md: line") && !faults.contains("alice"), "{faults}");

    let mut made = full_run();
    made.push(None, Event::Failure { place: "4K".into(), error: "no /Users/alice/m.gguf".into() });
    assert_fault(&Folder::of(&made), "requests.jsonl: line");
}

#[test]
fn weak_evidence_gets_warnings_and_passes() {
    let folder = Folder::of(&MadeUp::new("AB", &["4K"]).run(|boot, _, _| [100.0, 102.0][boot]));
    folder.add_note("It is 2% faster at 102 tokens/s, and 3x or 35% faster at 1,234.5 elsewhere.");
    assert_eq!(found(&folder.path, Level::Fault), "");
    let warnings = found(&folder.path, Level::Warning);
    for expected in ["One boot", "No parity", "no table has: 3x, 35% and 1,234.5\n"] {
        assert!(warnings.contains(expected), "{warnings}");
    }
}

#[test]
fn another_wording_is_no_fault_but_another_figure_is() {
    let folder = Folder::of(&full_run());
    folder.replace("README.md", "## Speed", "## How fast it was");
    folder.replace("comparison.json", "the interval excludes 1", "it moved");
    ["README.md", "comparison.json"].iter().for_each(|name| reseal(&folder, name, "0.0.1"));
    assert_eq!(check(&folder.path), []);
    folder.replace("README.md", "| 1.207 ", "| 1.907 ");
    reseal(&folder, "README.md", env!("CARGO_PKG_VERSION"));
    assert_fault(&folder, "figures that the records do not give: 1.907");
}

#[test]
fn another_verdict_is_a_fault_even_under_a_rewritten_manifest() {
    for (from, to) in [("speed is faster", "speed is slower"), ("are close", "are identical")] {
        let folder = Folder::of(&full_run());
        folder.replace("README.md", from, to);
        reseal(&folder, "README.md", env!("CARGO_PKG_VERSION"));
        assert_fault(&folder, "verdicts that the records do not give");
    }
}

#[test]
fn a_cut_off_last_line_loses_only_that_line() {
    let folder = Folder::of(&full_run());
    let (before, requests) = (folder.files(), folder.read("requests.jsonl"));
    folder.write("requests.jsonl", &requests[..requests.len() - 9]);
    assert_eq!(found(&folder.path, Level::Fault), "");
    assert!(found(&folder.path, Level::Warning).contains("cut off"));
    write_folder(&folder.path).unwrap();
    assert!(folder.files().iter().all(|file| before.contains(file) || file.0 == "requests.jsonl"));
}

#[cfg(unix)]
#[test]
fn links_are_not_followed_and_big_files_not_read() {
    let folder = Folder::of(&full_run());
    let outside = folder.path.with_file_name("outside.txt");
    std::fs::write(&outside, "/home/alice/secret").unwrap();
    std::fs::remove_file(folder.path.join("METHODS.md")).unwrap();
    std::os::unix::fs::symlink(&outside, folder.path.join("METHODS.md")).unwrap();
    std::fs::File::create(folder.path.join("big.txt")).unwrap().set_len(257 << 20).unwrap();
    let faults = found(&folder.path, Level::Fault);
    assert!(
        faults.contains("METHODS.md: a link") && faults.contains("limit of 256 MiB") && !faults.contains("leaks"),
        "{faults}"
    );
    write_folder(&folder.path).unwrap();
    assert_eq!(std::fs::read_to_string(outside).unwrap(), "/home/alice/secret");
}

#[test]
fn the_originals_folder_is_checked_as_far_as_its_data_goes() {
    let folder = tempfile::tempdir().unwrap();
    save_original(folder.path());
    std::fs::write(folder.path().join("README.md"), "From 200 to 350 tokens/s: 1.75x, or 1.9x when warm.").unwrap();
    assert_eq!(found(folder.path(), Level::Fault), "");
    assert!(found(folder.path(), Level::Warning).contains("no result file gives: 1.9x\n"));
    let edited = |old, new| {
        std::fs::write(folder.path().join("results-f16.json"), original_file([349.0, 350.0, 360.0]).replace(old, new))
            .unwrap();
        found(folder.path(), Level::Fault)
    };
    assert!(edited("\"median\": 350", "\"median\": 355").contains("is 355.0, but its rows give 350"));
    assert!(edited("360.0", "390.0").contains("prompt_tps of 390, but 4000 tokens in"));
}
