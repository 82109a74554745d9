//! A network on the CPU, with its buffers and caches.

use std::ops::Range;

use super::buffers::Buffers;
use super::encoder::PackedEncoder;
use super::matmuls::Activations;
use super::memory::Aligned;
use super::pool::Pool;
use super::sample::sample;
use super::state::State;
use super::step::Step;
use super::trail::Trail;
use super::{attention, delta_net, dense, experts, hyper_connection, indexer, join, ngram};
use crate::Result;
use crate::backend::{
    Backend, CallValidator, Chunk, Fill, ImageSpan, Limits, Part, Picked, PrefillPath, Row, Sampling, Saved, Span,
    Stopwatch, runs,
};
use crate::network::{Buffer, Embed, Network, Op, TokenGrid};

/// The prefill path of decode steps and of the head.
pub(super) const DECODE: PrefillPath = PrefillPath { f16_products: false, fused_experts: true };

/// Memory that operations use in turn. It grows to what the largest needs.
#[derive(Default)]
struct Workspace {
    attention: attention::Workspace,
    experts: experts::Workspace,
    indexer: indexer::Workspace,
    join: Aligned<f32>,
    hyper_connection: hyper_connection::Workspace,
}

pub(super) struct Loaded {
    network: Network,
    validator: CallValidator,
    pool: Pool,
    buffers: Buffers,
    /// One for each operation of the body.
    states: Vec<State>,
    /// One for each sequence.
    trails: Vec<Trail>,
    input: Activations,
    workspace: Workspace,
    sampler: Aligned<f32>,
    stopwatch: Stopwatch,
    /// The tokens that a draft step scores: see [`Backend::limit_drafts`].
    draft_vocabulary: usize,
    /// From the first image on.
    encoder: Option<PackedEncoder>,
}

impl Loaded {
    pub fn new(mut network: Network, limits: Limits, pool: Pool) -> Result<Loaded> {
        let validator = CallValidator::new(&network, limits)?;
        let tail = network.draft.iter_mut().flat_map(|draft| &mut draft.tail);
        for op in network.body.iter_mut().chain(&mut network.head).chain(tail) {
            if let Op::Experts(op) = op {
                experts::widen_router(&mut op.router);
            }
        }
        Ok(Loaded {
            validator,
            pool,
            buffers: Buffers::new(&network, &limits)?,
            states: network.body.iter().map(|op| State::new(op, &limits)).collect::<Result<_>>()?,
            trails: (0..limits.sequences).map(|_| Trail::default()).collect(),
            input: Activations::default(),
            workspace: Workspace::default(),
            sampler: Aligned::default(),
            draft_vocabulary: network.width(network.logits),
            stopwatch: Stopwatch::new(&network, limits.kv),
            encoder: None,
            network,
        })
    }

    /// An operation with state stops at the checkpoint, and then takes the tail. The others take all rows at once.
    fn run_chunk(&mut self, chunk: &Chunk) {
        let Loaded { pool, buffers, validator, input, workspace, stopwatch, .. } = self;
        stopwatch.begin_pass();
        let (rows, prefill_path) = (chunk.rows(), chunk.prefill_path);
        let (end, split) = (rows.len(), rows.len() - chunk.tail());
        for (place, (op, state)) in self.network.body.iter().zip(&mut self.states).enumerate() {
            let mut run_rows = |range: Range<usize>, state: &mut State| {
                buffers.select_rows(range.clone());
                let mut step = Step { pool, rows: &rows[range], prefill_path, buffers, validator, input, stopwatch };
                run(place, op, state, &mut step, workspace);
            };
            let stop = if state.slots().is_some() { split } else { end };
            run_rows(0..stop, state);
            if let Some((checkpoint, slots)) = chunk.checkpoint.zip(state.slots()) {
                slots.copy(chunk.sequence, checkpoint.slot);
            }
            if stop < end {
                run_rows(stop..end, state);
            }
            if let Op::Embed(Embed { output, .. }) = *op
                && place == 0
            {
                let (width, rows) = (buffers.width(output), buffers.whole_mut(output));
                chunk.embeddings.iter().for_each(|given| given.spread(0, &mut rows[given.first * width..], width));
            }
        }
    }

    /// The sequences in `trailed` may take rows back afterwards.
    fn run_decode(&mut self, rows: &[Row], trailed: &[usize]) {
        let Loaded { pool, buffers, validator, input, stopwatch, .. } = self;
        stopwatch.begin_pass();
        buffers.select_rows(0..rows.len());
        let mut step = Step { pool, rows, prefill_path: DECODE, buffers, validator, input, stopwatch };
        for (place, (op, state)) in self.network.body.iter().zip(&mut self.states).enumerate() {
            if let Some(slots) = state.slots() {
                for &sequence in trailed {
                    slots.save(sequence);
                    self.trails[sequence].keep_inputs(place, op, step.buffers);
                }
            }
            run(place, op, state, &mut step, &mut self.workspace);
        }
    }

