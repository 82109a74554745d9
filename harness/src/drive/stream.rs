//! Turns the events of a streamed reply into a record.

use std::io::Cursor;

use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::Value;
use sse_stream::SseByteStream;

use super::lenient::{count, error_in, one_line};
use super::{Fault, Path};
use crate::record::{ExpertTraffic, Images, Request, StageTime, Timings, short_hash};

#[derive(Debug, Default)]
pub struct Reply {
    pub request: Request,
    /// The answer proper, without reasoning or tool calls.
    pub content: String,
    /// Each tool call's name and arguments.
    pub calls: Vec<(String, String)>,
    /// The request's profile, if it asked for one.
    pub stages: Vec<StageTime>,
    /// Everything that the model wrote.
    text: String,
    /// The server gives `content` only with a token, so an empty one is a token that is part of a character.
    every_event_is_a_token: bool,
    usage: Value,
    timings: Value,
}

/// Reads events until `[DONE]` or the end of the bytes. `now` is seconds since the request was sent.
pub async fn read(
    bytes: impl Stream<Item = Result<Vec<u8>, Fault>>,
    now: impl Fn() -> f64,
    reply: &mut Reply,
) -> Result<(), Fault> {
    // Some servers close without the blank line that ends the last event.
    let bytes = bytes.chain(futures_util::stream::iter([Ok(b"\n\n".to_vec())])).map_ok(Cursor::new);
    let mut events = std::pin::pin!(SseByteStream::new(bytes));
    while let Some(event) = events.next().await {
        let at_s = now();
        let event = event.map_err(|error| match error {
            sse_stream::Error::Body(fault) => Fault::other(fault.to_string()),
            error => Fault::other(format!("a broken event stream: {error}")),
        })?;
        match (event.event.as_deref(), event.data.as_deref().unwrap_or_default().trim()) {
            (Some("error"), data) => {
                let said = serde_json::from_str(data).ok().and_then(|data| error_in(&data));
                return Err(said.unwrap_or_else(|| Fault::other(format!("an error event: {}", one_line(data)))));
            }
            (Some("ping"), _) | (_, "") => {}
            (_, "[DONE]") => break,
            (_, data) => reply.take(at_s, data)?,
        }
    }
    reply.end()
}

impl Reply {
    pub fn new(request: Request, every_event_is_a_token: bool) -> Self {
        Self { request, every_event_is_a_token, ..Self::default() }
    }

    /// Takes one event's JSON, or a whole reply's.
    pub fn take(&mut self, at_s: f64, data: &str) -> Result<(), Fault> {
        let not_json = |_| Fault::other(format!("an event that is not JSON: {}", one_line(data)));
        let event: Value = serde_json::from_str(data).map_err(not_json)?;
        if let Some(fault) = error_in(&event) {
            return Err(fault);
        }
        let choice = &event["choices"][0];
        let delta = choice.get("delta").unwrap_or(&choice["message"]);
        let finish_reason = choice["finish_reason"].as_str().filter(|reason| !reason.is_empty());
        let has_text = self.append(delta);
        let request = &mut self.request;
        if has_text || (self.every_event_is_a_token && delta.get("content").is_some() && finish_reason.is_none()) {
            request.ttft_s.get_or_insert(at_s);
            let before_s = request.last_token_s.replace(at_s);
            request.gaps_ms.extend(before_s.map(|before_s| ((at_s - before_s) * 1e6).round() / 1e3));
            request.pieces += 1;
        }
        if request.pieces > 4 * request.max_tokens + 1024 {
            return Err(Fault::other(format!(
                "the server does not stop: {} tokens were asked for",
                request.max_tokens
            )));
        }
        request.finish_reason = finish_reason.map(one_line).or(request.finish_reason.take());
        if let Some(path) = Path::from_json(&event["strata"]) {
            (request.layout, request.routes) = (Some(path.chunks), Some(path.routes));
        }
        let strata = &event["strata"];
        request.expert_cache = ExpertTraffic::deserialize(&strata["expert_cache"]).ok().or(request.expert_cache);
        request.images = Images::deserialize(&strata["images"]).ok().or(request.images);
        if let Ok(stages) = Vec::deserialize(&strata["stages"]) {
            self.stages = stages;
        }
        for (kept, key) in [(&mut self.usage, "usage"), (&mut self.timings, "timings")] {
            if event[key].is_object() {
                *kept = event[key].clone();
            }
        }
        Ok(())
    }

    /// Whether the model wrote nothing at all.
    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    /// Whether the delta held anything that the model wrote.
    fn append(&mut self, delta: &Value) -> bool {
        let calls = delta["tool_calls"].as_array().map_or(&[][..], Vec::as_slice);
        let call_parts = calls.iter().flat_map(|call| [&call["function"]["name"], &call["function"]["arguments"]]);
        let reasoning = delta.get("reasoning_content").unwrap_or(&delta["reasoning"]);
        let before = self.text.len();
        self.text.extend([reasoning, &delta["content"]].into_iter().chain(call_parts).filter_map(Value::as_str));
        self.content.extend(delta["content"].as_str());
        for function in calls.iter().map(|call| &call["function"]) {
            // A call's name comes once, and its arguments in pieces after it.
            let name = function["name"].as_str().filter(|name| !name.is_empty());
            self.calls.extend(name.map(|name| (name.into(), String::new())));
            self.calls
                .last_mut()
                .into_iter()
                .for_each(|(_, arguments)| arguments.extend(function["arguments"].as_str()));
        }
        self.text.len() > before
    }

    /// Settles the counts of a reply whose bytes have ended.
    pub fn end(&mut self) -> Result<(), Fault> {
        let (usage, timings, request) = (&self.usage, &self.timings, &mut self.request);
        match request.finish_reason.as_deref() {
            None => return Err(Fault::other("the stream ended without a finish reason")),
            Some(reason @ ("error" | "abort")) => return Err(Fault::other(format!("the reply ended with `{reason}`"))),
            Some(_) => {}
        }
        let positive = |value: &Value| count(value).filter(|&tokens| tokens > 0);
        let read = count(&timings["prompt_n"]);
        let reused = count(&timings["cache_n"]).max(count(&usage["prompt_tokens_details"]["cached_tokens"]));
        let summed = read.map(|read| read.saturating_add(reused.unwrap_or(0))).filter(|&tokens| tokens > 0);
        request.prompt_tokens = positive(&usage["prompt_tokens"]).max(summed);
        request.reused_tokens = reused.or_else(|| request.prompt_tokens?.checked_sub(read?));
        request.generated_tokens = positive(&usage["completion_tokens"]).or(positive(&timings["predicted_n"]));
        request.drafts_offered = count(&timings["draft_n"]);
        request.drafts_accepted = count(&timings["draft_n_accepted"]);
        request.timings = serde_json::from_value::<Timings>(timings.clone())
            .ok()
            .filter(|timings| timings.prompt_ms.or(timings.prompt_per_second).is_some());
        request.text_hash = Some(short_hash(&self.text));
        Ok(())
    }
}

#[cfg(test)]
mod tests;
