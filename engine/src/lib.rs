//! The Strata engine. Its stable interfaces are the `strata` command and its HTTP routes.

mod commands;
#[doc(hidden)]
pub mod session;
#[doc(hidden)]
pub mod settings;

#[doc(hidden)]
pub use commands::main;
