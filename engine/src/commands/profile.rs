//! `strata profile`: where the time of a [`Workload`] goes.
//!
//! Unprofiled and profiled runs take turns. The middle run of each kind counts, and neither is scaled to fit the other.

mod report;
mod table;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use strata_kernels::backend::Description;
use strata_kernels::cpu::Cpu;

use super::workload::{Case, Run, Workload, load_model};
use crate::load::{self, Model};
use crate::profile::{Card, Measured, Peaks, Profile, Projection, Totals, Trace, ghz_of};
use crate::settings::Settings;
use crate::timing;
use report::{PhaseReport, Projected, Report};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    workload: Workload,

    /// Print one JSON object instead of tables
    #[arg(long)]
    json: bool,

    /// Write the last profiled run of each length as a timeline, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// Also project the times to this card, such as rtx-5070; its VRAM is the default of --vram-budget-mib
    #[arg(long = "as", value_name = "CARD", value_parser = Card::find)]
    card: Option<&'static Card>,

    #[command(flatten)]
    settings: Settings,
}

const TRACE_FAILED: &str = "cannot write the trace";

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { workload, json, trace, card, mut settings } = arguments;
    settings.vram_budget_mib = settings.vram_budget_mib.or(card.map(|card| card.vram_mib));
    let failed = |path: &Path| format!("{TRACE_FAILED} to {}", path.display());
    trace.iter().try_for_each(|path| Trace::check_writable(path).with_context(|| failed(path)))?;
    let (weights, settings) = workload.open(settings)?;
    let device = load::open_device(&settings)?;
    let clock = card.map(|_| sms_and_clock(device.description())).transpose()?;
    let peaks = timing::measure_peaks(&*device, settings.threads).context("measuring the device's limits")?;
    let mut model = load_model(&weights, &*device, &settings)?;
    let projection =
        card.zip(clock).map(|(card, clock)| projection(card, clock, &peaks, &model, &settings)).transpose()?;
    let mut trace = trace.map(|path| Trace::create(&path).with_context(|| failed(&path))).transpose()?;

    let (mut out, mut phases) = (std::io::stdout(), Vec::new());
    if !json {
        workload.drafts_notice().iter().try_for_each(|notice| writeln!(out, "{notice}"))?;
        table::write_peaks(&mut out, &peaks)?;
    }
    for mut case in workload.cases(&weights, &model, &settings) {
        if let Some(trace) = &mut trace {
            let notice = workload.drafts_notice().map(|notice| format!("; {notice}")).unwrap_or_default();
            let name = format!("prompt of {} tokens, decode rows: {}{notice}", case.prompt_tokens, case.decode_rows);
            trace.begin_run(&name).context(TRACE_FAILED)?;
        }
        let measured = measure(&mut model, &mut case, workload.runs, &peaks, projection.as_ref(), trace.as_mut())?;
        measured.iter().filter(|_| !json).try_for_each(|phase| table::write_phase(&mut out, phase))?;
        phases.extend(measured);
    }
    if json {
        let report = Report::new(workload.heading(&weights, &model), model.device(), peaks, &phases);
        writeln!(out, "{}", serde_json::to_string(&report)?)?;
    }
    trace.map_or(Ok(()), Trace::finish).context(TRACE_FAILED)
}

/// Of the card that a projection starts from.
fn sms_and_clock(device: &Description) -> Result<(usize, f64)> {
    let name = &device.name;
    let sm_count =
        device.sm_count.with_context(|| format!("--as projects from a card's times, but the device is {name}"))?;
    let unknown =
        || format!("--as needs the clock of {name}, and knows only those of its own cards, the H100 and the H200");
    if device.kernels.starts_with("warpgroup") {
        tracing::warn!("no gaming card has the warpgroup tier; project from --kernels matrix");
    }
    Ok((sm_count, ghz_of(name).with_context(unknown)?))
}

fn projection(
    card: &'static Card,
    (sm_count, ghz): (usize, f64),
    peaks: &Peaks,
    model: &Model,
    settings: &Settings,
) -> Result<Projection> {
    let (link, ram) = (peaks.link_bytes_per_s.unwrap_or(card.link()), Cpu::new(settings.threads).ram_bandwidth()?);
    let layers = model.facts().layers;
    let expert_bytes =
        model.footprint().cache.map_or(0.0, |cache| cache.expert_bytes as f64 / (cache.experts * layers) as f64);
    Ok(Projection { card, measured: Measured { sm_count, ghz, link, ram }, expert_bytes, layers })
}

/// Reports on the case's prompt, and on its decode if it has one.
fn measure(
    model: &mut Model,
    case: &mut Case,
    runs: u16,
    peaks: &Peaks,
    projection: Option<&Projection>,
    mut trace: Option<&mut Trace>,
) -> Result<Vec<PhaseReport>> {
    // On a card, each kind of run has its own kernels and graphs to warm up.
    profile(model, case, None, None)?;
    case.run(model, None)?;
    let (mut plain, mut profiles) = (Vec::new(), Vec::new());
    for run in 1..=runs {
        // The order changes from pair to pair, so that a drift in the machine's speed favours neither kind.
        for is_profiled in [run % 2 == 0, run % 2 == 1] {
            if is_profiled {
                profiles.push(profile(model, case, projection, trace.take_if(|_| run == runs))?);
            } else {
                plain.push(case.run(model, None)?);
            }
        }
    }
    let report = |wall: fn(&Run) -> Duration, totals: fn(&Profile) -> &Totals| {
        let pairs = plain.iter().map(wall).zip(profiles.iter().map(|[measured, _]| totals(measured)));
        let mut report = PhaseReport::new(case, pairs.collect(), peaks);
        let projected = || profiles.iter().map(|[_, projected]| totals(projected)).collect();
        report.projection = projection.map(|projection| Projected::new(projection.card, case, projected()));
        report
    };
    let mut phases = vec![report(|run| run.prompt.wall, |profile| &profile.prompt)];
    phases.extend((case.decode_tokens > 0).then(|| report(|run| run.decode.wall, |profile| &profile.decode)));
    Ok(phases)
}

/// A run as it was measured, and as it is projected; without a projection, that is empty.
fn profile(
    model: &mut Model,
    case: &mut Case,
    projection: Option<&Projection>,
    mut trace: Option<&mut Trace>,
) -> Result<[Profile; 2]> {
    let [mut measured, mut projected] = <[Profile; 2]>::default();
    let mut observe = |phase, recording| {
        measured.add(phase, &recording);
        projection.iter().for_each(|projection| projected.add(phase, &projection.of(&recording)));
        trace.as_mut().map_or(Ok(()), |trace| trace.add(phase, recording)).context(TRACE_FAILED)
    };
    case.run(model, Some(&mut observe))?;
    Ok([measured, projected])
}
