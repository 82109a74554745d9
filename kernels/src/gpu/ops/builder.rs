//! What a launcher describes one operation to. It carries nothing from one operation to the next.

use super::inputs;
use super::resources::Resources;
use super::row_args::{Combine, Prologue};
use super::step::{Constants, Grid, Kernel, Label, Launch, Step};
use super::target::{Target, WHOLE_SM_BYTES};
use crate::backend::{PrefillPath, Stage, Work};
use crate::gpu::abi::{DeviceType, Epilogue, Ptr, Rows, Scaling, StepRow};
use crate::gpu::driver::ALIGNMENT;
use crate::gpu::memory::{Key, Kind};
use crate::network::{Buffer, Norm, Output};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// The body, on a chunk that begins at position `start`. The state that it leaves can go back `tail` rows.
    Prompt { start: usize, prefill_path: PrefillPath, tail: usize },
    /// The head and the pick, on rows of the last chunk.
    Head { first_row: usize },
    /// The body, the head and the pick. Its launches hold no position, so that they can be captured.
    Decode,
    /// The draft block and the pick, also with no position.
    Draft,
}

/// What launchers make. A pass over a plan turns combines and prologues into launches, two into one where they meet.
pub enum Piece {
    Step(Step),
    /// Adds a prompt's results to this buffer.
    Combine(Combine, Buffer),
    /// Prepares this buffer as a prompt's next input.
    Prologue(Prologue, Buffer),
}

/// How long a piece of scratch must last.
#[derive(Clone, Copy)]
pub enum Lifetime {
    Op,
    /// Until the next operation's first launch has read it.
    Results,
    /// Until the results after these are combined.
    Deferred,
}

impl Lifetime {
    pub fn region(self) -> Key {
        Key::Named(["scratch", "results", "deferred results"][self as usize])
    }
}

pub struct Builder<'a> {
    pub resources: &'a mut Resources,
    pub target: Target,
    /// The `format_bits` of all that a decode step's dense matmuls may meet, so that one kernel serves them all.
    pub dense_formats: usize,
    pub pass: Pass,
    /// Tokens in the step.
    pub rows: usize,
    /// The operation's place among `Network::ops`.
    pub op: usize,
    /// Labels the launches from here on.
    pub stage: Stage,
    pub pieces: Vec<Piece>,
    /// Bytes that the operation has taken of each [`Lifetime`]'s region, and how many requests it has made.
    taken: [usize; 3],
    requests: usize,
}

impl<'a> Builder<'a> {
    pub fn new(resources: &'a mut Resources, target: Target, dense_formats: usize, pass: Pass, rows: usize) -> Self {
        let (op, pieces, taken, requests) = Default::default();
        Builder { resources, target, dense_formats, pass, rows, op, stage: Stage::Idle, pieces, taken, requests }
    }

    /// Starts an operation, which takes over the scratch of the one before it.
    pub fn begin(&mut self, op: usize, stage: Stage) {
        (self.op, self.stage, self.taken, self.requests) = (op, stage, [0; 3], 0);
    }

    pub fn is_prompt(&self) -> bool {
        matches!(self.pass, Pass::Prompt { .. })
    }

    /// The last rows of a chunk that its state must be able to take back.
    pub fn tail(&self) -> usize {
        if let Pass::Prompt { tail, .. } = self.pass { tail } else { 0 }
    }

    pub fn prefill_path(&self) -> PrefillPath {
        if let Pass::Prompt { prefill_path, .. } = self.pass { prefill_path } else { PrefillPath::default() }
    }

    pub fn label(&self, work: Work) -> Label {
        Label::new(self.stage, self.op, work)
    }

    pub fn launch<A: DeviceType>(
        &mut self,
        kernel: Kernel,
        constants: Constants,
        grid: Grid,
        arguments: &A,
        work: Work,
    ) -> Result<()> {
        self.launch_labelled(kernel, constants, grid, arguments, self.label(work))
    }

