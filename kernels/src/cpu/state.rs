//! What each operation keeps from step to step.

use super::attention::Cache;
use super::indexer::Keys;
use super::recurrent::{Slots, Taps};
use super::{delta_net, ngram};
use crate::Result;
use crate::backend::Limits;
use crate::network::{Attention, DeltaNet, Ngram, Op};

pub(super) enum State {
    None,
    Attention(Cache, Option<Keys>),
    /// Of a delta net or an n-gram embedding.
    Recurrent(Taps, Slots),
    Join(Slots),
}

impl State {
    pub fn new(op: &Op, limits: &Limits) -> Result<State> {
        Ok(match op {
            Op::Attention(op) => {
                let keys = op.indexer.as_ref().map(|indexer| Keys::new(indexer, limits));
                State::Attention(Cache::new(op, limits)?, keys.transpose()?)
            }
            Op::DeltaNet(DeltaNet { convolution, .. }) | Op::Ngram(Ngram { convolution, .. }) => {
                State::Recurrent(Taps::new(convolution), Slots::new(slot_values(op), limits)?)
            }
            Op::Join(_) => State::Join(Slots::new(slot_values(op), limits)?),
            _ => State::None,
        })
    }

    pub fn kv_bytes(op: &Op, limits: &Limits) -> usize {
        let Op::Attention(op) = op else { return 0 };
        Cache::bytes(op, limits) + op.indexer.as_ref().map_or(0, Keys::page_bytes) * limits.pages
    }

    pub fn slot_bytes(op: &Op, limits: &Limits) -> usize {
        slot_values(op) * size_of::<f32>() * Slots::count(limits)
    }

    pub fn copy_page(&mut self, from: usize, to: usize) {
        if let State::Attention(cache, keys) = self {
            cache.copy_page(from, to);
            keys.iter_mut().for_each(|keys| keys.copy_page(from, to));
        }
    }

    pub fn slots(&mut self) -> Option<&mut Slots> {
        match self {
            State::Attention(_, keys) => keys.as_mut().map(|keys| &mut keys.open),
            State::Recurrent(_, slots) | State::Join(slots) => Some(slots),
            State::None => None,
        }
    }
}

fn slot_values(op: &Op) -> usize {
    match op {
        Op::Attention(Attention { indexer: Some(indexer), .. }) => indexer.width,
        Op::DeltaNet(op) => delta_net::state_values(op),
        Op::Ngram(op) => ngram::state_values(op),
        Op::Join(op) => op.norm.weight.len(),
        _ => 0,
    }
}
