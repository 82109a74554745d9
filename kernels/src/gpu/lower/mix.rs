//! The mixer that reads a block's input from several residual streams.

use super::bands::WIDEST_MIXER_RANK;
use super::gemm::{Matmul, Staged};
use super::gemv::{self, Lanes, RowShape, Source};
use super::program::{Weights, format_bits};
use super::prompt::{self, ROWS};
use super::{Launch, Lifetime, Lowering, require};
use crate::Result;
use crate::gpu::Tier;
use crate::gpu::abi::{Epilogue, Ptr, Rows, device_structs, family};
use crate::network::{Buffer, Matrix, Mix, Op};

family!(GEMV_MIX = "gemv/hyper_connection.cu", { mix_up(MixUpArgs) });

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

    struct MixActivateArgs {
        down: Rows,
        inject: Rows,
        hidden: Rows,
        inject_weights: Ptr<f32>,
        count: i32,
        /// Rows of `down` and of `inject` that add up to a token's.
        splits: i32,
        tokens: i32,
    }

    struct MixStreamsArgs {
        up: Rows,
        normed: Rows,
        output: Rows,
    }
}

/// A decode step multiplies each stream alone, so a matrix whose blocks span streams is widened for it.
pub fn splits_by_stream(matrix: &Matrix, count: usize) -> bool {
    (matrix.columns / count).is_multiple_of(matrix.format.block_values())
}

impl Lowering<'_> {
    fn inject_weights(&mut self, op: &Mix) -> Ptr<f32> {
        op.inject.as_ref().map(|&(_, buffer)| self.program.written(buffer, false).data.cast()).unwrap_or_default()
    }

    /// Whether the next operation, and no other, reads this value of a buffer, and would round it to f16 as it is.
    fn is_only_projected(&self, buffer: Buffer) -> bool {
        let mut later = self.program.network.body[self.op + 1..].iter();
        let projected =
            matches!(later.next(), Some(Op::Project(op)) if op.input.buffer == buffer && op.input.norm.is_none());
        let next_use = later.find(|op| op.uses(buffer));
        projected && next_use.is_none_or(|op| !op.reads().contains(&buffer))
    }

    pub(super) fn mix_prompt(&mut self, op: &Mix) -> Result<()> {
        let normed = self.stage_streams(op.streams, Some(&op.norm), op.count, Rows::default(), false)?;
        let mut matrices = op.inject.iter().map(|(matrix, _)| matrix).chain([&op.down]);
        let splits = if matrices.all(|matrix| splits_by_stream(matrix, op.count)) { op.count } else { 1 };
        let down = self.results(Lifetime::Op, self.rows * splits, op.down.rows);
        let inject = self.results(Lifetime::Op, self.rows * splits, op.count);
        let mut matmuls = vec![Matmul::new(self.program.matrix(&op.down), down)];
        matmuls.extend(op.inject.iter().map(|(matrix, _)| Matmul::new(self.program.matrix(matrix), inject)));
        self.gemm(Staged { splits, ..normed }, &matmuls, None)?;

        let hidden = self.scratch_rows(Lifetime::Op, self.rows, op.down.rows, true);
        let (inject_weights, count, splits) = (self.inject_weights(op), op.count as i32, splits as i32);
        let activate =
            MixActivateArgs { down, inject, hidden, inject_weights, count, splits, tokens: self.rows as i32 };
        let blocks = (self.rows * op.down.rows / 4).div_ceil(prompt::THREADS);
        self.launch((&ROWS, "mix_activate"), &[], Launch::new([blocks], prompt::THREADS), &activate)?;

        let (hidden, up) = (Staged::scaled(hidden, 1.0), self.program.matrix(&op.up));
        let output = self.program.written(op.output, self.is_only_projected(op.output));
        // On these tiles the matmul can weigh four streams itself.
        let tier = self.program.tier;
        if op.count == 4 && tier.includes_matrix() && (tier != Tier::Warpgroup || up.columns <= WIDEST_MIXER_RANK) {
            let matmul = Matmul { streams: Some(normed.rows.data.cast()), ..Matmul::new(up, output) };
            return self.gemm(hidden, &[matmul], None);
        }
        let up = Matmul::new(up, self.results(Lifetime::Delivery, self.rows, op.up.rows));
        self.gemm(hidden, &[up], None)?;
        let streams = MixStreamsArgs { up: up.output, normed: normed.rows, output };
        self.launch((&ROWS, "mix_streams"), &[], Launch::new([self.rows], prompt::THREADS), &streams)
    }

    fn by_stream(&mut self, matrix: &Matrix, count: usize) -> Weights {
        if splits_by_stream(matrix, count) { self.program.matrix(matrix) } else { self.program.exact_matrix(matrix) }
    }

    pub(super) fn mix_decode(&mut self, op: &Mix) -> Result<()> {
        let (count, width) = (op.count, op.up.rows / op.count);
        let shares = self.rows * count;
        let down = self.scratch_rows(Lifetime::Op, shares, op.down.rows, false);
        let mut matmuls = vec![(self.by_stream(&op.down, count), Epilogue::store(down))];
        let mut inject = Rows::default();
        if let Some((matrix, _)) = &op.inject {
            inject = self.scratch_rows(Lifetime::Op, shares, count, false);
            matmuls.push((self.by_stream(matrix, count), Epilogue::store(inject)));
        }
        require(count <= 32, || format!("at most 32 residual streams, not {count}"))?;
        let source = Source { rows: self.buffer(op.streams), norm: self.scaling(Some(&op.norm)), gated: false };
        let norm_factors = self.scratch(shares);
        self.gemv_by_stream(source, &matmuls, count, norm_factors, false)?;

        let up = self.program.matrix(&op.up);
        let input_bytes = gemv::input_bytes(&up, up.columns);
        let tokens = self.tokens_in_a_block(input_bytes, &[4, 2]);
        // A thread finishes each matmul.
        let tiles = self.program.sm_count.max(width.div_ceil(gemv::THREADS / (count * tokens))).min(width);
        let tile_values = width.div_ceil(tiles);
        let fixed = tokens * input_bytes + (tokens * count * tile_values * size_of::<f32>()).next_multiple_of(16);
        let (formats, lanes) = (format_bits([up.format]), Lanes::new(up.columns, tokens));
        let room = self.room_beside(formats).saturating_sub(fixed);
        let shape = RowShape::new(&up, count * tile_values, up.columns, room, lanes);
        let arguments = MixUpArgs {
            streams: source.rows,
            output: self.program.written(op.output, false),
            weights: up.address,
            norm_weight: source.norm.weight,
            norm_factors,
            down: down.data.cast(),
            inject: inject.data.cast(),
            inject_weights: self.inject_weights(op),
            shape,
            tokens: self.rows as i32,
        };
        let launch =
            Launch::new([tiles, self.rows.div_ceil(tokens)], gemv::THREADS).shared(fixed + shape.ring_bytes as usize);
        let constants = [("FORMATS", formats), ("STREAMS", count), ("TOKENS", tokens)];
        self.launch((&GEMV_MIX, "mix_up"), &[&constants[..], &lanes.constants()].concat(), launch, &arguments)
    }
}
