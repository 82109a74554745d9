//! Known answers, and the right results for servers that mislead.

use super::caution::Caution;
use super::made_up::{MadeUp, abba, cell};
use super::parity::Likeness;
use super::verdict::{Standard, Verdict, boots_needed, holm};
use super::*;
use crate::record::*;

fn percent(ratio: f64, digits: usize) -> String {
    format!("{:.digits$}", 100.0 * (ratio - 1.0))
}

fn by_boot(order: &str, rates: &[f64]) -> MadeUp {
    MadeUp::new(order, &["4K"]).run(|boot, _, _| rates[boot])
}

#[test]
fn interleaved_boots_give_the_known_interval() {
    let made = by_boot("ABABAB", &[100.0, 101.8, 100.0, 102.4, 100.0, 102.6]);
    let analysis = Analysis::of(&made.records);
    let row = &analysis.rows[0];
    let (low, high) = row.raw.interval.unwrap();
    assert_eq!([row.raw.ratio().unwrap(), low, high].map(|ratio| percent(ratio, 2)), ["2.17", "1.49", "2.85"]);
    assert_eq!(row.rounds.iter().map(|&ratio| percent(ratio, 1)).collect::<Vec<_>>(), ["1.8", "2.4", "2.6"]);
    assert!(analysis.rows.iter().all(|row| row.raw.verdict == Verdict::Faster), "a shorter time is faster too");
}

#[test]
fn a_control_gives_the_known_correction_and_one_boot_no_interval() {
    let mut made = MadeUp::new("AB", &["22588", "40587"]);
    made.plan().control = Some(Control::Cell { cell: "40587".into() });
    let made = made.run(|_, arm, cell| [[3316.0, 3457.0], [3413.0, 3451.0]][cell][arm]);
    let analysis = Analysis::of(&made.records);
    let row = &analysis.rows[0];
    assert_eq!([&row.raw, row.deciding()].map(|row| percent(row.ratio().unwrap(), 1)), ["4.3", "3.1"]);
    assert_eq!((row.raw.interval, row.raw.verdict), (None, Verdict::Undecided));
    assert!(analysis.rows[1].is_control && analysis.rows[1].corrected.is_none());
    assert!(analysis.cautions.contains(&Caution::OneBoot));
}

#[test]
fn a_control_that_moved_gets_a_warning() {
    for (gain, warnings) in [(1.0, vec![]), (1.1, vec!["The control 8K itself moved by +10.0% in b"])] {
        let mut made = MadeUp::new("ABBA", &["4K", "8K"]);
        made.plan().control = Some(Control::Cell { cell: "8K".into() });
        let made = made.run(|boot, arm, cell| [100.0, 100.1, 100.0, 100.1][boot] * [1.0, [1.2, gain][cell]][arm]);
        let cautions: Vec<_> = Analysis::of(&made.records).cautions.iter().map(ToString::to_string).collect();
        assert_eq!(cautions.iter().filter_map(|text| text.split(". ").next()).collect::<Vec<_>>(), warnings);
    }
}

#[test]
fn swapping_the_arms_gives_the_reciprocal() {
    let made = by_boot("ABBABA", &[100.0, 109.0, 112.0, 97.0, 108.0, 103.0]);
    let run = Run::new(&made.records);
    let [forth, back] = [0, 1].map(|baseline| speed::compare(&run, Metric::PromptTps, baseline).remove(0).raw);
    assert_eq!(forth.estimate.unwrap().log, -back.estimate.unwrap().log);
    assert!((forth.interval.unwrap().0 * back.interval.unwrap().1 - 1.0).abs() < 1e-12);
    assert_eq!((forth.verdict, back.verdict), (Verdict::Faster, Verdict::Slower));
}

#[test]
fn steady_drift_is_reported_and_leaves_a_ratio_of_one() {
    for order in ["ABBA", "ABAB", "ABBABA", "ABABAB", "ABCCBA"] {
        let made = MadeUp::new(order, &["4K"]).run(|boot, _, _| 100.0 * 0.98_f64.powi(boot as i32));
        let analysis = Analysis::of(&made.records);
        assert!((analysis.rows[0].raw.ratio().unwrap() - 1.0).abs() < 1e-12, "{order}");
        let reported =
            |caution: &Caution| matches!(caution, Caution::Drift { per_boot, .. } if (per_boot - 0.98).abs() < 1e-9);
        assert!(analysis.cautions.iter().any(reported) && !analysis.any_slower(), "{order}");
    }
}

