//! The start of a draft block: each stream of each token becomes a row of one matmul.

use super::builder::{Builder, Lifetime, Pass, moving};
use super::gemm::{self, Gemm, Matmul};
use super::gemv::{Gemv, Source};
use super::history::{self, History};
use super::rows;
use super::step::Grid;
use crate::Result;
use crate::gpu::abi::{Epilogue, Ptr, Rows, Scaling, StepRow, device_structs};
use crate::gpu::jit::family;
use crate::network::Join;

family!(JOIN = "common/join.cu", { join(JoinArgs) });

device_structs! {
    struct JoinArgs {
        /// Of the source.
        history: History,
        embedding: Rows,
        /// `[rows, streams, 2, width]`.
        pairs: Rows,
        norm: Scaling,
        embedding_norm: Scaling,
        steps: Ptr<StepRow>,
    }
}

pub fn join(builder: &mut Builder, op: &Join) -> Result<()> {
    let (tokens, source, matrix) = (builder.rows, builder.buffer(op.source), builder.resources.matrix(&op.matrix));
    let pairs = builder.scratch_rows(Lifetime::Op, tokens * op.count, matrix.columns, builder.is_prompt());
    let arguments = JoinArgs {
        history: history::history(builder, source, 1),
        embedding: builder.buffer(op.embedding),
        pairs,
        norm: builder.scaling(Some(&op.norm)),
        embedding_norm: builder.scaling(Some(&op.embedding_norm)),
        steps: builder.step_rows(),
    };
    builder.launch(
        (&JOIN, "join"),
        &[],
        Grid::new([tokens, op.count], 256),
        &arguments,
        moving(tokens, &[source]) + moving(tokens * op.count, &[pairs]),
    )?;
    if builder.pass != Pass::Draft {
        history::remember(builder, arguments.history, 1)?;
    }

    let output = Rows { width: matrix.rows as i32, ..builder.resources.written(op.streams, false) };

    if builder.is_prompt() {
        let records = gemm::meets_int8(builder.target, &matrix, 1).then(|| gemm::dense_records(tokens * op.count));
        let input = rows::with_records(builder, pairs, tokens * op.count, records)?;
        return gemm::launch(builder, &Gemm::new(tokens * op.count, input, &[Matmul::new(matrix, output)]));
    }
    let (source, matmuls) = (Source { rows: pairs, ..Source::default() }, [(matrix, Epilogue::store(output))]);
    Gemv { spread: true, ..Gemv::new(tokens * op.count, source, &matmuls) }.launch(builder)
}

/// Ends a draft step: its result goes where the join's ring will have the body's, for the next draft step to read.
pub fn remember_draft(builder: &mut Builder, op: &Join) -> Result<()> {
    let streams = builder.buffer(op.streams);
    let ring = history::history(builder, streams, 1);
    history::remember(builder, ring, 1)
}
