//! The CPU as a helper of a card in decode: it multiplies the experts that the card lacks.
//!
//! A job is over in microseconds, and each cache line that passes between cores takes a tenth of one. So a thread has the
//! same rows of every expert, which it can read ahead into its own cache, and quantizes the inputs for itself.
//!
//! The work is bound by RAM: joining the two phases into one job gains under 1%.

use std::ops::Range;

use super::experts::activate;
use super::math::add_scaled;
use super::matmuls::{Activations, BAND_ROWS, TILE_ROWS, Target, Tile, TileRow, Weights, multiply_tiles};
use super::memory::{Aligned, Disjoint};
use super::pool::Pool;
use super::simd::{Simd, dispatch};
use super::{Cpu, Scratch};
use crate::Result;
use crate::backend::MAX_DECODE_ROWS;
use crate::network::{Gated, Norm, Stack};

/// So that a slow core's last rows can go to another.
const TASKS_PER_THREAD: usize = 3;

/// One token with one of its experts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Assignment {
    pub expert: usize,
    pub token: u32,
    pub weight: f32,
}

/// A layer's experts, and the norm of their input.
#[derive(Clone)]
pub(crate) struct ExpertLayer {
    pub stacks: Gated<Stack>,
    pub norm: Option<Norm>,
}

impl ExpertLayer {
    pub(super) fn weights(&self, expert: usize) -> [Weights<'_>; 3] {
        let Gated { gate, up, down } = &self.stacks;
        [gate, up, down].map(|stack| Weights::of_expert(stack, expert))
    }
}

/// A thread's copy of a job's input.
#[derive(Default)]
struct OwnInput {
    job: u64,
    values: Activations,
}

impl OwnInput {
    fn of_job(&mut self, job: u64, fill: impl FnOnce(&mut Activations)) -> &Activations {
        if std::mem::replace(&mut self.job, job) != job {
            fill(&mut self.values);
        }
        &self.values
    }
}

/// An expert's gate, up and down matrices, and its places in the list of assignments.
type Expert<'a> = ([Weights<'a>; 3], Range<usize>);

pub(crate) struct ExpertWorkers {
    pool: Pool,
    /// Of each job.
    tasks: usize,
    jobs: u64,
    /// `[assignments, the gate's rows]`.
    hidden: Aligned<f32>,
}

impl ExpertWorkers {
    pub fn new(threads: Option<usize>, most_tasks: Option<usize>) -> Result<ExpertWorkers> {
        let Cpu { isa, threads, .. } = Cpu::new(threads);
        let tasks = (TASKS_PER_THREAD * (threads - 1).max(1)).min(most_tasks.unwrap_or(usize::MAX));
        Ok(ExpertWorkers { pool: Pool::new(isa, threads)?, tasks, jobs: 0, hidden: Aligned::default() })
    }

    /// Has the threads read the first of these experts into their caches until they get other work. Says how many it took.
    pub fn read_ahead(&mut self, layer: &ExpertLayer, experts: &[usize]) -> usize {
        if self.tasks < self.pool.threads() - 1 {
            // Some would read rows that they do not get.
            return 0;
        }
        let matrices = experts.iter().flat_map(|&expert| layer.weights(expert)).map(Weights::bytes);
        self.pool.read_ahead(matrices) / 3
    }

    /// Each token's row of `results` becomes the weighted sum of its experts in `work`, which is grouped by expert
    /// and not empty. The calling thread does `meanwhile` before it helps.
    pub fn run<T>(
        &mut self,
        layer: &ExpertLayer,
        inputs: &[f32],
        work: &[Assignment],
        results: &mut [f32],
        meanwhile: impl FnOnce() -> T,
    ) -> T {
        let mut end = 0;
        let expert = |own: &[Assignment]| {
            end += own.len();
            (layer.weights(own[0].expert), end - own.len()..end)
        };
        let experts: Vec<_> = work.chunk_by(|work, next| work.expert == next.expert).map(expert).collect();
        let outcome = self.make_hidden(layer, inputs, &experts, work, meanwhile);
        self.add_outputs(&experts, work, results);
        outcome
    }

