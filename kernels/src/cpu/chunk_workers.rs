//! The CPU as a helper of a card in a prompt: it multiplies experts that have few tokens, each whole on one thread.

use super::experts::activate;
use super::matmuls::{Activations, Target, multiply};
use super::memory::{Aligned, Disjoint};
use super::pool::Pool;
use super::simd::dispatch;
use super::workers::ExpertLayer;
use super::{Cpu, Isa};
use crate::Result;

/// An expert, and how many rows it gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Load {
    pub expert: usize,
    pub rows: usize,
}

pub(crate) struct ChunkWorkers(Pool);

impl ChunkWorkers {
    pub fn new(threads: Option<usize>) -> Result<ChunkWorkers> {
        let Cpu { isa, threads, .. } = Cpu::new(threads);
        Pool::new(isa, threads).map(ChunkWorkers)
    }

    pub fn threads(&self) -> usize {
        self.0.threads()
    }

    /// `inputs` and `results` have the rows of each load in turn. Loads come lightest first.
    pub fn run(&mut self, layer: &ExpertLayer, loads: &[Load], inputs: &[f32], results: &mut [f32]) {
        let (columns, outputs, isa) = (layer.stacks.gate.columns, layer.stacks.down.rows, self.0.isa);
        let mut end = 0;
        let with_first_row = |&load: &Load| {
            end += load.rows;
            (load, end - load.rows)
        };
        let loads: Vec<_> = loads.iter().map(with_first_row).collect();
        // A thread's run of tasks goes from heavy to light, so that what others take from its end is short.
        let threads = self.0.threads();
        let dealt: Vec<_> = (0..threads).flat_map(|thread| loads.iter().rev().skip(thread).step_by(threads)).collect();
        let results = Disjoint::new(results);
        self.0.run(dealt.len(), |task, scratch| {
            let &(Load { expert, rows }, first) = dealt[task];
            // SAFETY: no other load has these rows.
            let results = unsafe { results.part(first * outputs, rows * outputs) };
            let alone = scratch.kept.get_or_make(|| Alone::new(isa));
            alone.run(layer, expert, &inputs[first * columns..][..rows * columns], results);
        });
    }
}

/// What one thread needs for a whole expert.
struct Alone {
    pool: Pool,
    input: Activations,
    /// The gate's matmuls, then the up matrix's.
    matmuls: Aligned<f32>,
}

impl Alone {
    fn new(isa: Isa) -> Alone {
        let pool = Pool::new(isa, 1).expect("a pool of one starts no thread");
        Alone { pool, input: Activations::default(), matmuls: Aligned::default() }
    }

    fn run(&mut self, layer: &ExpertLayer, expert: usize, inputs: &[f32], results: &mut [f32]) {
        let (Alone { pool, input, matmuls }, [gate, up, down]) = (self, layer.weights(expert));
        let (columns, width) = (layer.stacks.gate.columns, gate.rows);
        input.fill(pool, inputs, columns, layer.norm.as_ref(), &[gate.format, up.format]);
        let values = inputs.len() / columns * width;
        let (gates, ups) = matmuls.reuse(2 * values).split_at_mut(values);
        multiply(pool, input, &[(gate, Target::store(gates, width)), (up, Target::store(ups, width))], false);
        dispatch!(pool.isa, activate(gates, ups));
        input.fill(pool, gates, width, None, &[down.format]);
        multiply(pool, input, &[(down, Target::store(results, down.rows))], false);
    }
}
