//! `check`: does everything in a folder follow from its raw records, and is nothing in it private?
//!
//! It only reads. A fault fails the folder; a warning is for the reviewer to weigh.

mod derived;
mod leaks;
mod numbers;
mod original;
mod records;
mod walk;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use super::text::{one_line, shortened};
use super::{files, render};
use crate::analyse::Analysis;
use crate::record::{EXPERIMENT_FILE, REQUESTS_FILE, Records};

/// Findings of one kind in one file beyond these are only counted.
const MOST_SHOWN: usize = 5;
/// The work grows with the product of these.
const MOST_ARMS: usize = 100;
const MOST_CELLS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Fault,
    Warning,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub level: Level,
    pub text: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let level = if self.level == Level::Fault { "fault" } else { "warning" };
        write!(out, "{level}: {}", shortened(&one_line(&self.text), 500))
    }
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn fault(&mut self, text: impl Into<String>) {
        self.0.push(Finding { level: Level::Fault, text: text.into() });
    }

    fn warn(&mut self, text: impl Into<String>) {
        self.0.push(Finding { level: Level::Warning, text: text.into() });
    }

    fn some_of(&mut self, level: Level, file: &str, texts: Vec<String>) {
        let more = texts.len().checked_sub(MOST_SHOWN + 1).map(|more| format!("{} more like these", more + 1));
        self.0.extend(
            texts
                .into_iter()
                .take(MOST_SHOWN)
                .chain(more)
                .map(|text| Finding { level, text: format!("{file}: {text}") }),
        );
    }
}

/// A folder's files by their paths inside it, as text without a byte-order mark or CRLF.
type Texts = BTreeMap<String, String>;

/// Faults first.
pub fn check(folder: &Path) -> Vec<Finding> {
    let mut findings = Findings::default();
    match walk::read(folder, &mut findings) {
        Ok(texts) => {
            let is_ours = [EXPERIMENT_FILE, REQUESTS_FILE, super::MANIFEST_FILE]
                .iter()
                .any(|name| files::exists(&folder.join(name)));
            let outcome = if is_ours {
                ours(folder, &texts, &mut findings)
            } else {
                original::check(folder, &texts, &mut findings)
            };
            let fresh = outcome.unwrap_or_else(|error| {
                findings.fault(format!("{error:#}"));
                Texts::new()
            });
            leaks::check(&texts, &fresh, &mut findings);
        }
        Err(error) => findings.fault(format!("{error:#}")),
    }
    findings.0.sort_by_key(|finding| finding.level);
    findings.0
}

/// Returns the derived files as this release writes them.
fn ours(folder: &Path, texts: &Texts, findings: &mut Findings) -> anyhow::Result<Texts> {
    let records = Records::read(folder)?;
    let plan = &records.experiment.plan;
    let is_modest = plan.arms.len() <= MOST_ARMS && plan.cells.len() <= MOST_CELLS;
    anyhow::ensure!(is_modest, "{EXPERIMENT_FILE}: more than the limit of {MOST_ARMS} arms or {MOST_CELLS} cells");
    let analysis = Analysis::of(&records);
    records::check(&analysis, findings);
    let fresh = render(&analysis)?;
    derived::check(&analysis.run, texts, &fresh, findings);
    Ok(fresh)
}
