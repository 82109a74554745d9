//! Where lowered launches go: to a survey, which only notes the variants, or to the card.

use std::collections::{HashMap, HashSet};
use std::ffi::c_void;
use std::sync::Arc;

use super::driver::{Driver, Function, Shape};
use super::jit::{Toolchain, Variant};
use super::offload::ExpertCache;
use crate::Result;

/// A point in a step at which the expert cache acts, with the number of its layer.
#[derive(Clone, Copy, Debug)]
pub enum Stop {
    /// The launches so far put the routing in the mailbox. In decode, the next reads the experts.
    Routed(usize),
    /// They have put a chunk's rows for the CPU there too, and the next reads the experts.
    Given(usize),
    /// No later launch of this chunk reads the layer's experts.
    Multiplied(usize),
}

pub trait Queue {
    /// Launches the variant's `entry`-th kernel.
    ///
    /// # Safety
    /// As for [`Driver::launch`].
    unsafe fn launch(&mut self, variant: Variant, entry: usize, shape: Shape, arguments: *const c_void) -> Result<()>;

    fn stop(&mut self, _stop: Stop) -> Result<()> {
        Ok(())
    }

    /// How many of a chunk's rows the CPU takes in the layer that was last routed.
    fn cpu_rows(&self) -> usize {
        0
    }
}

impl Queue for HashSet<Variant> {
    unsafe fn launch(&mut self, variant: Variant, _: usize, _: Shape, _: *const c_void) -> Result<()> {
        self.insert(variant);
        Ok(())
    }

    fn cpu_rows(&self) -> usize {
        1
    }
}

/// The kernels that are loaded on a card.
pub struct Kernels {
    driver: Arc<dyn Driver>,
    toolchain: Arc<Toolchain>,
    functions: HashMap<Variant, Vec<Function>>,
}

impl Kernels {
    pub fn load(driver: Arc<dyn Driver>, toolchain: Arc<Toolchain>, variants: HashSet<Variant>) -> Result<Kernels> {
        let mut kernels = Kernels { driver, toolchain, functions: HashMap::new() };
        for (variant, built) in kernels.toolchain.build_all(variants)? {
            kernels.add(variant, &built.code)?;
        }
        Ok(kernels)
    }

    fn add(&mut self, variant: Variant, code: &[u8]) -> Result<()> {
        let module = self.driver.load_module(code)?;
        let functions = variant.family.entries.iter().map(|entry| self.driver.function(module, entry.name));
        self.functions.insert(variant, functions.collect::<Result<_>>()?);
        Ok(())
    }
}

impl Queue for Kernels {
    unsafe fn launch(&mut self, variant: Variant, entry: usize, shape: Shape, arguments: *const c_void) -> Result<()> {
        // The survey tries a few lengths of prompt; another may choose a tile that none of those did.
        if !self.functions.contains_key(&variant) {
            self.add(variant.clone(), &self.toolchain.build(&variant)?.code)?;
        }
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.driver.launch(self.functions[&variant][entry], shape, arguments) }
    }
}

/// Lets through a decode step's launches after `wanted` stops and before the next.
pub struct Segment<'a> {
    kernels: &'a mut Kernels,
    wanted: usize,
    stops: usize,
}

impl Segment<'_> {
    pub fn new(kernels: &mut Kernels, wanted: usize) -> Segment<'_> {
        Segment { kernels, wanted, stops: 0 }
    }
}

impl Queue for Segment<'_> {
    unsafe fn launch(&mut self, variant: Variant, entry: usize, shape: Shape, arguments: *const c_void) -> Result<()> {
        if self.stops != self.wanted {
            return Ok(());
        }
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.kernels.launch(variant, entry, shape, arguments) }
    }

    fn stop(&mut self, _: Stop) -> Result<()> {
        self.stops += 1;
        Ok(())
    }
}

/// Runs a prompt chunk of `tokens`, and lets the cache act at its stops.
pub struct CachedChunk<'a> {
    pub kernels: &'a mut Kernels,
    pub cache: &'a mut ExpertCache,
    pub tokens: usize,
}

impl Queue for CachedChunk<'_> {
    unsafe fn launch(&mut self, variant: Variant, entry: usize, shape: Shape, arguments: *const c_void) -> Result<()> {
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.kernels.launch(variant, entry, shape, arguments) }
    }

    fn stop(&mut self, stop: Stop) -> Result<()> {
        match stop {
            Stop::Routed(layer) => self.cache.divide_layer(layer, self.tokens),
            Stop::Given(layer) => self.cache.supply_layer(layer, self.tokens),
            Stop::Multiplied(layer) => self.cache.leave_layer(layer, self.tokens),
        }
    }

    fn cpu_rows(&self) -> usize {
        self.cache.cpu_rows()
    }
}
