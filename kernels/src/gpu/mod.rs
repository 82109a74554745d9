//! The GPU back end, written once over a small driver seam. `docs/gpu.md` explains how its kernels work.

mod abi;
mod cache;
mod compile;
mod driver;
mod lower;
mod memory;
mod queue;
mod runner;
#[cfg(test)]
mod tests;
mod upload;

use std::sync::Arc;

use compile::{Nvrtc, Toolchain};
use driver::Driver;
use lower::Program;

use crate::backend::{Backend, Description, Device, Footprint, Ledger, Limits};
use crate::network::Network;
use crate::{Error, Result};

const CONTEXT_BYTES: usize = 160 << 20;
const CONTEXT_BYTES_PER_PROCESSOR: usize = 7 << 19;
/// Kernels and graphs.
const CODE_BYTES: usize = 96 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Cuda,
    Hip,
}

/// Which instructions the kernels may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// Packed dot products, on every card.
    Portable,
    /// Matrix units and asynchronous copies.
    Matrix,
}

impl Tier {
    pub fn name(self) -> &'static str {
        match self {
            Tier::Portable => "portable",
            Tier::Matrix => "matrix",
        }
    }

    /// The shared memory that a block can have on every card of the tier.
    fn shared_bytes(self) -> usize {
        match self {
            Tier::Portable => 64 << 10,
            Tier::Matrix => 99 << 10,
        }
    }
}

/// Opens a new handle to a card, which frees what was allocated through it when it is dropped.
type Connect = Box<dyn Fn() -> Result<Arc<dyn Driver>> + Send + Sync>;

/// One card with a compiler for it.
pub struct Gpu {
    connect: Connect,
    /// Keeps the card's context alive between loads.
    driver: Arc<dyn Driver>,
    toolchain: Arc<Toolchain>,
    description: Description,
    separate_allocations: bool,
}

impl Gpu {
    /// With the best tier that the card has.
    pub fn open(vendor: Vendor, index: usize) -> Result<Gpu> {
        Gpu::open_tier(vendor, index, Tier::Matrix)
    }

    /// With no better tier than `most`.
    pub fn open_tier(vendor: Vendor, index: usize, most: Tier) -> Result<Gpu> {
        match vendor {
            Vendor::Cuda => {
                let connect: Connect = Box::new(move || Ok(Arc::new(driver::cuda::Cuda::open(index)?)));
                Gpu::new("cuda", connect, || Ok(Box::new(Nvrtc::load()?)), most)
            }
            Vendor::Hip => Err(Error::NoDevice("this build has no HIP back end".into())),
        }
    }

    fn new(
        backend: &'static str,
        connect: Connect,
        compiler: impl FnOnce() -> Result<Box<dyn compile::Compiler>>,
        most: Tier,
    ) -> Result<Gpu> {
        let driver = connect()?;
        let (card, compiler) = (driver.card(), compiler()?);
        let tier = if card.has_matrix_tier { most } else { Tier::Portable };
        let free = driver.free_bytes()?;
        // What is not free bounds the context, whose size grows with the threads that the card can hold.
        let context = (driver.total_bytes()? - free).min(CONTEXT_BYTES + card.processors * CONTEXT_BYTES_PER_PROCESSOR);
        let description = Description {
            backend,
            name: format!("{} ({})", card.name, card.architecture),
            kernels: tier.name().into(),
            compiler: Some(compiler.name()),
            free_vram: Some(free),
            driver_vram: context + CODE_BYTES,
            architecture: Some(card.architecture.clone()),
        };
        let toolchain =
            Toolchain { compiler, architecture: card.architecture.clone(), tier, cache: Toolchain::default_cache() };
        Ok(Gpu { connect, driver, toolchain: Arc::new(toolchain), description, separate_allocations: false })
    }

    fn program(&self, network: Network, limits: Limits) -> Program {
        Program::new(network, limits, self.toolchain.tier, self.driver.card().processors, self.separate_allocations)
    }
}

impl Device for Gpu {
    fn description(&self) -> &Description {
        &self.description
    }

    fn footprint(&self, network: &Network, limits: &Limits) -> Result<Footprint> {
        network.validate(limits)?;
        let mut program = self.program(network.clone(), *limits);
        program.survey()?;
        Ok(program.footprint())
    }

    fn load(&self, network: Network, limits: Limits) -> Result<Box<dyn Backend>> {
        let ledger = Ledger::new(&network, limits)?;
        let runner =
            runner::Runner::load((self.connect)()?, self.toolchain.clone(), self.program(network, limits), ledger)?;
        Ok(Box::new(runner))
    }
}
