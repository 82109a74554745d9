//! The Strata engine. Its stable interfaces are the `strata` command and its HTTP routes.

mod commands;
#[doc(hidden)]
pub mod memory;
#[doc(hidden)]
pub mod model;
#[doc(hidden)]
pub mod session;
#[doc(hidden)]
pub mod settings;
#[doc(hidden)]
pub mod weights;

#[doc(hidden)]
pub use commands::main;
