//! The conformance cases on a card, and what the tests without one share with them.

mod compile;
mod emulated;
mod recoding;

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use super::jit::{Compiler, Source, Variant};
use super::offload::tests::*;
use super::*;
use crate::Error;
use crate::conformance::{assert_conforms, assert_damage_is_noticed, assert_same_bits, cases, cases_under, handover};

/// So that the cases' tiny networks take several transfers of each kind.
const SMALL: Sizes = Sizes { staged_values: 1 << 14, batch_bytes: 1 << 14 };

/// The first card of either vendor.
fn open_with(options: Options) -> Gpu {
    let found = [Vendor::Cuda, Vendor::Hip].map(|vendor| Gpu::open(vendor, 0, options));
    let gpu = found.into_iter().find(|gpu| !matches!(gpu, Err(Error::NoDevice(_)))).expect("there is no card").unwrap();
    Gpu { sizes: SMALL, ..gpu }
}

impl Gpu {
    /// The cases are too small for tiles to pay.
    fn with_tiles(mut self) -> Gpu {
        self.target.least_tile_products = 0;
        self
    }
}

/// With the activations that are usually the faster.
fn open(allowed: Tiers) -> Gpu {
    let gpu = open_with(Options::new(allowed, Activations::Int8));
    if gpu.toolchain.tier == Tier::Warpgroup { gpu.with_activations(Activations::F16) } else { gpu }
}

fn card(allowed: Tiers) -> Gpu {
    let gpu = open(allowed);
    assert_eq!(gpu.toolchain.tier == Tier::Portable, allowed == Tiers::Portable, "this card has no matrix units");
    Gpu { separate_allocations: true, ..gpu }
}

/// Gets the activation wrong wherever a cap is asked for.
struct WrongWhenCapped(Arc<dyn Compiler>);

impl Compiler for WrongWhenCapped {
    fn name(&self) -> String {
        format!("{}, wrong when capped", self.0.name())
    }

    fn platform(&self) -> &'static str {
        self.0.platform()
    }

    fn compile(&self, variant: &Variant, source: &Source, architecture: &str) -> Result<(Vec<u8>, String)> {
        let mut source = source.clone();
        if variant.expert_format().is_some() && source.headers["generated/target.cuh"].contains("#define CAPPED 1") {
            let common = source.headers.get_mut("common/common.cuh").unwrap();
            *common = common.replace("return x * sigmoid(x);", "return x;").into();
        }
        self.0.compile(variant, &source, architecture)
    }
}

fn a_miscompiled_cap_is_not_used() {
    let (mut gpu, cache) = (open(Tiers::Portable), tempfile::tempdir().unwrap());
    let compiler = Arc::new(WrongWhenCapped(gpu.toolchain.compiler.clone()));
    gpu.toolchain = Toolchain { compiler, doubts_caps: false, cache: Some(cache.path().into()), ..gpu.toolchain };
    let case = cases().into_iter().find(|case| case.name == "experts/Q2_0/fused").unwrap();
    assert!(matches!(case.check(&gpu), Err(Error::Mismatch(_))));
    gpu.toolchain.doubts_caps = true;
    case.check(&gpu).unwrap();
}

/// The numbers of the SMs on which a part's blocks run.
fn sms_of(budget: SmBudget) -> Vec<usize> {
    let marks_its_sm = c".version 6.0 .target sm_60 .address_size 64
        .entry mark(.param .u64 marks) {
            .reg .u32 sm; .reg .u64 base, offset;
            ld.param.u64 base, [marks]; mov.u32 sm, %smid; cvt.u64.u32 offset, sm; add.u64 base, base, offset;
            st.global.u8 [base], 1; ret;
        }";
    let (driver, mut marks) = (Vendor::Cuda.connect(0, Some(budget)).unwrap(), [0; 1024]);
    let mark = driver.function(driver.load_module(marks_its_sm.to_bytes_with_nul()).unwrap(), "mark").unwrap();
    let address = driver.allocate(marks.len()).unwrap();
    let shape = driver::Shape { grid: [1 << 16, 1, 1], threads: 1024, shared: 0, spread: false };
    // SAFETY: there is a byte for every SM that a card can have.
    unsafe {
        driver.copy_in(address, &marks).unwrap();
        driver.launch(mark, shape, (&raw const address).cast()).unwrap();
        driver.copy_out(&mut marks, address).unwrap();
    }
    let sms = Vec::from_iter((0..marks.len()).filter(|&sm| marks[sm] == 1));
    assert_eq!(sms.len(), driver.card().sm_count);
    sms
}

