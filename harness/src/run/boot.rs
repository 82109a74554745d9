//! One boot: a fresh server, its warm-up, the cells, and then all that is untimed. Paired arms take turns in one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};

use super::agenda::{Agenda, no_perplexity};
use super::pending::Pending;
use super::progress::Pace;
use super::server::{Down, Running, wrong_key};
use super::{Run, boot_records, paired};
use crate::drive::{self, Client, Fault, FaultKind, Observer, Profile, Session, Work};
use crate::launch::Sampler;
use crate::record::{Cell, CellKind, Control, Event, Outcome, Phase, Recorder};

/// One process, from its start to its end.
struct Sitting<'a> {
    run: &'a Run,
    agenda: &'a Agenda,
    /// One for each arm that the process serves.
    boots: &'a [Pending],
    /// Set once the server's log could quote a replayed request. It is not recorded from then on.
    is_log_private: Arc<AtomicBool>,
}

/// Runs `boots` in one process, which is started as the first one's arm and has that one's log and samples.
pub async fn run(run: &Run, recorder: &Arc<Recorder>, agenda: &Agenda, boots: &[Pending]) -> Result<()> {
    let sitting = Sitting { run, agenda, boots, is_log_private: Arc::default() };
    let (first, is_private) = (&boots[0], Arc::clone(&sitting.is_log_private));
    let mut log = boot_records::open(recorder, first)?;
    for boot in &boots[1..] {
        boot_records::open(recorder, boot)?(&format!(
            "The process and its log are those of {}.",
            run.arm_name(first.arm)
        ));
    }
    let log = move |line: &str| {
        if !is_private.load(Ordering::SeqCst) {
            log(line);
        }
    };
    let mut running = Running::start(run, first.arm, Box::new(log))?;
    let sampler =
        boot_records::sampler(run, recorder, first, running.process.as_ref().map(|process| process.members().clone()));
    let down = |error: anyhow::Error| error.downcast::<Down>().map(|Down(reason)| Some(reason));
    let (outcome, error) = match running.ready(run.setup.ready_timeout_s).await {
        Err(error) => (Outcome::FailedToLoad, down(error)?),
        Ok(load_s) => {
            let watcher =
                |boot| Watcher { run, recorder, boot, pace: Pace::default(), timeouts: 0, last_failed: false };
            let mut watchers: Vec<Watcher> = boots.iter().map(watcher).collect();
            let gave_up =
                sitting.measure(&mut watchers, &running.client, &sampler, load_s).await.map(|()| None).or_else(down)?;
            // A server's connections close a moment before it can be seen to have ended.
            let patience = Duration::from_secs(watchers.iter().any(|watcher| watcher.last_failed).into());
            let status = running.exit_status(patience).await;
            let error = status.map(|status| format!("the server ended ({status})")).or(gave_up);
            (if error.is_some() { Outcome::Crashed } else { Outcome::Completed }, error)
        }
    };
    drop(sampler);
    let tail = running.stop().filter(|_| !sitting.is_log_private.load(Ordering::SeqCst));
    boots.iter().try_for_each(|boot| boot_records::close(run, recorder, boot, outcome, error.clone(), tail.clone()))
}

