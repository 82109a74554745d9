//! What `strata bench` and `strata profile` run: prompts and decode steps, without a server or a tokenizer.
//!
//! Prompts are random tokens, and decode is fed random tokens too, so that no model can loop on a few experts. Each
//! decode step waits for its token.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use strata_kernels::backend::{Chunk, Device, MAX_DECODE_ROWS, PrefillPath, Row, Sampling, Traffic};

use crate::load::{self, Model};
use crate::models;
use crate::profile::{Phase, Recording};
use crate::session::Planner;
use crate::settings::{MAX_CONTEXT, Settings};
use crate::weights::Weights;

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Workload {
    /// Prompt lengths in tokens; K is 1,024
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1K", value_parser = token_count)]
    prompts: Vec<usize>,

    /// Tokens to decode after each prompt
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u16))]
    decode: u16,

    /// Tokens in each decode pass, as when drafts are verified and all of them stand
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=MAX_DECODE_ROWS as i64))]
    rows: Vec<u8>,

    /// Timed runs of each length, after one that warms up
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    pub runs: u16,

    /// Drop the n-gram table from RAM before every run
    #[arg(long)]
    pub cold_table: bool,
}

pub(super) fn token_count(text: &str) -> Result<usize, String> {
    let (digits, unit) = text.trim().strip_suffix(['K', 'k']).map_or((text.trim(), 1), |digits| (digits, 1024));
    let count = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(unit));
    count
        .filter(|count| (1..=MAX_CONTEXT).contains(count))
        .ok_or_else(|| format!("expected 1 to {MAX_CONTEXT} tokens, such as 500 or 4K"))
}

impl Workload {
    /// Opens the model's files, and sizes the context for the longest case.
    pub fn open(&self, settings: Settings) -> Result<(Weights, Settings)> {
        let needed = self.prompts.iter().max().unwrap_or(&0) + usize::from(self.decode);
        let max_context = settings.max_context.unwrap_or(needed.min(MAX_CONTEXT));
        let weights = load::open_weights(&settings.model)?;
        let context = models::config_of(&weights)?.trained_context.min(max_context);
        ensure!(
            needed <= context,
            "the longest prompt and its decode take {needed} tokens, but the context is {context}"
        );
        Ok((weights, Settings { max_context: Some(max_context), cache_mib: 0, ..settings }))
    }

    /// One case for each prompt length and each count of rows.
    pub fn cases(&self, model: &Model, settings: &Settings) -> Vec<Case> {
        let case = |prompt_tokens: usize, rows: u8| Case {
            prompt_tokens,
            decode_tokens: self.decode.into(),
            decode_rows: rows.into(),
            chunks: Planner::new(settings, model.limits().chunk).chunks(prompt_tokens),
            prefill_path: settings.prefill_path(prompt_tokens),
            cold_table: self.cold_table,
            rng: fastrand::Rng::with_seed(prompt_tokens as u64),
        };
        self.prompts.iter().flat_map(|&prompt| self.rows.iter().map(move |&rows| case(prompt, rows))).collect()
    }

    pub fn heading(&self, weights: &Weights, model: &Model) -> Heading {
        Heading {
            schema: 1,
            model: weights.name().to_string(),
            architecture: weights.architecture().to_string(),
            quantization: weights.quantization().to_string(),
            synthetic: weights.is_synthetic(),
            backend: model.device().backend,
            device: model.device().name.clone(),
            cold_table: self.cold_table,
        }
    }
}

/// What a JSON report says of the model and the device.
#[derive(Serialize)]
pub struct Heading {
    schema: u32,
    model: String,
    architecture: String,
    quantization: String,
    synthetic: bool,
    backend: &'static str,
    device: String,
    cold_table: bool,
}

