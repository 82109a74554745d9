//! Takes a plan through the stages: prime every arm, run the boots, and report whatever was measured.

mod agenda;
mod boot;
mod boot_records;
mod folder;
mod identity;
mod kernel;
mod model;
mod pending;
mod prime;
mod private;
mod progress;
mod secrets;
mod server;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::launch::{self, Cards, Hashes, Members};
use crate::plan::{Setup, refuse};
use crate::record::{Event, Experiment, FORMAT, Finding, Job, Machine, Recorder, Records, Tool};
use crate::scrub::Scrubber;
use crate::{analyse, record, report};
use agenda::Agenda;
use private::Private;
use progress::Progress;

const INTERRUPTED: u8 = 130;

/// What every step of a run needs.
struct Run {
    setup: Setup,
    /// Marks the processes of this sitting. It begins with the experiment's id.
    mark: String,
    resumed: bool,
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

pub fn start(mut setup: Setup) -> Result<ExitCode> {
    let (began, started) = (Instant::now(), jiff::ZonedDateTime::now());
    if setup.api_key.as_ref().is_some_and(|key| !key.bytes().all(|byte| matches!(byte, b' '..=b'~'))) {
        refuse!("the API key has a character that a request's header cannot hold: it must be printable ASCII");
    }
    launch::Port::claim(setup.port)?;
    folder::check_writable(&setup.out)?;
    let progress = Progress::new(setup.quiet);
    if !model::prepare(&mut setup, &progress)? {
        return Ok(ExitCode::FAILURE);
    }
    let id = format!("{:016x}", fastrand::u64(..));
    let words: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let mut run = Run::new(setup, &words, &id, progress)?;
    let mut folder = None;
    let ended = until_interrupted(async {
        identity::note(&mut run).await?;
        let survey = prime::survey(&run, &[]).await?;
        let (agenda, decisions) = Agenda::decide(&run, &survey)?;
        let own = record::Build::from_version(strata_engine::VERSION);
        let experiment = Experiment {
            format: FORMAT,
            id: id.clone(),
            started: started.strftime("%Y-%m-%dT%H:%M:%S%:z").to_string(),
            tool: Tool { version: env!("CARGO_PKG_VERSION").into(), commit: own.commit },
            command: ["strata-bench".into()].into_iter().chain(words).collect(),
            machine: launch::describe_machine(&run.cards, run.setup.model_file.as_deref()),
            plan: run.setup.plan.clone(),
        };
        let path = folder::create(&run.setup.out, &experiment, survey.first_server(), &run.scrubber)?;
        let private = Private::create(&path, &run.setup)?;
        if let Err(error) = private.seal(&id) {
            run.progress.warn(&format!("warning: if this run is interrupted, resume will need --adopt: {error:#}"));
        }
        let recorder = Arc::new(Recorder::create(&path, &experiment, run.scrubber.clone(), began)?);
        let folder = folder.insert(Folder { recorder, private });
        survey.record(&folder.recorder)?;
        decisions.into_iter().try_for_each(|event| folder.recorder.record(None, event))?;
        run.boots(folder, &agenda).await
    });
    run.conclude(folder, ended)
}

/// With `adopt`, the user vouches for commands that are not sealed as theirs.
pub fn resume(path: &Path, quiet: bool, adopt: bool) -> Result<ExitCode> {
    let private = Private::open(path)?;
    let records = Records::read(path)?;
    let Experiment { id, machine, plan, .. } = &records.experiment;
    if records.is_finished() || analyse::run::Run::new(&records).missing_boots().is_empty() {
        eprintln!("{} has all its boots, so nothing is run.", path.display());
        if !records.is_finished() {
            close_records(&Recorder::open(path, Scrubber::default())?)?;
        }
        let compare = private.setup(id).ok().and_then(|setup| setup.compare);
        return finish(path, private, &plan.fail_on, compare.as_deref(), &Progress::new(quiet));
    }
    if adopt {
        private.seal(id)?;
    }
    let setup = private.setup(id)?;
    // Only a run whose guard was killed with it has left anything.
    Members::marked(&format!("{id}-")).kill();

    let run = Run { resumed: true, ..Run::new(setup, &[], id, Progress::new(quiet))? };
    (0..run.setup.launchers.len()).try_for_each(|arm| identity::verify(&run, arm))?;
    let hardware = |machine: &Machine| {
        let names = machine.gpus.iter().map(|gpu| &gpu.name).chain(&machine.cpu);
        names.map(|name| run.scrubber.text(name)).collect::<Vec<_>>()
    };
    let same = hardware(machine) == hardware(&launch::describe_machine(&run.cards, None));
    ensure!(same, "{}: the run began on another processor or card", path.display());
    let folder = Folder { recorder: Arc::new(Recorder::open(path, run.scrubber.clone())?), private };
    let ended = until_interrupted(async {
        let time = jiff::ZonedDateTime::now().strftime("%Y-%m-%dT%H:%M:%S%:z").to_string();
        folder.recorder.record(None, Event::Resumed { time })?;
        let survey = prime::survey(&run, &agenda::dropped_arms(&records)).await?;
        survey.record(&folder.recorder)?;
        run.boots(&folder, &Agenda::recall(&run, &survey, &records)).await
    });
    run.conclude(Some(folder), ended)
}

impl Run {
    /// `words` is the command line, if it is to be recorded.
    fn new(setup: Setup, words: &[String], experiment_id: &str, progress: Progress) -> Result<Self> {
        let mark = format!("{experiment_id}-{:08x}", fastrand::u32(..));
        let cards = Arc::new(Cards::open(setup.gpu));
        let scrubber = secrets::scrubber(&setup, words, &cards)?;
        Ok(Self { cards, hashes: Hashes::default(), setup, mark, resumed: false, progress, scrubber })
    }