#[test]
fn noise_is_not_called_drift() {
    let made = by_boot("ABBA", &[100.0, 60.0, 140.0, 95.0]);
    assert_eq!(Analysis::of(&made.records).cautions, []);
}

#[test]
fn degrees_of_freedom_come_from_boots_alone() {
    for (order, degrees) in [("ABBA", 2), ("ABAB", 1), ("ABBABA", 3), ("ABCCBA", 2)] {
        let mut made = MadeUp::new(order, &["chat"]);
        made.plan().runs = 5;
        let made = made.run(|boot, _, _| 100.0 + (boot * boot) as f64);
        assert_eq!(
            Analysis::of(&made.records).rows[0].raw.estimate.unwrap().noise.unwrap().degrees,
            degrees,
            "{order}"
        );
    }
}

#[test]
fn a_significant_but_tiny_change_is_equivalent() {
    let made = by_boot("ABBABA", &[100.0, 100.51, 100.49, 100.01, 100.5, 99.99]);
    let row = Analysis::of(&made.records).rows.remove(0).raw;
    assert!(row.moved() && row.verdict == Verdict::Equivalent && row.reason.contains("too small"), "{row:?}");
}

#[test]
fn holm_steps_down_and_explains_itself() {
    assert_eq!(holm(&[Some(0.04), None, Some(0.01), Some(0.03)]), [Some(0.06), None, Some(0.03), Some(0.06)]);
    let noise = [0.0, 1.5, -1.5, 1.5, 0.0, -1.5];
    let made = MadeUp::new("ABBABA", &["4K", "8K", "16K"])
        .run(|boot, arm, cell| 100.0 + noise[boot] + f64::from(arm == 1 && cell == 0) * 5.5);
    let row = Analysis::of(&made.records).rows.remove(0).raw;
    assert!(row.moved() && row.verdict == Verdict::Undecided && row.reason.contains("Holm"), "{row:?}");
    assert!(row.detectable.unwrap() > row.ratio().unwrap() - 1.0 && row.boots_needed.unwrap() > 3, "{row:?}");
}

#[test]
fn three_percent_takes_about_92_boots() {
    let noise = super::fit::Noise { standard_error: 0.0, degrees: 0, between_boots: 0.05, is_paired: false };
    assert_eq!(boots_needed(1.03_f64.ln(), noise, 0.05, Standard { alpha: 0.05, margin: 0.02 }), Some(46));
}

#[test]
fn each_look_has_its_threshold() {
    assert_eq!([8, 9, 16, 24].map(|boots| stopping::threshold(&[8, 16, 24], boots)), [0.001, 0.009, 0.009, 0.04]);
    assert_eq!(stopping::threshold(&[], 6), 0.05);
}

#[test]
fn a_failed_question_does_not_shift_its_boot() {
    let mut made = MadeUp::new(&abba(6), &["chat"]).run(|_, _, _| 100.0);
    made.edit_requests(|boot, request| {
        request.timings.as_mut().unwrap().prompt_per_second = Some([10.0, 100.0, 1000.0][request.item as usize]);
        request.error = (boot == 1 && request.item == 0).then(|| "out of memory".into());
    });
    let analysis = Analysis::of(&made.records);
    assert_eq!((analysis.rows[0].raw.verdict, analysis.rows[0].boots), (Verdict::Equivalent, (3, 3)));
    assert_eq!(analysis.failures[0].place, "boot 2, chat");
}

#[test]
fn an_early_end_voids_only_the_decode_row() {
    let mut made = MadeUp::new("ABBA", &["chat"]).run(|_, _, _| 100.0);
    made.edit_requests(|boot, request| request.generated_tokens = Some([128, 3, 3, 128][boot]));
    let verdicts: Vec<_> = Analysis::of(&made.records).rows.iter().map(|row| row.raw.verdict).collect();
    assert_eq!(verdicts, [Verdict::Equivalent, Verdict::Invalid, Verdict::Equivalent]);
}

