//! Turns a network into lists of steps. Nothing here touches a card.
//!
//! A pass over the network goes through three stages: `nodes` decides which neighbouring operations share launches, the
//! launchers of `ops` describe each node, and `row_fusion` joins the passes over rows that meet between two nodes.

mod cached_layers;
mod encoder;
mod launchers;
mod nodes;
mod program;
mod row_fusion;
#[cfg(test)]
mod tests;

pub use cached_layers::{cached_ops, guessing_router};
pub use program::{Program, Request};
