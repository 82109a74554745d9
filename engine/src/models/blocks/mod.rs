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
    /// A buffer for the product of `matrix`, which is added to `products`.
    fn product(&mut self, role: &'static str, matrix: Matrix, matmuls: &mut Vec<(Matrix, Output)>) -> Buffer {
        let buffer = self.buffer(role, matrix.rows);
        matmuls.push((matrix, Output::Store { buffer, scale: 1.0 }));
        buffer
    }

    /// The last product of a block.
    fn project_out(&mut self, buffer: Buffer, matrix: Matrix, output: Output) {
        self.push(Op::Project(Project { input: Input { buffer, norm: None }, matmuls: vec![(matrix, output)] }));
    }
}