#[test]
fn a_truncated_prompt_is_no_result() {
    let mut made = MadeUp::new("ABBA", &["16K"]).run(|_, _, _| 100.0);
    made.edit_requests(|boot, request| request.excluded = [1, 2].contains(&boot).then_some(Exclusion::WrongLength));
    let row = Analysis::of(&made.records).rows.remove(0).raw;
    assert_eq!((row.verdict, row.ratio()), (Verdict::Invalid, None));
    assert!(!is_decided(&made.records));
}

#[test]
fn a_crashed_boot_counts_and_an_interrupted_one_does_not() {
    let mut made = by_boot("ABBABA", &[100.0, 50.0, 100.0, 100.0, 100.0, 1.0]);
    made.records.entries.truncate(made.records.entries.len() - 2);
    made.edit(|boot, event| match event {
        Event::BootEnded { outcome, .. } if boot == 1 => *outcome = Outcome::Crashed,
        _ => {}
    });
    let analysis = Analysis::of(&made.records);
    assert_eq!((analysis.rows[0].boots, analysis.run.missing_boots()), ((3, 2), vec![5]));
    assert!(analysis.cautions.contains(&Caution::Crashes { arm: "b".into(), boots: 1, of: 3 }));
}

#[test]
fn a_layout_control_holds_only_with_the_same_chunks_in_every_boot() {
    for (odd_boot, verdict) in [(9, Verdict::Faster), (3, Verdict::Invalid)] {
        let mut made = MadeUp::new("ABBA", &["4K"]);
        made.plan().control = Some(Control::Layout);
        made.push(None, Event::ControlChosen { cell: cell("8K"), chunks: vec![4096, 4096] });
        let mut made = made
            .run(|boot, arm, cell| [100.0, 90.0, 115.0, 104.0][boot] * if (arm, cell) == (1, 0) { 1.1 } else { 1.0 });
        made.edit_requests(|boot, request| {
            request.layout = Some(match (request.cell.as_str(), boot) {
                ("4K", 1 | 2) => vec![2048, 2048],
                ("4K", _) => vec![4096],
                _ if boot == odd_boot => vec![8192],
                _ => vec![4096, 4096],
            })
        });
        let row = Analysis::of(&made.records).rows.remove(0);
        assert_eq!((row.raw.verdict, row.deciding().verdict), (Verdict::Undecided, verdict));
    }
}

#[test]
fn a_switch_that_never_engaged_gets_a_warning() {
    for (settings, warned) in [(["f32", "f32"], true), (["f32", "f16"], false)] {
        let mut made = by_boot("AB", &[100.0, 100.0]);
        made.edit(|boot, event| {
            if let Event::Ready { server, .. } = event {
                server.settings = [("prompt_gemm".into(), settings[boot].into()), ("port".into(), boot.into())].into();
            }
        });
        let cautions = Analysis::of(&made.records).cautions;
        assert_eq!(cautions.iter().any(|caution| matches!(caution, Caution::SameSettings { .. })), warned);
    }
}

/// Events go to the boots of an ABBA run.
fn probed(events: Vec<(usize, Event)>) -> MadeUp {
    let mut made = by_boot("ABBA", &[1.0; 4]);
    made.plan().parity = Some(Parity { first_token_limit: 0.01, forced_limit: 0.03, ..Parity::default() });
    events.into_iter().for_each(|(boot, event)| made.push(Some(boot), event));
    made
}

fn parity_of(events: Vec<(usize, Event)>) -> parity::ParityRow {
    Analysis::of(&probed(events).records).parity.rows.remove(0)
}

#[test]
fn one_prompt_over_the_limit_is_named_though_the_mean_passes() {
    let made = probed([0.001, 0.001, 0.025].into_iter().zip(0..).map(|(kl, at)| (1, probe(at, kl, true))).collect());
    let analysis = Analysis::of(&made.records);
    assert_eq!(analysis.parity.rows[0].verdict, Likeness::Close);
    assert!(analysis.cautions.contains(&Caution::ParityOutlier { arm: "b".into(), kl: 0.025, limit: 0.01 }));
}

