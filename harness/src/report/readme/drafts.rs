//! The drafts among each arm's tokens.

use crate::analyse::drafts::Drafts;
use crate::analyse::run::Run;
use crate::report::page::{Page, Table};

pub fn section(page: &mut Page, run: &Run) {
    let table = table(run);
    if !table.is_empty() {
        page.heading(2, "Drafts");
        page.text(
            "Tokens of the replies that were accepted drafts. Decode speed includes them, so it depends on the text.",
        );
        page.table(&table);
    }
}

/// A row for each cell in which any arm drafted.
pub fn table(run: &Run) -> Table {
    let mut table = Table::new(std::iter::once("Drafts".into()).chain(run.arms().map(|arm| run.label(arm))));
    for &cell in &run.cells {
        let arms: Vec<_> = run.arms().map(|arm| Drafts::of(run, arm, &[cell])).collect();
        if arms.iter().flatten().any(|drafts| drafts.offered + drafts.accepted > 0) {
            let shown = arms.into_iter().map(|drafts| match drafts {
                Some(Drafts { written, offered, accepted }) => {
                    format!("{accepted} of {written} tokens ({offered} offered)")
                }
                None => "unknown".into(),
            });
            table.row(std::iter::once(cell.name.clone()).chain(shown));
        }
    }
    table
}
