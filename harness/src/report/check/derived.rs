//! Whether the derived files are as `report` left them, and say what the raw records say.
//!
//! Two tests, neither of which depends on wording: the manifest's digests find any edit, and recomputing finds a wrong
//! figure even under a rewritten manifest.

use serde_json::Value;

use super::{Findings, Level, Texts, numbers};
use crate::analyse::run::Run;
use crate::record::{EXPERIMENT_FILE, REQUESTS_FILE, log_file};
use crate::report::comparison::PROSE_KEYS;
use crate::report::manifest::{MANIFEST_FILE, Manifest, RELEASE, digest};
use crate::report::result_file::refuse_newer_format;
use crate::report::text::{list, shortened};
use crate::report::{README_FILE, notes, plots};

const REMEDY: &str = "strata-bench report rewrites it";

pub fn check(run: &Run, texts: &Texts, fresh: &Texts, findings: &mut Findings) {
    for (name, fresh) in fresh.iter().filter(|(name, _)| name.ends_with(".json")) {
        match (texts.get(name).map(|text| serde_json::from_str::<Value>(text)), serde_json::from_str(fresh)) {
            (Some(Ok(stored)), Ok(fresh)) => {
                let mut wrong = Vec::new();
                disagreements("", &stored, &fresh, &mut wrong);
                findings.some_of(Level::Fault, name, wrong);
            }
            (Some(Err(error)), _) => findings.fault(format!("{name}: not JSON: {error}")),
            _ => {}
        }
    }
    match manifest(texts) {
        Ok(manifest) => against_manifest(run, &manifest, texts, fresh, findings),
        Err(error) => findings.fault(format!("{MANIFEST_FILE}: {error}")),
    }
    match texts.get(README_FILE).map(|readme| notes::split(readme)) {
        Some(Ok((_, notes))) => {
            let tables: Vec<&str> = fresh[README_FILE].lines().filter(|line| line.starts_with('|')).collect();
            let unknown = numbers::unknown(notes, &numbers::all(&tables.join("\n")));
            if !unknown.is_empty() {
                findings.warn(format!("{README_FILE}: the notes have numbers that no table has: {}", list(unknown)));
            }
        }
        Some(Err(error)) => findings.fault(format!("{README_FILE}: {error}")),
        None => {}
    }
}

fn manifest(texts: &Texts) -> anyhow::Result<Manifest> {
    let text = texts.get(MANIFEST_FILE).ok_or_else(|| anyhow::anyhow!("missing; {REMEDY}"))?;
    let value: Value = serde_json::from_str(text)?;
    refuse_newer_format(&value["format"])?;
    Ok(serde_json::from_value(value)?)
}

fn against_manifest(run: &Run, manifest: &Manifest, texts: &Texts, fresh: &Texts, findings: &mut Findings) {
    // A later release may draw a plot that an earlier one did not.
    let due = fresh.keys().filter(|name| !plots::FILES.contains(&name.as_str()));
    let listed: std::collections::BTreeSet<&String> =
        manifest.raw.keys().chain(manifest.derived.keys()).chain(due).collect();
    for name in listed.iter().filter(|name| !texts.contains_key(**name)) {
        findings.fault(format!("{name}: missing"));
    }
    let logs: Vec<String> = run.plan.arms.iter().map(|arm| log_file(&arm.name)).collect();
    for (name, text) in texts.iter().filter(|(name, _)| *name != MANIFEST_FILE && !name.starts_with("scripts/")) {
        let is_raw = name == EXPERIMENT_FILE || name == REQUESTS_FILE || logs.contains(name);
        let stored = digest(name, text);
        let is_intact = if is_raw { &manifest.raw } else { &manifest.derived }.get(name) == Some(&stored);
        match fresh.get(name) {
            _ if is_raw && !is_intact => findings.fault(format!("{name}: edited since the report was written")),
            Some(fresh) if !is_intact => {
                findings.fault(format!("{name}: edited{}; {REMEDY}", first_difference(name, text, fresh)))
            }
            Some(fresh) if digest(name, fresh) != stored => reworded(name, text, fresh, manifest, findings),
            None if !is_intact && (name.starts_with("results") || listed.contains(name)) => {
                findings.fault(format!("{name}: does not come from these records"));
            }
            None if !is_intact => {
                findings.warn(format!("{name}: not written by strata-bench; files of your own belong in scripts/"))
            }
            _ => {}
        }
    }
}