fn probe(prompt: u32, kl: f64, path_differs: bool) -> Event {
    Event::Probe(Probe { prompt, first_token_kl: Some(kl), path_differs: Some(path_differs), ..Probe::default() })
}

#[test]
fn parity_follows_its_limits_and_its_floor() {
    let verdict = |kl, floor| parity_of(vec![(1, probe(0, kl, true)), (3, probe(0, floor, false))]).verdict;
    assert_eq!(verdict(0.0, 0.0), Likeness::Identical);
    assert_eq!(verdict(0.01, 0.0), Likeness::Close);
    assert_eq!(verdict(0.02, 0.0), Likeness::Differs);
    assert_eq!(verdict(0.02, 0.015), Likeness::NotMeasurable);
    assert_eq!(verdict(0.2, 0.015), Likeness::Differs);
}

#[test]
fn prompts_with_a_picture_are_not_diluted_by_text_and_have_a_floor_of_their_own() {
    let row = |kl, floor| {
        let picture = |kl| Event::Probe(Probe { prompt: 12, picture: true, first_token_kl: kl, ..Probe::default() });
        let texts = (0..12).flat_map(|prompt| [1, 3].map(|boot| (boot, probe(prompt, 0.0, false))));
        parity_of(texts.chain([(1, picture(kl)), (3, picture(Some(floor)))]).collect())
    };
    let differing = row(Some(0.05), 0.0);
    assert_eq!(differing.reason, "the mean first-token KL with a picture is over its limit of 0.01");
    assert_eq!((differing.verdict, differing.divergence.first_token_kl), (Likeness::Differs, Some(0.0)));
    assert_eq!(row(Some(0.005), 0.0).verdict, Likeness::Close);
    assert_eq!(row(Some(0.05), 0.04).verdict, Likeness::NotMeasurable);
    assert_eq!(row(None, 0.0).verdict, Likeness::NotMeasurable);
}

#[test]
fn a_change_of_decode_alone_is_judged_by_decode_and_never_by_its_prompts() {
    let verdict = |kl: Option<f64>, hash: &str| {
        let greedy = Some(Greedy { hash: hash.into(), reference_hash: "same".into(), ..Greedy::default() });
        let decoded = kl.map(|kl| Forced { kl: vec![kl], same_top: 1 });
        parity_of(vec![(1, Event::Probe(Probe { first_token_kl: Some(0.0), decoded, greedy, ..Probe::default() }))])
            .verdict
    };
    let kls = [None, Some(0.0), Some(0.03), Some(0.031)];
    let [identical, close, differs] = [Likeness::Identical, Likeness::Close, Likeness::Differs];
    assert_eq!(kls.map(|kl| verdict(kl, "same")), [identical, identical, close, differs]);
    assert_eq!(kls.map(|kl| verdict(kl, "other")), [Likeness::NotMeasurable, close, close, differs]);
}

#[test]
fn prompts_on_the_same_route_do_not_dilute_the_others() {
    let row = parity_of(
        (0..12).map(|prompt| (1, probe(prompt, if prompt == 0 { 0.05 } else { 0.0 }, prompt == 0))).collect(),
    );
    assert_eq!((row.verdict, row.divergence.first_token_kl), (Likeness::Differs, Some(0.05)));
    assert_eq!(row.same_path.unwrap().prompts, 11);
}

#[test]
fn probes_without_logprobs_are_counted_and_never_a_zero() {
    let left_out =
        || (1, Event::Probe(Probe { prompt: 7, left_out: Some("no alternatives".into()), ..Probe::default() }));
    let row = parity_of(vec![left_out()]);
    assert_eq!((row.verdict, row.divergence.first_token_kl), (Likeness::NotMeasurable, None));
    let row = parity_of(vec![left_out(), (1, probe(0, 0.004, false))]);
    assert_eq!((row.verdict, row.left_out, row.divergence.first_token_kl), (Likeness::Close, 1, Some(0.004)));
}

