//! A NaN in a weight must reach the logits. Rounding to int8, saturating and choosing would all drop one, and the answer
//! would then be wrong in silence.

use super::builder::VOCABULARY;
use super::cases_under;
use super::trial::Trial;
use crate::backend::{Device, all_finite};
use crate::reference::Reference;

/// The token whose embedding a damaged table spoils.
const DAMAGED_TOKEN: u32 = VOCABULARY as u32 / 2;

/// More than any of the models has of matrices and vectors.
const MOST_TENSORS: usize = 120;

/// Damages each tensor in turn of the `model/*/restarts` cases whose names hold `filter`. The device's logits must be
/// spoiled in the very steps in which the reference's are.
pub fn assert_damage_is_noticed(device: &dyn Device, filter: &str) {
    let (mut failures, mut noticed) = (Vec::new(), 0);
    let cases = cases_under("model/").into_iter();
    for case in cases.filter(|case| case.name.contains("/restarts/") && case.name.contains(filter)) {
        let mut spoiled_any = Vec::new();
        for tensor in 0..MOST_TENSORS {
            let trial = with_one_damaged_token((case.build)(case.builder().damaging(tensor)));
            let wanted = spoiled_steps(&trial, &Reference);
            spoiled_any.push(!wanted.is_empty());
            // Only an indexer's tensors spoil nothing, and there are never this many in a row.
            if spoiled_any.ends_with(&[false; 5]) {
                break;
            }
            let got = spoiled_steps(&trial, device);
            noticed += usize::from(!got.is_empty());
            if got != wanted {
                failures.push(format!("{}, tensor {tensor}: steps {got:?} are spoiled, not {wanted:?}", case.name));
            }
        }
        assert!(spoiled_any.len() < MOST_TENSORS, "{} has more tensors", case.name);
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(noticed > 15, "only {noticed} tensors were noticed");
}

/// Only the first chunk has the token. The sequence then starts over, and must find no trace of it in its pages or state.
fn with_one_damaged_token(mut trial: Trial) -> Trial {
    let tokens = trial.steps.iter_mut().flat_map(|step| &mut step.tokens);
    tokens
        .enumerate()
        .for_each(|(index, token)| *token = if index == 20 { DAMAGED_TOKEN } else { *token % DAMAGED_TOKEN });
    trial
}

fn spoiled_steps(trial: &Trial, device: &dyn Device) -> Vec<usize> {
    let logits = trial.play(device).unwrap().into_iter().filter(|seen| seen.buffer == trial.network.logits);
    logits.filter(|seen| !all_finite(&seen.values)).map(|seen| seen.step).collect()
}
