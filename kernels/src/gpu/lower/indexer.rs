//! The indexer, which chooses what sparse attention sees.

use std::ops::Range;

use super::attention::{Pages, Rotation, Selection};
use super::history::History;
use super::{Launch, Lowering, Pass, require};
use crate::Result;
use crate::backend::PAGE_TOKENS;
use crate::gpu::abi::{Ptr, Rows, Scaling, StepRow, device_structs, family};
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

impl Lowering<'_> {
    /// Runs of the step's rows, each with the form in which its selection is given. A prompt has masks for its
    /// first `masked_budgets`, and lists after them.
    pub(super) fn select(
        &mut self,
        op: &Indexer,
        rope: Rotation,
        masked_budgets: usize,
    ) -> Result<Vec<(Range<usize>, Selection)>> {
        let (rows, context, &Indexer { heads, width, block_tokens, budget_blocks, .. }) =
            (self.rows, self.program.limits.context, op);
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
        let masked = Selection { mask: self.scratch(rows * form.mask_words as usize), ..form };
        let listed = Selection { blocks: self.scratch(rows * (budget_blocks + 1)), ..form };
        let most_keys = if let Pass::Prompt { start, .. } = self.pass { start + rows } else { context };
        let most_blocks = most_keys / block_tokens;
        let Scores { room, pitch: score_pitch, rows_at_once } = Scores::new(rows, most_blocks, context / block_tokens);
        let keys = self.buffer(op.key);
        let arguments = IndexerArgs {
            query: self.buffer(op.query),
            history: self.history(keys, block_tokens - 1),
            query_norm: self.scaling(Some(&op.query_norm)),
            key_norm: self.scaling(Some(&op.key_norm)),
            rope,
            pages: self.program.pages(),
            selection: form,
            steps: self.program.steps(),
            queries: self.scratch(rows * heads * width),
            pooled: self.program.paged("pooled keys", self.op, PAGE_TOKENS / block_tokens * width),
            scores: self.scratch(room),
            score_pitch: score_pitch as i32,
            first_row: 0,
            end_row: 0,
            rows_per_block: if self.is_prompt() { 16 } else { 1 },
        };
        let shared = (16 * heads + SCORE_KEYS) * (width + 8) * size_of::<u16>();
        let constants = [("WIDTH", width), ("TILES", heads), ("KEYS", 32), ("SHARED_BYTES", shared)];
        self.launch((&INDEXER, "index_prepare"), &constants, Launch::new([rows], 32 * (heads + 1)), &arguments)?;
        self.remember(arguments.history, block_tokens - 1)?;

        let mut runs = match self.pass {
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
                let shares = (8 * self.program.sm_count)
                    .div_ceil(row_runs)
                    .min(most_blocks.div_ceil(SCORE_KEYS))
                    .min(2 * self.program.sm_count);
                self.launch(
                    (&INDEXER, "index_score"),
                    &constants,
                    Launch::new([shares, row_runs], 128).shared(shared),
                    &arguments,
                )?;
                let threads =
                    if self.is_prompt() { most_blocks.div_ceil(HELD_SCORES).next_power_of_two() } else { 1024 };
                let launch = Launch::new([count], threads.clamp(256, 1024));
                self.launch((&INDEXER, "index_select"), &constants, launch, &arguments)?;
            }
        }
        Ok(runs)
    }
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
