//! What `strata bench` and `strata profile` run: prompts and decode steps, without a server or a tokenizer.
//!
//! Each run reads a new random [`Document`], and its decode is fed the rest of that, so that no model can loop on a few
//! experts. Each decode step waits for its token.

mod drafting;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use strata_kernels::backend::{Chunk, Device, MAX_DECODE_ROWS, PrefillPath, Row, Sampling, Traffic};

use crate::load::{self, Model};
use crate::models;
use crate::profile::{Phase, Recording};
use crate::session::Planner;
use crate::settings::{MAX_CONTEXT, Settings};
use crate::synth::Document;
use crate::weights::Weights;
use drafting::Drafting;
pub use drafting::Drafts;

/// The start of a reply, whose rate shows how warm a prompt has left the expert cache.
const OPENING_TOKENS: usize = 24;

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Workload {
    /// Prompt lengths in tokens; K is 1,024
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1K", value_parser = token_count)]
    prompts: Vec<usize>,

    /// Tokens to decode after each prompt
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u16))]
    decode: u16,

    /// Tokens in each decode pass, as when drafts are verified and all of them stand [default: 1; with
    /// --draft-acceptance, as many as pay]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=MAX_DECODE_ROWS as i64))]
    rows: Vec<u8>,

    /// Decode with the draft block of --mtp, and let each draft stand with this probability
    #[arg(long, value_name = "P", value_parser = probability, requires = "mtp")]
    draft_acceptance: Option<f64>,

    /// The number of the first run's document; the same number gives the same tokens
    #[arg(long, value_name = "N", default_value_t = 0)]
    first_document: u32,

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

fn probability(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|number| (0.0..=1.0).contains(number)).ok_or("expected a number from 0 to 1".into())
}

impl Workload {
    /// Opens the model's files, and sizes the context for the longest case.
    pub fn open(&self, settings: Settings) -> Result<(Weights, Settings)> {
        ensure!(
            self.draft_acceptance.is_none() || settings.spec > 1,
            "--draft-acceptance needs drafts, which --spec 1 turns off"
        );
        let needed = self.prompts.iter().max().unwrap_or(&0) + usize::from(self.decode);
        let max_context = settings.max_context.unwrap_or(needed.min(MAX_CONTEXT));
        let weights = load::open_weights(&settings.model)?;
        let context = models::config_of(&weights)?.trained_context.min(max_context);
        ensure!(
            needed <= context,
            "the longest prompt and its decode take {needed} tokens, but the context is {context}"
        );
        // Plain decode is measured without a draft block, unless a flag names one.
        let settings = if settings.mtp.is_some() { load::with_draft_found(&weights, settings)? } else { settings };
        let settings = if settings.mmproj.is_some() { load::with_encoder_found(&weights, settings)? } else { settings };
        Ok((
            weights,
            Settings { mtp_is_optional: false, max_context: Some(max_context), cache_mib: Some(0), ..settings },
        ))
    }

    /// For each prompt length and each count of rows: that count, and the documents. No two cases share a document.
    pub fn documents(&self, weights: &Weights, vocabulary: usize, settings: &Settings) -> Vec<(usize, Documents)> {
        let most_rows = if self.draft_acceptance.is_some() { settings.spec as u8 } else { 1 };
        let rows = if self.rows.is_empty() { &[most_rows][..] } else { &self.rows };
        let (has_subject, decode_tokens) = (Document::has_subject(weights), self.decode.into());
        let case = |((prompt_tokens, rows), index): ((usize, u8), u64)| {
            let next = (index << 40) + u64::from(self.first_document);
            (rows.into(), Documents { next, vocabulary, has_subject, prompt_tokens, decode_tokens })
        };
        self.prompts
            .iter()
            .flat_map(|&prompt| rows.iter().map(move |&rows| (prompt, rows)))
            .zip(0..)
            .map(case)
            .collect()
    }