/// Loads a model for one sequence, and logs what runs where.
pub fn load_model(weights: &Weights, device: &dyn Device, settings: &Settings) -> Result<Model> {
    let mut model = Model::load(weights, device, settings, 0)?;
    model.map_all_pages()?;
    let (device, synthetic) = (model.device(), if weights.is_synthetic() { ", random weights" } else { "" });
    tracing::info!("model: {} ({}, {}{synthetic})", weights.name(), weights.architecture(), weights.quantization());
    tracing::info!("device: {} ({}, {})", device.name, device.backend, device.kernels);
    Ok(model)
}

/// A prompt and the decode after it. Each run has tokens of its own.
pub struct Case {
    pub prompt_tokens: usize,
    pub decode_tokens: usize,
    pub decode_rows: usize,
    pub chunks: Vec<usize>,
    pub prefill_path: PrefillPath,
    cold_table: bool,
    rng: fastrand::Rng,
}

/// What one run of a case took.
pub struct Run {
    pub prompt: PhaseTime,
    pub decode: PhaseTime,
    pub traffic: Option<Traffic>,
}

pub struct PhaseTime {
    pub wall: Duration,
    /// The time of the lookups in the n-gram table, if the model has one.
    pub ngram_table: Option<Duration>,
}

/// Gets the recording of each step of a profiled run.
pub type Observer<'a> = &'a mut dyn FnMut(Phase, Recording) -> Result<()>;

impl Case {
    /// The run is profiled if it has an observer.
    pub fn run(&mut self, model: &mut Model, mut observer: Option<Observer>) -> Result<Run> {
        let (vocabulary, greedy) = (model.facts().vocabulary as u32, vec![Sampling::GREEDY; self.decode_rows]);
        let tokens: Vec<u32> =
            (0..self.prompt_tokens + self.decode_tokens).map(|_| self.rng.u32(..vocabulary)).collect();
        if self.cold_table {
            model.evict_ngram_table().context("--cold-table")?;
        }
        let mut step = |model: &mut Model, phase, work: &dyn Fn(&mut Model) -> Result<()>| {
            let Some(observer) = &mut observer else { return work(model) };
            model.start_recording()?;
            work(model)?;
            model.stop_recording()?.map_or(Ok(()), |recording| observer(phase, recording))
        };
        let (traffic_before, chunks) = (model.traffic(), &self.chunks);
        let prompt = time(model, |model| {
            let mut start = 0;
            for (index, length) in chunks.iter().enumerate() {
                let (own, later) = tokens[start..].split_at(*length);
                let next = &later[..chunks.get(index + 1).copied().unwrap_or(0)];
                let chunk = Chunk { prefill_path: self.prefill_path, ..Chunk::new(start, own) };
                step(model, Phase::Prompt, &|model| model.prompt_before(&chunk, next))?;
                start += length;
            }
            step(model, Phase::Prompt, &|model| model.head(chunks[chunks.len() - 1] - 1, &greedy[..1]).map(drop))
        })?;
        let row = |position| Row { sequence: 0, position, token: tokens[position] };
        let rows: Vec<Row> = (self.prompt_tokens..tokens.len()).map(row).collect();
        let decode = time(model, |model| {
            let mut passes = rows.chunks(self.decode_rows);
            passes.try_for_each(|pass| {
                step(model, Phase::Decode, &|model| model.decode(pass, &greedy[..pass.len()]).map(drop))
            })
        })?;
        ensure!(model.logits(0..1)?.iter().all(|logit| logit.is_finite()), "the logits are not finite");
        Ok(Run { prompt, decode, traffic: model.traffic().zip(traffic_before).map(|(after, before)| after - before) })
    }
}

fn time(model: &mut Model, phase: impl FnOnce(&mut Model) -> Result<()>) -> Result<PhaseTime> {
    let (table_before, start) = (model.ngram_time(), Instant::now());
    phase(model)?;
    let wall = start.elapsed();
    Ok(PhaseTime { wall, ngram_table: model.ngram_time().zip(table_before).map(|(after, before)| after - before) })
}
