//! The n-gram embedding's way into the residual streams.

use super::builder::{Builder, Lifetime, moving};
use super::history::{self, Filter, History, reach};
use super::step::Grid;
use super::target::require;
use crate::Result;
use crate::gpu::abi::{Ptr, Rows, Scaling, StepRow, device_structs};
use crate::gpu::jit::family;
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

pub fn ngram(builder: &mut Builder, op: &Ngram) -> Result<()> {
    let (streams, value) = (builder.buffer(op.streams), builder.buffer(op.value));
    require(value.width % 4 == 0, || format!("streams whose width 4 divides, not {}", value.width))?;
    let normed = builder.scratch_rows(Lifetime::Results, builder.rows, streams.width as usize, false);
    let arguments = NgramArgs {
        streams,
        key: builder.buffer(op.key),
        value,
        history: history::history(builder, normed, reach(&op.convolution)),
        filter: history::filter(builder, &op.convolution),
        key_norm: builder.scaling(Some(&op.key_norm)),
        query_norm: builder.scaling(Some(&op.query_norm)),
        convolution_norm: builder.scaling(Some(&op.convolution_norm)),
        steps: builder.step_rows(),
        gates: builder.scratch(builder.rows * op.count),
    };
    let constants = [("TAPS", op.convolution.taps)];
    builder.launch(
        (&NGRAM, "ngram_gate"),
        &constants,
        Grid::new([builder.rows, op.count], 256),
        &arguments,
        moving(builder.rows, &[streams, arguments.key, value, normed]),
    )?;
    let grid = Grid::new([builder.rows, (streams.width as usize).div_ceil(1024)], 256);
    builder.launch(
        (&NGRAM, "ngram_add"),
        &constants,
        grid,
        &arguments,
        moving(builder.rows, &[streams, streams, value, normed]),
    )?;
    history::remember(builder, arguments.history, reach(&op.convolution))
}
