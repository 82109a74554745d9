//! A folder of the original script. It has no raw records, so its summaries are checked against its own rows.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::numbers::{self, Kind, Number};
use super::{Findings, Level, Texts};
use crate::analyse::run::METRICS;
use crate::analyse::summary::Summary;
use crate::report::result_file::ResultFile;
use crate::report::schema::{CHAT_SUMMARIES, PROMPT_SUMMARIES, agent_summaries, summarise};
use crate::report::text::list;
use crate::report::{README_FILE, files};

/// The script rounds its summaries to three decimals.
const ROUNDING: f64 = 0.001;

/// Such a folder has no derived files, so the texts that it returns are none.
pub fn check(folder: &Path, texts: &Texts, findings: &mut Findings) -> Result<Texts> {
    let results = ResultFile::all_in(folder)?;
    ensure!(!results.is_empty(), "not a result folder: it has neither experiment.json nor a results*.json");
    let mut known = ratios(&results);
    for file in &results {
        let name = file.path.file_name().unwrap_or_default().to_string_lossy();
        ensure!(file.strata_bench.is_null(), "{name}: written by strata-bench, but its raw records are missing");
        let value: Value = files::read_json(&file.path)?;
        findings.some_of(Level::Fault, &name, wrong_figures(&value["results"]));
        if let Some(failures) = value["results"]["failures"].as_array().filter(|failures| !failures.is_empty()) {
            findings.warn(format!("{name}: failures: {}", failures.len()));
        }
        known.extend(numbers::all(&format!("{value:#}")).into_iter().map(|number| Number { decimals: 0, ..number }));
        known.extend(value["results"]["agent"]["hit_pct"]["median"].as_f64().map(|value| Number {
            value,
            decimals: 0,
            kind: Kind::Percent,
        }));
    }
    findings.warn("The original script wrote these files: each arm is one boot, so no ratio has an interval, and no parity probe ran.");
    let unknown = numbers::unknown(texts.get(README_FILE).map_or("", String::as_str), &known);
    if !unknown.is_empty() {
        findings.warn(format!("{README_FILE}: has numbers that no result file gives: {}", list(unknown)));
    }
    Ok(Texts::new())
}

/// Every ratio of medians between two files, which is what such a README quotes.
fn ratios(results: &[ResultFile]) -> Vec<Number> {
    let mut known = Vec::new();
    for (old, new) in results.iter().flat_map(|old| results.iter().map(move |new| (old, new))) {
        for (cell, section) in old.cells().into_iter().filter(|_| old.path != new.path) {
            for ratio in METRICS.iter().filter_map(|&metric| {
                Some(new.section(&cell)?.summary(metric)?.median / section.summary(metric)?.median)
            }) {
                known.push(Number { value: ratio, decimals: 3, kind: Kind::Plain });
                known.push(Number { value: 100.0 * (ratio - 1.0).abs(), decimals: 1, kind: Kind::Percent });
            }
        }
    }
    known
}

fn rows(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn wrong_figures(results: &Value) -> Vec<String> {
    let prompts = results["prompts"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, section)| (name.as_str(), section, PROMPT_SUMMARIES));
    let mut wrong = Vec::new();
    for (cell, section, keys) in std::iter::once(("chat", &results["chat"], CHAT_SUMMARIES)).chain(prompts) {
        let rows = rows(&section["requests"]);
        wrong.extend(keys.iter().filter_map(|key| wrong_summary(cell, key, section.get(key)?, summarise(rows, key))));
        wrong.extend(rows.iter().filter_map(|row| wrong_rate(cell, row)));
    }
    let agent = &results["agent"];
    let sessions: Vec<Vec<Value>> = rows(&agent["sessions"]).iter().map(|turns| rows(turns).to_vec()).collect();
    // How the script sums up a session with a failed turn is not known.
    if sessions.iter().flatten().all(|turn| turn["ok"] == true) {
        wrong.extend(
            agent_summaries(&sessions)
                .into_iter()
                .filter_map(|(key, fresh)| wrong_summary("agent", key, agent.get(key)?, fresh)),
        );
    }
    wrong.extend(sessions.iter().flatten().filter_map(|row| wrong_rate("agent", row)));
    wrong
}

fn wrong_summary(cell: &str, key: &str, stored: &Value, fresh: Option<Summary>) -> Option<String> {
    let Some(fresh) = fresh else {
        return (!stored.is_null()).then(|| format!("{key} of {cell} has a summary but no rows"));
    };
    let parts = [("median", fresh.median), ("min", fresh.min), ("max", fresh.max), ("n", fresh.n)];
    let (part, fresh) = parts
        .into_iter()
        .find(|(part, fresh)| stored[part].as_f64().is_none_or(|stored| (stored - fresh).abs() > ROUNDING))?;
    Some(format!("the {part} of {key} at {cell} is {}, but its rows give {fresh}", stored[part]))
}

/// A rate from the engine must follow from its tokens and its time, which are rounded; some engines count one token less.
fn wrong_rate(cell: &str, row: &Value) -> Option<String> {
    [("prompt_tps", "read_tokens", "prompt_ms"), ("decode_tps", "generated_tokens", "decode_ms")].into_iter().find_map(
        |(key, tokens, ms)| {
            let (rate, tokens, ms) = (row[key].as_f64()?, row[tokens].as_f64()?, row[ms].as_f64()?);
            let possible = 1e3 * (tokens - 1.0) / (ms + 0.05) - 0.06..=1e3 * tokens / (ms - 0.05).max(0.0) + 0.06;
            let is_wrong = row[format!("{key}_source")] == "engine" && row["ok"] == true && !possible.contains(&rate);
            is_wrong.then(|| format!("a request of {cell} has a {key} of {rate}, but {tokens} tokens in {ms} ms"))
        },
    )
}
