use strata_kernels::backend::CacheFootprint;

use super::*;
use crate::load::ram::UNPINNED_RAM;

const MIB: usize = 1 << 20;
const EXPERT_MIB: usize = 30_000;

/// 1,000 MiB of dense weights, 8 MiB a page, 100 MiB a state slot, and 1 MiB for 8 tokens of a chunk.
/// With a cache, the landing zone takes 600 MiB, and a slot or a home in each layer 60 MiB.
fn planned_for(sparsity: usize, flags: &[&str], budget: MemoryBudget) -> Result<Plan> {
    let has_experts = sparsity > 0;
    let facts = Facts { trained_context: 65_536, recurrent: true, has_experts, sparsity, ..Facts::default() };
    plan(&Settings::parse(flags).unwrap(), 8, &facts, budget, |limits| {
        let spilled_kv = limits.spilled_pages() * 8 * MIB;
        let spilled_state = limits.spilled_checkpoints * 100 * MIB;
        let (kv, state) = (limits.pages * 8 * MIB - spilled_kv, limits.state_slots() * 100 * MIB - spilled_state);
        let (weights, scratch, expert_bytes) =
            (1000 * MIB, limits.chunk * MIB / 8, usize::from(has_experts) * EXPERT_MIB * MIB);
        let Some(Offload { pool_bytes, host_bytes, .. }) = limits.offload else {
            return Ok(Footprint {
                pinned_encoder: 0,
                weights: weights + expert_bytes,
                kv,
                state,
                scratch,
                spilled_kv,
                spilled_state,
                cache: None,
            });
        };
        let (least_pool_bytes, rows) = (scratch + 600 * MIB, |bytes: usize| (bytes / (60 * MIB)).min(500));
        let (slots, homes) = (rows(pool_bytes), rows(host_bytes));
        let cache = CacheFootprint {
            pool_bytes,
            least_pool_bytes,
            expert_bytes,
            host_bytes: homes * 60 * MIB,
            least_host_bytes: 0,
            experts: 500,
            slots,
            prompt_slots: rows(pool_bytes.saturating_sub(least_pool_bytes)),
            homes,
            anchors: (slots * 7 / 8).min(500 - homes),
        };
        Ok(Footprint {
            weights,
            kv,
            state,
            scratch: 0,
            spilled_kv,
            spilled_state,
            pinned_encoder: 0,
            cache: Some(cache),
        })
    })
}

fn planned_with(has_experts: bool, flags: &[&str], budget: MemoryBudget) -> Result<Plan> {
    planned_for(if has_experts { 51 } else { 0 }, flags, budget)
}

fn planned(flags: &[&str], budget: MemoryBudget) -> Result<Plan> {
    planned_with(false, flags, budget)
}

fn card(free: usize, cap: Option<usize>, ram: usize) -> MemoryBudget {
    let cap = cap.map(|mib| mib * MIB);
    let (ram, pinnable) = (ram * MIB, (ram * MIB).saturating_sub(UNPINNED_RAM));
    MemoryBudget::Vram { free: free * MIB, reserve: 512 * MIB, cap, driver: 400 * MIB, ram, pinnable }
}

fn vram(mib: usize) -> MemoryBudget {
    card(mib + 512, None, 64_000)
}

#[test]
fn what_nobody_chose_gives_way_in_order() {
    let sizes = |mib| {
        let Plan { limits, footprint, .. } = planned(&["--cache-mib=1024"], vram(mib)).unwrap();
        assert!(footprint.total() <= mib * MIB);
        (limits.chunk, limits.checkpoints, limits.context, limits.pages)
    };
    assert_eq!(sizes(20_000), (8192, 8 + 5, 32_768, 128 + 65));
    assert_eq!(sizes(3510), (4608, 8, 32_768, 128 + 1));
    assert_eq!(sizes(2588), (512, 4, 32_768, 128));
    assert_eq!(sizes(1620), (512, 2, 8192, 32));
}

#[test]
fn a_chosen_context_is_refused_with_the_amounts_and_the_flags_that_help() {
    let error = planned(&["--max-context", "65536"], vram(3000)).unwrap_err().to_string();
    assert!(error.contains("needs 3412 MiB of VRAM") && error.contains("only 3000 MiB"), "{error}");
    assert!(
        error.contains("--max-context, or --kv int8, or a smaller --kv-resident, or a smaller --vram-reserve-mib"),
        "{error}"
    );
    let error = planned(&[], card(80_000, Some(500), 64_000)).unwrap_err().to_string();
    assert!(error.contains("only 100 MiB") && error.contains("try a --vram-budget-mib of 1828 or more"), "{error}");
}

