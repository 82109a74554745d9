//! `strata bench --kernel`.

use std::io::Write;

use anyhow::Result;
use serde_json::json;

use super::workload::token_count;
use crate::load;
use crate::settings::Settings;
use crate::timing::{ExpertLayer, FormatPair, LayerShape, LayerTiming};

#[derive(clap::Args)]
#[group(id = "kernel_arguments")]
#[command(about = None, long_about = None)]
pub struct Arguments {
    /// Time one expert layer in Flash-Next's shape instead; needs no model
    #[arg(long, conflicts_with_all = ["prompts", "decode", "runs"])]
    pub kernel: bool,

    /// With --kernel: tokens in a chunk
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "2048,3584,8192", requires = "kernel")]
    #[arg(value_parser = token_count)]
    chunks: Vec<usize>,

    /// With --kernel: the formats of gate and up over down
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = FormatPair::PUBLISHED, requires = "kernel")]
    only: Vec<FormatPair>,
}

/// With `json`, prints a line for the device and then one for each timing, as soon as it is known.
pub fn run(arguments: &Arguments, json: bool, settings: &Settings) -> Result<()> {
    let device = load::open_device(settings)?;
    let (about, mut out) = (device.description(), std::io::stdout());
    tracing::info!("device: {} ({}, {})", about.name, about.backend, about.kernels);
    if json {
        let prefill_path = settings.prefill_path(usize::MAX);
        let line = json!({"device": {
            "software": "strata",
            "version": env!("CARGO_PKG_VERSION"),
            "backend": about.backend,
            "device": about.name,
            "kernel_compiler": about.compiler,
            "model": {"name": "one expert layer of Flash-Next", "synthetic": true},
            "settings": {"kernels": about.kernels, "f16_products": prefill_path.f16_products, "fused_experts": prefill_path.fused_experts},
        }});
        writeln!(out, "{line}")?;
    } else {
        writeln!(out, "{:<15} {:>7} {:>10} {:>10} {:>9}  output", "formats", "tokens", "least ms", "most ms", "error")?;
    }
    let most_tokens = arguments.chunks.iter().copied().max().unwrap_or(1);
    for &formats in &arguments.only {
        let mut layer = ExpertLayer::load(&*device, LayerShape::FLASH_NEXT, formats, most_tokens);
        for &tokens in &arguments.chunks {
            let timing = layer.time(tokens, settings.prefill_path(tokens));
            writeln!(out, "{}", if json { json!({"timing": timing}).to_string() } else { row(&timing) })?;
        }
    }
    Ok(())
}

fn row(timing: &LayerTiming) -> String {
    let head = format!("{:<15} {:>7}", timing.formats, timing.tokens);
    match (&timing.error, timing.relative_error, &timing.output_hash) {
        (None, Some(error), Some(hash)) => {
            let [least, most] = [f64::min, f64::max].map(|pick| timing.ms.iter().copied().reduce(pick).unwrap_or(0.0));
            format!("{head} {least:>10.3} {most:>10.3} {error:>9.2e}  {hash}")
        }
        (error, ..) => format!("{head} failed: {}", error.as_deref().unwrap_or_default()),
    }
}
