//! From a kernel family and its constants to machine code, through a cache on disk.

mod cache;
mod nvrtc;
mod source;

use std::collections::HashSet;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Mutex;
use std::thread;

pub use nvrtc::Nvrtc;
pub use source::{Entry, Family, Variant};

use super::Tier;
use crate::Result;

pub trait Compiler: Send + Sync {
    /// With its version, which is part of the cache's keys.
    fn name(&self) -> String;

    /// The header that hides this compiler's platform.
    fn platform(&self) -> &'static str;

    fn compile(&self, variant: &Variant, source: &str, architecture: &str) -> Result<Vec<u8>>;
}

/// Compiles for one architecture and tier. Needs no card.
pub struct Toolchain {
    pub compiler: Box<dyn Compiler>,
    pub architecture: String,
    pub tier: Tier,
    /// `None` compiles every time.
    pub cache: Option<PathBuf>,
}

impl Toolchain {
    /// `STRATA_CACHE` replaces the system's folder for caches, as it does for models.
    pub fn default_cache() -> Option<PathBuf> {
        let root =
            std::env::var_os("STRATA_CACHE").map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("strata")));
        Some(root?.join("kernels"))
    }

    pub fn build(&self, variant: &Variant) -> Result<Vec<u8>> {
        let source = variant.source(self.compiler.platform(), self.tier);
        let compile = || self.compiler.compile(variant, &source, &self.architecture);
        let Some(folder) = &self.cache else { return compile() };
        cache::get_or_insert(
            folder,
            variant.family.name,
            &[&self.compiler.name(), &self.architecture, &source],
            compile,
        )
    }

    /// Builds on every core.
    pub fn build_all(&self, variants: HashSet<Variant>) -> Result<Vec<(Variant, Vec<u8>)>> {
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
