//! What the pictures of an image cell came to in each arm, and the encoder's part of the time.

use crate::analyse::run::Run;
use crate::analyse::summary::median;
use crate::record::{CellKind, Request};
use crate::report::page::{Page, Table};
use crate::report::text::{self, maybe};

pub fn section(page: &mut Page, run: &Run) {
    let mut table = Table::new(["Arm", "Prompt tokens", "Prompt (ms)", "Encoding (ms)", "First token (s)"]);
    for &cell in run.cells.iter().filter(|cell| matches!(cell.kind, CellKind::Image { .. })) {
        for arm in run.arms().filter(|&arm| run.counted(arm, cell).next().is_some()) {
            let middle = |figure: fn(&Request) -> Option<f64>| median(run.counted(arm, cell).filter_map(figure));
            table.row([
                run.label(arm),
                maybe(middle(|request| request.prompt_tokens.map(f64::from)), text::whole),
                maybe(middle(|request| request.timings?.prompt_ms), text::figure),
                maybe(middle(|request| request.images?.encode_ms), text::figure),
                maybe(middle(|request| request.ttft_s), text::figure),
            ]);
        }
    }
    if !table.is_empty() {
        page.heading(2, "Images");
        page.text(
            "Medians over the requests of the cell image, each with a new picture. The prompt's tokens include the \
             picture's, and its time includes encoding, so its rate does not compare with that of text. The time to \
             the first token also includes sending and unpacking the file.",
        );
        page.table(&table);
    }
}
