//! Turns what the user asked for into limits that fit, or into a refusal that says what would help.

use anyhow::{Result, bail, ensure};
use strata_kernels::backend::{
    Footprint, KvType, Limits, MAX_DECODE_ROWS, Offload, PAGE_TOKENS, RUN_AHEAD_TIMEOUT, STREAMING_TOKENS,
};

use super::budget::MemoryBudget;
use super::intervals::interval_count;
use super::sizes::mib;
use crate::models::Facts;
use crate::settings::{Prefill, Settings};

/// Equal chunks are rounded up to a multiple of this, and a planned largest chunk down.
pub const GRAIN_TOKENS: usize = 256;

/// How the note on a chunk that was cut begins.
pub const CHUNK_NOTE: &str = "the chunk";

const DEFAULT_CONTEXT: usize = 32_768;
/// A context that nobody chose is not cut below this.
const LEAST_CONTEXT: usize = 2048;
/// A GPU gains from large chunks; on a CPU they only push activations out of the caches.
const GPU_CHUNK: usize = 8192;
const CPU_CHUNK: usize = 512;
/// Each expert is unpacked for a tile of tokens, so a chunk should give it so many. For that it may be twice as long.
const TOKENS_FOR_AN_EXPERT: usize = 256;
/// Every chunk pays for the absent experts' transfer, so there should be few.
const STREAMED_CHUNK: usize = 32_768;
const LEAST_CHUNK: usize = 512;
/// A chunk is cut so that it displaces no expert that RAM lacks, unless it would be shorter than this.
const LEAST_SPARING_CHUNK: usize = 4096;
const LEAST_CHECKPOINTS: usize = 2;
/// Tiny models have tiny states, of which this many are plenty.
const MOST_IDLE_CHECKPOINTS: usize = 64;

/// Without `--cache-mib`, idle conversations get this much, and a whole context's checkpoints at intervals.
const DEFAULT_CACHE_MIB: usize = 1024;

/// What checkpoints may pin beyond `--cache-mib`, to leave their VRAM to experts.
const MOVED_CHECKPOINT_RAM: usize = 1 << 30;

/// The RAM for the buffers that weights pass through on their way to a card.
const STAGING_RAM: usize = 256 << 20;

#[derive(Clone, Debug)]
pub struct Plan {
    pub limits: Limits,
    pub footprint: Footprint,
    /// `--cache-mib`, or what its default came to.
    pub cache_mib: usize,
    pub budget: Option<MemoryBudget>,
    /// Where the limits differ from what was asked for, and why.
    pub notes: Vec<String>,
}

type Candidate = (Limits, Footprint);

