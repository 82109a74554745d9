//! What the replies of chat and text completions share: the object around their one choice, as chunks or whole.

use std::fmt::Display;
use std::io::Write;

use serde_json::{Value, json};

use crate::api::deliver::{Renderer, StreamRenderer, WholeRenderer};
use crate::api::error::ApiError;
use crate::api::http::Blocks;
use crate::api::reply::{Delta, Ending, StopReason};
use crate::api::report;
use crate::chat::Parts;
use crate::session::Summary;

/// How the client wants its reply.
#[derive(Clone, Copy)]
pub struct Delivery {
    pub stream: bool,
    /// Whether a stream's `usage` comes in a last chunk of its own.
    pub usage_chunk: bool,
    pub token_ids: bool,
}

/// The fields of a choice in which chat and text completions differ.
pub trait Choice: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a chunk.
    const CHUNK: &str;
    /// The `object` of a whole reply.
    const WHOLE: &str;

    /// The name and value of the field with a chunk's text. The chunk that ends the reply has no `parts`.
    fn chunk_text(&mut self, parts: Option<Parts>) -> (&'static str, Value);
    /// The name and value of the field with a whole reply's text.
    fn whole_text(&mut self, parts: Parts) -> (&'static str, Value);
    /// An object of lists, or `None` for a token without log-probabilities. It gets each token once, in order.
    fn logprobs(&mut self, delta: &Delta) -> Option<Value>;
}

pub fn random_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", fastrand::u128(..1 << 96))
}

pub fn renderer<C: Choice>(choice: C, delivery: Delivery, model: &str) -> Renderer {
    let object = if delivery.stream { C::CHUNK } else { C::WHOLE };
    let (id, created) = (random_id(C::ID_PREFIX), jiff::Timestamp::now().as_second());
    let envelope = Envelope { id, object, created, model: model.into(), token_ids: delivery.token_ids };
    match delivery.stream {
        true => Renderer::Stream(Box::new(Chunks { envelope, choice, usage_chunk: delivery.usage_chunk })),
        false => Renderer::Whole(Box::new(Whole { envelope, choice, tokens: Vec::new(), lists: Default::default() })),
    }
}

/// The fields that every chunk of a reply repeats.
struct Envelope {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    token_ids: bool,
}

impl Envelope {
    fn around(&self, choice: Option<Value>, summary: Option<&Summary>) -> Value {
        let mut reply = json!({"id": self.id, "object": self.object, "created": self.created, "model": self.model});
        reply["choices"] = choice.into_iter().collect();
        if let Some(summary) = summary {
            reply["usage"] = usage(summary);
            report::add_to(&mut reply, summary);
        }
        reply
    }

    fn choice(&self, text: (&str, Value), logprobs: Option<Value>, tokens: &[u32], end: Option<StopReason>) -> Value {
        let mut choice = json!({"index": 0});
        choice[text.0] = text.1;
        choice["logprobs"] = logprobs.into();
        if self.token_ids {
            choice["token_ids"] = tokens.into();
        }
        choice["finish_reason"] = match end {
            None => Value::Null,
            Some(StopReason::Length) => "length".into(),
            Some(StopReason::ToolCalls) => "tool_calls".into(),
            Some(StopReason::Stop) => "stop".into(),
        };
        choice
    }
}

fn usage(summary: &Summary) -> Value {
    json!({
        "prompt_tokens": summary.prompt_tokens,
        "completion_tokens": summary.generated,
        "total_tokens": summary.prompt_tokens + summary.generated,
        "prompt_tokens_details": {"cached_tokens": summary.cached_tokens},
    })
}

struct Chunks<C> {
    envelope: Envelope,
    choice: C,
    usage_chunk: bool,
}

impl<C: Choice> StreamRenderer for Chunks<C> {
    /// Every token gets a chunk, even one that adds no text yet.
    fn delta(&mut self, delta: Delta) -> Vec<u8> {
        let logprobs = self.choice.logprobs(&delta);
        let choice = self.envelope.choice(self.choice.chunk_text(Some(delta.parts)), logprobs, &[delta.token], None);
        event(self.envelope.around(Some(choice), None))
    }

    fn end(&mut self, Ending { reason, summary }: &Ending) -> Vec<u8> {
        let choice = self.envelope.choice(self.choice.chunk_text(None), None, &[], Some(*reason));
        // Some clients add up every `usage` of a stream, so only one chunk has it.
        let mut bytes = event(self.envelope.around(Some(choice), (!self.usage_chunk).then_some(summary)));
        if self.usage_chunk {
            bytes.extend(event(self.envelope.around(None, Some(summary))));
        }
        bytes.extend(event("[DONE]"));
        bytes
    }

    fn fail(&mut self, error: &ApiError) -> Vec<u8> {
        event(error.body())
    }
}

/// A server-sent event of one line.
fn event(data: impl Display) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(256);
    write!(bytes, "data: {data}\n\n").expect("a Vec takes any bytes");
    bytes
}

struct Whole<C> {
    envelope: Envelope,
    choice: C,
    tokens: Vec<u32>,
    lists: LogprobLists,
}

impl<C: Choice> WholeRenderer for Whole<C> {
    fn note(&mut self, delta: &Delta) -> usize {
        self.tokens.push(delta.token);
        self.choice.logprobs(delta).map_or(0, |lists| self.lists.append(lists))
    }

    fn body(mut self: Box<Self>, parts: Parts, Ending { reason, summary }: &Ending) -> Vec<Vec<u8>> {
        let choice = self.envelope.choice(self.choice.whole_text(parts), None, &self.tokens, Some(*reason));
        self.lists.insert_into(self.envelope.around(Some(choice), Some(summary)).to_string())
    }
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
