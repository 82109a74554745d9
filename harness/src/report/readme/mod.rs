//! A folder's README.md, one module per section. A section without data is left out.

mod agent;
pub mod drafts;
mod health;
pub mod interrupted;
pub mod kernel;
pub mod layouts;
pub mod parity;
pub mod setup;
pub mod speed;
pub mod untested;

use super::page::Page;
use super::plots::{self, Plot};
use super::{about, finding, notes};
use crate::analyse::Analysis;

pub fn page(analysis: &Analysis, plots: &[Plot]) -> String {
    let run = &analysis.run;
    let show = |page: &mut Page, files: &[&str]| {
        plots.iter().filter(|plot| files.contains(&plot.file)).for_each(|plot| page.image(&plot.title, plot.file));
    };
    let mut page = Page::for_markdown();
    page.heading(1, &about::title(run));
    page.text(&finding::sentence(analysis));
    show(&mut page, &[plots::RATIOS]);
    if !analysis.cautions.is_empty() {
        page.heading(2, "Warnings");
        page.bullets(analysis.cautions.iter().map(ToString::to_string));
    }
    setup::section(&mut page, run);
    speed::section(&mut page, analysis);
    show(&mut page, &[plots::SWEEP, plots::LENGTHS, plots::BOOTS]);
    drafts::section(&mut page, run);
    layouts::section(&mut page, analysis);
    agent::sections(&mut page, run);
    kernel::sections(&mut page, analysis);
    parity::section(&mut page, analysis);
    interrupted::section(&mut page, run);
    health::section(&mut page, analysis);
    show(&mut page, &[plots::MEMORY]);
    page.heading(2, "What was not tested");
    page.bullets(untested::list(analysis));
    page.heading(2, "Contributor's notes");
    page.markdown(notes::START);
    page.markdown(notes::END);
    page.markdown(
        "---\n\nAll but the notes is written by `strata-bench report` from [experiment.json](experiment.json) and \
         [requests.jsonl](requests.jsonl). [METHODS.md](METHODS.md) says how to repeat the run.",
    );
    page.finish()
}
