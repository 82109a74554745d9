//! What can be checked without another implementation. The engine's tests compare whole models with `transformers`.

use super::math::best;
use super::*;
use crate::backend::Adjustment;
use crate::conformance::example;
use crate::network::{Matrix, Output};

#[test]
fn chunks_steps_and_pages_change_no_bit() {
    for name in ["model/granite/Q8_0/turn", "model/flash_next/Q8_0/turn"] {
        let (mut network, limits) = example(name);
        for op in &mut network.body {
            match op {
                Op::Attention(attention) => attention.indexer.iter_mut().for_each(|indexer| indexer.budget_blocks = 5),
                Op::Experts(experts) => experts.chosen = 2,
                _ => {}
            }
        }
        let tokens: Vec<u32> = (0..300).map(|position| position * position % 31).collect();
        let last_logits = |sequence: usize, pages: &[u32], chunks: &[usize]| {
            let mut backend = Reference.load(network.clone(), Limits { context: 300, chunk: 300, ..limits }).unwrap();
            backend.map_pages(sequence, pages).unwrap();
            let mut start = 0;
            for count in chunks {
                let tokens = &tokens[start..start + count];
                backend.prompt(&Chunk { sequence, ..Chunk::new(start, tokens) }).unwrap();
                backend.head(count - 1, &[Sampling::GREEDY]).unwrap();
                start += count;
            }
            for (position, &token) in tokens.iter().enumerate().skip(start) {
                backend.decode(&[Row { sequence, position, token }], &[Sampling::GREEDY]).unwrap();
            }
            backend.read(network.logits, 0..1).unwrap()
        };
        let whole = last_logits(0, &[0, 1], &[300]);
        assert!(whole.iter().all(|logit| logit.is_normal()));
        assert_eq!(whole, last_logits(3, &[2, 0], &[1, 2, 130, 122, 45]), "{name}");
        assert_eq!(whole, last_logits(1, &[1, 2], &[250]), "{name}");
    }
}

#[test]
fn the_f16_route_rounds_and_saturates_before_the_scale() {
    let (mut network, limits) = example("project/huge/F16/default");
    let Op::Project(project) = &mut network.body[0] else { panic!("the case is one product") };
    let mut weights = vec![0.0_f32; 64 * 256];
    (weights[0], weights[256], weights[512]) = (2049.0, 1e9, -1e9);
    let (input, (matrix, output)) = (project.input.buffer, &mut project.matmuls[0]);
    let bytes = bytemuck::cast_slice(&weights).to_vec().into();
    let buffer = output.buffer();
    (*matrix, *output) =
        (Matrix { bytes, format: crate::quant::Format::F32, ..*matrix }, Output::Store { buffer, scale: 2.0 });

    let mut backend = Reference.load(network, limits).unwrap();
    for (f16_products, wanted) in [(false, [4098.0, 2e9, -2e9]), (true, [4096.0, 131_008.0, -131_008.0])] {
        backend.write(input, &[1.0; 256]).unwrap();
        let prefill_path = PrefillPath { f16_products, fused_experts: false };
        backend.prompt(&Chunk { prefill_path, ..Chunk::new(0, &[0]) }).unwrap();
        assert_eq!(backend.read(buffer, 0..1).unwrap()[..3], wanted);
    }
}

#[test]
fn the_lower_index_wins_a_tie() {
    assert_eq!(best(&[1.0, 2.0, 1.0, 3.0, 1.0], 3), [0, 1, 3]);
    assert_eq!(best(&[-0.0, 0.0, -1.0], 1), [0]);
    assert_eq!(sample(&[1.0, 5.0, f32::NEG_INFINITY, 5.0], &Sampling::GREEDY), 1);
}

#[test]
fn picks_follow_the_probabilities_that_the_cuts_leave() {
    let logits = [0.1_f32, 0.4, 0.05, 0.2, 0.2, 0.05].map(f32::ln);
    let warm = Sampling { temperature: 1.0, ..Sampling::GREEDY };
    let settings = [
        (warm.clone(), [0.1, 0.4, 0.05, 0.2, 0.2, 0.05]),
        (Sampling { temperature: 0.5, ..warm.clone() }, [0.01, 0.16, 0.0025, 0.04, 0.04, 0.0025]),
        (Sampling { temperature: 1e-40, ..warm.clone() }, [0.0, 1.0, 0.0, 0.0, 0.0, 0.0]),
        // The tie at the cut is kept.
        (Sampling { top_k: 2, ..warm.clone() }, [0.0, 0.4, 0.0, 0.2, 0.2, 0.0]),
        (Sampling { top_p: 0.85, ..warm.clone() }, [0.1, 0.4, 0.0, 0.2, 0.2, 0.0]),
        (Sampling { top_p: 0.0, ..warm.clone() }, [0.0, 1.0, 0.0, 0.0, 0.0, 0.0]),
        // The best token holds half of what top-k kept, though only 0.4 of all.
        (Sampling { top_k: 3, top_p: 0.45, ..warm.clone() }, [0.0, 1.0, 0.0, 0.0, 0.0, 0.0]),
        (Sampling { min_p: 0.2, ..warm.clone() }, [0.1, 0.4, 0.0, 0.2, 0.2, 0.0]),
    ];
    for (sampling, weights) in settings {
        let mut counts = [0.0; 6];
        (0..20_000).for_each(|seed| counts[sample(&logits, &Sampling { seed, ..sampling.clone() }) as usize] += 1.0);
        for (count, weight) in counts.into_iter().zip(weights) {
            let expected: f64 = 20_000.0 * weight / weights.iter().sum::<f64>();
            assert!((count - expected).abs() <= 4.0 * expected.sqrt(), "{counts:?} with {sampling:?}");
        }
    }
}

#[test]
fn penalties_push_either_sign_down_before_the_offset() {
    let pick = |logits: [f32; 2], repeat_penalty, offset| {
        sample(
            &logits,
            &Sampling { adjustments: vec![Adjustment { token: 0, repeat_penalty, offset }], ..Sampling::GREEDY },
        )
    };
    assert_eq!(pick([4.0, 3.0], 2.0, 0.0), 1);
    assert_eq!(pick([-2.0, -3.0], 2.0, 0.0), 1);
    assert_eq!(pick([4.0, 3.0], 2.0, 1.5), 0);
    assert_eq!(pick([4.0, -1e30], 1.0, f32::NEG_INFINITY), 1);
}
