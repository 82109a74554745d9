//! The cases, a family in each file.

mod attention;
mod experts;
mod images;
mod matmuls;
mod models;
mod sampling;
mod streams;

pub use experts::{layer_workload, workload as expert_workload};

use super::Case;
use super::builder::Builder;
use super::trial::Trial;
use crate::backend::PrefillPath;
use crate::quant::Format;

const F16_PATH: PrefillPath = PrefillPath { f16_products: true, fused_experts: false };

/// Formats that take different kernels on every back end: one of int8 matmuls and one of float matmuls.
const KINDS: [Format; 2] = [Format::Q8_0, Format::F16];

/// Tokens in a chunk of many tiles, the last of which they do not fill.
const LONG: usize = 1030;

#[derive(Default)]
struct Cases(Vec<Case>);

impl Cases {
    fn add(&mut self, name: impl Into<String>, build: impl Fn(Builder) -> Trial + Send + Sync + 'static) {
        self.0.push(Case { name: name.into(), build: Box::new(build) });
    }
}

pub fn all() -> Vec<Case> {
    let mut cases = Cases::default();
    for family in [matmuls::add, attention::add, experts::add, streams::add, sampling::add, images::add, models::add] {
        family(&mut cases);
    }
    cases.0.sort_by_key(|case| case.name.starts_with("large/"));
    cases.0
}
