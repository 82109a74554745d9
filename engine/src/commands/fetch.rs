//! `strata fetch`.

use std::io::Write;

use crate::settings::DEFAULT_MODEL;
use crate::{load, models};

#[derive(clap::Args)]
pub struct Arguments {
    /// GGUF file, model folder or Hugging Face id
    #[arg(long, short, env = "STRATA_MODEL", default_value = DEFAULT_MODEL)]
    model: String,

    /// Print the path, the trained context and any draft block and vision encoder as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let weights = load::open_weights(&arguments.model)?;
    let path = std::path::absolute(weights.path())?.display().to_string();
    let trained_context = models::config_of(&weights)?.trained_context;
    let mtp = load::own_draft(&weights).map(std::path::absolute).transpose()?;
    let mmproj = load::own_encoder(&weights).map(std::path::absolute).transpose()?;
    let facts = serde_json::json!({"path": path, "trained_context": trained_context, "mtp": mtp, "mmproj": mmproj});
    Ok(writeln!(std::io::stdout(), "{}", if arguments.json { facts.to_string() } else { path })?)
}
