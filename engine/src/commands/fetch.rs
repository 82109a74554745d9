//! `strata fetch`.

use std::io::Write;

use crate::settings::DEFAULT_MODEL;
use crate::weights;

#[derive(clap::Args)]
pub struct Arguments {
    /// GGUF file, model folder or Hugging Face id
    #[arg(long, short, env = "STRATA_MODEL", default_value = DEFAULT_MODEL)]
    model: String,

    /// Print the path and the trained context as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let weights = weights::open(&arguments.model)?;
    let path = std::path::absolute(weights.path())?.display().to_string();
    let facts = serde_json::json!({"path": path, "trained_context": weights.config().trained_context});
    Ok(writeln!(std::io::stdout(), "{}", if arguments.json { facts.to_string() } else { path })?)
}
