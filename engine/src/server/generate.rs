//! `/v1/chat/completions` and `/v1/completions`.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::UnboundedReceiver;

use super::error::ApiError;
use super::fields::{Fields, Result};
use super::parameters;
use super::replies::Writer;
use super::request::{Request, read_chat, read_completion};
use super::{Loaded, aside};
use crate::session::{Engine, Event, Job, Task};

pub async fn chat(Loaded(engine): Loaded, body: Bytes) -> Result<Response> {
    answer(engine, body, "messages", |fields, engine| Ok(read_chat(fields, engine)?.0)).await
}

pub async fn completion(Loaded(engine): Loaded, body: Bytes) -> Result<Response> {
    answer(engine, body, "prompt", read_completion).await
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
