//! Times single operations on random weights, and checks their results against the reference. Internal.

mod experts;
mod matmuls;
mod operation;
mod peaks;

pub use experts::{ExpertLayer, FormatPair, LayerShape, LayerTiming};
pub use matmuls::{MatmulTiming, prompt_shapes, time_matmul};
pub use peaks::measure_peaks;
