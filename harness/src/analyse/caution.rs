//! Reasons to trust a result less than its tables suggest. Each names its remedy.

use std::fmt;

use super::fit::Estimate;
use super::health::{Health, failures_in};
use super::parity::Likeness;
use super::run::metric_name;
use super::summary::{highest, median};
use super::verdict::holm;
use super::{Analysis, drafts, settings};
use crate::record::{Boot, CellKind, Clock, Exclusion, Phase};

/// Cores of other work that count as a busy machine.
const BUSY_CORES: f64 = 0.5;
/// Seconds after its time from which a request counts as sent late.
const LATE_S: f64 = 0.1;
/// Per boot. A smaller drift gets no warning, however certain it is.
const LEAST_DRIFT: f64 = 0.001;
/// Templates alone make prompts with a picture differ in length by less than this share.
const UNLIKE_LENGTHS: f64 = 0.05;

#[derive(Clone, Debug, PartialEq)]
pub enum Caution {
    Unfinished { missing: usize, planned: usize },
    Interrupted { arm: String, boot: usize, is_redone: bool, failures: usize },
    Synthetic,
    OneBoot,
    SameSettings { arm: String, baseline: String },
    Crashes { arm: String, boots: usize, of: usize },
    FailedRequests { arm: String, requests: usize },
    NotFinite { arm: String },
    Drafts { contrast: String },
    LeftOut { arm: String, requests: usize, why: Exclusion },
    UnlikePictures { arm: String, tokens: f64, baseline_tokens: f64 },
    LateArrivals { seconds: f64 },
    NoControl,
    ControlMoved { arm: String, cell: String, ratio: f64 },
    Drift { cell: String, metric: &'static str, per_boot: f64 },
    OtherLoad { cores: f64 },
    HarnessClock,
    NoCounts { arm: String },
    ParityOutlier { arm: String, kl: f64, limit: f64 },
}

impl fmt::Display for Caution {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let percent = |ratio: &f64| format!("{:+.1}%", 100.0 * (ratio - 1.0));
        let text = match self {
            Self::Unfinished { missing, planned } => {
                format!(
                    "The run is unfinished: {missing} of {planned} boots are missing. Finish it with strata-bench resume."
                )
            }
            Self::Interrupted { arm, boot, is_redone, failures } => format!(
                "Boot {boot} of {arm} was interrupted{}. Failures in the interrupted attempt: {failures}. It is listed apart, and is in no comparison.",
                if *is_redone { " and done again" } else { "" }
            ),
            Self::Synthetic => {
                "The model is synthetic: its weights are random, so its text and its routing are not a real model's."
                    .into()
            }
            Self::OneBoot => {
                "One boot of an arm cannot tell a change from the spread between boots. Use --boots 3 or more.".into()
            }
            Self::SameSettings { arm, baseline } => format!(
                "{arm} does not differ from {baseline}: both report the same settings and the same build. If it should, its switch did not engage."
            ),
            Self::Crashes { arm, boots, of } => {
                format!(
                    "{arm} crashed or failed to load in {boots} of {of} boots. Its speeds are those of the requests that it survived."
                )
            }
            Self::NotFinite { arm } => {
                format!(
                    "{arm} gave odds that are not finite, so its answers mean nothing. Check its model and its kernels."
                )
            }
            Self::Drafts { contrast } => format!(
                "The arms draft differently: {contrast}. What drafts gain depends on the text. To compare plain decode, give Strata's arms --spec 1."
            ),
            Self::FailedRequests { arm, requests } => {
                format!("Failed requests of {arm}: {requests}. They are listed, and are in no speed.")
            }
            Self::LeftOut { arm, requests, why: Exclusion::Cached } => format!(
                "Requests of {arm} left out because the server had cached a prompt that should be cold: {requests}. Use another --seed, or turn that cache off."
            ),
            Self::LeftOut { arm, requests, why: Exclusion::WrongLength } => format!(
                "Requests of {arm} left out because the server counted another length, as when it truncates a prompt: {requests}. Raise its context."
            ),
            Self::LeftOut { arm, requests, why: why @ Exclusion::NotCached } => format!(
                "Requests of {arm} left out because the server {}: {requests}. Turn its prompt cache on.",
                why.cause()
            ),
            Self::LeftOut { arm, requests, why: why @ Exclusion::Unseen } => format!(
                "Requests of {arm} left out because the server {}: {requests}. See in its log whether it loaded its vision encoder.",
                why.cause()
            ),
            Self::UnlikePictures { arm, tokens, baseline_tokens } => format!(
                "A prompt with a picture has {tokens:.0} tokens in {arm} and {baseline_tokens:.0} in the baseline, so their rates are of unlike work. Compare their times to the first token."
            ),
            Self::LateArrivals { seconds } => format!(
                "The harness sent a request up to {seconds:.2} s late, which counts in that request's wait. Leave it a core, or run it on another machine with --url."
            ),
            Self::NoControl => "A control was declared, but none could run, so no ratio is corrected.".into(),
            Self::ControlMoved { arm, cell, ratio } => format!(
                "The control {cell} itself moved by {} in {arm}. Either the arms differ in more than the change, or the change reaches the control.",
                percent(ratio)
            ),
            Self::Drift { cell, metric, per_boot } => format!(
                "The machine drifted by {} per boot ({metric} at {cell}). A steady drift is taken out of the ratios, but not out of the medians.",
                percent(per_boot)
            ),
            Self::OtherLoad { cores } => format!(
                "Other programs kept up to {cores:.1} cores busy during a boot. Close them for steadier figures."
            ),
            Self::HarnessClock => {
                "A server gave no timings, so all rates come from the harness's clock and include HTTP and tokenizing."
                    .into()
            }
            Self::NoCounts { arm } => format!(
                "The server of {arm} gave no token counts, so its rates are unknown and only times were measured. Have it send usage in its streams."
            ),
            Self::ParityOutlier { arm, kl, limit } => format!(
                "One prompt's first-token KL in {arm} is {kl:.3}, over the limit of {limit}. The verdict goes by the mean over prompts."
            ),
        };
        out.write_str(&text)
    }
}

