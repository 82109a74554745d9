//! The conformance cases on a card, on the emulator, and through the compiler alone.

use std::process::Command;
use std::sync::Mutex;

use super::cache::tests::*;
use super::compile::{Compiler, Variant};
use super::driver::emulator::{Emulator, HostCompiler};
use super::*;
use crate::Error;
use crate::conformance::{assert_conforms, assert_same_bits, cases};
use crate::quant::Format;

/// The first card of either vendor.
fn open(portable: bool) -> Gpu {
    let found = [Vendor::Cuda, Vendor::Hip].map(|vendor| Gpu::open(vendor, 0, portable));
    found.into_iter().find(|gpu| !matches!(gpu, Err(Error::NoDevice(_)))).expect("there is no card").unwrap()
}

fn card(tier: Tier) -> Gpu {
    let gpu = open(tier == Tier::Portable);
    assert_eq!(gpu.toolchain.tier == Tier::Portable, tier == Tier::Portable, "this card has no matrix units");
    Gpu { separate_allocations: true, ..gpu }
}

fn emulator(tier: Tier) -> Gpu {
    let connect: Connect = Arc::new(|| Ok(Arc::new(Emulator::new())));
    Gpu::new("emulator", connect, |architecture| Ok(Toolchain::with(Arc::new(HostCompiler), architecture, tier)))
        .unwrap()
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

    fn compile(&self, variant: &Variant, source: &str, architecture: &str) -> Result<(Vec<u8>, String)> {
        let wrong = variant.expert_format().is_some() && source.contains("#define CAPPED 1");
        let source = if wrong { source.replace("return x * sigmoid(x);", "return x;") } else { source.into() };
        self.0.compile(variant, &source, architecture)
    }
}

fn a_miscompiled_cap_is_not_used() {
    let (mut gpu, cache) = (open(true), tempfile::tempdir().unwrap());
    let compiler = Arc::new(WrongWhenCapped(gpu.toolchain.compiler.clone()));
    gpu.toolchain = Toolchain { compiler, doubts_caps: false, cache: Some(cache.path().into()), ..gpu.toolchain };
    let case = cases().into_iter().find(|case| case.name == "experts/Q2_0/fused").unwrap();
    assert!(matches!(case.check(&gpu), Err(Error::Mismatch(_))));
    gpu.toolchain.doubts_caps = true;
    case.check(&gpu).unwrap();
}

/// Keeps this share of every network's KV pages in VRAM.
struct Spilling<'a>(&'a Gpu, f64);

impl Spilling<'_> {
    fn limits(&self, limits: Limits) -> Limits {
        Limits { resident_pages: Some((self.1 * limits.pages as f64) as usize), ..limits }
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
        assert!(self.footprint(&network, &limits)?.spilled_kv > 0);
        self.0.load(network, self.limits(limits))
    }
}

fn assert_spilling_changes_no_bit(gpu: &Gpu, prefixes: &str) {
    prefixes.split(',').for_each(|prefix| assert_same_bits(gpu, &[&Spilling(gpu, 0.0), &Spilling(gpu, 0.5)], prefix));
}

macro_rules! on_card {
    ($($family:ident),*) => {
        mod card {
            $(mod $family {
                use super::super::*;

                #[test]
                #[ignore = "needs a card with matrix units"]
                fn matrix() {
                    assert_conforms(&card(Tier::Matrix), concat!(stringify!($family), "/"));
                }

                #[test]
                #[ignore = "needs a card"]
                fn portable() {
                    assert_conforms(&card(Tier::Portable), concat!(stringify!($family), "/"));
                }
            })*

            #[test]
            #[ignore = "needs a card"]
            fn whole_models_in_one_arena() {
                super::assert_conforms(&super::open(false), "model/");
            }

            #[test]
            #[ignore = "needs a card"]
            fn a_miscompiled_cap_is_not_used() {
                super::a_miscompiled_cap_is_not_used();
            }

            #[test]
            #[ignore = "needs an NVIDIA card"]
            fn expert_cache_changes_no_bit() {
                let cases = "experts/layers/,experts/many/Q8_0/,large/experts/,model/flash_next/Q8_0/repeats,model/flash_next/Q8_0/drafts";
                super::assert_the_cache_changes_no_bit(&super::card(super::Tier::Matrix), cases);
            }

            #[test]
            #[ignore = "needs an NVIDIA card"]
            fn expert_cache_shares_misses_with_the_cpu() {
                let card = super::card(super::Tier::Matrix);
                super::assert_the_cpu_can_take_misses(&card, "experts/layers/,experts/many/Q8_0/decode");
                super::assert_misses_are_counted_and_become_hits(&card);
            }

            #[test]
            #[ignore = "needs an NVIDIA card"]
            fn kv_pages_in_ram_change_no_bit() {
                let cases = "attention/sparse/forked/,attention/sparse/group12/,attention/batches/f16,large/attention/sparse/";
                super::assert_spilling_changes_no_bit(&super::card(super::Tier::Matrix), cases);
            }
        }
    };
}