fn generated_part(name: &str, text: &str) -> String {
    (name == README_FILE)
        .then(|| notes::split(text).ok())
        .flatten()
        .map_or_else(|| text.to_owned(), |(generated, _)| generated)
}

/// Shows what the records give rather than what the file says, which may be private.
fn first_difference(name: &str, text: &str, fresh: &str) -> String {
    let text = generated_part(name, text);
    let differs =
        text.lines().zip(fresh.lines()).zip(1..).find(|((ours, theirs), _)| ours.trim_end() != theirs.trim_end());
    match differs.filter(|_| name.ends_with(".md") || name.ends_with(".txt")) {
        Some(((_, fresh), number)) => {
            format!(" at line {number}, where the records give \"{}\"", shortened(fresh, 160))
        }
        None => String::new(),
    }
}

/// The file is as some `report` wrote it, but not as this one would. Its words may differ; its figures and verdicts
/// may not.
fn reworded(name: &str, text: &str, fresh: &str, manifest: &Manifest, findings: &mut Findings) {
    if !name.ends_with(".md") && !name.ends_with(".txt") {
        return;
    }
    let generated = generated_part(name, text);
    let unknown = numbers::unknown(&generated, &numbers::all(fresh));
    if manifest.release == RELEASE && !unknown.is_empty() {
        findings.fault(format!("{name}: has figures that the records do not give: {}; {REMEDY}", list(unknown)));
    } else if manifest.release == RELEASE && !verdicts(&generated).eq(verdicts(fresh)) {
        findings.fault(format!("{name}: has verdicts that the records do not give; {REMEDY}"));
    } else if !unknown.is_empty() {
        findings.warn(format!(
            "{name}: release {} wrote figures that this one does not show: {}",
            manifest.release,
            list(unknown)
        ));
    } else if manifest.release == RELEASE {
        findings
            .warn(format!("{name}: this build words it differently{}; {REMEDY}", first_difference(name, text, fresh)));
    }
}

/// In their order.
fn verdicts(text: &str) -> impl Iterator<Item = &str> {
    const WORDS: [&str; 8] =
        ["faster", "slower", "equivalent", "undecided", "identical", "close", "differs", "synthetic"];
    text.split(|letter: char| !letter.is_alphabetic()).filter(|word| WORDS.contains(word))
}

/// Keys that only one side has belong to another release, or are found by the manifest.
fn disagreements(place: &str, stored: &Value, fresh: &Value, wrong: &mut Vec<String>) {
    match (stored, fresh) {
        (Value::Object(stored), Value::Object(fresh)) => {
            for (key, stored) in stored.iter().filter(|(key, _)| !PROSE_KEYS.contains(&key.as_str())) {
                if let Some(fresh) = fresh.get(key) {
                    disagreements(&format!("{place}.{key}"), stored, fresh, wrong);
                }
            }
        }
        (Value::Array(stored), Value::Array(fresh)) if stored.len() == fresh.len() => {
            for (index, (stored, fresh)) in stored.iter().zip(fresh).enumerate() {
                disagreements(&format!("{place}[{index}]"), stored, fresh, wrong);
            }
        }
        (Value::Array(stored), Value::Array(fresh)) => {
            wrong.push(format!("{place} has {} entries, but the records give {}", stored.len(), fresh.len()))
        }
        (Value::Number(_), Value::Number(_)) => {
            let [stored, fresh] = [stored, fresh].map(|number| number.as_f64().unwrap_or_default());
            if (stored - fresh).abs() > 1e-9 + 1e-6 * fresh.abs() {
                wrong.push(format!("{place} is {stored}, but the records give {fresh}"));
            }
        }
        _ if stored != fresh => {
            wrong.push(format!("{place} is not what the records give: {}", shortened(&fresh.to_string(), 80)))
        }
        _ => {}
    }
}
