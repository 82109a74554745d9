//! Turns the body of a chat or text completion into a prompt and what to do with it.

use strata_kernels::backend::MAX_DECODE_ROWS;

use super::fields::{Fields, Result};
use super::messages;
use super::parameters::{self, Delivery, MOST_ALTERNATIVES};
use crate::chat::ReplyParser;
use crate::session::{Engine, Generation};

/// A checked request.
pub struct Request {
    pub prompt: Vec<u32>,
    pub generation: Generation,
    pub delivery: Delivery,
    /// Only a chat has one.
    pub parser: Option<ReplyParser>,
}

/// The request, and its rendered prompt.
pub fn read_chat(mut fields: Fields, engine: &Engine) -> Result<(Request, String)> {
    let rendered = messages::prompt(&mut fields, &engine.chat)?;
    let logprobs = match (fields.take("logprobs")?, fields.whole("top_logprobs", 0..=MOST_ALTERNATIVES)?) {
        (Some(true), count) => Some(count.unwrap_or(0) as usize),
        (_, None | Some(0)) => None,
        (_, Some(_)) => return Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
    };
    let (generation, delivery) = parameters::read(fields, engine)?;
    let until_call = rendered.parser.takes_single_call().then(|| rendered.parser.clone());
    let (rewritten_tail, answers_user) = (rendered.rewritten_tail, rendered.answers_user);
    let generation =
        Generation { logprobs, until_call, guide: rendered.guide, rewritten_tail, answers_user, ..generation };
    let prompt = parameters::encode("messages", &rendered.text, true, engine)?;
    Ok((Request { prompt, generation, delivery, parser: Some(rendered.parser) }, rendered.text))
}

pub fn read_completion(mut fields: Fields, engine: &Engine) -> Result<Request> {
    let prompt = parameters::prompt(&mut fields, engine)?;
    let logprobs = fields.whole("logprobs", 0..=MOST_ALTERNATIVES)?.map(|count| count as usize);
    let (generation, delivery) = parameters::read(fields, engine)?;
    // No template tells how much of a text prompt its client will rewrite.
    let rewritten_tail = if engine.facts.recurrent && generation.reuse_cache { MAX_DECODE_ROWS } else { 0 };
    Ok(Request { prompt, generation: Generation { logprobs, rewritten_tail, ..generation }, delivery, parser: None })
}
