//! A case with all its numbers drawn, and how it is played on a device.

use std::time::{Duration, Instant};

use super::script::Call;
use crate::backend::{Backend, Device, Embeddings, Limits, Picked, Row, Sampling, all_finite};
use crate::network::{Buffer, Network};
use crate::{Error, Result, reference};

#[derive(Clone)]
pub struct Trial {
    pub network: Network,
    pub limits: Limits,
    pub steps: Vec<Step>,
    /// Read after each prompt and decode step.
    pub observed: Vec<Buffer>,
    pub compares_logits: bool,
    /// `None` where no bound holds, in the cases named `stays_finite`.
    pub tolerance: Option<f32>,
    pub rerun: Option<Rerun>,
}

/// A second run on the same device, which is compared with the first bit for bit.
#[derive(Clone, Copy)]
pub enum Rerun {
    Equal,
    /// Without `f16_products`, the results must differ.
    DefaultPathDiffers,
}

#[derive(Clone)]
pub struct Step {
    pub call: Call,
    pub tokens: Vec<u32>,
    /// Written before the call.
    pub inputs: Vec<(Buffer, Vec<f32>)>,
    /// A chunk's runs of embeddings, each with its first row; or what an image's levels are made from.
    pub given: Vec<(usize, Vec<f32>)>,
}

/// What a buffer held after a step.
pub struct Observation {
    pub step: usize,
    pub buffer: Buffer,
    pub values: Vec<f32>,
}

impl Trial {
    pub fn with_rerun(self, rerun: Rerun) -> Trial {
        Trial { rerun: Some(rerun), ..self }
    }

    /// For inputs beyond the range in which a back end's rounding has a bound: all its results must still be finite.
    pub fn only_finite(self) -> Trial {
        Trial { tolerance: None, ..self }
    }

    /// Visits, in order, every row that `buffer` is fed, with its sequence and position.
    pub fn edit(&mut self, buffer: Buffer, mut edit: impl FnMut(usize, usize, &mut [f32])) {
        for Step { call, inputs, .. } in &mut self.steps {
            let fed = inputs.iter_mut().filter(|(fed, _)| *fed == buffer);
            let rows = fed.flat_map(|(_, values)| values.chunks_exact_mut(self.network.width(buffer)));
            call.rows().into_iter().zip(rows).for_each(|((sequence, position), row)| edit(sequence, position, row));
        }
    }

    pub fn play(&self, device: &dyn Device) -> Result<Vec<Observation>> {
        let mut backend = device.load(self.network.clone(), self.limits)?;
        let (mut observations, mut draft_vocabulary) = (Vec::new(), usize::MAX);
        for (step, Step { call, tokens, inputs, given }) in self.steps.iter().enumerate() {
            let width = self.network.embedding().map_or(0, |embed| embed.table.columns);
            if let &Call::Encode(grid) = call {
                // It is judged as rows of the residual, whose width must divide its length.
                let values =
                    backend.encode(grid, &Vec::from_iter(given[0].1.iter().map(|x| (128.0 + 64.0 * x) as u8)))?;
                observations.push(Observation { step, buffer: self.network.residual, values });
                continue;
            }
            let given = Vec::from_iter(given.iter().map(|(first, values)| Embeddings { first: *first, width, values }));
            let picks = feed_and_make(&mut *backend, inputs, &given, call, tokens)?;
            if let &Call::LimitDrafts { vocabulary } = call {
                draft_vocabulary = vocabulary;
            }
            if let Call::Prompt { .. } | Call::Decode { .. } = call {
                for &buffer in &self.observed {
                    observations.push(Observation { step, buffer, values: backend.read(buffer, 0..tokens.len())? });
                }
            }
            if let Call::Head { samplings, .. } | Call::Decode { samplings, .. } | Call::Draft { samplings, .. } = call
            {
                let buffer = self.network.logits;
                let (mut values, width) = (backend.read(buffer, 0..samplings.len())?, self.network.width(buffer));
                // Drafts with a limit have one row here.
                let scored = if matches!(call, Call::Draft { .. }) { width.min(draft_vocabulary) } else { width };
                values.truncate(samplings.len() * scored);
                check_picks(&picks, samplings, &values, scored)?;
                values.resize(samplings.len() * width, 0.0);
                observations.extend(self.compares_logits.then_some(Observation { step, buffer, values }));
            }
        }
        Ok(observations)
    }

