//! Turns the body of a chat or text completion into a prompt and what to do with it.

use strata_kernels::backend::MAX_DECODE_ROWS;

use super::fields::{Fields, Result};
use super::messages;
use super::parameters::{self, Delivery, MOST_ALTERNATIVES};
use crate::chat::{Prompt, ReplyParser};
use crate::session::{Engine, Generation};

/// A checked request.
pub struct Request {
    pub prompt: Vec<u32>,
    pub generation: Generation,
    pub delivery: Delivery,
    pub parser: ReplyParser,
}

impl Request {
    fn new(prompt: Vec<u32>, generation: Generation, delivery: Delivery, parser: ReplyParser) -> Self {
        // The scheduler's thread parses a reply only if that can end it.
        let until = parser.can_end_reply().then(|| parser.clone());
        Self { prompt, generation: Generation { until, ..generation }, delivery, parser }
    }
}

/// The request, and its rendered prompt.
pub fn read_chat(mut fields: Fields, engine: &Engine) -> Result<(Request, String)> {
    let Prompt { rendered, rewritten_tail, answers_user, parser, guide } = messages::prompt(&mut fields, &engine.chat)?;
    let logprobs = match (fields.take("logprobs")?, fields.whole("top_logprobs", 0..=MOST_ALTERNATIVES)?) {
        (Some(true), count) => Some(count.unwrap_or(0) as usize),
        (_, None | Some(0)) => None,
        (_, Some(_)) => return Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
    };
    let parser = parser.stopping_at(parameters::stops(&mut fields)?);
    let (generation, delivery) = parameters::read(fields, true, engine)?;
    let generation = Generation { logprobs, guide, rewritten_tail, answers_user, ..generation };
    let prompt = parameters::bounded_tokens("messages", |most| rendered.tokens(most), engine)?;
    Ok((Request::new(prompt, generation, delivery, parser), rendered.text))
}

pub fn read_completion(mut fields: Fields, engine: &Engine) -> Result<Request> {
    let prompt = parameters::prompt(&mut fields, engine)?;
    let logprobs = fields.whole("logprobs", 0..=MOST_ALTERNATIVES)?.map(|count| count as usize);
    let parser = ReplyParser::plain(engine.chat.tokenizer().clone()).stopping_at(parameters::stops(&mut fields)?);
    let (generation, delivery) = parameters::read(fields, false, engine)?;
    // No template tells how much of a text prompt its client will rewrite.
    let rewritten_tail = if engine.facts.recurrent && generation.reuse_cache { MAX_DECODE_ROWS } else { 0 };
    Ok(Request::new(prompt, Generation { logprobs, rewritten_tail, ..generation }, delivery, parser))
}
