//! Judges a device's results by the reference's.

use super::Measured;
use super::script::Call;
use super::tolerance::OUTLIER;
use super::trial::{Observation, Rerun, Trial};
use crate::backend::{Device, all_finite};
use crate::reference::Reference;
use crate::{Error, Result};

/// A row with fewer values says too little about their size, so all rows of its buffer are taken together.
const TELLING_WIDTH: usize = 32;

pub fn check(trial: &Trial, device: &dyn Device) -> Result<Option<Measured>> {
    let got = trial.play(device)?;
    let measured = match trial.tolerance {
        Some(tolerance) => Some(check_errors(trial, &got, tolerance)?),
        None => check_finite(trial, &got).map(|()| None)?,
    };
    if let Some(rerun) = trial.rerun {
        check_rerun(trial, device, rerun, &got)?;
    }
    Ok(measured)
}

fn check_finite(trial: &Trial, got: &[Observation]) -> Result<()> {
    let Some(spoiled) = got.iter().find(|seen| !all_finite(&seen.values)) else { return Ok(()) };
    let call = describe(&trial.steps[spoiled.step].call);
    Err(Error::Mismatch(format!("after {call}, buffer {} is not finite", spoiled.buffer.0)))
}

fn check_errors(trial: &Trial, got: &[Observation], tolerance: f32) -> Result<Measured> {
    let wanted = trial.play(&Reference)?;
    // Prompts take other kernels than steps and the head, and their many rows must not hide the others' errors.
    let (mut prompt_errors, mut other_errors) = (Vec::new(), Vec::new());
    for (got, want) in got.iter().zip(&wanted) {
        let of_buffer = wanted.iter().filter(|other| other.buffer == want.buffer).flat_map(|other| &other.values);
        let pooled_size = (trial.network.width(want.buffer) < TELLING_WIDTH).then(|| rms(of_buffer));
        let is_prompt = matches!(trial.steps[want.step].call, Call::Prompt { .. });
        let pool = if is_prompt { &mut prompt_errors } else { &mut other_errors };
        pool.extend(errors(trial, got, want, pooled_size, OUTLIER * tolerance)?);
    }
    let mut measured = Measured { error: 0.0, largest: 0.0, tolerance };
    for (calls, errors) in [("prompts", prompt_errors), ("steps and heads", other_errors)] {
        let error = rms(&errors);
        if error > tolerance {
            return Err(Error::Mismatch(format!("{calls} are off by {error:.2e}, where {tolerance:.2e} is allowed")));
        }
        measured.error = measured.error.max(error);
        measured.largest = errors.into_iter().fold(measured.largest, f32::max);
    }
    Ok(measured)
}

fn rms<'a>(values: impl IntoIterator<Item = &'a f32>) -> f32 {
    let (count, sum) =
        values.into_iter().fold((0.0, 0.0), |(count, sum), &x| (count + 1.0, sum + f64::from(x).powi(2)));
    f64::sqrt(sum / f64::max(count, 1.0)) as f32
}

/// Each value's relative error, unless one is an outlier.
fn errors(
    trial: &Trial,
    got: &Observation,
    want: &Observation,
    pooled_size: Option<f32>,
    tolerance: f32,
) -> Result<Vec<f32>> {
    let (width, count) = (trial.network.width(want.buffer), want.values.len());
    let mismatch = |fault: String| {
        let call = describe(&trial.steps[want.step].call);
        Err(Error::Mismatch(format!("after {call}, in buffer {} of width {width}, {fault}", want.buffer.0)))
    };
    if got.values.len() != count {
        return mismatch(format!("{} values were read, not {count}", got.values.len()));
    }
    let mut errors = Vec::with_capacity(count);
    for (got, want) in got.values.chunks(width).zip(want.values.chunks(width)) {
        let size = pooled_size.unwrap_or_else(|| rms(want)).max(f32::MIN_POSITIVE);
        errors.extend(got.iter().zip(want).map(|(got, want)| (got - want).abs() / size.max(want.abs())));
    }
    let wrong: Vec<usize> = (0..count).filter(|&at| !errors[at].is_finite() || errors[at] > tolerance).collect();
    let Some(&first) = wrong.first() else { return Ok(errors) };
    let largest = errors.into_iter().fold(0.0, f32::max);
    let (row, column, got, want) = (first / width, first % width, got.values[first], want.values[first]);
    mismatch(format!(
        "{} of {count} values are off, by up to {largest:.2e} where {tolerance:.2e} is allowed; \
         the first is row {row}, column {column}: {got}, not {want}",
        wrong.len()
    ))
}

fn describe(call: &Call) -> String {
    match call {
        Call::Prompt { sequence, start, count, .. } => format!("a chunk of {count} at {start} of sequence {sequence}"),
        Call::Head { first_row, samplings } => format!("the head on {} rows from {first_row}", samplings.len()),
        _ => format!("a step of the sequences and positions {:?}", call.rows()),
    }
}

fn check_rerun(trial: &Trial, device: &dyn Device, rerun: Rerun, first: &[Observation]) -> Result<()> {
    let mut trial = trial.clone();
    for step in &mut trial.steps {
        if let (Rerun::DefaultPathDiffers, Call::Prompt { prefill_path, .. }) = (rerun, &mut step.call) {
            prefill_path.f16_products = false;
        }
    }
    let same_bits = |(a, b): (&Observation, Observation)| {
        bytemuck::cast_slice::<f32, u32>(&a.values) == bytemuck::cast_slice::<f32, u32>(&b.values)
    };
    let same: Vec<bool> = first.iter().zip(trial.play(device)?).map(same_bits).collect();
    match rerun {
        Rerun::Equal if same.contains(&false) => Err(Error::Mismatch("a second run gives other bits".into())),
        Rerun::DefaultPathDiffers if !same.contains(&false) => {
            Err(Error::Mismatch("the f16 route gives the very bits of the default route".into()))
        }
        _ => Ok(()),
    }
}
