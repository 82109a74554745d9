//! `strata models` and `strata remove`.

use std::io::Write;

use anyhow::{Result, ensure};
use indicatif::DecimalBytes;

use crate::hub::Hub;

#[derive(clap::Args)]
pub struct ListArguments {
    /// Print a JSON array instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct RemoveArguments {
    /// A hub id as `strata models` lists it, or an end of it that no other has
    model: String,
}

pub fn list(arguments: ListArguments) -> Result<()> {
    let (hub, mut out) = (Hub::from_environment()?, std::io::stdout().lock());
    let entries = hub.entries();
    if arguments.json {
        return Ok(writeln!(out, "{}", serde_json::to_string(&entries)?)?);
    }
    if entries.is_empty() {
        tracing::info!("{} holds no model; `strata fetch org/repo` gets one", hub.cache.display());
    }
    let width = entries.iter().map(|entry| entry.id.len()).max().unwrap_or(0);
    for entry in entries {
        writeln!(out, "{:<width$}  {:>10}  {}", entry.id, DecimalBytes(entry.bytes).to_string(), entry.kind)?;
    }
    Ok(())
}

pub fn remove(RemoveArguments { model }: RemoveArguments) -> Result<()> {
    let hub = Hub::from_environment()?;
    let entries = hub.entries_named(&model)?;
    ensure!(!entries.is_empty(), "the cache holds no model {model:?}; `strata models` lists those that it does");
    for entry in entries {
        hub.remove(&entry)?;
        writeln!(std::io::stdout(), "removed {} ({})", entry.id, entry.kind)?;
    }
    Ok(())
}
