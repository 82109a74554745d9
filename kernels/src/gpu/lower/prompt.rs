//! A prompt's projections and feed-forward blocks, and the pass between matmuls that joins one's end to the next's start.

use super::gemm::{Groups, Matmul, Staged};
use super::mix::{MixActivateArgs, MixStreamsArgs};
use super::program::Weights;
use super::{Launch, Lifetime, Lowering};
use crate::Result;
use crate::gpu::abi::{Epilogue, Ptr, Rows, Scaling, device_structs, family};
use crate::network::{Buffer, FeedForward, Gated, Input, Matrix, Norm, Op, Output, Project};

family!(ADD_AND_NORM = "common/add_and_norm.cu", { add_and_norm(RowEpilogueArgs) });
family!(ROWS = "common/rows.cu", {
    row_epilogue(RowEpilogueArgs), activate(ActivateArgs), mix_activate(MixActivateArgs), mix_streams(MixStreamsArgs)
});

pub const THREADS: usize = 256;

/// Hidden values are the one f16 input that no norm bounds. Stored at this scale they reach a million.
const HIDDEN_SCALE: f32 = 1.0 / 16.0;

device_structs! {
    /// A token's result is the weighted sum of `part_count` rows of `parts`, plus its row of `shared`.
    #[derive(Default)]
    struct Combine {
        parts: Rows,
        part_weights: Ptr<f32>,
        shared: Rows,
        /// A logit for each token.
        shared_gate: Ptr<f32>,
        epilogue: Epilogue,
        part_count: i32,
        /// Where not null, the epilogue may be left as it is until the next combine, and its weights are then kept here.
        kept_weights: Ptr<f32>,
    }

    /// Writes a row as f16, normed stream by stream.
    #[derive(Default)]
    struct Prologue {
        source: Rows,
        norm: Scaling,
        halves: Rows,
        /// The same without the rounding: in f32, or in f16 followed by what the rounding took away.
        exact: Rows,
        row_scales: Ptr<f32>,
        streams: i32,
        /// `halves` is for `gemm_warpgroup`.
        ordered: bool,
    }

    struct RowEpilogueArgs {
        /// A single part for the same epilogue, which was deferred.
        earlier: Combine,
        combine: Combine,
        prologue: Prologue,
    }

    struct ActivateArgs {
        gate: Rows,
        up: Rows,
        hidden: Rows,
        scale: f32,
        ordered: bool,
    }
}

