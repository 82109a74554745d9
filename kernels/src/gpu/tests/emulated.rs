//! The conformance cases on the emulator. These need no card.

use std::sync::atomic::Ordering;

use super::*;
use crate::gpu::driver::emulator::{Emulator, Faults, HostCompiler};

fn emulator(tier: Tier) -> Gpu {
    faulty_emulator(tier, Faults::none())
}

fn faulty_emulator(tier: Tier, faults: Arc<Faults>) -> Gpu {
    let connect: Connect = Arc::new(move || Ok(Arc::new(Emulator::new(faults.clone()))));
    let toolchain = |card: &Card| Ok(Toolchain::with(Arc::new(HostCompiler), &card.architecture, tier));
    let activations = if tier == Tier::Warpgroup { Activations::F16 } else { Activations::Int8 };
    Gpu { sizes: SMALL, ..Gpu::new("emulator", connect, toolchain).unwrap().with_activations(activations) }
}

/// The emulated kernels keep their state in statics.
static ONE_EMULATION: Mutex<()> = Mutex::new(());

/// `STRATA_CASES` replaces the prefixes, separated by commas.
fn emulate_on(gpu: &Gpu, prefixes: &str) {
    let _alone = ONE_EMULATION.lock();
    let prefixes = std::env::var("STRATA_CASES").unwrap_or(prefixes.into());
    prefixes.split(',').for_each(|prefix| assert_conforms(gpu, prefix));
}

fn emulate(tier: Tier, prefixes: &str) {
    emulate_on(&emulator(tier), prefixes);
}

