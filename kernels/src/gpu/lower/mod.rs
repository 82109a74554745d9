//! Turns operations into launches. Each file holds the launchers of some kernel families, with their arguments.

mod attention;
mod banded_heads;
mod bands;
mod chunk_handoff;
mod decode;
mod delta;
mod embed;
mod experts;
mod gemm;
mod gemv;
mod handoff;
mod history;
mod indexer;
mod join;
mod mix;
mod ngram;
mod program;
mod prompt;
mod router_parts;
mod sample;
mod sparse_attention;
mod spill;
mod tiles;

pub use chunk_handoff::ChunkRows;
pub use handoff::{CacheRegions, Choice, Mailbox, Placement, Signals, Stage};
pub use program::Program;
pub use sample::{NOT_FINITE, Pick};

use super::abi::{DeviceType, Epilogue, Ptr, Rows, Scaling};
use super::driver::Shape;
use super::jit::{Family, Variant, grids};
use super::memory::{ALIGNMENT, Key, Kind};
use super::queue::Queue;
use crate::backend::Route;
use crate::network::{Buffer, Norm, Op, Output};
use crate::{Error, Result};

/// The shared memory that is left for a kernel's fixed arrays when its launcher fills the rest.
const FIXED_SHARED_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// The body, on a chunk that begins at position `start`. The state that it leaves can go back `tail` rows.
    Prompt { start: usize, route: Route, tail: usize },
    /// The head and the pick, on rows of the last chunk.
    Head { first_row: usize },
    /// The body, the head and the pick. Its launches hold no position, so that they can be captured.
    Decode,
    /// The draft block and the pick, likewise.
    Draft,
}

/// The size of a launch.
struct Launch {
    grid: [usize; 3],
    threads: usize,
    shared: usize,
    spread: bool,
    /// A block may take more shared memory than other cards of the tier have.
    whole_sm: bool,
}

impl Launch {
    fn new<const N: usize>(blocks: [usize; N], threads: usize) -> Launch {
        Launch {
            grid: std::array::from_fn(|axis| blocks.get(axis).copied().unwrap_or(1)),
            threads,
            shared: 0,
            spread: false,
            whole_sm: false,
        }
    }

    fn shared(self, shared: usize) -> Launch {
        Launch { shared, ..self }
    }

    fn whole_sm(self, shared: usize) -> Launch {
        Launch { shared, whole_sm: true, ..self }
    }

    /// See [`Shape::spread`]. Two such launches in a row do not overlap, so it is for the long ones.
    fn spread(self, spread: bool) -> Launch {
        Launch { spread, ..self }
    }
}

/// The state of one pass over the operations.
struct Lowering<'a> {
    program: &'a mut Program,
    queue: &'a mut dyn Queue,
    pass: Pass,
    /// Tokens in the step.
    rows: usize,
    /// The operation at hand, counted as `Network::ops` gives them.
    op: usize,
    /// The pass stops before this one.
    end: usize,
    /// Bytes that this operation has taken of each scratch region, and how many pieces in all.
    taken: [usize; 3],
    pieces: usize,
    /// A prompt's last result, which the next operation's first kernel will deliver to that buffer.
    pending: Option<(prompt::Combine, Buffer)>,
    /// One before it, which a mixer has seen but the streams do not have yet.
    deferred: Option<prompt::Combine>,
    /// What the last projection has done for the attention that follows.
    appended: Option<attention::AppendArgs>,
    /// What the projection at hand makes for the experts that follow, until those take it.
    router_parts: router_parts::RouterParts,
}

/// How long a piece of scratch must last.
#[derive(Clone, Copy)]
enum Lifetime {
    Op,
    /// Until it is delivered, or the next operation has read it.
    Delivery,
    /// Until the result after it is.
    Deferred,
}

