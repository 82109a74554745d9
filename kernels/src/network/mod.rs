//! A model as data: a list of coarse operations over buffers, which names no device.
//!
//! A back end sees the whole list before it loads anything, so it can size its memory, compile only the kernels that
//! are used, and fuse inside and between operations.

mod encoder;
mod ops;
mod slice;
mod uses;
mod validate;
mod weights;

use std::ops::Range;
use std::sync::Arc;

pub use encoder::*;
pub use ops::*;
pub use weights::{Bytes, Matrix, Stack, Storage, Vector};

/// Tokens in a page of the KV cache.
pub const PAGE_TOKENS: usize = 256;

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
    /// unchanged, and it holds no operation with state. Empty in a slice that another follows.
    pub head: Vec<Op>,
    pub residual: Buffer,
    /// The body does not write it, so it has only [`crate::backend::MAX_DECODE_ROWS`] rows.
    pub logits: Buffer,
    pub draft: Option<DraftBlock>,
    /// Only the first slice has it.
    pub encoder: Option<Arc<Encoder>>,
}

/// A small model that guesses the token after the next. Its first part ends the body, so that its state and KV cache
/// follow every token that is read. A draft step runs that part and the tail.
#[derive(Clone, Debug)]
pub struct DraftBlock {
    /// Where it begins in the body: with an embedding, and then the network's only [`Join`].
    pub first: usize,
    /// Writes the logits, and holds no operation with state. Its experts are always resident.
    pub tail: Vec<Op>,
}

impl Network {
    pub fn width(&self, buffer: Buffer) -> usize {
        self.widths[buffer.0]
    }

    /// The body's first operation, if that is an embedding. An image's rows take the place of its results.
    pub fn embedding(&self) -> Option<&Embed> {
        if let Op::Embed(embed) = self.body.first()? { Some(embed) } else { None }
    }

    /// The tokens in a block of each indexer.
    pub fn indexer_blocks(&self) -> impl Iterator<Item = usize> {
        self.body
            .iter()
            .filter_map(|op| if let Op::Attention(op) = op { Some(op.indexer.as_ref()?.block_tokens) } else { None })
    }

    pub fn has_head(&self) -> bool {
        !self.head.is_empty()
    }

    /// The body, the head, and the draft block's tail.
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.body.iter().chain(&self.head).chain(self.draft_tail())
    }

    pub fn draft_tail(&self) -> &[Op] {
        self.draft.as_ref().map_or(&[], |draft| &draft.tail)
    }

    /// The draft block's last operation, with only the rows that give the first `vocabulary` logits. Its matrix keeps all
    /// its bytes, by which a card knows it. `None` if that would cut nothing, or if the block ends otherwise.
    pub fn cut_draft_head(&self, vocabulary: usize) -> Option<Project> {
        let Op::Project(Project { input, matmuls }) = self.draft_tail().last()? else { return None };
        let [(matrix, output @ Output::Store { buffer, .. })] = &matmuls[..] else { return None };
        let matmuls = vec![(Matrix { rows: vocabulary, ..matrix.clone() }, *output)];
        (*buffer == self.logits && (1..matrix.rows).contains(&vocabulary))
            .then(|| Project { input: input.clone(), matmuls })
    }

    /// The places in the body that a draft step runs.
    pub fn draft_part(&self) -> Range<usize> {
        self.draft.as_ref().map_or(self.body.len(), |draft| draft.first)..self.body.len()
    }

    /// With its place in the body.
    pub fn join(&self) -> Option<(usize, &Join)> {
        let index = self.draft.as_ref()?.first + 1;
        if let Op::Join(join) = self.body.get(index)? { Some((index, join)) } else { None }
    }
}
