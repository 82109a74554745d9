//! Arranges a model's weights as a network, which names no device. Internal.

mod blocks;
mod blueprint;
mod builder;
mod facts;
mod ngram_table;

pub use blueprint::Blueprint;
pub use facts::Facts;
pub use ngram_table::{History, NgramTable};
