//! Runs a request's jobs, and sends what a protocol renders of their events, streamed or whole, within the server's memory.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::choices::{Batch, Choices};
use super::error::ApiError;
use super::fields::{Fields, Result};
use super::http::{BodyShape, HEAVIEST_BYTES, Parsed, Upload, aside, piece_bytes, respond};
use super::reply::{Delta, Ending, ReplyEvent};
use super::report::Report;
use crate::chat::Parts;
use crate::session::{Engine, Progress};

/// A stream that has been silent for this long gets an event, so that clients and proxies keep it open.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// What a choice and a token of a whole reply take until that is written.
const CHOICE_BYTES: usize = 4096;
const TOKEN_BYTES: usize = 256;
/// How many copies of a reply's text are made on the way to a whole body.
pub const TEXT_COPIES: usize = 8;

/// Renders a reply as server-sent events. Each method appends the bytes to send to `out`.
pub trait StreamRenderer: Send {
    /// Whether it keeps the reply's text until the end.
    fn keeps_text(&self) -> bool {
        false
    }
    /// Learns how far the prompt has come, which need not be sent.
    fn note_progress(&mut self, _: &Progress) {}
    /// An event that adds nothing to the reply. Many clients do not count a comment as a sign of life. `progress` is there
    /// until the choice has its first token.
    fn keep_alive(&mut self, choice: usize, progress: Option<&Progress>, out: &mut Vec<u8>);
    fn delta(&mut self, choice: usize, delta: Delta, out: &mut Vec<u8>);
    /// Ends a choice while others go on.
    fn end_choice(&mut self, _choice: usize, _: &Ending, _out: &mut Vec<u8>) {}
    /// Ends the last choice, and the stream.
    fn end(&mut self, choice: usize, ending: &Ending, report: &Report, out: &mut Vec<u8>);
    /// Ends a stream that has begun, in place of [`Self::end`].
    fn fail(&mut self, error: &ApiError, out: &mut Vec<u8>);
}

/// Renders a reply as one JSON body.
pub trait WholeRenderer: Send {
    /// Keeps what the body needs of a token beside its parts, and returns how many bytes that took.
    fn note(&mut self, _choice: usize, _: &Delta) -> usize {
        0
    }
    /// The pieces of the body, in order. Each choice comes with the parts of all its tokens.
    fn body(self: Box<Self>, choices: Vec<(Parts, Ending)>, report: &Report) -> Vec<Vec<u8>>;
}

pub enum Renderer {
    Stream(Box<dyn StreamRenderer>),
    Whole(Box<dyn WholeRenderer>),
}

/// What a protocol makes of a request.
pub struct Answer {
    pub batch: Batch,
    pub renderer: Renderer,
    /// What the renderer keeps of the request, in bytes.
    pub held_bytes: usize,
}