pub fn find(analysis: &Analysis) -> Vec<Caution> {
    let run = &analysis.run;
    let mut cautions = Vec::new();
    let missing = run.missing_processes().len();
    cautions.extend((missing > 0).then_some(Caution::Unfinished { missing, planned: run.plan.boot_count() }));
    cautions.extend(run.interrupted.iter().map(|attempt| Caution::Interrupted {
        arm: run.name(attempt.arm).to_owned(),
        boot: attempt.shown,
        is_redone: run.is_redone(attempt),
        failures: failures_in(attempt).count(),
    }));
    cautions.extend(run.is_synthetic().then_some(Caution::Synthetic));
    let compares_speed = !analysis.rows.is_empty() || analysis.kernel.iter().any(|row| row.change.is_some());
    cautions.extend((compares_speed && run.arms().any(|arm| run.loaded_count(arm) == 1)).then_some(Caution::OneBoot));
    for arm in run.arms() {
        about_arm(analysis, arm, &mut cautions);
    }
    let latest = highest(run.boots.iter().flat_map(Boot::requests).filter_map(|request| request.late_s));
    cautions.extend(latest.filter(|&seconds| seconds >= LATE_S).map(|seconds| Caution::LateArrivals { seconds }));
    let has_control = run.cells.iter().any(|cell| Some(cell.name.as_str()) == run.control);
    cautions.extend((run.plan.control.is_some() && !has_control).then_some(Caution::NoControl));
    for row in analysis.lead_rows().filter(|row| row.is_control && row.raw.moved()) {
        let (arm, cell) = (run.name(row.arm).to_owned(), row.cell.name.clone());
        cautions.extend(row.raw.ratio().map(|ratio| Caution::ControlMoved { arm, cell, ratio }));
    }
    cautions.extend(drift(analysis));
    let cores = highest(run.boots.iter().filter_map(|boot| Health::of(run, boot).other_load_cores));
    cautions.extend(cores.filter(|&cores| cores >= BUSY_CORES).map(|cores| Caution::OtherLoad { cores }));
    cautions.extend((run.clock == Clock::Harness).then_some(Caution::HarnessClock));
    cautions.extend(analysis.parity.rows.iter().filter(|row| row.verdict == Likeness::Close).filter_map(|row| {
        let groups = std::iter::once(&row.divergence).chain(&row.with_picture);
        let (kl, limit) =
            (highest(groups.filter_map(|group| group.first_token_kl_max))?, analysis.parity.first_token_limit?);
        (kl > limit).then(|| Caution::ParityOutlier { arm: row.arm.clone(), kl, limit })
    }));
    cautions
}

