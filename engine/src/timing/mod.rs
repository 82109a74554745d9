//! Times single operations on random weights, and checks their results against the reference. Internal.

mod experts;
mod operation;
mod products;

pub use experts::{ExpertLayer, FormatPair, LayerShape, LayerTiming};
pub use products::{ProductTiming, prompt_shapes, time_product};
