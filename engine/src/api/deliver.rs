//! Runs a request's job, and sends what a protocol renders of its events, streamed or whole, within the server's memory.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::error::ApiError;
use super::fields::{Fields, Result};
use super::http::{BodyShape, Parsed, Running, Upload, aside, piece_bytes, respond};
use super::reply::{Delta, Ending, ReplyEvent, ReplyReader};
use super::request::Prepared;
use crate::chat::Parts;
use crate::session::Engine;

/// A stream that has had no token for this long gets a comment, so that proxies keep it open.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// What a token of a whole reply takes until that is written, and how many copies of its text are made on the way.
const TOKEN_BYTES: usize = 256;
const TEXT_COPIES: usize = 8;

/// Renders a reply as server-sent events. Each method returns the bytes to send.
pub trait StreamRenderer: Send {
    fn delta(&mut self, delta: Delta) -> Vec<u8>;
    fn end(&mut self, ending: &Ending) -> Vec<u8>;
    /// Ends a stream that has begun, in place of [`Self::end`].
    fn fail(&mut self, error: &ApiError) -> Vec<u8>;
}

/// Renders a reply as one JSON body.
pub trait WholeRenderer: Send {
    /// Keeps what the body needs of a token beside its parts, and returns how many bytes that took.
    fn note(&mut self, delta: &Delta) -> usize;
    /// The pieces of the body, in order. `parts` are those of all tokens.
    fn body(self: Box<Self>, parts: Parts, ending: &Ending) -> Vec<Vec<u8>>;
}

pub enum Renderer {
    Stream(Box<dyn StreamRenderer>),
    Whole(Box<dyn WholeRenderer>),
}

/// Answers a route's request. `parse` runs away from the thread that streams tokens.
pub async fn answer(
    upload: Upload,
    shape: &'static BodyShape,
    parse: impl FnOnce(Fields, &Engine) -> Result<(Prepared, Renderer)> + Send + 'static,
) -> Result<Response> {
    let start = move |Parsed { fields, engine, share }| {
        let (Prepared { job, reader, rendered }, renderer) = parse(fields, &engine)?;
        drop(rendered);
        share.keep_for(&job);
        Ok((Reply { running: Running::start(&engine, job, share)?, reader }, renderer, engine))
    };
    match upload.prepare(shape, start).await? {
        (reply, Renderer::Stream(renderer), _) => Ok(streamed(reply, renderer)),
        (reply, Renderer::Whole(renderer), engine) => whole(reply, renderer, &engine).await,
    }
}

struct Reply {
    running: Running,
    reader: ReplyReader,
}

impl Reply {
    async fn next(&mut self) -> Result<ReplyEvent> {
        self.reader.read(self.running.next().await).map_err(ApiError::failed)
    }
}

/// When the client hangs up, this future is dropped, which cancels the job.
async fn whole(mut reply: Reply, mut renderer: Box<dyn WholeRenderer>, engine: &Engine) -> Result<Response> {
    let mut parts = Parts::default();
    let ending = loop {
        match reply.next().await? {
            ReplyEvent::Delta(delta) => {
                let text_bytes = engine.chat.tokenizer().spelling(delta.token).len();
                reply.running.lease().grow(renderer.note(&delta) + TOKEN_BYTES + TEXT_COPIES * text_bytes).await?;
                parts.append(delta.parts);
            }
            ReplyEvent::End(ending) => break ending,
        }
    };
    aside(move || Ok(respond(reply.running.lease(), "application/json", renderer.body(parts, &ending)))).await
}

/// A task of its own writes the chunks, so that those of a client that does not read are counted against the budget.
fn streamed(mut reply: Reply, mut renderer: Box<dyn StreamRenderer>) -> Response {
    let (chunks, mut unsent) = unbounded_channel();
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = chunks.closed() => {}
            outcome = write_chunks(&mut reply, &mut *renderer, &chunks) => {
                if let Err(error) = outcome {
                    let _ = chunks.send(renderer.fail(&error).into());
                }
            }
        }
    });
    let body = stream::poll_fn(move |context| unsent.poll_recv(context).map(|chunk| chunk.map(Ok::<_, Infallible>)));
    let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
    (headers, Body::from_stream(body)).into_response()
}

async fn write_chunks(
    reply: &mut Reply,
    renderer: &mut dyn StreamRenderer,
    chunks: &UnboundedSender<Bytes>,
) -> Result<()> {
    let lease = reply.running.lease().clone();
    let send = async |bytes: Vec<u8>| {
        lease.grow(piece_bytes(&bytes)).await?;
        let _ = chunks.send(lease.piece(bytes));
        Result::Ok(())
    };
    loop {
        let Ok(next) = tokio::time::timeout(KEEP_ALIVE, reply.next()).await else {
            send(b":\n\n".into()).await?;
            continue;
        };
        match next? {
            ReplyEvent::Delta(delta) => send(renderer.delta(delta)).await?,
            ReplyEvent::End(ending) => return send(renderer.end(&ending)).await,
        }
    }
}
