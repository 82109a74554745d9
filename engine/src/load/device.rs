//! Opens the device that `--backend` asks for.

use anyhow::Result;
use strata_kernels::Error;
use strata_kernels::backend::{Description, Device};
use strata_kernels::cpu::Cpu;
use strata_kernels::gpu::{self, FoundCard, Gpu, Vendor};
use strata_kernels::reference::Reference;

use crate::hub::nvrtc;
use crate::settings::{BackendChoice, Settings};

type Opened = strata_kernels::Result<Box<dyn Device>>;

/// What a card with no matrix units does in a prompt, over one with as many SMs that has them.
const PORTABLE_SPEED: f64 = 0.4;

/// `auto` adds a card with at least this share of the best one's speed, and so much free VRAM.
const LEAST_FURTHER_SPEED: f64 = 1.0 / 3.0;
const LEAST_FURTHER_VRAM: usize = 5 << 30;

/// With several cards, this is the first.
pub fn open_device(settings: &Settings) -> Result<Box<dyn Device>> {
    open_device_noting(settings, |unusable| tracing::warn!("{unusable}; going on without this card"))
}

/// `passed_over` hears why `auto` could not use a card that is there.
pub fn open_device_noting(settings: &Settings, passed_over: impl FnMut(Error)) -> Result<Box<dyn Device>> {
    let open_first = |vendor: Vendor| {
        let several = || vendor.count().is_ok_and(|count| count > 1);
        let best = || several().then(|| ranked(gpu::cards_of(vendor)).first().map(|card| card.index)).flatten();
        open_gpu(vendor, settings.gpu.0.first().copied().or_else(best).unwrap_or(0), 0, settings)
    };
    Ok(choose(settings, open_first, passed_over)?)
}

/// The cards beside the `first`: those that `--gpu` names, or with `auto` those that are worth using, the best first.
/// `auto` takes as many as give `lacking_bytes` of VRAM, and none within a budget, which is for one card.
pub(super) fn open_further(
    first: &Description,
    lacking_bytes: usize,
    settings: &Settings,
) -> Result<Vec<Box<dyn Device>>> {
    let Some(vendor) = [Vendor::Cuda, Vendor::Hip].into_iter().find(|vendor| vendor.backend() == first.backend) else {
        return Ok(Vec::new());
    };
    let named = &settings.gpu.0;
    if !named.is_empty() {
        let repeats = |place: usize| named[..place].iter().filter(|&&index| index == named[place]).count();
        let open = |place: usize| open_gpu(vendor, named[place], repeats(place), settings);
        return Ok((1..named.len()).map(open).collect::<strata_kernels::Result<_>>()?);
    }
    let has_budget = settings.vram_budget_mib.or(settings.sm_budget).is_some();
    if lacking_bytes == 0 || has_budget || vendor.count()? < 2 {
        return Ok(Vec::new());
    }
    let open = |index| {
        open_gpu(vendor, index, 0, settings)
            .inspect_err(|why| tracing::warn!("{why}; going on without card {index}"))
            .ok()
    };
    Ok(worth_adding(ranked(gpu::cards_of(vendor)), first.cards[0], lacking_bytes)
        .into_iter()
        .filter_map(open)
        .collect())
}

/// In SMs with matrix units.
pub(super) fn speed(sm_count: usize, tier: &str) -> f64 {
    sm_count as f64 * if tier == gpu::Tier::Portable.name() { PORTABLE_SPEED } else { 1.0 }
}

fn speed_of(card: &FoundCard) -> f64 {
    card.tier.as_ref().map_or(0.0, |tier| speed(card.sm_count, tier.name()))
}

/// The usable cards, the best first: discrete ones by their speed times their free VRAM, in whole GiB.
fn ranked(mut cards: Vec<FoundCard>) -> Vec<FoundCard> {
    cards.retain(|card| card.tier.is_ok());
    let merit = |card: &FoundCard| (speed_of(card) * (card.free_vram >> 30) as f64) as u64;
    cards.sort_by_key(|card| (card.unified_memory, std::cmp::Reverse(merit(card))));
    cards
}

fn worth_adding(cards: Vec<FoundCard>, first: usize, mut lacking_bytes: usize) -> Vec<usize> {
    let least_speed = LEAST_FURTHER_SPEED * cards.iter().find(|card| card.index == first).map_or(0.0, speed_of);
    let helps = |card: &&FoundCard| {
        card.index != first
            && !card.unified_memory
            && speed_of(card) >= least_speed
            && card.free_vram >= LEAST_FURTHER_VRAM
    };
    let is_needed = |card: &&FoundCard| {
        let left = lacking_bytes.saturating_sub(card.free_vram - card.free_vram / 4);
        std::mem::replace(&mut lacking_bytes, left) > 0
    };
    cards.iter().filter(helps).take_while(is_needed).map(|card| card.index).collect()
}

