//! The pass over a prompt's rows between two matmuls, which combines one's results and prepares the next one's input.

use super::builder::{Builder, Lifetime, Piece, moving};
use super::gemm::{self, GemmInput, Layout, RECORD_BYTES, RECORD_VALUES, WIDE_TILE};
use super::resources::Weights;
use super::row_args::{Combine, Prologue, Records};
use super::step::{Grid, Label, Launch};
use crate::Result;
use crate::backend::{Stage, Work};
use crate::gpu::abi::{Ptr, Rows, device_structs};
use crate::gpu::jit::family;
use crate::network::{Buffer, Input, Norm, Output};

family!(ADD_AND_NORM = "common/add_and_norm.cu", { add_and_norm(RowEpilogueArgs) });
family!(ROWS = "common/rows.cu", {
    row_epilogue(RowEpilogueArgs), quantize(QuantizeArgs), activate(ActivateArgs), mix_activate(MixActivateArgs),
    mix_streams(MixStreamsArgs)
});

pub const THREADS: usize = 256;

device_structs! {
    struct RowEpilogueArgs {
        /// A single part for the same epilogue, which was deferred.
        earlier: Combine,
        combine: Combine,
        prologue: Prologue,
    }

    struct QuantizeArgs {
        source: Rows,
        records: Records,
        /// Runs of 16 values, in all rows.
        sixteens: u32,
        shuffled: bool,
        /// For `Layout::Int8Whole`.
        whole: bool,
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
        let records =
            if prologue.records.data.0 == 0 { 0 } else { Layout::Int8.row_bytes(prologue.source.width as usize) };
        let work = moving(rows * part_count as usize, &[parts]) + moving(rows, &others) + Work::moving(rows * records);
        let label = Label::new(Stage::Residual, op, work);
        if !in_registers {
            return Launch::new((&ROWS, "row_epilogue"), &[], Grid::new([rows], THREADS), self, label);
        }
        let threads = self.threads_in_registers();
        let constants = [("STREAMS", epilogue.streams as usize), ("THREADS", threads)];
        Launch::new((&ADD_AND_NORM, "add_and_norm"), &constants, Grid::new([rows], threads), self, label)
    }
}

/// The forms in which GEMMs will read an input.
#[derive(Clone, Copy, Default)]
pub struct Forms {
    pub halves: Option<Layout>,
    pub records: Option<Layout>,
    /// As [`Prologue::exact`].
    pub exact: Rows,
}

impl Forms {
    /// For dense matmuls of the step's rows, whose columns are cut into `splits`.
    pub fn of(builder: &Builder, matrices: &[Weights], splits: usize) -> Forms {
        let int8 = matrices.iter().filter(|weights| gemm::meets_int8(builder.target, weights, splits)).count();
        let records = (int8 > 0).then(|| gemm::dense_records(builder.rows));
        Forms { halves: (int8 < matrices.len()).then_some(Layout::F16), records, exact: Rows::default() }
    }
}

/// Scratch for `rows` of `width` values. A GEMM's last tile may read a tile's records beyond them.
fn scratch_records(builder: &mut Builder, rows: usize, width: usize, layout: Layout) -> Records {
    let data = builder.scratch(rows * layout.row_bytes(width) + WIDE_TILE * RECORD_BYTES);
    let (row_stride, column_stride) =
        if layout == Layout::Int8ByColumn { (1, rows) } else { (width / RECORD_VALUES, 1) };
    Records { data, row_stride: row_stride as u32, column_stride: column_stride as u32 }
}

/// Brings a buffer to these forms, normed stream by stream.
pub fn prepare_streams(
    builder: &mut Builder,
    buffer: Buffer,
    norm: Option<&Norm>,
    streams: usize,
    forms: Forms,
) -> Result<GemmInput> {
    let (source, Forms { halves: layout, exact, .. }) = (builder.buffer(buffer), forms);
    let (rows, width) = (builder.rows, source.width as usize);
    let halves = layout.map(|_| builder.scratch_rows(Lifetime::Op, rows, width, true)).unwrap_or_default();
    let row_scales = if norm.is_none() { builder.scratch(rows) } else { Ptr::default() };
    if (source.half || layout.is_none()) && norm.is_none() && exact.data.0 == 0 {
        return with_records(builder, source, rows, forms.records);
    }
    let records = forms.records.map(|layout| scratch_records(builder, rows, width, layout)).unwrap_or_default();
    let (norm, ordered) = (builder.scaling(norm), layout == Some(Layout::F16Interleaved));
    let prologue = Prologue { source, norm, halves, records, exact, row_scales, streams: streams as i32, ordered };
    builder.pieces.push(Piece::Prologue(prologue, buffer));
    let (layout, records_layout) = (layout.unwrap_or(Layout::F16), forms.records.unwrap_or(Layout::Int8));
    Ok(GemmInput { layout, records: records.data, records_layout, row_scales, ..GemmInput::new(halves) })
}

/// The input of dense matmuls with these matrices.
pub fn prepare(builder: &mut Builder, input: &Input, matrices: &[Weights]) -> Result<GemmInput> {
    prepare_streams(builder, input.buffer, input.norm.as_ref(), 1, Forms::of(builder, matrices, 1))
}

/// `count` rows as they are, and as records too if those have a layout.
pub fn with_records(builder: &mut Builder, source: Rows, count: usize, layout: Option<Layout>) -> Result<GemmInput> {
    let Some(records_layout) = layout else { return Ok(GemmInput::new(source)) };
    let values = count * source.width as usize;
    let bytes = Layout::Int8.row_bytes(values);
    let (shuffled, whole) = (records_layout.is_shuffled(), records_layout == Layout::Int8Whole);
    let records = scratch_records(builder, count, source.width as usize, records_layout);
    let arguments = QuantizeArgs { source, records, sixteens: (values / 16) as u32, shuffled, whole };
    let (grid, work) = (Grid::new([(values / 16).div_ceil(THREADS)], THREADS), moving(count, &[source]));
    builder.launch((&ROWS, "quantize"), &[], grid, &arguments, work + Work::moving(bytes))?;
    Ok(GemmInput { records: records.data, records_layout, ..GemmInput::new(source) })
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
