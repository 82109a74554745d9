//! The GGUF container.

mod read;
pub mod shards;
mod write;

pub use write::{write, write_if};

const MAGIC: &[u8; 4] = b"GGUF";
const DEFAULT_ALIGNMENT: usize = 32;
const STRING_TYPE: u32 = 8;
const ARRAY_TYPE: u32 = 9;
