//! Why a request cannot be answered.

use crate::chat::Unenforceable;

/// Each protocol says it in the names of its own fields.
#[derive(Debug)]
pub enum Rejection {
    Unenforceable(Unenforceable),
    /// The model has no template, or its template refused the conversation.
    Unrenderable(anyhow::Error),
    Empty,
    TooLong {
        tokens: usize,
        /// If not, the prompt has more.
        is_counted: bool,
    },
    UnknownToken(u32),
    BadImage {
        field: String,
        cause: anyhow::Error,
    },
}

impl From<anyhow::Error> for Rejection {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().map_or_else(Self::Unrenderable, Self::Unenforceable)
    }
}
