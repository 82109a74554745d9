//! Products with a decode step's few tokens: how rows are shared out among blocks, and the dense kernel.

use super::program::Weights;
use super::{Launch, Lowering};
use crate::Result;
use crate::gpu::abi::{Ptr, Rows, Scaling, Sink, device_structs, family};
use crate::network::Input;

family!(GEMV = "gemv", ["formats.cuh", "gemv.cuh"], { gemv(GemvArgs) });

pub const THREADS: usize = 256;

/// Bytes of weights for a block, at most. Several blocks fit a processor, so some fetch while others multiply.
const SLAB_BYTES: usize = 40 << 10;

const MOST_PRODUCTS: usize = 6;

device_structs! {
    #[derive(Default)]
    struct Source {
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
        /// Two to this power lanes share a row.
        lane_bits: i32,
    }

    #[derive(Default)]
    struct GemvProduct {
        weights: Ptr<u8>,
        sink: Sink,
        shape: RowShape,
        rows: i32,
        tile_rows: i32,
        first_tile: i32,
        end_tile: i32,
    }

    /// With several streams, each multiplies its own columns, and its results are row `token * streams + stream`.
    struct GemvArgs {
        source: Source,
        products: [GemvProduct; MOST_PRODUCTS],
        /// Where not null, gets what the norm divides each such row by.
        norm_factors: Ptr<f32>,
        tokens: i32,
    }
}

impl RowShape {
    /// For `columns` of each row of `weights`, in a block that has `room` bytes for such rows.
    pub fn new(weights: &Weights, columns: usize, room: usize) -> RowShape {
        let (plain, bytes) = (!weights.format.is_quantized(), weights.format.row_bytes(columns));
        // A lane takes a group at a time, or four plain values: the most lanes that leave the fewest idle.
        let pieces = if plain { columns / 4 } else { columns / 32 };
        let lane_bits =
            (2..=5).rev().min_by_key(|bits| pieces.next_multiple_of(1 << bits)).expect("the range has values");
        // Room for the offset within 16 bytes and for reads just beyond the end; odd, to spread rows over the banks.
        let pitch = 16 * ((bytes + if bytes % 16 == 0 { 4 } else { 19 }).div_ceil(16) | 1);
        let in_place = plain && (THREADS >> lane_bits) * pitch > room;
        RowShape {
            format: weights.format as i32,
            plain,
            groups: columns as i32 / 32,
            bytes: bytes as i32,
            pitch: if in_place { 0 } else { pitch as i32 },
            lane_bits,
        }
    }

    /// Bytes of one token's input in shared memory, as `Activations::size` has them.
    pub fn input_bytes(&self) -> usize {
        self.groups as usize * if self.plain { 128 } else { 48 }
    }

    /// Rows for a block: whole turns of its lanes, about `slab` bytes, and no more than fit `room` at `cost` bytes each.
    pub fn tile_rows(&self, slab: usize, room: usize, cost: usize) -> usize {
        let turn = THREADS >> self.lane_bits;
        (turn * (slab / (turn * self.bytes as usize)).max(1)).min(room / cost).max(1)
    }
}

impl Lowering<'_> {
    pub(super) fn source(&mut self, input: &Input) -> Source {
        Source { rows: self.buffer(input.buffer), norm: self.scaling(input.norm.as_ref()), gated: false }
    }

    /// Bytes for each block that give every processor two blocks of a launch that reads `total`.
    pub(super) fn slab_bytes(&self, total: usize) -> usize {
        (total / (2 * self.program.processors)).min(SLAB_BYTES)
    }

    pub(super) fn gemv(&mut self, source: Source, products: &[(Weights, Sink)]) -> Result<()> {
        self.gemv_by_stream(source, products, 1, Ptr::default())
    }

    pub(super) fn gemv_by_stream(
        &mut self,
        source: Source,
        products: &[(Weights, Sink)],
        streams: usize,
        norm_factors: Ptr<f32>,
    ) -> Result<()> {
        let (limit, columns) = (self.shared_limit(), products[0].0.columns / streams);
        let inputs = products.iter().map(|(weights, _)| RowShape::new(weights, columns, limit).input_bytes());
        let widest = inputs.max().expect("there is a product");
        let fits = |tokens: &usize| *tokens < 2 * self.rows && tokens * widest <= limit / 2;
        let tokens = [4, 2].into_iter().find(fits).unwrap_or(1);

        for products in products.chunks(MOST_PRODUCTS) {
            let total =
                products.iter().map(|(weights, _)| weights.rows * weights.format.row_bytes(weights.columns)).sum();
            let mut arguments =
                GemvArgs { source, products: Default::default(), norm_factors, tokens: self.rows as i32 };
            let (mut tiles, mut shared) = (0, 0);
            for (place, &(weights, sink)) in arguments.products.iter_mut().zip(products) {
                let inputs = tokens * RowShape::new(&weights, columns, limit).input_bytes() + 16;
                let room = limit.saturating_sub(inputs);
                let shape = RowShape::new(&weights, columns, room);
                let cost = shape.pitch as usize + tokens * size_of::<f32>();
                let tile_rows = shape.tile_rows(self.slab_bytes(total), room, cost).min(weights.rows);
                let end_tile = tiles + weights.rows.div_ceil(tile_rows);
                *place = GemvProduct {
                    weights: weights.address,
                    sink,
                    shape,
                    rows: weights.rows as i32,
                    tile_rows: tile_rows as i32,
                    first_tile: tiles as i32,
                    end_tile: end_tile as i32,
                };
                (tiles, shared) = (end_tile, shared.max(inputs + tile_rows * cost));
            }
            let launch = Launch::new([tiles * self.rows.div_ceil(tokens), streams], THREADS).shared(shared);
            self.launch(
                (&GEMV, "gemv"),
                &[("FORMATS", self.program.dense_formats), ("TOKENS", tokens)],
                launch,
                &arguments,
            )?;
        }
        Ok(())
    }
}
