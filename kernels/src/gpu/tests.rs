//! The conformance cases on a card, on the emulator, and through the compiler alone.

use std::collections::HashSet;
use std::sync::Mutex;

use super::cache::tests::*;
use super::driver::emulator::{Emulator, HostCompiler};
use super::*;
use crate::backend::Offload;
use crate::conformance::{assert_conforms, cases, example};

fn card(tier: Tier) -> Gpu {
    let gpu = Gpu::open_tier(Vendor::Cuda, 0, tier).unwrap();
    assert_eq!(gpu.description.kernels, tier.name(), "this card lacks the tier");
    Gpu { separate_allocations: true, ..gpu }
}

fn emulator(tier: Tier) -> Gpu {
    let connect: Connect = Box::new(|| Ok(Arc::new(Emulator::new())));
    Gpu::new("emulator", connect, || Ok(Box::new(HostCompiler)), tier).unwrap()
}

macro_rules! on_card {
    ($($family:ident),*) => {
        mod card {
            $(mod $family {
                use super::super::*;

                #[test]
                #[ignore = "needs an NVIDIA card of sm_80 or later"]
                fn matrix() {
                    assert_conforms(&card(Tier::Matrix), concat!(stringify!($family), "/"));
                }

                #[test]
                #[ignore = "needs an NVIDIA card"]
                fn portable() {
                    assert_conforms(&card(Tier::Portable), concat!(stringify!($family), "/"));
                }
            })*

            #[test]
            #[ignore = "needs an NVIDIA card"]
            fn whole_models_in_one_arena() {
                super::assert_conforms(&super::Gpu::open(super::Vendor::Cuda, 0).unwrap(), "model/");
            }

            #[test]
            #[ignore = "needs an NVIDIA card"]
            fn expert_cache_changes_no_bit() {
                let cases = "experts/layers/,experts/many/Q8_0/,large/experts/,model/flash_next/Q8_0/repeats";
                super::assert_the_cache_changes_no_bit(&super::card(super::Tier::Matrix), cases);
            }

            #[test]
            #[ignore = "needs an NVIDIA card"]
            fn expert_cache_shares_misses_with_the_cpu() {
                let card = super::card(super::Tier::Matrix);
                super::assert_the_cpu_can_take_misses(&card, "experts/layers/,experts/many/Q8_0/decode");
                super::assert_misses_are_counted_and_become_hits(&card);
            }
        }
    };
}

on_card!(embed, project, feed_forward, experts, attention, mix, delta_net, ngram, sampling, model, large);

/// The emulated kernels keep their state in statics.
static ONE_EMULATION: Mutex<()> = Mutex::new(());

/// `STRATA_CASES` replaces the prefixes, separated by commas.
fn emulate(tier: Tier, prefixes: &str) {
    let _alone = ONE_EMULATION.lock();
    let prefixes = std::env::var("STRATA_CASES").unwrap_or(prefixes.into());
    prefixes.split(',').for_each(|prefix| drop(assert_conforms(&emulator(tier), prefix)));
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn emulated_matrix_tier_runs_whole_models() {
    emulate(Tier::Matrix, "model/");
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn emulated_portable_tier_runs_whole_models() {
    emulate(Tier::Portable, "model/flash_next/");
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn emulated_expert_cache_changes_no_bit_and_shares_misses_with_the_cpu() {
    let _alone = ONE_EMULATION.lock();
    let (gpu, cases) = (emulator(Tier::Matrix), std::env::var("STRATA_CASES").unwrap_or("experts/layers/Q8_0".into()));
    assert_the_cache_changes_no_bit(&gpu, &cases);
    assert_the_cpu_can_take_misses(&gpu, &cases);
    assert_misses_are_counted_and_become_hits(&gpu);
}

/// The variants that the cases of these prefixes load, with limits large enough for the wide tiles.
fn variants(tier: Tier, prefixes: &str) -> HashSet<compile::Variant> {
    let names = cases().into_iter().map(|case| case.name);
    let wanted = names.filter(|name| prefixes.split(',').any(|prefix| name.starts_with(prefix)));
    let survey = |name: String| {
        let (network, limits) = example(&name);
        let offload = Offload {
            pool_bytes: 0,
            pins: true,
            streaming_tokens: 0,
            cpu_share: None,
            threads: None,
            pool_tasks: None,
        };
        let limits = Limits { chunk: 8192, context: 32768, offload: Some(offload), ..limits };
        Program::new(network, limits, tier, 32, false).survey().unwrap()
    };
    wanted.flat_map(survey).collect()
}

/// `STRATA_ARCHITECTURES` replaces the list.
#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_for_every_architecture() {
    let architectures = std::env::var("STRATA_ARCHITECTURES").unwrap_or("sm_75,sm_86,sm_89,sm_90,sm_120".into());
    let prefixes = std::env::var("STRATA_CASES").unwrap_or("model/,large/,project/mixed_formats".into());
    for architecture in architectures.split(',') {
        let tier = if architecture == "sm_75" { Tier::Portable } else { Tier::Matrix };
        let variants = variants(tier, &prefixes);
        let compiler = Box::new(Nvrtc::load().unwrap());
        let toolchain =
            Toolchain { compiler, architecture: architecture.into(), tier, cache: Toolchain::default_cache() };
        let built = toolchain.build_all(variants).unwrap();
        println!("{architecture}: {} variants", built.len());
        let other_tier = if tier == Tier::Matrix { "gemm_portable" } else { "gemm_matrix" };
        for family in lower::FAMILIES.iter().filter(|family| family.name != other_tier) {
            assert!(
                built.iter().any(|(variant, _)| variant.family.name == family.name),
                "{} was left out",
                family.name
            );
        }
    }
}
