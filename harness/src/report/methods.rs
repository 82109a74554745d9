//! METHODS.md: how to repeat the run, and how its figures were made.

use super::page::{Page, Table};
use super::text::{self, count, maybe};
use crate::analyse::Analysis;
use crate::analyse::health::outcome_name;
use crate::analyse::run::{Run, metric_name};
use crate::analyse::settings::flatten;
use crate::analyse::stopping::thresholds;
use crate::analyse::verdict::plain_percent;
use crate::record::{Boot, CellKind, Clock, Control, Event, Job, Order};

pub const METHODS_FILE: &str = "METHODS.md";

pub fn page(analysis: &Analysis) -> String {
    let run = &analysis.run;
    let mut page = Page::for_markdown();
    page.heading(1, "Methods");
    repeat(&mut page, run);
    hashes(&mut page, run);
    boots(&mut page, run);
    cells(&mut page, run);
    if run.arms().len() > 1 && (!run.cells.is_empty() || run.plan.job == Job::Kernel) {
        statistics(&mut page, run);
    }
    parity(&mut page, run);
    quality(&mut page, run);
    page.heading(2, "What was scrubbed");
    page.markdown(
        "Private text was replaced before anything was written, in the records, the logs and the command lines alike: \
         folders (`<path>`), user and host names (`<user>`, `<host>`), e-mail and network addresses (`<email>`, \
         `<address>`), keys and tokens (`<key>`), and serial numbers (`<serial>`). File names and version numbers stay.",
    );
    page.finish()
}

fn repeat(page: &mut Page, run: &Run) {
    let experiment = &run.records.experiment;
    let mut words = experiment.command.clone();
    let own_words = words.iter().position(|word| word == "--").unwrap_or(words.len());
    let has = |flag: &str| experiment.command[..own_words].iter().any(|word| word.split('=').next() == Some(flag));
    let model = run.plan.model.iter().filter(|_| !has("--model")).flat_map(|model| ["--model".into(), model.clone()]);
    let seed = (!has("--seed") && run.plan.job != Job::Kernel).then(|| ["--seed".into(), run.plan.seed.to_string()]);
    words.splice(own_words..own_words, model.chain(seed.into_iter().flatten()));

    page.heading(2, "To repeat the run");
    page.code(&text::command(&words));
    page.text(&format!(
        "It began at {} and took {:.1} minutes, with strata-bench {}{}. The seed was {}: it fixes the prompts, so leave \
         it out for a server that keeps its prompt cache on disk.",
        experiment.started,
        run.elapsed_s() / 60.0,
        experiment.tool.version,
        maybe(experiment.tool.commit.as_ref(), |commit| format!(" at commit {commit}")),
        run.plan.seed,
    ));
    let mut arms = Table::new(["Arm", "Environment", "Server"]);
    for arm in &run.plan.arms {
        let env: Vec<String> = arm.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let server =
            arm.url.as_ref().map_or_else(|| text::command(&arm.command), |url| format!("already running at {url}"));
        arms.row([arm.name.clone(), text::command(&env), server]);
    }
    page.table(&arms);
}

fn hashes(page: &mut Page, run: &Run) {
    let mut table = Table::new(["Arm", "Binary", "SHA-256", "Commit", "Model's fingerprint"]);
    for (index, arm) in run.plan.arms.iter().enumerate() {
        let build = arm.build.clone().unwrap_or_default();
        let fingerprint = run.server(index).and_then(|server| server.model.fingerprint.clone());
        let known = [build.sha256, build.commit, fingerprint].map(Option::unwrap_or_default);
        table.row([arm.name.clone(), build.file_name].into_iter().chain(known));
    }
    page.heading(2, "Hashes");
    page.table(&table);
    page.markdown(
        "A model's fingerprint is the SHA-256 of its file's first and last 16 MiB. `requests.jsonl` has a hash of each \
         prompt and each reply, and `manifest.json` a digest of each file.",
    );
}

