//! One launcher for each family of kernels. A launcher is a function that describes an operation's launches to a
//! [`Builder`]: it chooses tiles, asks for memory and fills in argument structs, but runs nothing.

pub mod attention;
mod builder;
pub mod delta;
pub mod dense;
pub mod embed;
pub mod encoder;
pub mod gemm;
pub mod gemv;
mod history;
pub mod hyper_connection;
pub mod inputs;
pub mod join;
pub mod moe;
pub mod ngram;
mod resources;
mod row_args;
pub mod rows;
pub mod sample;
mod step;
mod target;

pub use builder::{Builder, Lifetime, Pass, Piece};
pub use resources::{BorrowedScratch, Resources, exact_format};
pub use row_args::{Combine, Prologue};
pub use step::{Label, Launch, Step, Wait};
pub use target::{Activations, Target, format_bits};
