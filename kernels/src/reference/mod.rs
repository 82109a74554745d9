//! Every operation in plain f32 Rust: the oracle that the other back ends are judged by.
//!
//! Nothing is rounded below f32 unless the prefill path says so, and a token's result depends neither on the tokens that share
//! its step nor on the count of threads.

mod attention;
mod blocks;
mod encoder;
mod math;
mod matmul;
mod recurrent;
mod rows;
mod sample;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::LazyLock;

pub(crate) use attention::norm_and_turn;
pub(crate) use encoder::gelu;
pub(crate) use math::{dot, normalise};
pub use sample::sample;

use crate::Result;
use crate::backend::{
    Backend, CallValidator, Chunk, Description, Device, Embeddings, Fill, Footprint, ImageSpan, Limits, PAGE_TOKENS,
    Part, Picked, PrefillPath, RopePositions, Row, Sampling, Saved, Span, Stopwatch, all_finite,
};
use crate::network::{Buffer, Network, Op, TokenGrid};
use attention::KvCache;
use matmul::Math;
use recurrent::State;
use rows::{Buffers, Rows};

/// The device that runs the oracle, on all cores.
#[derive(Clone, Copy, Debug)]
pub struct Reference;

static THREADS: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

impl Device for Reference {
    fn description(&self) -> &Description {
        static DESCRIPTION: LazyLock<Description> = LazyLock::new(|| Description {
            backend: "reference",
            cards: Vec::new(),
            name: format!("{} threads", *THREADS),
            kernels: "f32".into(),
            compiler: None,
            free_vram: None,
            driver_vram: 0,
            unified_memory: false,
            architecture: None,
            sm_count: None,
            prompt_activations: None,
        });
        &DESCRIPTION
    }

    fn footprint(&self, network: &Network, limits: &Limits) -> Result<Footprint> {
        limits.validate(network)?;
        let bytes = |values: usize| values * size_of::<f32>();
        let body_width = network.widths.iter().sum::<usize>() - network.width(network.logits);
        Ok(Footprint {
            weights: network.matrix_bytes(),
            kv: bytes(network.ops().map(KvCache::values_per_token).sum()) * limits.pages * PAGE_TOKENS,
            state: bytes(network.ops().map(|op| State::values(op, network)).sum()) * limits.state_slots(),
            // The buffers, and about three times as much for an operation's copies and results.
            scratch: 4 * bytes(body_width) * limits.buffer_rows(),
            spilled_kv: 0,
            spilled_state: 0,
            pinned_encoder: 0,
            cache: None,
        })
    }

    fn load(&self, network: Network, limits: Limits) -> Result<Box<dyn Backend>> {
        let empty = vec![State::default(); network.body.len()];
        Ok(Box::new(Loaded {
            validator: CallValidator::new(&network, limits)?,
            buffers: Buffers::new(&network.widths),
            caches: vec![KvCache::default(); network.body.len()],
            states: vec![empty.clone(); limits.state_slots()],
            trails: vec![Vec::new(); limits.sequences],
            draft_vocabulary: usize::MAX,
            draft_states: vec![empty; limits.sequences],
            stopwatch: Stopwatch::new(&network, limits.kv),
            network,
        }))
    }
}

struct Loaded {
    network: Network,
    validator: CallValidator,
    buffers: Buffers,
    /// One for each operation of the body; only attention's hold anything.
    caches: Vec<KvCache>,
    /// For each state slot.
    states: Vec<States>,
    /// For each sequence: its states after each row of its latest decode step, and the copy that its drafts work on.
    trails: Vec<Vec<States>>,
    draft_states: Vec<States>,
    /// See [`Backend::limit_drafts`].
    draft_vocabulary: usize,
    stopwatch: Stopwatch,
}

/// By the operation's index in the body.
type States = Vec<State>;

/// The consecutive tokens that one sequence has in a step.
struct Run<'a> {
    /// Their rows in the buffers.
    rows: Range<usize>,
    /// The position of the first.
    start: usize,
    pages: &'a [u32],
    rope: &'a RopePositions,
    state: &'a mut State,
}

