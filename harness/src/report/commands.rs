//! The subcommands that only read and write folders.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;

use super::check::{self, Level};
use super::closing::PULL_REQUEST_FILE;
use super::text::{count, one_line};
use super::{README_FILE, files, index};
use crate::record::EXPERIMENT_FILE;

/// A reader that has gone away, such as `head`, is no error.
fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}

fn exit_code(is_sound: bool) -> ExitCode {
    if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[derive(Args, Debug)]
#[command(after_help = "Example:\n  strata-bench report bench/results/2026-10-19-community-rx-6700-xt-granite")]
pub struct ReportArgs {
    /// A result folder. Its notes and scripts/ are kept
    #[arg(value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    pub folder: PathBuf,
}

impl ReportArgs {
    pub fn run(&self) -> Result<ExitCode> {
        let folder = &self.folder;
        files::names(folder)?;
        let has_records = files::exists(&folder.join(EXPERIMENT_FILE));
        ensure!(
            has_records,
            "{}: no {EXPERIMENT_FILE}; for the original script's files, use compare",
            folder.display()
        );
        let outcome = super::write_folder(folder)?;
        let [readme, pull_request] =
            [README_FILE, PULL_REQUEST_FILE].map(|name| folder.join(name).display().to_string());
        print(&format!("{}\nReport: {readme}\nText for a pull request: {pull_request}\n", outcome.closing_table));
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args, Debug)]
#[command(
    after_help = "Exits with 1 if any folder has a fault; warnings leave it at 0. It follows no links, and reads at most \
    1,000 files\nand 1 GiB of a folder: 256 MiB of a file, 32 MiB of a JSON or Markdown file.\n\n\
    Example:\n  strata-bench check bench/results/*/"
)]
pub struct CheckArgs {
    /// Result folders, ours or the original script's
    #[arg(value_name = "DIR", required = true, value_hint = clap::ValueHint::DirPath)]
    pub folders: Vec<PathBuf>,
}

impl CheckArgs {
    pub fn run(&self) -> Result<ExitCode> {
        let mut is_sound = true;
        for folder in &self.folders {
            if self.folders.len() > 1 && index::is_index_file(folder) {
                continue;
            }
            let findings = check::check(folder);
            let faults = findings.iter().filter(|finding| finding.level == Level::Fault).count();
            let verdict = if faults == 0 { "ok".into() } else { format!("FAILED, {}", count(faults, "fault")) };
            let warnings = count(findings.len() - faults, "warning");
            print(&format!("{}: {verdict}, {warnings}\n", one_line(&folder.display().to_string())));
            findings.iter().for_each(|finding| print(&format!("  {finding}\n")));
            is_sound &= faults == 0;
        }
        Ok(exit_code(is_sound))
    }
}

#[derive(Args, Debug)]
#[command(
    after_help = "Writes COMMUNITY.md and community.csv there, and docs/COMMUNITY_BENCHMARKS.md beside bench/. A folder that cannot \
    be read\nis named and left out, and the exit code is then 1.\n\nExample:\n  strata-bench index"
)]
pub struct IndexArgs {
    /// The folder that holds the result folders
    #[arg(value_name = "DIR", default_value = "bench/results", value_hint = clap::ValueHint::DirPath)]
    pub results: PathBuf,
}

impl IndexArgs {
    pub fn run(&self) -> Result<ExitCode> {
        let built = index::build(&self.results)?;
        built.name_the_broken();
        print(&format!("Indexed {} in:\n", count(built.folders, "folder")));
        built.files.iter().for_each(|file| print(&format!("  {}\n", file.display())));
        Ok(exit_code(built.broken.is_empty()))
    }
}

#[derive(Args, Debug)]
#[command(after_help = "Examples:\n  strata-bench compare results-default.json results-f16.json\n  \
    strata-bench compare bench/results/last-month bench/results/today")]
pub struct CompareArgs {
    /// A result folder or file, ours or the original script's
    pub old: PathBuf,
    /// Another; each ratio is this over OLD
    pub new: PathBuf,
}

impl CompareArgs {
    pub fn run(&self) -> Result<ExitCode> {
        print(&super::compare_paths(&self.old, &self.new)?);
        Ok(ExitCode::SUCCESS)
    }
}
