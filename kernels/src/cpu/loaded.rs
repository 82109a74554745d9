//! A network on the CPU, with its buffers and caches.

use std::ops::Range;

use super::memory::Aligned;
use super::pool::Pool;
use super::products::Activations;
use super::sample::sample;
use super::state::State;
use super::step::{Buffers, Step};
use super::{attention, delta_net, dense, experts, indexer, mix, ngram};
use crate::Result;
use crate::backend::{Backend, Chunk, Ledger, Limits, Route, Row, Sampling};
use crate::network::{Buffer, Network, Op};

/// The route of decode steps and of the head.
pub(super) const DECODE: Route = Route { f16_products: false, fused_experts: true };

/// Memory that operations use in turn. It grows to what the largest needs.
#[derive(Default)]
struct Workspace {
    attention: attention::Workspace,
    experts: experts::Workspace,
    indexer: indexer::Workspace,
    mix: mix::Workspace,
}

pub(super) struct Loaded {
    network: Network,
    ledger: Ledger,
    pool: Pool,
    buffers: Buffers,
    /// One for each operation of the body.
    states: Vec<State>,
    input: Activations,
    workspace: Workspace,
    sampler: Aligned<f32>,
}

impl Loaded {
    pub fn new(mut network: Network, limits: Limits, pool: Pool) -> Result<Loaded> {
        let ledger = Ledger::new(&network, limits)?;
        for op in network.body.iter_mut().chain(&mut network.head) {
            if let Op::Experts(op) = op {
                experts::widen_router(&mut op.router);
            }
        }
        Ok(Loaded {
            ledger,
            pool,
            buffers: Buffers::new(&network, &limits)?,
            states: network.body.iter().map(|op| State::new(op, &limits)).collect::<Result<_>>()?,
            input: Activations::default(),
            workspace: Workspace::default(),
            sampler: Aligned::default(),
            network,
        })
    }

    fn run_body(&mut self, rows: &[Row], route: Route) {
        let Loaded { pool, buffers, ledger, input, .. } = self;
        buffers.select_rows(0..rows.len());
        let mut step = Step { pool, rows, route, buffers, ledger, input };
        for (op, state) in self.network.body.iter().zip(&mut self.states) {
            run(op, state, &mut step, &mut self.workspace);
        }
    }

    fn run_head(&mut self, first_row: usize, samplings: &[Sampling]) -> Vec<u32> {
        let Loaded { pool, buffers, ledger, input, network, .. } = self;
        buffers.select_rows(first_row..first_row + samplings.len());
        let mut step = Step { pool, rows: &[], route: DECODE, buffers, ledger, input };
        for op in &network.head {
            run(op, &mut State::None, &mut step, &mut self.workspace);
        }
        let logits = buffers.get(network.logits).chunks_exact(network.width(network.logits));
        logits.zip(samplings).map(|(logits, sampling)| sample(pool.isa, logits, sampling, &mut self.sampler)).collect()
    }
}

fn run(op: &Op, state: &mut State, step: &mut Step, workspace: &mut Workspace) {
    match (op, state) {
        (Op::Embed(op), _) => dense::embed(op, step),
        (Op::Project(op), _) => dense::project(op, step),
        (Op::FeedForward(op), _) => experts::feed_forward(op, step, &mut workspace.experts),
        (Op::Experts(op), _) => experts::experts(op, step, &mut workspace.experts),
        (Op::Mix(op), _) => mix::mix(op, step, &mut workspace.mix),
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
        _ => unreachable!("an operation has its own kind of state"),
    }
}

impl Backend for Loaded {
    fn map_pages(&mut self, sequence: usize, pages: &[u32]) -> Result<()> {
        self.ledger.map_pages(sequence, pages)
    }

    fn write(&mut self, buffer: Buffer, values: &[f32]) -> Result<()> {
        self.ledger.write(buffer, values)?;
        self.buffers.whole_mut(buffer)[..values.len()].copy_from_slice(values);
        Ok(())
    }

    fn read(&mut self, buffer: Buffer, rows: Range<usize>) -> Result<Vec<f32>> {
        let width = self.ledger.read(buffer, &rows)?;
        Ok(self.buffers.whole_mut(buffer)[rows.start * width..rows.end * width].to_vec())
    }

    fn prompt(&mut self, chunk: &Chunk) -> Result<()> {
        self.ledger.prompt(chunk)?;
        let row = |(&token, position)| Row { sequence: chunk.sequence, position, token };
        let rows: Vec<Row> = chunk.tokens.iter().zip(chunk.start..).map(row).collect();
        self.run_body(&rows, chunk.route);
        Ok(())
    }

    fn head(&mut self, first_row: usize, samplings: &[Sampling]) -> Result<Vec<u32>> {
        self.ledger.head(first_row, samplings)?;
        Ok(self.run_head(first_row, samplings))
    }

    fn decode(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<u32>> {
        self.ledger.decode(rows, samplings)?;
        self.run_body(rows, DECODE);
        Ok(self.run_head(0, samplings))
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        self.ledger.copy_page(from, to)?;
        self.states.iter_mut().for_each(|state| state.copy_page(from as usize, to as usize));
        Ok(())
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.ledger.copy_state(from, to)?;
        self.states.iter_mut().for_each(|state| state.copy_slot(from, to));
        Ok(())
    }
}
