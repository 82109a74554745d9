//! Every operation in plain f32 Rust: the oracle that the other back ends are judged by.
//!
//! Nothing is rounded below f32 unless the route says so, and a token's result depends neither on the tokens that share
//! its step nor on the count of threads.

mod attention;
mod blocks;
mod math;
mod recurrent;
mod rows;
mod sample;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::LazyLock;

pub(crate) use attention::norm_and_turn;
pub(crate) use math::{dot, normalise};
pub use sample::sample;

use crate::Result;
use crate::backend::{
    Backend, Chunk, Description, Device, Footprint, Ledger, Limits, PAGE_TOKENS, Route, Row, Sampling,
};
use crate::network::{Buffer, Network, Op};
use attention::Cache;
use math::Math;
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
            name: format!("{} threads", *THREADS),
            kernels: "f32".into(),
            compiler: None,
            free_vram: None,
            driver_vram: 0,
            unified_memory: false,
            architecture: None,
        });
        &DESCRIPTION
    }

    fn footprint(&self, network: &Network, limits: &Limits) -> Result<Footprint> {
        network.validate(limits)?;
        let bytes = |values: usize| values * size_of::<f32>();
        let body_width = network.widths.iter().sum::<usize>() - network.width(network.logits);
        Ok(Footprint {
            weights: network.matrix_bytes(),
            kv: bytes(network.ops().map(Cache::values_per_token).sum()) * limits.pages * PAGE_TOKENS,
            state: bytes(network.ops().map(|op| State::values(op, network)).sum()) * limits.state_slots(),
            // The buffers, and about three times as much for an operation's copies and results.
            scratch: 4 * bytes(body_width) * limits.buffer_rows(),
            spilled_kv: 0,
            cache: None,
        })
    }

    fn load(&self, network: Network, limits: Limits) -> Result<Box<dyn Backend>> {
        Ok(Box::new(Loaded {
            ledger: Ledger::new(&network, limits)?,
            buffers: Buffers::new(&network.widths),
            caches: vec![Cache::default(); network.body.len()],
            states: vec![HashMap::new(); limits.state_slots()],
            network,
        }))
    }
}

struct Loaded {
    network: Network,
    ledger: Ledger,
    buffers: Buffers,
    /// One for each operation of the body; only attention's hold anything.
    caches: Vec<Cache>,
    /// For each state slot, by the operation's index in the body.
    states: Vec<HashMap<usize, State>>,
}

/// The consecutive tokens that one sequence has in a step.
struct Run<'a> {
    /// Their rows in the buffers.
    rows: Range<usize>,
    /// The position of the first.
    start: usize,
    pages: &'a [u32],
    state: &'a mut State,
}

impl Loaded {
    fn run_body(&mut self, rows: &[Row], route: Route) {
        let math = Math { threads: *THREADS, f16_products: route.f16_products };
        for row in rows.iter().filter(|row| row.position == 0) {
            self.states[row.sequence].clear();
        }
        for (index, op) in self.network.body.iter().enumerate() {
            let mut first = 0;
            for tokens in rows.chunk_by(|row, next| row.sequence == next.sequence) {
                let Row { sequence, position: start, .. } = tokens[0];
                let state = self.states[sequence].entry(index).or_default();
                let run = Run { rows: first..first + tokens.len(), start, pages: self.ledger.pages(sequence), state };
                first = run.rows.end;
                match op {
                    Op::Embed(op) => blocks::embed(op, &mut self.buffers, run.rows, tokens),
                    Op::Attention(op) => attention::attend(op, &mut self.buffers, run, &mut self.caches[index], math),
                    Op::DeltaNet(op) => recurrent::delta_net(op, &mut self.buffers, run, math),
                    Op::Ngram(op) => recurrent::ngram(op, &mut self.buffers, run),
                    _ => blocks::run(op, &mut self.buffers, run.rows, math),
                }
            }
        }
    }

    /// Works in buffers of its own, since it moves its rows to the top.
    fn run_head(&mut self, first_row: usize, samplings: &[Sampling]) -> Vec<u32> {
        let (Network { residual, logits, .. }, rows) = (&self.network, 0..samplings.len());
        let mut buffers = Buffers::new(&self.network.widths);
        buffers.set(*residual, 0, &self.buffers.get(*residual, first_row..first_row + rows.len()));
        for op in &self.network.head {
            blocks::run(op, &mut buffers, rows.clone(), Math { threads: *THREADS, f16_products: false });
        }
        for buffer in self.network.head.iter().flat_map(Op::writes) {
            self.buffers.set(buffer, 0, &buffers.get(buffer, rows.clone()));
        }
        buffers.get(*logits, rows).iter().zip(samplings).map(|(logits, sampling)| sample(logits, sampling)).collect()
    }
}

impl Backend for Loaded {
    fn map_pages(&mut self, sequence: usize, pages: &[u32]) -> Result<()> {
        self.ledger.map_pages(sequence, pages)
    }

    fn write(&mut self, buffer: Buffer, values: &[f32]) -> Result<()> {
        self.ledger.write(buffer, values)?;
        self.buffers.set(buffer, 0, &Rows { width: self.network.width(buffer), values: values.to_vec() });
        Ok(())
    }

    fn read(&mut self, buffer: Buffer, rows: Range<usize>) -> Result<Vec<f32>> {
        self.ledger.read(buffer, &rows)?;
        Ok(self.buffers.get(buffer, rows).values)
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
        self.run_body(rows, Route::default());
        Ok(self.run_head(0, samplings))
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        self.ledger.copy_page(from, to)?;
        self.caches.iter_mut().for_each(|cache| cache.copy_page(from as usize, to as usize));
        Ok(())
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.ledger.copy_state(from, to)?;
        self.states[to] = self.states[from].clone();
        Ok(())
    }
}
