//! `/v1/completions`.

use std::sync::Arc;

use axum::response::Response;
use serde_json::{Map, Value, json};
use strata_kernels::backend::MAX_DECODE_ROWS;

use super::completion::{self, Choice, Delivery};
use super::parameters::{self, MOST_ALTERNATIVES};
use super::{SHAPE, refusal};
use crate::api::deliver;
use crate::api::fields::{Fields, Result};
use crate::api::http::Upload;
use crate::api::reply::Delta;
use crate::api::request::{Input, Request};
use crate::chat::{Parts, Tokenizer};
use crate::session::Engine;

pub async fn answer(upload: Upload) -> Result<Response> {
    deliver::answer(upload, &SHAPE, |fields, engine| {
        let (request, delivery) = parse(fields, engine)?;
        let prepared = request.prepare(engine).map_err(|rejection| refusal(rejection, "prompt", engine))?;
        let choice = TextChoice { tokenizer: engine.chat.tokenizer().clone(), characters: 0 };
        Ok((prepared, completion::renderer(choice, delivery, &engine.file.name)))
    })
    .await
}

fn parse(mut fields: Fields, engine: &Engine) -> Result<(Request, Delivery)> {
    let input = Input::Tokens(parameters::prompt(&mut fields, engine)?);
    let logprobs = fields.whole("logprobs", 0..=MOST_ALTERNATIVES)?.map(|count| count as usize);
    let (mut request, delivery) = parameters::read(fields, input, engine)?;
    request.generation.logprobs = logprobs;
    // No template tells how much of a text prompt its client will rewrite.
    if engine.facts.recurrent && request.generation.reuse_cache {
        request.generation.rewritten_tail = MAX_DECODE_ROWS;
    }
    Ok((request, delivery))
}

struct TextChoice {
    tokenizer: Arc<Tokenizer>,
    /// How many characters the reply has so far, for `text_offset`.
    characters: usize,
}

impl Choice for TextChoice {
    const ID_PREFIX: &str = "cmpl-";
    const CHUNK: &str = "text_completion";
    const WHOLE: &str = "text_completion";

    fn chunk_text(&mut self, parts: Option<Parts>) -> (&'static str, Value) {
        self.whole_text(parts.unwrap_or_default())
    }

    fn whole_text(&mut self, parts: Parts) -> (&'static str, Value) {
        ("text", parts.content.into())
    }

    fn logprobs(&mut self, delta: &Delta) -> Option<Value> {
        // Names are keys here, so parts of characters must stay distinct.
        let name = |id| match std::str::from_utf8(self.tokenizer.spelling(id)) {
            Ok(text) => text.to_owned(),
            Err(_) => format!("bytes:{}", self.tokenizer.spelling(id).escape_ascii()),
        };
        let (logprobs, offset) = (delta.logprobs.as_ref()?, self.characters);
        self.characters += delta.parts.content.chars().count();
        let top: Map<_, _> = logprobs.top.iter().map(|&(id, logprob)| (name(id), logprob.into())).collect();
        let (token, chosen) = (name(delta.token), logprobs.chosen);
        Some(json!({"tokens": [token], "token_logprobs": [chosen], "top_logprobs": [top], "text_offset": [offset]}))
    }
}
