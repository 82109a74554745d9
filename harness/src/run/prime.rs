//! Starts every arm once before the first boot. That fills the page cache and the kernel cache, and shows what each
//! server can do.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Deserialize;

use super::progress::Pace;
use super::server::{Down, Running, with_tail, wrong_key};
use super::{Run, kernel};
use crate::drive::{self, Client, FaultKind, Gauge, Layouts, Path, ProbePrompt, Profile, Prompts};
use crate::launch;
use crate::plan::{beyond, context_needed, prompt_cell, refuse};
use crate::record::{CellKind, Control, Event, Job, MatmulTiming, Recorder, Server};

/// What one arm showed.
#[derive(Clone, Default)]
pub struct Primed {
    pub profile: Profile,
    pub pace: Pace,
    /// How it would read each prompt cell.
    pub paths: BTreeMap<u32, Path>,
    /// Candidates for a layout control.
    pub layouts: Layouts,
    pub shortest_prompt: u32,
    pub agent_opening: u32,
    /// The length of the image cell's prompts, if the server can count them.
    pub picture_prompt: Option<u32>,
}

#[derive(Default)]
pub struct Survey {
    /// `None` for an arm that cannot load.
    pub arms: Vec<Option<Primed>>,
    pub prompts: Prompts,
    /// Built by the first arm that can.
    pub probes: Vec<ProbePrompt>,
    /// Why those with a picture could not be built.
    pub picture_fault: Option<String>,
    /// For each step that the search of any arm suspects, the last length below it.
    pub steps: BTreeSet<u32>,
    /// Held back until there is a folder.
    events: Vec<Event>,
    logs: Vec<(usize, String)>,
}

impl Survey {
    pub fn loaded(&self) -> impl Iterator<Item = &Primed> + Clone {
        self.arms.iter().flatten()
    }

    pub fn first_server(&self) -> Option<&Server> {
        self.loaded().next().map(|primed| &primed.profile.server)
    }

    pub fn record(&self, recorder: &Recorder) -> Result<()> {
        self.logs.iter().try_for_each(|(arm, line)| recorder.log(*arm, line))?;
        self.events.iter().try_for_each(|event| recorder.record(None, event.clone()))
    }
}

/// `dropped` are arms that an earlier sitting gave up.
pub async fn survey(run: &Run, dropped: &[usize]) -> Result<Survey> {
    let plan = &run.setup.plan;
    let mut survey = Survey { prompts: Prompts::new(&run.setup), ..Survey::default() };
    if let Some(flags) = run.setup.flags_of_unlike_programs() {
        run.progress
            .say(&format!("Both programs get `{flags}`. To give flags to one, use --arm 'a=FLAGS' or 'b=FLAGS'."));
    }
    for arm in 0..plan.arms.len() {
        let primed = match plan.job {
            Job::Kernel => kernel::try_out(run, arm).await.map(|()| Some(Primed::default()))?,
            _ if dropped.contains(&arm) => None,
            _ => prime(run, arm, dropped, &mut survey).await?,
        };
        survey.arms.push(primed);
    }
    let engine = survey.arms.iter().zip(&run.setup.launchers).find(|(primed, launcher)| {
        launcher.kind.is_engine() && primed.as_ref().is_some_and(|primed| primed.profile.native)
    });
    if let (Some((_, launcher)), false) = (engine, plan.cells.is_empty() || run.resumed || run.trial.is_some()) {
        run.progress.status("timing the raw products");
        let doctor = launcher.with_subcommand(&["doctor", "--json", "--products-only"]);
        survey.events.push(matmuls(launch::output(&doctor, &run.mark, Duration::from_secs(120)).await));
    }
    Ok(survey)
}

async fn prime(run: &Run, arm: usize, dropped: &[usize], survey: &mut Survey) -> Result<Option<Primed>> {
    let name = run.arm_name(arm);
    run.progress.status(&format!("priming {name}"));
    let (log, lines) = mpsc::channel();
    let mut running = Running::start(run, arm, Box::new(move |line| _ = log.send(line.to_owned())))?;
    let started = running.process.is_some();
    let primed = match running.ready(run.setup.ready_timeout_s).await {
        Ok(load_s) => Ok(examine(run, arm, &running.client, load_s, survey).await?),
        Err(error) => Err(error.downcast::<Down>()?),
    };
    let tail = running.stop();
    let heading = if started { "=== priming ===" } else { "The server was running already, so its log is not here." };
    survey.logs.extend([heading.into()].into_iter().chain(lines.try_iter()).map(|line| (arm, line)));

    let Down(reason) = match primed {
        Ok(primed) => return Ok(Some(primed)),
        Err(down) => down,
    };
    let reason = with_tail(&reason, tail.as_deref());
    let lost =
        |other: &usize| *other == arm || dropped.contains(other) || matches!(survey.arms.get(*other), Some(None));
    // Every row compares with the baseline.
    if arm == 0 || (0..run.setup.launchers.len()).filter(|other| !lost(other)).count() < 2 {
        match &run.setup.plan.arms[arm].url {
            Some(url) => bail!("{url}: {reason}"),
            None if arm == 0 && run.setup.launchers.len() > 1 => {
                bail!("arm {name}, the baseline, cannot load: {reason}")
            }
            None => bail!("arm {name} cannot load: {reason}"),
        }
    }
    run.progress.warn(&format!("warning: arm {name} is dropped: {reason}"));
    survey.events.push(Event::Primed { arm, load_s: None, error: Some(reason.clone()) });
    survey.events.push(Event::ArmDropped { arm, reason });
    Ok(None)
}