/// Downloads NVRTC if the card needs one. See [`Settings::gpu_options`] for `part`.
fn open_gpu(vendor: Vendor, index: usize, part: usize, settings: &Settings) -> Opened {
    let open = || Gpu::open(vendor, index, settings.gpu_options(part));
    let other = if vendor == Vendor::Cuda { Vendor::Hip } else { Vendor::Cuda };
    match open() {
        Ok(gpu) => Ok(Box::new(gpu)),
        Err(Error::NoNvrtc { major, why }) => match nvrtc::fetch(major) {
            Ok(()) => Ok(Box::new(open()?)),
            Err(cause) => Err(Error::MissingLibrary(format!("{why}; it could not be downloaded either: {cause:#}"))),
        },
        Err(Error::Device(why))
            if settings.gpu.0.len() > 1 && vendor.count()? <= index && other.count().is_ok_and(|count| count > 0) =>
        {
            Err(Error::Device(format!("{why}; cards of two vendors cannot share a model, so name one vendor's")))
        }
        Err(error) => Err(error),
    }
}

/// A named back end works or fails. `auto` takes the first vendor that works, and says why it passed over any other.
fn choose(settings: &Settings, open_first: impl Fn(Vendor) -> Opened, mut passed_over: impl FnMut(Error)) -> Opened {
    let cpu = || -> Opened { Ok(Box::new(Cpu::new(settings.threads))) };
    match settings.backend {
        BackendChoice::Reference => Ok(Box::new(Reference)),
        BackendChoice::Cpu => cpu(),
        BackendChoice::Cuda => open_first(Vendor::Cuda),
        BackendChoice::Hip => open_first(Vendor::Hip),
        BackendChoice::Auto => {
            for vendor in [Vendor::Cuda, Vendor::Hip] {
                match open_first(vendor) {
                    Ok(gpu) => return Ok(gpu),
                    Err(Error::NoDevice(_)) => {}
                    Err(unusable) if settings.sm_budget.is_some() => return Err(unusable),
                    Err(unusable) => passed_over(unusable),
                }
            }
            match settings.gpu.0[..] {
                [] | [0] => cpu(),
                [index, ..] => {
                    Err(Error::NoDevice(format!("--gpu {index} names no card that works; cards count from 0")))
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_takes_the_best_discrete_card_and_adds_those_that_help() {
        use gpu::Tier::*;
        // A processor's graphics, a GT 1030, a 3060, a 4090, a P40, and a 3090 that another program fills.
        let cards = || {
            let cards = [
                (2, 30, Portable),
                (3, 2, Pascal),
                (28, 11, Matrix),
                (128, 23, Matrix),
                (30, 23, Pascal),
                (82, 3, Matrix),
            ];
            let found = |(index, (sm_count, gib, tier)): (usize, (usize, usize, gpu::Tier))| FoundCard {
                vendor: Vendor::Cuda,
                index,
                about: None,
                sm_count,
                free_vram: gib << 30,
                unified_memory: index == 0,
                tier: Ok(tier),
            };
            ranked(cards.into_iter().enumerate().map(found).collect())
        };
        assert_eq!(Vec::from_iter(cards().iter().map(|card| card.index)), [3, 2, 4, 5, 1, 0]);
        assert!(worth_adding(cards(), 3, 20 << 30).is_empty());
        assert_eq!([10, 20].map(|gib| worth_adding(cards(), 2, gib << 30)), [vec![3], vec![3, 4]]);
    }

    #[test]
    fn a_card_without_its_compiler_stops_cuda_but_not_auto() {
        let mut said = Vec::new();
        let mut open = |flags: &[&str]| {
            let no_compiler = |_| Err(Error::MissingLibrary("install NVRTC".into()));
            let device = choose(&Settings::parse(flags).unwrap(), no_compiler, |why| said.push(why.to_string()));
            device.map(|device| device.description().backend).map_err(|error| error.to_string())
        };
        assert_eq!(open(&[]), Ok("cpu"));
        assert_eq!(open(&["--backend", "cuda"]), Err("install NVRTC".into()));
        assert!(open(&["--gpu", "3"]).unwrap_err().contains("--gpu 3"));
        assert_eq!(said, ["install NVRTC"; 4]);
    }
}
