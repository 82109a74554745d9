//! The two short forms of a report: the table that closes a run, and the text of a pull request.

use super::page::Page;
use super::readme::{drafts, interrupted, kernel, layouts, parity, setup, speed, untested};
use super::{about, finding, text};
use crate::analyse::Analysis;
use crate::analyse::summary::distinct;

pub const PULL_REQUEST_FILE: &str = "pull-request.txt";

/// Different failures beyond these are only in the README.
const MOST_FAILURES: usize = 5;
/// How many failures are searched for different ones.
const MOST_SEARCHED: usize = 1000;

pub fn table(analysis: &Analysis) -> String {
    let run = &analysis.run;
    let mut page = Page::for_terminal();
    page.table(&setup::differences(run));
    page.table(&speed::overview(analysis, true));
    page.table(&drafts::table(run));
    page.table(&layouts::control(analysis));
    page.table(&kernel::table(analysis));
    page.table(&parity::table(analysis));
    page.table(&interrupted::table(run));
    let failures = analysis.failures.iter().take(MOST_SEARCHED).map(|failure| {
        let arm = text::maybe(failure.arm, |arm| format!("{}, ", run.name(arm)));
        format!("Failed: {arm}{}: {}", failure.place, text::shortened(failure.error, 300))
    });
    let failures = distinct(failures).into_iter().take(MOST_FAILURES);
    let skipped = run.skipped().into_iter().map(|(cell, reason)| format!("Skipped {cell}: {reason}"));
    let warnings = analysis.cautions.iter().map(|caution| format!("Warning: {caution}"));
    let leads = distinct(analysis.lead_rows().map(|row| row.metric));
    let explained = leads
        .into_iter()
        .flat_map(|metric| speed::explanations(analysis, metric))
        .chain(parity::explanations(analysis));
    page.bullets(explained.chain(skipped).chain(failures).chain(warnings));
    page.text(&finding::sentence(analysis));
    page.finish()
}

/// In the form of a commit message: the title, an empty line, and the text in Markdown.
pub fn pull_request(analysis: &Analysis) -> String {
    let run = &analysis.run;
    let mut page = Page::for_markdown();
    page.text(&finding::sentence(analysis));
    page.table(&setup::differences(run));
    page.table(&speed::overview(analysis, false));
    page.table(&drafts::table(run));
    page.table(&kernel::table(analysis));
    page.table(&parity::table(analysis));
    page.bullets(analysis.cautions.iter().map(ToString::to_string));
    page.markdown("**Not tested**");
    page.bullets(untested::list(analysis));
    page.markdown("**Command**");
    page.code(&text::command(&run.records.experiment.command));
    page.markdown(
        "The folder's README.md has the full report. `strata-bench check` recomputes it from the raw records.",
    );
    format!("Add a benchmark: {}\n\n{}", text::one_line(&about::title(run)), page.finish())
}
