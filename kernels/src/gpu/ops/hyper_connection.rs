//! The hyper-connection that reads a block's input from several residual streams.

use super::builder::{Builder, Lifetime, moving};
use super::gemm::{self, GemmInput, Layout, Matmul};
use super::gemv::{self, Gemv, Lanes, RowShape, Source};
use super::resources::Weights;
use super::rows::{self, Forms, MixActivateArgs, MixStreamsArgs, ROWS};
use super::step::Grid;
use super::target::{Target, format_bits, require};
use crate::Result;
use crate::gpu::abi::{Epilogue, Ptr, Rows, device_structs};
use crate::gpu::jit::family;
use crate::network::{HyperConnection, Matrix};
use crate::quant::Format;

family!(GEMV = "gemv/hyper_connection.cu", { mix_up(MixUpArgs) });

device_structs! {
    struct MixUpArgs {
        streams: Rows,
        output: Rows,
        weights: Ptr<u8>,
        norm_weight: Ptr<f32>,
        /// `[tokens, count]`.
        norm_factors: Ptr<f32>,
        /// Each stream's share: `[tokens, count, rank]` and `[tokens, count, count]`.
        down: Ptr<f32>,
        inject: Ptr<f32>,
        inject_weights: Ptr<f32>,
        shape: RowShape,
        tokens: i32,
    }
}

fn splits_by_stream(matrix: &Matrix, count: usize) -> bool {
    (matrix.columns / count).is_multiple_of(matrix.format.block_values())
}

/// The format in which the card holds the down or the up matrix. Unquantized, they are a third of a decode step's bytes.
fn held_format(target: Target, matrix: &Matrix) -> Format {
    if target.quantizes_hyper_connections && !matrix.format.is_quantized() { Format::Q8_0 } else { matrix.format }
}

/// The down matrix, then any inject matrix, each with the format that a decode step reads it in. That
/// step multiplies each stream alone, so a matrix whose blocks span streams is widened for it.
pub fn first_matrices(target: Target, op: &HyperConnection) -> impl Iterator<Item = (&Matrix, Format)> {
    let inject = op.inject.iter().map(|(matrix, _)| (matrix, matrix.format));
    let held = [(&op.down, held_format(target, &op.down))].into_iter().chain(inject);
    held.map(|(matrix, format)| (matrix, if splits_by_stream(matrix, op.count) { format } else { Format::F32 }))
}

fn held(builder: &mut Builder, matrix: &Matrix) -> Weights {
    builder.resources.matrix_as(matrix, held_format(builder.target, matrix))
}

/// Where the weights of the block's result for each stream go; null for the head's hyper-connection.
fn inject_weights(builder: &mut Builder, op: &HyperConnection) -> Ptr<f32> {
    op.inject.as_ref().map(|&(_, buffer)| builder.resources.written(buffer, false).data.cast()).unwrap_or_default()
}

