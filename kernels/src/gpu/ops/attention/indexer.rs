//! The indexer, which chooses what sparse attention sees.

use std::ops::Range;

use super::args::{Rotation, Selection};
use crate::Result;
use crate::backend::{PAGE_TOKENS, Work};
use crate::gpu::abi::{Ptr, Rows, Scaling, StepRow, device_structs};
use crate::gpu::jit::family;
use crate::gpu::ops::builder::{Builder, Pass, moving};
use crate::gpu::ops::history::{self, History};
use crate::gpu::ops::inputs::{self, Pages};
use crate::gpu::ops::step::{Grid, Label};
use crate::gpu::ops::target::require;
use crate::network::Indexer;

family!(INDEXER = "attention/indexer.cu", {
    index_prepare(IndexerArgs), index_score(IndexerArgs), index_select(IndexerArgs)
});

/// Keys that a block of `index_score` takes at a time: 32 for each of four warps.
const SCORE_KEYS: usize = 128;

/// What a thread of `index_select` keeps in registers.
const HELD_SCORES: usize = 32;

/// Scores that are held at once; longer contexts take fewer rows at a time.
const MOST_SCORES: usize = 16 << 20;

device_structs! {
    struct IndexerArgs {
        query: Rows,
        /// Of the raw keys.
        history: History,
        query_norm: Scaling,
        key_norm: Scaling,
        rope: Rotation,
        pages: Pages,
        selection: Selection,
        steps: Ptr<StepRow>,
        /// `[rows, heads, width]`.
        queries: Ptr<u16>,
        pooled: Ptr<u16>,
        /// `[end_row - first_row, score_pitch]`.
        scores: Ptr<f32>,
        score_pitch: i32,
        first_row: i32,
        end_row: i32,
        rows_per_block: i32,
    }
}

/// How scratch holds the scores of some rows at a time.
#[derive(Debug, PartialEq, Eq)]
struct Scores {
    room: usize,
    pitch: usize,
    rows_at_once: usize,
}

impl Scores {
    /// The room is what the end of the context needs. Before that it holds more rows, which take fewer launches.
    fn new(rows: usize, blocks: usize, context_blocks: usize) -> Scores {
        let [pitch, longest] = [blocks, context_blocks].map(|blocks| blocks.max(1).next_multiple_of(SCORE_KEYS));
        let room = (MOST_SCORES / longest).next_multiple_of(16).min(rows) * longest;
        Scores { room, pitch, rows_at_once: if room / pitch >= rows { rows } else { room / pitch / 16 * 16 } }
    }
}

