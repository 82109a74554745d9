//! Makes the random parts of a case's network, and the inputs of its calls.

use fastrand::Rng;

use super::script::{Call, Script};
use super::trial::{Step, Trial};
use crate::backend::ImageSpan;
use crate::network::{
    Buffer, Convolution, Encoder, Gated, Input, Matrix, Network, Norm, Op, Output, Project, Stack, Vector,
};
use crate::quant::Format;

/// Tokens are drawn from this many.
pub const VOCABULARY: usize = 32;

/// The kinds of [`Output`].
#[derive(Clone, Copy, Debug)]
pub enum OutputKind {
    Store,
    Add,
    Inject,
}

pub struct Builder {
    pub rng: Rng,
    pub encoder: Option<Encoder>,
    /// With it, the rows of sequence 0's images are given in place of their embeddings.
    pub embedding_width: Option<usize>,
    images: Vec<ImageSpan>,
    widths: Vec<usize>,
    /// Buffers that get random values before each step, with their mean and typical deviation.
    fed: Vec<(Buffer, f32, f32)>,
    observed: Vec<Buffer>,
    /// How many more matrices and vectors are made before the one that gets a NaN, if any does.
    until_damage: Option<usize>,
}

/// Nearly normal values around 0.
pub fn fill_normal(rng: &mut Rng, values: &mut [f32], deviation: f32) {
    Format::F32.fill_random(bytemuck::cast_slice_mut(values), deviation, rng.u64(..));
}

impl Builder {
    pub fn new(seed: u64) -> Builder {
        let (encoder, embedding_width, images, widths, fed, observed) = Default::default();
        Builder {
            rng: Rng::with_seed(seed),
            encoder,
            embedding_width,
            images,
            widths,
            fed,
            observed,
            until_damage: None,
        }
    }

    /// Puts a NaN into the middle of one matrix or vector, by the order in which they are made.
    #[cfg(test)]
    pub fn damaging(self, tensor: usize) -> Builder {
        Builder { until_damage: Some(tensor), ..self }
    }

    fn damages_next(&mut self) -> bool {
        let left = self.until_damage;
        self.until_damage = left.and_then(|left| left.checked_sub(1));
        left == Some(0)
    }

    /// A buffer between two operations.
    pub fn buffer(&mut self, width: usize) -> Buffer {
        self.widths.push(width);
        Buffer(self.widths.len() - 1)
    }

    pub fn width(&self, buffer: Buffer) -> usize {
        self.widths[buffer.0]
    }

    pub fn fed(&mut self, width: usize) -> Buffer {
        self.fed_with(width, 0.0, 1.0)
    }

    pub fn fed_with(&mut self, width: usize, mean: f32, deviation: f32) -> Buffer {
        let buffer = self.buffer(width);
        self.fed.push((buffer, mean, deviation));
        buffer
    }

    /// A buffer that is compared with the reference's. It is fed too, so that a missing write shows.
    pub fn result(&mut self, width: usize) -> Buffer {
        let buffer = self.fed(width);
        self.observed.push(buffer);
        buffer
    }

    pub fn input(&mut self, width: usize, normed: bool) -> Input {
        Input { buffer: self.fed(width), norm: normed.then(|| self.norm(width)) }
    }

    pub fn output(&mut self, kind: OutputKind, width: usize) -> Output {
        match kind {
            OutputKind::Store => Output::Store { buffer: self.result(width), scale: 0.75 },
            OutputKind::Add => Output::Add { buffer: self.result(width), scale: 1.5 },
            OutputKind::Inject => {
                Output::Inject { streams: self.result(4 * width), weights: self.fed_with(4, 1.0, 0.3) }
            }
        }
    }

    pub fn uniform(&mut self, length: usize, low: f32, high: f32) -> Vector {
        let damaged = self.damages_next().then_some(length / 2);
        let mut value = |at| low + (high - low) * self.rng.f32() + if Some(at) == damaged { f32::NAN } else { 0.0 };
        (0..length).map(&mut value).collect()
    }

    /// Its epsilon is large enough to show in the result.
    pub fn norm(&mut self, width: usize) -> Norm {
        Norm { weight: self.uniform(width, 0.7, 1.5), epsilon: 0.25 }
    }

    pub fn convolution(&mut self, channels: usize, taps: usize, dilation: usize) -> Convolution {
        Convolution { weights: self.uniform(channels * taps, -1.0, 1.0), taps, dilation }
    }

    /// Its outputs are as large as its inputs.
    pub fn matrix(&mut self, format: Format, rows: usize, columns: usize) -> Matrix {
        self.matrix_with_gain(format, rows, columns, 1.0)
    }

    pub fn matrix_with_gain(&mut self, format: Format, rows: usize, columns: usize, gain: f32) -> Matrix {
        let mut bytes = vec![0; rows * format.row_bytes(columns)];
        format.fill_random(&mut bytes, gain / (columns as f32).sqrt(), self.rng.u64(..));
        if self.damages_next() {
            // All bits set are a NaN, as a value and as a block's scale.
            bytes[rows / 2 * format.row_bytes(columns)..][..format.block_bytes()].fill(0xFF);
        }
        Matrix { bytes: bytes.into(), format, rows, columns }
    }

