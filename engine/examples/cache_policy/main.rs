//! Replays the expert cache's policy on a real model's routing, beside LRU, a fixed set and the offline optimum.
//!
//!     cargo run --release -p strata-engine --example cache_policy -- MODEL TRACES.json
//!
//! It records the traces on the CPU, unless their file exists.

mod record;
mod replay;

use std::fs;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

/// `[layers, chosen]`: the experts of one token.
type Routing = Vec<Vec<usize>>;

#[derive(Serialize, Deserialize)]
struct Turn {
    prompt: Vec<Routing>,
    reply: Vec<Routing>,
    /// For each token of the reply: what the routers make of the input of the layer before. The first layer has none.
    guesses: Vec<Routing>,
}

#[derive(Serialize, Deserialize)]
struct Traces {
    experts: usize,
    expert_bytes: usize,
    sessions: Vec<(String, Vec<Turn>)>,
}

fn main() -> Result<()> {
    let [_, model, path] = &std::env::args().collect::<Vec<_>>()[..] else { bail!("expected MODEL TRACES.json") };
    if !fs::exists(path)? {
        fs::write(path, serde_json::to_vec(&record::record(model)?)?)?;
    }
    let traces: Traces = serde_json::from_slice(&fs::read(path)?)?;
    println!("For each token of a reply: misses, and MB moved.\n");
    println!(
        "| Session | Tokens | Room | Strata | No guesses | LRU | Hottest set | Optimum |\n|---|---|---|---|---|---|---|---|"
    );
    for (name, turns) in &traces.sessions {
        let tokens = turns.iter().map(|turn| turn.reply.len()).sum::<usize>();
        for percent in [50, 75] {
            let cells = replay::costs(&traces, turns, traces.experts * percent / 100).map(|cost| {
                let megabytes = (cost.moved * traces.expert_bytes) as f64 / 1e6;
                format!("{:.1}, {:.0}", cost.misses as f64 / tokens as f64, megabytes / tokens as f64)
            });
            println!("| {name} | {tokens} | {percent}% | {} |", cells.join(" | "));
        }
    }
    Ok(())
}
