//! The conformance cases on every instruction set, and what this back end promises beyond them.

use std::sync::atomic::{AtomicUsize, Ordering};

use std::array::from_fn;

use fastrand::Rng;

use super::experts::activate;
use super::math::add_scaled;
use super::matmuls::{Activations, Target, Weights, multiply};
use super::memory::Aligned;
use super::pool::Pool;
use super::simd::{Floats, Simd, dispatch};
use super::{Assignment, Cpu, ExpertLayer, ExpertWorkers, Isa, sample};
use crate::backend::{Adjustment, Chunk, Device, Row, Sampling, Span, Stage};
use crate::conformance::{assert_conforms, assert_damage_is_noticed, example};
use crate::network::{Gated, Matrix, Stack};
use crate::quant::Format;
use crate::reference;

macro_rules! conforms {
    ($($name:ident: $prefix:literal,)*) => {$(
        #[test]
        fn $name() {
            for isa in Isa::available() {
                println!("{isa}");
                assert_conforms(&Cpu::with_isa(isa, Some(2)), $prefix);
            }
        }
    )*};
}

conforms! {
    embeddings_conform: "embed/",
    vision_encoders_conform: "encoder/",
    projections_conform: "project/",
    feed_forward_blocks_conform: "feed_forward/",
    attention_conforms: "attention/",
    experts_conform: "experts/",
    sampling_conforms: "sampling/",
    hyper_connections_conform: "mix/",
    delta_nets_conform: "delta_net/",
    ngram_embeddings_conform: "ngram/",
    joins_conform: "join/",
    whole_layers_conform: "model/",
}

#[test]
fn a_nan_in_any_weight_reaches_the_logits_and_leaves_no_trace() {
    for isa in Isa::available() {
        assert_damage_is_noticed(&Cpu::with_isa(isa, Some(2)), "");
    }
}

#[test]
fn real_sizes_conform() {
    assert_conforms(&Cpu::new(Some(3)), "large/");
}

#[test]
fn a_profile_counts_the_references_operations_in_spans_that_never_overlap() {
    let (network, limits) = example("model/granite/Q8_0/turn");
    let spans = |device: &dyn Device| {
        let mut backend = device.load(network.clone(), limits).unwrap();
        backend.map_pages(0, &[0]).unwrap();
        let mut run = |profiling| {
            backend.set_profiling(profiling).unwrap();
            backend.prompt(&Chunk::new(0, &[1, 2, 3])).unwrap();
            backend.decode(&[Row { sequence: 0, position: 3, token: 4 }], &[Sampling::GREEDY]).unwrap();
            (backend.take_spans(), backend.read(network.logits, 0..1).unwrap())
        };
        let [(spans, profiled_logits), (no_spans, logits)] = [true, false].map(&mut run);
        assert!(no_spans.is_empty() && logits == profiled_logits);
        assert!(spans.windows(2).all(|pair| pair[0].start + pair[0].time <= pair[1].start));
        assert!(spans.iter().all(|span| !span.kernel.is_empty() && span.work.bytes > 0.0));
        spans
    };
    let (ours, theirs) = (spans(&Cpu::new(Some(2))), spans(&reference::Reference));
    let operations = |spans: &[Span]| spans.iter().map(|span| span.work.operations).sum::<f64>();
    assert_eq!(operations(&ours), operations(&theirs));
    let stages = Vec::from_iter(ours.iter().map(|span| span.stage));
    use Stage::{Attention, Embedding, FeedForward, Head, Projections, RoutedExperts, Router};
    let attention = [Projections, Attention, Projections];
    let body = [&[Embedding][..], &attention, &[FeedForward; 2], &attention, &[Router], &[RoutedExperts; 2]].concat();
    assert_eq!(stages, [&body[..], &body, &[Head, Stage::Sampling]].concat());
}

