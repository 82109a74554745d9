//! The gated delta net: token by token in a decode step or a chunk's tail, and in its chunked form for a prompt.

use super::history::{Filter, History, reach};
use super::tiles::OPERAND_ALIGNMENT;
use super::{Launch, Lifetime, Lowering, require};
use crate::Result;
use crate::backend::MAX_DECODE_ROWS;
use crate::gpu::Tier;
use crate::gpu::abi::{Ptr, Rows, Scaling, StepRow, device_structs, family};
use crate::network::{Activation, DeltaNet};

family!(DELTA_STEP = "delta/step.cu", { delta_step(DeltaArgs), delta_settle(DeltaArgs) });
family!(DELTA_CHUNKS = "delta/chunks.cu", {
    delta_convolve(DeltaArgs), delta_solve(DeltaArgs), delta_finish(DeltaArgs)
});
family!(DELTA_SCAN = "delta/scan.cu", { delta_scan(DeltaArgs) });
family!(WARPGROUP_SCAN = "delta/hopper_scan.cu", { delta_scan(DeltaArgs) });

/// Tokens that the chunked form takes at once, and how many such spans `delta_scan` holds.
const SPAN: usize = 16;
const STAGES: usize = 4;

/// Rows that may be taken back, as many as a chunk's tail has.
const TRAIL_ROWS: usize = MAX_DECODE_ROWS;
const WIDEST_HEAD: usize = 128;

device_structs! {
    /// A value head's updates that its state does not have yet: `S = decay S + change key^T`, row after row.
    struct DeltaTrail {
        keys: [f32; TRAIL_ROWS * WIDEST_HEAD],
        changes: [f32; TRAIL_ROWS * WIDEST_HEAD],
        decays: [f32; TRAIL_ROWS],
        /// The tokens that the state has.
        settled: i32,
        /// The next trail's keys are read 16 bytes at a time.
        padding: [i32; 3],
    }

    /// T, P and G of `delta_chunks.cu`, for one span and value head.
    struct DeltaSpan {
        changes: [u16; SPAN * SPAN],
        reads: [u16; SPAN * SPAN],
        log_decays: [f32; SPAN],
    }

    struct DeltaArgs {
        /// Of the raw queries, keys and values.
        history: History,
        filter: Filter,
        gate: Rows,
        alpha: Rows,
        beta: Rows,
        output: Rows,
        norm: Scaling,
        steps: Ptr<StepRow>,
        decay: Ptr<f32>,
        alpha_bias: Ptr<f32>,
        state: Ptr<f32>,
        trails: Ptr<DeltaTrail>,
        /// A prompt's convolved queries, keys and values, and its spans.
        mixed: Rows,
        spans: Ptr<DeltaSpan>,
        /// What it read from the state, in f16: of every sixteen values, each of the first eight is paired with one of the last.
        reads: Ptr<u32>,
        rows: i32,
        key_heads: i32,
        value_heads: i32,
        silu_gate: bool,
    }
}

impl DeltaArgs {
    fn skip(self, rows: usize) -> DeltaArgs {
        let [inputs, gate, alpha, beta, output] =
            [self.history.rows, self.gate, self.alpha, self.beta, self.output].map(|buffer| buffer.skip(rows));
        let (history, steps) = (History { rows: inputs, ..self.history }, self.steps.skip(rows));
        DeltaArgs { history, gate, alpha, beta, output, steps, rows: self.rows - rows as i32, ..self }
    }
}

