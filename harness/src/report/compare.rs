//! `compare`: two folders or result files, ours or the original script's.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::page::{Page, Table};
use super::readme::speed::{corrected, interval_heading};
use super::result_file::ResultFile;
use super::text::{self, maybe};
use crate::analyse::run::{METRICS, Run, metric_name};
use crate::analyse::settings::{Facts, differing, flatten, shown};
use crate::analyse::speed;
use crate::analyse::summary::{distinct, median};
use crate::record::Records;

/// What differs between the two, and then `new` over `old`, for the terminal.
pub fn compare_paths(old: &Path, new: &Path) -> Result<String> {
    let (old, new) = (side(old)?, side(new)?);
    let all = || old.iter().flat_map(|old| new.iter().map(move |new| (old, new)));
    let mut pairs: Vec<_> = all().filter(|(a, b)| old.len() == 1 || new.len() == 1 || a.arm() == b.arm()).collect();
    let mut page = Page::for_terminal();
    if pairs.is_empty() {
        pairs.extend(old.iter().zip(&new));
        page.text(
            "The two sides have no arm of the same name, so their arms are paired in order, the baselines first.",
        );
    }
    let is_paired =
        |file: &ResultFile| pairs.iter().any(|(old, new)| std::ptr::eq(file, *old) || std::ptr::eq(file, *new));
    for (side, files) in [("old", &old), ("new", &new)] {
        let unpaired = text::list(files.iter().filter(|file| !is_paired(file)).map(ResultFile::arm));
        if !unpaired.is_empty() {
            page.text(&format!("Not compared, since only the {side} side has it: {unpaired}."));
        }
    }
    for (old, new) in pairs {
        let named =
            |(side, file): (&str, &ResultFile)| format!("{side}: arm {}, {}", file.label(), file.path.display());
        page.bullets([("old", old), ("new", new)].map(named));
        differences(&mut page, old, new);
        speeds(&mut page, old, new);
    }
    Ok(page.finish())
}

/// The user named this path, so it may be a link.
fn side(path: &Path) -> Result<Vec<ResultFile>> {
    let target =
        if path.is_symlink() { path.canonicalize().with_context(|| path.display().to_string())? } else { path.into() };
    let files = if target.is_dir() { ResultFile::all_in(&target)? } else { vec![ResultFile::read(&target)?] };
    ensure!(!files.is_empty(), "{}: no result file (results*.json) is in this folder", path.display());
    Ok(files)
}

fn facts(file: &ResultFile) -> Facts {
    let mut facts = Vec::new();
    flatten("", &file.machine, &mut facts);
    flatten("", &file.params, &mut facts);
    for key in ["synthetic", "model_fingerprint", "backend", "env", "build"] {
        flatten(key, &file.strata_bench[key], &mut facts);
    }
    let flags: Vec<String> = file.strata_bench["flags"].as_array().into_iter().flatten().map(shown).collect();
    facts.extend((!flags.is_empty()).then(|| ("flags".into(), flags.join(" "))));
    facts.extend(
        [("tool", &file.tool), ("date", &file.date)]
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value.clone()?))),
    );
    for (cell, section) in file.cells() {
        facts.extend(
            section.prompt_tokens.map(|tokens| (format!("prompt tokens at {cell}"), text::whole(tokens.median))),
        );
        let sum = |key: &str| section.counted().map(|row| row[key].as_f64()).sum::<Option<f64>>();
        let counts = sum("drafts_accepted").zip(sum("generated_tokens")).filter(|(_, written)| *written > 0.0);
        facts.extend(counts.map(|(drafts, written)| (format!("drafts at {cell}"), text::share(drafts / written))));
        let written = median(section.counted().filter_map(|row| row["generated_tokens"].as_f64()));
        facts.extend(written.map(|tokens| (format!("reply tokens at {cell}"), text::whole(tokens))));
        let clocks = section.counted().filter_map(|row| row["prompt_tps_source"].as_str());
        facts.extend(distinct(clocks).into_iter().map(|clock| ("clock".into(), clock.into())));
    }
    // A whole number may have been written as a float.
    for (_, value) in &mut facts {
        if let Some(whole) = value.strip_suffix(".0").filter(|whole| whole.parse::<i64>().is_ok()) {
            *value = whole.to_owned();
        }
    }
    facts
}

