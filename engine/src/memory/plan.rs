//! Turns what the user asked for into limits that fit, or into a refusal that says what would help.

use anyhow::{Result, bail};
use strata_kernels::backend::{Description, Footprint, KvType, Limits, PAGE_TOKENS};

use super::report::{mib, parts};
use crate::model::Facts;
use crate::settings::{Prefill, Settings};

const DEFAULT_CONTEXT: usize = 32_768;
/// A context that nobody chose is not cut below this.
const LEAST_CONTEXT: usize = 2048;
/// A GPU gains from large chunks; on a CPU they only push activations out of the caches.
const GPU_CHUNK: usize = 8192;
const CPU_CHUNK: usize = 512;
const LEAST_CHUNK: usize = 512;
const LEAST_CHECKPOINTS: usize = 2;

/// The memory that a model may take, in bytes.
#[derive(Clone, Copy, Debug)]
pub enum Room {
    /// What is available. Weights need not fit, since they are mapped.
    Ram(usize),
    Vram {
        free: usize,
        reserve: usize,
        budget: Option<usize>,
    },
}

impl Room {
    pub fn of(device: &Description, settings: &Settings) -> Result<Room> {
        Ok(match device.free_vram {
            Some(free) => Room::Vram {
                free,
                reserve: settings.vram_reserve_mib << 20,
                budget: settings.vram_budget_mib.map(|mib| mib << 20),
            },
            None => Room::Ram(super::ram::available_ram()?),
        })
    }

    pub fn bytes(self) -> usize {
        match self {
            Room::Ram(available) => available,
            Room::Vram { free, reserve, budget } => free.saturating_sub(reserve).min(budget.unwrap_or(usize::MAX)),
        }
    }