    fn run_head(&mut self, first_row: usize, samplings: &[Sampling]) -> Vec<Picked> {
        let Loaded { pool, buffers, validator, input, network, stopwatch, .. } = self;
        stopwatch.begin_pass();
        buffers.select_for_head(first_row..first_row + samplings.len());
        let mut step = Step { pool, rows: &[], prefill_path: DECODE, buffers, validator, input, stopwatch };
        for (op, place) in network.head.iter().zip(network.body.len()..) {
            run(place, op, &mut State::None, &mut step, &mut self.workspace);
        }
        self.pick(samplings, self.network.width(self.network.logits))
    }

    /// Among the first `vocabulary` tokens.
    fn pick(&mut self, samplings: &[Sampling], vocabulary: usize) -> Vec<Picked> {
        let (isa, logits) = (self.pool.isa, self.buffers.get(self.network.logits));
        let rows = logits.chunks_exact(self.network.width(self.network.logits)).zip(samplings);
        let picks =
            rows.map(|(logits, sampling)| sample(isa, &logits[..vocabulary], sampling, &mut self.sampler)).collect();
        self.stopwatch.end_sampling(logits.len());
        picks
    }

    /// Draft steps work on a copy of the block's state, which waits in the spare slots between them.
    fn swap_draft_states(&mut self, rows: &[Row]) {
        for slots in self.states[self.network.draft_part()].iter_mut().filter_map(State::slots) {
            rows.iter().for_each(|row| slots.swap(row.sequence));
        }
    }

    fn run_draft(&mut self, rows: &[Row]) {
        let Loaded { pool, buffers, validator, input, network, states, stopwatch, .. } = self;
        stopwatch.begin_pass();
        buffers.select_rows(0..rows.len());
        let mut step = Step { pool, rows, prefill_path: DECODE, buffers, validator, input, stopwatch };
        for place in network.draft_part() {
            run(place, &network.body[place], &mut states[place], &mut step, &mut self.workspace);
        }
        let (cut_head, tail) = (network.cut_draft_head(self.draft_vocabulary).map(Op::Project), network.draft_tail());
        let tail = tail[..tail.len() - usize::from(cut_head.is_some())].iter().chain(&cut_head);
        for (op, place) in tail.zip(network.body.len() + network.head.len()..) {
            run(place, op, &mut State::None, &mut step, &mut self.workspace);
        }
        let (place, join) = network.join().expect("the call validator has checked for a draft block");
        let slots = states[place].slots().expect("a join has state");
        for (row, result) in rows.iter().zip(buffers.get(join.streams).chunks_exact(slots.length)) {
            slots.values[row.sequence * result.len()..][..result.len()].copy_from_slice(result);
        }
    }
}

