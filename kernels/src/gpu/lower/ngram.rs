//! The n-gram embedding's way into the residual streams.

use super::history::{Filter, History, reach};
use super::{Launch, Lifetime, Lowering, require};
use crate::Result;
use crate::gpu::abi::{Ptr, Rows, Scaling, StepRow, device_structs, family};
use crate::network::Ngram;

family!(NGRAM = "common/ngram.cu", { ngram_gate(NgramArgs), ngram_add(NgramArgs) });

device_structs! {
    struct NgramArgs {
        streams: Rows,
        key: Rows,
        value: Rows,
        /// Of the convolution's input.
        history: History,
        filter: Filter,
        key_norm: Scaling,
        query_norm: Scaling,
        convolution_norm: Scaling,
        steps: Ptr<StepRow>,
        /// `[rows, streams]`.
        gates: Ptr<f32>,
    }
}

impl Lowering<'_> {
    pub(super) fn ngram(&mut self, op: &Ngram) -> Result<()> {
        let (streams, value) = (self.buffer(op.streams), self.buffer(op.value));
        require(value.width % 4 == 0, || format!("streams whose width 4 divides, not {}", value.width))?;
        let normed = self.scratch_rows(Lifetime::Delivery, self.rows, streams.width as usize, false);
        let arguments = NgramArgs {
            streams,
            key: self.buffer(op.key),
            value,
            history: self.history(normed, reach(&op.convolution)),
            filter: self.filter(&op.convolution),
            key_norm: self.scaling(Some(&op.key_norm)),
            query_norm: self.scaling(Some(&op.query_norm)),
            convolution_norm: self.scaling(Some(&op.convolution_norm)),
            steps: self.program.steps(),
            gates: self.scratch(self.rows * op.count),
        };
        let constants = [("TAPS", op.convolution.taps)];
        self.launch((&NGRAM, "ngram_gate"), &constants, Launch::new([self.rows, op.count], 256), &arguments)?;
        let launch = Launch::new([self.rows, (streams.width as usize).div_ceil(1024)], 256);
        self.launch((&NGRAM, "ngram_add"), &constants, launch, &arguments)?;
        self.remember(arguments.history, reach(&op.convolution))
    }
}
