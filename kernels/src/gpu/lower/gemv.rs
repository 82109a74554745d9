//! Products with a decode step's few tokens: how rows are shared out among blocks, and the dense kernel.

use super::program::Weights;
use super::router_parts::RouterParts;
use super::tiles::pieces_holding;
use super::{Launch, Lowering};
use crate::Result;
use crate::gpu::abi::{Epilogue, Ptr, Rows, Scaling, device_structs, family};
use crate::network::Input;

family!(GEMV = "gemv/dense.cu", { gemv(GemvArgs) });

pub const THREADS: usize = 512;

const MOST_MATMULS: usize = 6;

/// A ring that holds fewer unquantized rows is slower than reading them where they lie.
const FEW_PLAIN_ROWS: usize = 8;

device_structs! {
    #[derive(Default)]
    struct Source {
        /// In f32.
        rows: Rows,
        norm: Scaling,
        /// A row holds a gate's results, then an up matrix's; the input is `silu(gate) * up`.
        gated: bool,
    }

    /// How a block walks the rows of one matrix.
    #[derive(Default)]
    struct RowShape {
        format: i32,
        plain: bool,
        /// Of 32 values.
        groups: i32,
        bytes: i32,
        /// Bytes between rows in shared memory; 0 for rows too long for it, which are read where they lie.
        pitch: i32,
        /// Rows that the block multiplies at once, and that its ring holds: a whole number of turns.
        turn_rows: i32,
        ring_rows: i32,
        ring_bytes: i32,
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

/// Bytes of one token's input in shared memory, as `Activations::size` has them.
pub fn input_bytes(weights: &Weights, columns: usize) -> usize {
    columns / 32 * if weights.format.is_quantized() { 48 } else { 128 }
}

/// How a kernel's lanes share rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lanes {
    /// Of 32 values, in a row; 0 for any number.
    groups: usize,
    /// For each row.
    quantized: usize,
    plain: usize,
    /// Neighbours share their reads of the inputs, as `row_lane` has it. A warp then needs two rows.
    paired: bool,
}

impl Lanes {
    /// The most that leave an eighth of them idle at worst. A lane takes a group at a time, or eight plain values.
    pub fn new(columns: usize, tokens: usize) -> Lanes {
        let (paired, fewest) = (tokens > 1, tokens.max(4));
        let sharing = |pieces: usize| {
            let mut counts = [32, 16, 8].into_iter().filter(|&lanes| lanes > fewest && (lanes < 32 || !paired));
            counts.find(|&lanes| 8 * pieces >= 7 * pieces.next_multiple_of(lanes)).unwrap_or(fewest)
        };
        Lanes { groups: columns / 32, quantized: sharing(columns / 32), plain: sharing(columns / 8), paired }
    }

    /// The same, but all short rows share a kernel: their matmuls take too little time to be worth one each.
    fn for_dense(columns: usize, tokens: usize) -> Lanes {
        let own = Lanes::new(columns, tokens);
        if columns >= 1024 { own } else { Lanes { groups: 0, quantized: 8, plain: 16, ..own } }
    }

    pub fn constants(self) -> [(&'static str, usize); 4] {
        [
            ("GROUPS", self.groups),
            ("LANES", self.quantized),
            ("PLAIN_LANES", self.plain),
            ("PAIRED", self.paired.into()),
        ]
    }
}

impl RowShape {
    /// For `rows` rows of `columns` values, in a block that has `room` bytes for their ring.
    pub fn new(weights: &Weights, rows: usize, columns: usize, room: usize, lanes: Lanes) -> RowShape {
        let (plain, bytes) = (!weights.format.is_quantized(), weights.format.row_bytes(columns));
        let lanes = if plain { lanes.plain } else { lanes.quantized };
        let (warp_rows, most_rows) = (32 / lanes, THREADS / lanes);
        // One more piece holds the copy's barrier and takes reads just beyond the end. Odd, to spread rows over the banks.
        let mut pitch = 16 * ((pieces_holding(bytes) + 1) | 1);
        let mut fitting = room / pitch;
        if plain && fitting < rows.min(FEW_PLAIN_ROWS) {
            (pitch, fitting) = (0, most_rows);
        } else if fitting >= rows {
            fitting = rows.next_multiple_of(most_rows);
        }
        let turn_rows = (fitting / warp_rows * warp_rows).clamp(warp_rows, most_rows);
        let ring_rows = (fitting / turn_rows).max(1) * turn_rows;
        RowShape {
            format: weights.format as i32,
            plain,
            groups: columns as i32 / 32,
            bytes: bytes as i32,
            pitch: pitch as i32,
            turn_rows: turn_rows as i32,
            ring_rows: ring_rows as i32,
            ring_bytes: (ring_rows.min(rows) * pitch) as i32,
        }
    }

    /// With a ring of at most this many turns.
    pub fn with_turns(self, turns: i32) -> RowShape {
        let ring_rows = self.ring_rows.min(turns * self.turn_rows);
        RowShape { ring_rows, ring_bytes: self.ring_bytes.min(ring_rows * self.pitch), ..self }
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

impl Lowering<'_> {
    pub(super) fn source(&mut self, input: &Input) -> Source {
        Source { rows: self.buffer(input.buffer), norm: self.scaling(input.norm.as_ref()), gated: false }
    }

    /// How many tokens share a block's read of its weights: the first of `counts` whose inputs fit, or one.
    pub(super) fn tokens_in_a_block(&self, input_bytes: usize, counts: &[usize]) -> usize {
        let fits = |tokens: &usize| *tokens < 2 * self.rows && tokens * input_bytes <= self.shared_limit() / 2;
        counts.iter().copied().find(fits).unwrap_or(1)
    }

    pub(super) fn gemv(&mut self, source: Source, matmuls: &[(Weights, Epilogue)], spread: bool) -> Result<()> {
        if matmuls.is_empty() {
            return Ok(());
        }
        self.gemv_by_stream(source, matmuls, 1, Ptr::default(), spread)
    }

    pub(super) fn gemv_by_stream(
        &mut self,
        source: Source,
        matmuls: &[(Weights, Epilogue)],
        streams: usize,
        norm_factors: Ptr<f32>,
        spread: bool,
    ) -> Result<()> {
        let (limit, columns) = (self.room_beside(self.program.dense_formats), matmuls[0].0.columns / streams);
        let widest = matmuls.iter().map(|(weights, _)| input_bytes(weights, columns)).max().expect("there is a matmul");
        let tokens = self.tokens_in_a_block(widest, &[8, 4, 2]);
        let (runs, lanes) = (self.rows.div_ceil(tokens), Lanes::for_dense(columns, tokens));
        // With this many rows arithmetic outweighs the fetch, so a second block gains more than the next launch would.
        let blocks_per_sm = if self.rows > 4 { 2 } else { 1 };
        let (places, spread) = (self.program.sm_count * blocks_per_sm, spread && blocks_per_sm == 1);

        let router = self.router_parts;
        for matmuls in matmuls.chunks(MOST_MATMULS) {
            let matrices: Vec<_> = matmuls.iter().map(|&(weights, _)| weights).collect();
            let shares = share_out(&matrices, blocks_in_a_run(places / streams, runs, matrices.len()), tokens);
            let mut arguments =
                GemvArgs { source, matmuls: Default::default(), norm_factors, router, tokens: self.rows as i32 };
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
            let launch = Launch::new([tiles * runs, streams], THREADS).shared(shared).spread(spread);
            let constants = [("FORMATS", self.program.dense_formats), ("TOKENS", tokens)];
            self.launch(
                (&GEMV, "gemv"),
                &[&constants[..], &lanes.constants(), &router.constants()].concat(),
                launch,
                &arguments,
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::Format;

    #[test]
    fn rows_get_the_most_lanes_that_stay_busy() {
        let lanes = |columns, tokens| {
            let Lanes { quantized, plain, paired, .. } = Lanes::new(columns, tokens);
            [quantized, plain, paired.into()]
        };
        assert_eq!(
            [lanes(2560, 1), lanes(6144, 1), lanes(640, 1), lanes(4736, 1)],
            [[16, 32, 0], [32, 32, 0], [4, 16, 0], [32, 32, 0]]
        );
        assert_eq!([lanes(6144, 2), lanes(320, 8)], [[16, 16, 1], [8, 8, 1]]);
    }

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
