//! The dense GEMV. Its blocks norm and quantize their input themselves, and take their results to the output.

use super::router_parts::RouterParts;
use super::shape::{FEW_PLAIN_ROWS, Lanes, RowShape, THREADS, input_bytes, tokens_in_a_block};
use crate::Result;
use crate::gpu::abi::{Epilogue, Ptr, Rows, Scaling, device_structs};
use crate::gpu::jit::family;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::resources::Weights;
use crate::gpu::ops::step::Grid;
use crate::network::Input;

family!(FAMILY = "gemv/dense.cu", { gemv(GemvArgs) });

const MOST_MATMULS: usize = 6;

device_structs! {
    #[derive(Default)]
    struct Source {
        /// In f32.
        rows: Rows,
        norm: Scaling,
        /// A row holds a gate's results, then an up matrix's; the input is `silu(gate) * up`.
        gated: bool,
    }

    #[derive(Default)]
    struct GemvMatmul {
        weights: Ptr<u8>,
        epilogue: Epilogue,
        shape: RowShape,
        rows: i32,
        first_tile: i32,
        end_tile: i32,
    }

    /// With several streams, each multiplies its own columns, and its results are row `token * streams + stream`.
    struct GemvArgs {
        source: Source,
        matmuls: [GemvMatmul; MOST_MATMULS],
        /// Where not null, gets what the norm divides each such row by.
        norm_factors: Ptr<f32>,
        router: RouterParts,
        tokens: i32,
    }
}

impl Source {
    pub fn of(builder: &mut Builder, input: &Input) -> Source {
        Source { rows: builder.buffer(input.buffer), norm: builder.scaling(input.norm.as_ref()), gated: false }
    }
}

/// Matmuls that share an input.
pub struct Gemv<'a> {
    pub tokens: usize,
    pub source: Source,
    /// Not empty.
    pub matmuls: &'a [(Weights, Epilogue)],
    /// These three are as in [`GemvArgs`].
    pub streams: usize,
    pub norm_factors: Ptr<f32>,
    pub router: RouterParts,
    /// See `Grid::spread`.
    pub spread: bool,
}

impl<'a> Gemv<'a> {
    pub fn new(tokens: usize, source: Source, matmuls: &'a [(Weights, Epilogue)]) -> Self {
        let (norm_factors, router) = Default::default();
        Gemv { tokens, source, matmuls, streams: 1, norm_factors, router, spread: false }
    }

    pub fn launch(self, builder: &mut Builder) -> Result<()> {
        let Gemv { source, streams, norm_factors, router, .. } = self;
        let (target, columns) = (builder.target, self.matmuls[0].0.columns / streams);
        let limit = target.room_beside(builder.dense_formats);
        let widest = self.matmuls.iter().map(|(weights, _)| input_bytes(weights, columns)).max().unwrap_or(0);
        let tokens = tokens_in_a_block(target, self.tokens, widest, &[8, 4, 2]);
        let (runs, lanes) = (self.tokens.div_ceil(tokens), Lanes::for_dense(columns, tokens));
        // With this many rows arithmetic outweighs the fetch, so a second block gains more than the next launch would.
        let blocks_per_sm = if self.tokens > 4 { 2 } else { 1 };
        let (places, spread) = (target.sm_count * blocks_per_sm, self.spread && blocks_per_sm == 1);
        let constants = [("FORMATS", builder.dense_formats), ("TOKENS", tokens)];
        let constants = [&constants[..], &lanes.constants(), &router.constants()].concat();

        for matmuls in self.matmuls.chunks(MOST_MATMULS) {
            let matrices: Vec<_> = matmuls.iter().map(|&(weights, _)| weights).collect();
            let shares = share_out(&matrices, blocks_in_a_run(places / streams, runs, matrices.len()), tokens);
            let mut arguments =
                GemvArgs { source, matmuls: Default::default(), norm_factors, router, tokens: self.tokens as i32 };
            let (mut tiles, mut shared) = (0, 0);
            for ((place, &(weights, epilogue)), share) in arguments.matmuls.iter_mut().zip(matmuls).zip(shares) {
                let inputs = tokens * input_bytes(&weights, columns);
                let shape =
                    RowShape::new(&weights, weights.rows.div_ceil(share), columns, limit.saturating_sub(inputs), lanes);
                let end_tile = tiles + share;
                *place = GemvMatmul {
                    weights: weights.address,
                    epilogue,
                    shape,
                    rows: weights.rows as i32,
                    first_tile: tiles as i32,
                    end_tile: end_tile as i32,
                };
                (tiles, shared) = (end_tile, shared.max(inputs + shape.ring_bytes as usize));
            }
            assert!(router.count == 0 || router.count as usize == tiles, "each block makes a part");

            let grid = Grid::new([tiles * runs, streams], THREADS).shared(shared).spread(spread);
            let work = matrices.iter().map(|weights| weights.work(self.tokens)).sum();
            builder.launch((&FAMILY, "gemv"), &constants, grid, &arguments, work)?;
        }
        Ok(())
    }
}

/// The `runs` of tokens share the SMs. But every matrix takes a whole block, however small it is, so on a small
/// card a run gets enough of them to still cut up the large matrices.
fn blocks_in_a_run(sm_count: usize, runs: usize, matrices: usize) -> usize {
    (sm_count / runs).max(4 * matrices).min(sm_count).max(1)
}

/// Blocks for each matrix, so that the dearest block is as cheap as `blocks` of them allow.
fn share_out(matrices: &[Weights], blocks: usize, tokens: usize) -> Vec<usize> {
    let mut shares = vec![1; matrices.len()];
    for _ in matrices.len()..blocks {
        // Unpacking a value costs about as much as fetching half a byte.
        let cost = |&index: &usize| {
            let Weights { format, rows, columns, .. } = matrices[index];
            let rows = rows.div_ceil(shares[index]);
            // Several tokens in f32 leave room for a short ring, whose laps do not overlap.
            let laps_apart = !format.is_quantized() && tokens > 1 && rows > FEW_PLAIN_ROWS;
            rows * (format.row_bytes(columns) + columns / 2) * if laps_apart { 2 } else { 1 }
        };
        let divisible = (0..matrices.len()).filter(|&index| shares[index] < matrices[index].rows);
        let Some(dearest) = divisible.max_by_key(cost) else { break };
        shares[dearest] += 1;
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::Format;

    #[test]
    fn several_tokens_spread_unquantized_rows_over_more_blocks_but_leave_a_router_alone() {
        let matrix = |format, rows| Weights { address: Ptr::default(), format, rows, columns: 2560 };
        let shares = |matrices: [Weights; 2]| [1, 4].map(|tokens| share_out(&matrices, 132, tokens)[0]);
        assert_eq!(shares([matrix(Format::BF16, 48), matrix(Format::Q3_K, 16384)]), [2, 3]);
        let [alone, with_others] = shares([matrix(Format::BF16, 512), matrix(Format::Q2_0, 1280)]);
        assert_eq!(alone, with_others);
    }

    #[test]
    fn a_small_card_keeps_blocks_to_cut_up_its_large_matrices() {
        let blocks = |sm_count, runs| blocks_in_a_run(sm_count, runs, 5);
        assert_eq!([blocks(132, 1), blocks(132, 4), blocks(22, 1), blocks(22, 4), blocks(0, 4)], [132, 33, 22, 20, 1]);
    }
}
