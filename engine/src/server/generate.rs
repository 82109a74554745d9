//! `/v1/chat/completions` and `/v1/completions`.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use strata_kernels::backend::MAX_DECODE_ROWS;
use tokio::sync::mpsc::UnboundedReceiver;

use super::error::ApiError;
use super::fields::{Fields, Result};
use super::parameters::{self, Delivery, MOST_ALTERNATIVES};
use super::replies::Writer;
use super::{Loaded, aside, messages};
use crate::chat::ReplyParser;
use crate::session::{Engine, Event, Generation, Job, Task};

/// A checked request.
pub struct Request {
    pub prompt: Vec<u32>,
    generation: Generation,
    delivery: Delivery,
    /// Only a chat has one.
    parser: Option<ReplyParser>,
}

pub async fn chat(Loaded(engine): Loaded, body: Bytes) -> Result<Response> {
    answer(engine, body, "messages", |fields, engine| Ok(read_chat(fields, engine)?.0)).await
}

pub async fn completion(Loaded(engine): Loaded, body: Bytes) -> Result<Response> {
    answer(engine, body, "prompt", read_completion).await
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

fn read_completion(mut fields: Fields, engine: &Engine) -> Result<Request> {
    let prompt = parameters::prompt(&mut fields, engine)?;
    let logprobs = fields.whole("logprobs", 0..=MOST_ALTERNATIVES)?.map(|count| count as usize);
    let (generation, delivery) = parameters::read(fields, engine)?;
    // No template tells how much of a text prompt its client will rewrite.
    let rewritten_tail = if engine.facts.recurrent && generation.reuse_cache { MAX_DECODE_ROWS } else { 0 };
    Ok(Request { prompt, generation: Generation { logprobs, rewritten_tail, ..generation }, delivery, parser: None })
}

async fn answer(
    engine: Arc<Engine>,
    body: Bytes,
    prompt_field: &'static str,
    read: fn(Fields, &Engine) -> Result<Request>,
) -> Result<Response> {
    let (events, writer, delivery) = aside(move || {
        let Request { prompt, generation, delivery, parser } = read(Fields::parse(&body)?, &engine)?;
        parameters::check_prompt(prompt_field, &prompt, 1, &engine)?;
        let events = engine.submit(Job { prompt, task: Task::Generate(generation.into()) })?;
        Ok((events, Writer::new(engine, parser, delivery), delivery))
    })
    .await?;
    if delivery.stream { Ok(streamed(events, writer)) } else { whole(events, writer).await }
}

/// The next event that is not a failure.
pub async fn next(events: &mut UnboundedReceiver<Event>) -> Result<Event> {
    match events.recv().await {
        Some(Event::Failed(cause)) => Err(ApiError::failed(cause)),
        Some(event) => Ok(event),
        None => Err(ApiError::failed("the engine has stopped")),
    }
}

/// When the client hangs up, this future is dropped with its receiver, which cancels the job.
async fn whole(mut events: UnboundedReceiver<Event>, writer: Writer) -> Result<Response> {
    let mut tokens = Vec::new();
    loop {
        match next(&mut events).await? {
            Event::Token(token) => tokens.push(token),
            Event::Done(summary) => {
                return aside(move || Ok(Json(writer.whole(&tokens, &summary)).into_response())).await;
            }
            Event::Logits(_) | Event::Failed(_) => {}
        }
    }
}

fn streamed(events: UnboundedReceiver<Event>, writer: Writer) -> Response {
    let batches = stream::unfold(Some((events, writer)), async |state| {
        let (mut events, mut writer) = state?;
        Some(match next(&mut events).await {
            Ok(Event::Token(token)) => (vec![writer.chunk(token).to_string()], Some((events, writer))),
            Ok(Event::Done(summary)) => {
                let chunks = writer.last_chunks(&summary).into_iter().map(|chunk| chunk.to_string());
                (chunks.chain(["[DONE]".into()]).collect(), None)
            }
            Ok(Event::Logits(_) | Event::Failed(_)) => (Vec::new(), Some((events, writer))),
            Err(error) => (vec![error.body().to_string()], None),
        })
    });
    let events =
        batches.flat_map(stream::iter).map(|data: String| Ok::<_, Infallible>(sse::Event::default().data(data)));
    Sse::new(events).keep_alive(KeepAlive::default()).into_response()
}