/// Runs of the step's rows, each with the form in which its selection is given. A prompt has masks for its
/// first `masked_budgets`, and lists after them.
pub fn select(
    builder: &mut Builder,
    op: &Indexer,
    rope: Rotation,
    masked_budgets: usize,
) -> Result<Vec<(Range<usize>, Selection)>> {
    let (rows, context, &Indexer { heads, width, block_tokens, budget_blocks, .. }) =
        (builder.rows, builder.resources.limits.context, op);
    // The first token that cannot see every block.
    let first_sparse = (budget_blocks + 1) * block_tokens - 1;
    if context <= first_sparse {
        return Ok(vec![(0..rows, Selection::default())]);
    }
    let fits = width.is_multiple_of(32) && width <= 256 && heads <= 8;
    require(fits, || format!("at most 8 indexer heads, a multiple of 32 up to 256 wide, not {heads} of {width}"))?;

    let end_of_masks = (masked_budgets * budget_blocks * block_tokens).min(context);
    let form = Selection {
        mask_words: (end_of_masks / block_tokens / 32 + 1) as i32,
        budget: budget_blocks as i32,
        block_tokens: block_tokens as i32,
        block_bits: block_tokens.ilog2() as i32,
        ..Selection::default()
    };
    let masked = Selection { mask: builder.scratch(rows * form.mask_words as usize), ..form };
    let listed = Selection { blocks: builder.scratch(rows * (budget_blocks + 1)), ..form };
    let most_keys = if let Pass::Prompt { start, .. } = builder.pass { start + rows } else { context };
    let most_blocks = most_keys / block_tokens;
    let Scores { room, pitch: score_pitch, rows_at_once } = Scores::new(rows, most_blocks, context / block_tokens);
    let keys = builder.buffer(op.key);
    let arguments = IndexerArgs {
        query: builder.buffer(op.query),
        history: history::history(builder, keys, block_tokens - 1),
        query_norm: builder.scaling(Some(&op.query_norm)),
        key_norm: builder.scaling(Some(&op.key_norm)),
        rope,
        pages: inputs::page_tables(builder.resources),
        selection: form,
        steps: builder.step_rows(),
        queries: builder.scratch(rows * heads * width),
        pooled: builder.resources.paged("pooled keys", builder.op, PAGE_TOKENS / block_tokens * width),
        scores: builder.scratch(room),
        score_pitch: score_pitch as i32,
        first_row: 0,
        end_row: 0,
        rows_per_block: if builder.is_prompt() { 16 } else { 1 },
    };
    let shared_for = |keys: usize| (16 * heads + keys) * (width + 8) * size_of::<u16>();
    let block_keys = if shared_for(SCORE_KEYS) <= builder.target.shared_limit() { SCORE_KEYS } else { SCORE_KEYS / 2 };
    let shared = shared_for(block_keys);
    let constants =
        [("WIDTH", width), ("TILES", heads), ("KEYS", 32), ("SCORE_WARPS", block_keys / 32), ("SHARED_BYTES", shared)];
    let (grid, work) = (Grid::new([rows], 32 * (heads + 1)), moving(rows, &[arguments.query, keys]));
    builder.launch((&INDEXER, "index_prepare"), &constants, grid, &arguments, work)?;
    history::remember(builder, arguments.history, block_tokens - 1)?;

    let mut runs = match builder.pass {
        Pass::Prompt { start, .. } => {
            let [sparse, gathered] =
                [first_sparse, end_of_masks].map(|position| position.saturating_sub(start).min(rows));
            vec![(0..sparse, form), (sparse..gathered, masked), (gathered..rows, listed)]
        }
        _ => vec![(0..rows, listed)],
    };
    runs.retain(|(rows, _)| !rows.is_empty());
    for (run, selection) in runs.iter().filter(|(_, selection)| selection.mask.0 != 0 || selection.blocks.0 != 0) {
        for first in run.clone().step_by(rows_at_once) {
            let count = rows_at_once.min(run.end - first);
            let arguments = IndexerArgs {
                selection: *selection,
                first_row: first as i32,
                end_row: (first + count) as i32,
                ..arguments
            };
            let row_runs = count.div_ceil(arguments.rows_per_block as usize);
            let shares = (8 * builder.target.sm_count)
                .div_ceil(row_runs)
                .min(most_blocks.div_ceil(block_keys))
                .min(2 * builder.target.sm_count);
            let grid = Grid::new([shares, row_runs], block_keys).shared(shared);
            let scores = Work::moving(count * size_of::<f32>()) * (1.0 / block_tokens as f64);
            let label = |per_key: Work| match builder.pass {
                Pass::Prompt { start, .. } => builder.label(per_key * (start + first + count / 2) as f64),
                _ => Label { per_key, most_keys: context, ..builder.label(Work::default()) },
            };
            let [scoring, selecting] = [Work::indexer_per_key(op, count) + scores, scores].map(label);
            builder.launch_labelled((&INDEXER, "index_score"), &constants, grid, &arguments, scoring)?;
            let threads =
                if builder.is_prompt() { most_blocks.div_ceil(HELD_SCORES).next_power_of_two() } else { 1024 };
            let grid = Grid::new([count], threads.clamp(256, 1024));
            builder.launch_labelled((&INDEXER, "index_select"), &constants, grid, &arguments, selecting)?;
        }
    }
    Ok(runs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_context_does_not_cut_up_an_early_chunk() {
        let [early, late] = [1024, 65_536].map(|blocks| Scores::new(4096, blocks, 65_536));
        assert_eq!(early, Scores { room: MOST_SCORES, pitch: 1024, rows_at_once: 4096 });
        assert_eq!(late, Scores { room: MOST_SCORES, pitch: 65_536, rows_at_once: MOST_SCORES / 65_536 });
    }
}
