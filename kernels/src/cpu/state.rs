//! What each operation keeps from step to step.

use super::attention::KvCache;
use super::indexer::Keys;
use super::recurrent::{Slots, Taps};
use super::{delta_net, ngram};
use crate::Result;
use crate::backend::{Limits, Part};
use crate::network::{Attention, DeltaNet, Ngram, Op};

pub(super) enum State {
    None,
    Attention(KvCache, Option<Keys>),
    /// Of a delta net or an n-gram embedding.
    Recurrent(Taps, Slots),
    Join(Slots),
}

impl State {
    pub fn new(op: &Op, limits: &Limits) -> Result<State> {
        Ok(match op {
            Op::Attention(op) => {
                let keys = op.indexer.as_ref().map(|indexer| Keys::new(indexer, limits));
                State::Attention(KvCache::new(op, limits)?, keys.transpose()?)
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
        KvCache::bytes(op, limits) + op.indexer.as_ref().map_or(0, Keys::page_bytes) * limits.pages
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

    /// What this operation holds of a part.
    pub fn pieces(&mut self, part: Part) -> Vec<&mut [u8]> {
        match (part, self) {
            (Part::Page(page), State::Attention(cache, keys)) => [cache.page(page as usize)]
                .into_iter()
                .chain(keys.as_mut().map(|keys| keys.page(page as usize)))
                .collect(),
            (Part::Page(_), _) => Vec::new(),
            (Part::State(slot), state) => state.slots().map(|slots| slots.bytes(slot)).into_iter().collect(),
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
