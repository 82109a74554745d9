//! What a reader must not conclude from a run, worked out from what it holds.

use crate::analyse::Analysis;
use crate::analyse::parity::Likeness;
use crate::analyse::run::Run;
use crate::record::{Boot, CellKind, Event, Job, Server};
use crate::report::{about, text};

pub fn list(analysis: &Analysis) -> Vec<String> {
    let run = &analysis.run;
    let mut gaps: Vec<String> =
        run.skipped().into_iter().map(|(cell, reason)| format!("The skipped {cell}: {reason}.")).collect();
    gaps.extend(run.arms().filter(|&arm| run.loaded_count(arm) == 0).map(|arm| {
        let began = run.interrupted.iter().any(|boot| boot.arm == arm);
        format!("The arm {}, which {}.", run.name(arm), if began { "finished no boot" } else { "never ran" })
    }));
    match run.plan.job {
        Job::Kernel => gaps.push("A whole model or a server: this is one expert layer on random data.".into()),
        Job::Parity => gaps.push("Speed: only the probes ran.".into()),
        _ if run.plan.cells.is_empty() => gaps.push("Speed: nothing was timed.".into()),
        Job::Suite | Job::Abba | Job::Sweep | Job::Tune => workloads(run, &mut gaps),
    }
    if run.plan.job != Job::Kernel {
        answers(analysis, &mut gaps);
    }
    if run.arms().any(|arm| run.loaded_count(arm) == 1) {
        gaps.push("The spread between boots, in an arm that had only one.".into());
    }
    if run.plan.arms.iter().any(|arm| arm.url.is_some()) {
        gaps.push(
            "Loading, and the server's own machine: the hardware above is the one that sent the requests.".into(),
        );
    }
    if run.is_synthetic() {
        gaps.push("A trained model: random weights choose other experts, and their text means nothing.".into());
    }
    let backends = text::maybe(Some(about::backends(run)).filter(|all| !all.is_empty()), |all| {
        format!(", and any back end but {}", text::list(all))
    });
    gaps.push(format!("Any other machine or model{backends}."));
    gaps
}

fn workloads(run: &Run, gaps: &mut Vec<String>) {
    let counted = || run.boots.iter().flat_map(Boot::requests).filter(|request| request.counts());
    let ran = |is_kind: fn(&CellKind) -> bool| {
        run.cells.iter().any(|cell| is_kind(&cell.kind) && counted().any(|request| request.cell == cell.name))
    };
    if let Some(longest) = counted().filter_map(|request| request.prompt_tokens).max() {
        gaps.push(format!("Speed on prompts of more than {longest} tokens."));
    }
    if let Some(longest) = counted().filter_map(|request| request.generated_tokens).max() {
        let is_greedy = run.plan.sampling.is_none() && !ran(|kind| matches!(kind, CellKind::Replay { .. }));
        let sampling = if is_greedy { ", and any sampling but greedy (--suite real)" } else { "" };
        gaps.push(format!("Replies of more than {longest} tokens{sampling}."));
    }
    if run.plan.paired {
        gaps.push(
            "What a setting does to loading, to memory, or to a server that runs with it alone: paired arms share each \
             process, with its expert cache, and a crash counts for all of them."
                .into(),
        );
    }
    let others = [
        (ran(|kind| matches!(kind, CellKind::Chat { .. })), "Short chat questions."),
        (ran(|kind| kind.is_conversation()), "A conversation of several turns, and so the conversation cache."),
        (ran(|kind| kind.is_load()), "Several clients at once (--clients, --rate)."),
        (!sees(run) || ran(|kind| matches!(kind, CellKind::Image { .. })), "Speed with a picture (--cells image)."),
        (run.plan.think, "Replies with thinking on (--think)."),
    ];
    gaps.extend(others.into_iter().filter(|(ran, _)| !ran).map(|(_, gap)| gap.to_owned()));
}

fn sees(run: &Run) -> bool {
    run.boots.iter().filter_map(Boot::server).any(|server| server.vision)
}

fn answers(analysis: &Analysis, gaps: &mut Vec<String>) {
    let (run, parity) = (&analysis.run, &analysis.parity);
    let found_needle = run
        .boots
        .iter()
        .flat_map(Boot::events)
        .any(|event| matches!(event, Event::Needle(needle) if needle.found == Some(true)));
    if run.plan.parity.is_none() && run.arms().len() > 1 {
        gaps.push("Whether the arms give the same answers: no parity probe ran (--parity).".into());
    } else if run.plan.parity.is_some() && !found_needle {
        gaps.push("Recall from a long prompt: no needle was found, or none ran.".into());
    }
    let unmeasured = parity.rows.iter().filter(|row| row.verdict == Likeness::NotMeasurable);
    gaps.extend(unmeasured.map(|row| format!("Whether {} gives the baseline's answers: {}.", row.arm, row.reason)));
    let undecoded = parity.rows.iter().filter(|row| row.verdict != Likeness::NotMeasurable && !row.has_decode_kl());
    gaps.extend(undecoded.map(|row| format!("The odds in {}'s decode steps: each KL is from prompts.", row.arm)));
    let uses_share = run.boots.iter().filter_map(Boot::server).any(Server::uses_cpu_share);
    let on_card = Some(super::parity::probed_behind_cache(run, true)).filter(|arms| uses_share && !arms.is_empty());
    gaps.extend(on_card.map(|arms| {
        format!("How the CPU rounds its share of the experts: the probes of {} ran all on the card.", text::list(arms))
    }));
    gaps.push(match &run.plan.quality {
        None => "Whether the answers are any good (--quality).".into(),
        Some(quality) => format!(
            "Answers to anything but these {}, or with any sampling but greedy.",
            text::count(quality.tasks as usize, "task")
        ),
    });
}
