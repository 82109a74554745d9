//! A folder's README.md, one module per section. Its first screen has the finding, the notes, one table and one plot.
//! Every section after that is folded, and one without data is left out.

mod agent;
pub mod causes;
pub mod drafts;
pub mod health;
mod images;
pub mod interrupted;
pub mod kernel;
pub mod layouts;
pub mod load;
pub mod parity;
pub mod quality;
pub mod search;
pub mod setup;
pub mod speed;
pub mod summary;
pub mod untested;

use super::page::Page;
use super::plots::{self, Plot};
use super::{about, finding, notes, text};
use crate::analyse::Analysis;

/// The first screen explains this many changes.
const MOST_EXPLAINED: usize = 2;

pub fn page(analysis: &Analysis, plots: &[Plot]) -> String {
    let run = &analysis.run;
    let (first, later) = plots.split_at(plots.first().is_some_and(|plot| plot.file != plots::MEMORY).into());
    let show = |page: &mut Page, files: &[&str]| {
        later.iter().filter(|plot| files.contains(&plot.file)).for_each(|plot| page.image(&plot.title, plot.file));
    };
    let mut page = Page::for_markdown();
    page.heading(1, &about::title(run));
    page.text(&finding::sentence(analysis));
    page.bullets(summary::lines(analysis, MOST_EXPLAINED));
    page.markdown(notes::START);
    page.markdown(notes::END);
    page.table(&summary::table(analysis));
    first.iter().for_each(|plot| page.image(&plot.title, plot.file));

    page.fold(|page| {
        if !analysis.cautions.is_empty() {
            page.heading(2, &format!("Read first: {}", text::count(analysis.cautions.len(), "warning")));
            page.bullets(analysis.cautions.iter().map(ToString::to_string));
        }
    });
    page.fold(|page| setup::section(page, run));
    page.fold(|page| setup::differences_section(page, run));
    page.fold(|page| {
        speed::section(page, analysis);
        show(page, &[plots::SWEEP, plots::RATIOS, plots::LENGTHS, plots::BOOTS]);
    });
    page.fold(|page| causes::section(page, analysis));
    page.fold(|page| search::section(page, analysis));
    page.fold(|page| {
        load::section(page, analysis);
        show(page, &[plots::LOAD]);
    });
    page.fold(|page| drafts::section(page, run));
    page.fold(|page| layouts::section(page, analysis));
    page.fold(|page| agent::section(page, run));
    page.fold(|page| images::section(page, run));
    page.fold(|page| kernel::section(page, analysis));
    page.fold(|page| quality::section(page, analysis));
    page.fold(|page| parity::section(page, analysis));
    page.fold(|page| interrupted::section(page, run));
    page.fold(|page| {
        health::section(page, analysis);
        show(page, &[plots::MEMORY]);
    });
    page.fold(|page| {
        page.heading(2, "What was not tested");
        page.bullets(untested::list(analysis));
    });
    page.markdown(
        "---\n\nAll but the notes is written by `strata-bench report` from [experiment.json](experiment.json) and \
         [requests.jsonl](requests.jsonl). [METHODS.md](METHODS.md) says how to repeat the run.",
    );
    page.finish()
}
