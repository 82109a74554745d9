//! Turns a command line into an experiment, and refuses what cannot work before anything is started.

mod arms;
mod cells;
mod launcher;
mod options;
mod order;
mod probes;
mod setup;
#[cfg(test)]
mod tests;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};

pub use cells::{agent_turn_tokens, beyond, context_needed, prompt_cell};
pub use launcher::{Kind, Launcher, flag_value};
pub use options::{AbbaOptions, KernelOptions, MODEL_VARIABLE, Options, SweepOptions};
pub use probes::PROBE_REPLY_TOKENS;
pub use setup::{NotedFile, Setup, WantedModel};

use crate::record::{Job, Metric, Plan};
use arms::Variant;
use launcher::Server;

const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

/// The user asked for something impossible: exit code 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// Returns a [`Usage`] error.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::plan::Usage(format!($($message)*)).into())
    };
}
pub(crate) use refuse;

pub fn suite(options: &Options) -> Result<Setup> {
    on_one_server(Job::Suite, options, arms::named(options)?)
}

pub fn parity(options: &Options) -> Result<Setup> {
    on_one_server(Job::Parity, options, arms::named(options)?)
}

pub fn sweep(sweep: &SweepOptions) -> Result<Setup> {
    if !sweep.options.arms.is_empty() || !sweep.options.arm.is_empty() {
        refuse!("sweep names its own arms: leave out --arms and --arm, and put shared engine flags after --");
    }
    let (flag, variants) = arms::swept(&sweep.set, sweep.baseline.as_deref())?;
    let mut setup = on_one_server(Job::Sweep, &sweep.options, variants)?;
    setup.plan.swept_flag = Some(flag);
    Ok(setup)
}

pub fn abba(abba: &AbbaOptions) -> Result<Setup> {
    let options = &abba.options;
    if !options.arms.is_empty() {
        refuse!("abba names its own arms: leave out --arms. --arm 'b=FLAGS' gives flags to one side");
    }
    if options.url.is_some() || options.server_command.is_some() || options.config.is_some() {
        refuse!("abba starts --binary-a or --command-a, and likewise b: leave out --url, --command and --config");
    }
    let server = |binary: &Option<String>, command: &Option<String>| match command {
        Some(command) => Server::command(command),
        None => Server::engine(binary.as_deref()),
    };
    let servers = [server(&abba.binary_a, &abba.command_a)?, server(&abba.binary_b, &abba.command_b)?];
    let arms = arms::sides(&["a", "b"], &options.arm)?.into_iter().zip(servers).collect();
    experiment(Job::Abba, options, arms)
}

pub fn kernel(options: &KernelOptions) -> Result<Setup> {
    let list = |items: Vec<String>| items.join(",");
    let mut flags = vec!["--chunks".into(), list(options.chunks.iter().map(|chunk| chunk.0.to_string()).collect())];
    if !options.only.is_empty() {
        flags.extend(["--only".into(), list(options.only.clone())]);
    }
    flags.extend(options.gpu.iter().flat_map(|gpu| ["--gpu".into(), gpu.to_string()]));
    flags.extend(options.engine_flags.clone());

    let builds = match &options.binary_b {
        Some(b) => vec![("a", options.binary_a.as_deref()), ("b", Some(b.as_str()))],
        None => vec![("default", options.binary_a.as_deref())],
    };
    if builds.len() == 1 && !options.fail_on.is_empty() {
        refuse!("--fail-on compares builds, and there is only one: add --binary-b");
    }
    let names: Vec<&str> = builds.iter().map(|(name, _)| *name).collect();
    let sides = arms::sides(&names, &options.arm)?.into_iter().zip(&builds);
    let arms = sides.map(|(side, (_, binary))| Ok(Server::engine(*binary)?.timing_kernels(side, &flags)));
    let (arms, launchers) = arms.collect::<Result<_>>()?;
    let boots = options.boots.unwrap_or(if builds.len() == 1 { 1 } else { 3 });
    let plan = Plan {
        job: Job::Kernel,
        suite: "kernel".into(),
        arms,
        order: options.order,
        schedule: order::schedule(builds.len(), boots, options.order),
        runs: 1,
        margin_pct: options.margin,
        fail_on: options.fail_on.clone(),
        ..Plan::default()
    };
    let KernelOptions { gpu, ready_timeout: ready_timeout_s, quiet, .. } = *options;
    Ok(Setup { plan, launchers, gpu, ready_timeout_s, quiet, out: options.out.clone(), ..Setup::default() })
}

fn on_one_server(job: Job, options: &Options, variants: Vec<Variant>) -> Result<Setup> {
    let server = match (&options.url, &options.server_command, &options.config) {
        (Some(url), ..) => {
            if variants.len() > 1 || options.boots.is_some_and(|boots| boots > 1) {
                refuse!("--url measures one running server, as one arm in one boot: use --command to compare arms");
            }
            Server::url(url)?
        }
        (_, Some(command), _) => Server::command(command)?,
        (.., Some(config)) => Server::original(config)?,
        _ => Server::engine(None)?,
    };
    experiment(job, options, variants.into_iter().map(|variant| (variant, server.clone())).collect())
}