fn random_matrix(format: Format, rows: usize, columns: usize) -> Matrix {
    let mut bytes = vec![0; rows * format.row_bytes(columns)];
    format.fill_random(&mut bytes, 0.05, 7);
    Matrix { bytes: bytes.into(), format, rows, columns }
}

fn matmul(pool: &mut Pool, matrix: &Matrix, values: &[f32]) -> Vec<f32> {
    let (mut input, mut results) = (Activations::default(), vec![0.0; values.len() / matrix.columns * matrix.rows]);
    input.fill(pool, values, matrix.columns, None, &[matrix.format]);
    multiply(pool, &input, &[(Weights::of(matrix), Target::store(&mut results, matrix.rows))], false);
    results
}

#[test]
fn a_tokens_matmul_depends_on_neither_threads_nor_other_tokens() {
    let mut rng = Rng::with_seed(1);
    for isa in Isa::available() {
        let (mut alone, mut five) = (Pool::new(isa, 1).unwrap(), Pool::new(isa, 5).unwrap());
        for &format in Format::ALL {
            let matrix = random_matrix(format, 45, 256 + format.block_values().max(32));
            let values: Vec<f32> = (0..61 * matrix.columns).map(|_| rng.f32() - 0.5).collect();
            for (few, many) in [(1, 8), (9, 61)] {
                let among_few = matmul(&mut alone, &matrix, &values[..few * matrix.columns]);
                let among_many = matmul(&mut five, &matrix, &values[..many * matrix.columns]);
                assert_eq!(among_few, among_many[..among_few.len()], "{isa}, {format}, {few} of {many} tokens");
            }
        }
    }
}

#[test]
fn a_cards_helpers_give_the_bits_of_three_matmuls_however_they_share_them_out() {
    let (mut rng, isa, width, hidden) = (Rng::with_seed(2), Cpu::new(None).isa, 256, 320);
    for format in [Format::Q2_0, Format::Q8_0, Format::Q4_0, Format::F16] {
        let stack = |rows: usize, columns: usize, seed: u64| {
            let (stride, mut bytes) = (rows * format.row_bytes(columns), vec![0; 4 * rows * format.row_bytes(columns)]);
            format.fill_random(&mut bytes, 0.05, seed);
            Stack { bytes: bytes.into(), format, rows, columns, count: 4, stride }
        };
        let stacks =
            Gated { gate: stack(hidden, width, 1), up: stack(hidden, width, 2), down: stack(width, hidden, 3) };
        let (layer, mut alone) = (ExpertLayer { stacks: stacks.clone(), norm: None }, Pool::new(isa, 1).unwrap());
        for (threads, most_tasks) in [(1, None), (2, Some(1)), (5, Some(3)), (5, None), (70, None)] {
            let mut workers = ExpertWorkers::new(Some(threads), most_tasks).unwrap();
            // Experts with their tokens. Token 1 has none.
            for pairs in [&[(3, 0), (3, 2), (0, 2), (1, 0)][..], &[(2, 2)]] {
                let inputs: Vec<f32> = (0..3 * width).map(|_| rng.f32() - 0.5).collect();
                let work = Vec::from_iter(pairs.iter().map(|&(expert, token)| Assignment {
                    expert,
                    token,
                    weight: rng.f32(),
                }));
                let (mut expected, mut results) = (vec![0.0; 3 * width], vec![f32::NAN; 3 * width]);
                for &Assignment { expert, token, weight } in &work {
                    let row = token as usize * width..(token as usize + 1) * width;
                    let [mut gates, ups] = [&stacks.gate, &stacks.up]
                        .map(|stack| matmul(&mut alone, &stack.expert(expert), &inputs[row.clone()]));
                    dispatch!(isa, activate(&mut gates, &ups));
                    add_scaled(&mut expected[row], weight, &matmul(&mut alone, &stacks.down.expert(expert), &gates));
                }
                assert_eq!(
                    workers.read_ahead(&layer, &[1, 2]),
                    if threads == 1 || most_tasks == Some(3) { 0 } else { 2 }
                );
                assert_eq!(workers.run(&layer, &inputs, &work, &mut results, || "done"), "done");
                assert_eq!(results, expected, "{format}, {threads} threads");
            }
        }
    }
}