impl Loaded {
    /// Runs a part of the body on consecutive tokens of one sequence, which lie in the buffers from `first_row` on.
    fn run_body(&mut self, part: Range<usize>, tokens: &[Row], first_row: usize, chunk: Option<&Chunk>) {
        let prefill_path = chunk.map_or_else(PrefillPath::default, |chunk| chunk.prefill_path);
        let math = Math { threads: *THREADS, f16_products: prefill_path.f16_products };
        let Row { sequence, position: start, .. } = tokens[0];
        if start == 0 {
            self.states[sequence].fill(State::default());
        }
        self.stopwatch.begin_pass();
        for (index, op) in part.clone().zip(&self.network.body[part]) {
            self.stopwatch.begin_op(index, op);
            let (rows, state) = (first_row..first_row + tokens.len(), &mut self.states[sequence][index]);
            let run =
                Run { rows, start, pages: self.validator.pages(sequence), rope: self.validator.rope(sequence), state };
            match op {
                Op::Embed(op) => blocks::embed(op, &mut self.buffers, run.rows, tokens),
                Op::Attention(op) => attention::attend(op, &mut self.buffers, run, &mut self.caches[index], math),
                Op::DeltaNet(op) => recurrent::delta_net(op, &mut self.buffers, run, math),
                Op::Ngram(op) => recurrent::ngram(op, &mut self.buffers, run),
                Op::Join(op) => recurrent::join(op, &mut self.buffers, run, math),
                _ => blocks::run(op, &mut self.buffers, run.rows, math),
            }
            if let Some((chunk, embed)) = chunk.zip(self.network.embedding()).filter(|_| index == 0) {
                let give =
                    |given: &Embeddings| self.buffers.give(embed.output, given, first_row..first_row + tokens.len());
                chunk.embeddings.iter().for_each(give);
            }
            self.stopwatch.end_op(op, tokens.len(), tokens);
        }
    }

    fn run_draft(&mut self, index: usize, row: Row) {
        if self.validator.drafts(row.sequence) == 1 {
            self.draft_states[row.sequence] = self.states[row.sequence].clone();
        }
        std::mem::swap(&mut self.states[row.sequence], &mut self.draft_states[row.sequence]);
        self.run_body(self.network.draft_part(), &[row], index, None);
        std::mem::swap(&mut self.states[row.sequence], &mut self.draft_states[row.sequence]);
        let (tail, first_place) = (self.network.draft_tail(), self.network.body.len() + self.network.head.len());
        run_stateless(tail, first_place, &mut self.buffers, index..index + 1, &mut self.stopwatch);
        let (place, join) = self.network.join().expect("the call validator has checked for a draft block");
        let result = self.buffers.get(join.streams, index..index + 1).values;
        self.draft_states[row.sequence][place].history = result;
    }

    /// A part's rows of values. Those that were never written are empty.
    fn rows_of(&mut self, part: Part) -> Vec<&mut Vec<f32>> {
        match part {
            Part::Page(page) => self.caches.iter_mut().flat_map(|cache| cache.page(page as usize)).collect(),
            Part::State(slot) => {
                self.states[slot].iter_mut().flat_map(|state| [&mut state.history, &mut state.sums]).collect()
            }
        }
    }

    /// Among the first `vocabulary` tokens, or all if that is more.
    fn pick(&mut self, samplings: &[Sampling], vocabulary: usize) -> Vec<Picked> {
        let logits = self.buffers.get(self.network.logits, 0..samplings.len());
        let pick = |(logits, sampling)| all_finite(logits).then(|| sample(logits, sampling));
        let picks = logits.iter().map(|row| &row[..vocabulary.min(row.len())]).zip(samplings).map(pick).collect();
        self.stopwatch.end_sampling(logits.values.len());
        picks
    }

    /// Works in buffers of its own, since it moves its rows to the top.
    fn run_head(&mut self, first_row: usize, samplings: &[Sampling]) -> Vec<Picked> {
        let (Network { residual, .. }, rows) = (&self.network, 0..samplings.len());
        let mut buffers = Buffers::new(&self.network.widths);
        buffers.set(*residual, 0, &self.buffers.get(*residual, first_row..first_row + rows.len()));
        run_stateless(&self.network.head, self.network.body.len(), &mut buffers, rows.clone(), &mut self.stopwatch);
        for buffer in self.network.head.iter().flat_map(Op::writes) {
            self.buffers.set(buffer, 0, &buffers.get(buffer, rows.clone()));
        }
        self.pick(samplings, usize::MAX)
    }
}

/// Runs the head or a draft block's tail. `first_place` is that of its first operation among [`Network::ops`].
fn run_stateless(ops: &[Op], first_place: usize, buffers: &mut Buffers, rows: Range<usize>, stopwatch: &mut Stopwatch) {
    stopwatch.begin_pass();
    for (op, place) in ops.iter().zip(first_place..) {
        stopwatch.begin_op(place, op);
        blocks::run(op, buffers, rows.clone(), Math { threads: *THREADS, f16_products: false });
        stopwatch.end_op(op, rows.len(), &[]);
    }
}

impl Backend for Loaded {
    fn map_pages(&mut self, sequence: usize, pages: &[u32]) -> Result<()> {
        self.validator.map_pages(sequence, pages)
    }

    fn place_images(&mut self, sequence: usize, images: &[ImageSpan]) -> Result<()> {
        self.validator.place_images(sequence, images)
    }

