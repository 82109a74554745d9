//! What a GEMM kernel is asked to do.

use crate::backend::Work;
use crate::gpu::abi::{Ptr, Rows, device_structs};
use crate::gpu::ops::attention::AppendArgs;
use crate::gpu::ops::builder::moving;
use crate::gpu::ops::resources::Weights;
use crate::network::{Pairing, Rope};
use crate::quant::Format;

device_structs! {
    /// Tokens for one expert: `assignments[first..first + tokens]`.
    struct ExpertTile {
        expert: i32,
        first: i32,
        tokens: i32,
    }
}

/// The type and order of a row of activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    F32,
    F16,
    /// Within 128 columns, pairs from the four groups of 32 take turns, which is the order in which weights unpack.
    F16Interleaved,
    /// The `Record`s of `common/quantize.cuh`.
    Int8,
    /// The same, but `[records in a row, rows]`.
    Int8ByColumn,
    /// As `Int8`, with each group's codes in the order in which Q2_0 unpacks for the matrix units.
    Int8Shuffled,
    /// The same with one scale for both groups of a record, which saves a third of the work after the matrix units.
    Int8Whole,
}

pub const RECORD_VALUES: usize = 64;
pub const RECORD_BYTES: usize = 80;

impl Layout {
    pub fn is_shuffled(self) -> bool {
        matches!(self, Layout::Int8Shuffled | Layout::Int8Whole)
    }

    pub fn row_bytes(self, values: usize) -> usize {
        match self {
            Layout::F32 => 4 * values,
            Layout::F16 | Layout::F16Interleaved => 2 * values,
            Layout::Int8 | Layout::Int8ByColumn | Layout::Int8Shuffled | Layout::Int8Whole => {
                values / RECORD_VALUES * RECORD_BYTES
            }
        }
    }
}

/// Activations whose true values are `rows * row_scales * scale`.
#[derive(Clone, Copy)]
pub struct GemmInput {
    pub rows: Rows,
    pub layout: Layout,
    /// The same rows as int8, without `row_scales`, for the weights that meet those. Null if none do.
    pub records: Ptr<u8>,
    pub records_layout: Layout,
    /// Null for none.
    pub row_scales: Ptr<f32>,
    pub scale: f32,
    /// Equal runs of the columns that are multiplied apart, to give a short, wide matrix more tiles.
    pub splits: usize,
    /// 2 where each row's columns are followed by a second term of the same values.
    pub terms: usize,
}

impl GemmInput {
    /// Rows as they are, in their own order.
    pub fn new(rows: Rows) -> GemmInput {
        let layout = if rows.half { Layout::F16 } else { Layout::F32 };
        let (records, row_scales) = Default::default();
        GemmInput { rows, layout, records, records_layout: Layout::Int8, row_scales, scale: 1.0, splits: 1, terms: 1 }
    }

    /// Of `columns` values in a row.
    pub(super) fn as_int8(self, columns: usize) -> GemmInput {
        let rows = Rows { data: self.records, width: columns as i32, half: false };
        GemmInput { splits: self.splits, scale: self.scale, layout: self.records_layout, ..GemmInput::new(rows) }
    }
}

/// `output = scale * (weights . x)`, or with `up`, `scale * silu(weights . x) * (up . x)`, or with `streams`, the mean of
/// those four, each times its part of `sigmoid(weights . x)`.
#[derive(Clone, Copy)]
pub struct Matmul {
    pub weights: Weights,
    pub up: Option<Weights>,
    pub streams: Option<Ptr<u16>>,
    pub output: Rows,
    pub scale: f32,
}

impl Matmul {
    pub fn new(weights: Weights, output: Rows) -> Matmul {
        Matmul { weights, up: None, streams: None, output, scale: 1.0 }
    }

    /// Of the matrix and of its up matrix. Matmuls that agree in them can share any kernel's launch.
    pub fn formats(&self) -> (Format, Option<Format>) {
        (self.weights.format, self.up.map(|up| up.format))
    }
}

/// How the tokens of each expert are cut into tiles.
#[derive(Clone, Copy)]
pub struct ExpertTiling {
    pub tokens: usize,
    /// The kernel skips work in runs of this many tokens.
    pub unit: usize,
    /// Of the inputs, and of the hidden values as the down matmul reads them.
    pub layout: Layout,
}

/// Tokens grouped by expert.
#[derive(Clone, Copy)]
pub struct Groups {
    pub tiling: ExpertTiling,
    pub tiles: Ptr<ExpertTile>,
    pub tile_count: usize,
    /// The output row of each token of each tile.
    pub assignments: Ptr<i32>,
    pub outputs_per_input: usize,
    pub chosen: usize,
    pub experts: usize,
}

/// The first three matmuls make queries, keys and values, which the kernel norms, turns and appends itself.
#[derive(Clone, Copy)]
pub struct Heads {
    pub append: AppendArgs,
    pub width: usize,
}

impl Heads {
    /// The cosines and sines of more would not fit in registers beside a tile's sums.
    const MOST_TURNED: usize = 128;

    /// Whether the kernel can turn heads by this rope. A lane must hold both values of each pair.
    pub fn can_turn(rope: &Rope) -> bool {
        let (turned, unit) = (2 * rope.frequencies.len(), if rope.pairing == Pairing::Halves { 32 } else { 16 });
        turned <= Heads::MOST_TURNED && turned.is_multiple_of(unit)
    }
}

/// Matmuls that share an input.
#[derive(Clone, Copy)]
pub struct Gemm<'a> {
    pub tokens: usize,
    pub input: GemmInput,
    /// One that has `up` or `streams` comes alone.
    pub matmuls: &'a [Matmul],
    /// For experts, whose weights are then tables of addresses.
    pub groups: Option<Groups>,
    pub heads: Option<Heads>,
}

impl<'a> Gemm<'a> {
    pub fn new(tokens: usize, input: GemmInput, matmuls: &'a [Matmul]) -> Self {
        Gemm { tokens, input, matmuls, groups: None, heads: None }
    }

    /// Of the first matmul: its matrix's, then its up matrix's or the same again.
    pub fn formats(&self) -> [Format; 2] {
        let (format, up) = self.matmuls[0].formats();
        [format, up.unwrap_or(format)]
    }

    /// Of one split.
    pub fn columns(&self) -> usize {
        self.matmuls[0].weights.columns / self.input.splits
    }

    pub fn work(&self) -> Work {
        let weights = self.matmuls.iter().flat_map(|matmul| [matmul.weights].into_iter().chain(matmul.up));
        let (multiplying, inputs, outputs) = match self.groups {
            None => {
                (weights.map(|weights| weights.work(self.tokens)).sum(), self.tokens, self.tokens * self.input.splits)
            }
            Some(Groups { chosen, experts, outputs_per_input, .. }) => {
                let work = weights.map(|weights| weights.work(1)).sum::<Work>().routed(self.tokens, chosen, experts);
                (work, self.tokens * chosen / outputs_per_input, self.tokens * chosen)
            }
        };
        let writing = self.matmuls.iter().map(|matmul| {
            // The four normed streams, in f16, take as many bytes as two rows of the output would in f32.
            let streams = matmul.streams.map_or(0, |_| 8 * matmul.output.width as usize * outputs);
            moving(outputs, &[matmul.output]) + Work::moving(streams)
        });
        multiplying + Work::moving(inputs * self.input.layout.row_bytes(self.input.rows.width as usize)) + writing.sum()
    }
}
