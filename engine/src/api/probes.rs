//! The routes by which a benchmark looks inside: `/tokenize`, `/plan` and `/logprobs`.

use std::time::Instant;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::Value;

use super::budget::PIECE_BYTES;
use super::error::ApiError;
use super::fields::{Fields, Result};
use super::intake::{Parsed, Upload};
use super::parameters::{self, asks_for_nothing};
use super::request::{Request, read_chat};
use super::running::{Running, respond};
use super::{aside, replies};
use crate::session::{Engine, Event, Job, Scoring, Task, log_softmax};
use crate::settings::PromptGemm;

/// The most values in a reply of `/logprobs`: 256 MiB.
const MOST_VALUES: usize = 1 << 26;

#[derive(Serialize)]
struct Tokenized {
    tokens: Vec<u32>,
    count: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt: Option<String>,
}

pub async fn tokenize(upload: Upload) -> Result<Response> {
    let answer = |Parsed { fields, engine, share }| {
        let (tokens, prompt) = read_text(fields, &engine)?;
        let reply = serde_json::to_vec(&Tokenized { count: tokens.len(), tokens, prompt });
        let reply = reply.map_err(|error| ApiError::failed(error.to_string()))?;
        Ok(respond(&share.lease, "application/json", vec![reply]))
    };
    upload.prepare(answer).await
}

/// The tokens of a text, or those of a chat and its rendered prompt.
fn read_text(mut fields: Fields, engine: &Engine) -> Result<(Vec<u32>, Option<String>)> {
    if fields.has("messages") {
        let (Request { prompt, .. }, text) = read_chat(fields, engine)?;
        return Ok((prompt, Some(text)));
    }
    let (content, add_special) = (fields.require::<String>("content")?, fields.take("add_special")?);
    fields.finish(|name, value| match name {
        "parse_special" => *value == true,
        "with_pieces" => *value == false,
        _ => asks_for_nothing(name, value),
    })?;
    Ok((parameters::encode("content", &content, add_special.unwrap_or(false), engine)?, None))
}

pub async fn plan(upload: Upload) -> Result<Json<Value>> {
    let answer = |Parsed { mut fields, engine, share: _share }| {
        let tokens =
            fields.whole("tokens", 1..=i64::MAX)?.ok_or_else(|| fields.invalid("tokens", "is missing"))? as usize;
        fields.finish(asks_for_nothing)?;
        if tokens > engine.limits.context {
            return Err(parameters::too_long("tokens", tokens, &engine));
        }
        Ok(Json(replies::layout(&engine.planner.chunks(tokens), engine.prefill_path(tokens))))
    };
    upload.prepare(answer).await
}

pub async fn logprobs(upload: Upload) -> Result<Response> {
    let read = |Parsed { fields, engine, share }| Ok((read_scoring(fields, &engine)?, engine, share));
    let ((prompt, scoring), engine, share) = upload.prepare(read).await?;
    let vocabulary = engine.facts.vocabulary;
    // Each position may come in a piece of its own.
    let reply_bytes = scoring.positions.len() * (vocabulary * size_of::<f32>() + PIECE_BYTES);
    let job = Job { prompt, task: Task::Logits(scoring) };
    share.keep_for(&job);
    share.lease.admit(reply_bytes, Instant::now()).await?;
    let (mut running, mut pieces) = (Running::start(&engine, job, share)?, Vec::new());
    let summary = loop {
        match running.next().await? {
            Event::Logits(rows) => pieces.push(aside(move || Ok(normalized(rows, vocabulary))).await?),
            Event::Done(summary) => break summary,
            Event::Token(_) | Event::Failed(_) => {}
        }
    };
    let headers = [
        ("strata-vocabulary", vocabulary.to_string()),
        ("strata-prompt-tokens", summary.prompt_tokens.to_string()),
        ("strata-prompt-gemm", PromptGemm::of(summary.prefill_path).name().into()),
        ("strata-fused-experts", summary.prefill_path.fused_experts.to_string()),
    ];
    Ok((headers, respond(running.lease(), "application/octet-stream", pieces)).into_response())
}

/// Rows of logits as log-probabilities, in the same memory.
fn normalized(mut rows: Vec<f32>, vocabulary: usize) -> Vec<f32> {
    for row in rows.chunks_mut(vocabulary) {
        let logprobs: Vec<f32> = log_softmax(row).collect();
        row.copy_from_slice(&logprobs);
    }
    rows
}

fn read_scoring(mut fields: Fields, engine: &Engine) -> Result<(Vec<u32>, Scoring)> {
    let prompt = parameters::prompt(&mut fields, engine)?;
    parameters::check_prompt("prompt", &prompt, 0, engine)?;
    let last = prompt.len() - 1;
    let positions: Vec<usize> = fields.take("positions")?.unwrap_or(vec![last]);
    if !positions.is_sorted_by(|a, b| a < b) || positions.last().is_none_or(|&position| position > last) {
        return Err(fields.invalid("positions", format_args!("must ascend, from 0 to at most {last}")));
    }
    let most = MOST_VALUES / engine.facts.vocabulary;
    if positions.len() > most {
        return Err(fields.invalid("positions", format_args!("may have at most {most} entries with this vocabulary")));
    }
    let decoded = fields.whole("decode", 0..=last as i64)?.unwrap_or(0) as usize;
    let all_on_card = fields.take("all_on_card")?.unwrap_or(true);
    fields.finish(asks_for_nothing)?;
    Ok((prompt, Scoring { positions, decoded, all_on_card }))
}
