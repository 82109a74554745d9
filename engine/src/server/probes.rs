//! The routes by which a benchmark looks inside: `/tokenize`, `/plan` and `/logprobs`.

use axum::Json;
use axum::body::Bytes;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::fields::{Fields, Result};
use super::parameters::{self, asks_for_nothing};
use super::request::{Request, read_chat};
use super::{Loaded, aside, generate, replies};
use crate::session::{Engine, Event, Job, Scoring, Task, log_softmax};
use crate::settings::PromptGemm;

/// The most values in a reply of `/logprobs`: 256 MiB.
const MOST_VALUES: usize = 1 << 26;

pub async fn tokenize(Loaded(engine): Loaded, body: Bytes) -> Result<Response> {
    aside(move || {
        let mut fields = Fields::parse(&body)?;
        if fields.has("messages") {
            let (Request { prompt: tokens, .. }, text) = read_chat(fields, &engine)?;
            return Ok(Json(json!({"tokens": tokens, "count": tokens.len(), "prompt": text})).into_response());
        }
        let (content, add_special) = (fields.require::<String>("content")?, fields.take("add_special")?);
        fields.finish(|name, value| match name {
            "parse_special" => *value == true,
            "with_pieces" => *value == false,
            _ => asks_for_nothing(name, value),
        })?;
        let tokens = parameters::encode("content", &content, add_special.unwrap_or(false), &engine)?;
        Ok(Json(json!({"tokens": tokens, "count": tokens.len()})).into_response())
    })
    .await
}

pub async fn plan(Loaded(engine): Loaded, body: Bytes) -> Result<Json<Value>> {
    aside(move || {
        let mut fields = Fields::parse(&body)?;
        let tokens =
            fields.whole("tokens", 1..=i64::MAX)?.ok_or_else(|| fields.invalid("tokens", "is missing"))? as usize;
        fields.finish(asks_for_nothing)?;
        if tokens > engine.limits.context {
            return Err(parameters::too_long("tokens", tokens, &engine));
        }
        Ok(Json(replies::layout(&engine.planner.chunks(tokens), engine.route(tokens))))
    })
    .await
}

pub async fn logprobs(Loaded(engine): Loaded, body: Bytes) -> Result<Response> {
    let vocabulary = engine.facts.vocabulary;
    let mut events = aside(move || Ok(engine.submit(logits_job(Fields::parse(&body)?, &engine)?)?)).await?;
    let mut bytes = Vec::new();
    let summary = loop {
        match generate::next(&mut events).await? {
            Event::Logits(rows) => {
                let append = move || {
                    bytes.extend(rows.chunks(vocabulary).flat_map(log_softmax).flat_map(f32::to_le_bytes));
                    Ok(bytes)
                };
                bytes = aside(append).await?;
            }
            Event::Done(summary) => break summary,
            Event::Token(_) | Event::Failed(_) => {}
        }
    };
    let headers = [
        ("strata-vocabulary", vocabulary.to_string()),
        ("strata-prompt-tokens", summary.prompt_tokens.to_string()),
        ("strata-prompt-gemm", PromptGemm::of(summary.route).name().into()),
        ("strata-fused-experts", summary.route.fused_experts.to_string()),
    ];
    Ok((headers, bytes).into_response())
}

fn logits_job(mut fields: Fields, engine: &Engine) -> Result<Job> {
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
    Ok(Job { prompt, task: Task::Logits(Scoring { positions, decoded, all_on_card }) })
}