fn experiment(job: Job, options: &Options, arms: Vec<(Variant, Server)>) -> Result<Setup> {
    arms::check_names(arms.iter().map(|(variant, _)| variant.name.as_str()))?;
    let count = arms.len();
    if options.compare_only.is_some() {
        refuse!("--compare-only runs nothing, so it takes no subcommand");
    }
    if let Some(old) = options.compare.as_ref().filter(|old| !old.exists()) {
        refuse!("--compare {}: no such file or folder", old.display());
    }
    if count == 1 && (options.until_decided || options.control.is_some() || !options.fail_on.is_empty()) {
        refuse!("--control, --until-decided and --fail-on compare arms, and there is only one: add --arms or --arm");
    }
    let selection = cells::select(job, options)?;
    let is_judged_by = |metric: Metric| selection.cells.iter().any(|cell| metric.judges(cell.kind));
    if options.primary == Metric::TotalTps && !is_judged_by(Metric::TotalTps) {
        refuse!("--primary total_tps is the throughput of several clients: add --clients");
    }
    let also_decide = [Metric::TotalTps].into_iter().filter(|&metric| is_judged_by(metric)).collect();
    let boots = options.boots.unwrap_or(match job {
        _ if options.until_decided => 12,
        Job::Parity => 1,
        _ if count == 1 => 1,
        _ if options.quick || job == Job::Sweep => 2,
        _ => 3,
    });
    let mut schedule = order::schedule(count, boots, options.order);
    if job == Job::Parity && boots == 1 && options.url.is_none() {
        schedule.push(order::SECOND_BASELINE_BOOT);
    }

    let config = arms[0].1.config();
    let configured_port = config.and_then(|config| u16::try_from(config["port"].as_u64()?).ok());
    let configured_key = config.and_then(|config| config["api_key"].as_str()).filter(|key| !key.is_empty());
    let port = options.port.or(configured_port);
    let api_key = options.api_key.clone().or(configured_key.map(String::from));
    let (arms, launchers): (Vec<_>, Vec<Launcher>) =
        arms.iter().map(|(variant, server)| server.serving(variant, options)).collect::<Result<_>>()?;

    let flagged_model = launcher::model_flag(&options.engine_flags).map(String::from);
    let named_model = options.named_model();
    let takes_model = launchers.iter().any(Launcher::takes_model);
    let required_model = options.model.as_ref().filter(|model| !model.is_empty());
    if let Some(model) = required_model.filter(|model| launchers.iter().all(|launcher| launcher.overrides_model(model)))
    {
        refuse!("--model {model} would not be measured, since every arm names a model of its own: leave one out");
    }
    let parity_text = options.parity_text.as_deref().map(read_users_file).transpose()?;
    let plan = Plan {
        job,
        suite: selection.suite,
        model: takes_model.then(|| named_model.clone().unwrap_or(DEFAULT_MODEL.into())).or(flagged_model),
        arms,
        swept_flag: None,
        cells: selection.cells,
        order: options.order,
        schedule,
        looks: if options.until_decided { order::looks(count, boots)? } else { Vec::new() },
        also_decide,
        runs: options.runs.unwrap_or(if boots == 1 { 3 } else { 1 }),
        think: options.think,
        seed: options.seed.unwrap_or_else(|| fastrand::u64(1..1_000_000_000)),
        max_context: None,
        control: selection.control,
        primary: options.primary,
        margin_pct: options.margin,
        parity: probes::select(job, count, options, &selection.named, parity_text.as_deref())?,
        fail_on: options.fail_on.clone(),
    };
    Ok(Setup {
        plan,
        launchers,
        model_file: None,
        parity_text,
        default_model: takes_model && named_model.is_none(),
        requires_model: required_model.is_some(),
        named_model,
        model_files: Vec::new(),
        required: selection.named.into_iter().chain(probes::named_needles(options)).collect(),
        api_key,
        port,
        gpu: options.gpu,
        ready_timeout_s: options.ready_timeout,
        request_timeout_s: options.request_timeout,
        out: options.out.clone(),
        compare: options.compare.as_deref().map(std::path::absolute).transpose()?,
        quiet: options.quiet,
    })
}

/// Reads a suite, a configuration or a text.
fn read_users_file(path: &Path) -> Result<String> {
    const LIMIT: u64 = 1 << 20;
    let mut text = String::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(LIMIT + 1).read_to_string(&mut text));
    if read.with_context(|| Usage(path.display().to_string()))? as u64 > LIMIT {
        refuse!("{}: larger than the limit of 1 MiB", path.display());
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}
