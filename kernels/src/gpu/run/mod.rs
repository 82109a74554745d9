//! Runs a plan's steps on a card: launch by launch, or as captured graphs, and with or without a profile.

mod eager;
mod encoder;
mod graph;
mod launcher;
mod profile;
mod runner;
mod sizing;

pub use runner::{Runner, Sizes};
pub use sizing::footprint;