/// Real models have a few activations that are hundreds of times the rest, which int8 would round to nothing.
#[test]
fn q8_0_keeps_small_activations_beside_a_large_one() {
    let mut matrix = vec![0; Format::Q8_0.row_bytes(32)];
    Format::Q8_0.encode(&from_fn::<_, 32, _>(|column| if column == 0 { 0.0 } else { 127.0 }), &mut matrix).unwrap();
    let matrix = Matrix { bytes: matrix.into(), format: Format::Q8_0, rows: 1, columns: 32 };
    let values: [f32; 32] = from_fn(|column| if column == 0 { 300.0 } else { 1.0 });
    for isa in Isa::available() {
        for tokens in [1, 9] {
            let results = matmul(&mut Pool::new(isa, 1).unwrap(), &matrix, &values.repeat(tokens));
            assert!(results.iter().all(|sum| (sum / (31.0 * 127.0) - 1.0).abs() < 0.005), "{isa}: {results:?}");
        }
    }
}

/// Inputs of plus or minus one are rounded exactly, and with the largest codes they make the largest integer sums.
#[test]
fn the_largest_codes_overflow_no_sum() {
    for isa in Isa::available() {
        let mut pool = Pool::new(isa, 1).unwrap();
        for &format in Format::ALL.iter().filter(|format| format.is_quantized()) {
            // A row for each byte, repeated. Those that make a scale huge or not finite are left out.
            let blocks = (0..=255).map(|byte| vec![byte; format.row_bytes(256)]);
            let (bytes, sums): (Vec<Vec<u8>>, Vec<(f32, f32)>) = blocks
                .filter_map(|mut block| {
                    let mut weights = [0.0; 256];
                    if block[0] == 255 && format != Format::MXFP4 {
                        clear_infinite_scales(format, &mut block);
                    }
                    format.decode(&block, &mut weights);
                    let size: f32 = weights.iter().map(|weight| weight.abs()).sum();
                    (1e-20..1e20).contains(&size).then(|| (block, (weights.iter().sum::<f32>(), size)))
                })
                .unzip();
            let matrix = Matrix { rows: bytes.len(), bytes: bytes.concat().into(), format, columns: 256 };
            for (tokens, sign) in [(1, 1.0), (2, -1.0), (9, 1.0), (9, -1.0)] {
                let results = matmul(&mut pool, &matrix, &vec![sign; tokens * 256]);
                for (got, (sum, size)) in results.iter().zip(&sums) {
                    assert!(
                        (got - sign * sum).abs() <= 1e-4 * size,
                        "{isa}, {format}, {tokens} tokens: {got}, not {sum}"
                    );
                }
            }
        }
    }
}

/// Clears single bits of a block of ones, keeping each change that makes more weights finite.
fn clear_infinite_scales(format: Format, block: &mut [u8]) {
    let count_finite = |block: &[u8]| {
        let mut weights = [0.0; 256];
        format.decode(block, &mut weights);
        weights.iter().filter(|weight| weight.is_finite()).count()
    };
    for at in 0..block.len() {
        let before = count_finite(block);
        block[at] ^= 0x40;
        if count_finite(block) <= before {
            block[at] ^= 0x40;
        }
    }
}

