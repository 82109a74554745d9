//! Dense matmuls on Hopper's `wgmma`. Their weights are first unpacked to f16 in scratch, in bands of 16 rows, so
//! matmuls of any formats share a launch.
//!
//! Unpacking once for a chunk pays even for 32 tokens. Doing it beside the delta net's scan would slow the scan by nearly
//! as much as it saves.

use super::problem::{Gemm, Heads, Layout, Matmul};
use super::{Extras, GemmKernel};
use crate::Result;
use crate::backend::Work;
use crate::gpu::abi::{Ptr, Rows, device_structs};
use crate::gpu::jit::family;
use crate::gpu::memory::{Key, Kind};
use crate::gpu::ops::attention::AppendArgs;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::resources::Weights;
use crate::gpu::ops::step::Grid;
use crate::gpu::ops::target::{OPERAND_ALIGNMENT, Target, WHOLE_SM_BYTES, format_bits};
use crate::gpu::tier::Tier;
use crate::quant::Format;

family!(UNPACK = "gemm/hopper_unpack.cu", { unpack_bands(UnpackBandsArgs) });
family!(DENSE = "gemm/hopper_dense.cu", { gemm_bands(BandsArgs) });
family!(HYPER_CONNECTION = "gemm/hopper_hyper_connection.cu", { mix_bands(MixBandsArgs) });

const MOST_MATRICES: usize = 6;

const BAND_ROWS: usize = 16;
const STEP: usize = 64;
const TILE_TOKENS: usize = 128;

/// What the dense kernel has instructions for, widest first.
const TILE_BANDS: [usize; 7] = [16, 14, 12, 11, 10, 9, 6];

/// The widest input that the hyper-connection's kernel has registers for, and the bands of its tiles: 32 outputs, which divide any stream.
const WIDEST_STREAM_RANK: usize = 5 * STEP;
const STREAM_BANDS: usize = 8;

/// Of the hyper-connection kernel's `Ring`, with room to align it.
const STREAM_SHARED_BYTES: usize = 12 * STREAM_BANDS * BAND_ROWS * STEP * size_of::<u16>() + 256 + OPERAND_ALIGNMENT;

device_structs! {
    #[derive(Default)]
    struct BandedMatrix {
        weights: Ptr<u8>,
        format: i32,
        rows: i32,
        first_block: i32,
        end_block: i32,
        first_band: i32,
        /// The matrices of one matmul take turns.
        bands_apart: i32,
    }

    struct UnpackBandsArgs {
        matrices: [BandedMatrix; MOST_MATRICES],
        output: Ptr<u8>,
        bands: i32,
        /// Of one split.
        columns: i32,
        splits: i32,
        remainders: bool,
        /// They are for `mix_bands`.
        mixes: bool,
    }

    #[derive(Default)]
    struct BandsMatmul {
        output: Rows,
        scale: f32,
        first_band: i32,
        end_band: i32,
    }

    /// The fields that `GemmArgs` has too mean the same.
    struct BandsArgs {
        input: Rows,
        row_scales: Ptr<f32>,
        weights: Ptr<u8>,
        matmuls: [BandsMatmul; MOST_MATRICES],
        append: AppendArgs,
        input_scale: f32,
        tokens: i32,
        columns: i32,
        splits: i32,
        /// The input's, and one more where its first also meets the remainders of f32 weights.
        terms: i32,
        bands: i32,
        tile_bands: i32,
        rounds: bool,
    }

    struct MixBandsArgs {
        hidden: Rows,
        weights: Ptr<u8>,
        /// `[tokens, 4, output width]`.
        streams: Ptr<u16>,
        output: Rows,
        tokens: i32,
        bands: i32,
    }
}

pub struct HopperDense;
pub const KERNEL: HopperDense = HopperDense;

impl GemmKernel for HopperDense {
    fn runs_on(&self, tier: Tier) -> bool {
        tier == Tier::Warpgroup
    }

