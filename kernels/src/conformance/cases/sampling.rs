//! `sampling/`. A token's embedding selects one column of the head, so the logits are exact on every back end.

use fastrand::Rng;

use super::Cases;
use crate::backend::{Adjustment, MAX_DECODE_ROWS, Sampling};
use crate::conformance::builder::{Builder, VOCABULARY, fill_normal};
use crate::conformance::script::Script;
use crate::conformance::tolerance;
use crate::conformance::trial::Trial;
use crate::network::{Embed, Input, Matrix, Op, Output, Project};
use crate::quant::Format;

/// Draws a row's settings for a vocabulary.
type Settings = fn(&mut Rng, u32) -> Sampling;

/// Logits are multiples of these: the first gives few ties, and the second ties at every cut.
const FINE: f32 = 1.0 / 256.0;
const COARSE: f32 = 1.0;

pub fn add(cases: &mut Cases) {
    let settings: [(&str, Settings); 8] = [
        ("greedy", |_, _| Sampling::GREEDY),
        ("temperature", |rng, _| Sampling { temperature: pick(rng, [1e-6, 0.3, 0.7, 1.0, 2.0, 50.0]), ..warm(rng) }),
        ("top_k", |rng, all| Sampling { top_k: pick(rng, [1, 2, 3, 5, 20, all / 2, all, 2 * all]), ..warm(rng) }),
        ("top_p", |rng, _| Sampling { top_p: pick(rng, [0.0, 0.03, 0.1, 0.3, 0.6, 0.95]), ..warm(rng) }),
        ("min_p", |rng, _| Sampling { min_p: pick(rng, [0.01, 0.1, 0.3, 0.7, 1.0]), ..warm(rng) }),
        ("adjusted", |rng, all| Sampling { adjustments: adjustments(rng, all), ..Sampling::GREEDY }),
        ("one_allowed", one_allowed),
        ("combined", combined),
    ];
    for (name, settings) in settings {
        for (kind, vocabulary, step) in [("small", 37, FINE), ("wide", 5003, FINE), ("ties", 1000, COARSE)] {
            cases.add(format!("sampling/{name}/{kind}"), move |builder| sample(builder, settings, vocabulary, step));
        }
    }
    cases.add("large/sampling", |builder| sample(builder, combined, 248_320, FINE));
}

fn pick<T, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    rng.choice(choices).expect("there are choices")
}

/// Warm enough for tokens beyond a cut to be picked often, if they were not cut.
fn warm(rng: &mut Rng) -> Sampling {
    Sampling { temperature: 1.5, seed: rng.u64(..), ..Sampling::GREEDY }
}

fn adjustments(rng: &mut Rng, vocabulary: u32) -> Vec<Adjustment> {
    let count = rng.usize(..vocabulary.min(3000) as usize);
    let mut tokens = rng.choose_multiple(0..vocabulary, count);
    rng.shuffle(&mut tokens);
    let adjust = |token| {
        let offset = pick(rng, [0.0, 0.0, -0.5, 1.25, 8.0, f32::NEG_INFINITY]);
        Adjustment { token, repeat_penalty: pick(rng, [1.0, 0.5, 2.0, 4.0]), offset }
    };
    tokens.into_iter().map(adjust).collect()
}

fn one_allowed(rng: &mut Rng, vocabulary: u32) -> Sampling {
    let allowed = rng.u32(..vocabulary);
    let ban = |token| Adjustment { token, repeat_penalty: 1.0, offset: f32::NEG_INFINITY };
    Sampling { adjustments: (0..vocabulary).filter(|&token| token != allowed).map(ban).collect(), ..combined(rng, 1) }
}

fn combined(rng: &mut Rng, vocabulary: u32) -> Sampling {
    Sampling {
        adjustments: if rng.bool() { adjustments(rng, vocabulary) } else { Vec::new() },
        temperature: pick(rng, [0.0, 0.7, 1.0, 3.0]),
        top_k: pick(rng, [0, 0, 4, 20, 2000]),
        top_p: pick(rng, [1.0, 0.45, 0.8, 0.95]),
        min_p: pick(rng, [0.0, 0.0, 0.05, 0.4]),
        seed: rng.u64(..),
    }
}

fn sample(mut builder: Builder, settings: Settings, vocabulary: u32, step: f32) -> Trial {
    let identity = (0..VOCABULARY * VOCABULARY).map(|at| f32::from(at % (VOCABULARY + 1) == 0)).collect();
    let mut columns = vec![0.0; vocabulary as usize * VOCABULARY];
    fill_normal(&mut builder.rng, &mut columns, 2.0);
    columns.iter_mut().for_each(|logit| *logit = (*logit / step).round() * step);

    let (residual, logits) = (builder.buffer(VOCABULARY), builder.buffer(vocabulary as usize));
    let embed = Op::Embed(Embed { table: halves(identity), scale: 1.0, output: residual });
    let matmul = (halves(columns), Output::Store { buffer: logits, scale: 1.0 });
    let head = Op::Project(Project { input: Input { buffer: residual, norm: None }, matmuls: vec![matmul] });

    let mut draw = |rows: usize| (0..rows).map(|_| settings(&mut builder.rng, vocabulary)).collect();
    let mut script = Script::new().prompt(0, &[12]).head(11, draw(1)).head(2, draw(MAX_DECODE_ROWS));
    for rows in [1, 8, 2, 8, 3, 8, 1, 8] {
        script = script.sample(&vec![0; rows], draw(rows));
    }
    builder.trial_with_head(vec![embed], vec![head], [residual, logits], script, tolerance::EXACT)
}

fn halves(values: Vec<f32>) -> Matrix {
    let mut bytes = vec![0; Format::F16.row_bytes(values.len())];
    Format::F16.encode(&values, &mut bytes).expect("F16 can be written");
    Matrix { bytes: bytes.into(), format: Format::F16, rows: values.len() / VOCABULARY, columns: VOCABULARY }
}