#[test]
fn prompts_on_the_same_route_do_not_stand_in_for_one_that_has_no_kl() {
    let lost = Probe { prompt: 1, left_out: Some("out of memory".into()), ..Probe::default() };
    let beside = |kl, other: &Probe| parity_of(vec![(1, probe(0, kl, false)), (1, Event::Probe(other.clone()))]);
    let changed = Probe { path_differs: Some(true), ..lost.clone() };
    let failed = Probe { failed: true, ..lost.clone() };
    for lost in [&changed, &failed, &Probe { cell: Some("4K".into()), ..lost }] {
        let verdicts = [0.0, 0.004, 0.5].map(|kl| beside(kl, lost).verdict);
        assert_eq!(verdicts, [Likeness::NotMeasurable, Likeness::NotMeasurable, Likeness::Differs], "{lost:?}");
        assert!(beside(0.0, lost).reason.contains("out of memory"));
    }
    assert_eq!(beside(0.0, &changed).divergence.first_token_kl, None);
    assert_eq!(beside(0.0, &Probe { not_finite: true, ..changed }).verdict, Likeness::Differs);
    let made_up_for = parity_of(vec![(1, Event::Probe(failed)), (2, probe(1, 0.004, true))]);
    assert_eq!(made_up_for.verdict, Likeness::Close);
}

#[test]
fn a_needle_matters_only_if_the_baseline_finds_it() {
    let needle =
        |found| Event::Needle(Needle { tokens: 12288, depth_pct: 60, found: Some(found), ..Needle::default() });
    let verdict =
        |baseline| parity_of(vec![(0, needle(baseline)), (1, needle(false)), (1, probe(0, 0.001, true))]).verdict;
    assert_eq!([verdict(true), verdict(false)], [Likeness::Differs, Likeness::Close]);
}

#[test]
fn kernels_are_judged_by_time_and_by_bits() {
    let mut made = MadeUp::new("ABBA", &[]).run(|_, _, _| 1.0);
    for (boot, ms, hash) in [(0, 10.0, "x"), (1, 8.0, "y"), (2, 8.01, "y"), (3, 10.02, "x")] {
        let timing = KernelTiming { ms: vec![ms], output_hash: Some(hash.into()), ..KernelTiming::default() };
        made.push(Some(boot), Event::Kernel(timing));
    }
    let analysis = Analysis::of(&made.records);
    assert_eq!(analysis.kernel[1].change.as_ref().unwrap().verdict, Verdict::Faster);
    assert!(analysis.any_answer_differs() && !analysis.any_slower());
}

/// A step from 4,095 to 4,096 tokens in two boots, each with these speeds above it and 1,000 below, and these
/// milliseconds of the stage `attention` on each side.
fn step(above: [f64; 2], attention_ms: [f64; 2]) -> super::steps::Step {
    let mut made = MadeUp::new("AA", &["4095", "4K"]);
    made.plan().runs = 2;
    let cells = ["4095", "4K"].map(super::made_up::cell);
    made.push(None, Event::StepChosen { below: cells[0].clone(), above: cells[1].clone() });
    for boot in 0..2 {
        let mut speeds = [1000.0, 1000.0, above[0], above[1]].into_iter();
        made.boot(boot, |_| speeds.next().unwrap());
    }
    for (cell, ms) in cells.into_iter().zip(attention_ms) {
        let stages = vec![crate::record::StageTime { phase: "prompt".into(), stage: "attention".into(), ms }];
        made.push(Some(1), Event::Profile { cell: cell.name, stages, reason: None });
    }
    super::steps::judge(&super::run::Run::new(&made.records)).remove(0)
}

#[test]
fn boots_that_agree_more_closely_than_their_repeats_confirm_no_step() {
    assert!(step([1100.0, 1101.0], [110.0, 100.0]).change.is_change());
    assert!(!step([1000.0, 1210.0], [110.0, 100.0]).change.is_change());
}

#[test]
fn a_profile_that_disagrees_with_the_measured_change_names_no_stage() {
    let causes = |attention_ms| step([1100.0, 1101.0], attention_ms).causes.len();
    assert_eq!([[112.0, 100.0], [300.0, 100.0], [100.0, 112.0]].map(causes), [1, 0, 0]);
}