fn constants(op: &DeltaNet) -> [(&'static str, usize); 2] {
    [("WIDTH", op.head_width), ("TAPS", op.convolution.taps)]
}

impl Lowering<'_> {
    pub(super) fn delta_net(&mut self, op: &DeltaNet) -> Result<()> {
        let (qkv, width) = (self.buffer(op.qkv), op.head_width);
        let arguments = DeltaArgs {
            history: self.history(qkv, reach(&op.convolution)),
            filter: self.filter(&op.convolution),
            gate: self.buffer(op.gate),
            alpha: self.buffer(op.alpha),
            beta: self.buffer(op.beta),
            // The next matmul would round it anyway.
            output: self.program.written(op.output, self.is_prompt()),
            norm: self.scaling(Some(&op.norm)),
            steps: self.program.steps(),
            decay: self.program.vector(&op.decay),
            alpha_bias: self.program.vector(&op.alpha_bias),
            state: self.program.state("delta", self.op, op.value_heads * width * width),
            trails: self.program.state("delta trails", self.op, op.value_heads),
            mixed: Rows::default(),
            spans: Ptr::default(),
            reads: Ptr::default(),
            rows: self.rows as i32,
            key_heads: op.key_heads as i32,
            value_heads: op.value_heads as i32,
            silu_gate: op.gate_activation == Activation::Silu,
        };
        match self.tail() {
            _ if !self.is_prompt() => self.delta_step(op, &arguments, self.rows),
            0 => self.delta_chunks(op, arguments),
            // The tail must go to the trail, as the rows after a step's first do.
            tail => {
                let chunked = self.rows - tail - 1;
                if chunked > 0 {
                    self.delta_chunks(op, DeltaArgs { rows: chunked as i32, ..arguments })?;
                }
                self.delta_step(op, &arguments.skip(chunked), 1)
            }
        }
    }

    /// Sequences may begin in the first `starts` rows.
    fn delta_step(&mut self, op: &DeltaNet, arguments: &DeltaArgs, starts: usize) -> Result<()> {
        let launch = Launch::new([op.value_heads, starts], 4 * op.head_width);
        self.launch((&DELTA_STEP, "delta_step"), &constants(op), launch, arguments)
    }

    fn delta_chunks(&mut self, op: &DeltaNet, arguments: DeltaArgs) -> Result<()> {
        let (rows, width) = (arguments.rows as usize, op.head_width);
        let spans = rows.div_ceil(SPAN);
        require(op.convolution.dilation == 1, || "a delta net that convolves adjacent tokens".into())?;
        let all_heads = 2 * op.key_heads + op.value_heads;
        let arguments = DeltaArgs {
            mixed: self.scratch_rows(Lifetime::Delivery, rows, all_heads * width, true),
            spans: self.scratch_for(Lifetime::Delivery, spans * op.value_heads),
            reads: self.scratch_for(Lifetime::Delivery, spans * SPAN * op.value_heads * width / 2),
            ..arguments
        };
        let (constants, launch) = (constants(op), Launch::new([op.value_heads], 4 * width));
        self.launch((&DELTA_STEP, "delta_settle"), &constants, launch, &arguments)?;
        let launch = Launch::new([spans, all_heads.div_ceil(8)], 256);
        self.launch((&DELTA_CHUNKS, "delta_convolve"), &constants, launch, &arguments)?;
        let launch = Launch::new([spans, op.key_heads.div_ceil(4)], 128);
        self.launch((&DELTA_CHUNKS, "delta_solve"), &constants, launch, &arguments)?;
        self.delta_scan(op, &arguments)?;
        let launch = Launch::new([rows, op.value_heads.div_ceil(32)], 256);
        self.launch((&DELTA_CHUNKS, "delta_finish"), &constants, launch, &arguments)?;
        self.remember_before(arguments.history, reach(&op.convolution), rows)
    }

    fn delta_scan(&mut self, op: &DeltaNet, arguments: &DeltaArgs) -> Result<()> {
        let width = op.head_width;
        let warps = if width.is_multiple_of(64) { 4 } else { 2 };
        let stage = |pitch: usize| SPAN * (2 * pitch + 16 * warps + 8) * size_of::<u16>() + size_of::<DeltaSpan>();
        let (family, shared) = if self.program.tier == Tier::Warpgroup && width == 128 {
            (&WARPGROUP_SCAN, STAGES * stage(width).next_multiple_of(OPERAND_ALIGNMENT) + OPERAND_ALIGNMENT)
        } else {
            (&DELTA_SCAN, STAGES * stage(width + 8))
        };
        let launch = Launch::new([width / (16 * warps), op.value_heads], 32 * (warps + STAGES)).shared(shared);
        self.launch(
            (family, "delta_scan"),
            &[("WIDTH", width), ("WARPS", warps), ("STAGES", STAGES), ("SHARED_BYTES", shared)],
            launch,
            arguments,
        )
    }
}