    pub fn cases(&self, weights: &Weights, model: &Model, settings: &Settings) -> Vec<Case> {
        let case = |(decode_rows, documents): (usize, Documents)| Case {
            prompt_tokens: documents.prompt_tokens,
            decode_tokens: documents.decode_tokens,
            decode_rows,
            chunks: Planner::new(settings, model.limits().chunk).chunks(documents.prompt_tokens),
            prefill_path: settings.prefill_path(documents.prompt_tokens),
            cold_table: self.cold_table,
            drafting: self
                .draft_acceptance
                .map(|share| Drafting::new(model, share, self.rows.is_empty(), documents.next)),
            documents,
        };
        self.documents(weights, model.facts().vocabulary, settings).into_iter().map(case).collect()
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
            natural_routing: Document::has_subject(weights),
            draft_acceptance: self.draft_acceptance,
        }
    }

    /// The line that marks a table whose drafts were not really verified.
    pub fn drafts_notice(&self) -> Option<String> {
        self.draft_acceptance
            .map(|share| format!("simulated draft acceptance: each draft stands with probability {share}"))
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
    natural_routing: bool,
    draft_acceptance: Option<f64>,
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

/// The documents of a case's runs.
pub struct Documents {
    next: u64,
    vocabulary: usize,
    has_subject: bool,
    pub prompt_tokens: usize,
    decode_tokens: usize,
}

impl Documents {
    /// The next run's tokens, those of the prompt first, and the rest of its document.
    pub fn take(&mut self) -> (Vec<u32>, Document) {
        let mut document = Document::new(self.next, self.vocabulary, self.has_subject);
        self.next += 1;
        (document.tokens(self.prompt_tokens + self.decode_tokens), document)
    }
}

/// A prompt and the decode after it. Each run has tokens of its own.
pub struct Case {
    pub prompt_tokens: usize,
    pub decode_tokens: usize,
    /// With drafts, the most that a pass has.
    pub decode_rows: usize,
    pub chunks: Vec<usize>,
    pub prefill_path: PrefillPath,
    cold_table: bool,
    documents: Documents,
    drafting: Option<Drafting>,
}

/// What one run of a case took.
pub struct Run {
    pub prompt: PhaseTime,
    pub decode: PhaseTime,
    pub traffic: Option<Traffic>,
    pub passes: usize,
    pub drafts: Option<Drafts>,
    /// Tokens a second until the pass that completes [`OPENING_TOKENS`], if the decode is that long.
    pub opening_tps: Option<f64>,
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
        let (tokens, mut document) = self.documents.take();
        let (greedy, is_profiled) = (vec![Sampling::GREEDY; self.decode_rows], observer.is_some());
        if self.cold_table {
            model.evict_ngram_table().context("--cold-table")?;
        }
        let mut step = |model: &mut Model, phase, work: &mut dyn FnMut(&mut Model) -> Result<()>| {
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
                step(model, Phase::Prompt, &mut |model| model.prompt_before(&chunk, next))?;
                start += length;
            }
            step(model, Phase::Prompt, &mut |model| {
                model.head(chunks[chunks.len() - 1] - 1, &greedy[..1])?;
                if self.decode_tokens > 0 { model.refill_experts() } else { Ok(()) }
            })
        })?;
        let row = |position| Row { sequence: 0, position, token: tokens[position] };
        let rows: Vec<Row> = (self.prompt_tokens..tokens.len()).map(row).collect();
        let (mut passes, mut drafts, mut opening_tps) = (0, Drafts::default(), None);
        let decode = time(model, |model| {
            let (start, mut done) = (Instant::now(), 0);
            while done < rows.len() {
                let pass = &rows[done..rows.len().min(done + self.decode_rows)];
                step(model, Phase::Decode, &mut |model| {
                    done += match &mut self.drafting {
                        Some(drafting) => drafting.pass(
                            model,
                            &tokens[..=pass[0].position],
                            pass,
                            &mut document,
                            is_profiled,
                            &mut drafts,
                        )?,
                        None => model.decode(pass, &greedy[..pass.len()])?.len(),
                    };
                    Ok(())
                })?;
                passes += 1;
                if done >= OPENING_TOKENS {
                    opening_tps.get_or_insert_with(|| done as f64 / start.elapsed().as_secs_f64());
                }
            }
            Ok(())
        })?;
        ensure!(model.logits(0..1)?.iter().all(|logit| logit.is_finite()), "the logits are not finite");
        let traffic = model.traffic().zip(traffic_before).map(|(after, before)| after - before);
        let drafts = self.drafting.is_some().then_some(drafts);
        Ok(Run { prompt, decode, traffic, passes, drafts, opening_tps })
    }
}

fn time(model: &mut Model, phase: impl FnOnce(&mut Model) -> Result<()>) -> Result<PhaseTime> {
    let (table_before, start) = (model.ngram_time(), Instant::now());
    phase(model)?;
    let wall = start.elapsed();
    Ok(PhaseTime { wall, ngram_table: model.ngram_time().zip(table_before).map(|(after, before)| after - before) })
}
