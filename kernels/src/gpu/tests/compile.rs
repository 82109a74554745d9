//! Every kernel through both vendors' compilers, and what its machine code must hold. These need no card.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::*;
use crate::gpu::listing::{compile, variants_of};
use crate::quant::Format;

/// The name of every `.cu` file.
fn families() -> Vec<String> {
    let list = |folder: PathBuf| std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let name = |path: &Path| path.file_stem().unwrap().to_string_lossy().into_owned();
    let files = list(concat!(env!("CARGO_MANIFEST_DIR"), "/cuda").into()).filter(|path| path.is_dir()).flat_map(list);
    let files = files.filter(|path| path.extension().is_some_and(|extension| extension == "cu"));
    files.map(|path| format!("{}/{}", name(path.parent().unwrap()), name(&path))).collect()
}

fn family_of(kernel: &str) -> &str {
    kernel.split_once(' ').map_or(kernel, |(family, _)| family)
}

fn is_always_used(family: &str, tier: Tier) -> bool {
    match family {
        "gemm/dot" => matches!(tier, Tier::Portable | Tier::Pascal),
        "gemm/mma_f16" | "delta/solve" | "delta/scan" => tier.has_mma(),
        "delta/tokens" => !tier.has_mma(),
        "gemm/wmma" => tier.wmma() != 0,
        "gemm/int8_experts" | "gemv/dense_tiles" | "gemv/expert_tiles" | "moe/jobs" => tier.includes_matrix(),
        "attention/widen" => tier.includes_matrix(),
        "attention/sparse" | "gemm/plain_f16" => tier == Tier::Matrix,
        _ => tier == Tier::Warpgroup || !family.contains("/hopper_"),
    }
}

/// To save time, an architecture whose compiler and tier another shares gets only the activations that it would choose.
fn activations_for(architecture: &str) -> Option<Activations> {
    match architecture {
        "sm_61" | "sm_70" | "sm_80" | "sm_89" | "sm_120" | "gfx1012" | "gfx1031" | "gfx1151" | "gfx1200" => {
            Some(Activations::Int8)
        }
        "gfx1150" => Some(Activations::F16),
        _ => None,
    }
}

/// Formats are unpacked by the same source everywhere, so one architecture of each tier stands for the others in that.
fn gets_every_format(architecture: &str) -> bool {
    ["sm_61", "sm_75", "sm_86", "sm_90", "gfx1030", "gfx1100", "gfx1201"].contains(&architecture)
}

/// Few variants, among which each family has every value of each of its constants. Each architecture gets others.
fn sample(variants: HashSet<Variant>, architecture: &str) -> HashSet<Variant> {
    let features = |variant: &Variant| {
        let counts = |(name, _): &&(&str, usize)| {
            let follows_format = name.contains("FORMAT") || name.starts_with("SLAB") || *name == "SHARED_BYTES";
            gets_every_format(architecture) && *name != "SHARED_BYTES" || !follows_format
        };
        let constants = variant.constants.iter().filter(counts).copied().chain([("", 0)]);
        Vec::from_iter(constants.map(|constant| (variant.family.name, constant)))
    };
    let mut variants = Vec::from_iter(variants);
    variants.sort_by_cached_key(Variant::to_string);
    fastrand::Rng::with_seed(architecture.bytes().fold(0, |seed, byte| 256 * seed + u64::from(byte)))
        .shuffle(&mut variants);
    let mut missing: HashSet<_> = variants.iter().flat_map(features).collect();
    let next = || {
        let gain = |variant: &&Variant| features(variant).iter().filter(|&feature| missing.contains(feature)).count();
        let best = variants.iter().max_by_key(gain).filter(|best| gain(best) > 0)?;
        features(best).iter().for_each(|feature| _ = missing.remove(feature));
        Some(best.clone())
    };
    std::iter::from_fn(next).collect()
}

/// `STRATA_ARCHITECTURES` replaces the list. With `STRATA_CASES`, those cases' variants replace the sample; empty, it is all.
fn listings(architectures: &str) -> impl Iterator<Item = (String, Listing)> {
    let architectures = std::env::var("STRATA_ARCHITECTURES").unwrap_or(architectures.into());
    architectures.split(',').map(String::from).collect::<Vec<_>>().into_iter().map(move |architecture| {
        let (toolchain, activations) =
            (Toolchain::new(&architecture, Tiers::All).unwrap(), activations_for(&architecture));
        let named = std::env::var("STRATA_CASES").ok();
        let cases = Vec::from_iter(named.iter().flat_map(|cases| cases.split_terminator(',')));
        let variants = variants_of(toolchain.tier, activations, &cases).unwrap();
        let variants = if named.is_some() { variants } else { sample(variants, &architecture) };
        let listing = compile(&toolchain, variants).unwrap();
        println!("{architecture}: {} variants", listing.kernels.len());
        let tier = toolchain.tier;
        for name in
            families().iter().filter(|name| cases.is_empty() && activations.is_none() && is_always_used(name, tier))
        {
            assert!(listing.kernels.iter().any(|kernel| family_of(&kernel.name) == name), "{name} was left out");
        }
        (architecture, listing)
    })
}

