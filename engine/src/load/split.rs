//! Divides a model's layers among several cards, and plans each card's memory.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use strata_kernels::backend::{Device, Footprint, Limits};
use strata_kernels::network::{Network, Op};

use super::budget::MemoryBudget;
use super::device::speed;
use super::plan::{CHUNK_NOTE, Plan, plan};
use crate::models::Blueprint;
use crate::settings::{Prefill, Settings};

/// What a card is taken to need beside its weights: for the KV cache, state and a chunk.
pub const WORKING_VRAM: usize = 2 << 30;

/// Short chunks fill the pipeline soon, and are less efficient. Long ones take pinned RAM between the cards.
const PIPELINED_CHUNKS: Range<usize> = 2048..16_384;
const CHUNK_STEP: usize = 1024;

/// A chunk takes at least this many times as long as its absent experts need to cross the link, so that it seldom waits.
const LINK_MARGIN: f64 = 1.25;

/// The weights that an SM multiplies by a prompt's token in a second, in bytes at the usual four bits.
const SM_BYTES_PER_S: f64 = 5e11;

/// What one card runs.
pub struct Slice<'a> {
    pub device: &'a dyn Device,
    pub network: Network,
    pub plan: Plan,
}

#[derive(Clone, Copy)]
struct Card {
    /// For weights.
    room: f64,
    speed: f64,
}

/// The slices have the same context, chunk, pages and checkpoints.
pub fn plan_slices<'a>(
    blueprint: &Blueprint,
    devices: &[&'a dyn Device],
    settings: &Settings,
    checkpoints: usize,
) -> Result<Vec<Slice<'a>>> {
    let (Blueprint { network, facts, .. }, mut slices) = (blueprint, Vec::new());
    let plan_for = |device: &dyn Device, network: &Network, budget| {
        plan(settings, checkpoints, facts, budget, |limits| Ok(device.footprint(network, limits)?))
    };
    if let [device] = *devices {
        let plan = plan_for(device, network, MemoryBudget::of(device.description(), settings)?)?;
        return Ok(vec![Slice { device, network: network.clone(), plan }]);
    }
    // They share its memory and its link.
    let parts_on = |device: &dyn Device| {
        devices.iter().filter(|other| other.description().cards == device.description().cards).count()
    };
    let budget_of = |device: &dyn Device, ram_share: f64| {
        anyhow::Ok(MemoryBudget::of(device.description(), settings)?.shared(parts_on(device), ram_share))
    };
    let card = |&device: &&dyn Device| {
        // In whole GiB, so that the split seldom changes from one start to the next.
        let (bytes, about) = ((budget_of(device, 1.0)?.bytes() >> 30 << 30).max(1), device.description());
        let room = bytes.saturating_sub(WORKING_VRAM).max(bytes.div_ceil(4)) as f64;
        Ok(Card { room, speed: speed(about.sm_count.unwrap_or(1), &about.kernels) })
    };
    let cards = devices.iter().map(card).collect::<Result<Vec<_>>>()?;
    let networks = divide(network, &shares(&cards, network.matrix_bytes() as f64))?;
    let all_bytes: usize = networks.iter().map(Network::matrix_bytes).sum();
    let mut chunk = PIPELINED_CHUNKS.start;
    for ((&device, network), card) in devices.iter().zip(networks).zip(cards) {
        let share = network.matrix_bytes() as f64 / all_bytes as f64;
        let plan = plan_for(device, &network, budget_of(device, share)?);
        let plan = plan.with_context(|| format!("card {}'s part", device.description().cards.first().unwrap_or(&0)))?;
        let link_rate = device.usual_link_rate()?.unwrap_or(f64::INFINITY) / parts_on(device) as f64;
        let token_seconds = share * facts.bytes_per_token as f64 / (card.speed * SM_BYTES_PER_S);
        while chunk < PIPELINED_CHUNKS.end.min(plan.limits.chunk) {
            let cache = device.footprint(&network, &Limits { chunk, ..plan.limits })?.cache;
            let absent_bytes = cache.map_or(0, |of| of.expert_bytes / of.experts * (of.experts - of.prompt_slots));
            if chunk as f64 * token_seconds >= LINK_MARGIN * absent_bytes as f64 / link_rate {
                break;
            }
            chunk += CHUNK_STEP;
        }
        slices.push(Slice { device, network, plan });
    }
    let chunk = if settings.prefill == (Prefill::Auto { cap: None }) { chunk } else { usize::MAX };
    agree(&mut slices, chunk)?;
    Ok(slices)
}

/// Gives every slice the least of their limits. None then takes more memory than its plan had.
fn agree(slices: &mut [Slice], most_chunk: usize) -> Result<()> {
    let least = |of: fn(&Limits) -> usize| slices.iter().map(|slice| of(&slice.plan.limits)).min().unwrap_or(0);
    let (context, chunk) = (least(|limits| limits.context), least(|limits| limits.chunk).min(most_chunk));
    let (pages, checkpoints) = (least(|limits| limits.pages), least(|limits| limits.checkpoints));
    for Slice { device, network, plan } in slices {
        let spilled_checkpoints = plan.limits.spilled_checkpoints.saturating_sub(plan.limits.checkpoints - checkpoints);
        plan.limits = Limits { context, chunk, pages, checkpoints, spilled_checkpoints, ..plan.limits };
        plan.footprint = device.footprint(network, &plan.limits)?;
        plan.notes.retain(|note| !note.starts_with(CHUNK_NOTE));
    }
    Ok(())
}