#[test]
fn mapped_weights_need_not_fit_in_ram() {
    let plan = planned(&["--max-context", "100000"], MemoryBudget::Ram(3100 * MIB)).unwrap();
    assert_eq!((plan.limits.context, plan.limits.chunk), (65_536, 512));
    assert!(plan.notes[0].contains("trained") && plan.notes[1].contains("do not fit in RAM"), "{:?}", plan.notes);
}

#[test]
fn experts_that_fit_are_resident_and_others_get_all_that_is_left_as_a_cache() {
    assert!(planned_with(true, &[], vram(33_000)).unwrap().limits.offload.is_none());
    let Plan { limits, .. } = planned_with(true, &[], card(80_000, Some(6000), 64_000)).unwrap();
    let offload = limits.offload.unwrap();
    assert_eq!(offload.pool_bytes, (6000 - 400 - 2124) * MIB);
    assert_eq!((limits.context, limits.chunk), (32_768, (6000 - 400 - 2124 - 600) * 8 / GRAIN_TOKENS * GRAIN_TOKENS));
    let chunk = |prefill| planned_with(true, &["--prefill", prefill], vram(5600)).map(|plan| plan.limits.chunk);
    assert_eq!((chunk("auto:3000").unwrap(), chunk("777").unwrap()), (3000, 777));
    let error = planned_with(true, &["--prefill=30000"], vram(5600)).unwrap_err().to_string();
    assert!(error.contains("needs 6394 MiB") && error.contains("a smaller --prefill"), "{error}");
}

#[test]
fn resident_experts_that_few_tokens_choose_get_a_longer_chunk() {
    let chunk = |sparsity, flags, budget| planned_for(sparsity, flags, budget).unwrap().limits.chunk;
    assert!(planned_for(51, &[], vram(34_200)).unwrap().notes[0].starts_with("the chunk is cut from 16384 to 9984"));
    assert_eq!([32, 51].map(|sparsity| chunk(sparsity, &[], vram(40_000))), [8192, 16_384]);
    assert_eq!(
        [0, 2, 4, 51].map(|sparsity| chunk(sparsity, &[], MemoryBudget::Ram(40_000 * MIB))),
        [512, 512, 1024, 1024]
    );
    assert_eq!(chunk(51, &["--prefill=auto:6144"], vram(40_000)), 6144);
}

#[test]
fn a_kv_cache_that_crowds_the_experts_out_is_noted() {
    let notes = |mib| planned_with(true, &["--max-context=65536"], vram(mib)).unwrap().notes.concat();
    assert!(notes(4200).contains("--kv-resident or --kv int8 is faster") && notes(9000).is_empty());
}

#[test]
fn kv_beyond_the_resident_tokens_counts_against_ram() {
    let flags = ["--max-context=65536", "--kv-resident=8000"];
    let Plan { footprint, .. } = planned_with(true, &flags, vram(5000)).unwrap();
    assert_eq!((footprint.kv, footprint.spilled_kv), (32 * 8 * MIB, (224 + 1) * 8 * MIB));
    let offload = planned_with(true, &flags, card(6000, None, EXPERT_MIB)).unwrap().limits.offload.unwrap();
    assert_eq!(offload.host_bytes, (EXPERT_MIB - 225 * 8) * MIB - UNPINNED_RAM);
    let error = planned_with(true, &flags, card(6000, None, 2000)).unwrap_err().to_string();
    assert!(error.contains("needs 2056 MiB of RAM") && error.contains("a larger --kv-resident"), "{error}");
}

#[test]
fn beside_an_expert_cache_checkpoints_move_to_spare_ram() {
    let sizes = |flags, ram| {
        let Plan { limits, footprint, .. } = planned_with(true, flags, card(6000, None, ram)).unwrap();
        assert_eq!(footprint.cache.unwrap().homes, 500);
        (limits.checkpoints, footprint.state / MIB, footprint.spilled_state / MIB)
    };
    assert_eq!([sizes(&[], 64_000), sizes(&["--cache-mib=0"], 64_000)], [(8 + 10 + 9, 100, 2700), (8, 100, 800)]);
    assert_eq!(sizes(&[], EXPERT_MIB + UNPINNED_RAM / MIB + 250), (8 + 2, 900, 200));
}

