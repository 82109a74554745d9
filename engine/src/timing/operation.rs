//! A network of one operation, from one buffer to another.

use std::time::{Duration, Instant};

use anyhow::Result;
use strata_kernels::backend::{Backend, Chunk, Device, KvType, Limits, PAGE_TOKENS, PrefillPath};
use strata_kernels::network::{Buffer, Input, Matrix, Network, Op, Output, Project};
use strata_kernels::quant::Format;
use strata_kernels::reference::Reference;

const SOURCE: Buffer = Buffer(0);
const RESULT: Buffer = Buffer(1);
pub const INPUT: Input = Input { buffer: SOURCE, norm: None };
pub const OUTPUT: Output = Output::Store { buffer: RESULT, scale: 1.0 };

/// Rows do not depend on each other, so the slow reference computes only this many, from all over the chunk.
const CHECKED_ROWS: usize = 16;

/// Random weights whose outputs are as large as their inputs.
pub fn random_matrix(format: Format, rows: usize, columns: usize, seed: u64) -> Matrix {
    let mut bytes = vec![0; rows * format.row_bytes(columns)];
    format.fill_random(&mut bytes, (columns as f32).sqrt().recip(), seed);
    Matrix { bytes: bytes.into(), format, rows, columns }
}

pub struct Operation {
    network: Network,
}

pub struct Timed {
    /// The time of each run after the first, in order.
    pub ms: Vec<f64>,
    /// The first timed run's output, followed by that of the first run to differ from it. So runs that disagree never have
    /// the hash of ones that agree.
    pub output: Vec<f32>,
    /// The root mean square of the difference from the reference, over that of the reference.
    pub relative_error: f64,
    /// The relative error between two runs, in the row where it is largest.
    disagreement: f64,
}

/// The outputs of an operation's runs, which should all be the same.
#[derive(Default)]
struct Outputs {
    first: Vec<f32>,
    first_to_differ: Vec<f32>,
    disagreement: f64,
    not_finite: bool,
}

impl Outputs {
    fn add(&mut self, output: Vec<f32>, width: usize) {
        if bytemuck::cast_slice::<f32, u8>(&output) == bytemuck::cast_slice::<f32, u8>(&self.first) {
            return;
        }
        self.not_finite |= !output.iter().all(|value| value.is_finite());
        let rows = self.first.chunks(width).zip(output.chunks(width));
        self.disagreement = rows.map(|(first, row)| relative_error(first, row)).fold(self.disagreement, f64::max);
        if let Some(kept) = [&mut self.first, &mut self.first_to_differ].into_iter().find(|kept| kept.is_empty()) {
            *kept = output;
        }
    }

    /// `error` is the first output's relative error.
    fn timed(self, ms: Vec<f64>, error: f64) -> Timed {
        let Self { first: mut output, first_to_differ, disagreement, not_finite } = self;
        output.extend(first_to_differ);
        Timed { ms, output, relative_error: if not_finite { f64::NAN } else { error }, disagreement }
    }
}

fn relative_error(wanted: &[f32], got: &[f32]) -> f64 {
    let squares =
        wanted.iter().zip(got).map(|(&wanted, &got)| (f64::from(got - wanted).powi(2), f64::from(wanted).powi(2)));
    let (difference, size) = squares.fold((0.0, 0.0), |sums, square| (sums.0 + square.0, sums.1 + square.1));
    (difference / size).sqrt()
}

impl Operation {
    /// `op` reads [`INPUT`] and writes [`OUTPUT`].
    pub fn new(op: Op, inputs: usize, outputs: usize) -> Self {
        // A network must have a head, though this one never runs.
        let logits = Buffer(2);
        let matmul = (random_matrix(Format::F32, 32, inputs, 0), Output::Store { buffer: logits, scale: 1.0 });
        let head = vec![Op::Project(Project { input: INPUT, matmuls: vec![matmul] })];
        Self {
            network: Network {
                widths: vec![inputs, outputs, 32],
                body: vec![op],
                head,
                residual: SOURCE,
                logits,
                draft: None,
                encoder: None,
            },
        }
    }

    pub fn matmul(matrix: Matrix) -> Self {
        let (inputs, outputs) = (matrix.columns, matrix.rows);
        Self::new(Op::Project(Project { input: INPUT, matmuls: vec![(matrix, OUTPUT)] }), inputs, outputs)
    }

    pub fn load(&self, device: &dyn Device, most_tokens: usize) -> Result<Box<dyn Backend>> {
        let pages = most_tokens.div_ceil(PAGE_TOKENS);
        let limits = Limits {
            context: most_tokens,
            chunk: most_tokens,
            sequences: 1,
            checkpoints: 0,
            pages,
            kv: KvType::F16,
            resident_pages: None,
            spilled_checkpoints: 0,
            offload: None,
        };
        let mut backend = device.load(self.network.clone(), limits)?;
        backend.map_pages(0, &(0..pages as u32).collect::<Vec<_>>())?;
        Ok(backend)
    }

    /// Gives the back end random inputs, which it returns as `[tokens, inputs]`.
    pub fn write_inputs(&self, backend: &mut dyn Backend, tokens: usize) -> Result<Vec<f32>> {
        let inputs = self.network.width(SOURCE);
        let mut source = vec![0.0; tokens * inputs];
        Format::F32.decode(&random_matrix(Format::F32, tokens, inputs, 1).bytes, &mut source);
        source.iter_mut().for_each(|value| *value *= (inputs as f32).sqrt());
        backend.write(SOURCE, &source)?;
        Ok(source)
    }

