//! `strata convert`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use indicatif::DecimalBytes;
use strata_kernels::quant::Format;

use crate::load;
use crate::models::convert::{Conversion, write_encoder};
use crate::settings::DEFAULT_MODEL;
use crate::weights::gguf;

#[derive(clap::Args)]
pub struct Arguments {
    /// GGUF file, model folder or Hugging Face id
    #[arg(long, short, env = "STRATA_MODEL", default_value = DEFAULT_MODEL)]
    model: String,

    /// The GGUF file to write [default: MODEL-TYPE.gguf, unless that exists]
    #[arg(long, short, visible_alias = "out", value_name = "FILE")]
    output: Option<PathBuf>,

    /// F32, F16, BF16, Q8_0 or Q4_0 [default: Q8_0 from safetensors; a GGUF keeps its types]
    #[arg(long = "type", value_name = "TYPE", value_parser = encodable)]
    format: Option<Format>,

    /// Keep only the first N layers
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
}

fn encodable(name: &str) -> Result<Format, String> {
    Format::from_name(name).filter(|format| Format::ENCODABLE.contains(format)).ok_or_else(|| {
        let names: Vec<_> = Format::ENCODABLE.iter().map(|format| format.name()).collect();
        format!("convert writes {}; llama-quantize makes the other types", names.join(", "))
    })
}

pub fn run(arguments: Arguments) -> Result<()> {
    let weights = load::open_original_weights(&arguments.model)?;
    let format = arguments.format.or(weights.path().is_dir().then_some(Format::Q8_0));
    let is_named = arguments.output.is_some();
    let output = arguments.output.unwrap_or_else(|| {
        let name = weights.name().rsplit('/').next().unwrap_or_default().replace(':', "-");
        let layers = arguments.layers.map_or(String::new(), |layers| format!("-{layers}-layers"));
        format!("{name}{layers}{}.gguf", format.map_or(String::new(), |format| format!("-{format}"))).into()
    });
    let may_write = || {
        let is_free = is_named || output.symlink_metadata().is_err();
        ensure!(is_free, "{} exists already; give --output, with this name to replace it", output.display());
        Ok(())
    };
    let bytes = Conversion { format, layers: arguments.layers }.write_if(&weights, &output, may_write)?;
    println!("wrote {} ({})", output.display(), DecimalBytes(bytes));
    // No flag names this file, so one that exists is never replaced.
    let mmproj = gguf::encoder_beside(&output);
    if mmproj.symlink_metadata().is_ok() {
        tracing::info!("{} exists already, and stays as it is", mmproj.display());
    } else if let Some(bytes) = write_encoder(&weights, &mmproj)? {
        println!("wrote {} ({})", mmproj.display(), DecimalBytes(bytes));
    }
    Ok(())
}