fn assert_a_budget_of_sms_is_kept_or_refused() {
    let within = |budget| Options {
        sm_budget: Some(SmBudget { sms: budget, part: 0 }),
        ..Options::new(Tiers::UpToMatrix, Activations::Int8)
    };
    let (whole, part) = (open_with(within(65_536)), open_with(within(19)));
    assert!((8..=19).contains(&part.target.sm_count) && whole.target.sm_count == open(Tiers::All).target.sm_count);
    assert_conforms(&part, "model/flash_next/Q8_0/turn");
    let [first, second] = [0, 1].map(|part| sms_of(SmBudget { sms: whole.target.sm_count * 3 / 8, part }));
    assert!(first.len() == second.len() && first.iter().all(|sm| !second.contains(sm)), "{first:?} and {second:?}");
    assert!(Gpu::open(Vendor::Cuda, 0, within(1)).err().unwrap().to_string().contains("--sm-budget 1 is too small"));
}

/// Keeps this share of every network's KV pages and checkpoints in VRAM.
struct Spilling<'a>(&'a Gpu, f64);

impl Spilling<'_> {
    fn limits(&self, limits: Limits) -> Limits {
        let resident = |count: usize| (self.1 * count as f64) as usize;
        let spilled_checkpoints = limits.checkpoints - resident(limits.checkpoints);
        Limits { resident_pages: Some(resident(limits.pages)), spilled_checkpoints, ..limits }
    }
}

impl Device for Spilling<'_> {
    fn description(&self) -> &Description {
        self.0.description()
    }

    fn footprint(&self, network: &Network, limits: &Limits) -> Result<Footprint> {
        self.0.footprint(network, &self.limits(*limits))
    }

    fn load(&self, network: Network, limits: Limits) -> Result<Box<dyn Backend>> {
        let footprint = self.footprint(&network, &limits)?;
        assert!(footprint.spilled_kv + footprint.spilled_state > 0);
        self.0.load(network, self.limits(limits))
    }
}

fn assert_spilling_changes_no_bit(gpu: &Gpu, prefixes: &str) {
    prefixes.split(',').for_each(|prefix| assert_same_bits(gpu, &[&Spilling(gpu, 0.0), &Spilling(gpu, 0.5)], prefix));
}

/// Once with int8 and tiles, and once with f16. A case's time is nearly all in compiling its kernels.
fn assert_conforms_on_every_core(gpu: &Gpu, prefix: &str) {
    let (cases, gpus) = (
        cases_under(prefix),
        [gpu.clone().with_activations(Activations::Int8).with_tiles(), gpu.clone().with_activations(Activations::F16)],
    );
    let failures = Mutex::new(Vec::new());
    thread::scope(|scope| {
        for share in cases.chunks(cases.len().div_ceil(thread::available_parallelism().unwrap().get())) {
            scope.spawn(|| {
                for (case, gpu) in share.iter().flat_map(|case| gpus.iter().map(move |gpu| (case, gpu))) {
                    let failure = |error| format!("{} in {}: {error}", case.name, gpu.target.activations.name());
                    let failure = case.check(gpu).err().map(failure);
                    failures.lock().unwrap().extend(failure);
                }
            });
        }
    });
    assert_eq!(failures.into_inner().unwrap(), [""; 0]);
}

fn assert_the_cache_works(run_ahead: Option<Duration>) {
    let (card, models) =
        (card(Tiers::All), "model/flash_next/Q8_0/repeats,model/flash_next/Q8_0/drafts,model/flash_next/Q8_0/images");
    assert_the_cache_changes_no_bit(&card.clone().with_tiles(), "experts/layers/", run_ahead);
    assert_the_cpu_can_take_misses(&card.clone().with_tiles(), "experts/layers/", run_ahead);
    let cases = format!("experts/layers/,experts/many/Q8_0/,experts/after_projection/,large/experts/,{models}");
    assert_the_cache_changes_no_bit(&card, &cases, run_ahead);
    assert_the_cpu_can_take_misses(
        &card,
        "experts/layers/,experts/many/Q8_0/,large/experts/,experts/f16_route/Q8_0/",
        run_ahead,
    );
    assert_a_chunk_moves_only_what_the_card_multiplies(&card);
    assert_misses_are_counted_and_become_hits(&card, run_ahead);
    assert_little_ram_reads_only_what_has_no_place(&card, run_ahead);
    assert_a_failed_read_is_an_error(&card, run_ahead);
}