    fn layouts(&self) -> &'static [Layout] {
        &[Layout::F16]
    }

    fn takes(&self, _: Target, gemm: &Gemm) -> bool {
        gemm.groups.is_none()
    }

    fn launch(&self, builder: &mut Builder, gemm: &Gemm) -> Result<()> {
        let mut heads = gemm.heads;
        gemm.matmuls.chunks(MOST_MATRICES).try_for_each(|matmuls| {
            let gemm = Gemm { matmuls, heads: heads.take(), ..*gemm };
            let (unpacked, listed) = unpack(builder, &gemm)?;
            match matmuls[0].streams {
                Some(streams) => weigh_streams(builder, &gemm, &unpacked, streams),
                None => multiply(builder, &gemm, &unpacked, listed),
            }
        })
    }

    fn extras(&self, _: Tier) -> Option<Extras> {
        Some(Extras {
            two_terms: true,
            splits_small_matrices: true,
            widest_stream_rank: WIDEST_STREAM_RANK,
            appends_heads: true,
        })
    }
}

/// The matrices whose rows of one number make one output.
fn parts(matmul: &Matmul) -> Vec<Weights> {
    let weights = matmul.weights;
    if matmul.streams.is_none() {
        return [weights].into_iter().chain(matmul.up).collect();
    }
    let rows = weights.rows / 4;
    let bytes = rows * weights.format.row_bytes(weights.columns);
    (0..4).map(|stream| Weights { address: weights.address.skip(stream * bytes), rows, ..weights }).collect()
}

/// The width of tile with which the busiest SM ends first, of those that `unit` divides. A tile's tokens cost
/// about as much as two bands.
fn quickest_tile(bands: usize, unit: usize, tiles_across: usize, sm_count: usize) -> usize {
    let time = |&width: &usize| (bands.div_ceil(width) * tiles_across).div_ceil(sm_count) * (width + 2);
    TILE_BANDS.into_iter().filter(|width| width % unit == 0).min_by_key(time).expect("there are widths")
}

fn unpack(builder: &mut Builder, gemm: &Gemm) -> Result<(UnpackBandsArgs, [BandsMatmul; MOST_MATRICES])> {
    let Gemm { input, matmuls, .. } = *gemm;
    let (mut listed, mut matrices, mut bands) = (<[BandsMatmul; MOST_MATRICES]>::default(), Vec::new(), 0);
    for (place, matmul) in listed.iter_mut().zip(matmuls) {
        let (parts, first_band) = (parts(matmul), bands);
        for (part, weights) in (0..).zip(&parts) {
            let first_block = bands;
            bands += weights.rows.div_ceil(BAND_ROWS) as i32;
            matrices.push(BandedMatrix {
                weights: weights.address,
                format: weights.format as i32,
                rows: weights.rows as i32,
                first_block,
                end_block: bands,
                first_band: first_band + part,
                bands_apart: parts.len() as i32,
            });
        }
        *place = BandsMatmul { output: matmul.output, scale: matmul.scale, first_band, end_band: bands };
    }

    let (first, splits) = (matmuls[0], input.splits);
    let columns = first.weights.columns / splits;
    let remainders = input.terms == 2 && matmuls.iter().any(|matmul| matmul.weights.format == Format::F32);
    let steps = (splits << usize::from(remainders)) * columns.div_ceil(STEP);
    let bytes = steps * bands as usize * BAND_ROWS * STEP * size_of::<u16>();
    let unpack = UnpackBandsArgs {
        matrices: std::array::from_fn(|index| matrices.get(index).copied().unwrap_or_default()),
        output: Ptr::new(builder.resources.chunk_memory().place(Key::Named("bands"), Kind::Scratch, bytes, || None)),
        bands,
        columns: columns as i32,
        splits: splits as i32,
        remainders,
        mixes: first.streams.is_some(),
    };
    // With the formats of the other matmuls, few variants serve them all.
    let formats = format_bits(matmuls.iter().flat_map(parts).map(|weights| weights.format));
    let usual = builder.dense_formats;
    let constants = [("FORMATS", if formats & !usual == 0 { usual } else { formats })];

    let read: Work = matmuls.iter().flat_map(parts).map(|weights| weights.work(0)).sum();
    let grid = Grid::new([bands as usize, steps.div_ceil(8)], 256);
    builder.launch((&UNPACK, "unpack_bands"), &constants, grid, &unpack, read + Work::moving(bytes))?;
    Ok((unpack, listed))
}

