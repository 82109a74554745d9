//! The pass over a prompt's rows between two matmuls, which combines one's results and prepares the next one's input.

use super::builder::{Builder, Lifetime, Piece, moving};
use super::gemm::{GemmInput, Layout};
use super::row_args::{Combine, Prologue};
use super::step::{Grid, Label, Launch};
use crate::backend::Stage;
use crate::gpu::abi::{Ptr, Rows, device_structs};
use crate::gpu::jit::family;
use crate::network::{Buffer, Input, Norm, Output};

family!(ADD_AND_NORM = "common/add_and_norm.cu", { add_and_norm(RowEpilogueArgs) });
family!(ROWS = "common/rows.cu", {
    row_epilogue(RowEpilogueArgs), activate(ActivateArgs), mix_activate(MixActivateArgs), mix_streams(MixStreamsArgs)
});

pub const THREADS: usize = 256;

device_structs! {
    struct RowEpilogueArgs {
        /// A single part for the same epilogue, which was deferred.
        earlier: Combine,
        combine: Combine,
        prologue: Prologue,
    }

    struct ActivateArgs {
        gate: Rows,
        up: Rows,
        hidden: Rows,
        scale: f32,
        ordered: bool,
    }

    struct MixActivateArgs {
        down: Rows,
        inject: Rows,
        hidden: Rows,
        inject_weights: Ptr<f32>,
        count: i32,
        /// Rows of `down` and of `inject` that add up to a token's.
        splits: i32,
        tokens: i32,
    }

    struct MixStreamsArgs {
        up: Rows,
        normed: Rows,
        output: Rows,
    }
}

impl RowEpilogueArgs {
    /// Whether the sum can stay in registers until it is normed, if the prologue reads what the combine adds to.
    pub fn fits_registers(&self) -> bool {
        let (to, Prologue { streams, norm, .. }) = (self.combine.epilogue, self.prologue);
        let norms_the_sum = to.adds && to.streams == streams && norm.weight.0 != 0;
        norms_the_sum && streams <= 4 && self.threads_in_registers() <= 1024 && to.width % 4 == 0 && !to.rows.half
    }

    fn threads_in_registers(&self) -> usize {
        (self.combine.epilogue.width as usize / 4).next_multiple_of(32)
    }

    /// Either half may be missing. `in_registers` needs [`Self::fits_registers`].
    pub fn launch(&self, rows: usize, op: usize, in_registers: bool) -> Launch {
        let Self { earlier, combine: Combine { parts, part_count, shared, epilogue, .. }, prologue } = *self;
        let (read, written) = (if in_registers { Rows::default() } else { prologue.source }, epilogue.rows);
        let kept = if in_registers && self.combine.kept_weights.0 != 0 { Rows::default() } else { written };
        let others = [earlier.parts, shared, written, kept, read, prologue.halves, prologue.exact];
        let label =
            Label::new(Stage::Residual, op, moving(rows * part_count as usize, &[parts]) + moving(rows, &others));
        if !in_registers {
            return Launch::new((&ROWS, "row_epilogue"), &[], Grid::new([rows], THREADS), self, label);
        }
        let threads = self.threads_in_registers();
        let constants = [("STREAMS", epilogue.streams as usize), ("THREADS", threads)];
        Launch::new((&ADD_AND_NORM, "add_and_norm"), &constants, Grid::new([rows], threads), self, label)
    }
}

/// Brings a buffer to a GEMM's layout, normed stream by stream. Fills `exact` too, if that is not null.
pub fn prepare_streams(
    builder: &mut Builder,
    buffer: Buffer,
    norm: Option<&Norm>,
    streams: usize,
    exact: Rows,
    layout: Layout,
) -> GemmInput {
    let source = builder.buffer(buffer);
    let halves = builder.scratch_rows(Lifetime::Op, builder.rows, source.width as usize, true);
    let row_scales = if norm.is_none() { builder.scratch(builder.rows) } else { Ptr::default() };
    if source.half && norm.is_none() && exact.data.0 == 0 {
        return GemmInput::new(source);
    }
    let (norm, ordered) = (builder.scaling(norm), layout == Layout::F16Interleaved);
    let prologue = Prologue { source, norm, halves, exact, row_scales, streams: streams as i32, ordered };
    builder.pieces.push(Piece::Prologue(prologue, buffer));
    GemmInput { layout, row_scales, ..GemmInput::new(halves) }
}

pub fn prepare(builder: &mut Builder, input: &Input) -> GemmInput {
    prepare_streams(builder, input.buffer, input.norm.as_ref(), 1, Rows::default(), Layout::F16)
}

/// Takes a matmul's `results` to their output. With `may_defer`, they must have [`Lifetime::Deferred`].
pub fn combine(builder: &mut Builder, results: Rows, output: &Output, may_defer: bool) {
    let epilogue = builder.epilogue(output, results.width as usize);
    let mut combine = Combine { parts: results, part_count: 1, epilogue, ..Combine::default() };
    if may_defer {
        combine.kept_weights = builder.scratch_for(Lifetime::Deferred, builder.rows * epilogue.streams as usize);
    }
    builder.pieces.push(Piece::Combine(combine, output.buffer()));
}