/// `place` is the operation's among [`Network::ops`].
fn run(place: usize, op: &Op, state: &mut State, step: &mut Step, workspace: &mut Workspace) {
    step.stopwatch.begin_op(place, op);
    match (op, state) {
        (Op::Embed(op), _) => dense::embed(op, step),
        (Op::Unpack(op), _) => dense::unpack(op, step),
        (Op::Project(op), _) => dense::project(op, step),
        // These two end their own spans, one for each job.
        (Op::FeedForward(op), _) => return experts::feed_forward(op, step, &mut workspace.experts),
        (Op::Experts(op), _) => return experts::experts(op, step, &mut workspace.experts),
        (Op::HyperConnection(op), _) => hyper_connection::hyper_connection(op, step, &mut workspace.hyper_connection),
        (Op::Attention(op), State::Attention(cache, keys)) => {
            let Workspace { attention, indexer: memory, .. } = workspace;
            let sparse = op.indexer.as_ref().zip(keys.as_mut());
            let selection = sparse.and_then(|(indexer, keys)| {
                indexer::select(indexer, &op.rope, step, keys, &mut attention.turns, memory)
            });
            attention::attend(op, step, cache, selection.as_ref(), attention)
        }
        (Op::DeltaNet(op), State::Recurrent(taps, slots)) => delta_net::delta_net(op, step, taps, slots),
        (Op::Ngram(op), State::Recurrent(taps, slots)) => ngram::ngram(op, step, taps, slots),
        (Op::Join(op), State::Join(slots)) => join::join(op, step, slots, &mut workspace.join),
        _ => unreachable!("an operation has its own kind of state"),
    }
    step.stopwatch.end_op(op, step.buffers.rows(), step.rows);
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
        let packed = self.encoder.take().map_or_else(|| PackedEncoder::new(&mut self.pool, encoder.clone()), Ok)?;
        let tokens = self.encoder.insert(packed).encode(&mut self.pool, grid, patches);
        self.stopwatch.end_encoding(&encoder, grid);
        tokens
    }

    fn fill(&mut self, buffer: Buffer, length: usize, fill: Fill) -> Result<()> {
        self.validator.fill(buffer, length)?;
        fill(0, &mut self.buffers.whole_mut(buffer)[..length]);
        Ok(())
    }

    fn read(&mut self, buffer: Buffer, rows: Range<usize>) -> Result<Vec<f32>> {
        let width = self.validator.read(buffer, &rows)?;
        Ok(self.buffers.whole_mut(buffer)[rows.start * width..rows.end * width].to_vec())
    }

    fn prompt(&mut self, chunk: &Chunk) -> Result<()> {
        self.validator.prompt(chunk)?;
        self.run_chunk(chunk);
        Ok(())
    }

    fn head(&mut self, first_row: usize, samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.validator.head(first_row, samplings)?;
        Ok(self.run_head(first_row, samplings))
    }

    fn decode(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.validator.decode(rows, samplings)?;
        let (mut trailed, mut first_row) = (Vec::new(), 0);
        for run in runs(rows) {
            if run.len() > 1 {
                trailed.push(run[0].sequence);
                self.trails[run[0].sequence] = Trail::new(run, first_row);
            }
            first_row += run.len();
        }
        self.run_decode(rows, &trailed);
        Ok(self.run_head(0, samplings))
    }

    fn rewind(&mut self, sequence: usize, count: usize) -> Result<()> {
        self.validator.rewind(sequence, count)?;
        let Loaded { pool, buffers, validator, input, stopwatch, .. } = self;
        stopwatch.begin_pass();
        let trail = &mut self.trails[sequence];
        trail.rows.truncate(trail.rows.len() - count);
        buffers.select_rows(0..trail.rows.len());
        let mut step = Step { pool, rows: &trail.rows, prefill_path: DECODE, buffers, validator, input, stopwatch };
        for (place, (op, state)) in self.network.body.iter().zip(&mut self.states).enumerate() {
            let Some(slots) = state.slots() else { continue };
            slots.restore(sequence);
            trail.restore_inputs(place, step.buffers);
            run(place, op, state, &mut step, &mut self.workspace);
        }
        Ok(())
    }

    fn draft(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.validator.draft(rows, samplings)?;
        for row in rows.iter().filter(|row| self.validator.drafts(row.sequence) == 1) {
            let states = &mut self.states[self.network.draft_part()];
            states.iter_mut().filter_map(State::slots).for_each(|slots| slots.save(row.sequence));
        }
        self.swap_draft_states(rows);
        self.run_draft(rows);
        self.swap_draft_states(rows);
        Ok(self.pick(samplings, self.draft_vocabulary))
    }

    fn limit_drafts(&mut self, vocabulary: usize) {
        let cuts = self.network.cut_draft_head(vocabulary).is_some();
        self.draft_vocabulary = if cuts { vocabulary } else { self.network.width(self.network.logits) };
    }

    fn copy_pages(&mut self, copies: &[(u32, u32)]) -> Result<()> {
        self.validator.copy_pages(copies)?;
        for state in &mut self.states {
            copies.iter().for_each(|&(from, to)| state.copy_page(from as usize, to as usize));
        }
        Ok(())
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.validator.copy_state(from, to)?;
        self.states.iter_mut().filter_map(State::slots).for_each(|slots| slots.copy(from, to));
        Ok(())
    }

    fn export(&mut self, part: Part) -> Result<Saved> {
        let position = self.validator.export(part)?;
        let pieces: Vec<_> = self.states.iter_mut().flat_map(|state| state.pieces(part)).collect();
        Ok(Saved { bytes: pieces.concat(), position })
    }

    fn import(&mut self, part: Part, saved: &Saved) -> Result<()> {
        self.validator.export(part)?;
        let (pieces, mut rest): (Vec<_>, _) =
            (self.states.iter_mut().flat_map(|state| state.pieces(part)).collect(), &saved.bytes[..]);
        self.validator.import(part, saved, pieces.iter().map(|piece| piece.len()).sum())?;
        for piece in pieces {
            piece.copy_from_slice(rest.split_off(..piece.len()).expect("the lengths add up"));
        }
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
