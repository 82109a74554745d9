//! Products with a prompt's many tokens.

use super::banded_heads::BandedHeads;
use super::program::Weights;
use super::tiles::{self, NARROW_TILE, NARROWEST_TILE, QUADS, Ring, WARPGROUP_QUADS, WIDE_TILE};
use super::{Launch, Lowering};
use crate::Result;
use crate::gpu::Tier;
use crate::gpu::abi::{Ptr, Rows, device_structs, family};
use crate::quant::Format;

family!(GEMM_MATRIX = "gemm/mma_f16.cu", { gemm_matrix(GemmArgs) });
family!(GEMM_WARPGROUP = "gemm/hopper_experts.cu", { gemm_warpgroup(GemmArgs) });
family!(GEMM_PORTABLE = "gemm/dot.cu", { gemm_portable(GemmArgs) });
family!(GEMM_WMMA = "gemm/wmma.cu", { gemm_wmma(GemmArgs) });

const MOST_MATMULS: usize = 4;

device_structs! {
    /// Tokens for one expert: `assignments[first..first + tokens]`.
    struct ExpertTile {
        expert: i32,
        first: i32,
        tokens: i32,
    }

    #[derive(Default)]
    struct GemmMatmul {
        /// A matrix, or a gate and an up matrix. Experts have tables of addresses instead.
        weights: [Ptr<u8>; 2],
        output: Rows,
        scale: f32,
        first_tile: i32,
        end_tile: i32,
    }

    struct GemmArgs {
        input: Rows,
        row_scales: Ptr<f32>,
        matmuls: [GemmMatmul; MOST_MATMULS],
        tiles: Ptr<ExpertTile>,
        /// Output rows; each reads input row `assignment / outputs_per_input`.
        assignments: Ptr<i32>,
        /// A mixer's normed streams, `[tokens, 4, output width]`, which its second matmul weighs.
        streams: Ptr<u16>,
        /// For resident blocks: the tiles drawn so far, and the blocks that have ended. Both are 0 between launches.
        counters: Ptr<i32>,
        outputs_per_input: i32,
        input_scale: f32,
        tokens: i32,
        /// Of one split. A token has an output row for each split.
        columns: i32,
        splits: i32,
        terms: i32,
        row_tiles: i32,
        token_tiles: i32,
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
    /// Equal runs of the columns that are multiplied apart, to give a short, wide matrix more tiles.
    pub splits: usize,
    /// 2 where each row's columns are followed by a second term of the same values.
    pub terms: usize,
}

impl Staged {
    pub fn scaled(rows: Rows, scale: f32) -> Staged {
        Staged { rows, row_scales: Ptr::default(), scale, splits: 1, terms: 1 }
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

    /// Products with the same key can share a launch.
    fn formats(&self) -> (Format, Option<Format>) {
        (self.weights.format, self.up.map(|up| up.format))
    }

    fn tiles(&self, quads: usize) -> usize {
        self.weights.rows.div_ceil(quads * if self.up.is_some() { 2 } else { 4 })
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
    /// The warpgroup kernel multiplies them, so inputs lie in its order.
    pub ordered: bool,
}

impl Lowering<'_> {
    pub(super) fn gemm(&mut self, input: Staged, matmuls: &[Matmul], groups: Option<Groups>) -> Result<()> {
        if groups.is_none() && self.program.tier == Tier::Warpgroup && input.rows.half {
            return self.gemm_in_bands(input, matmuls, BandedHeads::default());
        }
        let mut matmuls = matmuls.to_vec();
        matmuls.sort_by_key(Matmul::formats);
        let mut alike = matmuls.chunk_by(|matmul, next| matmul.formats() == next.formats());
        alike.try_for_each(|alike| {
            alike.chunks(MOST_MATMULS).try_for_each(|matmuls| self.launch_gemm(input, matmuls, groups))
        })
    }

    fn launch_gemm(&mut self, input: Staged, matmuls: &[Matmul], groups: Option<Groups>) -> Result<()> {
        let (format, up_format) = matmuls[0].formats();
        let formats = [format, up_format.unwrap_or(format)];
        let (exact, splits, streams) = (!input.rows.half, input.splits, matmuls[0].streams);
        let columns = matmuls[0].weights.columns / splits;
        let ring = groups.filter(|groups| groups.ordered).and_then(|_| Ring::new(formats, columns));
        let quads = if ring.is_some() { WARPGROUP_QUADS } else { QUADS };
        let (mut listed, mut row_tiles) = (<[GemmMatmul; MOST_MATMULS]>::default(), 0);
        for (place, matmul) in listed.iter_mut().zip(matmuls) {
            *place = GemmMatmul {
                weights: [matmul.weights.address, matmul.up.unwrap_or(matmul.weights).address],
                output: matmul.output,
                scale: matmul.scale,
                first_tile: row_tiles as i32,
                end_tile: (row_tiles + matmul.tiles(quads)) as i32,
            };
            row_tiles += matmul.tiles(quads);
        }

        let fills_the_card = row_tiles * splits * (self.rows / WIDE_TILE) >= 2 * self.program.sm_count;
        let fits = |tile_tokens| !exact && self.fits_matrix_units(formats, tile_tokens);
        let tile_tokens = match groups {
            Some(groups) => groups.tile_tokens,
            None if fills_the_card && !exact && self.takes_wide_tiles(&formats, false) => WIDE_TILE,
            None if !fits(NARROW_TILE) && fits(NARROWEST_TILE) => NARROWEST_TILE,
            None => NARROW_TILE,
        };
        let on_matrix_units = fits(tile_tokens);
        let grid = [row_tiles, groups.map_or(self.rows.div_ceil(tile_tokens), |groups| groups.tile_count), splits];
        let arguments = GemmArgs {
            input: input.rows,
            row_scales: input.row_scales,
            matmuls: listed,
            tiles: groups.map(|groups| groups.tiles).unwrap_or_default(),
            assignments: groups.map(|groups| groups.assignments).unwrap_or_default(),
            streams: streams.unwrap_or_default(),
            counters: ring.map(|_| self.program.counters("drawn tiles", 2)).unwrap_or_default(),
            outputs_per_input: groups.map_or(1, |groups| groups.outputs_per_input as i32),
            input_scale: input.scale,
            tokens: self.rows as i32,
            columns: columns as i32,
            splits: splits as i32,
            terms: input.terms as i32,
            row_tiles: row_tiles as i32,
            token_tiles: grid[1] as i32,
            rounds: self.route().f16_products && (matmuls[0].output.half || streams.is_some()),
        };
        let mut constants = vec![
            ("FORMAT", formats[0] as usize),
            ("SECOND_FORMAT", formats[1] as usize),
            ("TOKENS", tile_tokens),
            ("QUADS", quads),
            ("GATED", up_format.is_some().into()),
            ("MIXED", streams.is_some().into()),
            ("GROUPED", groups.is_some().into()),
        ];
        let (family, launch) = if let Some(ring) = ring {
            let shared = ring.bytes(formats);
            constants.extend([
                ("SPAN", ring.span),
                ("STAGES", ring.stages),
                ("SHARED_BYTES", shared),
                ("TABLE_BYTES", ring.table_bytes),
            ]);
            let blocks = self.program.sm_count.min(grid.iter().product());
            (&GEMM_WARPGROUP, Launch::new([blocks], 512).whole_sm(shared))
        } else if on_matrix_units {
            let shared = tiles::matrix_bytes(formats, tile_tokens);
            constants.push(("SHARED_BYTES", shared));
            (&GEMM_MATRIX, Launch::new(grid, 4 * QUADS).shared(shared))
        } else if !exact && self.program.tier.wmma() != 0 {
            (&GEMM_WMMA, Launch::new(grid, 256))
        } else {
            assert!(input.terms == 1 && streams.is_none(), "the matrix tier fits every format");
            constants.push(("EXACT", exact.into()));
            (&GEMM_PORTABLE, Launch::new(grid, 256))
        };
        self.launch((family, family.entries[0].name), &constants, launch, &arguments)
    }
}
