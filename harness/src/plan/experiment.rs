//! The plan of an experiment on servers, from its arms and the flags that all subcommands share.

use anyhow::Result;

use super::arms::{self, Variant};
use super::launcher::{self, Launcher, Server};
use super::{Options, Setup, cells, order, probes, refuse, tasks, users_files};
use crate::record::{Finding, Job, Metric, Order, Plan, Quality, short_hash};

const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

/// Each arm with the server that it starts.
fn with_servers(options: &Options, variants: Vec<Variant>) -> Result<Vec<(Variant, Server)>> {
    let shared = match (&options.url, &options.server_command, &options.config) {
        (None, None, None) => Server::engine(None)?,
        _ if variants.iter().any(|variant| variant.program.is_some()) => {
            refuse!("the arms name their own programs: leave out --url, --command and --config");
        }
        (Some(url), ..) => {
            if variants.len() > 1 || options.boots.is_some_and(|boots| boots > 1) {
                refuse!("--url measures one running server, as one arm in one boot: use --command to compare arms");
            }
            Server::url(url)?
        }
        (_, Some(command), _) => Server::command(command)?,
        (.., Some(config)) => Server::original(config)?,
    };
    let server = |variant: &Variant| variant.program.as_ref().map_or_else(|| Ok(shared.clone()), Server::of);
    variants.into_iter().map(|variant| server(&variant).map(|server| (variant, server))).collect()
}

pub fn experiment(job: Job, options: &Options, variants: Vec<Variant>) -> Result<Setup> {
    let (arms, primary) = (with_servers(options, variants)?, options.primary.unwrap_or_default());
    arms::check_names(arms.iter().map(|(variant, _)| variant.name.as_str()))?;
    let count = arms.len();
    if options.compare_only.is_some() {
        refuse!("--compare-only runs nothing, so it takes no subcommand");
    }
    if let Some(old) = options.compare.as_ref().filter(|old| !old.exists()) {
        refuse!("--compare {}: no such file or folder", old.display());
    }
    if count == 1
        && (options.until_decided || options.paired || options.control.is_some() || !options.fail_on.is_empty())
    {
        refuse!(
            "--control, --paired, --until-decided and --fail-on compare arms, and there is only one: add --arms or --arm"
        );
    }
    if options.fail_on.contains(&Finding::Quality) && options.quality.is_none() {
        refuse!("--fail-on quality needs --quality");
    }
    let selection = cells::select(job, options)?;
    let is_judged_by = |metric: Metric| selection.cells.iter().any(|cell| metric.judges(cell.kind));
    if primary == Metric::TotalTps && !is_judged_by(Metric::TotalTps) {
        refuse!("--primary total_tps is the throughput of several clients: add --clients");
    }
    let also_decide = [Metric::TotalTps].into_iter().filter(|&metric| is_judged_by(metric)).collect();
    let boots = options.boots.unwrap_or(match job {
        _ if options.until_decided => 12,
        _ if selection.cells.is_empty() || options.url.is_some() => 1,
        _ if options.paired || selection.range.is_some() => 4,
        _ if count == 1 => 1,
        _ if options.quick || job == Job::Sweep => 2,
        _ => 3,
    });
    // Paired arms take their turns within a boot.
    let order = if options.paired { Order::Interleaved } else { options.order };
    let mut schedule = order::schedule(count, boots, order);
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
    let parity_text = options.parity_text.as_deref().map(|path| users_files::read_text(path, 1)).transpose()?;
    let suite = selection.suite;
    let think = options.think || suite.think;
    let tasks = options.quality.as_ref().map_or(Ok(Vec::new()), |file| tasks::read(file.as_deref(), think))?;
    let own_text = options.quality_text.as_deref().map(|path| users_files::read_text(path, 8)).transpose()?;
    let quality_text =
        own_text.or(options.quality.as_ref().map(|_| strata_suites::perplexity_text())).unwrap_or_default();
    let quality = options.quality.as_ref().map(|file| Quality {
        tasks: tasks.len() as u32,
        tasks_hash: short_hash(&serde_json::json!(tasks).to_string()),
        text_hash: short_hash(&quality_text),
        own_tasks: file.is_some(),
        own_text: options.quality_text.is_some(),
    });
    let own_cells = suite.cells.into_iter().filter(|own| selection.cells.iter().any(|cell| cell.name == own.name));
    let own_prompts: std::collections::BTreeMap<_, _> = own_cells.map(|own| (own.name, own.prompts)).collect();
    let own_texts = own_prompts.iter().map(|(cell, prompts)| (cell.clone(), short_hash(&prompts.join("\0"))));
    let replayed = selection.replay.iter().map(|replay| ("replay".into(), replay.hash.clone()));
    let plan = Plan {
        job,
        suite: suite.name.unwrap_or("custom".into()),
        model: takes_model.then(|| named_model.clone().unwrap_or(DEFAULT_MODEL.into())).or(flagged_model),
        arms,
        swept_flag: None,
        cells: selection.cells,
        order,
        schedule,
        paired: options.paired,
        looks: if options.until_decided { order::looks(count, boots)? } else { Vec::new() },
        also_decide,
        runs: options.runs.unwrap_or(match boots {
            1 if selection.range.is_some() => 6,
            _ if options.paired || selection.range.is_some() => 2,
            _ if job == Job::Tune => 1,
            1 => 3,
            _ => 1,
        }),
        think,
        sampling: suite.sampling,
        text_version: Some(strata_suites::TEXT_VERSION),
        own_texts: own_texts.chain(replayed).collect(),
        slo: options.slo.unwrap_or_default(),
        profile: (count > 1 || selection.range.is_some()) && !options.no_profile,
        quality,
        range: selection.range,
        objective: Vec::new(),
        confirming_boots: 0,
        seed: options.seed.unwrap_or_else(|| fastrand::u64(1..1_000_000_000)),
        max_context: None,
        control: selection.control,
        primary,
        margin_pct: options.margin,
        parity: probes::select(job, count, options, &selection.named, parity_text.as_deref())?,
        fail_on: options.fail_on.clone(),
    };
    Ok(Setup {
        plan,
        launchers,
        model_file: None,
        parity_text,
        own_prompts,
        tasks,
        quality_text,
        name: options.name.clone(),
        replay: selection.replay,
        default_model: takes_model && named_model.is_none(),
        requires_model: required_model.is_some(),
        named_model,
        model_files: Vec::new(),
        required: selection.named.into_iter().chain(probes::named_needles(options)).collect(),
        api_key,
        port,
        gpu: options.gpu.first().copied(),
        further_gpus: options.gpu.iter().skip(1).copied().collect(),
        ready_timeout_s: options.ready_timeout,
        request_timeout_s: options.request_timeout,
        out: options.out.clone(),
        compare: options.compare.as_deref().map(std::path::absolute).transpose()?,
        quiet: options.quiet,
    })
}
