//! Records which commit and compiler a binary came from, for `--version` and `/props`.

use std::path::Path;
use std::process::Command;

fn output(program: &str, arguments: &[&str]) -> Option<String> {
    let output = Command::new(program).args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn commit() -> Option<String> {
    // `cargo package` leaves this file, and no repository.
    if let Ok(record) = std::fs::read_to_string(".cargo_vcs_info.json") {
        return record.split('"').find(|word| word.len() == 40).map(|hash| hash[..12].to_owned());
    }
    let git = |arguments: &[&str]| output("git", arguments);
    git(&["ls-files", "--error-unmatch", "build.rs"])?;
    let moves_with_head = ["HEAD", "logs/HEAD"].into_iter().filter_map(|name| git(&["rev-parse", "--git-path", name]));
    let sources = ["src", "../kernels"];
    for path in moves_with_head.chain(sources.map(String::from)).filter(|path| Path::new(path).exists()) {
        println!("cargo::rerun-if-changed={path}");
    }
    let changes = git(&[&["--no-optional-locks", "status", "--porcelain", "--"], &sources[..]].concat())?;
    Some(git(&["rev-parse", "--short=12", "HEAD"])? + if changes.is_empty() { "" } else { "-dirty" })
}

fn main() {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let rustc = output(&variable("RUSTC"), &["--version"]).unwrap_or_default();
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=STRATA_COMMIT={}", commit().as_deref().unwrap_or("unknown"));
    println!("cargo::rustc-env=STRATA_RUSTC={}", rustc.split(" (").next().unwrap_or_default());
    println!("cargo::rustc-env=STRATA_PROFILE={}", variable("PROFILE"));
}
