//! The routes by which a benchmark looks inside: `/plan` and `/logprobs`.

use std::time::Instant;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use super::error::ApiError;
use super::fields::{Fields, Result};
use super::http::{PIECE_BYTES, Parsed, Running, Upload, aside, respond};
use super::refusal::Origins;
use super::rejection::Rejection;
use super::request;
use super::shape::SHAPE;
use super::{image_parts, images, options, prompts, reply, report, switches};
use crate::chat::{Message, Role};
use crate::images::{Image, PlacedImage};
use crate::session::{Engine, Event, Job, Scoring, Task, log_softmax};
use crate::settings::PromptGemm;

/// The most values in a reply of `/logprobs`: 256 MiB.
const MOST_VALUES: usize = 1 << 26;

pub async fn plan(upload: Upload) -> Result<Json<Value>> {
    let answer = |Parsed { mut fields, engine, share: _share }| {
        let tokens =
            fields.whole("tokens", 1..=i64::MAX)?.ok_or_else(|| fields.invalid("tokens", "is missing"))? as usize;
        let switches = switches::read(&mut fields)?;
        let ignored = fields.ignored();
        options::finish(fields)?;
        if tokens > engine.limits.context {
            return Err(Origins::of_prompt("tokens").refusal(Rejection::TooLong { tokens, is_counted: true }, &engine));
        }
        let (chunks, prefill_path) = engine.layout(tokens, switches);
        let mut plan = report::layout(&chunks, prefill_path);
        report::add_ignored(&mut plan, &ignored.into_names());
        Ok(Json(plan))
    };
    upload.prepare(&SHAPE, answer).await
}

pub async fn logprobs(upload: Upload) -> Result<Response> {
    let read = |Parsed { fields, engine, share }| Ok((read_scoring(fields, &engine)?, engine, share));
    let ((prompt, images, scoring), engine, mut share) = upload.prepare(&SHAPE, read).await?;
    let vocabulary = engine.facts.vocabulary;
    // Each position may come in a piece of its own.
    let reply_bytes = scoring.positions.len() * (vocabulary * size_of::<f32>() + PIECE_BYTES);
    let job = Job { prompt, images, task: Task::Logits(scoring) };
    share.keep_images(&job.images);
    share.keep_for([&job.prompt]);
    share.lease.admit(reply_bytes, Instant::now()).await?;
    let (mut running, mut pieces) = (Running::start(&engine, job, share.into())?, Vec::new());
    let summary = loop {
        match running.next().await {
            Some(Event::Logits(rows)) => pieces.push(aside(move || Ok(normalized(rows, vocabulary))).await?),
            Some(Event::Done(summary)) => break summary,
            other => return Err(ApiError::failed(reply::failure(other))),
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

/// The field `images`: a data URL for each pad token of the prompt.
fn read_images(fields: &mut Fields, engine: &Engine) -> Result<Vec<Image>> {
    let listed = fields.list("images")?.into_iter().enumerate();
    let images =
        Vec::from_iter(listed.map(|(index, url)| image_parts::from_text(format!("images[{index}]"), url.as_str())));
    let Some((reader, _)) = &engine.images else {
        return if images.is_empty() {
            Ok(Vec::new())
        } else {
            Err(fields.invalid("images", "need a vision encoder: see --mmproj"))
        };
    };
    images::read(&mut [Message { images, ..Message::new(Role::User, "") }], reader, engine.limits.context)
        .map(|images| images.seen)
        .map_err(|rejection| Origins::of_prompt("prompt").refusal(rejection, engine))
}

fn read_scoring(mut fields: Fields, engine: &Engine) -> Result<(Vec<u32>, Vec<PlacedImage>, Scoring)> {
    let [prompt] = <[_; 1]>::try_from(prompts::read(&mut fields, engine)?)
        .map_err(|_| fields.invalid("prompt", "must be one text or one list of token ids"))?;
    let refusal = |rejection| Origins::of_prompt("prompt").refusal(rejection, engine);
    request::check_prompt(&prompt.tokens, &[], 0, engine).map_err(refusal)?;
    let images = read_images(&mut fields, engine)?;
    let (prompt, images) = request::with_images(prompt.tokens, images, engine).map_err(refusal)?;
    request::check_prompt(&prompt, &images, 0, engine).map_err(refusal)?;
    let last = prompt.len() - 1;
    let positions: Vec<usize> = fields.take("positions")?.unwrap_or(vec![last]);
    if !positions.is_sorted_by(|a, b| a < b) || positions.last().is_none_or(|&position| position > last) {
        return Err(fields.invalid("positions", format_args!("must ascend, from 0 to at most {last}")));
    }
    let most = MOST_VALUES / engine.facts.vocabulary;
    if positions.len() > most {
        return Err(fields.invalid("positions", format_args!("may have at most {most} entries with this vocabulary")));
    }
    let after_images = prompt.len() - images.last().map_or(0, |last| last.span.end());
    let decoded = fields.whole("decode", 0..=last.min(after_images) as i64)?.unwrap_or(0) as usize;
    let all_on_card = fields.take("all_on_card")?.unwrap_or(true);
    let switches = switches::read(&mut fields)?;
    options::finish(fields)?;
    Ok((prompt, images, Scoring { positions, decoded, all_on_card, switches }))
}