macro_rules! on_card {
    ($($family:ident),*) => {
        mod card {
            $(mod $family {
                use super::super::*;

                #[test]
                #[ignore = "needs a card with matrix units"]
                fn matrix() {
                    assert_conforms_on_every_core(&card(Tiers::UpToMatrix), concat!(stringify!($family), "/"));
                }

                #[test]
                #[ignore = "needs a card with matrix units"]
                fn best_tier() {
                    assert_conforms_on_every_core(&card(Tiers::All), concat!(stringify!($family), "/"));
                }

                #[test]
                #[ignore = "needs a card with matrix units"]
                fn turing() {
                    assert_conforms_on_every_core(&card(Tiers::UpToTuring), concat!(stringify!($family), "/"));
                }

                #[test]
                #[ignore = "needs a card"]
                fn portable() {
                    assert_conforms_on_every_core(&card(Tiers::Portable), concat!(stringify!($family), "/"));
                }
            })*

            #[test]
            #[ignore = "needs a card"]
            fn whole_models_in_one_arena() {
                super::assert_conforms(&super::open(super::Tiers::All), "model/");
            }

            #[test]
            #[ignore = "needs a card with matrix units"]
            fn a_nan_in_any_weight_reaches_the_logits_and_leaves_no_trace() {
                use super::Tiers::*;
                std::thread::scope(|scope| {
                    for tiers in [All, UpToMatrix, UpToTuring, Portable] {
                        for cases in ["Q8_0/restarts/f16", "F16/restarts/fused"] {
                            scope.spawn(move || super::assert_damage_is_noticed(&super::open(tiers), cases));
                        }
                    }
                });
            }

            #[test]
            #[ignore = "needs an NVIDIA card"]
            fn a_budget_of_sms_is_kept_or_refused() {
                super::assert_a_budget_of_sms_is_kept_or_refused();
            }

            #[test]
            #[ignore = "needs a card"]
            fn hyper_connections_quantized_at_load_give_the_bits_of_a_quantized_file() {
                for prefix in ["mix/BF16", "large/mix/long"] {
                    super::recoding::assert_the_bits_of_a_quantized_file(&super::open(super::Tiers::UpToMatrix), prefix);
                }
            }

            #[test]
            #[ignore = "needs a card"]
            fn slices_change_no_bit() {
                super::handover::assert_slices_give_the_same_bits(&super::open(super::Tiers::All));
            }

            #[test]
            #[ignore = "needs a card"]
            fn a_pipeline_changes_no_bit() {
                let card = super::open(super::Tiers::UpToMatrix);
                super::handover::assert_a_pipeline_gives_the_same_bits(&card, [&card, &card]);
            }

            #[test]
            #[ignore = "needs a card"]
            fn pascals_tiles_conform() {
                let mut card = super::card(super::Tiers::Portable);
                (card.toolchain.tier, card.target.tier) = (super::Tier::Pascal, super::Tier::Pascal);
                super::assert_conforms_on_every_core(&card, "large/");
            }

            #[test]
            #[ignore = "needs a card"]
            fn a_saved_sequence_goes_on() {
                let card = super::card(super::Tiers::All);
                super::handover::assert_a_saved_sequence_goes_on(&card);
                super::handover::assert_a_saved_sequence_goes_on(&super::Spilling(&card, 0.5));
            }

            #[test]
            #[ignore = "needs a card"]
            fn a_profile_changes_no_bit() {
                super::handover::assert_a_profile_changes_no_bit(&super::open(super::Tiers::All));
            }

            #[test]
            #[ignore = "needs a card"]
            fn a_miscompiled_cap_is_not_used() {
                super::a_miscompiled_cap_is_not_used();
            }

            #[test]
            #[ignore = "needs an NVIDIA card"]
            fn expert_cache_changes_no_bit_and_shares_misses_with_the_cpu() {
                super::assert_the_cache_works(super::STOPPING);
            }

            #[test]
            #[ignore = "needs an NVIDIA card"]
            fn pages_and_checkpoints_in_ram_change_no_bit() {
                let cases = "delta_net/checkpoints,attention/sparse/checkpoints,attention/sparse/forked/,attention/sparse/group12/,attention/batches/f16,attention/pages/f16,attention/projected/,large/attention/sparse/";
                super::assert_spilling_changes_no_bit(&super::card(super::Tiers::All), cases);
            }
        }
    };
}

on_card!(
    embed,
    encoder,
    project,
    feed_forward,
    experts,
    attention,
    mix,
    delta_net,
    ngram,
    join,
    sampling,
    model,
    large
);

/// Apart from `card`, whose tests may run side by side.
mod card_alone {
    use super::*;

    #[test]
    #[ignore = "needs an NVIDIA card to itself"]
    fn kernels_and_graphs_fit_their_part_of_a_budget() {
        assert_the_driver_stays_within_its_estimate(
            &Gpu::open(Vendor::Cuda, 0, Options::new(Tiers::All, Activations::F16)).unwrap(),
        );
    }

    #[test]
    #[ignore = "needs an NVIDIA card to itself"]
    fn steps_that_run_ahead_change_no_bit_and_share_misses_with_the_cpu() {
        assert_the_cache_works(RUNNING_AHEAD);
    }
}

/// One thread in the middle of each block counts it, and the others return early.
fn counter() -> Variant {
    static COUNTER: jit::Family = jit::Family {
        name: "counter",
        text: r#"
#include "common/common.cuh"
#include "generated/arguments.cuh"
struct Kernels {
    static constexpr LaunchBounds count_bounds = {64, 1};
    DEVICE static void count(const Rows& args) {
        if (thread_id() != 40) return;
        atomicAdd((int*)args.data, args.width);
    }
};"#,
        entries: &[jit::Entry { name: "count", arguments: "Rows", define: <abi::Rows as abi::DeviceType>::define }],
    };
    Variant { family: &COUNTER, constants: Vec::new() }
}
