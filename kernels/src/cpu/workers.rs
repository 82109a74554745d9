//! The CPU as a helper of a card: it multiplies the experts that the card lacks.

use super::Cpu;
use super::experts::{self, Expert, Hidden, Phase};
use super::loaded::DECODE;
use super::pool::Pool;
use super::products::{Activations, Target};
use crate::Result;
use crate::network::{Gated, Norm, Stack};

/// One token with one of its experts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Assignment {
    pub expert: usize,
    pub token: u32,
    pub weight: f32,
}

pub(crate) struct ExpertWorkers {
    pool: Pool,
    input: Activations,
    hidden: Hidden,
}

impl ExpertWorkers {
    pub fn new(threads: Option<usize>, most_tasks: Option<usize>) -> Result<ExpertWorkers> {
        let Cpu { isa, threads, .. } = Cpu::new(threads);
        let mut pool = Pool::new(isa, threads)?;
        pool.most_tasks = most_tasks.unwrap_or(usize::MAX);
        Ok(ExpertWorkers { pool, input: Activations::default(), hidden: Hidden::default() })
    }

    /// Each token's row of `results` becomes the weighted sum of its experts in `work`, which is grouped by expert
    /// and not empty.
    pub fn run(
        &mut self,
        stacks: &Gated<Stack>,
        norm: Option<&Norm>,
        inputs: &[f32],
        work: &[Assignment],
        results: &mut [f32],
    ) {
        self.input.fill(&mut self.pool, inputs, stacks.gate.columns, norm, &[stacks.gate.format, stacks.up.format]);
        let (tokens, shares): (Vec<_>, Vec<_>) = work.iter().map(|work| (work.token, work.weight)).unzip();
        let mut end = 0;
        let expert = |own: &[Assignment]| {
            end += own.len();
            Expert::routed(stacks, own[0].expert, end - own.len()..end, &tokens, &shares)
        };
        let experts: Vec<_> = work.chunk_by(|work, next| work.expert == next.expert).map(expert).collect();
        let phase = Phase { pool: &mut self.pool, input: &self.input, route: DECODE };
        experts::multiply_experts(phase, &experts, &Target::store(results, stacks.down.rows), &mut self.hidden);
    }
}