#[test]
fn the_default_cache_has_room_for_a_contexts_intervals_where_memory_is_spare() {
    let sizes = |flags: &[&str], budget| {
        let Plan { limits, cache_mib, .. } = planned(flags, budget).unwrap();
        (limits.checkpoints, limits.spilled_checkpoints, cache_mib)
    };
    assert_eq!(sizes(&[], vram(20_000)), (13 + 9, 0, 1024 + 900));
    assert_eq!(sizes(&[], vram(3510)), (8 + 9, 9, 1024 + 900));
    assert_eq!(sizes(&[], card(3510 + 512, None, UNPINNED_RAM / MIB + 400)), (8 + 2, 2, 1024 + 200));
    assert_eq!(sizes(&["--max-context=65536"], MemoryBudget::Ram(20_000 * MIB)), (13 + 17, 0, 1024 + 1700));
    assert_eq!(sizes(&["--cache-mib=1024"], vram(20_000)), (13, 0, 1024));
}

#[test]
fn checkpoints_in_ram_cost_neither_chunk_nor_context() {
    let sizes = |mib| {
        let Plan { limits, notes, .. } = planned_with(true, &[], vram(mib)).unwrap();
        assert!(!notes.concat().contains("checkpoints"), "{notes:?}");
        (limits.chunk, limits.context)
    };
    assert_eq!([sizes(2724 + 512), sizes(2724 + 64)], [(4096, 32_768), (512, 32_768)]);
}

#[test]
fn with_little_ram_a_chunk_spares_the_experts_that_only_vram_holds() {
    let sizes = |ram| {
        let Plan { limits, footprint, notes, .. } = planned_with(true, &[], card(14_000, None, ram)).unwrap();
        let cache = footprint.cache.unwrap();
        assert_eq!(notes.concat().contains("keep it on an SSD"), cache.on_disk() > 0);
        (limits.chunk, cache.anchors, cache.on_disk())
    };
    // The pool has 10,564 MiB, of which 125 anchors and the landing zone leave 2,464.
    assert_eq!(sizes(22_500 + UNPINNED_RAM / MIB), (2464 * 8 / GRAIN_TOKENS * GRAIN_TOKENS, 125, 0));
    assert_eq!([sizes(64_000), sizes(12_000 + UNPINNED_RAM / MIB)], [(32_768, 0, 0), (32_768, 154, 146)]);
}

#[test]
fn too_little_ram_is_refused_with_the_amounts_and_the_remedy() {
    let refusal = |flags| planned_with(true, flags, card(12_000, None, 100)).unwrap_err().to_string();
    assert!(refusal(&[]).ends_with("needs 256 MiB of RAM, but only 100 MiB is available; try freeing some"));
    assert!(refusal(&["--ram-budget-mib=100"]).ends_with("try a larger --ram-budget-mib"));
}

#[test]
fn no_plan_exceeds_its_budget_or_overrides_a_flag() {
    let (mut random, mut cached) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..300 {
        let (free, budget) = (random.usize(1000..40_000), random.usize(1000..40_000));
        let (context, pinned) = (random.usize(1..=65_536), random.bool().then(|| random.usize(1..20_000)));
        let prefill = format!("--prefill={}", pinned.map_or("auto".into(), |tokens| tokens.to_string()));
        let flags = [&prefill, &format!("--max-context={context}"), &format!("--batch={}", random.usize(1..=3))];
        let Ok(plan) = planned_with(true, &flags.map(String::as_str), card(free, Some(budget), 64_000)) else {
            continue;
        };
        let Plan { limits, footprint, .. } = plan;
        assert!(footprint.total() <= (free - 512).min(budget - 400) * MIB);
        assert!(footprint.cache.is_none_or(|cache| cache.least_pool_bytes <= cache.pool_bytes));
        assert_eq!(limits.context, context);
        match pinned {
            Some(tokens) => assert_eq!(limits.chunk, tokens.min(context)),
            None => assert!(limits.chunk == context || limits.chunk.is_multiple_of(GRAIN_TOKENS)),
        }
        cached += usize::from(limits.offload.is_some());
    }
    assert!(cached > 150, "only {cached} plans had a cache");
}
