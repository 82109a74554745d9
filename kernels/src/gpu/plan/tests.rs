//! Plans need no card, so what is fused and how it is labelled can be read off them.

use super::*;
use crate::backend::{Limits, Offload, PrefillPath, Stage};
use crate::conformance::{cases_under, example};
use crate::gpu::memory::Memory;
use crate::gpu::ops::{Activations, Pass, Step, Target, Wait};
use crate::gpu::tier::Tier;

const PROMPT: Pass =
    Pass::Prompt { start: 0, prefill_path: PrefillPath { f16_products: false, fused_experts: true }, tail: 0 };

fn steps(case: &str, tier: Tier, offload: Option<Offload>, request: Request) -> Vec<Step> {
    let (network, limits) = example(case);
    let target = Target::new(tier, 48);
    Program::new(network, Limits { offload, ..limits }, target, Memory::default()).steps(request).unwrap()
}

fn kernels(steps: &[Step]) -> Vec<&'static str> {
    steps.iter().map(|step| step.launch().map_or("wait", |launch| launch.kernel_name())).collect()
}

fn count(steps: &[Step], kernel: &str) -> usize {
    kernels(steps).into_iter().filter(|&name| name == kernel).count()
}

#[test]
fn each_result_is_added_and_normed_in_one_pass_unless_the_host_comes_between() {
    let plan = |host_rows_at| {
        steps("model/granite/Q8_0/turn", Tier::Matrix, None, Request { host_rows_at, ..Request::new(PROMPT, 8) })
    };
    let whole = plan(None);
    // Four blocks: the first norm has nothing to add, and the last result has no norm.
    assert_eq!([count(&whole, "add_and_norm"), count(&whole, "row_epilogue")], [3, 2]);
    let cut = plan(Some(4));
    assert!(kernels(&cut).windows(3).any(|three| three == ["row_epilogue", "wait", "row_epilogue"]));
    assert_eq!(count(&cut, "add_and_norm"), 2);
}

#[test]
fn only_hoppers_gemm_appends_heads() {
    let appends = |tier| count(&steps("attention/projected/width64", tier, None, Request::new(PROMPT, 8)), "append");
    assert_eq!([Tier::Matrix, Tier::Warpgroup].map(appends), [1, 0]);
}

#[test]
fn each_tier_gets_its_gemm() {
    let tiers = [Tier::Portable, Tier::Turing, Tier::Matrix, Tier::Wmma12, Tier::Warpgroup];
    let gemms =
        tiers.map(|tier| *kernels(&steps("project/Q8_0/tiles", tier, None, Request::new(PROMPT, 8))).last().unwrap());
    assert_eq!(gemms, ["gemm_portable", "gemm_matrix", "gemm_matrix", "gemm_wmma", "gemm_bands"]);
}

#[test]
fn a_decode_step_ends_with_the_head_and_the_pick_and_its_attention_grows_with_the_position() {
    let steps = steps("model/granite/Q8_0/turn", Tier::Matrix, None, Request::new(Pass::Decode, 1));
    let labels: Vec<_> = steps.iter().map(|step| step.launch().unwrap().label).collect();
    let stages: Vec<_> = labels.iter().map(|label| label.stage).collect();
    assert!(stages.starts_with(&[Stage::Embedding, Stage::Projections, Stage::Attention]));
    assert!(stages.ends_with(&[Stage::RoutedExperts, Stage::Head, Stage::Sampling, Stage::Sampling]));
    // Two KV heads of 32 f16 values, for keys and for values.
    assert_eq!(labels[2].work_at(11).bytes - labels[2].work_at(10).bytes, 256.0);
}

#[test]
fn behind_a_cache_each_layer_waits_for_the_host() {
    let waits = |pass| {
        let steps = steps("model/granite/Q8_0/turn", Tier::Matrix, Some(Offload::default()), Request::new(pass, 8));
        Vec::from_iter(steps.into_iter().filter_map(|step| if let Step::Wait(wait) = step { Some(wait) } else { None }))
    };
    assert_eq!(waits(PROMPT), [Wait::Routed(0), Wait::Given(0), Wait::Multiplied(0)]);
    assert_eq!(waits(Pass::Decode), [Wait::Routed(0)]);
}

#[test]
fn a_loan_holds_every_chunk_that_it_is_taken_for() {
    let cases = [
        "large/project/Q8_0",
        "large/experts/Q2_0",
        "large/mix/long",
        "large/attention/sparse",
        "model/flash_next/Q8_0/turn",
    ];
    for (tier, sm_count) in [(Tier::Portable, 80), (Tier::Turing, 24), (Tier::Matrix, 170), (Tier::Warpgroup, 132)] {
        for case in cases.map(|prefix| cases_under(prefix).remove(0).name) {
            let (network, limits) = example(&case);
            let offload = Some(Offload { guesses: true, ..Offload::default() });
            let limits = Limits { chunk: 2500, context: 20_000, offload, ..limits };
            for activations in [Activations::Int8, Activations::F16] {
                let target = Target { activations, ..Target::new(tier, sm_count) };
                let mut program = Program::new(network.clone(), limits, target, Memory::default());
                program.dry_run().unwrap();
                for rows in (9..300).chain((300..=2500).rev().step_by(11)) {
                    let borrowed = program.rows_to_borrow(rows);
                    assert!((rows..=rows + rows / 8).contains(&borrowed));
                    if borrowed != program.resources.held_rows() {
                        let most = program.most_borrowed_bytes;
                        program.borrow(borrowed, |bytes| Ok((bytes <= most).then_some(256).expect(&case))).unwrap();
                    }
                    // Planning panics if it asks for more of a region than the loan has.
                    for start in [0, 1900, 9000, limits.context - rows] {
                        let prefill_path = PrefillPath { f16_products: rows % 2 == 0, fused_experts: rows % 3 != 0 };
                        program.steps(Request::new(Pass::Prompt { start, prefill_path, tail: 0 }, rows)).unwrap();
                    }
                }
            }
        }
    }
}

#[test]
fn no_size_of_prompt_or_image_needs_a_kernel_that_the_start_has_not_compiled() {
    for (tier, sm_count) in [(Tier::Turing, 24), (Tier::Matrix, 20), (Tier::Matrix, 170)] {
        for case in ["large/project/Q8_0", "model/flash_next/Q8_0/turn", "large/encoder/real_width"] {
            let (network, limits) = example(case);
            let limits = Limits { chunk: 1024, context: 4096, ..limits };
            let target = Target { activations: Activations::Int8, ..Target::new(tier, sm_count) };
            let program = || Program::new(network.clone(), limits, target, Memory::default());
            let compiled = &program().dry_run().unwrap() | &program().variants_by_size().unwrap();

            let (mut program, most_tokens) = (program(), network.encoder.as_ref().map_or(0, |it| it.most_tokens));
            let mut needed = Vec::from_iter((1..=1024).flat_map(|rows| program.prompt_variants(3000, rows).unwrap()));
            needed.extend((1..=most_tokens).flat_map(|tokens| program.image_variants(tokens).unwrap()));
            needed.iter().for_each(|variant| assert!(compiled.contains(variant), "{case} on {tier:?}: {variant}"));
        }
    }
}