impl Lowering<'_> {
    /// Delivers what is pending, and stages a buffer.
    fn row_epilogue(&mut self, prologue: Prologue, staged: Option<Buffer>) -> Result<()> {
        let (combine, target) = self.pending.take().unzip();
        let earlier = self.deferred.take_if(|_| combine.is_some()).unwrap_or_default();
        let combine = combine.unwrap_or_default();
        let (arguments, epilogue) = (RowEpilogueArgs { earlier, combine, prologue }, combine.epilogue);
        let (streams, threads) = (epilogue.streams as usize, (epilogue.width as usize / 4).next_multiple_of(32));
        let norms_the_sum =
            target == staged && epilogue.adds && epilogue.streams == prologue.streams && prologue.norm.weight.0 != 0;
        if norms_the_sum && streams <= 4 && threads <= 1024 && epilogue.width % 4 == 0 && !epilogue.rows.half {
            if combine.kept_weights.0 != 0 {
                self.deferred =
                    Some(Combine { epilogue: Epilogue { weights: combine.kept_weights, ..epilogue }, ..combine });
            }
            let constants = [("STREAMS", streams), ("THREADS", threads)];
            let launch = Launch::new([self.rows], threads);
            return self.launch((&ADD_AND_NORM, "add_and_norm"), &constants, launch, &arguments);
        }
        self.launch((&ROWS, "row_epilogue"), &[], Launch::new([self.rows], THREADS), &arguments)
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        if self.pending.is_some() { self.row_epilogue(Prologue::default(), None) } else { Ok(()) }
    }

    /// Brings a buffer to f16, and fills `exact` if it is not null.
    pub(super) fn stage_streams(
        &mut self,
        buffer: Buffer,
        norm: Option<&Norm>,
        streams: usize,
        exact: Rows,
        ordered: bool,
    ) -> Result<Staged> {
        let source = self.buffer(buffer);
        let halves = self.scratch_rows(Lifetime::Op, self.rows, source.width as usize, true);
        let row_scales = if norm.is_none() { self.scratch(self.rows) } else { Ptr::default() };
        if source.half && norm.is_none() && exact.data.0 == 0 {
            self.flush()?;
            return Ok(Staged::scaled(source, 1.0));
        }
        let norm = self.scaling(norm);
        let prologue = Prologue { source, norm, halves, exact, row_scales, streams: streams as i32, ordered };
        self.row_epilogue(prologue, Some(buffer))?;
        Ok(Staged { row_scales, ..Staged::scaled(halves, 1.0) })
    }

    fn stage(&mut self, input: &Input) -> Result<Staged> {
        self.stage_streams(input.buffer, input.norm.as_ref(), 1, Rows::default(), false)
    }

    /// Scratch for a matmul's results, in the route's type. It has room for f32 either way.
    pub(super) fn results(&mut self, lifetime: Lifetime, rows: usize, width: usize) -> Rows {
        Rows { half: self.route().f16_products, ..self.scratch_rows(lifetime, rows, width, false) }
    }

    fn deliver_later(&mut self, parts: Rows, output: &Output, may_defer: bool) -> Result<()> {
        self.flush()?;
        let epilogue = self.epilogue(output, parts.width as usize);
        let mut combine = Combine { parts, part_count: 1, epilogue, ..Combine::default() };
        if may_defer {
            combine.kept_weights = self.scratch_for(Lifetime::Deferred, self.rows * epilogue.streams as usize);
        }
        self.pending = Some((combine, output.buffer()));
        Ok(())
    }

    /// Whether only a mixer reads these streams before experts add to them. Reading one result again then moves fewer
    /// bytes than storing all the streams twice.
    fn may_defer(&self, output: &Output) -> bool {
        let network = &self.program.network;
        let (&Output::Inject { streams, weights }, [Op::Mix(mix), Op::Experts(experts), ..]) =
            (output, &network.body[self.op + 1..])
        else {
            return false;
        };
        let same_target =
            matches!(experts.output, Output::Inject { streams: to, weights: by } if (to, by) == (streams, weights));
        network.width(weights) > 1 && same_target && mix.streams == streams && mix.output == experts.input.buffer
    }

    pub(super) fn project_prompt(&mut self, op: &Project) -> Result<()> {
        let input = self.stage(&op.input)?;
        let (mut matmuls, mut deliveries) = (Vec::new(), Vec::new());
        for (matrix, output) in &op.products {
            let weights = self.program.matrix(matrix);
            if let Output::Store { buffer, scale } = *output {
                matmuls.push(Matmul {
                    scale,
                    ..Matmul::new(weights, self.program.written(buffer, self.route().f16_products))
                });
            } else {
                let lifetime = if self.may_defer(output) { Lifetime::Deferred } else { Lifetime::Delivery };
                let parts = self.results(lifetime, self.rows, matrix.rows);
                matmuls.push(Matmul::new(weights, parts));
                deliveries.push((parts, output));
            }
        }
        match self.banded_heads(op) {
            Some(heads) => {
                self.gemm_in_bands(input, &matmuls, heads)?;
                self.appended = Some(heads.append);
            }
            None => self.gemm(input, &matmuls, None)?,
        }
        deliveries.into_iter().try_for_each(|(parts, output)| self.deliver_later(parts, output, self.may_defer(output)))
    }

    pub(super) fn feed_forward_prompt(&mut self, op: &FeedForward) -> Result<()> {
        let input = self.stage(&op.input)?;
        let parts = self.dense_gated(input, &op.weights)?;
        self.deliver_later(parts, &op.output, false)
    }

    pub(super) fn dense_gated(&mut self, input: Staged, weights: &Gated<Matrix>) -> Result<Rows> {
        let weights = [&weights.gate, &weights.up, &weights.down].map(|matrix| self.program.matrix(matrix));
        self.gated(input, weights, None, true)
    }

    /// `down . (silu(gate . x) * (up . x))` for each token, or for each of its assignments to an expert.
    pub(super) fn gated(
        &mut self,
        input: Staged,
        [gate, up, down]: [Weights; 3],
        groups: Option<Groups>,
        fused: bool,
    ) -> Result<Rows> {
        let rows = self.rows * groups.map_or(1, |groups| groups.outputs_per_input);
        let hidden = self.scratch_rows(Lifetime::Op, rows, gate.rows, true);
        let results = self.results(Lifetime::Delivery, rows, down.rows.max(2 * gate.rows));
        if fused {
            let matmul = Matmul { up: Some(up), scale: HIDDEN_SCALE, ..Matmul::new(gate, hidden) };
            self.gemm(input, &[matmul], groups)?;
        } else {
            // The down matmul's results come later, so their scratch serves until then.
            let gate_results = Rows { width: hidden.width, ..results };
            let ordered = groups.is_some_and(|groups| groups.ordered);
            let arguments =
                ActivateArgs { gate: gate_results, up: gate_results.skip(rows), hidden, scale: HIDDEN_SCALE, ordered };
            self.gemm(input, &[Matmul::new(gate, arguments.gate), Matmul::new(up, arguments.up)], groups)?;
            self.launch((&ROWS, "activate"), &[], Launch::new([rows], THREADS), &arguments)?;
        }
        let output = Rows { width: down.rows as i32, ..results };
        let groups = groups.map(|groups| Groups { outputs_per_input: 1, ..groups });
        self.gemm(Staged::scaled(hidden, 1.0 / HIDDEN_SCALE), &[Matmul::new(down, output)], groups)?;
        Ok(output)
    }
}