    fn encode(&mut self, grid: TokenGrid, patches: &[u8]) -> Result<Vec<f32>> {
        let encoder = self.validator.encode(grid, patches)?;
        self.stopwatch.begin_pass();
        let tokens = encoder::encode(&encoder, grid, patches, Math { threads: *THREADS, f16_products: false });
        self.stopwatch.end_encoding(&encoder, grid);
        Ok(tokens)
    }

    fn fill(&mut self, buffer: Buffer, length: usize, fill: Fill) -> Result<()> {
        self.validator.fill(buffer, length)?;
        let mut values = vec![0.0; length];
        fill(0, &mut values);
        self.buffers.set(buffer, 0, &Rows { width: self.network.width(buffer), values });
        Ok(())
    }

    fn read(&mut self, buffer: Buffer, rows: Range<usize>) -> Result<Vec<f32>> {
        self.validator.read(buffer, &rows)?;
        Ok(self.buffers.get(buffer, rows).values)
    }

    fn prompt(&mut self, chunk: &Chunk) -> Result<()> {
        self.validator.prompt(chunk)?;
        let (body, rows) = (0..self.network.body.len(), chunk.rows());
        let (front, tail) = rows.split_at(rows.len() - chunk.tail());
        self.run_body(body.clone(), front, 0, Some(chunk));
        if let Some(checkpoint) = chunk.checkpoint {
            self.states[checkpoint.slot] = self.states[chunk.sequence].clone();
        }
        if !tail.is_empty() {
            self.run_body(body, tail, front.len(), Some(chunk));
        }
        Ok(())
    }

    fn head(&mut self, first_row: usize, samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.validator.head(first_row, samplings)?;
        Ok(self.run_head(first_row, samplings))
    }

    fn decode(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.validator.decode(rows, samplings)?;
        rows.iter().for_each(|row| self.trails[row.sequence].clear());
        for (index, &row) in rows.iter().enumerate() {
            self.run_body(0..self.network.body.len(), &[row], index, None);
            self.trails[row.sequence].push(self.states[row.sequence].clone());
        }
        Ok(self.run_head(0, samplings))
    }

    fn rewind(&mut self, sequence: usize, count: usize) -> Result<()> {
        self.validator.rewind(sequence, count)?;
        let trail = &mut self.trails[sequence];
        trail.truncate(trail.len() - count);
        self.states[sequence] = trail[trail.len() - 1].clone();
        Ok(())
    }

    fn draft(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.validator.draft(rows, samplings)?;
        rows.iter().enumerate().for_each(|(index, &row)| self.run_draft(index, row));
        Ok(self.pick(samplings, self.draft_vocabulary))
    }

    fn limit_drafts(&mut self, vocabulary: usize) {
        self.draft_vocabulary = self.network.cut_draft_head(vocabulary).map_or(usize::MAX, |_| vocabulary);
    }

    fn copy_pages(&mut self, copies: &[(u32, u32)]) -> Result<()> {
        self.validator.copy_pages(copies)?;
        for cache in &mut self.caches {
            copies.iter().for_each(|&(from, to)| cache.copy_page(from as usize, to as usize));
        }
        Ok(())
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.validator.copy_state(from, to)?;
        self.states[to] = self.states[from].clone();
        Ok(())
    }

    /// Each row is its length as a u32, and then its values.
    fn export(&mut self, part: Part) -> Result<Saved> {
        let mut saved = Saved { position: self.validator.export(part)?, bytes: Vec::new() };
        for row in self.rows_of(part) {
            saved.bytes.extend((row.len() as u32).to_le_bytes());
            saved.bytes.extend(row.iter().flat_map(|value| value.to_le_bytes()));
        }
        Ok(saved)
    }

    fn import(&mut self, part: Part, saved: &Saved) -> Result<()> {
        self.validator.export(part)?;
        let (mut words, mut rows) = (saved.bytes.as_chunks().0.iter().copied(), Vec::<Vec<f32>>::new());
        let mut wanted_words = 0;
        for _ in self.rows_of(part) {
            let length = words.next().map_or(0, u32::from_le_bytes) as usize;
            rows.push(words.by_ref().take(length).map(f32::from_le_bytes).collect());
            wanted_words += 1 + length;
        }
        self.validator.import(part, saved, wanted_words * size_of::<f32>())?;
        self.rows_of(part).into_iter().zip(rows).for_each(|(row, values)| *row = values);
        Ok(())
    }

    fn set_profiling(&mut self, on: bool) -> Result<()> {
        self.stopwatch.on = on;
        Ok(())
    }

    fn take_spans(&mut self) -> Vec<Span> {
        std::mem::take(&mut self.stopwatch.spans)
    }
}
