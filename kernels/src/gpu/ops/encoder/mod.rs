//! The vision encoder's launches, in stages. Its weights have no place on the card: each stage's arrive in one of two slots,
//! while the stage before it runs.

mod cargo;

use super::builder::{Builder, Lifetime, Piece, moving};
use super::gemm::{self, Gemm, GemmInput, Matmul};
use super::resources::Weights;
use super::step::{Grid, Launch, Step};
use crate::Result;
use crate::backend::{Stage, Work};
use crate::gpu::abi::{Ptr, Rows, Scaling, device_structs};
use crate::gpu::jit::family;
use crate::network::{Encoder, EncoderBlock, Gelu, LayerNorm, Linear, Perceptron, TokenGrid, Vector};
use crate::quant::Format;
use cargo::{Cargo, padded, padded_values};

family!(ROWS = "encoder/rows.cu", { add_and_norm_patches(PatchNormArgs), add_bias(BiasArgs), normalise_levels(LevelsArgs), unpack_weights(PackedArgs) });
family!(ATTENTION = "encoder/attention.cu", { turn_patches(PatchAttentionArgs), attend_patches(PatchAttentionArgs) });

device_structs! {
    /// In tokens.
    struct PatchGrid {
        rows: i32,
        columns: i32,
    }

    /// All rows are `[patches, width]`.
    struct PatchNormArgs {
        results: Ptr<f32>,
        bias: Ptr<f32>,
        residual: Ptr<f32>,
        /// Where not null, the residual starts as its samples of this table of `side` by `side`.
        positions: Ptr<f32>,
        side: i32,
        grid: PatchGrid,
        norm: Scaling,
        norm_bias: Ptr<f32>,
        normed: Ptr<u16>,
    }

    /// See `cargo.rs`.
    struct PackedArgs {
        planes: Ptr<u8>,
        halves: Ptr<u16>,
        values: u32,
    }

    struct LevelsArgs {
        /// `[patches, 3, pixels]`, as is `halves`.
        levels: Ptr<u8>,
        halves: Ptr<u16>,
        pixels: i32,
        means: [f32; 3],
        factors: [f32; 3],
    }

    struct BiasArgs {
        rows: Rows,
        bias: Ptr<f32>,
        tanh_gelu: bool,
        exact_gelu: bool,
    }

    struct PatchAttentionArgs {
        /// Still without its bias.
        qkv: Ptr<u16>,
        bias: Ptr<f32>,
        frequencies: Ptr<f32>,
        by_head: Ptr<u16>,
        output: Ptr<u16>,
        grid: PatchGrid,
        heads: i32,
        scale: f32,
    }
}

pub struct EncoderStage {
    /// Goes to `slot`, one after another. It is the same for every image.
    pub cargo: Vec<Cargo>,
    pub slot: Ptr<u8>,
    pub launches: Vec<Launch>,
}

impl EncoderStage {
    pub fn bytes(&self) -> usize {
        self.cargo.iter().map(Cargo::bytes).sum()
    }
}

pub struct EncoderPlan {
    /// Where the host puts the patches' levels.
    pub levels: Ptr<u8>,
    pub stages: Vec<EncoderStage>,
    /// Where it then finds the tokens, in f32.
    pub tokens: Rows,
}

struct Planner<'a, 'b> {
    builder: &'a mut Builder<'b>,
    encoder: &'a Encoder,
    grid: TokenGrid,
    stages: Vec<EncoderStage>,
    cargo: Vec<Cargo>,
    slots: [Ptr<u8>; 2],
    residual: Rows,
    /// Of a matmul that adds to the residual, in f32.
    results: Rows,
    /// In f16: the normed residual, or what attention gives.
    narrow: Rows,
    /// In f16: queries, keys and values, or a perceptron's hidden values.
    wide: Ptr<u8>,
    by_head: Ptr<u16>,
    /// One matrix that came packed.
    unpacked: Ptr<u8>,
}

