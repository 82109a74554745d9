//! The checks of a call's arguments, and the bookkeeping that they need, for every back end.

use std::ops::Range;
use std::sync::Arc;

use super::{
    Adjustment, Checkpoint, Chunk, ImageSpan, Limits, MAX_DECODE_ROWS, PAGE_TOKENS, Part, RopePositions, Row, Sampling,
    Saved, runs,
};
use crate::network::{Buffer, Encoder, Network, Op, TokenGrid};
use crate::{Error, Result};

macro_rules! require {
    ($condition:expr, $($complaint:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(Error::Shape(format!($($complaint)*)));
        }
    };
}

impl Limits {
    /// Rows in every buffer but the logits.
    pub fn buffer_rows(&self) -> usize {
        self.chunk.max(MAX_DECODE_ROWS)
    }

    pub fn spilled_pages(&self) -> usize {
        self.resident_pages.map_or(0, |resident| self.pages.saturating_sub(resident))
    }

    pub fn state_slots(&self) -> usize {
        self.sequences + self.checkpoints
    }

    /// Validates the network too.
    pub(crate) fn validate(&self, network: &Network) -> Result<()> {
        for (name, limit) in [("context", self.context), ("chunk", self.chunk), ("count of sequences", self.sequences)]
        {
            require!(limit > 0, "the {name} is 0, where it must be at least 1");
        }
        require!(self.spilled_checkpoints <= self.checkpoints, "more checkpoints are spilled than there are");
        network.validate()
    }
}

/// A back end begins each method of [`super::Backend`] with the method of the same name here. A call that passes is in
/// range everywhere and counts as made; one that fails changes nothing.
#[derive(Clone, Debug)]
pub struct CallValidator {
    limits: Limits,
    widths: Vec<usize>,
    logits: Buffer,
    /// Rows of the smallest embedding table.
    vocabulary: usize,
    attends: bool,
    recurrent: bool,
    /// Each sequence's page table.
    pages: Vec<Vec<u32>>,
    /// For each sequence.
    ropes: Vec<RopePositions>,
    /// A card is told the rope's position at the start of only one block for each row.
    has_unlike_indexers: bool,
    embedding_width: Option<usize>,
    encoder: Option<Arc<Encoder>>,
    /// The position that each state slot has reached.
    reached: Vec<usize>,
    has_head: bool,
    has_draft_block: bool,
    leeways: Vec<Leeway>,
    /// Tokens of the last step if it was a chunk, or else 0.
    last_chunk: usize,
}

/// How far a sequence may go back, and how far its draft steps have gone ahead.
#[derive(Clone, Copy, Debug, Default)]
struct Leeway {
    back: usize,
    ahead: usize,
}

