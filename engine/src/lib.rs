//! The Strata engine. Its stable interfaces are the `strata` command and its HTTP routes.

mod api;
#[doc(hidden)]
pub mod chat;
mod commands;
#[doc(hidden)]
pub mod hub;
#[doc(hidden)]
pub mod images;
#[doc(hidden)]
pub mod load;
mod log;
#[doc(hidden)]
pub mod models;
#[doc(hidden)]
pub mod profile;
mod progress;
#[doc(hidden)]
pub mod session;
#[doc(hidden)]
pub mod settings;
#[doc(hidden)]
pub mod synth;
mod timing;
#[doc(hidden)]
pub mod weights;

#[doc(hidden)]
pub use commands::main;

/// Internal: what `strata --version` prints after its name.
#[doc(hidden)]
pub const VERSION: &str =
    concat!(env!("CARGO_PKG_VERSION"), " (commit ", env!("STRATA_COMMIT"), ", ", env!("STRATA_RUSTC"), ")");