    fn make_hidden<T>(
        &mut self,
        layer: &ExpertLayer,
        inputs: &[f32],
        experts: &[Expert],
        work: &[Assignment],
        meanwhile: impl FnOnce() -> T,
    ) -> T {
        self.jobs += 1;
        let (isa, job, tasks, Gated { gate, up, .. }) = (self.pool.isa, self.jobs, self.tasks, &layer.stacks);
        let (width, columns, formats, norm) = (gate.rows, gate.columns, [gate.format, up.format], layer.norm.as_ref());
        let (hidden, rows) = (Disjoint::new(self.hidden.reuse(work.len() * width)), inputs.len() / columns);
        let task = move |task: usize, Scratch { panel, tiles: [matmuls, ..], floats, kept, .. }: &mut Scratch| {
            let input = kept.get_or_make(OwnInput::default).of_job(job, |input| {
                let writer = input.reshape(isa, rows, columns, rows, &formats);
                for row in (0..rows).filter(|&row| work.iter().any(|work| work.token as usize == row)) {
                    // SAFETY: no other thread has this input.
                    unsafe { writer.put_normed(row, &inputs[row * columns..][..columns], norm, floats) };
                }
            });
            let mut tokens = [0; MAX_DECODE_ROWS];
            for (first, count) in tiles_of(width, task, tasks) {
                for ([gate, up, _], slots) in experts {
                    let tokens = &mut tokens[..slots.len()];
                    tokens.iter_mut().zip(&work[slots.clone()]).for_each(|(token, work)| *token = work.token);
                    let tiles = [gate, up].map(|weights| Tile { weights: weights.slice(first, count), input, tokens });
                    let matmuls = matmuls.reuse(2 * slots.len());
                    multiply_tiles(isa, tiles, matmuls, panel);
                    let (gates, ups) = matmuls.split_at_mut(slots.len());
                    dispatch!(isa, activate(gates.as_flattened_mut(), ups.as_flattened()));
                    for (slot, values) in slots.clone().zip(gates) {
                        // SAFETY: no other task has these rows of the matrices.
                        unsafe { hidden.part(slot * width + first, count) }.copy_from_slice(&values[..count]);
                    }
                }
            }
        };
        self.pool.run_aside(tasks, task, meanwhile)
    }

    fn add_outputs(&mut self, experts: &[Expert], work: &[Assignment], results: &mut [f32]) {
        self.jobs += 1;
        let (isa, job, tasks, hidden) = (self.pool.isa, self.jobs, self.tasks, &*self.hidden);
        let (Weights { format, rows: outputs, .. }, width) = (experts[0].0[2], hidden.len() / work.len());
        let (rows, target) = (results.len() / outputs, Target::store(results, outputs));
        let task = move |task: usize, Scratch { panel, tiles: [sums, matmuls, _], kept, .. }: &mut Scratch| {
            let own = kept.get_or_make(OwnInput::default);
            // SAFETY: no other thread has this input.
            let input = own.of_job(job, |input| unsafe {
                input.reshape(isa, work.len(), width, rows, &[format]).put(0, 0, hidden, width);
            });
            for (first, count) in tiles_of(outputs, task, tasks) {
                let tiles = experts.iter().map(|([.., down], slots)| Tile {
                    weights: down.slice(first, count),
                    input,
                    tokens: &input.every_row()[slots.clone()],
                });
                let (matmuls, sums) = (matmuls.reuse(work.len()), sums.reuse(rows));
                multiply_tiles(isa, tiles, matmuls, panel);
                dispatch!(isa, add_up(sums, work, matmuls));
                // SAFETY: no other task has these outputs.
                unsafe { target.put(isa, 0, first, count, sums) };
            }
        };
        self.pool.run_aside(tasks, task, || {});
    }
}

/// The first row and the count of each tile in a task's share of `rows`.
fn tiles_of(rows: usize, task: usize, tasks: usize) -> impl Iterator<Item = (usize, usize)> {
    let [start, end] = [task, task + 1].map(|task| rows.min(BAND_ROWS * (rows.div_ceil(BAND_ROWS) * task / tasks)));
    (start..end).step_by(TILE_ROWS).map(move |first| (first, TILE_ROWS.min(end - first)))
}

#[inline(always)]
fn add_up<S: Simd>(_: S, sums: &mut [TileRow], work: &[Assignment], matmuls: &[TileRow]) {
    sums.fill([0.0; TILE_ROWS]);
    for (work, matmuls) in work.iter().zip(matmuls) {
        add_scaled(&mut sums[work.token as usize], work.weight, &{ *matmuls });
    }
}
