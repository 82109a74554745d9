//! The `prompt` of a text completion: a text, token ids, or a list of either.

use serde_json::Value;
use strata_kernels::backend::MAX_DECODE_ROWS;

use super::choices::Batch;
use super::fields::{Fields, Result};
use super::refusal::Origins;
use super::request::{Input, check_prompt, encode};
use super::{format, options};
use crate::chat::Tokenizer;
use crate::session::Engine;

/// The most prompts times copies in one request, and the most copies.
const MOST_CHOICES: usize = 2048;
const MOST_COPIES: i64 = 128;

pub struct Prompt {
    pub tokens: Vec<u32>,
    /// There if the prompt came as text.
    pub text: Option<String>,
}

pub fn read(fields: &mut Fields, engine: &Engine) -> Result<Vec<Prompt>> {
    let values = match fields.require("prompt")? {
        Value::Array(list) if list.first().is_some_and(|first| !first.is_number()) => list,
        prompt => vec![prompt],
    };
    if values.len() > MOST_CHOICES {
        return Err(fields.invalid("prompt", format_args!("may list at most {MOST_CHOICES} prompts")));
    }
    let prompt = |value| match value {
        Value::String(text) => {
            let tokens = encode(&text, true, engine).map_err(|it| Origins::of_prompt("prompt").refusal(it, engine))?;
            Ok(Prompt { tokens, text: Some(text) })
        }
        ids => match serde_json::from_value(ids) {
            Ok(tokens) => Ok(Prompt { tokens, text: None }),
            Err(_) => Err(fields.invalid("prompt", "must be a text, a list of token ids, or a list of either")),
        },
    };
    values.into_iter().map(prompt).collect()
}

/// The field `n`: how many choices each of so many `prompts` gets.
pub fn copies(fields: &mut Fields, prompts: usize) -> Result<usize> {
    let name = fields.spelling(&["n", "n_cmpl"]);
    let copies = fields.whole(name, 1..=MOST_COPIES)?.unwrap_or(1) as usize;
    if copies * prompts > MOST_CHOICES {
        return Err(fields.invalid(name, format_args!("times the prompts may be at most {MOST_CHOICES}")));
    }
    Ok(copies)
}

/// Reads the fields that are left, and makes the jobs. With `may_be_empty`, they may be asked for no tokens.
pub fn batch(mut fields: Fields, mut prompts: Vec<Vec<u32>>, may_be_empty: bool, engine: &Engine) -> Result<Batch> {
    let (format, schema) = format::read(&mut fields)?;
    let origins = Origins { format, ..Origins::of_prompt("prompt") };
    let refusal = |rejection| origins.refusal(rejection, engine);
    let copies = copies(&mut fields, prompts.len())?;
    let mut request = options::read(&mut fields, Input::Tokens(prompts.remove(0)), may_be_empty, engine)?;
    options::finish(fields)?;
    if let Some(schema) = schema {
        request.generation.guide = engine.chat.text_guide(&schema).map_err(|error| refusal(error.into()))?;
    }
    // No template tells how much of a text prompt its client will rewrite.
    if engine.facts.recurrent && request.generation.reuse_cache {
        request.generation.rewritten_tail = MAX_DECODE_ROWS;
    }
    let mut batch = Batch::from(request.prepare(engine).map_err(refusal)?);
    prompts.iter().try_for_each(|tokens| check_prompt(tokens, &[], 1, engine)).map_err(refusal)?;
    batch.prompts.extend(prompts);
    batch.copies = copies;
    Ok(batch)
}

/// The text that `tokens` spell, with the names of control tokens.
pub fn spell(tokens: &[u32], tokenizer: &Tokenizer) -> String {
    let bytes: Vec<u8> = tokens.iter().flat_map(|&token| tokenizer.spelling(token)).copied().collect();
    String::from_utf8_lossy(&bytes).into()
}

/// The bytes that `tokens` spell.
pub fn spelled_bytes(tokens: &[u32], tokenizer: &Tokenizer) -> usize {
    tokens.iter().map(|&token| tokenizer.spelling(token).len()).sum()
}
