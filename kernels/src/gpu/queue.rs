//! Where lowered launches go: to a survey, which only notes the variants, or to the card.

use std::collections::{HashMap, HashSet};
use std::ffi::c_void;
use std::sync::Arc;

use super::compile::{Toolchain, Variant};
use super::driver::{Driver, Function, Shape};
use crate::Result;

pub trait Queue {
    /// Launches the variant's `entry`-th kernel.
    ///
    /// # Safety
    /// As for [`Driver::launch`].
    unsafe fn launch(&mut self, variant: Variant, entry: usize, shape: Shape, arguments: *const c_void) -> Result<()>;
}

impl Queue for HashSet<Variant> {
    unsafe fn launch(&mut self, variant: Variant, _: usize, _: Shape, _: *const c_void) -> Result<()> {
        self.insert(variant);
        Ok(())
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
        for (variant, code) in kernels.toolchain.build_all(variants)? {
            kernels.add(variant, &code)?;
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
            self.add(variant.clone(), &self.toolchain.build(&variant)?)?;
        }
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.driver.launch(self.functions[&variant][entry], shape, arguments) }
    }
}
