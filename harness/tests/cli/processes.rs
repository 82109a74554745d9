//! Interruptions, `resume`, and what is left running.

use std::io::Write;
use std::path::Path;
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpgid};
use serde_json::json;
use strata_bench::record::Records;

use crate::bench::{Bench, Ended, SEED, assert_near, eventually, survivors};

/// A run whose third boot hangs.
fn stuck_run(bench: &Bench, orphans: bool) -> Child {
    let b = json!({"gain_pct": 10, "fault": "silent", "faulty_start": 5, "orphans": orphans});
    let line = bench.abba_line(json!({}), b, "--cells 600 --boots 2 --needles none");
    let child = bench.command(&line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    eventually(|| bench.journal().contains("stuck"));
    child
}

fn only_folder(bench: &Bench) -> std::path::PathBuf {
    bench.path("bench/results").read_dir().unwrap().next().unwrap().unwrap().path()
}

fn resume_finishes(bench: &Bench) {
    let ended = bench.run(&format!("resume '{}'", only_folder(bench).display())).exits(0).passes_check();
    assert_eq!(bench.starts(), ["ab", "abb", "ab", "ba"].concat(), "priming, the first sitting, priming, the rest");
    assert_eq!(ended.records().boots().iter().map(|boot| boot.voided).collect::<Vec<_>>(), [0, 0, 1, 0]);
    assert_near(&ended.row("b", "600", "prompt_tps")["ratio"], 1.1);
    assert!(ended.text("README.md").contains("Boot 3 of b was interrupted and done again"));
    assert_eq!(ended.json("parity.json")["floor"]["prompts"], 12, "the baseline's answers outlast the interruption");
    assert!(!bench.journal().contains("survivor") && survivors(&bench.journal()).is_empty());
}

#[test]
fn ctrl_c_leaves_no_process_and_a_report_and_resume_redoes_only_the_open_boot() {
    let bench = Bench::new();
    let child = stuck_run(&bench, true);
    bench.run(&format!("resume '{}'", only_folder(&bench).display())).exits(1).says("still going");
    kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGINT).unwrap();
    let ended = bench.ended(child.wait_with_output().unwrap()).exits(130).says("strata-bench resume");
    assert_eq!(survivors(&bench.journal()), []);
    assert_near(&ended.json("results-b.json")["results"]["prompts"]["600"]["prompt_tps"]["median"], 1100.0);
    assert_eq!(ended.text(".resume/.gitignore"), "*\n");
    resume_finishes(&bench);
}

#[test]
fn ctrl_c_in_the_only_boot_still_shows_the_cells_before_it() {
    let bench = Bench::new();
    let server = bench.server("lone", json!({"fault": "silent with tools"}));
    let mut command = bench.command(&format!("--command '{server}' --cells 300,agent --runs 1 {SEED}"));
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    eventually(|| bench.journal().contains("stuck"));
    kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGINT).unwrap();
    let ended = bench.ended(child.wait_with_output().unwrap()).exits(130).says("1 (unfinished)");
    assert!(ended.text("README.md").contains("| 1 (unfinished) | default | 300 | 1000 |"), "{}", ended.stdout);
}

#[test]
fn a_file_that_changes_during_a_run_stops_it_until_it_is_restored() {
    for (file, cause) in [
        ("wrapper", "the program of arm default has changed"),
        ("server.py", "the file server.py of arm default has changed"),
        ("settings.json", "the file settings.json of arm default has changed"),
        ("model.gguf", "the model of arm default has changed"),
    ] {
        let bench = Bench::new();
        bench.server("real", json!({}));
        // Changes the file in the first boot, which is the second start.
        let change = format!("[ \"$(grep -c ^start journal)\" = 1 ] && echo '#' >> {file}");
        bench.program("wrapper", &format!("{change}\nexec ./real $1"));
        for name in ["server.py", "settings.json", "model.gguf"] {
            bench.executable(name, "#\n");
        }
        let original = std::fs::read_to_string(bench.path(file)).unwrap();
        let command = "./wrapper {port} server.py --config settings.json -m {model}";
        let ended = bench.run(&format!("--command '{command}' --cells 300 --boots 2 {SEED}")).exits(1).says(cause);
        let resume = format!("resume '{}'", ended.folder().display());
        bench.run(&resume).exits(1).says(cause);
        assert_eq!(bench.starts(), "real".repeat(2), "priming and one boot");
        bench.executable(file, &original);
        bench.run(&resume).exits(0).passes_check();
    }
}