impl Lowering<'_> {
    fn begin(&mut self, place: usize) {
        (self.op, self.taken, self.pieces) = (place, [0; 3], 0);
    }

    fn lower(&mut self, place: usize, op: &Op) -> Result<()> {
        self.begin(place);
        let prompt = self.is_prompt();
        if op.needs_sequence() {
            self.flush()?;
        }
        match op {
            Op::Embed(op) => self.embed(op),
            Op::Unpack(op) => self.unpack(op),
            Op::Project(op) if prompt => self.project_prompt(op),
            Op::Project(op) => self.project_decode(op),
            Op::FeedForward(op) if prompt => self.feed_forward_prompt(op),
            Op::FeedForward(op) => self.feed_forward_decode(op),
            Op::Experts(op) if prompt => self.experts_prompt(op),
            Op::Experts(op) => self.experts_decode(op),
            Op::Mix(op) if prompt => self.mix_prompt(op),
            Op::Mix(op) => self.mix_decode(op),
            Op::Attention(op) => self.attention(op),
            Op::DeltaNet(op) => self.delta_net(op),
            Op::Ngram(op) => self.ngram(op),
            Op::Join(op) => self.join(op),
        }
    }

    fn is_prompt(&self) -> bool {
        matches!(self.pass, Pass::Prompt { .. })
    }

    fn tail(&self) -> usize {
        if let Pass::Prompt { tail, .. } = self.pass { tail } else { 0 }
    }

    fn route(&self) -> Route {
        if let Pass::Prompt { route, .. } = self.pass { route } else { Route::default() }
    }

    /// The dynamic shared memory that a block may take.
    fn shared_limit(&self) -> usize {
        self.program.tier.shared_bytes() - FIXED_SHARED_BYTES
    }

    /// The same beside the grids of these formats.
    fn room_beside(&self, formats: usize) -> usize {
        self.shared_limit() - grids::bytes(formats)
    }

    fn launch<A: DeviceType>(
        &mut self,
        (family, entry): (&'static Family, &str),
        constants: &[(&'static str, usize)],
        Launch { grid, threads, shared, spread, whole_sm }: Launch,
        arguments: &A,
    ) -> Result<()> {
        let index = family.entries.iter().position(|known| known.name == entry).expect("the family lists this kernel");
        assert!(std::any::type_name::<A>().ends_with(family.entries[index].arguments), "{entry} takes other arguments");
        let limit = if whole_sm { tiles::WHOLE_SM_BYTES } else { self.shared_limit() };
        if shared > limit || grid[1].max(grid[2]) > usize::from(u16::MAX) {
            return Err(Error::Unsupported(format!(
                "the model or the chunk is too large for the GPU kernel {entry}: it would take {shared} bytes of shared \
                 memory and a grid of {grid:?}"
            )));
        }
        let shape =
            Shape { grid: grid.map(|blocks| blocks as u32), threads: threads as u32, shared: shared as u32, spread };
        let variant = Variant { family, constants: constants.to_vec() };
        // SAFETY: the struct is the kernel's, as asserted. Its pointers are to regions that were placed with the sizes
        // that it states, for a network that was validated and a step that the call validator has checked.
        unsafe { self.queue.launch(variant, index, shape, std::ptr::from_ref(arguments).cast()) }
    }

    fn scratch_for<T>(&mut self, lifetime: Lifetime, count: usize) -> Ptr<T> {
        let memory = if self.is_prompt() { self.program.step_memory() } else { &mut self.program.memory };
        let bytes = count * size_of::<T>();
        self.pieces += 1;
        if memory.separate {
            return Ptr::new(memory.place(Key::Piece(self.op, self.pieces), Kind::Scratch, bytes, || None));
        }
        let start = self.taken[lifetime as usize];
        self.taken[lifetime as usize] += bytes.next_multiple_of(ALIGNMENT);
        let key = Key::Named(["scratch", "results", "deferred results"][lifetime as usize]);
        Ptr::<u8>::new(memory.place(key, Kind::Scratch, start + bytes, || None)).skip(start).cast()
    }

    fn scratch<T>(&mut self, count: usize) -> Ptr<T> {
        self.scratch_for(Lifetime::Op, count)
    }

    fn scratch_rows(&mut self, lifetime: Lifetime, rows: usize, width: usize, half: bool) -> Rows {
        Rows { data: self.scratch_for(lifetime, rows * width * if half { 2 } else { 4 }), width: width as i32, half }
    }

    /// A buffer as it was last written.
    fn buffer(&mut self, buffer: Buffer) -> Rows {
        let rows = self.program.buffer(buffer);
        match self.pass {
            Pass::Head { first_row } if buffer == self.program.network.residual => rows.skip(first_row),
            _ => rows,
        }
    }

    fn scaling(&mut self, norm: Option<&Norm>) -> Scaling {
        norm.map_or_else(Scaling::default, |norm| Scaling {
            weight: self.program.vector(&norm.weight),
            epsilon: norm.epsilon,
        })
    }

    /// For results of `width` values.
    fn epilogue(&mut self, output: &Output, width: usize) -> Epilogue {
        let plain = Epilogue { scale: 1.0, width: width as i32, streams: 1, adds: true, ..Epilogue::default() };
        match *output {
            Output::Store { buffer, scale } => {
                Epilogue { rows: self.program.written(buffer, false), scale, adds: false, ..plain }
            }
            Output::Add { buffer, scale } => Epilogue { rows: self.buffer(buffer), scale, ..plain },
            Output::Inject { streams, weights } => {
                let weights = self.buffer(weights);
                Epilogue { rows: self.buffer(streams), weights: weights.data.cast(), streams: weights.width, ..plain }
            }
        }
    }
}

fn require(holds: bool, limit: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Unsupported(format!("the GPU kernels need {}", limit()))) }
}
