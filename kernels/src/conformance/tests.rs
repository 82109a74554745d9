//! Tests of the cases themselves: they are valid, and they notice faults.

use super::*;
use crate::Error;
use crate::backend::{Backend, Description, Footprint, Limits};
use crate::network::{Activation, Input, Network, Op, Pairing, Vector};
use crate::reference::Reference;

#[test]
fn names_are_unique() {
    let names: std::collections::HashSet<String> = cases().into_iter().map(|case| case.name).collect();
    assert_eq!(names.len(), cases().len());
}

#[test]
fn the_reference_passes_every_small_case_exactly() {
    for case in cases().iter().filter(|case| !case.name.starts_with("large/")) {
        let measured = case.check(&Reference).unwrap_or_else(|error| panic!("{}: {error}", case.name));
        let expected = (!case.name.contains("/stays_finite")).then_some(0.0);
        assert_eq!(measured.map(|measured| measured.error), expected, "{}", case.name);
    }
}

/// The reference, running a slightly different network.
struct Faulty(fn(&mut Op));

impl Device for Faulty {
    fn description(&self) -> &Description {
        Reference.description()
    }

    fn footprint(&self, network: &Network, limits: &Limits) -> Result<Footprint> {
        Reference.footprint(network, limits)
    }

    fn load(&self, mut network: Network, limits: Limits) -> Result<Box<dyn Backend>> {
        network.body.iter_mut().for_each(self.0);
        Reference.load(network, limits)
    }
}

fn scale(vector: &mut Vector, factor: f32) {
    *vector = vector.iter().map(|value| value * factor).collect();
}

fn drop_epsilon(input: &mut Input) {
    input.norm.iter_mut().for_each(|norm| norm.epsilon = 0.0);
}

/// A case's name, and a change to one kind of operation.
macro_rules! fault {
    ($case:literal, $kind:ident, |$op:ident| $change:expr) => {
        (
            $case,
            Faulty(|op| {
                if let Op::$kind($op) = op {
                    $change
                }
            }),
        )
    };
}

#[test]
fn small_faults_are_noticed() {
    let faults = [
        fault!("embed/Q4_K", Embed, |op| op.scale *= 1.0001),
        fault!("project/Q8_0/awkward", Project, |op| drop_epsilon(&mut op.input)),
        fault!("feed_forward/Q4_0", FeedForward, |op| std::mem::swap(&mut op.weights.gate, &mut op.weights.up)),
        fault!("experts/Q8_0/decode", Experts, |op| drop_epsilon(&mut op.input)),
        fault!("experts/many/Q8_0/fused", Experts, |op| op.chosen -= 1),
        fault!("experts/shared_gated/Q8_0/plain", Experts, |op| op.shared.as_mut().unwrap().gate = None),
        fault!("attention/width64/f16", Attention, |op| op.scale *= 1.01),
        fault!("attention/width64/int8", Attention, |op| op.rope.pairing = Pairing::Halves),
        fault!("attention/pages/f16", Attention, |op| scale(&mut op.rope.frequencies, 1.0001)),
        fault!("attention/width256/int8", Attention, |op| op.rope.magnitude = 1.0),
        fault!("attention/sparse/pages/int8", Attention, |op| op.indexer.as_mut().unwrap().budget_blocks += 1),
        fault!("attention/sparse/small/f16", Attention, |op| op.indexer.as_mut().unwrap().key_norm.epsilon = 0.0),
        fault!("attention/stays_finite", Attention, |op| op.scale = f32::INFINITY),
        fault!("mix/Q8_0", HyperConnection, |op| op.norm.epsilon = 0.0),
        fault!("delta_net/width64", DeltaNet, |op| scale(&mut op.decay, 1.05)),
        fault!("delta_net/width32", DeltaNet, |op| op.norm.epsilon *= 1.1),
        fault!("delta_net/width128", DeltaNet, |op| op.gate_activation = Activation::Sigmoid),
        fault!("ngram/chunks", Ngram, |op| op.query_norm.epsilon *= 1.1),
        fault!("join/batches", Join, |op| op.embedding_norm.epsilon *= 1.1),
        fault!("model/flash_next/Q8_0/turn", Ngram, |op| op.convolution.dilation = 2),
    ];
    let cases = cases();
    for (name, device) in faults {
        let outcome = cases.iter().find(|case| case.name == name).expect(name).check(&device);
        assert!(matches!(outcome, Err(Error::Mismatch(_))), "{name}: {outcome:?}");
    }
}

#[test]
fn slices_saved_sequences_and_profiles_change_no_bit_on_the_cpu_or_the_reference() {
    for device in [&Reference as &dyn Device, &crate::cpu::Cpu::new(Some(2))] {
        handover::assert_slices_give_the_same_bits(device);
        handover::assert_a_saved_sequence_goes_on(device);
        handover::assert_a_profile_changes_no_bit(device);
    }
}

#[test]
fn a_pipeline_of_three_changes_no_bit() {
    let cpu = crate::cpu::Cpu::new(Some(1));
    handover::assert_a_pipeline_gives_the_same_bits(&cpu, [&cpu, &cpu, &cpu]);
}
