//! The JSON of a reply, whole or in chunks.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use strata_kernels::backend::{PrefillPath, Traffic};

use super::parameters::Delivery;
use crate::chat::{ParsedCall, Parts, ReplyParser};
use crate::session::{Engine, Finish, Summary, Token};
use crate::settings::PromptGemm;

pub struct Writer {
    engine: Arc<Engine>,
    delivery: Delivery,
    parser: ReplyParser,
    /// Counts characters for `text_offset`, since log-probabilities may be written before the text.
    offset_parser: ReplyParser,
    id: String,
    created: i64,
    role_sent: bool,
    calls_sent: usize,
    characters_sent: usize,
}

fn random_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", fastrand::u128(..1 << 96))
}

impl Writer {
    pub fn new(engine: Arc<Engine>, parser: ReplyParser, delivery: Delivery) -> Self {
        Self {
            engine,
            delivery,
            id: random_id(if delivery.is_chat { "chatcmpl-" } else { "cmpl-" }),
            offset_parser: parser.clone(),
            parser,
            created: jiff::Timestamp::now().as_second(),
            role_sent: false,
            calls_sent: 0,
            characters_sent: 0,
        }
    }

    pub fn whole(mut self, tokens: &[Token], summary: &Summary) -> Value {
        let choice = self.choice(tokens, Some(summary.finish));
        self.envelope(vec![choice], Some(summary))
    }

    /// Every token gets a chunk, even one that adds no text yet.
    pub fn chunk(&mut self, token: Token) -> Value {
        let choice = self.choice(&[token], None);
        self.envelope(vec![choice], None)
    }

    pub fn last_chunks(mut self, summary: &Summary) -> Vec<Value> {
        let choice = self.choice(&[], Some(summary.finish));
        // Some clients add up every `usage` of a stream.
        let mut chunks = vec![self.envelope(vec![choice], Some(summary).filter(|_| !self.delivery.usage_chunk))];
        chunks.extend(self.delivery.usage_chunk.then(|| self.envelope(Vec::new(), Some(summary))));
        chunks
    }

    fn envelope(&self, choices: Vec<Value>, summary: Option<&Summary>) -> Value {
        let object = match (self.delivery.is_chat, self.delivery.stream) {
            (true, true) => "chat.completion.chunk",
            (true, false) => "chat.completion",
            (false, _) => "text_completion",
        };
        let mut reply =
            json!({"id": self.id, "object": object, "created": self.created, "model": self.engine.file.name});
        reply["choices"] = choices.into();
        if let Some(summary) = summary {
            reply["usage"] = usage(summary);
            reply["timings"] = timings(summary);
            reply["strata"] = layout(&summary.chunks, summary.prefill_path);
            reply["strata"]["checkpoint_tail"] = summary.checkpoint_tail.into();
            if let Some(experts) = &summary.experts {
                reply["strata"]["expert_cache"] = expert_cache(experts);
            }
        }
        reply
    }

    fn choice(&mut self, tokens: &[Token], finish: Option<Finish>) -> Value {
        let mut parts = Parts::default();
        tokens.iter().for_each(|token| parts.append(token.parts(&mut self.parser)));
        let mut choice = json!({"index": 0});
        match (self.delivery.is_chat, self.delivery.stream) {
            (true, true) => choice["delta"] = self.message(parts, finish.is_none()),
            (true, false) => choice["message"] = self.message(parts, true),
            (false, _) => choice["text"] = parts.content.into(),
        }
        choice["logprobs"] = self.logprobs(tokens);
        if self.delivery.token_ids {
            choice["token_ids"] = tokens.iter().map(|token| token.id).collect();
        }
        choice["finish_reason"] = match finish {
            None => Value::Null,
            Some(Finish::Length) => "length".into(),
            Some(_) if self.calls_sent > 0 => "tool_calls".into(),
            Some(_) => "stop".into(),
        };
        choice
    }