    /// The shortest of a few plays of the last step, which is a prompt from position 0.
    pub fn time_last_step(&self, device: &dyn Device) -> Result<Duration> {
        let (mut backend, mut shortest) = (device.load(self.network.clone(), self.limits)?, Duration::MAX);
        for Step { call, tokens, inputs, .. } in self.steps.iter().chain(self.steps.last().into_iter().cycle().take(8))
        {
            inputs.iter().try_for_each(|(buffer, values)| backend.write(*buffer, values))?;
            let began = Instant::now();
            make(&mut *backend, call, tokens)?;
            if let Call::Prompt { .. } = call {
                backend.read(self.observed[0], 0..1)?;
                shortest = shortest.min(began.elapsed());
            }
        }
        Ok(shortest)
    }
}

/// A prompt gets its last input as a model's gets its n-gram rows.
fn feed_and_make(
    backend: &mut dyn Backend,
    inputs: &[(Buffer, Vec<f32>)],
    given: &[Embeddings],
    call: &Call,
    tokens: &[u32],
) -> Result<Vec<Picked>> {
    let mut write = |(buffer, values): &(Buffer, Vec<f32>)| backend.write(*buffer, values);
    let (Some(chunk), [others @ .., (buffer, values)]) = (call.chunk(tokens, given), inputs) else {
        inputs.iter().try_for_each(&mut write)?;
        return make(backend, call, tokens);
    };
    others.iter().try_for_each(write)?;
    let width = values.len() / tokens.len();
    let mut fill = |first: usize, run: &mut [f32]| run.copy_from_slice(&values[first * width..][..run.len()]);
    backend.fill_and_prompt(*buffer, values.len(), &mut fill, &chunk)?;
    Ok(Vec::new())
}

/// The tokens that the call picks.
fn make(backend: &mut dyn Backend, call: &Call, tokens: &[u32]) -> Result<Vec<Picked>> {
    let row = |((sequence, position), &token)| Row { sequence, position, token };
    let rows: Vec<Row> = call.rows().into_iter().zip(tokens).map(row).collect();
    match *call {
        Call::MapPages { sequence, ref pages } => backend.map_pages(sequence, pages)?,
        Call::PlaceImages { sequence, ref images } => backend.place_images(sequence, images)?,
        Call::Encode(_) => unreachable!("it has results of its own"),
        Call::Prompt { .. } => backend.prompt(&call.chunk(tokens, &[]).expect("it is a prompt"))?,
        Call::Head { first_row, ref samplings } => return backend.head(first_row, samplings),
        Call::Decode { ref samplings, .. } => return backend.decode(&rows, samplings),
        Call::Draft { ref samplings, .. } => return backend.draft(&rows, samplings),
        Call::LimitDrafts { vocabulary } => backend.limit_drafts(vocabulary),
        Call::Rewind { sequence, count } => backend.rewind(sequence, count)?,
        // The way back spoils the page unless it comes second.
        Call::CopyPage { from, to } => backend.copy_pages(&[(from, to), (to, from)])?,
        Call::CopyState { from, to } => backend.copy_state(from, to)?,
        Call::Refused(ref call) => match make(backend, call, tokens) {
            Err(Error::Shape(_)) => {}
            Err(other) => return Err(other),
            Ok(_) => return Err(Error::Mismatch(format!("it did not refuse {call:?}"))),
        },
    }
    Ok(Vec::new())
}

/// Each pick must be the reference's from the device's own logits, for settings within rounding of the given ones.
fn check_picks(picks: &[Picked], samplings: &[Sampling], logits: &[f32], vocabulary: usize) -> Result<()> {
    if picks.len() != samplings.len() || logits.len() != samplings.len() * vocabulary {
        let (rows, picks, logits) = (samplings.len(), picks.len(), logits.len());
        return Err(Error::Mismatch(format!("{rows} rows gave {picks} tokens and {logits} logits")));
    }
    for (row, ((&pick, sampling), logits)) in picks.iter().zip(samplings).zip(logits.chunks(vocabulary)).enumerate() {
        let &Sampling { temperature, top_k, top_p, min_p, .. } = sampling;
        let nudged = |factor: f32| {
            let top_p = if top_p < 1.0 { top_p * factor } else { top_p };
            let sampling = Sampling { temperature: temperature * factor, top_p, ..sampling.clone() };
            all_finite(logits).then(|| reference::sample(logits, &sampling))
        };
        if ![1.0, 0.9999, 1.0001].into_iter().any(|factor| nudged(factor) == pick) {
            let settings = format!("temperature {temperature}, top-k {top_k}, top-p {top_p} and min-p {min_p}");
            return Err(Error::Mismatch(format!("row {row} picked {pick:?}, not {:?}, with {settings}", nudged(1.0))));
        }
    }
    Ok(())
}
