//! What the session assumes about the device that it runs on.

use crate::load::Model;

/// The time that one more row adds to a decode pass, as a share of a pass of one row. A further row brings its own
/// experts, and a CPU has little arithmetic to spare.
pub(super) fn row_cost(model: &Model) -> f32 {
    match (is_card(model), model.facts().has_experts) {
        (true, true) if model.traffic().is_none() => 0.3,
        (_, true) => 0.45,
        (false, false) => 0.3,
        (true, false) => 0.2,
    }
}

/// Whether it pays to write KV pages before they are needed. RAM is slow when it is first written, and VRAM is not.
pub(super) fn prefaults_pages(model: &Model) -> bool {
    !is_card(model)
}

fn is_card(model: &Model) -> bool {
    model.device().free_vram.is_some()
}