#[test]
fn a_sample_has_every_value_of_every_constant_in_under_half_of_the_variants() {
    let all = variants_of(Tier::Portable, None, &["large/project/", "model/granite/Q8_0/turn"]).unwrap();
    let values = |variants: &HashSet<Variant>| -> HashSet<_> {
        let of = |variant: &Variant| Vec::from_iter(variant.constants.iter().map(|&it| (variant.family.name, it)));
        variants.iter().flat_map(of).filter(|(_, (name, _))| *name != "SHARED_BYTES").collect()
    };
    let few = sample(all.clone(), "gfx1030");
    assert!(2 * few.len() < all.len(), "{} of {}", few.len(), all.len());
    assert_eq!(values(&few), values(&all));
}

#[test]
#[ignore = "needs NVRTC and nvdisasm"]
fn every_kernel_compiles_for_nvidia() {
    for (architecture, listing) in listings("sm_75,sm_86,sm_89,sm_90,sm_120") {
        assert!(listing.kernels.iter().all(|kernel| kernel.code.starts_with(b"\x7fELF")), "{architecture}");
        if architecture == "sm_90" {
            assert_copies_are_legal(&listing);
        }
        // Where ptxas cannot overlap matmuls it awaits each one, and only says so in its log.
        for kernel in listing.kernels.iter().filter(|kernel| kernel.name.starts_with("gemm/hopper_experts")) {
            let code = disassemble(&["nvdisasm", "-c"], kernel);
            let [waits, matmuls] = ["WARPGROUP.DEPBAR", "HGMMA"].map(|name| code.matches(name).count());
            assert!(4 * waits <= matmuls, "{} awaits {waits} of its {matmuls} matmuls", kernel.name);
        }
    }
}

/// `CUDA_PATH` must have an NVRTC 12. The oldest that Strata takes is the hardest test.
#[test]
#[ignore = "needs NVRTC 12"]
fn nvrtc_12_compiles_for_pascal_and_volta() {
    for (architecture, listing) in listings("sm_61,sm_70,sm_80") {
        assert!(listing.compiler.starts_with("NVRTC 12."), "{}", listing.compiler);
        assert!(listing.kernels.iter().all(|kernel| kernel.code.starts_with(b"\x7fELF")), "{architecture}");
    }
}

/// Hopper's best tier leaves long rows to the copy engine.
#[test]
#[ignore = "needs NVRTC and nvdisasm"]
fn every_kernel_compiles_its_copies_of_long_rows() {
    let cases = ["project/F32/decode", "project/F16/decode", "project/Q8_0/decode", "project/Q6_K/decode"];
    for architecture in ["sm_90", "sm_120"] {
        assert_copies_are_legal(&compile_for(architecture, Tiers::UpToMatrix, None, &cases).unwrap());
    }
}

/// A descriptor takes an even pair of registers: see `stream16`.
fn assert_copies_are_legal(listing: &Listing) {
    for kernel in listing.kernels.iter().filter(|kernel| kernel.name.starts_with("gemv")) {
        assert!(!disassemble(&["nvdisasm", "-c"], kernel).contains("desc[UR1]"), "{} is miscompiled", kernel.name);
    }
}

fn disassemble(command: &[&str], kernel: &CompiledKernel) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &kernel.code).unwrap();
    let output = Command::new(command[0]).args(&command[1..]).arg(file.path()).output().expect(command[0]);
    assert!(output.status.success(), "{} cannot read {}", command[0], kernel.name);
    String::from_utf8(output.stdout).unwrap()
}

