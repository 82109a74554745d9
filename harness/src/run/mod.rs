//! Takes a plan through the stages: prime every arm, run the boots, and report whatever was measured.

mod agenda;
mod bisect;
mod boot;
mod boot_records;
mod checkout;
mod folder;
mod identity;
mod kept;
mod kernel;
mod later;
mod model;
mod paired;
mod pending;
mod prime;
mod private;
mod progress;
mod secrets;
mod server;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};

pub use bisect::bisect;
pub use later::{extend, resume};

use crate::launch::{self, Cards, Hashes};
use crate::plan::{Setup, refuse};
use crate::record::{Event, Experiment, FORMAT, Finding, Job, Recorder, Records, Tool};
use crate::scrub::Scrubber;
use crate::{analyse, record, report};
use agenda::Agenda;
use private::Private;
use progress::Progress;

const INTERRUPTED: u8 = 130;

/// Whether the records so far settle what a run is for.
type Settled<'a> = dyn Fn(&Records) -> bool + 'a;

/// What every step of a run needs.
struct Run {
    setup: Setup,
    /// Marks the processes of this sitting. It begins with the experiment's id.
    mark: String,
    resumed: bool,
    /// Set for one of `bisect`'s trials, whose folder is thrown away. It stops at the first look where this holds.
    trial: Option<Box<Settled<'static>>>,
    cards: Arc<Cards>,
    hashes: Hashes,
    progress: Progress,
    scrubber: Scrubber,
}

/// A run's folder, open for writing.
struct Folder {
    recorder: Arc<Recorder>,
    private: Private,
}

pub fn start(setup: Setup) -> Result<ExitCode> {
    Ok(start_after(setup, Vec::new())?.0)
}

/// Runs an experiment whose records open with `earlier` events. Returns its folder too, if it has one.
fn start_after(setup: Setup, earlier: Vec<Event>) -> Result<(ExitCode, Option<PathBuf>)> {
    let Some(mut run) = Run::prepare(setup)? else { return Ok((ExitCode::FAILURE, None)) };
    let mut folder = None;
    let ended = until_interrupted(run.conduct(earlier, &mut folder));
    let path = folder.as_ref().map(|folder| folder.recorder.folder().to_owned());
    Ok((run.conclude(folder, ended)?, path))
}

/// The command line, without the program.
fn words() -> Vec<String> {
    std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect()
}

/// RFC 3339, with the local offset.
fn now() -> String {
    jiff::ZonedDateTime::now().strftime("%Y-%m-%dT%H:%M:%S%:z").to_string()
}

impl Run {
    /// `words` is the command line, if it is to be recorded.
    fn new(setup: Setup, words: &[String], experiment_id: &str, progress: Progress) -> Result<Self> {
        let mark = format!("{experiment_id}-{:08x}", fastrand::u32(..));
        let cards = Arc::new(Cards::open(&Vec::from_iter(setup.gpu.iter().chain(&setup.further_gpus).copied())));
        let scrubber = secrets::scrubber(&setup, words, &cards)?;
        Ok(Self { cards, hashes: Hashes::default(), setup, mark, resumed: false, trial: None, progress, scrubber })
    }

    /// Does all that comes before a server's start. `None` if our own engine cannot open the model, and has said why.
    fn prepare(mut setup: Setup) -> Result<Option<Self>> {
        if setup.api_key.as_ref().is_some_and(|key| !key.bytes().all(|byte| matches!(byte, b' '..=b'~'))) {
            refuse!("the API key has a character that a request's header cannot hold: it must be printable ASCII");
        }
        launch::Port::claim(setup.port)?;
        folder::check_writable(&setup.out)?;
        let progress = Progress::new(setup.quiet);
        if !model::prepare(&mut setup, &progress)? {
            return Ok(None);
        }
        Self::new(setup, &words(), &format!("{:016x}", fastrand::u64(..)), progress).map(Some)
    }

    /// The first sitting. It sets `folder` as soon as there is one, so that an interrupted run is reported too.
    async fn conduct(&mut self, earlier: Vec<Event>, folder: &mut Option<Folder>) -> Result<()> {
        let (began, started) = (Instant::now(), now());
        let id = self.mark.split('-').next().unwrap_or_default().to_owned();
        identity::note(self).await?;
        let survey = prime::survey(self, &[]).await?;
        let (agenda, decisions) = Agenda::decide(self, &survey)?;
        survey.first_server().into_iter().for_each(|server| self.cards.follow(server));
        let own = record::Build::from_version(strata_engine::VERSION);
        let experiment = Experiment {
            format: FORMAT,
            id: id.clone(),
            started,
            tool: Tool { version: env!("CARGO_PKG_VERSION").into(), commit: own.commit },
            command: ["strata-bench".into()].into_iter().chain(words()).collect(),
            machine: launch::describe_machine(&self.cards, self.setup.model_file.as_deref()),
            plan: self.setup.plan.clone(),
        };
        let path = folder::create(&self.setup, &experiment, survey.first_server(), &self.scrubber)?;
        let private = Private::create(&path, &self.setup)?;
        if self.trial.is_none() {
            if let Err(error) = private.seal(&id) {
                self.progress
                    .warn(&format!("warning: if this run is interrupted, resume will need --adopt: {error:#}"));
            }
            if let Err(error) = kept::store(&id, &self.setup) {
                self.progress.warn(&format!("warning: this run cannot be extended: {error:#}"));
            }
        }
        let recorder = Arc::new(Recorder::create(&path, &experiment, self.scrubber.clone(), began)?);
        let folder = folder.insert(Folder { recorder, private });
        survey.record(&folder.recorder)?;
        earlier.into_iter().chain(decisions).try_for_each(|event| folder.recorder.record(None, event))?;
        self.boots(folder, &agenda).await
    }