    fn message(&mut self, Parts { reasoning, content, calls }: Parts, with_content: bool) -> Value {
        let mut message = json!({});
        if !std::mem::replace(&mut self.role_sent, true) {
            message["role"] = "assistant".into();
        }
        if with_content {
            message["content"] = (calls.is_empty() || !content.is_empty()).then_some(content).into();
        }
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into_iter().map(|call| self.call(call)).collect();
        }
        message
    }

    fn call(&mut self, ParsedCall { name, arguments }: ParsedCall) -> Value {
        let function = json!({"name": name, "arguments": arguments});
        let mut call = json!({"id": random_id("call_"), "type": "function", "function": function});
        if self.delivery.stream {
            call["index"] = self.calls_sent.into();
        }
        self.calls_sent += 1;
        call
    }

    /// Null for tokens that have none. Each token may be given once, in the reply's order.
    pub fn logprobs(&mut self, tokens: &[Token]) -> Value {
        match tokens.first().and_then(|token| token.logprobs.as_ref()) {
            None => Value::Null,
            Some(_) if self.delivery.is_chat => self.chat_logprobs(tokens),
            Some(_) => self.text_logprobs(tokens),
        }
    }

    fn chat_logprobs(&self, tokens: &[Token]) -> Value {
        let entry = |id: u32, logprob: f32| {
            let bytes = self.engine.chat.tokenizer().spelling(id);
            json!({"id": id, "token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes})
        };
        let content = tokens.iter().filter_map(|token| {
            let logprobs = token.logprobs.as_ref()?;
            let mut chosen = entry(token.id, logprobs.chosen);
            chosen["top_logprobs"] = logprobs.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
            Some(chosen)
        });
        json!({"content": content.collect::<Value>()})
    }

    fn text_logprobs(&mut self, tokens: &[Token]) -> Value {
        // Names are keys here, so parts of characters must stay distinct.
        let name = |id| match std::str::from_utf8(self.engine.chat.tokenizer().spelling(id)) {
            Ok(text) => text.to_owned(),
            Err(_) => format!("bytes:{}", self.engine.chat.tokenizer().spelling(id).escape_ascii()),
        };
        let (mut names, mut chosen, mut top, mut offsets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (token, logprobs) in tokens.iter().filter_map(|token| Some((token, token.logprobs.as_ref()?))) {
            names.push(name(token.id));
            chosen.push(logprobs.chosen);
            top.push(logprobs.top.iter().map(|&(id, logprob)| (name(id), logprob.into())).collect::<Map<_, _>>());
            offsets.push(self.characters_sent);
            self.characters_sent += token.parts(&mut self.offset_parser).content.chars().count();
        }
        json!({"tokens": names, "token_logprobs": chosen, "top_logprobs": top, "text_offset": offsets})
    }
}

pub fn layout(chunks: &[usize], prefill_path: PrefillPath) -> Value {
    json!({"chunks": chunks, "prompt_gemm": PromptGemm::of(prefill_path).name(), "fused_experts": prefill_path.fused_experts})
}

fn usage(summary: &Summary) -> Value {
    json!({
        "prompt_tokens": summary.prompt_tokens,
        "completion_tokens": summary.generated,
        "total_tokens": summary.prompt_tokens + summary.generated,
        "prompt_tokens_details": {"cached_tokens": summary.cached_tokens},
    })
}

fn expert_cache(traffic: &Traffic) -> Value {
    json!({
        "hit_rate": traffic.hit_rate(),
        "cpu_share": traffic.cpu_share(),
        "prompt_cpu_experts": traffic.prompt_cpu_experts,
        "prompt_bytes_moved": traffic.prompt_bytes,
        "decode_bytes_moved": traffic.decode_bytes,
    })
}

fn timings(summary: &Summary) -> Value {
    json!({
        "cache_n": summary.cached_tokens,
        "prompt_n": summary.read_tokens(),
        "prompt_ms": summary.prompt_time.as_nanos() as f64 / 1e6,
        "prompt_per_second": summary.prompt_rate(),
        "predicted_n": summary.generated,
        "predicted_ms": summary.decode_time.as_nanos() as f64 / 1e6,
        "predicted_per_second": summary.decode_rate(),
        "draft_n": summary.drafted,
        "draft_n_accepted": summary.drafts_accepted,
    })
}