#[test]
fn kill_9_leaves_no_process_and_a_cut_off_line_loses_nothing_else() {
    let bench = Bench::new();
    let mut bystander = std::process::Command::new("sleep").arg("600").spawn().unwrap();
    let mut child = stuck_run(&bench, true);
    child.kill().unwrap();
    child.wait().unwrap();
    eventually(|| survivors(&bench.journal()).is_empty());

    let mut records = std::fs::File::options().append(true).open(only_folder(&bench).join("requests.jsonl")).unwrap();
    records.write_all(br#"{"format":1,"at_s":9.5,"boot":2,"eve"#).unwrap();
    let original = std::fs::read_to_string(bench.path("b")).unwrap();
    bench.executable("b", &format!("{original}# rebuilt"));
    bench.run(&format!("resume '{}'", only_folder(&bench).display())).exits(1).says("arm b has changed");
    bench.executable("b", &original);
    resume_finishes(&bench);

    assert!(bystander.try_wait().unwrap().is_none());
    bystander.kill().unwrap();
    bystander.wait().unwrap();
}

#[test]
fn resume_ends_a_server_whose_guard_was_killed_too() {
    let bench = Bench::new();
    let mut child = stuck_run(&bench, false);
    let server = survivors(&bench.journal())[0];
    let guard = getpgid(Some(Pid::from_raw(server.as_u32().cast_signed()))).unwrap();
    assert_ne!(guard, getpgid(None).unwrap());
    kill(guard, Signal::SIGKILL).unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(survivors(&bench.journal()), [server]);
    resume_finishes(&bench);
}

#[test]
fn a_full_disk_stops_the_run_with_whole_records_and_resume_finishes_it() {
    let bench = Bench::new();
    // Files end at 8 KiB, and a write beyond that fails as it would on a full disk.
    let limited = format!("trap '' XFSZ; ulimit -f 16; exec '{}' \"$@\"", env!("CARGO_BIN_EXE_strata-bench"));
    bench.program("limited", &limited);
    let line = bench.abba_line(json!({}), json!({"gain_pct": 10}), "--cells chat,600 --boots 2 --no-parity --quiet");
    let output = bench.command_of("sh", &format!("limited {line}")).output().unwrap();
    let ended = bench.ended(output).exits(1).says("requests.jsonl: File too large").says("strata-bench resume");
    assert_eq!(ended.stderr.matches("error:").count(), 1, "{}", ended.stderr);
    assert!(!Records::read(&only_folder(&bench)).unwrap().cut_off && survivors(&bench.journal()).is_empty());

    let ended = bench.run(&format!("resume '{}'", only_folder(&bench).display())).exits(0).passes_check();
    assert_near(&ended.row("b", "600", "prompt_tps")["ratio"], 1.1);
}

fn killed_run(bench: &Bench) -> String {
    let mut child = stuck_run(bench, false);
    child.kill().unwrap();
    child.wait().unwrap();
    eventually(|| survivors(&bench.journal()).is_empty());
    only_folder(bench).display().to_string()
}

fn copy_folder(from: &Path, to: &Path) {
    assert!(std::process::Command::new("cp").arg("-Rp").args([from, to]).status().unwrap().success());
}

#[test]
fn resume_runs_only_what_this_user_recorded_and_check_advises_nothing_else() {
    let bench = Bench::new();
    let folder = killed_run(&bench);
    let [resume, check] = ["resume", "check"].map(|command| format!("{command} '{folder}'"));
    bench.run(&check).exits(1).says("strata-bench resume");
    let is_refused = |run: &dyn Fn(&str) -> Ended| {
        run(&resume).exits(1).says("its commands were not run");
        let checked = run(&check).exits(1).says(".resume: ").says("missing boots");
        assert!(!checked.stdout.contains("strata-bench resume"), "{}", checked.stdout);
        assert_eq!(bench.starts(), "ababb");
    };

    is_refused(&|line| {
        let mut command = bench.command(line);
        command.env("HOME", bench.path("stranger")).env("XDG_STATE_HOME", bench.path("stranger/state"));
        bench.ended(command.output().unwrap())
    });
    let setup = Path::new(&folder).join(".resume/setup.json");
    let recorded = std::fs::read_to_string(&setup).unwrap();
    std::fs::write(&setup, recorded.replace(r#""{port}""#, r#""{port}","--more""#)).unwrap();
    is_refused(&|line| bench.run(line));
    std::fs::write(&setup, recorded).unwrap();

    // As a release without seals left it.
    std::fs::remove_file(setup.with_file_name("seal")).unwrap();
    is_refused(&|line| bench.run(line));
    bench.run(&format!("{resume} --adopt")).exits(0).passes_check();
}

#[test]
fn resume_finishes_a_run_that_was_killed_at_any_point_of_its_ending() {
    let bench = Bench::new();
    let folder = std::path::PathBuf::from(killed_run(&bench));
    copy_folder(&folder.join(".resume"), &bench.path("state-at-the-end"));
    resume_finishes(&bench);
    let (starts, names) = (bench.starts(), || folder.read_dir().unwrap().count());
    let (whole, report) = (names(), std::fs::read(folder.join("README.md")).unwrap());
    let (records, index) = (folder.join("requests.jsonl"), bench.path("bench/results/COMMUNITY.md"));

    // Killed before the last record, after it, inside the deletion of `.resume/`, and inside the report.
    for step in 0..4 {
        if step == 0 {
            let lines = std::fs::read_to_string(&records).unwrap();
            std::fs::write(&records, lines.trim_end().rsplit_once('\n').unwrap().0).unwrap();
        }
        if step < 3 {
            copy_folder(&bench.path("state-at-the-end"), &folder.join(".resume"));
        }
        match step {
            2 => std::fs::remove_file(folder.join(".resume/setup.json")).unwrap(),
            3 => std::fs::write(folder.join(".README.md.partial"), "# Half").unwrap(),
            _ => {}
        }
        ["README.md", "manifest.json"].iter().for_each(|name| std::fs::remove_file(folder.join(name)).unwrap());
        std::fs::write(&index, "").unwrap();
        let ended = bench.run(&format!("resume '{}'", folder.display())).exits(0).passes_check();
        assert!(ended.records().is_finished() && ended.text("README.md").as_bytes() == report, "step {step}");
        assert_eq!((names(), bench.starts()), (whole, starts.clone()), "step {step}");
        assert!(std::fs::read_to_string(&index).unwrap().contains("-community-"), "step {step}");
    }
}