    /// The formats are those of gate, up and down.
    pub fn gated(&mut self, [gate, up, down]: [Format; 3], width: usize, hidden: usize) -> Gated<Matrix> {
        let (gate, up) = (self.matrix(gate, hidden, width), self.matrix(up, hidden, width));
        Gated { gate, up, down: self.matrix_with_gain(down, width, hidden, 2.0) }
    }

    /// With `interleaved`, gate and up are one tensor in gate's format.
    pub fn stacks(
        &mut self,
        formats: [Format; 3],
        [count, width, hidden]: [usize; 3],
        interleaved: bool,
    ) -> Gated<Stack> {
        let mut stacks = |format: Format, rows: usize, columns: usize, parts: usize, gain: f32| -> Vec<Stack> {
            let bytes = self.matrix_with_gain(format, count * parts * rows, columns, gain).bytes;
            let each = rows * format.row_bytes(columns);
            let stride = parts * each;
            let view = |part| bytes.slice(part * each..(count - 1) * stride + (part + 1) * each);
            (0..parts).map(|part| Stack { bytes: view(part), format, rows, columns, count, stride }).collect()
        };
        let mut gate_and_up = stacks(formats[0], hidden, width, 1 + usize::from(interleaved), 1.0);
        if !interleaved {
            gate_and_up.extend(stacks(formats[1], hidden, width, 1, 1.0));
        }
        let down = stacks(formats[2], width, hidden, 1, 2.0).remove(0);
        Gated { gate: gate_and_up.remove(0), up: gate_and_up.remove(0), down }
    }

    /// A trial of `body`, with a small head that has nothing to do with it.
    pub fn trial(mut self, body: Vec<Op>, script: Script, tolerance: f32) -> Trial {
        let (residual, logits) = (self.fed(32), self.buffer(32));
        let matmul = (self.matrix(Format::F32, 32, 32), Output::Store { buffer: logits, scale: 1.0 });
        let head = Op::Project(Project { input: Input { buffer: residual, norm: None }, matmuls: vec![matmul] });
        let mut trial = self.trial_with_head(body, vec![head], [residual, logits], script, tolerance);
        trial.compares_logits = false;
        trial
    }

    pub fn trial_with_head(
        mut self,
        body: Vec<Op>,
        head: Vec<Op>,
        [residual, logits]: [Buffer; 2],
        script: Script,
        tolerance: f32,
    ) -> Trial {
        let (calls, limits) = script.finish(&mut self.rng);
        let steps = calls.into_iter().map(|call| self.step(call)).collect();
        let network = Network {
            widths: self.widths,
            body,
            head,
            residual,
            logits,
            draft: None,
            encoder: self.encoder.map(Into::into),
        };
        Trial {
            network,
            limits,
            steps,
            observed: self.observed,
            compares_logits: true,
            tolerance: Some(tolerance),
            rerun: None,
        }
    }

    fn step(&mut self, call: Call) -> Step {
        let rows = call.rows().len();
        let tokens = (0..rows).map(|_| self.rng.u32(..VOCABULARY as u32)).collect();
        let mut inputs = Vec::new();
        for &(buffer, mean, deviation) in self.fed.iter().filter(|_| rows > 0 && !matches!(call, Call::Refused(_))) {
            let mut values = vec![0.0; rows * self.widths[buffer.0]];
            // Rows differ in size, so that one row's scale or norm does not fit another.
            for row in values.chunks_exact_mut(self.widths[buffer.0]) {
                let deviation = deviation * (0.6 + 0.8 * self.rng.f32());
                fill_normal(&mut self.rng, row, deviation);
            }
            inputs.push((buffer, values.into_iter().map(|value| mean + value).collect()));
        }
        let given = self.given(&call);
        Step { call, tokens, inputs, given }
    }

    /// See [`Step::given`].
    fn given(&mut self, call: &Call) -> Vec<(usize, Vec<f32>)> {
        let runs = match (call, &self.encoder, self.embedding_width) {
            (Call::PlaceImages { images, .. }, ..) => {
                self.images.clone_from(images);
                Vec::new()
            }
            (Call::Encode(grid), Some(encoder), _) => vec![(0, grid.patches() * encoder.embedding.matrix.columns)],
            (&Call::Prompt { sequence: 0, start, count, .. }, _, Some(width)) => {
                let within = self.images.iter().map(|image| image.start.max(start)..image.end().min(start + count));
                within.filter(|run| !run.is_empty()).map(|run| (run.start - start, run.len() * width)).collect()
            }
            _ => Vec::new(),
        };
        let draw = |(first, length)| {
            let mut values = vec![0.0; length];
            fill_normal(&mut self.rng, &mut values, 1.0);
            (first, values)
        };
        runs.into_iter().map(draw).collect()
    }
}