fn about_arm(analysis: &Analysis, index: usize, cautions: &mut Vec<Caution>) {
    let run = &analysis.run;
    let arm = || run.name(index).to_owned();
    if index > 0 && run.loaded_count(index) > 0 && run.loaded_count(0) > 0 && settings::same_as_baseline(run, index) {
        cautions.push(Caution::SameSettings { arm: arm(), baseline: run.name(0).to_owned() });
    }
    let boots = run.crashes(index);
    cautions.extend((boots > 0).then(|| Caution::Crashes { arm: arm(), boots, of: run.boots_of(index).count() }));
    let measured = || run.boots_of(index).flat_map(Boot::requests).filter(|request| request.phase == Phase::Measured);
    cautions.extend(run.gives_nan(index).then(|| Caution::NotFinite { arm: arm() }));
    cautions.extend(drafts::contrast(run, index).map(|contrast| Caution::Drafts { contrast }));
    let requests = run.failed(index).count();
    cautions.extend((requests > 0).then(|| Caution::FailedRequests { arm: arm(), requests }));
    let uncounted = measured()
        .any(|request| request.error.is_none() && request.prompt_tokens.is_none() && request.timings.is_none());
    cautions.extend(uncounted.then(|| Caution::NoCounts { arm: arm() }));
    for &cell in run.cells.iter().filter(|cell| matches!(cell.kind, CellKind::Image { .. })) {
        let length = |arm| median(run.counted(arm, cell).filter_map(|request| request.prompt_tokens.map(f64::from)));
        if let [Some(tokens), Some(baseline_tokens)] = [index, 0].map(length)
            && (tokens / baseline_tokens - 1.0).abs() > UNLIKE_LENGTHS
        {
            cautions.push(Caution::UnlikePictures { arm: arm(), tokens, baseline_tokens });
        }
    }
    for why in Exclusion::ALL {
        let requests = measured().filter(|request| request.excluded == Some(why)).count();
        cautions.extend((requests > 0).then(|| Caution::LeftOut { arm: arm(), requests, why }));
    }
}

/// The largest drift in the primary metric among those that are more than noise.
fn drift(analysis: &Analysis) -> Option<Caution> {
    let primary = analysis.run.plan.primary;
    let drifts: Vec<_> = analysis
        .rows_of(primary)
        .filter(|row| Some(row.arm) == analysis.run.arms().nth(1))
        .filter_map(|row| Some((row.cell, row.drift?)))
        .collect();
    let adjusted = holm(&drifts.iter().map(|(_, drift)| drift.p_value()).collect::<Vec<_>>());
    let is_real = |drift: &Estimate, p: f64| p <= super::stopping::ALPHA && drift.log.abs() >= LEAST_DRIFT;
    let real = drifts.iter().zip(adjusted).filter(|((_, drift), p)| p.is_some_and(|p| is_real(drift, p)));
    let ((cell, drift), _) = real.max_by(|a, b| a.0.1.log.abs().total_cmp(&b.0.1.log.abs()))?;
    Some(Caution::Drift { cell: cell.name.clone(), metric: metric_name(primary), per_boot: drift.ratio() })
}
