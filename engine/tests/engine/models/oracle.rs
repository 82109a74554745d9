//! Our logits against those that `transformers` computed in scripts/oracle_fixtures.py.

use serde::Deserialize;
use strata_engine::load::forced::Distance;
use strata_engine::load::{open_original_weights, open_weights};
use strata_engine::models::Architecture;
use strata_engine::synth;
use strata_engine::weights::Weights;
use strata_kernels::backend::{Chunk, Row, Sampling};

use super::{TinyFolder, distance_from, fixture, load, logits, open};

fn distance(architecture: &str, backend: &str, chunks: &[usize]) -> Distance {
    let (tiny, scratch) = (TinyFolder::of(architecture), tempfile::tempdir().unwrap());
    let mut model = load(&open(&tiny.save(scratch.path())).unwrap(), backend).unwrap();
    distance_from(architecture, 0, &logits(&mut model, &tiny.tokens, chunks))
}

#[test]
fn the_reference_is_within_a_thousandth_of_the_logits_rms() {
    for architecture in Architecture::names() {
        // One chunk; then chunks that cut through the indexer's blocks, followed by decode steps.
        for chunks in [&[80][..], &[1, 13, 17, 19]] {
            let error = distance(architecture, "reference", chunks).largest_relative_error;
            println!("{architecture}, chunks {chunks:?}: {error:.1e}");
            assert!(error < 1e-3, "{architecture}, chunks {chunks:?}: {error}");
        }
    }
}

#[test]
fn the_cpu_is_within_a_thousandth_of_a_nat() {
    for architecture in Architecture::names() {
        let divergence = distance(architecture, "cpu", &[33, 27]).mean_kl;
        assert!(divergence < 1e-3, "{architecture}: {divergence}");
    }
}

#[test]
fn a_checkpoint_brings_back_the_n_gram_history_too() {
    let mut model = load(&synth::tiny("qwen4exp").unwrap(), "reference").unwrap();
    let tokens: Vec<u32> = (500..520).collect();
    let expected = logits(&mut model, &tokens, &[10]).swap_remove(10);

    model.prompt(&Chunk::new(0, &tokens[..10])).unwrap();
    model.copy_state(0, 1).unwrap();
    model.prompt(&Chunk::new(10, &[900, 901, 902])).unwrap();
    model.copy_state(1, 0).unwrap();
    model.decode(&[Row { sequence: 0, position: 10, token: tokens[10] }], &[Sampling::GREEDY]).unwrap();
    assert!(model.logits(0..1).unwrap() == expected);
}

#[derive(Deserialize)]
struct Likeliest {
    model: String,
    tokens: Vec<u32>,
    best: Vec<Vec<usize>>,
    logprobs: Vec<Vec<f64>>,
}

/// The mean KL divergence over the oracle's likeliest tokens, with all others as one outcome.
fn divergence(oracle: &Likeliest, weights: &Weights) -> f64 {
    let rows = logits(&mut load(weights, "cpu").unwrap(), &oracle.tokens, &[oracle.tokens.len() - 8]);
    let at = |((row, best), logprobs): ((&Vec<f32>, &Vec<usize>), &Vec<f64>)| {
        let total: f64 = row.iter().map(|logit| f64::from(*logit).exp()).sum();
        let mut pairs: Vec<_> = best
            .iter()
            .zip(logprobs)
            .map(|(token, logprob)| (logprob.exp(), f64::from(row[*token]).exp() / total))
            .collect();
        pairs.push(pairs.iter().fold((1.0, 1.0), |rest, (theirs, ours)| (rest.0 - theirs, rest.1 - ours)));
        pairs
            .into_iter()
            .filter(|(theirs, _)| *theirs > 0.0)
            .map(|(theirs, ours)| theirs * (theirs / ours).ln())
            .sum::<f64>()
    };
    rows.iter().zip(&oracle.best).zip(&oracle.logprobs).map(at).sum::<f64>() / rows.len() as f64
}

/// Downloads 269 MB twice, on its first run only.
#[test]
fn smollm2_from_the_hub_agrees_unquantized_and_at_q8_0() {
    let oracle: Likeliest = serde_json::from_slice(&fixture("smollm2.json")).unwrap();
    let (original, converted) = (open_original_weights(&oracle.model).unwrap(), open_weights(&oracle.model).unwrap());
    assert_eq!((original.quantization(), converted.quantization()), ("BF16".into(), "Q8_0".into()));
    let (exact, quantized) = (divergence(&oracle, &original), divergence(&oracle, &converted));
    assert!(exact.abs() < 1e-3 && quantized.abs() < 1e-2, "{exact}, {quantized}");
}