    fn arm_name(&self, arm: usize) -> &str {
        &self.setup.plan.arms[arm].name
    }

    /// Runs the boots that have not ended yet.
    async fn boots(&self, folder: &Folder, agenda: &Agenda) -> Result<()> {
        let (plan, recorder) = (&self.setup.plan, &folder.recorder);
        self.progress.say(&format!("Writing to {}", recorder.folder().display()));
        let remaining = agenda.remaining(&recorder.records(), &folder.private);
        self.progress.announce(plan, &remaining);
        for number in 0..plan.schedule.len() {
            let records = recorder.records();
            if let Some(boot) = agenda.remaining(&records, &folder.private).iter().find(|boot| boot.number == number) {
                identity::verify(self, boot.arm)?;
                self.progress.begin_boot(plan, boot);
                match plan.job {
                    Job::Kernel => kernel::run(self, recorder, boot).await?,
                    _ => boot::run(self, recorder, agenda, boot).await?,
                }
            }
            let boots = number + 1;
            if plan.looks.contains(&boots) && look(recorder, boots)? {
                self.progress.say(&format!("Decided after {boots} boots."));
                break;
            }
        }
        recorder.record(None, Event::Finished)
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

/// Writes the lines that follow the last boot, for a run that was killed before them.
fn close_records(recorder: &Recorder) -> Result<()> {
    let records = recorder.records();
    let has_stopped = analyse::run::Run::new(&records).stopped_after().is_some();
    if let Some(&boots) = records.experiment.plan.looks.last().filter(|_| !has_stopped) {
        look(recorder, boots)?;
    }
    recorder.record(None, Event::Finished)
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

/// Whether `--until-decided` stops here. A look that is on record is not taken again.
fn look(recorder: &Recorder, boots: usize) -> Result<bool> {
    let records = recorder.records();
    let earlier = records.events().find_map(|event| match *event {
        Event::Looked { boots: at, decided } if at == boots => Some(decided),
        _ => None,
    });
    if let Some(decided) = earlier {
        return Ok(decided);
    }
    let decided = analyse::is_decided(&records);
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