impl Sitting<'_> {
    async fn measure(
        &self,
        watchers: &mut [Watcher<'_>],
        client: &Client,
        sampler: &Sampler,
        load_s: Option<f64>,
    ) -> Result<()> {
        let Self { run, agenda, boots, .. } = *self;
        let plan = &run.setup.plan;
        // Asked in every boot, since automatic sizes follow the memory that is free.
        let mut server = Profile::ask(client, &run.setup.wanted_model(boots[0].arm))
            .await
            .map_err(|fault| wrong_key(&fault))?
            .server;
        server.model.fingerprint = run.setup.launchers[boots[0].arm].fingerprint.clone();
        run.cards.follow(&server);

        let mut arms = Vec::new();
        for watcher in watchers.iter_mut() {
            let primed = agenda.arms[watcher.boot.arm].as_ref().context("a boot of a dropped arm")?;
            let switches = plan.paired.then(|| paired::switches(&primed.profile));
            server.settings.extend(switches.iter().filter_map(|all| all.as_object().cloned()).flatten());
            watcher.pace = primed.pace;
            watcher.event(Event::Ready { load_s, server: Box::new(server.clone()) })?;
            arms.push((client.switched_to(switches), &primed.profile));
        }
        let mut sessions = Vec::new();
        for ((watcher, (client, profile)), boot) in watchers.iter_mut().zip(&arms).zip(boots) {
            let (prompts, round, paired_arm) = (&agenda.prompts, boot.round, plan.paired.then_some(boot.arm));
            sessions.push(Session {
                client,
                profile,
                prompts,
                round,
                think: plan.think,
                paired_arm,
                observer: watcher,
            });
        }

        let mut are_sound = Vec::new();
        for (session, boot) in sessions.iter_mut().zip(boots) {
            are_sound.push(self.warm_up(session, boot).await?);
        }
        sampler.sample_now();
        let mut sound: Vec<_> = sessions.iter_mut().zip(&are_sound).filter_map(|(arm, is)| is.then_some(arm)).collect();
        for (cell, repeat) in agenda.turns(plan, boots[0].round) {
            self.take_turns(&mut sound, cell, repeat).await?;
        }
        sampler.sample_now();
        sessions.iter_mut().try_for_each(|session| session.observer.event(Event::CellsEnded))?;
        for ((session, boot), is_sound) in sessions.iter_mut().zip(boots).zip(are_sound) {
            self.probe(session, boot).await?;
            for cell in boot.profiled.iter().filter(|_| is_sound) {
                session.run(cell, Phase::Profile, 0, 0).await?;
            }
        }
        Ok(())
    }

    /// Returns whether the arm's model gives finite odds. One that does not is not timed.
    async fn warm_up(&self, session: &mut Session<'_>, boot: &Pending) -> Result<bool> {
        for cell in self.agenda.cells.iter().filter(|_| self.run.setup.plan.control == Some(Control::Layout)) {
            if let CellKind::Prompt { tokens } = cell.kind
                && let Some(path) = drive::ask_path(session.client, tokens).await
            {
                session.observer.event(Event::Layout { arm: boot.arm, tokens, chunks: path.chunks })?;
            }
        }
        let is_sound = session.gives_finite_odds(self.agenda.all_on_card(boot.arm).contains(&true)).await?;
        for cell in boot.warm_ups.iter().filter(|_| is_sound) {
            session.run(cell, Phase::WarmUp, 0, 0).await?;
        }
        Ok(is_sound)
    }

    /// One run of the cell in each arm. The order is mirrored from one turn to the next and from boot to boot, so that
    /// what a request leaves behind for the next one falls on all arms alike.
    async fn take_turns(&self, sessions: &mut [&mut Session<'_>], cell: &Cell, repeat: u32) -> Result<()> {
        // Our own engine logs no text of a request.
        if matches!(cell.kind, CellKind::Replay { .. }) && sessions.iter().any(|session| !session.profile.native) {
            self.is_log_private.store(true, Ordering::SeqCst);
        }
        for part in 0..drive::parts_of(cell) {
            let is_mirrored = (self.boots[0].round + repeat + part) % 2 == 1;
            for turn in 0..sessions.len() {
                let arm = if is_mirrored { sessions.len() - 1 - turn } else { turn };
                sessions[arm].run(cell, Phase::Measured, repeat, part).await?;
            }
        }
        Ok(())
    }

    async fn probe(&self, session: &mut Session<'_>, boot: &Pending) -> Result<()> {
        let agenda = self.agenda;
        for answers in &boot.answers {
            for prompt in &agenda.probes {
                session.probe(prompt, agenda.whole_vocabulary, answers).await?;
            }
        }
        for &(tokens, depth) in agenda.needles.iter().filter(|_| boot.needles) {
            session.needle(tokens, depth, agenda.all_on_card(boot.arm).contains(&true)).await?;
        }
        if boot.quality && no_perplexity(session.profile).is_none() {
            session.score(&self.run.setup.quality_text).await?;
        }
        for (item, task) in (0..).zip(&self.run.setup.tasks).filter(|_| boot.quality) {
            session.answer(item, task).await?;
        }
        Ok(())
    }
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
        self.run.progress.show(self.run.setup.plan.paired.then(|| self.run.arm_name(self.boot.arm)), &event);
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