on_card!(embed, project, feed_forward, experts, attention, mix, delta_net, ngram, join, sampling, model, large);

/// Outside `card`, whose tests run side by side.
#[test]
#[ignore = "needs an NVIDIA card to itself"]
fn kernels_and_graphs_fit_their_part_of_a_budget() {
    assert_the_driver_stays_within_its_estimate(&Gpu::open(Vendor::Cuda, 0, false).unwrap());
}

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

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn emulated_kv_pages_in_ram_change_no_bit() {
    let _alone = ONE_EMULATION.lock();
    let cases = std::env::var("STRATA_CASES").unwrap_or("attention/sparse/forked/".into());
    assert_spilling_changes_no_bit(&emulator(Tier::Matrix), &cases);
}

#[test]
#[ignore = "needs a C++ compiler and some minutes"]
fn emulated_wmma_fragments_give_the_references_products() {
    for tier in [Tier::Wmma11, Tier::Wmma12] {
        emulate(tier, "project/Q8_0/,experts/Q2_0/fused,experts/tiles/Q8_0/plain");
    }
}

/// `STRATA_ARCHITECTURES` replaces the list, and `STRATA_CASES` narrows the kernels.
fn listings(architectures: &str) -> impl Iterator<Item = (String, Listing)> {
    let architectures = std::env::var("STRATA_ARCHITECTURES").unwrap_or(architectures.into());
    let cases = std::env::var("STRATA_CASES").unwrap_or_default();
    architectures.split(',').map(String::from).collect::<Vec<_>>().into_iter().map(move |architecture| {
        let listing = compile_for(&architecture, false, &cases.split_terminator(',').collect::<Vec<_>>()).unwrap();
        println!("{architecture}: {} variants", listing.kernels.len());
        let elsewhere = |name: &str| ["gemm_matrix", "gemm_wmma"].contains(&name) && !name.ends_with(listing.tier);
        let is_portable_product = |name: &str| name == "gemm_portable" && listing.tier == "matrix";
        for name in lower::FAMILIES.iter().map(|family| family.name).filter(|_| cases.is_empty()) {
            let built = listing.kernels.iter().any(|kernel| kernel.name.split(' ').next() == Some(name));
            assert!(built || elsewhere(name) || is_portable_product(name), "{name} was left out");
        }
        (architecture, listing)
    })
}

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_for_nvidia() {
    for (architecture, listing) in listings("sm_75,sm_86,sm_89,sm_90,sm_120") {
        assert!(listing.kernels.iter().all(|kernel| kernel.code.starts_with(b"\x7fELF")), "{architecture}");
    }
}

/// What a kernel's products must have become. `None` for the kernels that multiply no weights and no keys.
fn multiplier(kernel: &str) -> Option<&'static str> {
    let mut words = kernel.split(' ');
    match words.next()? {
        "gemm_wmma" => Some("v_wmma_f32_16x16x16_f16"),
        "gemm_portable" if kernel.ends_with("EXACT=0") => Some("_dot2"),
        "attention" => Some("_dot2"),
        _ => {
            let bits: usize = words.find_map(|word| word.strip_prefix("FORMATS="))?.parse().unwrap();
            Format::ALL
                .iter()
                .any(|&format| format.is_quantized() && bits >> format as usize & 1 == 1)
                .then_some("_dot4")
        }
    }
}

#[test]
#[ignore = "needs hiprtc and llvm-objdump"]
fn every_kernel_compiles_for_amd() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (architecture, listing) in listings("gfx1012,gfx1030,gfx1031,gfx1100,gfx1150,gfx1151,gfx1200,gfx1201") {
        for kernel in &listing.kernels {
            let name = format!("{} on {architecture}", kernel.name);
            assert!(
                !kernel.usage.is_empty() && kernel.usage.iter().all(|usage| usage.spilled_bytes == 0),
                "{name} spills"
            );
            let Some(instruction) = multiplier(&kernel.name) else { continue };
            std::fs::write(&file, &kernel.code).unwrap();
            let text = Command::new("llvm-objdump").arg("-d").arg(file.path()).output().unwrap().stdout;
            let text = String::from_utf8(text).unwrap();
            assert!(text.contains(instruction), "{name} has no {instruction}");
        }
    }
}