fn boots(page: &mut Page, run: &Run) {
    page.heading(2, "Order of boots");
    page.text(match (run.plan.arms[0].url.is_some(), run.plan.order) {
        (true, _) => "The server was already running, so nothing here is a fresh start.",
        _ if run.plan.paired => {
            "Each boot is a fresh process, which serves all arms. They take turns from request to request, in an order \
             that is mirrored each time."
        }
        _ if run.plan.arms.len() == 1 => "Each boot is a fresh process.",
        (_, Order::Abba) => {
            "Each boot is a fresh process. The rounds are mirrored, so that drift falls on all arms alike."
        }
        (_, Order::Interleaved) => "Each boot is a fresh process. Each round runs the arms in the same order.",
    });
    let mut table = Table::new(["Boot", "Arm", "Round", "Began at (s)", "Outcome", "Interrupted attempts"]);
    for boot in run.screening.chunk_by(|a, b| a.shown == b.shown).map(|boots| &boots[0]).chain(run.processes()) {
        table.row([
            boot.shown.to_string(),
            run.name_of_process(boot).into(),
            (u64::from(boot.round) + 1).to_string(),
            maybe(boot.entries.first(), |entry| text::whole(entry.at_s)),
            maybe(boot.outcome(), |outcome| outcome_name(outcome).into()),
            maybe((boot.voided > 0).then_some(boot.voided), |attempts| attempts.to_string()),
        ]);
    }
    page.table(&table);
    page.bullets(run.records.events().filter_map(|event| match event {
        Event::Primed { arm, error: None, .. } => {
            Some(format!("An unmeasured start of {} filled the caches first.", run.name(*arm)))
        }
        Event::Extended { time, slots, .. } => {
            Some(format!("The finished run was extended at {time}, to round {}.", u64::from(slots.last()?.round) + 1))
        }
        Event::Advanced { after, confirms: true, .. } if *after < run.plan.schedule.len() => {
            Some(format!("The boots before boot {} only picked the finalist.", run.plan.shown_number(*after)))
        }
        Event::Resumed { time } => Some(format!("The run was resumed at {time}; the interrupted boot was done again.")),
        _ => None,
    }));
}

fn cells(page: &mut Page, run: &Run) {
    if run.cells.is_empty() {
        return;
    }
    page.heading(2, "Requests");
    let mut table = Table::new(["Cell", "Work", "Most tokens per reply", "Hash of its text"]);
    for cell in &run.cells {
        let work = match cell.kind {
            CellKind::Chat { questions } => count(questions as usize, "short question"),
            CellKind::Prompt { tokens } => format!("a cold prompt of {tokens} tokens, the template's included"),
            CellKind::Agent { turns, words, tools } => {
                let (tools, turns) = (count(tools as usize, "tool"), count(turns as usize, "turn"));
                format!("an opening turn with {tools}, then {turns} of about {words} more words each")
            }
            CellKind::Burst { clients } => format!("{clients} requests at once"),
            CellKind::Rate { per_second, requests } => {
                format!("{requests} requests that arrive at random, {per_second} a second, once in each boot")
            }
            CellKind::Own { prompts, .. } => format!("{} of the suite's own", count(prompts as usize, "prompt")),
            CellKind::Depth { cached, tokens } => format!("{tokens} more tokens in a cached conversation of {cached}"),
            CellKind::Image { pictures, width, height } => format!(
                "{}, each about a new drawn picture of {width} by {height} pixels, whose encoding counts as reading the prompt",
                count(pictures as usize, "question")
            ),
            CellKind::Replay { requests, .. } => {
                let cache = if run.plan.paired { "each from a cold cache" } else { "once in each boot" };
                format!("{} of the user's own, with their own sampling, {cache}", count(requests as usize, "request"))
            }
        };
        table.row([
            cell.name.clone(),
            work,
            cell.max_tokens.to_string(),
            maybe(run.plan.own_texts.get(&cell.name), String::clone),
        ]);
    }
    page.table(&table);
    page.text(&format!(
        "After a warm-up that is not counted, each boot made {} of each cell, {} and with thinking {}. All arms get \
         the same prompts in a round, from version {} of the built-in text. Rates come from {}; the time to the first token is by the harness's clock.",
        count(run.plan.runs as usize, "run"),
        run.plan.sampling.map_or("greedily".into(), |sampling| {
            let mut parameters = Vec::new();
            flatten("", &serde_json::json!(sampling), &mut parameters);
            format!("sampled ({})", text::parts(parameters.iter().map(|(name, value)| Some(format!("{name} {value}")))))
        }),
        if run.plan.think { "on" } else { "off" },
        run.plan.text_version.unwrap_or(1),
        if run.clock == Clock::Server { "the servers' own timings" } else { "the harness's clock, since a server gave no timings" },
    ));
}

