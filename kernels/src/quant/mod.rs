//! Block formats of weights.

mod format;

pub use format::Format;