async fn examine(run: &Run, arm: usize, client: &Client, load_s: Option<f64>, survey: &mut Survey) -> Result<Primed> {
    let plan = &run.setup.plan;
    let mut profile = Profile::ask(client, &run.setup.wanted_model(arm)).await.map_err(|fault| wrong_key(&fault))?;
    let context = profile.server.context.unwrap_or(u32::MAX);
    let probed = plan.parity.iter().flat_map(|parity| &parity.cell_tokens);
    let mut cells = plan.cells.clone();
    cells.extend(probed.map(|&tokens| prompt_cell(tokens, 1)));
    let mut lengths = Vec::new();
    for cell in &cells {
        let CellKind::Prompt { tokens } = cell.kind else { continue };
        match beyond(context_needed(cell, 0), context) {
            None => lengths.push((cell.name.clone(), tokens)),
            Some(reason) if run.setup.required.contains(&cell.name) => refuse!("{} cannot run: {reason}", cell.name),
            Some(_) => {}
        }
    }
    let longest = lengths.iter().map(|(_, tokens)| *tokens).max().unwrap_or(0);

    // A request that fails here fails again in the boots, where it is counted.
    let sample = match profile.learn(client, plan.seed, (longest / 4).clamp(256, 4096)).await {
        Err(fault) if fault.kind == FaultKind::Key => return Err(wrong_key(&fault)),
        sample => sample,
    };
    survey.events.push(Event::Primed { arm, load_s, error: sample.as_ref().err().map(|fault| fault.message.clone()) });
    let mut primed = Primed { pace: Pace::new(load_s, sample.as_ref().ok()), ..Primed::default() };

    let gauge = Gauge { client, profile: &profile, think: plan.think };
    primed.shortest_prompt = gauge.shortest_prompt().await.unwrap_or(0);
    for cell in &plan.cells {
        match cell.kind {
            CellKind::Agent { tools, .. } => primed.agent_opening = gauge.agent_opening(tools).await,
            CellKind::Image { width, height, .. } if profile.server.vision => {
                primed.picture_prompt = gauge.picture_prompt(width, height).await;
            }
            _ => {}
        }
    }
    for &(_, tokens) in lengths.iter().filter(|_| sample.is_ok()) {
        survey.prompts.prepare(gauge, tokens).await;
        if let Some(path) = drive::ask_path(client, tokens).await {
            survey.events.push(Event::Layout { arm, tokens, chunks: path.chunks.clone() });
            primed.paths.insert(tokens, path);
        }
    }
    if let Some(range) = plan.range.filter(|_| sample.is_ok() && !run.resumed) {
        if range.0 < primed.shortest_prompt {
            refuse!(
                "{} cannot run: the template and the question alone take {} tokens",
                range.0,
                primed.shortest_prompt
            );
        }
        run.progress.status(&format!("searching {} for a step", run.arm_name(arm)));
        match drive::scan(gauge, &survey.prompts, range).await {
            Ok(scan) => {
                let speeds = scan.speeds.into_iter();
                survey.events.extend(speeds.map(|(tokens, prompt_tps)| Event::Scanned { arm, tokens, prompt_tps }));
                survey.steps.extend(scan.steps);
            }
            Err(fault) => {
                let place = format!("{} of {}", Event::SEARCH_PLACE, run.arm_name(arm));
                survey.events.push(Event::Failure { place, error: fault.message });
            }
        }
    }
    if plan.control == Some(Control::Layout) {
        if primed.paths.is_empty() && !lengths.is_empty() && sample.is_ok() {
            refuse!("--control layout needs POST /plan, which arm {} does not answer", run.arm_name(arm));
        }
        let reply =
            cells.iter().filter(|cell| matches!(cell.kind, CellKind::Prompt { .. })).map(|cell| cell.max_tokens).max();
        let reach = profile.server.context.unwrap_or(3 * longest).saturating_sub(reply.unwrap_or(0));
        primed.layouts = drive::ask_layouts(client, reach.min(strata_suites::MAX_TOKENS / 4)).await;
    }
    let builds_probes = survey.probes.is_empty();
    match (&plan.parity, &run.setup.parity_text) {
        (Some(_), Some(_)) if !profile.native => {
            refuse!("--parity-text needs POST /logprobs, which arm {} does not have", run.arm_name(arm));
        }
        (Some(parity), Some(text)) if builds_probes => {
            survey.probes = drive::text_windows(client, parity, text).await?;
            if survey.probes.first().is_none_or(|window| window.tokens >= context) {
                refuse!("--parity-text needs a text and a context of more than {} tokens", parity.prompt_tokens[0]);
            }
        }
        (Some(parity), None) if builds_probes => {
            survey.probes =
                drive::probe_prompts(client, &profile, plan.seed, parity, &lengths).await.unwrap_or_default();
        }
        _ => {}
    }
    if let Some(parity) = plan.parity.as_ref().filter(|_| builds_probes && profile.server.vision)
        && let Some(last) = survey.probes.last()
    {
        match drive::picture_prompts(client, &profile, plan.seed, parity, last.number + 1).await {
            Ok(prompts) => survey.probes.extend(prompts),
            Err(fault) => survey.picture_fault = Some(fault.message),
        }
    }
    Ok(Primed { profile, ..primed })
}

fn matmuls(answer: Result<Vec<String>>) -> Event {
    #[derive(Deserialize)]
    struct Report {
        device: String,
        products: Vec<MatmulTiming>,
    }
    let report = answer.map(|lines| lines.iter().find_map(|line| serde_json::from_str::<Report>(line).ok()));
    let reason = match report {
        Ok(Some(Report { device, products })) => return Event::Matmuls { device, rows: products },
        Ok(None) => "`strata doctor` gave no table".into(),
        Err(error) => format!("`strata doctor` failed: {error:#}"),
    };
    Event::Skipped { cell: "products".into(), reason }
}
