//! The routes between text and tokens, which run no model: `/tokenize`, `/detokenize` and `/apply-template`.

use std::time::Instant;

use axum::response::Response;
use serde::Serialize;
use serde_json::json;

use super::deliver::TEXT_COPIES;
use super::error::ApiError;
use super::fields::{Fields, Result};
use super::http::{Parsed, Upload, aside};
use super::query::{answer, reply};
use super::refusal::Origins;
use super::rejection::Rejection;
use super::request::{self, Prepared};
use super::shape::SHAPE;
use super::{openai, options, prompts};
use crate::images::is_image_token;
use crate::session::Engine;

/// The most text that `/detokenize` gives.
const LONGEST_TEXT_BYTES: usize = 16 << 20;

#[derive(Serialize)]
struct Tokenized {
    tokens: Vec<u32>,
    count: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt: Option<String>,
}

pub async fn tokenize(upload: Upload) -> Result<Response> {
    answer(upload, &SHAPE, |fields, engine| {
        let (tokens, prompt) = read_text(fields, engine)?;
        Ok(Tokenized { count: tokens.len(), tokens, prompt })
    })
    .await
}

/// The tokens of a text, or those of a chat and its rendered prompt.
fn read_text(mut fields: Fields, engine: &Engine) -> Result<(Vec<u32>, Option<String>)> {
    if fields.has("messages") {
        let Prepared { job, rendered, .. } = openai::chat::parse(fields, engine)?.0.prepare_unchecked(engine)?;
        let pad = |token| engine.images.as_ref().filter(|_| is_image_token(token)).map_or(token, |&(_, pad)| pad);
        return Ok((job.prompt.into_iter().map(pad).collect(), rendered));
    }
    let (name, add_special) =
        (fields.spelling(&["content", "prompt"]), fields.spelling(&["add_special", "add_special_tokens"]));
    let (content, add_special) = (fields.require::<String>(name)?, fields.take(add_special)?);
    for (name, only) in [("parse_special", true), ("with_pieces", false)] {
        if fields.take(name)? == Some(!only) {
            return Err(fields.invalid(name, format_args!("can only be {only}")));
        }
    }
    options::finish(fields)?;
    let tokens = request::encode(&content, add_special.unwrap_or(false), engine);
    Ok((tokens.map_err(|rejection| Origins::of_prompt(name).refusal(rejection, engine))?, None))
}

pub async fn apply_template(upload: Upload) -> Result<Response> {
    answer(upload, &SHAPE, |fields, engine| {
        Ok(json!({"prompt": openai::chat::parse(fields, engine)?.0.prepare_unchecked(engine)?.rendered}))
    })
    .await
}

pub async fn detokenize(upload: Upload) -> Result<Response> {
    let read = |Parsed { mut fields, engine, share }| {
        let (ignored, tokens) = (fields.ignored(), fields.require::<Vec<u32>>("tokens")?);
        options::finish(fields)?;
        if let Some(&token) = tokens.iter().find(|&&token| token as usize >= engine.facts.vocabulary) {
            return Err(Origins::of_prompt("tokens").refusal(Rejection::UnknownToken(token), &engine));
        }
        let bytes = prompts::spelled_bytes(&tokens, engine.chat.tokenizer());
        if bytes > LONGEST_TEXT_BYTES {
            return Err(ApiError::invalid("tokens", format_args!("spell over {} MiB", LONGEST_TEXT_BYTES >> 20)));
        }
        share.keep_for([&tokens]);
        Ok((tokens, bytes, ignored.into_names(), engine, share))
    };
    let (tokens, bytes, ignored, engine, share) = upload.prepare(&SHAPE, read).await?;
    share.lease.admit(TEXT_COPIES * bytes, Instant::now()).await?;
    aside(move || reply(json!({"content": prompts::spell(&tokens, engine.chat.tokenizer())}), &ignored, &share)).await
}