/// `slot_bytes` is the largest stage's, which a plan with any value here tells.
pub fn plan(builder: &mut Builder, encoder: &Encoder, grid: TokenGrid, slot_bytes: usize) -> Result<EncoderPlan> {
    builder.begin(0, Stage::Encoder);
    let (count, width) = (grid.patches(), encoder.width());
    let mut rows = |count, width, half| builder.scratch_rows(Lifetime::Results, count, width, half);
    let blocks = encoder.blocks.iter().flat_map(|block| [&block.qkv, &block.feed_forward.up]);
    let widest = blocks.map(|linear| count * padded(linear.matrix.rows)).max().unwrap_or(0);
    let wide = rows(1, widest.max(grid.tokens() * padded(encoder.merger.up.matrix.rows)), true).data;
    let patches = rows(count, encoder.embedding.matrix.columns, true);
    let tokens = rows(grid.tokens(), encoder.output_width(), false);
    let mut planner = Planner {
        residual: rows(count, width, false),
        results: rows(count, width, false),
        narrow: rows(count, width, true),
        by_head: rows(3 * encoder.heads * count, encoder.head_width().next_multiple_of(16), true).data.cast(),
        unpacked: rows(1, encoder.linears().map(|it| padded_values(&it.matrix)).max().unwrap_or(0), true).data,
        slots: [(); 2].map(|()| builder.scratch_for(Lifetime::Results, slot_bytes)),
        wide,
        stages: Vec::new(),
        cargo: Vec::new(),
        builder,
        encoder,
        grid,
    };

    // A stage ends with the norm that the next one's first matmul reads.
    let norm_before =
        |index| encoder.blocks.get(index).map_or(&encoder.merger.norm, |block: &EncoderBlock| &block.norm);
    let levels = planner.builder.scratch_for(Lifetime::Results, count * encoder.embedding.matrix.columns);
    let (&Encoder { means, factors, .. }, pixels) = (encoder, patches.width / 3);
    let arguments = LevelsArgs { levels, halves: patches.data.cast(), pixels, means, factors };
    let (blocks, work) = (Grid::new([count], 96), moving(count, &[patches]) * 1.5);
    planner.builder.launch((&ROWS, "normalise_levels"), &[("WIDTH", width)], blocks, &arguments, work)?;
    let positions = planner.vector(&encoder.positions);
    planner.add(&encoder.embedding, patches, positions, norm_before(0))?;
    planner.end_stage();
    for (index, block) in encoder.blocks.iter().enumerate() {
        planner.attend(&block.qkv)?;
        planner.add(&block.output, planner.narrow, Ptr::default(), &block.feed_forward.norm)?;
        let hidden = planner.hidden(&block.feed_forward, count)?;
        planner.add(&block.feed_forward.down, hidden, Ptr::default(), norm_before(index + 1))?;
        planner.end_stage();
    }
    let hidden = planner.hidden(&encoder.merger, grid.tokens())?;
    planner.end_stage();
    let bias = planner.multiply(&encoder.merger.down, hidden, grid.tokens(), tokens)?;
    planner.add_bias(tokens, grid.tokens(), bias, None)?;
    planner.end_stage();
    Ok(EncoderPlan { levels, stages: planner.stages, tokens })
}

impl Planner<'_, '_> {
    fn slot(&self) -> Ptr<u8> {
        self.slots[self.stages.len() % 2]
    }

    fn carry(&mut self, cargo: Cargo) -> Ptr<u8> {
        let place = self.slot().skip(self.cargo.iter().map(Cargo::bytes).sum());
        self.cargo.push(cargo);
        place
    }

    fn vector(&mut self, vector: &Vector) -> Ptr<f32> {
        self.carry(Cargo::Vector(vector.clone())).cast()
    }

    fn end_stage(&mut self) {
        let launch = |piece| match piece {
            Piece::Step(Step::Launch(launch)) => launch,
            _ => unreachable!("a dense GEMM only launches"),
        };
        let (slot, launches) = (self.slot(), self.builder.pieces.drain(..).map(launch).collect());
        self.stages.push(EncoderStage { cargo: std::mem::take(&mut self.cargo), slot, launches });
    }

    fn patch_grid(&self) -> PatchGrid {
        PatchGrid { rows: self.grid.rows as i32, columns: self.grid.columns as i32 }
    }

