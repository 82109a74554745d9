//! From a kernel family and its constants to machine code, through a cache on disk.

mod disk_cache;
mod formats;
pub mod grids;
mod headers;
mod rtc;
mod source;
mod usage;

use std::collections::{HashMap, HashSet};
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;

pub use formats::has_table;
use rtc::Rtc;
use source::Target;
pub(super) use source::family;
pub use source::{Entry, Family, Source, Variant};
pub use usage::Usage;

use super::driver::Card;
use super::{Tier, Tiers, Vendor, system};
use crate::Result;
use crate::quant::Format;

pub trait Compiler: Send + Sync {
    /// With its version, which is part of the cache's keys.
    fn name(&self) -> String;

    /// The path in `cuda/` of the header that hides this compiler's platform.
    fn platform(&self) -> &'static str;

    /// The code and the log.
    fn compile(&self, variant: &Variant, source: &Source, architecture: &str) -> Result<(Vec<u8>, String)>;
}

/// Whether a kernel is held to as few registers as let its stated number of blocks share an SM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cap {
    Capped,
    Uncapped,
}

pub struct Built {
    pub code: Vec<u8>,
    pub cap: Cap,
    pub usage: Vec<Usage>,
}

impl Built {
    pub fn spilled_bytes(&self) -> usize {
        self.usage.iter().map(|usage| usage.spilled_bytes).sum()
    }
}

/// Compiles for one architecture and tier. Needs no card.
#[derive(Clone)]
pub struct Toolchain {
    pub compiler: Arc<dyn Compiler>,
    pub architecture: String,
    pub tier: Tier,
    /// `None` compiles every time.
    pub cache: Option<PathBuf>,
    /// The caps were measured with NVRTC. With another compiler, each must earn its place.
    pub doubts_caps: bool,
    /// For the GEMMs of a prompt's experts, by format.
    pub chosen_caps: HashMap<Format, Cap>,
    /// Every kernel's arguments are followed, at the next multiple of 8 bytes, by a pointer to two `u64`. The kernel
    /// stores its start in the first and raises the second to its end, both in nanoseconds.
    pub timed: bool,
}

impl Toolchain {
    /// The vendor's compiler, with the architecture's best tier among those allowed.
    pub fn new(architecture: &str, allowed: Tiers) -> Result<Toolchain> {
        Toolchain::for_driver(architecture, None, allowed)
    }

    /// The same with a compiler whose code the card's driver loads.
    pub fn for_card(card: &Card, allowed: Tiers) -> Result<Toolchain> {
        Toolchain::for_driver(&card.architecture, card.cuda_major, allowed)
    }

    fn for_driver(architecture: &str, cuda_major: Option<i32>, allowed: Tiers) -> Result<Toolchain> {
        let (vendor, best) = Tier::of(architecture)?;
        let compiler = if vendor == Vendor::Cuda { Rtc::nvrtc(architecture, cuda_major) } else { Rtc::hiprtc() };
        let toolchain = Toolchain::with(Arc::new(compiler?), architecture, best.within(allowed));
        Ok(Toolchain { doubts_caps: vendor == Vendor::Hip, ..toolchain })
    }

    pub fn with(compiler: Arc<dyn Compiler>, architecture: &str, tier: Tier) -> Toolchain {
        let (architecture, cache) = (architecture.into(), system::cache_folder().map(|root| root.join("kernels")));
        Toolchain { compiler, architecture, tier, cache, doubts_caps: false, chosen_caps: HashMap::new(), timed: false }
    }

    /// What `make` gave for this compiler, architecture and `inputs`, now or on an earlier start.
    pub fn remembered(&self, name: &str, inputs: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let Some(folder) = &self.cache else { return make() };
        disk_cache::get_or_insert(folder, name, &[&self.compiler.name(), &self.architecture, inputs], make)
    }

    /// With the cap that was chosen for it; else capped, unless that is in doubt and spills more.
    pub fn build(&self, variant: &Variant) -> Result<Built> {
        if let Some(&cap) = variant.expert_format().and_then(|format| self.chosen_caps.get(&format)) {
            return self.build_with(variant, cap);
        }
        let capped = self.build_with(variant, Cap::Capped)?;
        if !self.doubts_caps || capped.spilled_bytes() == 0 {
            return Ok(capped);
        }
        let uncapped = self.build_with(variant, Cap::Uncapped)?;
        Ok(if uncapped.spilled_bytes() < capped.spilled_bytes() { uncapped } else { capped })
    }

    pub fn source(&self, variant: &Variant, cap: Cap) -> Result<Source> {
        variant.source(Target { platform: self.compiler.platform(), tier: self.tier, cap, timed: self.timed })
    }

    pub fn build_with(&self, variant: &Variant, cap: Cap) -> Result<Built> {
        let source = self.source(variant, cap)?;
        // An entry is the log, a NUL, and the code.
        let entry = self.remembered(&variant.family.name.replace('/', "-"), &source.to_string(), || {
            // NVIDIA's name for a target with instructions that later cards lack.
            let for_hopper = source.headers.contains_key("platform/hopper.cuh");
            let target = self.architecture.clone() + if for_hopper { "a" } else { "" };
            let (code, log) = self.compiler.compile(variant, &source, &target)?;
            Ok([log.as_bytes(), &[0], &code].concat())
        })?;
        let end = entry.iter().position(|&byte| byte == 0).expect("the cache has checked the entry's digest");
        Ok(Built { code: entry[end + 1..].to_vec(), cap, usage: usage::read(&String::from_utf8_lossy(&entry[..end])) })
    }

    /// Builds on every core.
    pub fn build_all(&self, variants: HashSet<Variant>) -> Result<Vec<(Variant, Built)>> {
        let threads = thread::available_parallelism().map_or(1, NonZero::get).min(variants.len());
        let waiting = Mutex::new(variants.into_iter());
        let next = || waiting.lock().expect("taking a variant cannot panic").next();
        let work =
            || std::iter::from_fn(next).map(|variant| Ok((variant.clone(), self.build(&variant)?))).collect::<Vec<_>>();
        thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
            workers.into_iter().flat_map(|worker| worker.join().expect("a compiler thread panicked")).collect()
        })
    }
}