fn multiply(
    builder: &mut Builder,
    gemm: &Gemm,
    unpacked: &UnpackBandsArgs,
    matmuls: [BandsMatmul; MOST_MATRICES],
) -> Result<()> {
    let (input, parts, sm_count) = (gemm.input, parts(&gemm.matmuls[0]).len(), builder.target.sm_count);
    let (append, head_bands) =
        gemm.heads.map(|Heads { append, width }| (append, width / BAND_ROWS)).unwrap_or_default();
    let across = gemm.tokens.div_ceil(TILE_TOKENS) * input.splits;
    let tile_bands = quickest_tile(unpacked.bands as usize, parts.max(head_bands), across, sm_count);
    let arguments = BandsArgs {
        input: input.rows,
        row_scales: input.row_scales,
        weights: unpacked.output,
        matmuls,
        append,
        input_scale: input.scale,
        tokens: gemm.tokens as i32,
        columns: unpacked.columns,
        splits: unpacked.splits,
        terms: input.terms as i32 + i32::from(unpacked.remainders),
        bands: unpacked.bands,
        tile_bands: tile_bands as i32,
        rounds: builder.prefill_path().f16_products,
    };
    let constants = [
        ("PARTS", parts),
        ("SHARED_BYTES", WHOLE_SM_BYTES),
        ("HEAD_BANDS", head_bands),
        ("TURNED_BANDS", 2 * append.rope.pairs as usize / BAND_ROWS),
        ("NEIGHBOURS", append.rope.neighbours.into()),
    ];
    let blocks = sm_count.min((unpacked.bands as usize).div_ceil(tile_bands) * across);
    builder.launch(
        (&DENSE, "gemm_bands"),
        &constants,
        Grid::new([blocks], 384).whole_sm(WHOLE_SM_BYTES),
        &arguments,
        gemm.work(),
    )
}

fn weigh_streams(builder: &mut Builder, gemm: &Gemm, unpacked: &UnpackBandsArgs, streams: Ptr<u16>) -> Result<()> {
    let (hidden, output, bands) = (gemm.input.rows, gemm.matmuls[0].output, unpacked.bands);
    let arguments =
        MixBandsArgs { hidden, weights: unpacked.output, streams, output, tokens: gemm.tokens as i32, bands };
    let constants = [
        ("STEPS", (hidden.width as usize).div_ceil(STEP)),
        ("ROUNDS", builder.prefill_path().f16_products.into()),
        ("SHARED_BYTES", STREAM_SHARED_BYTES),
    ];
    let tiles = gemm.tokens.div_ceil(TILE_TOKENS) * bands as usize / STREAM_BANDS;
    let grid = Grid::new([builder.target.sm_count.min(tiles)], 384).whole_sm(STREAM_SHARED_BYTES);
    builder.launch((&HYPER_CONNECTION, "mix_bands"), &constants, grid, &arguments, gemm.work())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrow_tiles_fill_the_last_round_of_a_small_product() {
        let on_an_h100 = |rows: usize, tokens: usize| quickest_tile(rows / BAND_ROWS, 1, tokens / TILE_TOKENS, 132);
        assert_eq!([on_an_h100(16480, 4096), on_an_h100(2560, 4096), on_an_h100(2560, 32768)], [16, 14, 16]);
        assert_eq!([on_an_h100(32, 4096), on_an_h100(2560, 128)], [6, 6]);
        assert_eq!([on_an_h100(528, 4096), on_an_h100(336, 4 * 4096)], [9, 11]);
    }

    #[test]
    fn a_tile_keeps_each_band_of_a_gate_with_that_of_its_up_matrix() {
        assert!((1..200).all(|pairs| quickest_tile(2 * pairs, 2, 32, 132).is_multiple_of(2)));
    }

    #[test]
    fn a_tile_holds_whole_heads_of_any_width() {
        assert!((2..=16).step_by(2).all(|bands| quickest_tile(5 * bands, bands, 1, 132).is_multiple_of(bands)));
    }
}