    /// Returns the bias, which is still to add.
    fn multiply(
        &mut self,
        Linear { matrix, bias }: &Linear,
        input: Rows,
        count: usize,
        output: Rows,
    ) -> Result<Ptr<f32>> {
        let mut address = self.carry(Cargo::of(matrix, self.builder.target.tier));
        if let Some(Cargo::Packed(_)) = self.cargo.last() {
            let values = padded_values(matrix);
            let arguments = PackedArgs { planes: address, halves: self.unpacked.cast(), values: values as u32 };
            let (constants, grid) = ([("WIDTH", self.encoder.width())], Grid::new([values.div_ceil(32 * 256)], 256));
            self.builder.launch(
                (&ROWS, "unpack_weights"),
                &constants,
                grid,
                &arguments,
                Work::moving(13 * values / 4),
            )?;
            address = self.unpacked;
        }
        let weights =
            Weights { address, format: Format::F16, rows: padded(matrix.rows), columns: padded(matrix.columns) };
        let input = GemmInput::new(Rows { width: weights.columns as i32, ..input });
        gemm::launch(self.builder, &Gemm::new(count, input, &[Matmul::new(weights, output)]))?;
        Ok(self.vector(bias))
    }

    /// Adds a matmul to the residual, which it leaves normed in `narrow`.
    fn add(&mut self, linear: &Linear, input: Rows, positions: Ptr<f32>, norm: &LayerNorm) -> Result<()> {
        let arguments = PatchNormArgs {
            bias: self.multiply(linear, input, self.grid.patches(), self.results)?,
            results: self.results.data.cast(),
            residual: self.residual.data.cast(),
            positions,
            side: self.encoder.side() as i32,
            grid: self.patch_grid(),
            norm: Scaling { weight: self.vector(&norm.weight), epsilon: norm.epsilon },
            norm_bias: self.vector(&norm.bias),
            normed: self.narrow.data.cast(),
        };
        let work = moving(self.grid.patches(), &[self.results, self.residual, self.residual, self.narrow]);
        let (constants, grid) = ([("WIDTH", self.encoder.width())], Grid::new([self.grid.tokens()], 128));
        self.builder.launch((&ROWS, "add_and_norm_patches"), &constants, grid, &arguments, work)
    }

    fn add_bias(&mut self, rows: Rows, count: usize, bias: Ptr<f32>, gelu: Option<Gelu>) -> Result<()> {
        let arguments =
            BiasArgs { rows, bias, tanh_gelu: gelu == Some(Gelu::Tanh), exact_gelu: gelu == Some(Gelu::Exact) };
        let (constants, work) = ([("WIDTH", self.encoder.width())], moving(2 * count, &[rows]));
        self.builder.launch((&ROWS, "add_bias"), &constants, Grid::new([count], 256), &arguments, work)
    }

    /// A perceptron's hidden values, for `narrow` as `count` rows.
    fn hidden(&mut self, op: &Perceptron, count: usize) -> Result<Rows> {
        let hidden = Rows { data: self.wide, width: padded(op.up.matrix.rows) as i32, half: true };
        let bias = self.multiply(&op.up, self.narrow, count, hidden)?;
        self.add_bias(hidden, count, bias, Some(op.gelu)).map(|()| hidden)
    }

    /// From `narrow` to `narrow`.
    fn attend(&mut self, linear: &Linear) -> Result<()> {
        let (encoder, count, values) = (self.encoder, self.grid.patches(), self.encoder.head_width());
        let qkv = Rows { data: self.wide, width: linear.matrix.rows as i32, half: true };
        let arguments = PatchAttentionArgs {
            bias: self.multiply(linear, self.narrow, count, qkv)?,
            qkv: qkv.data.cast(),
            frequencies: self.vector(&encoder.frequencies),
            by_head: self.by_head,
            output: self.narrow.data.cast(),
            grid: self.patch_grid(),
            heads: encoder.heads as i32,
            scale: (values as f32).sqrt().recip(),
        };
        // As large as the registers allow.
        let (tiles, keys) = if self.builder.target.tier.has_mma() && values <= 80 { (2, 64) } else { (1, 32) };
        let shared = (64 * tiles + 2 * keys) * (values.next_multiple_of(16) + 8) * size_of::<u16>();
        let constants = [("VALUES", values), ("TILES", tiles), ("KEYS", keys), ("SHARED_BYTES", shared)];
        let (grid, work) = (Grid::new([count], 256), moving(2 * count, &[qkv]));
        self.builder.launch((&ATTENTION, "turn_patches"), &constants, grid, &arguments, work)?;
        let grid = Grid::new([count.div_ceil(64 * tiles), encoder.heads], 128).shared(shared);
        let work =
            Work { operations: (4 * count * count * encoder.width()) as f64, ..moving(count, &[qkv, self.narrow]) };
        self.builder.launch((&ATTENTION, "attend_patches"), &constants, grid, &arguments, work)
    }
}
