//! Asks a server for the odds of the next token, and for its greedy continuation.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::pictures::Shown;
use super::{Fault, FaultKind, Gauge, Session, Work, texts};
use crate::record::Event;

pub const NOT_FINITE: &str = "the odds are not finite";

/// The most alternatives that OpenAI's API gives.
const TOP_TOKENS: u32 = 20;

/// What the engine's `/logprobs` sends at most.
const MAX_ROWS_BYTES: usize = 256 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Continuation {
    pub text: String,
    /// Ids or spellings, where the server shows them.
    pub tokens: Option<Vec<Value>>,
    pub prompt_tokens: Option<u32>,
    /// The first token's alternatives with their log-probabilities, the most likely first.
    pub top: Vec<(String, f64)>,
    /// A chosen token's log-probability is null, or every alternative's is, which is how JSON writes a NaN.
    #[serde(default)]
    pub not_finite: bool,
}

impl Session<'_> {
    /// Asks for a few tokens with their odds, and records a failure if those are not finite: such a model can write
    /// nonsense at full speed. A server that gives no odds passes, and any other fault is left to the cells to find.
    pub async fn gives_finite_odds(&mut self, all_on_card: bool) -> anyhow::Result<bool> {
        let error = match self.continuation(&texts::SMALLEST.into(), Work::new(1, 4), all_on_card).await {
            Ok(reply) if reply.not_finite => NOT_FINITE.into(),
            Err(fault) if fault.is_not_finite() => fault.message,
            _ => return Ok(true),
        };
        self.observer.event(Event::Failure { place: Event::NOT_FINITE_PLACE.into(), error })?;
        Ok(false)
    }

    /// Little-endian f32 rows of log-probabilities after each of the last `rows` of `ids`, then after each token of
    /// `sequel`, which takes decode steps. One of the ids stands for the `picture`, if there is one.
    pub(super) async fn whole_rows(
        &self,
        ids: &[Value],
        rows: usize,
        sequel: &[Value],
        picture: Option<&Shown>,
        all_on_card: bool,
    ) -> Result<Vec<u8>, Fault> {
        let mut tokens = ids.len();
        if let Some(shown) = picture {
            tokens += Gauge { think: false, ..self.gauge() }.expansion(shown).await?;
        }
        let positions: Vec<usize> = (tokens - rows..tokens + sequel.len()).collect();
        let work = Work::new(tokens as u32, positions.len() as u32);
        let decode = (!sequel.is_empty()).then_some(sequel.len());
        let mut body = json!({"prompt": ([ids, sequel].concat()), "positions": positions, "decode": decode});
        if let Some(shown) = picture {
            body["images"] = json!([shown.url]);
        }
        let body = self.profile.place_experts(body, all_on_card);
        self.client.post_for_bytes("/logprobs", &body, work, MAX_ROWS_BYTES).await
    }

    /// Continues text or ids from a cold cache. A server without `/v1/completions` gets the text as a chat.
    pub(super) async fn continuation(
        &self,
        prompt: &Value,
        work: Work,
        all_on_card: bool,
    ) -> Result<Continuation, Fault> {
        let model = self.profile.model_id.as_deref().unwrap_or("default");
        let body = json!({"model": model, "prompt": prompt, "logprobs": TOP_TOKENS});
        match (self.continued("/v1/completions", body, work, all_on_card).await, prompt.as_str()) {
            (Err(fault), Some(text)) if fault.kind == FaultKind::NoRoute => {
                self.chat_continuation(texts::from_user(text), work, all_on_card).await
            }
            (continuation, _) => continuation,
        }
    }

    /// Answers a conversation from a cold cache.
    pub(super) async fn chat_continuation(
        &self,
        conversation: Value,
        work: Work,
        all_on_card: bool,
    ) -> Result<Continuation, Fault> {
        let mut body = self.profile.template_inputs(conversation, false);
        (body["logprobs"], body["top_logprobs"]) = (true.into(), TOP_TOKENS.into());
        self.continued("/v1/chat/completions", body, work, all_on_card).await
    }

    async fn continued(
        &self,
        route: &str,
        mut body: Value,
        work: Work,
        all_on_card: bool,
    ) -> Result<Continuation, Fault> {
        (body["max_tokens"], body["temperature"]) = (work.written.into(), 0.into());
        if !self.profile.strict {
            body["cache_prompt"] = false.into();
        }
        let body = self.profile.place_experts(body, all_on_card);
        Ok(Continuation::from_reply(&self.client.post(route, &body, work).await?))
    }
}

impl Continuation {
    /// Reads both of OpenAI's shapes: the chat one, which llama.cpp uses everywhere, and the older one.
    fn from_reply(reply: &Value) -> Self {
        let choice = &reply["choices"][0];
        let logprobs = &choice["logprobs"];
        let (tokens, listed): (_, Vec<(&str, &Value)>) = match logprobs["content"].as_array() {
            Some(content) => {
                let alternatives = logprobs["content"][0]["top_logprobs"].as_array().into_iter().flatten();
                (
                    Some(content.iter().map(|entry| entry["token"].clone()).collect()),
                    alternatives.filter_map(|entry| entry["token"].as_str().zip(entry.get("logprob"))).collect(),
                )
            }
            None => {
                let alternatives = logprobs["top_logprobs"][0].as_object().into_iter().flatten();
                (logprobs["tokens"].as_array().cloned(), alternatives.map(|(token, log)| (&**token, log)).collect())
            }
        };
        let entries = logprobs["content"].as_array().into_iter().flatten().filter_map(|entry| entry.get("logprob"));
        let mut chosen = entries.chain(logprobs["token_logprobs"].as_array().into_iter().flatten());
        let not_finite =
            chosen.any(Value::is_null) || (!listed.is_empty() && listed.iter().all(|(_, log)| log.is_null()));
        let mut top: Vec<(String, f64)> =
            listed.into_iter().filter_map(|(token, log)| Some((token.into(), log.as_f64()?))).collect();
        top.sort_by(|a, b| b.1.total_cmp(&a.1));
        let text = choice["text"].as_str().or(choice["message"]["content"].as_str()).unwrap_or_default().into();
        Self { text, tokens, prompt_tokens: super::lenient::count(&reply["usage"]["prompt_tokens"]), top, not_finite }
    }

    /// Why the odds cannot be compared.
    pub fn defect(&self) -> Option<&'static str> {
        let mass: f64 = self.top.iter().map(|(_, log)| log.exp()).sum();
        match self.top.len() {
            0 if self.tokens.as_ref().is_none_or(Vec::is_empty) => Some("the reply has no logprobs"),
            0 | 1 => Some("the logprobs are placeholders, with no alternatives"),
            _ if mass > 1.01 => Some("the logprobs are placeholders, which sum to more than 1"),
            _ => None,
        }
    }
}
