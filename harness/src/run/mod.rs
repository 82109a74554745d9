//! Takes a plan through the stages: prime every arm, run the boots, and report whatever was measured.

mod agenda;
mod boot;
mod folder;
mod identity;
mod kernel;
mod model;
mod prime;
mod progress;
mod server;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::launch::{self, Cards, Hashes, Members};
use crate::plan::Setup;
use crate::record::{Event, Experiment, FORMAT, Finding, Job, Machine, Recorder, Records, Tool};
use crate::scrub::Scrubber;
use crate::{analyse, record, report};
use agenda::Agenda;
use folder::Private;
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
}

/// A run's folder, open for writing.
struct Folder {
    recorder: Arc<Recorder>,
    private: Private,
}

pub fn start(mut setup: Setup) -> Result<ExitCode> {
    let (began, started) = (Instant::now(), jiff::ZonedDateTime::now());
    launch::Port::claim(setup.port)?;
    folder::check_writable(&setup.out)?;
    let progress = Progress::new(setup.quiet);
    if !model::prepare(&mut setup, &progress)? {
        return Ok(ExitCode::FAILURE);
    }
    let id = format!("{:016x}", fastrand::u64(..));
    let mut run = Run::new(setup, &id, progress);
    let mut folder = None;
    let ended = until_interrupted(async {
        identity::note(&mut run).await?;
        let survey = prime::survey(&run, &[]).await?;
        let (agenda, decisions) = Agenda::decide(&run, &survey)?;
        let own = record::Build::from_version(strata_engine::VERSION);
        let words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
        let experiment = Experiment {
            format: FORMAT,
            id: id.clone(),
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
    let Experiment { id, machine, .. } = &records.experiment;
    // Only a run whose guard was killed with it has left anything.
    Members::marked(&format!("{id}-")).kill();

    let run = Run { resumed: true, ..Run::new(setup, id, Progress::new(quiet)) };
    (0..run.setup.launchers.len()).try_for_each(|arm| identity::verify(&run, arm))?;
    let hardware = |machine: &Machine| {
        let names = machine.gpus.iter().map(|gpu| &gpu.name).chain(&machine.cpu);
        names.map(|name| run.scrubber().text(name)).collect::<Vec<_>>()
    };
    let same = hardware(machine) == hardware(&launch::describe_machine(&run.cards, None));
    ensure!(same, "{}: the run began on another processor or card", path.display());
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
    fn new(setup: Setup, experiment_id: &str, progress: Progress) -> Self {
        let mark = format!("{experiment_id}-{:08x}", fastrand::u32(..));
        Self {
            cards: Arc::new(Cards::open(setup.gpu)),
            hashes: Hashes::default(),
            setup,
            mark,
            resumed: false,
            progress,
        }
    }

    fn scrubber(&self) -> Scrubber {
        let secrets = self.cards.serial_numbers().into_iter().chain(self.setup.api_key.clone());
        let scrubber = secrets.fold(Scrubber::for_this_machine(), |scrubber, secret| scrubber.with_secret(&secret));
        let urls = self.setup.plan.arms.iter().filter_map(|arm| reqwest::Url::parse(arm.url.as_ref()?).ok());
        urls.fold(scrubber, |scrubber, url| scrubber.with_host(url.host_str().unwrap_or_default()))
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
        private.remove()?;
        let outcome = print_report(path)?;
        self.progress.say("Its README.md is the report, and pull-request.txt is ready for a pull request.");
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
