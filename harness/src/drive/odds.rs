//! Asks a server for the odds of the next token, and for its greedy continuation.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Fault, FaultKind, Session, Work, prompts};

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
}

impl Session<'_> {
    /// Little-endian f32 rows of log-probabilities after each of the last `rows` tokens.
    pub(super) async fn whole_rows(&self, ids: &[Value], rows: usize) -> Result<Vec<u8>, Fault> {
        let body = json!({"prompt": ids, "positions": (ids.len() - rows..ids.len()).collect::<Vec<_>>()});
        self.client.post_for_bytes("/logprobs", &body, Work::new(ids.len() as u32, rows as u32), MAX_ROWS_BYTES).await
    }

    /// Continues text or ids from a cold cache. A server without `/v1/completions` gets the text as a chat.
    pub(super) async fn continuation(&self, prompt: &Value, work: Work) -> Result<Continuation, Fault> {
        let model = self.profile.model_id.as_deref().unwrap_or("default");
        let mut body = json!({"model": model, "prompt": prompt, "logprobs": TOP_TOKENS});
        let finish = |body: &mut Value| {
            (body["max_tokens"], body["temperature"]) = (work.written.into(), 0.into());
            if !self.profile.strict {
                body["cache_prompt"] = false.into();
            }
        };
        finish(&mut body);
        let reply = match (self.client.post("/v1/completions", &body, work).await, prompt.as_str()) {
            (Err(fault), Some(text)) if fault.kind == FaultKind::NoRoute => {
                body = self.profile.template_inputs(prompts::from_user(text), false);
                (body["logprobs"], body["top_logprobs"]) = (true.into(), TOP_TOKENS.into());
                finish(&mut body);
                self.client.post("/v1/chat/completions", &body, work).await?
            }
            (reply, _) => reply?,
        };
        Ok(Continuation::from_reply(&reply))
    }
}

impl Continuation {
    /// Reads both of OpenAI's shapes: the chat one, which llama.cpp uses everywhere, and the older one.
    fn from_reply(reply: &Value) -> Self {
        let choice = &reply["choices"][0];
        let logprobs = &choice["logprobs"];
        let (tokens, mut top): (_, Vec<(String, f64)>) = match logprobs["content"].as_array() {
            Some(content) => {
                let pair = |entry: &Value| Some((entry["token"].as_str()?.into(), entry["logprob"].as_f64()?));
                let alternatives = logprobs["content"][0]["top_logprobs"].as_array().into_iter().flatten();
                (
                    Some(content.iter().map(|entry| entry["token"].clone()).collect()),
                    alternatives.filter_map(pair).collect(),
                )
            }
            None => {
                let alternatives = logprobs["top_logprobs"][0].as_object().into_iter().flatten();
                let top = alternatives.filter_map(|(token, log)| Some((token.clone(), log.as_f64()?))).collect();
                (logprobs["tokens"].as_array().cloned(), top)
            }
        };
        top.sort_by(|a, b| b.1.total_cmp(&a.1));
        let text = choice["text"].as_str().or(choice["message"]["content"].as_str()).unwrap_or_default().into();
        Self { text, tokens, prompt_tokens: super::stream::count(&reply["usage"]["prompt_tokens"]), top }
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