#[test]
fn exp_is_accurate_and_ends_in_zero_and_infinity() {
    #[inline(always)]
    fn exp<S: Simd>(_: S, x: f32) -> f32 {
        S::Floats::splat(x).exp().largest()
    }
    for isa in Isa::available() {
        for x in (-8600..8800).map(|hundredths| hundredths as f32 / 100.0) {
            let error = f64::from(dispatch!(isa, exp(x))) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 3e-7, "{isa}: exp({x}) is off by {error:e}");
        }
        for (x, wanted) in [(f32::NEG_INFINITY, 0.0), (-88.0, 0.0), (0.0, 1.0), (1e30, f32::INFINITY)] {
            assert_eq!(dispatch!(isa, exp(x)), wanted, "{isa}: exp({x})");
        }
    }
}

#[test]
fn picks_are_the_references() {
    let (mut rng, mut memory) = (Rng::with_seed(2), Aligned::default());
    for seed in 0..1500 {
        // Whole numbers make ties at the cuts.
        let (spread, whole) = ([1.0, 8.0, 40.0][rng.usize(..3)], rng.bool());
        let logit = |x: f32| if whole { (spread * x).round() } else { spread * x };
        let mut logits: Vec<f32> = (0..rng.usize(2..400)).map(|_| logit(rng.f32() - rng.f32())).collect();
        let (place, spoiled) = (rng.usize(..logits.len()), seed % 10 == 0);
        if spoiled {
            logits[place] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][rng.usize(..3)];
        }
        let sampling = Sampling {
            adjustments: vec![Adjustment {
                token: 1,
                repeat_penalty: 1.5,
                offset: [0.5, f32::NEG_INFINITY][rng.usize(..2)],
            }],
            temperature: [0.0, 1e-30, 0.7, 1.0, 1e4][rng.usize(..5)],
            top_k: [0, 0, 1, 20, 300][rng.usize(..5)],
            top_p: [0.0, 0.31, 0.93, 1.0][rng.usize(..4)],
            min_p: [0.0, 0.0, 0.05, 1.0][rng.usize(..4)],
            seed,
        };
        for isa in Isa::available() {
            let got = sample::sample(isa, &logits, &sampling, &mut memory);
            assert_eq!(got, (!spoiled).then(|| reference::sample(&logits, &sampling)), "{isa}, {sampling:?}");
        }
    }
}

#[test]
fn more_threads_than_cores_do_every_task_once() {
    let mut pool = Pool::new(Isa::available()[0], 4 * num_cpus::get()).unwrap();
    for job in 0..2000 {
        let counts: Vec<_> = (0..job % 37).map(|_| AtomicUsize::new(0)).collect();
        let count = |task: usize, _: &mut _| {
            counts[task].fetch_add(1, Ordering::Relaxed);
            if job % 100 == 0 {
                std::thread::yield_now();
            }
        };
        if job % 3 == 0 {
            pool.run_aside(counts.len(), count, || {})
        } else {
            pool.run(counts.len(), count)
        }
        assert!(counts.into_iter().all(|count| count.into_inner() == 1), "job {job}");
    }
}

#[test]
fn a_caller_that_panics_beside_a_job_still_waits_for_it() {
    let (mut pool, done) = (Pool::new(Isa::available()[0], 3).unwrap(), AtomicUsize::new(0));
    let count = |_: usize, _: &mut _| _ = done.fetch_add(1, Ordering::Relaxed);
    let failing = std::panic::AssertUnwindSafe(|| pool.run_aside(100_000, count, || panic!("meanwhile")));
    assert!(std::panic::catch_unwind(failing).is_err());
    assert_eq!(done.into_inner(), 100_000);
}

#[test]
fn a_tasks_panic_reaches_the_caller_and_the_pool_lives_on() {
    let mut pool = Pool::new(Isa::available()[0], 3).unwrap();
    let failing = std::panic::AssertUnwindSafe(|| pool.run(9, |task, _| assert_ne!(task, 8)));
    assert!(std::panic::catch_unwind(failing).is_err());
    let mut values = [0; 9];
    pool.for_chunks(&mut values, 2, |task, values, _| values.fill(task));
    assert_eq!(values, [0, 0, 1, 1, 2, 2, 3, 3, 4]);
}