impl CallValidator {
    /// Validates the network too.
    pub fn new(network: &Network, limits: Limits) -> Result<CallValidator> {
        limits.validate(network)?;
        let tables =
            network.ops().filter_map(|op| if let Op::Embed(embed) = op { Some(embed.table.rows) } else { None });
        Ok(CallValidator {
            limits,
            widths: network.widths.clone(),
            logits: network.logits,
            vocabulary: tables.min().unwrap_or(usize::MAX),
            attends: network.ops().any(|op| matches!(op, Op::Attention(_))),
            recurrent: network.has_recurrent_state(),
            pages: vec![Vec::new(); limits.sequences],
            ropes: vec![RopePositions::default(); limits.sequences],
            has_unlike_indexers: network.indexer_blocks().min() != network.indexer_blocks().max(),
            embedding_width: network.embedding().map(|embed| embed.table.columns),
            encoder: network.encoder.clone(),
            reached: vec![0; limits.state_slots()],
            has_head: network.has_head(),
            has_draft_block: network.draft.is_some(),
            leeways: vec![Leeway::default(); limits.state_slots()],
            last_chunk: 0,
        })
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The table that the sequence was last given: at most `context.div_ceil(PAGE_TOKENS)` pages.
    pub fn pages(&self, sequence: usize) -> &[u32] {
        &self.pages[sequence]
    }

    pub fn map_pages(&mut self, sequence: usize, pages: &[u32]) -> Result<()> {
        self.check_sequence(sequence)?;
        let (given, context) = (pages.len(), self.limits.context);
        require!(given <= context.div_ceil(PAGE_TOKENS), "{given} pages are more than a context of {context} fills");
        pages.iter().try_for_each(|&page| self.check_page(page))?;
        pages.clone_into(&mut self.pages[sequence]);
        self.leeways[sequence].back = 0;
        Ok(())
    }

    pub fn rope(&self, sequence: usize) -> &RopePositions {
        &self.ropes[sequence]
    }

    pub fn place_images(&mut self, sequence: usize, images: &[ImageSpan]) -> Result<()> {
        self.check_sequence(sequence)?;
        require!(images.is_empty() || !self.has_unlike_indexers, "images need indexers whose blocks are alike");
        let mut free = 0;
        for image @ &ImageSpan { start, grid } in images {
            let tokens = grid.rows.saturating_mul(grid.columns);
            let fits = start >= free && tokens > 0 && start.saturating_add(tokens) <= self.limits.context;
            require!(fits, "{image:?} is empty, out of order or beyond the context");
            free = image.end();
        }
        self.ropes[sequence] = RopePositions::new(images);
        Ok(())
    }

    pub fn encode(&mut self, grid: TokenGrid, patches: &[u8]) -> Result<Arc<Encoder>> {
        let encoder = self.encoder.clone().ok_or_else(|| Error::Shape("the network has no vision encoder".into()))?;
        let (tokens, most, given) = (grid.rows.saturating_mul(grid.columns), encoder.most_tokens, patches.len());
        require!((1..=most).contains(&tokens), "an image has {tokens} tokens, where it may have 1 to {most}");
        require!(given == grid.patches() * encoder.embedding.matrix.columns, "{given} values are not {grid:?}");
        self.last_chunk = 0;
        Ok(encoder)
    }

    /// The count of rows that `length` values fill.
    pub fn fill(&self, buffer: Buffer, length: usize) -> Result<usize> {
        let width = self.read(buffer, &(0..0))?;
        require!(length.is_multiple_of(width), "{length} values are not whole rows of {width}");
        self.read(buffer, &(0..length / width))?;
        Ok(length / width)
    }

    /// The buffer's width.
    pub fn read(&self, buffer: Buffer, rows: &Range<usize>) -> Result<usize> {
        let Buffer(index) = buffer;
        require!(index < self.widths.len(), "there is no buffer {index} among the network's {}", self.widths.len());
        let height = if buffer == self.logits { MAX_DECODE_ROWS } else { self.limits.buffer_rows() };
        require!(rows.start <= rows.end && rows.end <= height, "buffer {index} has {height} rows, so not {rows:?}");
        Ok(self.widths[index])
    }

    pub fn prompt(&mut self, &Chunk { sequence, start, tokens, checkpoint, embeddings, .. }: &Chunk) -> Result<()> {
        let (count, most) = (tokens.len(), self.limits.chunk);
        require!((1..=most).contains(&count), "a chunk has {count} tokens, where it may have 1 to {most}");
        self.check_run(sequence, start, count)?;
        tokens.iter().try_for_each(|&token| self.check_token(token))?;
        for given in embeddings {
            let (width, length) = (given.width, given.values.len());
            let are_rows = Some(width) == self.embedding_width && length.is_multiple_of(width);
            require!(are_rows, "{length} values in rows of {width} are not the network's embeddings");
            require!(
                given.first.saturating_add(given.rows()) <= count,
                "embeddings lie beyond the chunk's {count} rows"
            );
        }
        if let Some(Checkpoint { slot, tail }) = checkpoint {
            let (slots, longest) = (self.limits.sequences..self.reached.len(), MAX_DECODE_ROWS.min(count - 1));
            require!(slots.contains(&slot), "checkpoints have the state slots {slots:?}, so not {slot}");
            require!(tail <= longest, "{tail} tokens follow a chunk's checkpoint, where at most {longest} may");
            self.move_to(slot, start + count - tail, 0);
        }
        self.move_to(sequence, start + count, 0);
        self.last_chunk = count;
        Ok(())
    }

    pub fn head(&self, first_row: usize, samplings: &[Sampling]) -> Result<()> {
        self.check_samplings(samplings)?;
        let (rows, tokens) = (first_row..first_row.saturating_add(samplings.len()), self.last_chunk);
        require!(rows.end <= tokens, "the head cannot run on rows {rows:?} after a chunk of {tokens} tokens");
        Ok(())
    }

    pub fn decode(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<()> {
        self.check_step(rows, samplings)?;
        let mut first = 0;
        for run in runs(rows) {
            let Row { sequence, position: start, .. } = run[0];
            self.check_run(sequence, start, run.len())?;
            require!(start >= self.ropes[sequence].end(), "position {start} is decoded before an image's end");
            require!(rows[..first].iter().all(|row| row.sequence != sequence), "rows of sequence {sequence} are apart");
            for (row, position) in run.iter().zip(start..) {
                require!(row.position == position, "position {} follows {} in a step", row.position, position - 1);
            }
            first += run.len();
        }
        for run in runs(rows) {
            self.move_to(run[0].sequence, run[0].position + run.len(), run.len() - 1);
        }
        self.last_chunk = 0;
        Ok(())
    }

    pub fn rewind(&mut self, sequence: usize, count: usize) -> Result<()> {
        self.check_sequence(sequence)?;
        let most = self.leeways[sequence].back;
        require!((1..=most).contains(&count), "sequence {sequence} has {most} rows to take back, so not {count}");
        self.move_to(sequence, self.reached[sequence] - count, most - count);
        self.last_chunk = 0;
        Ok(())
    }

    pub fn draft(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<()> {
        require!(self.has_draft_block, "the network has no draft block");
        self.check_step(rows, samplings)?;
        for (index, &Row { sequence, position, .. }) in rows.iter().enumerate() {
            self.check_sequence(sequence)?;
            require!(rows[..index].iter().all(|row| row.sequence != sequence), "sequence {sequence} has two rows");
            let (reached, ahead) = (self.reached[sequence], self.drafts(sequence));
            let follows = reached > 0 && position == reached + ahead && ahead < MAX_DECODE_ROWS;
            require!(follows, "sequence {sequence} cannot draft at {position}, after {reached} and {ahead} drafts");
            self.check_run(sequence, reached, ahead + 1)?;
        }
        for row in rows {
            self.leeways[row.sequence] = Leeway { back: 0, ahead: self.drafts(row.sequence) + 1 };
        }
        self.last_chunk = 0;
        Ok(())
    }

    /// The draft steps of a sequence since it last moved.
    pub fn drafts(&self, sequence: usize) -> usize {
        self.leeways[sequence].ahead
    }

    pub fn copy_pages(&self, copies: &[(u32, u32)]) -> Result<()> {
        copies.iter().try_for_each(|&(from, to)| self.check_page(from.max(to)))
    }

    pub fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.check_slot(from.max(to))?;
        self.move_to(to, self.reached[from], 0);
        Ok(())
    }

    /// The position that a slot has reached, or 0 for a page.
    pub fn export(&self, part: Part) -> Result<usize> {
        match part {
            Part::Page(page) => self.check_page(page).map(|()| 0),
            Part::State(slot) => self.check_slot(slot).map(|()| self.reached[slot]),
        }
    }

    /// The back end holds `bytes` for such a part.
    pub fn import(&mut self, part: Part, saved: &Saved, bytes: usize) -> Result<()> {
        self.export(part)?;
        let (given, position, context) = (saved.bytes.len(), saved.position, self.limits.context);
        require!(given == bytes, "{given} bytes were saved, where {part:?} has {bytes}");
        require!(position <= context, "the saved position {position} is beyond the context of {context}");
        if let Part::State(slot) = part {
            self.move_to(slot, position, 0);
        }
        Ok(())
    }

    fn check_slot(&self, slot: usize) -> Result<()> {
        require!(slot < self.reached.len(), "there is no state slot {slot} among {}", self.reached.len());
        Ok(())
    }

    fn move_to(&mut self, slot: usize, position: usize, back: usize) {
        (self.reached[slot], self.leeways[slot]) = (position, Leeway { back, ahead: 0 });
    }

    fn check_step(&self, rows: &[Row], samplings: &[Sampling]) -> Result<()> {
        let (count, sampled) = (rows.len(), samplings.len());
        if self.has_head || sampled > 0 {
            require!(count == sampled, "{count} rows come with {sampled} samplings");
            self.check_samplings(samplings)?;
        }
        require!((1..=MAX_DECODE_ROWS).contains(&count), "a step has {count} rows, not 1 to {MAX_DECODE_ROWS}");
        rows.iter().try_for_each(|row| self.check_token(row.token))
    }

    fn check_sequence(&self, sequence: usize) -> Result<()> {
        require!(sequence < self.limits.sequences, "there is no sequence {sequence} among {}", self.limits.sequences);
        Ok(())
    }

    fn check_page(&self, page: u32) -> Result<()> {
        let count = self.limits.pages;
        require!((page as usize) < count, "there is no page {page} among the KV cache's {count}");
        Ok(())
    }

    fn check_token(&self, token: u32) -> Result<()> {
        require!((token as usize) < self.vocabulary, "token {token} is beyond the vocabulary of {}", self.vocabulary);
        Ok(())
    }

    /// Consecutive positions of one sequence.
    fn check_run(&self, sequence: usize, start: usize, count: usize) -> Result<()> {
        self.check_sequence(sequence)?;
        let (last, context) = (start.saturating_add(count - 1), self.limits.context);
        require!(last < context, "position {last} is beyond the context of {context}");
        let mapped = !self.attends || last / PAGE_TOKENS < self.pages[sequence].len();
        require!(mapped, "position {last} of sequence {sequence} has no KV page");
        // Without recurrent state, a sequence may take over pages that another has filled, so any start can be right.
        let reached = self.reached[sequence];
        let continues = !self.recurrent || start == 0 || start == reached;
        require!(continues, "sequence {sequence} cannot go on at position {start}: its state is that of {reached}");
        Ok(())
    }

    fn check_samplings(&self, samplings: &[Sampling]) -> Result<()> {
        require!(self.has_head, "this slice has no head, so it picks no token");
        let (count, logits) = (samplings.len(), self.widths[self.logits.0]);
        require!((1..=MAX_DECODE_ROWS).contains(&count), "{count} rows are sampled, not 1 to {MAX_DECODE_ROWS}");
        for &Sampling { ref adjustments, temperature, top_p, min_p, .. } in samplings {
            require!(temperature.is_finite() && temperature >= 0.0, "the temperature cannot be {temperature}");
            require!((0.0..=1.0).contains(&top_p), "top-p is {top_p}, not between 0 and 1");
            require!((0.0..=1.0).contains(&min_p), "min-p is {min_p}, not between 0 and 1");
            for &Adjustment { token, repeat_penalty, offset } in adjustments {
                require!((token as usize) < logits, "token {token} is adjusted, but there are {logits} logits");
                require!(repeat_penalty.is_finite() && repeat_penalty > 0.0, "a penalty cannot be {repeat_penalty}");
                require!(offset < f32::INFINITY, "a logit's offset cannot be {offset}");
            }
            let mut tokens: Vec<u32> = adjustments.iter().map(|adjustment| adjustment.token).collect();
            tokens.sort_unstable();
            for pair in tokens.windows(2) {
                require!(pair[0] != pair[1], "token {} is adjusted twice", pair[0]);
            }
        }
        Ok(())
    }
}

/// The `model/*/refusals` conformance cases hold the other refusals, for every back end.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::conformance::example;

    fn validator(name: &str) -> CallValidator {
        let (network, limits) = example(name);
        let mut validator = CallValidator::new(&network, limits).unwrap();
        (0..2).for_each(|sequence| validator.map_pages(sequence, &[sequence as u32]).unwrap());
        validator
    }

    fn prompt(validator: &mut CallValidator, start: usize, tokens: &[u32]) -> Result<()> {
        validator.prompt(&Chunk::new(start, tokens))
    }

    #[test]
    fn only_recurrent_state_pins_a_sequence_to_its_position() {
        assert!(prompt(&mut validator("model/granite/F16/turn"), 20, &[1]).is_ok());
        let validator = &mut validator("model/flash_next/F16/turn");
        prompt(validator, 0, &[1, 2]).unwrap();
        validator.copy_state(0, 8).unwrap();
        prompt(validator, 2, &[3]).unwrap();
        assert!(prompt(validator, 2, &[3]).unwrap_err().to_string().contains("its state is that of 3"));
        validator.copy_state(8, 0).unwrap();
        assert!(prompt(validator, 2, &[3]).is_ok());
    }

    #[test]
    fn tokens_rows_and_buffers_must_be_in_range() {
        let validator = &mut validator("model/granite/F16/turn");
        assert!(
            prompt(validator, 0, &[32]).unwrap_err().to_string().contains("token 32 is beyond the vocabulary of 32")
        );
        let rows = [(0, 0), (1, 0), (0, 1)].map(|(sequence, position)| Row { sequence, position, token: 0 });
        assert!(validator.decode(&rows, &[Sampling::GREEDY; 3]).unwrap_err().to_string().contains("are apart"));
        assert_eq!(validator.fill(Buffer(0), 128).unwrap(), 2);
        assert!(validator.fill(Buffer(0), 65).is_err());
        assert!(validator.read(validator.logits, &(0..9)).is_err());
        assert!(validator.read(Buffer(99), &(0..1)).is_err());
    }
}