    /// Times a chunk as [`repeat`] does, and checks its outputs.
    pub fn time(
        &self,
        backend: &mut dyn Backend,
        tokens: usize,
        prefill_path: PrefillPath,
        budget: Duration,
    ) -> Result<Timed> {
        let (inputs, outputs) = (self.network.width(SOURCE), self.network.width(RESULT));
        let (source, mut results) = (self.write_inputs(backend, tokens)?, Outputs::default());
        let ms = repeat(backend, tokens, prefill_path, budget, |backend| {
            results.add(backend.read(RESULT, 0..tokens)?, outputs);
            Ok(())
        })?;

        let rows = CHECKED_ROWS.min(tokens);
        let checked = |values: &[f32], width: usize| -> Vec<f32> {
            let row = |index: usize| &values[index * (tokens - 1) / (rows - 1).max(1) * width..][..width];
            (0..rows).flat_map(row).copied().collect()
        };
        let mut reference = self.load(&Reference, rows)?;
        reference.write(SOURCE, &checked(&source, inputs))?;
        reference.prompt(&Chunk::new(0, &vec![0; rows]))?;
        let error = relative_error(&reference.read(RESULT, 0..rows)?, &checked(&results.first, outputs));
        Ok(results.timed(ms, error))
    }
}

/// Runs a chunk once to warm up, then 3 to 25 times, stopping early once `budget` has passed. Returns the
/// milliseconds of each timed run. `after_run` follows each, and may take far longer than a card does.
pub fn repeat(
    backend: &mut dyn Backend,
    tokens: usize,
    prefill_path: PrefillPath,
    budget: Duration,
    mut after_run: impl FnMut(&mut dyn Backend) -> Result<()>,
) -> Result<Vec<f64>> {
    let (zeros, mut ms) = (vec![0; tokens], Vec::new());
    let chunk = Chunk { prefill_path, ..Chunk::new(0, &zeros) };
    backend.prompt(&chunk)?;
    let began = Instant::now();
    while ms.len() < 3 || (ms.len() < 25 && began.elapsed() < budget) {
        let start = Instant::now();
        backend.prompt(&chunk)?;
        ms.push(start.elapsed().as_nanos() as f64 / 1e6);
        after_run(backend)?;
    }
    Ok(ms)
}

impl Timed {
    /// Why the output is wrong, if rounding cannot explain its error.
    pub fn fault(&self, tolerance: f32) -> Option<String> {
        match self.relative_error {
            error if error.is_nan() => Some("the output is not finite".into()),
            error if error > tolerance.into() => {
                Some(format!("the error is {error:.2e}, and rounding explains {tolerance:.2e}"))
            }
            _ => (self.disagreement > tolerance.into()).then(|| {
                format!("two runs differ by {:.2e} in a row, and rounding explains {tolerance:.2e}", self.disagreement)
            }),
        }
    }

    pub fn median_ms(&self) -> f64 {
        let mut ms = self.ms.clone();
        ms.sort_by(f64::total_cmp);
        ms[ms.len() / 2].midpoint(ms[(ms.len() - 1) / 2])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_back_end_that_computes_something_else_is_caught() {
        let matmul = |seed| Operation::matmul(random_matrix(Format::Q8_0, 40, 64, seed));
        let fault = |loaded: u64| {
            let mut backend = matmul(loaded).load(&Reference, 33).unwrap();
            matmul(7).time(&mut *backend, 33, PrefillPath::default(), Duration::ZERO).unwrap().fault(1e-6)
        };
        assert_eq!(fault(7), None);
        assert!(fault(8).unwrap().starts_with("the error is 1."));
    }

    #[test]
    fn the_checks_between_runs_count_towards_the_budget() {
        let mut backend = Operation::matmul(random_matrix(Format::Q8_0, 4, 32, 0)).load(&Reference, 1).unwrap();
        let budget = Duration::from_millis(20);
        let ms = repeat(&mut *backend, 1, PrefillPath::default(), budget, |_| {
            std::thread::sleep(budget);
            Ok(())
        });
        assert_eq!(ms.unwrap().len(), 3);
    }

    #[test]
    fn one_odd_run_among_sound_ones_is_caught() {
        let sound = [1.0, 2.0, 3.0, 4.0];
        let with = |odd_run: usize, value: f32| {
            let mut outputs = Outputs::default();
            for run in 0..3 {
                outputs.add(if run == odd_run { vec![1.0, 2.0, 3.0, value] } else { sound.into() }, 2);
            }
            outputs.timed(Vec::new(), 0.0)
        };
        for run in 0..3 {
            let [same, rounded, wrong, broken] = [4.0, 4.0_f32.next_up(), 0.0, f32::NAN].map(|value| with(run, value));
            assert!(same.output == sound && same.fault(1e-6).is_none());
            assert!(rounded.output != sound && rounded.fault(1e-6).is_none());
            assert!(wrong.output != sound && wrong.fault(1e-6).unwrap().starts_with("two runs differ"));
            assert_eq!(broken.fault(1e-6).unwrap(), "the output is not finite");
        }
    }
}
