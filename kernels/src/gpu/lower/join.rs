//! The start of a draft block: each stream of each token becomes a row of one matmul.

use super::gemm::{Matmul, Staged};
use super::gemv::Source;
use super::history::History;
use super::{Launch, Lifetime, Lowering, Pass};
use crate::Result;
use crate::gpu::abi::{Epilogue, Ptr, Rows, Scaling, StepRow, device_structs, family};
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

impl Lowering<'_> {
    pub(super) fn join(&mut self, op: &Join) -> Result<()> {
        let (tokens, source, matrix) = (self.rows, self.buffer(op.source), self.program.matrix(&op.matrix));
        let pairs = self.scratch_rows(Lifetime::Op, tokens * op.count, matrix.columns, self.is_prompt());
        let arguments = JoinArgs {
            history: self.history(source, 1),
            embedding: self.buffer(op.embedding),
            pairs,
            norm: self.scaling(Some(&op.norm)),
            embedding_norm: self.scaling(Some(&op.embedding_norm)),
            steps: self.program.steps(),
        };
        self.launch((&JOIN, "join"), &[], Launch::new([tokens, op.count], 256), &arguments)?;
        if self.pass != Pass::Draft {
            self.remember(arguments.history, 1)?;
        }

        let output = Rows { width: matrix.rows as i32, ..self.program.written(op.streams, false) };
        self.rows = tokens * op.count;
        let launched = if self.is_prompt() {
            self.gemm(Staged::scaled(pairs, 1.0), &[Matmul::new(matrix, output)], None)
        } else {
            self.gemv(Source { rows: pairs, ..Source::default() }, &[(matrix, Epilogue::store(output))], true)
        };
        self.rows = tokens;
        launched
    }

    /// Ends a draft step: its result goes where the join's ring will have the body's, for the next draft step to read.
    pub(super) fn remember_draft(&mut self, place: usize, op: &Join) -> Result<()> {
        self.begin(place);
        let streams = self.buffer(op.streams);
        let history = self.history(streams, 1);
        self.remember(history, 1)
    }
}
