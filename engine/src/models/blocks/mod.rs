//! The blocks that architectures are made of. Each takes its tensors from a builder and adds its operations to it.

mod attention;
mod delta_net;
mod draft;
mod feed_forward;
mod ngram;
mod residual;
mod rope;

use strata_kernels::network::{Buffer, Input, Matrix, Op, Output, Project};

use super::builder::Builder;

impl Builder<'_> {
    /// Adds a matmul with `matrix` to `matmuls`, and returns the buffer for its result.
    fn matmul(&mut self, role: &'static str, matrix: Matrix, matmuls: &mut Vec<(Matrix, Output)>) -> Buffer {
        let buffer = self.buffer(role, matrix.rows);
        matmuls.push((matrix, Output::Store { buffer, scale: 1.0 }));
        buffer
    }

    /// Adds a block's last matmul, from `buffer` to the block's `output`.
    fn project_out(&mut self, buffer: Buffer, matrix: Matrix, output: Output) {
        self.push(Op::Project(Project { input: Input { buffer, norm: None }, matmuls: vec![(matrix, output)] }));
    }
}