/// Each card's fraction of `bytes` of weights. If all fit, that is by speed, as far as each has room. Otherwise a card's
/// room spares misses as its speed spares time, so both count alike.
fn shares(cards: &[Card], bytes: f64) -> Vec<f64> {
    let mut shares: Vec<f64> = cards.iter().map(|card| (card.room * card.speed).sqrt()).collect();
    if cards.iter().map(|card| card.room).sum::<f64>() >= bytes {
        // The cards that are full soonest come first, and leave the rest to the others.
        let mut order = Vec::from_iter(0..cards.len());
        order.sort_by(|&a, &b| (cards[a].room / cards[a].speed).total_cmp(&(cards[b].room / cards[b].speed)));
        let (mut left, mut speed_left) = (bytes, cards.iter().map(|card| card.speed).sum::<f64>());
        for index in order {
            shares[index] = cards[index].room.min(left * cards[index].speed / speed_left);
            (left, speed_left) = (left - shares[index], speed_left - cards[index].speed);
        }
    }
    let total: f64 = shares.iter().sum();
    shares.into_iter().map(|share| share / total).collect()
}

/// Whole layers, at least one for each share, whose weights come closest to the shares.
fn divide(network: &Network, shares: &[f64]) -> Result<Vec<Network>> {
    let (cuts, count) = (network.cuts_between_layers(), shares.len());
    ensure!(cuts.len() + 1 >= count, "--gpu names {count} cards, but the model has only {} layers", cuts.len() + 1);
    let weigh = |op: &Op| if let Op::Embed(_) = op { 0 } else { op.matrices().iter().map(|bytes| bytes.len()).sum() };
    let before = |place: usize| network.body[..place].iter().map(weigh).sum::<usize>() as f64;
    let (mut places, mut wanted, mut first) = (vec![0], 0.0, 0);
    for (index, share) in shares[..count - 1].iter().enumerate() {
        wanted += share * before(network.body.len());
        let miss = |&cut: &usize| (before(cuts[cut]) - wanted).abs() as u64;
        let chosen = (first..cuts.len() + 2 + index - count).min_by_key(miss).expect("there are enough cuts");
        places.push(cuts[chosen]);
        first = chosen + 1;
    }
    places.push(network.body.len());
    Ok(places.windows(2).map(|ends| network.slice(ends[0]..ends[1])).collect::<strata_kernels::Result<_>>()?)
}

/// The slices' plans as that of one device.
pub fn joined(slices: &[Slice]) -> Plan {
    let mut all = slices[0].plan.clone();
    for Plan { limits, footprint: more, cache_mib, .. } in slices[1..].iter().map(|slice| &slice.plan) {
        all.limits.offload = all.limits.offload.or(limits.offload);
        all.cache_mib = all.cache_mib.max(*cache_mib);
        let Footprint { weights, kv, state, scratch, spilled_kv, spilled_state, cache, .. } = &mut all.footprint;
        (*weights, *kv, *state) = (*weights + more.weights, *kv + more.kv, *state + more.state);
        (*scratch, *spilled_kv) = (*scratch + more.scratch, *spilled_kv + more.spilled_kv);
        *spilled_state += more.spilled_state;
        *cache = cache.iter().chain(&more.cache).copied().reduce(|cache, more| cache.and(more));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synth;

    #[test]
    fn a_model_that_fits_goes_by_speed_within_each_cards_room_and_a_larger_one_by_both() {
        let percent = |cards: [(f64, f64); 2], bytes| {
            let shares = shares(&cards.map(|(room, speed)| Card { room, speed }), bytes);
            (100.0 * shares[0]).round() as usize
        };
        let (fast_and_small, slow_and_large) = ((10.0, 90.0), (22.0, 30.0));
        assert_eq!([8.0, 20.0, 40.0].map(|bytes| percent([fast_and_small, slow_and_large], bytes)), [75, 50, 54]);
        assert_eq!([8.0, 40.0].map(|bytes| percent([fast_and_small; 2], bytes)), [50, 50]);
    }

    #[test]
    fn every_card_gets_a_whole_layer_or_the_split_is_refused() {
        let Blueprint { network, facts, .. } = Blueprint::new(&synth::tiny("qwen4exp").unwrap()).unwrap();
        let layers = |shares: &[f64]| {
            let count = |slice: &Network| slice.body.iter().filter(|op| matches!(op, Op::Experts(_))).count();
            divide(&network, shares).map(|slices| Vec::from_iter(slices.iter().map(count)))
        };
        assert_eq!(layers(&[0.5, 0.5]).unwrap(), [facts.layers / 2; 2]);
        assert_eq!(layers(&[0.98, 0.01, 0.01]).unwrap(), [facts.layers - 2, 1, 1]);
        assert_eq!(layers(&[0.01, 0.01, 0.98]).unwrap(), [1, 1, facts.layers - 2]);
        assert!(layers(&[0.1; 10]).unwrap_err().to_string().contains("names 10 cards"));
    }
}