/// What nobody chose gives way until the model fits: first the chunk, then the experts' place in VRAM, then the
/// checkpoints, then the context. What is left goes to the expert cache, or else to idle conversations.
pub fn plan(
    settings: &Settings,
    checkpoints: usize,
    facts: &Facts,
    budget: MemoryBudget,
    footprint_of: impl Fn(&Limits) -> Result<Footprint>,
) -> Result<Plan> {
    let mut cache_mib = settings.cache_mib.unwrap_or(DEFAULT_CACHE_MIB);
    let planning = Planning { settings, cache_bytes: cache_mib << 20, budget, footprint_of: &footprint_of };
    let wanted = wanted_limits(settings, checkpoints, facts, budget);
    let mut tried = wanted;
    let (mut limits, mut footprint) = loop {
        let mut best = planning.largest_chunk(tried, Planning::resident, |_| true)?;
        if !budget.holds(&best.1) && facts.has_experts && matches!(budget, MemoryBudget::Vram { .. }) {
            let chunk = wanted_chunk(settings, STREAMED_CHUNK).min(tried.context);
            let spilling = planning.with_spilled_checkpoints(Limits { chunk, ..tried })?;
            let cached = planning.cached_sparing_anchors(spilling)?;
            best = if cached.1.total() < best.1.total() { cached } else { best };
        }
        if budget.holds(&best.1) {
            break best;
        }
        let Some(smaller) = shrink(tried, settings) else { bail!(budget.refusal(&best.0, &best.1, settings)) };
        tried = smaller;
    };

    let mut notes = Vec::new();
    if let Some(asked) = settings.max_context.filter(|asked| *asked > wanted.context) {
        notes.push(format!(
            "--max-context {asked} is beyond what the model was trained for, so it is {}",
            wanted.context
        ));
    }
    for (what, from, to) in [
        (CHUNK_NOTE, wanted.chunk, limits.chunk),
        ("the number of checkpoints", wanted.checkpoints, tried.checkpoints),
        ("the context", wanted.context, limits.context),
    ] {
        if to < from {
            notes.push(format!("{what} is cut from {from} to {to} to fit in memory"));
        }
    }
    if matches!(budget, MemoryBudget::Ram(available) if footprint.total() > available) {
        notes.push("the weights do not fit in RAM, so they are read from disk again and again, which is slow".into());
    }
    if let Some(cache) = footprint.cache.filter(|cache| cache.on_disk() > 0) {
        notes.push(format!(
            "{} of experts fit in neither VRAM nor the RAM that can be pinned, so the coldest are read from the file as \
             they are needed; keep it on an SSD",
            mib(cache.expert_bytes / cache.experts * cache.on_disk())
        ));
    }
    if limits.offload.is_none() {
        (limits, footprint) = planning.with_idle_cache((limits, footprint))?;
    }
    if settings.cache_mib.is_none() && limits.checkpoints > 0 {
        let state_bytes = |footprint: Footprint| footprint.state + footprint.spilled_state;
        let before = state_bytes(footprint);
        (limits, footprint) = planning.with_intervals((limits, footprint))?;
        cache_mib += (state_bytes(footprint) - before) >> 20;
    }
    if limits.chunk < wanted.chunk && footprint.cache.is_some_and(|cache| cache.pool_bytes < footprint.kv) {
        let int8 = if limits.kv == KvType::F16 { " or --kv int8" } else { "" };
        notes.push(format!(
            "the KV cache takes more VRAM than the experts get; a smaller --max-context or --kv-resident{int8} is faster"
        ));
    }
    if let MemoryBudget::Vram { ram, .. } = budget {
        check_pinned_fits(&footprint, ram, settings)?;
    }
    Ok(Plan { limits, footprint, cache_mib, budget: Some(budget), notes })
}

fn check_pinned_fits(footprint: &Footprint, ram: usize, settings: &Settings) -> Result<()> {
    let needed = STAGING_RAM
        + footprint.spilled_kv
        + footprint.pinned_encoder
        + footprint.cache.map_or(0, |cache| cache.least_host_bytes);
    let is_budget = settings.ram_budget_mib.is_some_and(|mib| mib << 20 < needed);
    let more = if is_budget { "a larger --ram-budget-mib" } else { "freeing some" };
    let (what, others) = match footprint.spilled_kv {
        0 if footprint.pinned_encoder > 0 => ("staging, with the vision encoder,", " or --mmproj none"),
        0 => ("staging the weights", ""),
        _ => {
            ("staging, with the KV cache beyond --kv-resident,", ", a smaller --max-context or a larger --kv-resident")
        }
    };
    ensure!(
        needed <= ram,
        "{what} needs {} of RAM, but only {} is available; try {more}{others}",
        mib(needed),
        mib(ram)
    );
    Ok(())
}

struct Planning<'a> {
    settings: &'a Settings,
    cache_bytes: usize,
    budget: MemoryBudget,
    footprint_of: &'a dyn Fn(&Limits) -> Result<Footprint>,
}