/// With `half`, the output is written in f16.
pub fn prompt(builder: &mut Builder, op: &HyperConnection, half: bool) -> Result<()> {
    let tokens = builder.rows;
    let mut matrices = op.inject.iter().map(|(matrix, _)| matrix).chain([&op.down]);
    let splits = if matrices.all(|matrix| splits_by_stream(matrix, op.count)) { op.count } else { 1 };
    let down = builder.results(Lifetime::Op, tokens * splits, op.down.rows);
    let inject = builder.results(Lifetime::Op, tokens * splits, op.count);
    let mut matmuls = vec![Matmul::new(held(builder, &op.down), down)];
    matmuls.extend(op.inject.iter().map(|(matrix, _)| Matmul::new(builder.resources.matrix(matrix), inject)));
    let matrices: Vec<_> = matmuls.iter().map(|matmul| matmul.weights).collect();
    let forms = Forms { halves: Some(Layout::F16), ..Forms::of(builder, &matrices, splits) };
    let normed = rows::prepare_streams(builder, op.streams, Some(&op.norm), op.count, forms)?;
    gemm::dense(builder, GemmInput { splits, ..normed }, &matmuls)?;

    let hidden = builder.scratch_rows(Lifetime::Op, tokens, op.down.rows, true);
    let work = moving(tokens * splits, &[down, inject]) + moving(tokens, &[hidden]);
    let (inject_weights, count, splits) = (inject_weights(builder, op), op.count as i32, splits as i32);
    let activate = MixActivateArgs { down, inject, hidden, inject_weights, count, splits, tokens: tokens as i32 };
    let grid = Grid::new([(tokens * op.down.rows / 4).div_ceil(rows::THREADS)], rows::THREADS);
    builder.launch((&ROWS, "mix_activate"), &[], grid, &activate, work)?;

    let up = held(builder, &op.up);
    let is_int8 = gemm::meets_int8(builder.target, &up, 1);
    let records = is_int8.then(|| gemm::dense_records(tokens));
    let hidden = rows::with_records(builder, hidden, tokens, records)?;
    let output = builder.resources.written(op.output, half);
    if op.count == 4 && (is_int8 || up.columns <= gemm::extras(builder.target).widest_stream_rank) {
        let matmul = Matmul { streams: Some(normed.rows.data.cast()), ..Matmul::new(up, output) };
        return gemm::dense(builder, hidden, &[matmul]);
    }
    let up = Matmul::new(up, builder.results(Lifetime::Results, tokens, op.up.rows));
    gemm::dense(builder, hidden, &[up])?;
    let (arguments, work) = (
        MixStreamsArgs { up: up.output, normed: normed.rows, output },
        moving(tokens, &[up.output, normed.rows, output]),
    );
    builder.launch((&ROWS, "mix_streams"), &[], Grid::new([tokens], rows::THREADS), &arguments, work)
}

pub fn decode(builder: &mut Builder, op: &HyperConnection) -> Result<()> {
    let (count, width) = (op.count, op.up.rows / op.count);
    let shares = builder.rows * count;
    let down = builder.scratch_rows(Lifetime::Op, shares, op.down.rows, false);
    let inject =
        op.inject.as_ref().map(|_| builder.scratch_rows(Lifetime::Op, shares, count, false)).unwrap_or_default();
    let matrices =
        first_matrices(builder.target, op).map(|(matrix, format)| builder.resources.matrix_as(matrix, format));
    let matmuls: Vec<_> = matrices.zip([down, inject].map(Epilogue::store)).collect();
    require(count <= 32, || format!("at most 32 residual streams, not {count}"))?;
    let source = Source { rows: builder.buffer(op.streams), norm: builder.scaling(Some(&op.norm)), gated: false };
    let norm_factors = builder.scratch(shares);
    Gemv { streams: count, norm_factors, ..Gemv::new(builder.rows, source, &matmuls) }.launch(builder)?;

    let up = held(builder, &op.up);
    let input_bytes = gemv::input_bytes(&up, up.columns);
    let tokens = gemv::tokens_in_a_block(builder.target, builder.rows, input_bytes, &[4, 2]);
    // A thread finishes each dot product.
    let tiles = builder.target.sm_count.max(width.div_ceil(gemv::THREADS / (count * tokens))).min(width);
    let tile_values = width.div_ceil(tiles);
    let fixed = tokens * input_bytes + (tokens * count * tile_values * size_of::<f32>()).next_multiple_of(16);
    let (formats, lanes) = (format_bits([up.format]), Lanes::new(up.columns, tokens));
    let room = builder.target.room_beside(formats).saturating_sub(fixed);
    let shape = RowShape::new(&up, count * tile_values, up.columns, room, lanes);
    let arguments = MixUpArgs {
        streams: source.rows,
        output: builder.resources.written(op.output, false),
        weights: up.address,
        norm_weight: source.norm.weight,
        norm_factors,
        down: down.data.cast(),
        inject: inject.data.cast(),
        inject_weights: inject_weights(builder, op),
        shape,
        tokens: builder.rows as i32,
    };
    let grid =
        Grid::new([tiles, builder.rows.div_ceil(tokens)], gemv::THREADS).shared(fixed + shape.ring_bytes as usize);
    let constants = [("FORMATS", formats), ("STREAMS", count), ("TOKENS", tokens)];
    builder.launch(
        (&GEMV, "mix_up"),
        &[&constants[..], &lanes.constants()].concat(),
        grid,
        &arguments,
        up.work(builder.rows).on(gemv::arithmetic(&up)),
    )
}
