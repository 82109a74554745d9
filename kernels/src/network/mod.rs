//! A model as data: a list of coarse operations over buffers, which names no device.
//!
//! A back end sees the whole list before it loads anything, so it can size its memory, compile only the kernels that
//! are used, and fuse inside and between operations.

mod ops;
mod uses;
mod validate;
mod weights;

pub use ops::*;
pub use weights::{Bytes, Matrix, Stack, Storage, Vector};

/// Activations: one row of f32 values for each token of a step. The index is into [`Network::widths`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Buffer(pub usize);

#[derive(Clone, Debug)]
pub struct Network {
    /// Values in a row of each buffer. Layers reuse buffers, so there are few.
    pub widths: Vec<usize>,
    /// Runs on every token.
    pub body: Vec<Op>,
    /// Runs on the tokens whose logits are wanted. Of what the body wrote it reads only `residual`, which it leaves
    /// unchanged, and it holds no operation with state.
    pub head: Vec<Op>,
    pub residual: Buffer,
    /// Written by the head alone, so it has only [`crate::backend::MAX_DECODE_ROWS`] rows.
    pub logits: Buffer,
}

impl Network {
    pub fn width(&self, buffer: Buffer) -> usize {
        self.widths[buffer.0]
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.body.iter().chain(&self.head)
    }
}