fn statistics(page: &mut Page, run: &Run) {
    let (alpha, margin) = (run.standard.alpha, plain_percent(run.standard.margin));
    let mut points = vec![
        "The boot is the unit: its value in a cell is the mean of the logs of its requests, over the questions or turns \
         that every boot answered. No slow boot is dropped."
            .to_owned(),
        match (run.plan.paired, plain_percent(1.0 - alpha)) {
            (true, confidence) => format!(
                "Each cell and metric gives one difference of logs per boot. The ratio is from their mean, and its \
                 {confidence} interval is Student's, on boots − 1 degrees of freedom."
            ),
            (false, confidence) => format!(
                "Each cell and metric is fitted as log y = mean + arm's effect + slope × boot's position. The {confidence} interval is \
                 Student's, on boots − arms − 1 degrees of freedom. A lone ABBA's ratios need no slope, and one boot per arm has no interval."
            ),
        },
        format!(
            "Each metric is a family, with Holm's correction at {} over its rows. The primary metric is {}.",
            plain_percent(alpha),
            metric_name(run.plan.primary)
        ),
        format!(
            "A row is equivalent if its {} interval lies inside a margin of {margin}; otherwise faster or slower if it \
             survives the correction; otherwise undecided. The boots needed are for a chance of 80% to settle the observed change.",
            plain_percent(1.0 - 2.0 * alpha)
        ),
    ];
    if run.cells.iter().any(|cell| cell.kind.is_load()) {
        points.push(
            "Load cells are judged by total_tps, their tokens over the round's time by the harness's clock, and \
             by their mean time to the first token."
                .into(),
        );
    }
    points.push(
        "An arm that crashed, or that failed requests of a cell, is not called faster: such a row is invalid.".into(),
    );
    points.push(match &run.plan.looks[..] {
        _ if run.records.extensions() > 0 => format!(
            "Boots were added after the result had been seen, so intervals and verdicts use the stricter threshold of \
             extension {}, {alpha}.",
            run.records.extensions()
        ),
        [] => "The number of boots was fixed before the run.".into(),
        looks => format!(
            "The run could stop after {} boots, at thresholds of {}. Intervals and verdicts use that of its last look, {alpha}.",
            text::list(looks.iter().map(usize::to_string)),
            text::list(thresholds(looks.len()).iter().map(f64::to_string)),
        ),
    });
    points.extend(run.control.map(|control| {
        let chosen = if run.plan.control == Some(Control::Layout) { "a length that all arms cut into the same chunks" } else { "a cell" };
        format!("The control was declared before the run as {chosen}: {control}. Corrected rows subtract its log within each boot.")
    }));
    page.heading(2, "Statistics");
    page.bullets(points);
}

fn parity(page: &mut Page, run: &Run) {
    let Some(parity) = &run.plan.parity else { return };
    page.heading(2, "Parity");
    page.text(&format!(
        "The probes ran outside the timed requests, from a cold cache. Each KL is that of the baseline's first probed boot \
         from the boot in question, in nats, and each prompt has the same weight in a mean. The planned prompts have {} \
         tokens, or as many as the context holds, with {} teacher-forced positions in all. Answers are close up to a mean \
         of {} for the first token and {} teacher-forced, unless an arm always misses a needle that the baseline \
         always finds.",
        text::list(parity.prompt_tokens.iter().map(u32::to_string)),
        parity.forced_positions,
        parity.first_token_limit,
        parity.forced_limit,
    ));
    if run.boots.iter().flat_map(Boot::events).any(|event| matches!(event, Event::Probe(probe) if probe.picture)) {
        page.text("Further prompts ask about a drawn picture. They are averaged apart, and have the same limits.");
    }
    super::readme::parity::cpu_share(run).iter().for_each(|sentence| page.text(sentence));
    if parity.decode_tokens > 0 {
        page.text(&format!(
            "Where both servers offer it, up to {} tokens that follow each prompt are forced through decode steps. Their \
             mean has the teacher-forced limit.",
            parity.decode_tokens,
        ));
    }
}

fn quality(page: &mut Page, run: &Run) {
    let Some(quality) = &run.plan.quality else { return };
    let whose = |is_own| if is_own { "the user's own" } else { "the built-in" };
    page.heading(2, "Quality");
    page.text(&format!(
        "Each arm answered {} {} (hash {}) once, greedily and from a cold cache. Its perplexity is over the second \
         halves of 512-token windows of {} text (hash {}). Against the baseline, the windows' losses get a paired t test \
         and the tasks McNemar's exact test, with Holm's correction at 5% over all of them. A change in perplexity of \
         under 1% does not count, and tests that disagree leave an arm undecided.",
        whose(quality.own_tasks),
        count(quality.tasks as usize, "task"),
        quality.tasks_hash,
        whose(quality.own_text),
        quality.text_hash,
    ));
}