    fn arm_name(&self, arm: usize) -> &str {
        &self.setup.plan.arms[arm].name
    }

    /// Runs the boots that have not ended yet, and those that `tune` plans after them.
    async fn boots(&self, folder: &Folder, agenda: &Agenda) -> Result<()> {
        let recorder = &folder.recorder;
        self.progress.say(&format!("Writing to {}", recorder.folder().display()));
        self.planned_boots(folder, agenda).await?;
        while let Some(advance) = analyse::tune::next(&recorder.records()) {
            recorder.record(None, advance)?;
            self.planned_boots(folder, agenda).await?;
        }
        recorder.record(None, Event::Finished)
    }

    async fn planned_boots(&self, folder: &Folder, agenda: &Agenda) -> Result<()> {
        let recorder = &folder.recorder;
        let records = recorder.records();
        let plan = &records.experiment.plan;
        self.progress.announce(plan, &agenda.remaining(&records, &folder.private));
        for number in 0..plan.schedule.len() {
            let mut boots = agenda.remaining(&recorder.records(), &folder.private);
            boots.retain(|boot| boot.shown == plan.shown_number(number));
            if let Some(first) = boots.first() {
                identity::verify(self, first.arm)?;
                self.progress.begin_boot(plan, &boots);
                match plan.job {
                    Job::Kernel => kernel::run(self, recorder, first).await?,
                    _ => boot::run(self, recorder, agenda, &boots).await?,
                }
            }
            let boots = number + 1;
            if plan.looks.contains(&boots)
                && look(recorder, boots, self.trial.as_deref().unwrap_or(&analyse::is_decided))?
            {
                self.progress.say(&format!("Decided after {} boots.", plan.shown_number(number)));
                break;
            }
        }
        Ok(())
    }

    /// `ended` is `Ok(false)` after an interruption.
    fn conclude(&self, folder: Option<Folder>, ended: Result<bool>) -> Result<ExitCode> {
        self.progress.finish();
        let Some(Folder { recorder, private }) = folder else { return ended.map(|_| ExitCode::from(INTERRUPTED)) };
        let path = recorder.folder();
        if !matches!(ended, Ok(true)) {
            let reported = print_report(path);
            let quoted = path.to_string_lossy();
            eprintln!("To finish the run: strata-bench resume {}", shlex::try_quote(&quoted).unwrap_or_default());
            return ended.and(reported).map(|_| ExitCode::from(INTERRUPTED));
        }
        finish(path, private, &self.setup.plan.fail_on, self.setup.compare.as_deref(), &self.progress)
    }
}

/// All that follows the last record. Each step can be done again, so `resume` repeats them all after a kill in any.
fn finish(
    path: &Path,
    private: Private,
    fail_on: &[Finding],
    compare: Option<&Path>,
    progress: &Progress,
) -> Result<ExitCode> {
    private.remove()?;
    let outcome = print_report(path)?;
    progress.say("Its README.md is the report, and pull-request.txt is ready for a pull request.");
    // `resume .` names no parent.
    if let Some(Err(error)) = path.canonicalize()?.parent().map(report::rebuild_indexes) {
        progress.warn(&format!("warning: the indexes were not rebuilt: {error:#}"));
    }
    if let Some(old) = compare {
        let _ = writeln!(std::io::stdout(), "{}", report::compare_paths(old, path)?);
    }
    Ok(verdict(fail_on, &outcome))
}

/// Whether `--until-decided` stops here. A look that is on record is not taken again, and an extension has none.
fn look(recorder: &Recorder, boots: usize, is_settled: &Settled) -> Result<bool> {
    let records = recorder.records();
    if records.extensions() > 0 {
        return Ok(false);
    }
    let earlier = records.events().find_map(|event| match *event {
        Event::Looked { boots: at, decided } if at == boots => Some(decided),
        _ => None,
    });
    if let Some(decided) = earlier {
        return Ok(decided);
    }
    let decided = is_settled(&records);
    recorder.record(None, Event::Looked { boots, decided })?;
    Ok(decided)
}

fn print_report(folder: &Path) -> Result<report::Outcome> {
    let outcome = report::write_folder(folder)?;
    // A reader that has gone away does not undo the run.
    let _ = writeln!(std::io::stdout(), "{}\n\nResults: {}", outcome.closing_table.trim_end(), folder.display());
    Ok(outcome)
}

fn verdict(fail_on: &[Finding], outcome: &report::Outcome) -> ExitCode {
    let found = |finding: &Finding| match finding {
        Finding::Slower => outcome.slower,
        Finding::Parity => outcome.parity_differs,
        Finding::Quality => outcome.quality_is_worse,
    };
    ExitCode::from(if fail_on.iter().any(found) { 3 } else { outcome.failed.into() })
}

/// Whether the work ran to its end. Ctrl-C drops it, and with it any server.
fn until_interrupted(work: impl Future<Output = Result<()>>) -> Result<bool> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().context("starting the runtime")?;
    runtime.block_on(async {
        tokio::select! {
            biased;
            interruption = interruption() => interruption.map(|()| false),
            ended = work => ended.map(|()| true),
        }
    })
}

#[cfg(unix)]
async fn interruption() -> Result<()> {
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    tokio::select! {
        pressed = tokio::signal::ctrl_c() => Ok(pressed?),
        _ = terminate.recv() => Ok(()),
    }
}

#[cfg(not(unix))]
async fn interruption() -> Result<()> {
    Ok(tokio::signal::ctrl_c().await?)
}
