//! The cells that go on from the server's cache: an agent's session, and a prompt on top of a cached depth.
//!
//! A turn that fails ends its conversation, since the next would not be the same one.

use anyhow::Result;
use serde_json::{Value, json};
use strata_suites::script;

use super::cells::Cache;
use super::stream::Reply;
use super::texts;
use super::{Session, Work};
use crate::plan::agent_turn_tokens;
use crate::record::Request;

impl Session<'_> {
    pub(super) async fn agent(&mut self, blank: Request, words: u32, tools: u32, work: &[Work]) -> Result<()> {
        let (key, requests) = (self.key(&blank), &script().agent.requests);
        let mut conversation = Ok(texts::agent_opening(self.opening_key(key), tools));
        let (mut so_far, mut used_bytes) = (Work::default(), 0);
        for (turn, &step) in (0..).zip(work) {
            // A server without a cache reads everything again.
            so_far = Work { read: so_far.read + step.read + step.written, ..step };
            if let (Ok(history), 1..) = (conversation.clone(), turn) {
                self.observer.step(&format!("agent turn {turn}"), step);
                let frame = |text: &str| format!("{text}\n\n{}", requests[(turn as usize - 1) % requests.len()]);
                let tokens = agent_turn_tokens(words) + self.profile.template_tokens.unwrap_or(0);
                let message = self.gauge().message_after(key.0, used_bytes, tokens, frame).await;
                used_bytes += message.as_ref().map_or(0, String::len);
                conversation = message.map(|text| with(history, "user", &text));
            }
            // A template may open with a long text of its own about tools, so the first turn is not held to be cold.
            let request = Request { item: turn, ..blank.clone() };
            let (reply, fault) = self.timed(request, conversation.clone(), so_far, Cache::Free).await;
            conversation = conversation.map(|history| answered(history, &reply));
            let failed = fault.is_some();
            self.report((reply, fault))?;
            if failed {
                break;
            }
        }
        Ok(())
    }

    pub(super) async fn depth(&mut self, blank: Request, cached: u32, tokens: u32) -> Result<()> {
        let (key, work) = (self.key(&blank), Work::new(cached + tokens, blank.max_tokens));
        let opening_key = self.opening_key(key);
        let opening = self.gauge().message(key.0, cached, |text| texts::long_prompt(opening_key, text)).await;
        let history = opening.clone().map(|text| texts::from_user(&text));
        let (reply, fault) = self.timed(Request { max_tokens: 1, ..blank.clone() }, history, work, Cache::Free).await;
        let sequel = opening.ok().filter(|_| fault.is_none());
        let sequel = sequel.map(|text| (answered(texts::from_user(&text), &reply), text.len()));
        self.report((reply, fault))?;
        let Some((history, used_bytes)) = sequel else { return Ok(()) };

        self.observer.step(&blank.cell, Work::new(tokens, blank.max_tokens));
        let frame = |text: &str| format!("{text}\n\n{}", script().summarise);
        let tokens = tokens + self.profile.template_tokens.unwrap_or(0);
        let message = self.gauge().message_after(key.0, used_bytes, tokens, frame).await;
        let conversation = message.map(|text| with(history, "user", &text));
        self.report(self.timed(Request { item: 1, ..blank }, conversation, work, Cache::Holding(cached)).await)
    }
}

fn answered(conversation: Value, reply: &Reply) -> Value {
    with(conversation, "assistant", if reply.content.trim().is_empty() { "Understood." } else { &reply.content })
}

fn with(mut conversation: Value, role: &str, content: &str) -> Value {
    if let Some(messages) = conversation["messages"].as_array_mut() {
        messages.push(json!({"role": role, "content": content}));
    }
    conversation
}
