//! A prompt's dense matmuls on Hopper, whose weights are first unpacked to scratch, in bands of 16 rows.

use super::attention::AppendArgs;
use super::banded_heads::BandedHeads;
use super::gemm::{Matmul, Staged};
use super::program::{Weights, format_bits};
use super::tiles::{OPERAND_ALIGNMENT, WHOLE_SM_BYTES};
use super::{Launch, Lowering};
use crate::Result;
use crate::gpu::abi::{Ptr, Rows, device_structs, family};
use crate::gpu::memory::{Key, Kind};
use crate::quant::Format;

family!(UNPACK_BANDS = "gemm/hopper_unpack.cu", { unpack_bands(UnpackBandsArgs) });
family!(GEMM_BANDS = "gemm/hopper_dense.cu", { gemm_bands(BandsArgs) });
family!(MIX_BANDS = "gemm/hopper_hyper_connection.cu", { mix_bands(MixBandsArgs) });

const MOST_MATRICES: usize = 6;

pub const BAND_ROWS: usize = 16;
const STEP: usize = 64;
const TILE_TOKENS: usize = 128;

/// What `gemm_bands.cu` has instructions for, widest first.
const TILE_BANDS: [usize; 7] = [16, 14, 12, 11, 10, 9, 6];

/// The widest input that `mix_bands.cu` has registers for, and the bands of its tiles: 32 outputs, which divide any stream.
pub const WIDEST_MIXER_RANK: usize = 5 * STEP;
const MIXER_BANDS: usize = 8;

/// Its `Ring`, with room to align it.
const MIXER_SHARED_BYTES: usize = 12 * MIXER_BANDS * BAND_ROWS * STEP * size_of::<u16>() + 256 + OPERAND_ALIGNMENT;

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

impl Lowering<'_> {
    /// A gated or a mixer's matmul comes alone. Any `heads` are the first three matmuls.
    pub(super) fn gemm_in_bands(&mut self, input: Staged, matmuls: &[Matmul], mut heads: BandedHeads) -> Result<()> {
        matmuls.chunks(MOST_MATRICES).try_for_each(|matmuls| {
            let (unpacked, listed) = self.unpack_bands(input, matmuls)?;
            match matmuls[0].streams {
                Some(streams) => self.mix_bands(input.rows, &unpacked, streams, matmuls[0].output),
                None => self.gemm_bands(input, &unpacked, listed, parts(&matmuls[0]).len(), std::mem::take(&mut heads)),
            }
        })
    }

    fn unpack_bands(
        &mut self,
        input: Staged,
        matmuls: &[Matmul],
    ) -> Result<(UnpackBandsArgs, [BandsMatmul; MOST_MATRICES])> {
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
            output: Ptr::new(self.program.step_memory().place(Key::Named("bands"), Kind::Scratch, bytes, || None)),
            bands,
            columns: columns as i32,
            splits: splits as i32,
            remainders,
            mixes: first.streams.is_some(),
        };
        // With the formats of the other matmuls, few variants serve them all.
        let formats = format_bits(matmuls.iter().flat_map(parts).map(|weights| weights.format));
        let usual = self.program.dense_formats;
        let constants = [("FORMATS", if formats & !usual == 0 { usual } else { formats })];
        let launch = Launch::new([bands as usize, steps.div_ceil(8)], 256);
        self.launch((&UNPACK_BANDS, "unpack_bands"), &constants, launch, &unpack)?;
        Ok((unpack, listed))
    }

    fn gemm_bands(
        &mut self,
        input: Staged,
        unpacked: &UnpackBandsArgs,
        matmuls: [BandsMatmul; MOST_MATRICES],
        parts: usize,
        heads: BandedHeads,
    ) -> Result<()> {
        let (across, sm_count) = (self.rows.div_ceil(TILE_TOKENS) * input.splits, self.program.sm_count);
        let tile_bands = quickest_tile(unpacked.bands as usize, parts.max(heads.bands), across, sm_count);
        let arguments = BandsArgs {
            input: input.rows,
            row_scales: input.row_scales,
            weights: unpacked.output,
            matmuls,
            append: heads.append,
            input_scale: input.scale,
            tokens: self.rows as i32,
            columns: unpacked.columns,
            splits: unpacked.splits,
            terms: input.terms as i32 + i32::from(unpacked.remainders),
            bands: unpacked.bands,
            tile_bands: tile_bands as i32,
            rounds: self.route().f16_products,
        };
        let blocks = sm_count.min((unpacked.bands as usize).div_ceil(tile_bands) * across);
        let launch = Launch::new([blocks], 384).whole_sm(WHOLE_SM_BYTES);
        let constants = [&[("PARTS", parts), ("SHARED_BYTES", WHOLE_SM_BYTES)], &heads.constants()[..]].concat();
        self.launch((&GEMM_BANDS, "gemm_bands"), &constants, launch, &arguments)
    }

    fn mix_bands(&mut self, hidden: Rows, unpacked: &UnpackBandsArgs, streams: Ptr<u16>, output: Rows) -> Result<()> {
        let (weights, bands) = (unpacked.output, unpacked.bands);
        let arguments = MixBandsArgs { hidden, weights, streams, output, tokens: self.rows as i32, bands };
        let constants = [
            ("STEPS", (hidden.width as usize).div_ceil(STEP)),
            ("ROUNDS", self.route().f16_products.into()),
            ("SHARED_BYTES", MIXER_SHARED_BYTES),
        ];
        let tiles = self.rows.div_ceil(TILE_TOKENS) * bands as usize / MIXER_BANDS;
        let launch = Launch::new([self.program.sm_count.min(tiles)], 384).whole_sm(MIXER_SHARED_BYTES);
        self.launch((&MIX_BANDS, "mix_bands"), &constants, launch, &arguments)
    }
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