fn differences(page: &mut Page, old: &ResultFile, new: &ResultFile) {
    let mut table = Table::new(["What differs", "old", "new"]);
    let mut one_sided = 0;
    for difference in differing(&[facts(old), facts(new)]) {
        // Two different engines name dozens of settings that the other has never heard of.
        if old.tool != new.tool && difference.name.starts_with("engine_info.") && difference.values.contains(&None) {
            one_sided += 1;
            continue;
        }
        let values = difference.abridged().into_iter().map(|value| value.unwrap_or("not stated".into()));
        table.row(std::iter::once(difference.name).chain(values));
    }
    page.table(&table);
    if one_sided > 0 {
        page.text(&format!(
            "Only one side states {one_sided} more engine settings: see machine.engine_info in the files."
        ));
    } else if table.is_empty() {
        page.text(
            "The files state the same machine, model and settings. Whatever was changed between them is not recorded.",
        );
    }
}

/// The records of the one experiment that both files are arms of, with the old and the new arm's indexes.
fn shared_experiment(old: &ResultFile, new: &ResultFile) -> Option<(Records, [usize; 2])> {
    let id = old.strata_bench["experiment"].as_str().filter(|id| new.strata_bench["experiment"] == *id)?;
    let records = Records::read(old.path.parent()?).ok().filter(|records| records.experiment.id == id)?;
    let index = |file: &ResultFile| records.experiment.plan.arms.iter().position(|arm| arm.name == file.arm());
    let arms = [index(old)?, index(new)?];
    (arms[0] != arms[1]).then_some((records, arms))
}

fn speeds(page: &mut Page, old: &ResultFile, new: &ResultFile) {
    let shared = shared_experiment(old, new);
    let run = shared.as_ref().map(|(records, arms)| (Run::new(records), *arms));
    let interval = maybe(run.as_ref(), |(run, _)| interval_heading(run));
    let [before, after] = [("old", old), ("new", new)].map(|(side, file)| format!("{side}: {}", file.label()));
    let mut table = Table::new(["Metric", "Cell", &before, &after, "new / old", &interval, "Verdict", "Corrected"]);
    let cells = distinct(old.cells().into_iter().chain(new.cells()).map(|(name, _)| name));
    for metric in METRICS {
        let rows = run.as_ref().map(|(run, arms)| speed::compare(run, metric, arms[0])).unwrap_or_default();
        for cell in &cells {
            let [before, after] = [old, new].map(|file| file.section(cell)?.summary(metric));
            if before.is_none() && after.is_none() {
                continue;
            }
            let fitted = rows
                .iter()
                .find(|row| row.cell.name == *cell && run.as_ref().is_some_and(|(_, arms)| row.arm == arms[1]));
            let of_medians =
                before.zip(after).map(|(before, after)| after.median / before.median).filter(|ratio| ratio.is_finite());
            table.row([
                metric_name(metric).into(),
                cell.clone(),
                before.map_or("not run".into(), text::spread),
                after.map_or("not run".into(), text::spread),
                maybe(fitted.map_or(of_medians, |row| row.raw.ratio()), |ratio| {
                    format!("{ratio:.2} ({})", text::change(ratio))
                }),
                maybe(fitted.and_then(|row| row.raw.interval), |interval| text::span(interval, text::ratio)),
                maybe(fitted, |row| row.raw.verdict.name().into()),
                maybe(fitted, corrected),
            ]);
        }
    }
    page.table(&table);
    let one_boot = [old, new].iter().any(|file| file.strata_bench["boots"].as_u64().unwrap_or(1) < 2);
    page.text(match (run.is_some(), one_boot) {
        (true, _) => "Both are arms of one experiment, so each ratio is fitted over its boots.",
        (false, true) => {
            "Medians, with ranges. No interval: a side is a single boot, which cannot show how much boots differ. For \
             a verdict, run both in one experiment with --arms or abba."
        }
        (false, false) => {
            "Medians, with ranges. No interval: the two sides were not interleaved, so whatever changed on the machine \
             between them is part of each ratio. For a verdict, run both in one experiment with --arms or abba."
        }
    });
}
