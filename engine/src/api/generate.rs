//! `/v1/chat/completions` and `/v1/completions`.

use std::convert::Infallible;
use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::aside;
use super::blocks::Blocks;
use super::budget::piece_bytes;
use super::fields::{Fields, Result};
use super::intake::{Parsed, Upload};
use super::parameters;
use super::replies::Writer;
use super::request::{Request, read_chat, read_completion};
use super::running::{Running, respond};
use crate::session::{Engine, Event, Job, Task};

/// A stream that has had no token for this long gets a comment, so that proxies keep it open.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// What a token of a whole reply takes until that is written, and how many copies of its text are made on the way.
const TOKEN_BYTES: usize = 256;
const TEXT_COPIES: usize = 8;

pub async fn chat(upload: Upload) -> Result<Response> {
    answer(upload, "messages", |fields, engine| Ok(read_chat(fields, engine)?.0)).await
}

pub async fn completion(upload: Upload) -> Result<Response> {
    answer(upload, "prompt", read_completion).await
}

async fn answer(
    upload: Upload,
    prompt_field: &'static str,
    read: fn(Fields, &Engine) -> Result<Request>,
) -> Result<Response> {
    let start = move |Parsed { fields, engine, share }| {
        let Request { prompt, generation, delivery, parser } = read(fields, &engine)?;
        parameters::check_prompt(prompt_field, &prompt, 1, &engine)?;
        let job = Job { prompt, task: Task::Generate(generation.into()) };
        share.keep_for(&job);
        Ok((Running::start(&engine, job, share)?, Writer::new(engine.clone(), parser, delivery), delivery, engine))
    };
    let (running, writer, delivery, engine) = upload.prepare(start).await?;
    if delivery.stream { Ok(streamed(running, writer)) } else { whole(running, writer, &engine).await }
}

/// When the client hangs up, this future is dropped, which cancels the job.
async fn whole(mut running: Running, mut writer: Writer, engine: &Engine) -> Result<Response> {
    let (mut tokens, mut lists) = (Vec::new(), LogprobLists::default());
    let summary = loop {
        match running.next().await? {
            Event::Token(mut token) => {
                let written = lists.append(writer.logprobs(std::slice::from_ref(&token)));
                token.logprobs = None;
                let text_bytes = engine.chat.tokenizer().spelling(token.id).len();
                running.lease().grow(written + TOKEN_BYTES + TEXT_COPIES * text_bytes).await?;
                tokens.push(token);
            }
            Event::Done(summary) => break summary,
            Event::Logits(_) | Event::Failed(_) => {}
        }
    };
    aside(move || {
        let pieces = lists.insert_into(writer.whole(&tokens, &summary).to_string());
        drop(tokens);
        Ok(respond(running.lease(), "application/json", pieces))
    })
    .await
}

/// The `logprobs` of a whole reply, which is an object of lists. They are kept as text, a fifteenth of their parsed form.
#[derive(Default)]
struct LogprobLists(Vec<(String, Blocks)>);

impl LogprobLists {
    /// Appends the lists of one token, and returns the bytes that this took.
    fn append(&mut self, lists: Value) -> usize {
        let Value::Object(lists) = lists else { return 0 };
        if self.0.is_empty() {
            self.0.extend(lists.keys().map(|name| (name.clone(), Blocks::default())));
        }
        let mut written = 0;
        for (name, blocks) in &mut self.0 {
            for entry in lists[name.as_str()].as_array().into_iter().flatten() {
                let text = format!("{}{entry}", if blocks.len() == 0 { "" } else { "," });
                blocks.extend(text.as_bytes());
                written += text.len();
            }
        }
        written
    }

    /// The pieces of `reply`, with the lists in place of its null. No string can hold that text, for its bare quotes.
    fn insert_into(self, reply: String) -> Vec<Vec<u8>> {
        let Some((before, after)) = reply.split_once(r#""logprobs":null"#).filter(|_| !self.0.is_empty()) else {
            return vec![reply.into()];
        };
        let (mut pieces, mut joint) = (Vec::new(), format!(r#"{before}"logprobs":{{"#));
        for (name, Blocks(blocks)) in self.0 {
            pieces.push(format!(r#"{joint}"{name}":["#).into());
            pieces.extend(blocks);
            joint = "],".into();
        }
        pieces.push(format!("]}}{after}").into());
        pieces
    }
}

/// A task of its own writes the chunks, so that those of a client that does not read are counted against the budget.
fn streamed(mut running: Running, writer: Writer) -> Response {
    let (chunks, mut unsent) = unbounded_channel();
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = chunks.closed() => {}
            outcome = write_chunks(&mut running, writer, &chunks) => {
                let _ = chunks.send(outcome.map_or_else(|error| event(error.body()), |()| event("[DONE]")).into());
            }
        }
    });
    let body = stream::poll_fn(move |context| unsent.poll_recv(context).map(|chunk| chunk.map(Ok::<_, Infallible>)));
    let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
    (headers, Body::from_stream(body)).into_response()
}

async fn write_chunks(running: &mut Running, mut writer: Writer, chunks: &UnboundedSender<Bytes>) -> Result<()> {
    let lease = running.lease().clone();
    let send = async |bytes: Vec<u8>| {
        lease.grow(piece_bytes(&bytes)).await?;
        let _ = chunks.send(lease.piece(bytes));
        Result::Ok(())
    };
    loop {
        let Ok(next) = tokio::time::timeout(KEEP_ALIVE, running.next()).await else {
            send(b":\n\n".into()).await?;
            continue;
        };
        match next? {
            Event::Token(token) => send(event(writer.chunk(token))).await?,
            Event::Done(summary) => return send(writer.last_chunks(&summary).iter().flat_map(event).collect()).await,
            Event::Logits(_) | Event::Failed(_) => {}
        }
    }
}

/// A server-sent event of one line.
fn event(data: impl Display) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(256);
    write!(bytes, "data: {data}\n\n").expect("a Vec takes any bytes");
    bytes
}