/// Answers a route's request. `parse` runs away from the thread that streams tokens.
pub async fn answer(
    upload: Upload,
    shape: &'static BodyShape,
    parse: impl FnOnce(Fields, &Engine) -> Result<Answer> + Send + 'static,
) -> Result<Response> {
    let read = move |Parsed { mut fields, engine, mut share }| {
        let (ignored, return_progress) = (fields.ignored(), fields.take::<bool>("return_progress")?);
        let mut answer = parse(fields, &engine)?;
        answer.batch.generation().reports_progress = matches!(answer.renderer, Renderer::Stream(_));
        // Where there are several choices, each job has a copy of its prompt.
        let (prompts, copied) = (&answer.batch.prompts, answer.batch.choices() - 1);
        let longest = prompts.iter().max_by_key(|prompt| prompt.len()).into_iter().cycle();
        share.keep_images(&answer.batch.images);
        share.keep_for(prompts.iter().chain(longest.take((2 * copied).min(engine.settings.batch))));
        answer.held_bytes += copied * CHOICE_BYTES;
        Ok((answer, engine, share, ignored.into_names(), return_progress))
    };
    let (Answer { batch, renderer, held_bytes }, engine, share, ignored, return_progress) =
        upload.prepare(shape, read).await?;
    if held_bytes > HEAVIEST_BYTES {
        let message =
            format!("the reply would repeat over {} MiB of the request", (HEAVIEST_BYTES / TEXT_COPIES) >> 20);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    if held_bytes > 0 {
        share.lease.admit(held_bytes, Instant::now()).await?;
    }
    let count = batch.choices();
    let choices = Choices::start(batch, engine, share, ignored)?;
    match renderer {
        Renderer::Stream(renderer) => Ok(streamed(Stream { choices, renderer, return_progress })),
        Renderer::Whole(renderer) => whole(choices, count, renderer).await,
    }
}

/// What the text of one token takes until a body that holds it is written.
fn kept_bytes(Parts { reasoning, content, fragments, .. }: &Parts) -> usize {
    let arguments: usize = fragments.iter().map(|fragment| fragment.arguments.len()).sum();
    TOKEN_BYTES + TEXT_COPIES * (reasoning.len() + content.len() + arguments)
}

/// When the client hangs up, this future is dropped, which cancels the jobs.
async fn whole(mut choices: Choices, count: usize, mut renderer: Box<dyn WholeRenderer>) -> Result<Response> {
    let mut replies: Vec<(Parts, Option<Ending>)> = (0..count).map(|_| Default::default()).collect();
    while !choices.has_ended() {
        match choices.next().await? {
            (choice, ReplyEvent::Delta(delta)) => {
                choices.share().lease.grow(renderer.note(choice, &delta) + kept_bytes(&delta.parts)).await?;
                replies[choice].0.append(Parts { fragments: Vec::new(), ..delta.parts });
            }
            (choice, ReplyEvent::End(ending)) => replies[choice].1 = Some(*ending),
            (_, ReplyEvent::Progress(_)) => {}
        }
    }
    let replies = replies.into_iter().map(|(parts, ending)| (parts, ending.expect("all have ended"))).collect();
    aside(move || Ok(respond(&choices.share().lease, "application/json", renderer.body(replies, &choices.report))))
        .await
}

struct Stream {
    choices: Choices,
    renderer: Box<dyn StreamRenderer>,
    /// True sends a prompt's every step, and false keeps the stream open with comments.
    return_progress: Option<bool>,
}

/// A task of its own writes the chunks, so that those of a client that does not read are counted against the budget.
fn streamed(mut stream: Stream) -> Response {
    let (chunks, mut unsent) = unbounded_channel();
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = chunks.closed() => {}
            outcome = stream.write(&chunks) => {
                if let Err(error) = outcome {
                    tracing::warn!("ended a stream with {}: {}", error.status.as_u16(), error.message);
                    let mut out = Vec::new();
                    stream.renderer.fail(&error, &mut out);
                    let _ = chunks.send(out.into());
                }
            }
        }
    });
    let body = stream::poll_fn(move |context| unsent.poll_recv(context).map(|chunk| chunk.map(Ok::<_, Infallible>)));
    let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
    (headers, Body::from_stream(body)).into_response()
}

impl Stream {
    async fn write(&mut self, chunks: &UnboundedSender<Bytes>) -> Result<()> {
        let Self { choices, renderer, return_progress } = self;
        let (lease, mut last_sent) = (choices.share().lease.clone(), Instant::now());
        // The choice that was last heard of, and how far its prompt has come while it has no token.
        let (mut latest, mut progress) = (0, Some(Progress::default()));
        while !choices.has_ended() {
            let (mut out, mut kept) = (Vec::new(), 0);
            match tokio::time::timeout_at((last_sent + KEEP_ALIVE).into(), choices.next()).await.ok().transpose()? {
                None if *return_progress == Some(false) => out.extend(b":\n\n"),
                None => renderer.keep_alive(latest, progress.as_ref(), &mut out),
                Some((choice, ReplyEvent::Progress(step))) => {
                    (latest, progress) = (choice, Some(step));
                    renderer.note_progress(&step);
                    if *return_progress == Some(true) {
                        renderer.keep_alive(choice, Some(&step), &mut out);
                    }
                }
                Some((choice, ReplyEvent::Delta(delta))) => {
                    (latest, progress) = (choice, None);
                    kept = if renderer.keeps_text() { kept_bytes(&delta.parts) } else { 0 };
                    renderer.delta(choice, delta, &mut out);
                }
                Some((choice, ReplyEvent::End(ending))) if choices.has_ended() => {
                    renderer.end(choice, &ending, &choices.report, &mut out);
                }
                Some((choice, ReplyEvent::End(ending))) => {
                    renderer.end_choice(choice, &ending, &mut out);
                    (latest, progress) = (choices.first_unfinished(), None);
                }
            }
            lease.grow(kept + if out.is_empty() { 0 } else { piece_bytes(&out) }).await?;
            if !out.is_empty() {
                let _ = chunks.send(lease.piece(out));
                last_sent = Instant::now();
            }
        }
        Ok(())
    }
}