/// What a kernel's multiplications must have become. `None` for the kernels that multiply no weights and no keys.
fn multiplier(kernel: &str, architecture: &str) -> Option<&'static str> {
    let mut words = kernel.split(' ');
    match words.next()? {
        "gemm/wmma" => Some("v_wmma_f32_16x16x16_f16"),
        "gemm/int8" | "gemm/int8_long" if architecture.starts_with("gfx12") => Some("v_wmma_i32_16x16x16_iu8"),
        "gemm/int8" | "gemm/int8_long" => Some("_dot4"),
        "gemm/dot" if kernel.contains("EXACT=0") => Some("_dot2"),
        "attention/flash" => Some("_dot2"),
        _ => {
            let bits: usize = words.find_map(|word| word.strip_prefix("FORMATS="))?.parse().unwrap();
            Format::ALL
                .iter()
                .any(|&format| format.is_quantized() && bits >> format as usize & 1 == 1)
                .then_some("_dot4")
        }
    }
}

/// The instructions of the innermost loop that has the most of `instruction`, in a listing by `llvm-objdump`.
fn hot_loop<'a>(listing: &'a str, instruction: &str) -> Option<Vec<&'a str>> {
    let parse = |line: &'a str| {
        let (text, comment) = line.split_once("// ")?;
        Some((i64::from_str_radix(comment.split_once(':')?.0, 16).ok()?, text.trim()))
    };
    let code: Vec<_> = listing.lines().filter_map(parse).collect();
    // A branch counts words from the next instruction, in 16 bits with a sign.
    let span_of = |&(address, text): &(i64, &str)| {
        let (name, words) = text.split_once(' ')?;
        let words = words.parse::<u16>().ok().filter(|_| name.contains("branch"))?.cast_signed();
        Some(address + 4 + 4 * i64::from(words)..=address)
    };
    let body = |span: &RangeInclusive<i64>| -> Vec<&'a str> {
        code.iter().filter(|(address, _)| span.contains(address)).map(|&(_, text)| text).collect()
    };
    let count = |span: &RangeInclusive<i64>| body(span).iter().filter(|text| text.contains(instruction)).count();
    let loops: Vec<_> = code.iter().filter_map(span_of).filter(|span| count(span) > 0).collect();
    let is_innermost = |outer: &&RangeInclusive<i64>| {
        !loops.iter().any(|inner| inner != *outer && outer.contains(inner.start()) && outer.contains(inner.end()))
    };
    loops.iter().filter(is_innermost).max_by_key(|span| count(span)).map(body)
}

/// Prints how much of each family's hot loops is products, or the multiply-adds that scale them.
#[test]
#[ignore = "needs hiprtc and llvm-objdump"]
fn every_kernel_compiles_for_amd() {
    for (architecture, listing) in listings("gfx1012,gfx1030,gfx1031,gfx1100,gfx1150,gfx1151,gfx1200,gfx1201") {
        let mut shares = BTreeMap::<_, Vec<usize>>::new();
        for kernel in &listing.kernels {
            let name = format!("{} on {architecture}", kernel.name);
            assert!(
                !kernel.usage.is_empty() && kernel.usage.iter().all(|usage| usage.spilled_bytes == 0),
                "{name} spills"
            );
            let Some(instruction) = multiplier(&kernel.name, &architecture) else { continue };
            let code = disassemble(&["llvm-objdump", "-d"], kernel);
            let hot = hot_loop(&code, instruction).unwrap_or_else(|| panic!("no loop of {name} has {instruction}"));
            let is_arithmetic = |text: &&&str| [instruction, "_fma", "_mul_f32"].iter().any(|part| text.contains(part));
            let share = 100 * hot.iter().filter(is_arithmetic).count() / hot.len();
            shares.entry((family_of(&kernel.name), instruction)).or_default().push(share);
        }
        for ((family, instruction), mut shares) in shares {
            shares.sort_unstable();
            let [least, median, most] = [0, shares.len() / 2, shares.len() - 1].map(|index| shares[index]);
            println!("{architecture}: {family} with {instruction}: {median}% arithmetic ({least} to {most})");
        }
    }
}

#[test]
#[ignore = "needs NVRTC and hiprtc"]
fn every_kernel_compiles_with_timing() {
    for architecture in ["sm_86", "gfx1030"] {
        let plain = Toolchain { cache: None, ..Toolchain::new(architecture, Tiers::All).unwrap() };
        let timed = Toolchain { timed: true, ..plain.clone() };
        assert_ne!(timed.build(&counter()).unwrap().code, plain.build(&counter()).unwrap().code);
        let variants = variants_of(timed.tier, Some(Activations::Int8), &["model/flash_next/Q8_0/turn"]).unwrap();
        let listing = compile(&timed, sample(variants, architecture)).unwrap();
        assert!(listing.kernels.iter().all(|kernel| kernel.code.starts_with(b"\x7fELF")), "{architecture}");
    }
}