    pub fn launch_labelled<A: DeviceType>(
        &mut self,
        kernel: Kernel,
        constants: Constants,
        grid: Grid,
        arguments: &A,
        label: Label,
    ) -> Result<()> {
        let Grid { blocks, shared, whole_sm, .. } = grid;
        let limit = if whole_sm { WHOLE_SM_BYTES } else { self.target.shared_limit() };
        if shared > limit || blocks[1].max(blocks[2]) > usize::from(u16::MAX) {
            return Err(Error::Unsupported(format!(
                "the model or the chunk is too large for the GPU kernel {}: it would take {shared} bytes of shared \
                 memory and a grid of {blocks:?}",
                kernel.1
            )));
        }
        self.push(Step::Launch(Launch::new(kernel, constants, grid, arguments, label)));
        Ok(())
    }

    pub fn push(&mut self, step: Step) {
        self.pieces.push(Piece::Step(step));
    }

    pub fn scratch_for<T>(&mut self, lifetime: Lifetime, count: usize) -> Ptr<T> {
        let memory = if self.is_prompt() { self.resources.chunk_memory() } else { &mut self.resources.memory };
        let bytes = count * size_of::<T>();
        self.requests += 1;
        if memory.separate {
            return Ptr::new(memory.place(Key::Piece(self.op, self.requests), Kind::Scratch, bytes, || None));
        }
        let start = self.taken[lifetime as usize];
        self.taken[lifetime as usize] += bytes.next_multiple_of(ALIGNMENT);
        Ptr::<u8>::new(memory.place(lifetime.region(), Kind::Scratch, start + bytes, || None)).skip(start).cast()
    }

    pub fn scratch<T>(&mut self, count: usize) -> Ptr<T> {
        self.scratch_for(Lifetime::Op, count)
    }

    /// In f16 if `half`, or else in f32.
    pub fn scratch_rows(&mut self, lifetime: Lifetime, rows: usize, width: usize, half: bool) -> Rows {
        Rows { data: self.scratch_for(lifetime, rows * width * if half { 2 } else { 4 }), width: width as i32, half }
    }

    /// Scratch for a prompt's matmul to write, in the type that its path asks for. It has room for f32 either way.
    pub fn results(&mut self, lifetime: Lifetime, rows: usize, width: usize) -> Rows {
        Rows { half: self.prefill_path().f16_products, ..self.scratch_rows(lifetime, rows, width, false) }
    }

    /// A buffer as it was last written.
    pub fn buffer(&mut self, buffer: Buffer) -> Rows {
        let rows = self.resources.buffer(buffer);
        match self.pass {
            Pass::Head { first_row } if buffer == self.resources.network.residual => rows.skip(first_row),
            _ => rows,
        }
    }

    /// Each row's token, sequence and position.
    pub fn step_rows(&mut self) -> Ptr<StepRow> {
        inputs::step_rows(self.resources)
    }

    pub fn scaling(&mut self, norm: Option<&Norm>) -> Scaling {
        norm.map_or_else(Scaling::default, |norm| Scaling {
            weight: self.resources.vector(&norm.weight),
            epsilon: norm.epsilon,
        })
    }

    /// For results of `width` values.
    pub fn epilogue(&mut self, output: &Output, width: usize) -> Epilogue {
        let plain = Epilogue { scale: 1.0, width: width as i32, streams: 1, adds: true, ..Epilogue::default() };
        match *output {
            Output::Store { buffer, scale } => {
                Epilogue { rows: self.resources.written(buffer, false), scale, adds: false, ..plain }
            }
            Output::Add { buffer, scale } => Epilogue { rows: self.buffer(buffer), scale, ..plain },
            Output::Inject { streams, weights } => {
                let weights = self.buffer(weights);
                Epilogue { rows: self.buffer(streams), weights: weights.data.cast(), streams: weights.width, ..plain }
            }
        }
    }
}

/// Of reading or writing `count` rows of each of these.
pub fn moving(count: usize, all: &[Rows]) -> Work {
    Work::moving(count * all.iter().map(|rows| rows.width as usize * rows.value_bytes()).sum::<usize>())
}
