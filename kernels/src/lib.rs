//! Arithmetic of the Strata engine. Internal to Strata: nothing here is a stable interface.
//!
//! The engine describes a model as a [`network::Network`], and a [`backend::Device`] loads it and runs it.
#![doc(hidden)]

pub mod backend;
pub mod conformance;
pub mod cpu;
mod error;
pub mod gpu;
pub mod network;
pub mod quant;
pub mod reference;

pub use error::{Error, Result};
