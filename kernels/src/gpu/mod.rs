//! The GPU back end, written once over a small driver seam. Imports run one way: `run`, `offload`, `plan`, `ops`, `jit`,
//! `driver`. `docs/architecture.md` has the map.

mod abi;
mod activations;
mod amd;
mod bandwidth;
mod driver;
mod inventory;
mod jit;
mod listing;
mod memory;
mod offload;
mod ops;
mod pinned;
mod plan;
mod register_caps;
mod run;
mod system;
#[cfg(test)]
mod tests;
mod tier;
mod upload;

use std::sync::Arc;

pub use driver::SmBudget;
pub use inventory::{FoundCard, cards_of, cuda_bus_address, inventory};
pub use jit::Usage;
pub use listing::{CompiledKernel, Listing, compile_for};
pub use offload::{Balance, PrefetchBudget, Residents};
pub use ops::Activations;
pub use system::{cache_folder, has_windows_driver, nvrtc_folder};
pub use tier::{Tier, Tiers};

use driver::deadline::{PATIENCE, WithDeadlines, exit_process};
use driver::{Card, Driver};
use jit::Toolchain;
use memory::Memory;
use ops::Target;
use plan::Program;
use run::{Runner, Sizes};

use crate::backend::{Backend, Bandwidths, CallValidator, Description, Device, Footprint, Limits};
use crate::network::Network;
use crate::{Error, Result};

const CONTEXT_BYTES: usize = 160 << 20;
const CONTEXT_BYTES_PER_SM: usize = 7 << 19;
/// Kernels and graphs.
const CODE_BYTES: usize = 96 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Cuda,
    Hip,
}

impl Vendor {
    /// As `--backend` spells it.
    pub fn backend(self) -> &'static str {
        if self == Vendor::Cuda { "cuda" } else { "hip" }
    }

    pub fn count(self) -> Result<usize> {
        if self == Vendor::Cuda { driver::cuda::Cuda::count() } else { amd::count() }
    }

    fn connect(self, index: usize, sm_budget: Option<SmBudget>) -> Result<Arc<dyn Driver>> {
        match (self, sm_budget) {
            (Vendor::Cuda, _) => Ok(Arc::new(driver::cuda::Cuda::open(index, sm_budget)?)),
            (Vendor::Hip, None) => amd::connect(index),
            (Vendor::Hip, Some(_)) => {
                amd::connect(index).and(Err(Error::Unsupported("--sm-budget needs an NVIDIA card".into())))
            }
        }
    }
}

/// What a user can choose about a card.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The card gets its best tier among these.
    pub tiers: Tiers,
    pub sm_budget: Option<SmBudget>,
    /// `None` takes what is faster on this card.
    pub activations: Option<Activations>,
    /// Unquantized hyper-connections are held as Q8_0.
    pub quantizes_hyper_connections: bool,
}

impl Options {
    /// With the whole card, and weights as their file has them.
    pub fn new(tiers: Tiers, activations: Activations) -> Options {
        Options { tiers, sm_budget: None, activations: Some(activations), quantizes_hyper_connections: false }
    }
}

/// Opens a new handle to a card, which frees what was allocated through it when it is dropped.
type Connect = Arc<dyn Fn() -> Result<Arc<dyn Driver>> + Send + Sync>;

/// One card with a compiler for it.
#[derive(Clone)]
pub struct Gpu {
    connect: Connect,
    /// Keeps the card's context alive between loads.
    #[cfg_attr(not(test), expect(dead_code, reason = "it is only held"))]
    driver: Arc<dyn Driver>,
    toolchain: Toolchain,
    target: Target,
    description: Description,
    separate_allocations: bool,
    sizes: Sizes,
}

impl Gpu {
    pub fn open(vendor: Vendor, index: usize, options: Options) -> Result<Gpu> {
        let connect = Arc::new(move || vendor.connect(index, options.sm_budget));
        let mut gpu = Gpu::new(vendor.backend(), connect, |card| Toolchain::for_card(card, options.tiers))?;
        gpu.description.cards = vec![index];
        gpu.target.quantizes_hyper_connections = options.quantizes_hyper_connections;
        let activations = options.activations.map_or_else(|| activations::fastest(&gpu), Ok)?;
        Ok(gpu.with_activations(activations))
    }

    fn with_activations(mut self, activations: Activations) -> Gpu {
        (self.target.activations, self.description.prompt_activations) = (activations, Some(activations.name()));
        self
    }

    fn new(backend: &'static str, connect: Connect, toolchain: impl FnOnce(&Card) -> Result<Toolchain>) -> Result<Gpu> {
        let connect: Connect = Arc::new(move || Ok(Arc::new(WithDeadlines::new(connect()?, PATIENCE, exit_process)?)));
        let driver = connect()?;
        let card = driver.card();
        let toolchain = toolchain(card)?;
        let (free, target) = (driver.free_bytes()?, Target::new(toolchain.tier, card.sm_count));
        // What is not free bounds the context, whose size grows with the threads that the card can hold.
        let context = (driver.total_bytes()? - free).min(CONTEXT_BYTES + card.whole_sm_count * CONTEXT_BYTES_PER_SM);
        let description = Description {
            backend,
            cards: vec![0],
            name: format!("{} ({})", card.name, card.architecture),
            kernels: toolchain.tier.name().into(),
            compiler: Some(toolchain.compiler.name()),
            free_vram: Some(free),
            driver_vram: context + CODE_BYTES,
            unified_memory: card.unified_memory,
            architecture: Some(card.architecture.clone()),
            sm_count: Some(card.sm_count),
            prompt_activations: Some(target.activations.name()),
        };
        Ok(Gpu {
            connect,
            driver,
            toolchain,
            target,
            description,
            separate_allocations: false,
            sizes: Sizes::default(),
        })
    }

    fn program(&self, network: Network, limits: Limits) -> Program {
        Program::new(network, limits, self.target, Memory::new(self.separate_allocations))
    }
}

impl Device for Gpu {
    fn description(&self) -> &Description {
        &self.description
    }

    fn footprint(&self, network: &Network, limits: &Limits) -> Result<Footprint> {
        limits.validate(network)?;
        Ok(run::footprint(&mut self.program(network.clone(), *limits))?.0)
    }

    fn bandwidths(&self) -> Result<Option<Bandwidths>> {
        bandwidth::measure(&*(self.connect)()?).map(Some)
    }

    fn usual_link_rate(&self) -> Result<Option<f64>> {
        let measure = || Ok(bandwidth::measure(&*(self.connect)()?)?.link.to_le_bytes().to_vec());
        let card = format!("{} {:?}", self.description.name, self.description.cards);
        Ok(self.toolchain.remembered("link", &card, measure)?.try_into().ok().map(f64::from_le_bytes))
    }

    fn load(&self, network: Network, limits: Limits) -> Result<Box<dyn Backend>> {
        let validator = CallValidator::new(&network, limits)?;
        let toolchain = register_caps::tuned(self, &network)?;
        let program = self.program(network.clone(), limits);
        let variants = || self.program(network, limits).variants_by_size();
        Ok(Box::new(Runner::load((self.connect)()?, toolchain, program, variants, validator, self.sizes)?))
    }
}
