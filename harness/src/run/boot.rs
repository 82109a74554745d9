//! One boot: a fresh server, its warm-up, the cells, and then the probes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::agenda::Agenda;
use super::pending::Pending;
use super::progress::Pace;
use super::server::{Down, Running, wrong_key};
use super::{Run, boot_records};
use crate::drive::{self, Client, Fault, FaultKind, Observer, Profile, Session, Work};
use crate::launch::Sampler;
use crate::record::{CellKind, Control, Event, Outcome, Phase, Recorder};

pub async fn run(run: &Run, recorder: &Arc<Recorder>, agenda: &Agenda, boot: &Pending) -> Result<()> {
    let mut running = Running::start(run, boot.arm, boot_records::open(run, recorder, boot)?)?;
    let sampler =
        boot_records::sampler(run, recorder, boot, running.process.as_ref().map(|process| process.members().clone()));
    let down = |error: anyhow::Error| error.downcast::<Down>().map(|Down(reason)| Some(reason));
    let (outcome, error) = match running.ready(run.setup.ready_timeout_s).await {
        Err(error) => (Outcome::FailedToLoad, down(error)?),
        Ok(load_s) => {
            let mut watcher = Watcher { run, recorder, boot, pace: Pace::default(), timeouts: 0, last_failed: false };
            let gave_up =
                measure(&mut watcher, agenda, &running.client, &sampler, load_s).await.map(|()| None).or_else(down)?;
            // A server's connections close a moment before it can be seen to have ended.
            let status = running.exit_status(Duration::from_secs(watcher.last_failed.into())).await;
            let error = status.map(|status| format!("the server ended ({status})")).or(gave_up);
            (if error.is_some() { Outcome::Crashed } else { Outcome::Completed }, error)
        }
    };
    drop(sampler);
    boot_records::close(run, recorder, boot, outcome, error, running.stop())
}

async fn measure(
    watcher: &mut Watcher<'_>,
    agenda: &Agenda,
    client: &Client,
    sampler: &Sampler,
    load_s: Option<f64>,
) -> Result<()> {
    let Watcher { run, boot, .. } = *watcher;
    let plan = &run.setup.plan;
    let primed = agenda.arms[boot.arm].as_ref().context("a boot of a dropped arm")?;
    watcher.pace = primed.pace;

    // Asked in every boot, since automatic sizes follow the memory that is free.
    let mut server =
        Profile::ask(client, &run.setup.wanted_model(boot.arm)).await.map_err(|fault| wrong_key(&fault))?.server;
    server.model.fingerprint = run.setup.launchers[boot.arm].fingerprint.clone();
    watcher.event(Event::Ready { load_s, server: Box::new(server) })?;
    for cell in agenda.cells.iter().filter(|_| plan.control == Some(Control::Layout)) {
        if let CellKind::Prompt { tokens } = cell.kind
            && let Some(path) = drive::ask_path(client, tokens).await
        {
            watcher.event(Event::Layout { arm: boot.arm, tokens, chunks: path.chunks })?;
        }
    }

    let (profile, prompts) = (&primed.profile, &agenda.prompts);
    let mut session = Session { client, profile, prompts, round: boot.round, think: plan.think, observer: watcher };
    let all_on_card = agenda.all_on_card(boot.arm).contains(&true);
    if session.gives_finite_odds(all_on_card).await? {
        for cell in &boot.warm_ups {
            session.run(cell, Phase::WarmUp, 0).await?;
        }
        sampler.sample_now();
        for cell in &agenda.cells {
            for repeat in 0..plan.runs {
                session.run(cell, Phase::Measured, repeat).await?;
            }
        }
    }
    sampler.sample_now();
    session.observer.event(Event::CellsEnded)?;
    for answers in &boot.answers {
        for prompt in &agenda.probes {
            session.probe(prompt, agenda.whole_vocabulary, answers).await?;
        }
    }
    for &(tokens, depth) in agenda.needles.iter().filter(|_| boot.needles) {
        session.needle(tokens, depth, all_on_card).await?;
    }
    Ok(())
}

/// Passes a boot's events to the records and the terminal, and gives up on a server that is gone.
struct Watcher<'a> {
    run: &'a Run,
    recorder: &'a Recorder,
    boot: &'a Pending,
    pace: Pace,
    /// Deadlines missed in a row.
    timeouts: u32,
    last_failed: bool,
}

impl Observer for Watcher<'_> {
    fn step(&mut self, label: &str, work: Work) {
        self.run.progress.step(label, self.pace.of(work));
    }

    fn event(&mut self, event: Event) -> Result<()> {
        self.run.progress.show(&event);
        self.recorder.record(Some(self.boot.number), event)
    }

    fn outcome(&mut self, fault: Option<&Fault>) -> Result<()> {
        self.last_failed = fault.is_some();
        self.timeouts =
            if fault.is_some_and(|fault| fault.kind == FaultKind::Deadline) { self.timeouts + 1 } else { 0 };
        match fault {
            Some(fault) if fault.kind == FaultKind::Key => Err(wrong_key(fault)),
            Some(fault) if fault.kind == FaultKind::Unreachable => {
                Err(Down("the server stopped listening".into()).into())
            }
            _ if self.timeouts == 2 => Err(Down("the server missed two deadlines in a row".into()).into()),
            _ => Ok(()),
        }
    }
}
