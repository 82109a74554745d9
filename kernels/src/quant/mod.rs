//! Block formats of weights: their sizes, and plain code that reads and writes them as ggml does.

mod decode;
mod encode;
mod format;
pub mod grids;
mod random;
#[cfg(test)]
mod tests;

pub use format::Format;
