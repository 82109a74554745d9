//! Tests of the engine as a whole.

mod chat;
#[cfg(target_os = "linux")]
mod doctor;
mod models;
mod profile;
mod serving;
