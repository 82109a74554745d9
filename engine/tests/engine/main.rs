//! Tests of the engine as a whole.

#[cfg(target_os = "linux")]
mod doctor;
mod models;
mod serving;
