//! `comparison.json` and `parity.json`: the verdicts, for scripts.

use serde_json::{Value, json};

use super::{about, finding, text};
use crate::analyse::Analysis;
use crate::analyse::drafts::Drafts;
use crate::analyse::run::metric_name;
use crate::analyse::verdict::Judgement;
use crate::record::{Clock, FORMAT};

pub const COMPARISON_FILE: &str = "comparison.json";
pub const PARITY_FILE: &str = "parity.json";

fn judgement(row: &Judgement) -> Value {
    json!({
        "ratio": row.ratio(),
        "low": row.interval.map(|(low, _)| low),
        "high": row.interval.map(|(_, high)| high),
        "verdict": row.verdict,
        "reason": row.reason,
        "adjusted_p": row.adjusted_p,
        "smallest_effect_pct": row.detectable.map(|fraction| 100.0 * fraction),
        "boots_needed": row.boots_needed,
    })
}

fn merged<const N: usize>(objects: [Value; N]) -> Value {
    let fields =
        objects.into_iter().filter_map(|object| if let Value::Object(fields) = object { Some(fields) } else { None });
    Value::Object(fields.flatten().collect())
}

pub fn comparison(analysis: &Analysis) -> Value {
    let run = &analysis.run;
    let rows = analysis.rows.iter().map(|row| {
        let place = json!({"arm": run.name(row.arm), "cell": row.cell.name, "metric": metric_name(row.metric)});
        let more = json!({
            "corrected": row.corrected.as_ref().map(judgement),
            "is_control": row.is_control,
            "boots": row.boots.0,
            "baseline_boots": row.boots.1,
            "crashes": run.crashes(row.arm),
            "baseline_crashes": run.crashes(0),
            "round_ratios": row.rounds,
            "drift_pct_per_boot": row.drift.map(|drift| 100.0 * drift.log.exp_m1()),
        });
        merged([place, judgement(&row.raw), more])
    });
    let kernel = analysis.kernel.iter().map(|row| {
        json!({
            "arm": run.name(row.arm),
            "formats": row.formats,
            "tokens": row.tokens,
            "ms": super::schema::summary_json("ms", row.ms),
            "output_hashes": row.hashes,
            "relative_error": row.relative_error,
            "error": row.error,
            "same_bits": row.same_bits,
            "change": row.change.as_ref().map(judgement),
        })
    });
    let drafts = run.arms().flat_map(|arm| {
        run.cells.iter().filter_map(move |&cell| {
            Some(merged([json!({"arm": run.name(arm), "cell": cell.name}), json!(Drafts::of(run, arm, &[cell])?)]))
        })
    });
    json!({
        "format": FORMAT,
        "finding": finding::sentence(analysis),
        "about": {"device": about::device(run), "model": text::list(about::models(run))},
        "synthetic": run.is_synthetic(),
        "baseline": run.name(0),
        "primary": metric_name(run.plan.primary),
        "confidence": 1.0 - run.standard.alpha,
        "margin_pct": run.plan.margin_pct,
        "control": run.control,
        "clock": if run.clock == Clock::Server { "engine" } else { "client" },
        "rows": rows.collect::<Vec<_>>(),
        "kernel": kernel.collect::<Vec<_>>(),
        "drafts": drafts.collect::<Vec<_>>(),
        "warnings": analysis.cautions.iter().map(ToString::to_string).collect::<Vec<_>>(),
    })
}

pub fn parity(analysis: &Analysis) -> Value {
    merged([json!({"format": FORMAT, "baseline": analysis.run.name(0)}), json!(analysis.parity)])
}