impl Planning<'_> {
    fn resident(&self, limits: Limits) -> Result<Candidate> {
        Ok((limits, (self.footprint_of)(&limits)?))
    }

    /// Places the model with all the memory that is left as an expert cache, or with the least cache that would do.
    fn cached(&self, limits: Limits) -> Result<Candidate> {
        let Settings { cpu_share, threads, pool_tasks, run_ahead, guess_experts: guesses, .. } = *self.settings;
        // A chunk that leaves its tail to a decode pass streams as the whole of it would.
        let (cpu_share, streaming_tokens) = (cpu_share.fixed(), STREAMING_TOKENS - MAX_DECODE_ROWS);
        let run_ahead = (run_ahead == Some(true)).then_some(RUN_AHEAD_TIMEOUT);
        let offload = Offload {
            pool_bytes: 0,
            host_bytes: self.budget.pinnable(),
            streaming_tokens,
            cpu_share,
            prompt_cpu_share: self.settings.prompt_cpu_share().fixed(),
            threads,
            pool_tasks,
            guesses,
            run_ahead,
        };
        let fixed = (self.footprint_of)(&Limits { offload: Some(offload), ..limits })?;
        let cache = fixed.cache.unwrap_or_default();
        let pool_bytes = self.budget.bytes().saturating_sub(fixed.total()).max(cache.least_pool_bytes);
        let host_bytes =
            offload.host_bytes.saturating_sub(fixed.spilled_kv + fixed.spilled_state + fixed.pinned_encoder);
        self.resident(Limits { offload: Some(Offload { pool_bytes, host_bytes, ..offload }), ..limits })
    }

    /// [`Planning::cached`], with the largest chunk after which no expert has to be read again.
    fn cached_sparing_anchors(&self, limits: Limits) -> Result<Candidate> {
        let spares = |footprint: &Footprint| footprint.cache.is_none_or(|cache| cache.anchors <= cache.prompt_slots);
        let largest = self.largest_chunk(limits, Planning::cached, |_| true)?;
        // Where experts are read in any case, each chunk reads them, so the fewest chunks are best.
        if spares(&largest.1) || largest.1.cache.is_some_and(|cache| cache.on_disk() > 0) {
            return Ok(largest);
        }
        let sparing = self.largest_chunk(largest.0, Planning::cached, spares)?;
        Ok(if sparing.0.chunk >= LEAST_SPARING_CHUNK { sparing } else { largest })
    }

    /// The pinned RAM that is left beside all experts and the KV cache.
    fn spare_ram(&self, footprint: &Footprint) -> usize {
        let experts = footprint.cache.map_or(0, |cache| cache.expert_bytes + cache.least_host_bytes);
        self.budget
            .pinnable()
            .saturating_sub(experts + footprint.spilled_kv + footprint.spilled_state + footprint.pinned_encoder)
    }

    /// `limits` if they fit and suit, or the chunk is pinned. Otherwise the largest such chunk of whole grains, or the
    /// least.
    fn largest_chunk(
        &self,
        limits: Limits,
        place: fn(&Self, Limits) -> Result<Candidate>,
        suits: fn(&Footprint) -> bool,
    ) -> Result<Candidate> {
        let (whole, fits) =
            (place(self, limits)?, |footprint: &Footprint| self.budget.holds(footprint) && suits(footprint));
        if fits(&whole.1) || matches!(self.settings.prefill, Prefill::Pinned(_)) || limits.chunk <= LEAST_CHUNK {
            return Ok(whole);
        }
        let with_grains = |grains: usize| place(self, Limits { chunk: grains * GRAIN_TOKENS, ..limits });
        let (mut best, mut too_many) = (with_grains(LEAST_CHUNK / GRAIN_TOKENS)?, limits.chunk.div_ceil(GRAIN_TOKENS));
        while fits(&best.1) && best.0.chunk / GRAIN_TOKENS + 1 < too_many {
            let grains = (best.0.chunk / GRAIN_TOKENS).midpoint(too_many);
            match with_grains(grains)? {
                candidate if fits(&candidate.1) => best = candidate,
                _ => too_many = grains,
            }
        }
        Ok(best)
    }

    /// Spends `--cache-mib` of the device's memory: up to half on checkpoints, and the rest on pages.
    fn with_idle_cache(&self, (limits, footprint): Candidate) -> Result<Candidate> {
        let spare = self.budget.bytes().saturating_sub(footprint.total()).min(self.cache_bytes);
        let checkpoints = limits.checkpoints + self.checkpoints_in(spare / 2, (limits, footprint))?;
        let with_more = |pages: usize| self.resident(Limits { pages: limits.pages + pages, checkpoints, ..limits });
        let bytes = |footprint: Footprint| footprint.total() + footprint.spilled_kv;
        let before_pages = bytes(with_more(0)?.1);
        let page_bytes = bytes(with_more(1)?.1).saturating_sub(before_pages);
        let pages = (spare + bytes(footprint)).saturating_sub(before_pages).checked_div(page_bytes).unwrap_or(0);
        // Tiny models have tiny pages, of which some contexts' worth is plenty.
        let roomy = with_more(pages.min(16 * limits.pages))?;
        Ok(if self.budget.holds(&roomy.1) { roomy } else { (limits, footprint) })
    }

    /// VRAM serves experts better, so checkpoints go to the RAM that pinned experts leave: first those of
    /// `--cache-mib`, then the others.
    fn with_spilled_checkpoints(&self, limits: Limits) -> Result<Limits> {
        let (limits, footprint) = self.cached(limits)?;
        let spare = self.spare_ram(&footprint);
        let count = self.checkpoints_in(spare.min(self.cache_bytes), (limits, footprint))?;
        let checkpoints = limits.checkpoints + count;
        let pinned = spare.min(self.cache_bytes + MOVED_CHECKPOINT_RAM);
        let spilled_checkpoints = self.checkpoints_in(pinned, (limits, footprint))?.min(checkpoints);
        Ok(Limits { checkpoints, spilled_checkpoints, ..limits })
    }

    /// Adds a whole context's checkpoints at intervals, in up to half of what is still spare: of the device's memory, and
    /// then of the RAM beside a card.
    fn with_intervals(&self, candidate @ (limits, footprint): Candidate) -> Result<Candidate> {
        let spare = if limits.offload.is_some() { 0 } else { self.budget.bytes().saturating_sub(footprint.total()) };
        let wanted = interval_count(limits.context);
        let on_device = self.checkpoints_in(spare / 2, candidate)?.min(wanted);
        let in_ram = self.checkpoints_in(self.spare_ram(&footprint) / 2, candidate)?.min(wanted - on_device);
        self.resident(Limits {
            checkpoints: limits.checkpoints + on_device + in_ram,
            spilled_checkpoints: limits.spilled_checkpoints + in_ram,
            ..limits
        })
    }

    /// How many further checkpoints `bytes` hold; none for a caller that wished for none.
    fn checkpoints_in(&self, bytes: usize, (limits, footprint): Candidate) -> Result<usize> {
        if limits.checkpoints == 0 {
            return Ok(0);
        }
        let (_, with_one_more) = self.resident(Limits { checkpoints: limits.checkpoints + 1, ..limits })?;
        Ok(bytes.checked_div(with_one_more.state - footprint.state).unwrap_or(0).min(MOST_IDLE_CHECKPOINTS))
    }
}