    fn needed(self, footprint: &Footprint) -> usize {
        footprint.total() - if let Room::Ram(_) = self { footprint.weights } else { 0 }
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub limits: Limits,
    pub footprint: Footprint,
    pub room: Option<Room>,
    /// Where the limits differ from what was asked for, and why.
    pub notes: Vec<String>,
}

/// What nobody chose gives way until the model fits: first the chunk, then the checkpoints, then the context.
/// Pages for idle conversations come out of what is left.
pub fn plan(
    settings: &Settings,
    checkpoints: usize,
    facts: &Facts,
    room: Room,
    footprint_of: impl Fn(&Limits) -> Result<Footprint>,
) -> Result<Plan> {
    let wanted = wanted_limits(settings, checkpoints, facts, room);
    let mut limits = wanted;
    let mut footprint = footprint_of(&limits)?;
    while room.needed(&footprint) > room.bytes() {
        let Some(smaller) = shrink(limits, settings) else { bail!(refusal(&limits, &footprint, room, settings)) };
        (limits, footprint) = (smaller, footprint_of(&smaller)?);
    }

    let mut notes = Vec::new();
    if let Some(asked) = settings.max_context.filter(|asked| *asked > wanted.context) {
        notes.push(format!(
            "--max-context {asked} is beyond what the model was trained for, so it is {}",
            wanted.context
        ));
    }
    for (what, from, to) in [
        ("the chunk", wanted.chunk, limits.chunk),
        ("the number of checkpoints", wanted.checkpoints, limits.checkpoints),
        ("the context", wanted.context, limits.context),
    ] {
        if to < from {
            notes.push(format!("{what} is cut from {from} to {to} to fit in memory"));
        }
    }
    if matches!(room, Room::Ram(_)) && footprint.total() > room.bytes() {
        notes.push("the weights do not fit in RAM, so they are read from disk again and again, which is slow".into());
    }

    let page_bytes =
        footprint_of(&Limits { pages: limits.pages + 1, ..limits })?.total().saturating_sub(footprint.total());
    let spare = room.bytes().saturating_sub(footprint.total()).min(settings.cache_mib << 20);
    // Tiny models have tiny pages, of which some contexts' worth is plenty.
    let extra_pages = spare.checked_div(page_bytes).unwrap_or(0).min(16 * limits.pages);
    let roomy = Limits { pages: limits.pages + extra_pages, ..limits };
    let roomy_footprint = footprint_of(&roomy)?;
    if room.needed(&roomy_footprint) <= room.bytes() {
        (limits, footprint) = (roomy, roomy_footprint);
    }
    Ok(Plan { limits, footprint, room: Some(room), notes })
}

fn wanted_limits(settings: &Settings, checkpoints: usize, facts: &Facts, room: Room) -> Limits {
    let chunk = match (settings.prefill, room) {
        (Prefill::Pinned(tokens) | Prefill::Auto { cap: Some(tokens) }, _) => tokens,
        (Prefill::Auto { cap: None }, Room::Ram(_)) => CPU_CHUNK,
        (Prefill::Auto { cap: None }, Room::Vram { .. }) => GPU_CHUNK,
    };
    let checkpoints = if facts.recurrent { checkpoints } else { 0 };
    let limits = Limits { context: 0, chunk, sequences: settings.batch, checkpoints, pages: 0, kv: settings.kv };
    with_context(limits, settings.max_context.unwrap_or(DEFAULT_CONTEXT).min(facts.trained_context))
}

fn with_context(limits: Limits, context: usize) -> Limits {
    Limits {
        context,
        chunk: limits.chunk.min(context),
        pages: limits.sequences * context.div_ceil(PAGE_TOKENS),
        ..limits
    }
}

fn shrink(limits: Limits, settings: &Settings) -> Option<Limits> {
    if matches!(settings.prefill, Prefill::Auto { .. }) && limits.chunk > LEAST_CHUNK {
        Some(Limits { chunk: (limits.chunk / 2).max(LEAST_CHUNK), ..limits })
    } else if limits.checkpoints > LEAST_CHECKPOINTS {
        Some(Limits { checkpoints: (limits.checkpoints / 2).max(LEAST_CHECKPOINTS), ..limits })
    } else if settings.max_context.is_none() && limits.context > LEAST_CONTEXT {
        Some(with_context(limits, (limits.context / 2).max(LEAST_CONTEXT)))
    } else {
        None
    }
}

/// Names only the flags that could close the gap.
fn refusal(limits: &Limits, footprint: &Footprint, room: Room, settings: &Settings) -> String {
    let (needed, available) = (room.needed(footprint), room.bytes());
    let gap = needed - available;
    let mut remedies = Vec::new();
    let mut suggest = |helps: bool, remedy: &'static str| remedies.extend(helps.then_some(remedy));
    suggest(footprint.kv > gap, "a smaller --max-context");
    suggest(limits.kv == KvType::F16 && footprint.kv * 2 / 5 > gap, "--kv int8");
    suggest(matches!(settings.prefill, Prefill::Pinned(_)) && footprint.scratch > gap, "a smaller --prefill");
    suggest(limits.sequences > 1 && footprint.kv + footprint.state > gap, "a smaller --batch");
    let memory = match room {
        Room::Ram(_) => "RAM beside its weights",
        Room::Vram { free, reserve, budget } => {
            let within_budget = budget.is_none_or(|budget| needed <= budget);
            suggest(!within_budget && needed + reserve <= free, "a larger --vram-budget-mib");
            suggest(within_budget && needed <= free, "a smaller --vram-reserve-mib");
            suggest(true, "--backend cpu");
            "VRAM"
        }
    };
    suggest(true, "a smaller model");
    format!(
        "with a context of {} tokens the model needs {} of {memory} ({}), but only {} is available; try {}",
        limits.context,
        mib(needed),
        parts(footprint),
        mib(available),
        remedies.join(", or ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// 1,000 MiB of weights, 8 MiB a page, 100 MiB a state slot, and 1 MiB for 8 tokens of a chunk.
    fn planned(flags: &[&str], room: Room) -> Result<Plan> {
        let facts = Facts { trained_context: 65_536, recurrent: true, ..Facts::default() };
        plan(&Settings::parse(flags).unwrap(), 8, &facts, room, |limits| {
            let (kv, state) = (limits.pages * 8 * MIB, (limits.sequences + limits.checkpoints) * 100 * MIB);
            Ok(Footprint { weights: 1000 * MIB, kv, state, scratch: limits.chunk * MIB / 8 })
        })
    }

    fn vram(mib: usize) -> Room {
        Room::Vram { free: (mib + 512) * MIB, reserve: 512 * MIB, budget: None }
    }

    #[test]
    fn what_nobody_chose_gives_way_in_order() {
        let sizes = |mib| {
            let Plan { limits, footprint, .. } = planned(&[], vram(mib)).unwrap();
            assert!(footprint.total() <= mib * MIB);
            (limits.chunk, limits.checkpoints, limits.context, limits.pages)
        };
        assert_eq!(sizes(20_000), (8192, 8, 32_768, 128 + 128));
        assert_eq!(sizes(3500), (4096, 8, 32_768, 128 + 8));
        assert_eq!(sizes(2588), (512, 4, 32_768, 128));
        assert_eq!(sizes(1620), (512, 2, 8192, 32));
    }

    #[test]
    fn a_chosen_context_is_refused_with_the_amounts_and_the_flags_that_help() {
        let error = planned(&["--max-context", "65536"], vram(3000)).unwrap_err().to_string();
        assert!(error.contains("needs 3412 MiB of VRAM") && error.contains("only 3000 MiB"), "{error}");
        assert!(error.contains("--max-context, or --kv int8, or a smaller --vram-reserve-mib"), "{error}");
        let small = Room::Vram { free: 80_000 * MIB, reserve: 0, budget: Some(500 * MIB) };
        let error = planned(&[], small).unwrap_err().to_string();
        assert!(error.contains("try a larger --vram-budget-mib"), "{error}");
    }

    #[test]
    fn mapped_weights_need_not_fit_in_ram() {
        let plan = planned(&["--max-context", "100000"], Room::Ram(3100 * MIB)).unwrap();
        assert_eq!((plan.limits.context, plan.limits.chunk), (65_536, 512));
        assert!(plan.notes[0].contains("trained") && plan.notes[1].contains("do not fit in RAM"), "{:?}", plan.notes);
    }
}
