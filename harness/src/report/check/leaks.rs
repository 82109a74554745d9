//! Private text in any file. A finding gives the place and the kind, never the text, since CI logs are public.

use std::collections::HashSet;

use super::{Findings, Level, Texts};
use crate::analyse::summary::distinct;
use crate::scrub::{Private, Scrubber, leaks, leaks_in_json};

/// What `fresh` also says is not searched again: it comes from the raw records, where each value still has its key.
pub fn check(texts: &Texts, fresh: &Texts, findings: &mut Findings) {
    let this_machine = Scrubber::for_this_machine();
    for (name, text) in texts.iter().filter(|(name, text)| fresh.get(*name) != Some(text)) {
        let mut found: Vec<(String, Private)> =
            leaks(name).into_iter().map(|private| ("its name".into(), private)).collect();
        if text.contains('\0') {
            // Without its zeros, UTF-16 shows its ASCII. Random bytes can look like anything short.
            let is_utf16 = text.matches('\0').count() * 4 > text.len();
            let kinds = leaks(&text.replace('\0', ""))
                .into_iter()
                .filter(|private| is_utf16 || matches!(private, Private::HomePath | Private::Key));
            found.extend(kinds.map(|private| ("it".into(), private)));
            findings.warn(format!("{name}: not UTF-8 text, so look at it yourself for anything private"));
        } else if let Some(value) = name.ends_with(".json").then(|| serde_json::from_str(text).ok()).flatten() {
            found.extend(
                leaks_in_json(value)
                    .into_iter()
                    .map(|(key, private)| (if key.is_empty() { "it".into() } else { key }, private)),
            );
        } else {
            found.extend(in_lines(name, text, fresh.get(name).map_or("", String::as_str)));
        }
        let (mild, grave): (Vec<_>, Vec<_>) = found.into_iter().partition(|(_, private)| *private == Private::Path);
        for (level, mut found) in [(Level::Fault, grave), (Level::Warning, mild)] {
            found.dedup();
            findings.some_of(
                level,
                name,
                found.iter().map(|(place, private)| format!("{place} leaks {}", private.description())).collect(),
            );
        }
        if this_machine.knows_a_name_in(text) {
            findings.warn(format!("{name}: has the name of this machine or of its user"));
        }
    }
}

fn in_lines(name: &str, text: &str, fresh: &str) -> Vec<(String, Private)> {
    let mut seen: HashSet<&str> = fresh.lines().collect();
    let mut found = Vec::new();
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| seen.insert(line)) {
        let value = name.ends_with(".jsonl").then(|| serde_json::from_str(line).ok()).flatten();
        match value {
            Some(value) => {
                let place = |(key, private)| (format!("line {number}, at {key},"), private);
                found.extend(leaks_in_json(value).into_iter().map(place));
            }
            None => found.extend(distinct(leaks(line)).into_iter().map(|private| (format!("line {number}"), private))),
        }
    }
    found
}
