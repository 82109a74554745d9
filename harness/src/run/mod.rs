//! Takes a plan through the stages: prime every arm, run the boots, and report whatever was measured.

mod agenda;
mod boot;
mod folder;
mod kernel;
mod prime;
mod progress;
mod server;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::launch::{self, Cards, Members};
use crate::plan::{Kind, Setup, flag_value};
use crate::record::{Event, Experiment, FORMAT, Finding, Job, Recorder, Records, Tool};
use crate::scrub::Scrubber;
use crate::{analyse, record, report};
use agenda::Agenda;
use folder::Private;
use progress::Progress;

const INTERRUPTED: u8 = 130;

/// What every step of a run needs.
struct Run {
    setup: Setup,
    /// Marks the run's processes.
    id: String,
    resumed: bool,
    cards: Arc<Cards>,
    progress: Progress,
}

/// A run's folder, open for writing.
struct Folder {
    recorder: Arc<Recorder>,
    private: Private,
}

pub fn start(mut setup: Setup) -> Result<ExitCode> {
    let (began, started) = (Instant::now(), jiff::ZonedDateTime::now());
    launch::free_port(setup.port)?;
    folder::check_writable(&setup.out)?;
    let progress = Progress::new(setup.quiet);
    let mut model = None;
    if let Some(name) = &setup.plan.model {
        if setup.default_model {
            progress.warn(&format!("Using the default model, {name}; --model or STRATA_MODEL names another."));
        }
        // Another build may read a file that this one cannot. The engine has said why on the terminal.
        let needed = setup.launchers.iter().any(|launcher| launcher.kind == Kind::OwnEngine);
        model = launch::fetch_model(name, needed || !Path::new(name).exists())?;
        if needed && model.is_none() {
            return Ok(ExitCode::FAILURE);
        }
    }
    let file = model.as_ref().map(|model| model.path.as_str());
    let shared = file.and_then(|file| launch::fingerprint(Path::new(file)));
    for launcher in &mut setup.launchers {
        let own = || launch::fingerprint(Path::new(flag_value(&launcher.words, "--model")?));
        launcher.fingerprint = if launcher.takes_model() { shared.clone() } else { own() };
    }
    setup.settle(file, model.as_ref().and_then(|model| model.trained_context));

    let id = format!("{:016x}", fastrand::u64(..));
    let mut run = Run { cards: Arc::new(Cards::open(setup.gpu)), setup, id, resumed: false, progress };
    let mut folder = None;
    let ended = until_interrupted(async {
        run.describe_builds().await?;
        let survey = prime::survey(&run, &[]).await?;
        let (agenda, decisions) = Agenda::decide(&run, &survey)?;
        let own = record::Build::from_version(strata_engine::VERSION);
        let words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
        let experiment = Experiment {
            format: FORMAT,
            id: run.id.clone(),
            started: started.strftime("%Y-%m-%dT%H:%M:%S%:z").to_string(),
            tool: Tool { version: env!("CARGO_PKG_VERSION").into(), commit: own.commit },
            command: ["strata-bench".into()].into_iter().chain(words).collect(),
            machine: launch::describe_machine(&run.cards, run.setup.model_file.as_deref()),
            plan: run.setup.plan.clone(),
        };
        let path = folder::create(&run.setup.out, &experiment, survey.first_server(), &run.scrubber())?;
        let private = Private::create(&path, &run.setup)?;
        let recorder = Arc::new(Recorder::create(&path, &experiment, run.scrubber(), began)?);
        let folder = folder.insert(Folder { recorder, private });
        survey.record(&folder.recorder)?;
        decisions.into_iter().try_for_each(|event| folder.recorder.record(None, event))?;
        run.boots(folder, &agenda).await
    });
    run.conclude(folder, ended)
}

pub fn resume(path: &Path, quiet: bool) -> Result<ExitCode> {
    let records = Records::read(path)?;
    if records.is_finished() {
        eprintln!("{} is complete, so only its report is rebuilt.", path.display());
        return Ok(verdict(&records.experiment.plan.fail_on, &print_report(path)?));
    }
    let (private, setup) = Private::open(path)?;
    let id = records.experiment.id.clone();
    // Only a run whose guard was killed with it has left anything.
    Members::marked(&id).kill();
    for (arm, launcher) in setup.plan.arms.iter().zip(&setup.launchers) {
        let recorded = arm.build.as_ref().and_then(|build| build.sha256.clone());
        let same = launcher.program.as_deref().and_then(launch::file_hash) == recorded;
        ensure!(same, "the program of arm {} has changed since the run began: restore it, or start anew", arm.name);
    }

    let run = Run { cards: Arc::new(Cards::open(setup.gpu)), setup, id, resumed: true, progress: Progress::new(quiet) };
    let folder = Folder { recorder: Arc::new(Recorder::open(path, run.scrubber())?), private };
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
    fn scrubber(&self) -> Scrubber {
        let secrets = self.cards.serial_numbers().into_iter().chain(self.setup.api_key.clone());
        let scrubber = secrets.fold(Scrubber::for_this_machine(), |scrubber, secret| scrubber.with_secret(&secret));
        let urls = self.setup.plan.arms.iter().filter_map(|arm| reqwest::Url::parse(arm.url.as_ref()?).ok());
        urls.fold(scrubber, |scrubber, url| scrubber.with_host(url.host_str().unwrap_or_default()))
    }

    fn arm_name(&self, arm: usize) -> &str {
        &self.setup.plan.arms[arm].name
    }

    async fn describe_builds(&mut self) -> Result<()> {
        let Setup { plan, launchers, .. } = &mut self.setup;
        for (arm, launcher) in launchers.iter().enumerate() {
            plan.arms[arm].build = match launchers[..arm].iter().position(|other| other.program == launcher.program) {
                Some(other) => plan.arms[other].build.clone(),
                None => launch::describe_build(launcher, &self.id).await?,
            };
        }
        Ok(())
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
        private.remove()?;
        let outcome = print_report(path)?;
        if let Some(old) = &self.setup.compare {
            let _ = writeln!(std::io::stdout(), "{}", report::compare_paths(old, path)?);
        }
        if let Some(Err(error)) = path.parent().map(report::rebuild_indexes) {
            self.progress.warn(&format!("warning: the indexes were not rebuilt: {error:#}"));
        }
        Ok(verdict(&self.setup.plan.fail_on, &outcome))
    }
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
