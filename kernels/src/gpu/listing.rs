//! Compiles kernels for an architecture that need not be here, and lists what each became.

use std::collections::HashSet;

use sha2::{Digest, Sha256};

use super::jit::{Cap, Toolchain, Usage, Variant};
use super::memory::Memory;
use super::ops::{Activations, Target};
use super::plan::Program;
use super::{Tier, Tiers};
use crate::backend::{Limits, Offload};
use crate::{Result, conformance};

/// The conformance cases whose kernels are every family, every format in the matmuls, and real heads' widths.
const EVERY_KERNEL: [&str; 7] = [
    "model/",
    "large/",
    "mix/int8",
    "project/mixed_formats",
    "attention/width128",
    "attention/width256",
    "attention/sparse/group12",
];

pub struct Listing {
    pub compiler: String,
    pub tier: &'static str,
    /// By name.
    pub kernels: Vec<CompiledKernel>,
}

/// One variant, which may have several entry points.
pub struct CompiledKernel {
    pub name: String,
    pub capped: bool,
    pub usage: Vec<Usage>,
    pub code: Vec<u8>,
}

impl CompiledKernel {
    pub fn code_hash(&self) -> String {
        Sha256::digest(&self.code)[..6].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

/// The kernels of the conformance cases with these prefixes, or of all families if there are none.
/// Without `activations`, those of both kinds.
pub fn compile_for(
    architecture: &str,
    allowed: Tiers,
    activations: Option<Activations>,
    prefixes: &[&str],
) -> Result<Listing> {
    let toolchain = Toolchain::new(architecture, allowed)?;
    compile(&toolchain, variants_of(toolchain.tier, activations, prefixes)?)
}

pub(super) fn variants_of(tier: Tier, activations: Option<Activations>, prefixes: &[&str]) -> Result<HashSet<Variant>> {
    let prefixes = if prefixes.is_empty() { &EVERY_KERNEL } else { prefixes };
    let kinds = activations.map_or(vec![Activations::Int8, Activations::F16], |kind| vec![kind]);
    // Tiles come with int8, whatever the size, so that both kinds of GEMV are listed.
    let usual = Target::new(tier, 32);
    let target = |activations| match activations {
        Activations::Int8 => Target { activations, least_tile_products: 0, ..usual },
        Activations::F16 => usual,
    };
    let targets: Vec<_> = kinds.into_iter().map(target).collect();
    let mut variants = HashSet::<Variant>::new();
    for case in conformance::cases().iter().filter(|case| prefixes.iter().any(|prefix| case.name.starts_with(prefix))) {
        let (network, limits) = conformance::example(&case.name);
        // Large enough for the wide tiles, and with the expert cache's kernels.
        let offload = Offload { guesses: true, ..Offload::default() };
        let limits = Limits { chunk: 8192, context: 32768, offload: Some(offload), ..limits };
        let spilling = case.name.contains("attention/sparse").then_some(Limits { resident_pages: Some(1), ..limits });
        for limits in spilling.into_iter().chain([limits]) {
            for &target in &targets {
                let program = || Program::new(network.clone(), limits, target, Memory::default());
                variants.extend(program().dry_run()?.into_iter().chain(program().variants_by_size()?));
            }
        }
    }
    Ok(variants)
}

pub(super) fn compile(toolchain: &Toolchain, variants: HashSet<Variant>) -> Result<Listing> {
    let built = toolchain.build_all(variants)?.into_iter();
    let mut kernels: Vec<_> = built
        .map(|(variant, built)| CompiledKernel {
            name: variant.to_string(),
            capped: built.cap == Cap::Capped,
            usage: built.usage,
            code: built.code,
        })
        .collect();
    kernels.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Listing { compiler: toolchain.compiler.name(), tier: toolchain.tier.name(), kernels })
}
