//! The GGUF container.

mod read;
pub mod shards;
mod write;

use strata_kernels::quant::Format;

pub use write::{write, write_if};

const MAGIC: &[u8; 4] = b"GGUF";
const DEFAULT_ALIGNMENT: usize = 32;
const STRING_TYPE: u32 = 8;
const ARRAY_TYPE: u32 = 9;

/// ggml's label for a file that is mostly of one format.
pub fn file_type(format: Format) -> u32 {
    match format {
        Format::F16 => 1,
        Format::Q4_0 => 2,
        Format::Q8_0 => 7,
        Format::BF16 => 32,
        _ => 0,
    }
}

/// Whether a name is that of a GGUF model, and not of the vision, draft and calibration files that are published beside
/// a model.
pub fn is_model_file(file_name: &str) -> bool {
    let name = file_name.to_ascii_lowercase();
    name.ends_with(".gguf") && !is_encoder_file(&name) && !is_draft_file(&name) && !name.starts_with("imatrix")
}

pub fn is_encoder_file(file_name: &str) -> bool {
    let name = file_name.to_ascii_lowercase();
    name.ends_with(".gguf") && name.contains("mmproj")
}

/// Sorts a model's encoders by their names: first the precision that they were trained in, and last the quantized ones.
pub fn encoder_rank(file_name: &str) -> usize {
    let (name, types) = (file_name.to_ascii_uppercase(), ["BF16", "F16", "F32"]);
    types.iter().position(|kind| name.contains(kind)).unwrap_or(types.len())
}

/// Where the encoder of the model at `path` is written.
pub fn encoder_beside(path: &std::path::Path) -> std::path::PathBuf {
    path.with_file_name(format!("mmproj-{}.gguf", path.file_stem().unwrap_or_default().to_string_lossy()))
}

pub fn is_draft_file(file_name: &str) -> bool {
    let name = file_name.to_ascii_lowercase();
    name.ends_with(".gguf") && name.starts_with("mtp-")
}
