//! Products with a prompt's many tokens.

use super::program::Weights;
use super::{Launch, Lowering};
use crate::Result;
use crate::gpu::Tier;
use crate::gpu::abi::{Ptr, Rows, device_structs, family};
use crate::quant::Format;

family!(GEMM_MATRIX = "gemm_matrix", ["formats.cuh", "gemm.cuh"], { gemm_matrix(GemmArgs) });
family!(GEMM_PORTABLE = "gemm_portable", ["formats.cuh", "gemm.cuh"], { gemm_portable(GemmArgs) });
family!(GEMM_WMMA = "gemm_wmma", ["formats.cuh", "gemm.cuh"], { gemm_wmma(GemmArgs) });

const MOST_PRODUCTS: usize = 4;

/// Runs of four results in a tile.
const QUADS: usize = 32;

/// The fewest tokens in a tile.
pub const NARROW_TILE: usize = 64;

device_structs! {
    /// Tokens for one expert: `assignments[first..first + tokens]`.
    struct ExpertTile {
        expert: i32,
        first: i32,
        tokens: i32,
    }

    #[derive(Default)]
    struct GemmProduct {
        /// A matrix, or a gate and an up matrix. Experts have tables of addresses instead.
        weights: [Ptr<u8>; 2],
        output: Rows,
        scale: f32,
        rows: i32,
        first_tile: i32,
        end_tile: i32,
    }

    struct GemmArgs {
        input: Rows,
        row_scales: Ptr<f32>,
        products: [GemmProduct; MOST_PRODUCTS],
        tiles: Ptr<ExpertTile>,
        /// Output rows; each reads input row `assignment / outputs_per_input`.
        assignments: Ptr<i32>,
        outputs_per_input: i32,
        input_scale: f32,
        tokens: i32,
        columns: i32,
        /// Sums are rounded to f16 before anything else is done with them.
        rounds: bool,
    }
}

/// An input whose true values are `rows * row_scales * scale`. In f32 it takes the exact kernel.
#[derive(Clone, Copy)]
pub struct Staged {
    pub rows: Rows,
    pub row_scales: Ptr<f32>,
    pub scale: f32,
}

impl Staged {
    pub fn scaled(rows: Rows, scale: f32) -> Staged {
        Staged { rows, row_scales: Ptr::default(), scale }
    }
}

/// `output = scale * (weights . x)`, or with `up`, `scale * silu(weights . x) * (up . x)`.
#[derive(Clone, Copy)]
pub struct Product {
    pub weights: Weights,
    pub up: Option<Weights>,
    pub output: Rows,
    pub scale: f32,
}

impl Product {
    pub fn new(weights: Weights, output: Rows) -> Product {
        Product { weights, up: None, output, scale: 1.0 }
    }

    /// Products with the same key can share a launch.
    fn formats(&self) -> (Format, Option<Format>) {
        (self.weights.format, self.up.map(|up| up.format))
    }

    fn tiles(&self) -> usize {
        self.weights.rows.div_ceil(QUADS * if self.up.is_some() { 2 } else { 4 })
    }
}

/// Tokens grouped by expert.
#[derive(Clone, Copy)]
pub struct Groups {
    pub tiles: Ptr<ExpertTile>,
    pub tile_count: usize,
    pub tile_tokens: usize,
    pub assignments: Ptr<i32>,
    pub outputs_per_input: usize,
}

/// Shared memory of `gemm_matrix`, which has the same sums.
fn matrix_shared_bytes(formats: [Format; 2], tile_tokens: usize) -> usize {
    let pitch = |format: Format| {
        let aligned = format.block_bytes().is_multiple_of(16) || !format.is_quantized();
        16 * ((format.row_bytes(format.block_values().max(128)) + if aligned { 0 } else { 15 }).div_ceil(16) | 1)
    };
    2 * tile_tokens * 256 + 2 * QUADS * (pitch(formats[0]) + pitch(formats[1]))
}