fn wanted_chunk(settings: &Settings, usual: usize) -> usize {
    match settings.prefill {
        Prefill::Pinned(tokens) => tokens,
        Prefill::Auto { cap } => cap.unwrap_or(usual),
    }
}

fn wanted_limits(settings: &Settings, checkpoints: usize, facts: &Facts, budget: MemoryBudget) -> Limits {
    let dense_chunk = if matches!(budget, MemoryBudget::Ram(_)) { CPU_CHUNK } else { GPU_CHUNK };
    let usual_chunk = if facts.sparsity * TOKENS_FOR_AN_EXPERT > dense_chunk { 2 * dense_chunk } else { dense_chunk };
    let limits = Limits {
        context: 0,
        chunk: wanted_chunk(settings, usual_chunk),
        sequences: settings.batch,
        checkpoints: if facts.recurrent { checkpoints } else { 0 },
        pages: 0,
        kv: settings.kv,
        resident_pages: settings
            .kv_resident
            .filter(|_| matches!(budget, MemoryBudget::Vram { .. }))
            .map(|tokens| tokens.div_ceil(PAGE_TOKENS)),
        spilled_checkpoints: 0,
        offload: None,
    };
    with_context(limits, settings.max_context.unwrap_or(DEFAULT_CONTEXT).min(facts.trained_context))
}

fn with_context(limits: Limits, context: usize) -> Limits {
    let pages = limits.sequences * context.div_ceil(PAGE_TOKENS);
    let limits = Limits { context, chunk: limits.chunk.min(context), pages, ..limits };
    // Pages move between RAM and VRAM through a spare one.
    Limits { pages: pages + usize::from(limits.spilled_pages() > 0), ..limits }
}

fn shrink(limits: Limits, settings: &Settings) -> Option<Limits> {
    // A shorter context than a pinned chunk would cut that too.
    let least_context =
        if let Prefill::Pinned(tokens) = settings.prefill { tokens.max(LEAST_CONTEXT) } else { LEAST_CONTEXT };
    if limits.checkpoints > LEAST_CHECKPOINTS {
        Some(Limits { checkpoints: (limits.checkpoints / 2).max(LEAST_CHECKPOINTS), ..limits })
    } else if settings.max_context.is_none() && limits.context > least_context {
        Some(with_context(limits, (limits.context / 2).max(least_context)))
    } else {
        None
    }
}

#[cfg(test)]
mod tests;
