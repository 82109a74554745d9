//! What the arms' programs and their model are.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Hashes, Process, process};
use crate::plan::{Kind, Launcher, flag_value};
use crate::record::Build;

/// The hash of the arm's program, and what a `strata` build says of itself. Nothing else is run to ask.
pub async fn describe_build(launcher: &Launcher, hashes: &Hashes, mark: &str) -> Result<Option<Build>> {
    let Some(program) = &launcher.program else { return Ok(None) };
    // First, so that a build which lands between the two is noticed before the first boot.
    let sha256 = hashes.of(program);
    let version = match launcher.kind {
        Kind::OwnEngine => strata_engine::VERSION.into(),
        Kind::Build => {
            let launcher = Launcher { words: vec!["--version".into()], ..launcher.clone() };
            output(&launcher, mark, Duration::from_secs(10)).await.unwrap_or_default().join(" ")
        }
        _ => String::new(),
    };
    let file_name = program.file_name().unwrap_or_default().to_string_lossy().into();
    Ok(Some(Build { file_name, sha256, ..Build::from_version(&version) }))
}

impl Build {
    /// Reads a line such as `strata 0.1.0 (commit 539d23e0c1aa, rustc 1.95.0, release)`.
    pub fn from_version(line: &str) -> Self {
        let find = |pattern| regex::Regex::new(pattern).ok()?.find(line).map(|found| found.as_str().to_owned());
        Self {
            version: find(r"\b\d+\.\d+\.\d+[\w.+-]*"),
            commit: find(r"\b[0-9a-f]{7,40}\b(-dirty)?"),
            compilers: find(r"rustc \d[\w.-]*").into_iter().collect(),
            ..Self::default()
        }
    }
}

/// The lines of a command that ends well within `patience`.
pub async fn output(launcher: &Launcher, mark: &str, patience: Duration) -> Result<Vec<String>> {
    let (sender, lines) = mpsc::channel();
    let mut process = Process::start(launcher, 0, mark, Box::new(move |line| _ = sender.send(line.to_owned())))?;
    let status = process.exit_status(patience).await;
    let tail = process.stop();
    let status = status.with_context(|| format!("no answer in {} s", patience.as_secs()))?;
    anyhow::ensure!(status.success(), "{status}: {}", tail.lines().last().unwrap_or_default());
    Ok(lines.try_iter().collect())
}

/// The answer of `strata fetch --json`.
#[derive(Clone, Debug, Deserialize)]
pub struct ModelFile {
    pub path: String,
    pub trained_context: Option<u32>,
    mtp: Option<PathBuf>,
    mmproj: Option<PathBuf>,
}

impl ModelFile {
    /// The files that the launcher's server loads beside this one, though no flag names them.
    pub fn found_by(&self, launcher: &Launcher) -> Vec<PathBuf> {
        let is_found = |flag| launcher.kind.is_engine() && flag_value(&launcher.words, flag).is_none();
        let files = [("--mtp", &self.mtp), ("--mmproj", &self.mmproj)];
        files.into_iter().filter(|(flag, _)| is_found(flag)).filter_map(|(_, file)| file.clone()).collect()
    }
}

/// Has this program's engine download and convert the model, with no deadline. With `show`, its progress and its error
/// go to the user's terminal. `None` if it failed.
pub fn fetch_model(model: &str, show: bool) -> Result<Option<ModelFile>> {
    let launcher = Launcher {
        kind: Kind::OwnEngine,
        program: Some(std::env::current_exe()?),
        words: vec!["fetch".into(), "--json".into(), format!("--model={model}")],
        env: Launcher::inherited().collect(),
        folder: std::env::current_dir()?,
        fingerprint: None,
        model_file: None,
        found_files: Vec::new(),
        script_hashes: Vec::new(),
    };
    let errors = if show { Stdio::inherit() } else { Stdio::null() };
    let output = process::command(&launcher, 0)?.stderr(errors).output().context("starting the engine")?;
    Ok(serde_json::from_slice(&output.stdout).ok().filter(|_| output.status.success()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_line_is_taken_apart() {
        let build = Build::from_version("strata 0.1.0 (commit 539d23e0c1aa, rustc 1.95.0, release)");
        assert_eq!((build.version.unwrap(), build.commit.unwrap()), ("0.1.0".into(), "539d23e0c1aa".into()));
        assert_eq!(build.compilers, ["rustc 1.95.0"]);
        assert_eq!(Build::from_version(strata_engine::VERSION).version.unwrap(), env!("CARGO_PKG_VERSION"));
    }
}