impl Lowering<'_> {
    /// The wide tile unpacks each weight half as often, where it fits and has the tokens to fill it.
    pub(super) fn tile_tokens(&self, formats: &[Format], grouped: bool, enough_tokens: bool) -> usize {
        // A list of output rows goes beyond what is set aside for fixed arrays.
        let room = self.shared_limit() - if grouped { 2 * NARROW_TILE * size_of::<i32>() } else { 0 };
        let fits = |&format: &Format| matrix_shared_bytes([format; 2], 2 * NARROW_TILE) <= room;
        let wide = self.program.tier == Tier::Matrix && enough_tokens && formats.iter().all(fits);
        if wide { 2 * NARROW_TILE } else { NARROW_TILE }
    }

    pub(super) fn gemm(&mut self, input: Staged, products: &[Product], groups: Option<Groups>) -> Result<()> {
        let mut products = products.to_vec();
        products.sort_by_key(Product::formats);
        let mut alike = products.chunk_by(|product, next| product.formats() == next.formats());
        alike.try_for_each(|alike| {
            alike.chunks(MOST_PRODUCTS).try_for_each(|products| self.launch_gemm(input, products, groups))
        })
    }

    fn launch_gemm(&mut self, input: Staged, products: &[Product], groups: Option<Groups>) -> Result<()> {
        let (format, up_format) = products[0].formats();
        let formats = [format, up_format.unwrap_or(format)];
        let mut arguments = GemmArgs {
            input: input.rows,
            row_scales: input.row_scales,
            products: Default::default(),
            tiles: groups.map(|groups| groups.tiles).unwrap_or_default(),
            assignments: groups.map(|groups| groups.assignments).unwrap_or_default(),
            outputs_per_input: groups.map_or(1, |groups| groups.outputs_per_input as i32),
            input_scale: input.scale,
            tokens: self.rows as i32,
            columns: products[0].weights.columns as i32,
            rounds: self.route().f16_products && products[0].output.half,
        };
        let mut tiles = 0;
        for (place, product) in arguments.products.iter_mut().zip(products) {
            *place = GemmProduct {
                weights: [product.weights.address, product.up.unwrap_or(product.weights).address],
                output: product.output,
                scale: product.scale,
                rows: product.weights.rows as i32,
                first_tile: tiles as i32,
                end_tile: (tiles + product.tiles()) as i32,
            };
            tiles += product.tiles();
        }

        let exact = !input.rows.half;
        let fills_the_card = tiles * (self.rows / (2 * NARROW_TILE)) >= 2 * self.program.processors;
        let tile_tokens = groups
            .map_or_else(|| self.tile_tokens(&formats, false, fills_the_card && !exact), |groups| groups.tile_tokens);
        let grid = [tiles, groups.map_or(self.rows.div_ceil(tile_tokens), |groups| groups.tile_count)];
        let mut constants = vec![
            ("FORMAT", formats[0] as usize),
            ("SECOND_FORMAT", formats[1] as usize),
            ("TOKENS", tile_tokens),
            ("QUADS", QUADS),
            ("GATED", up_format.is_some().into()),
            ("GROUPED", groups.is_some().into()),
        ];
        if exact || self.program.tier == Tier::Portable {
            constants.push(("EXACT", exact.into()));
            return self.launch((&GEMM_PORTABLE, "gemm_portable"), &constants, Launch::new(grid, 256), &arguments);
        }
        if self.program.tier != Tier::Matrix {
            return self.launch((&GEMM_WMMA, "gemm_wmma"), &constants, Launch::new(grid, 256), &arguments);
        }
        let launch = Launch::new(grid, 4 * QUADS).shared(matrix_shared_bytes(formats, tile_tokens));
        self.launch((&GEMM_MATRIX, "gemm_matrix"), &constants, launch, &arguments)
    }
}
