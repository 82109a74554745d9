//! Tests of the engine as a whole.

mod models;
mod serving;
