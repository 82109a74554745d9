//! Which of a network's experts an expert cache holds.

use crate::backend::Offload;
use crate::network::{Experts, Matrix, Network, Op};

/// The operations whose experts are cached, with their places in the body.
pub fn cached_ops(network: &Network) -> impl Iterator<Item = (usize, &Experts)> {
    network
        .body
        .iter()
        .enumerate()
        .filter_map(|(index, op)| if let Op::Experts(op) = op { Some((index, op)) } else { None })
}

/// The router that guesses the next layer's experts from this layer's input, which differs little from its own.
pub fn guessing_router<'a>(network: &'a Network, offload: &Offload, layer: usize) -> Option<&'a Matrix> {
    let mut ops = cached_ops(network).skip(layer).map(|(_, op)| op);
    let (own, next) = (ops.next()?, ops.next()?);
    let shape = |op: &Experts| (op.router.rows, op.router.columns, op.chosen);
    (offload.guesses && shape(own) == shape(next)).then_some(&next.router)
}