/// One format for each way of scaling and of making codes signed; then experts, and a hyper-connection.
const INT8_CASES: &str = "project/Q2_0/awkward,project/Q3_K/tiles,project/Q4_0/awkward,project/Q4_K/tiles,project/Q6_K/tiles,\
    project/Q4_K/long,experts/whole_steps/two_tables/fused,mix/int8";

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn int8_products_are_the_references_on_each_kind_of_hardware() {
    for tier in [Tier::Matrix, Tier::Portable, Tier::Wmma12] {
        emulate(tier, INT8_CASES);
    }
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn images_are_encoded_and_placed_as_by_the_reference() {
    for tier in [Tier::Matrix, Tier::Portable] {
        emulate(
            tier,
            "encoder/heads_of_,project/F16/tiles,embed/given,attention/images/f16,attention/sparse/images/f16",
        );
    }
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn tiles_and_long_chunks_give_the_references_products() {
    let decode = "project/Q2_0/decode,project/Q6_K/decode,project/BF16/decode,experts/whole_steps/no_norm/,experts/shared_gated/F16/decode";
    emulate_on(&emulator(Tier::Matrix).with_tiles(), &format!("{decode},feed_forward/long/quantized"));
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn resident_blocks_give_the_references_q2_0_experts() {
    emulate(Tier::Matrix, "experts/whole_steps/long_spans/fused,experts/whole_steps/short_spans/plain");
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn f16_products_of_quantized_weights_are_the_references() {
    let in_f16 = |tier| emulator(tier).with_activations(Activations::F16);
    emulate_on(&in_f16(Tier::Matrix), "project/huge_weights/IQ3_S,project/huge_weights/IQ2_S,experts/Q6_K/fused");
    for tier in [Tier::Portable, Tier::Wmma11, Tier::Wmma12] {
        emulate_on(&in_f16(tier), "project/Q8_0/tiles,experts/Q2_0/fused,experts/tiles/Q8_0/plain");
    }
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn hyper_connections_quantized_at_load_give_the_bits_of_a_quantized_file() {
    let _alone = ONE_EMULATION.lock();
    recoding::assert_the_bits_of_a_quantized_file(&emulator(Tier::Matrix), "mix/BF16");
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn matrix_tier_runs_whole_models() {
    emulate(
        Tier::Matrix,
        "model/,experts/after_projection/,attention/coarse_scores,attention/sparse/blocks_of_16/int8",
    );
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn slices_and_saved_sequences_change_no_bit() {
    let (_alone, gpu) = (ONE_EMULATION.lock(), emulator(Tier::Matrix));
    handover::assert_slices_give_the_same_bits(&gpu);
    handover::assert_a_saved_sequence_goes_on(&gpu);
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn nan_in_any_weight_reaches_the_logits_and_leaves_no_trace() {
    let _alone = ONE_EMULATION.lock();
    assert_damage_is_noticed(
        &emulator(Tier::Matrix),
        &std::env::var("STRATA_CASES").unwrap_or("Q8_0/restarts/f16".into()),
    );
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn warpgroups_give_the_references_products() {
    emulate(
        Tier::Warpgroup,
        "project/Q4_K/,mix/BF16,mix/mixed_formats,mix/high_rank,experts/whole_steps/Q2_0/,experts/whole_steps/mixed_formats/fused,\
         experts/whole_steps/two_tables/fused,experts/routing/split/F32/fused",
    );
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn warpgroups_multiply_long_chunks_by_unpacked_bands() {
    let dense = "project/long/,project/f16_route/F16/long,feed_forward/long/";
    emulate(
        Tier::Warpgroup,
        &format!("{dense},mix/long/,mix/chained,experts/routing/long/BF16/fused,experts/routing/close_calls/F32/fused"),
    );
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn warpgroups_attend_and_scan() {
    emulate(
        Tier::Warpgroup,
        "attention/width64_group3,attention/width256,attention/sparse/group12,attention/projected/,delta_net/width128",
    );
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn turing_tier_gives_the_references_products() {
    emulate(Tier::Turing, "mix/BF16,experts/Q6_K/fused,experts/F16/fused,experts/whole_steps/no_norm/fused");
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn portable_tier_runs_whole_models() {
    emulate(Tier::Portable, "model/flash_next/");
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn smaller_tiles_fit_pascals_shared_memory() {
    emulate(
        Tier::Pascal,
        "project/Q6_K/tiles,experts/Q6_K/fused,mix/int8,attention/width256/f16,attention/sparse/group12/f16",
    );
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn cards_in_a_pipeline_give_one_cards_bits_and_may_be_unlike() {
    let (_alone, gpu) = (ONE_EMULATION.lock(), emulator(Tier::Matrix));
    handover::assert_a_pipeline_gives_the_same_bits(&gpu, [&gpu, &gpu]);
    assert_conforms(&handover::Split(vec![&emulator(Tier::Portable), &gpu]), "model/flash_next/Q8_0/drafts");
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn expert_cache_changes_no_bit_and_shares_misses_with_the_cpu() {
    let _alone = ONE_EMULATION.lock();
    let (gpu, cases) = (emulator(Tier::Matrix), std::env::var("STRATA_CASES").unwrap_or("experts/layers/Q8_0".into()));
    for run_ahead in [STOPPING, RUNNING_AHEAD] {
        assert_the_cache_changes_no_bit(&gpu, &cases, run_ahead);
        assert_the_cpu_can_take_misses(&gpu, &cases, run_ahead);
        assert_misses_are_counted_and_become_hits(&gpu, run_ahead);
    }
    assert_a_chunk_moves_only_what_the_card_multiplies(&gpu);
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn little_ram_changes_no_bit_and_a_failed_read_is_an_error() {
    let (_alone, gpu) = (ONE_EMULATION.lock(), emulator(Tier::Matrix));
    for run_ahead in [STOPPING, RUNNING_AHEAD] {
        assert_little_ram_reads_only_what_has_no_place(&gpu, run_ahead);
        assert_a_failed_read_is_an_error(&gpu, run_ahead);
    }
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn steps_that_run_ahead_end_when_either_side_fails() {
    let (_alone, faults) = (ONE_EMULATION.lock(), Faults::none());
    let gpu = faulty_emulator(Tier::Matrix, faults.clone());
    let error =
        error_of_a_spoiled_step(&gpu, Duration::from_millis(1), |on| faults.graphs_block.store(on, Ordering::Relaxed));
    assert!(error.ends_with("use --run-ahead off"), "{error}");
    let error = error_of_a_spoiled_step(&gpu, Duration::from_secs(3600), |on| {
        faults.copy_stream_fails.store(on, Ordering::Relaxed)
    });
    assert_eq!(error, "the transfer failed");
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn card_that_passes_the_host_leaves_it_each_layers_choices() {
    let (_alone, faults) = (ONE_EMULATION.lock(), Faults::none());
    faults.host_lags.store(true, Ordering::Relaxed);
    assert_a_repeated_step_only_hits(&faulty_emulator(Tier::Matrix, faults));
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn layers_that_the_system_will_not_pin_change_no_bit() {
    let (_alone, faults) = (ONE_EMULATION.lock(), Faults::none());
    let scarce = faulty_emulator(Tier::Matrix, faults.clone());
    assert_a_refused_pin_changes_no_bit(&emulator(Tier::Matrix), &scarce, &faults.pinnable);
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn pages_and_checkpoints_in_ram_change_no_bit() {
    let _alone = ONE_EMULATION.lock();
    let cases = std::env::var("STRATA_CASES").unwrap_or("attention/sparse/forked/,delta_net/checkpoints".into());
    assert_spilling_changes_no_bit(&emulator(Tier::Matrix), &cases);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn timed_kernel_does_its_work_and_stamps_its_start_and_end() {
    #[repr(C)]
    struct Timed(abi::Rows, *mut [u64; 2]);

    let driver = Emulator::new(Faults::none());
    let toolchain = Toolchain { timed: true, cache: None, ..emulator(Tier::Matrix).toolchain };
    let module = driver.load_module(&toolchain.build(&counter()).unwrap().code).unwrap();
    let (mut count, mut stamps) = (0_i32, [0; 2]);
    let arguments =
        Timed(abi::Rows { data: abi::Ptr::new(&raw mut count as _), width: 2, half: false }, &raw mut stamps);
    let shape = driver::Shape { grid: [3, 1, 1], threads: 64, shared: 0, spread: false };
    // SAFETY: this is the timed kernel's parameter, and the emulator's addresses are the host's.
    unsafe { driver.launch(driver.function(module, "count").unwrap(), shape, (&raw const arguments).cast()) }.unwrap();
    assert_eq!(count, 6);
    assert!(0 < stamps[0] && stamps[0] <= stamps[1], "{stamps:?}");
}
