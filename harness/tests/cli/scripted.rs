//! A model server whose true speeds and faults are written in a script. A token is a word, and its template adds 10.

use std::fs::{self, OpenOptions};
use std::io::{Result, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::http::Exchange;

const TEMPLATE_TOKENS: usize = 10;

/// Faults strike prompts of at least this length, so that priming passes.
const FAULTY_TOKENS: usize = 500;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Script {
    name: String,
    /// All starts append to it: `start NAME`, `prompt NAME KEY TOKENS MAX_TOKENS`, `pid N`, `stuck`, `survivor N`.
    journal: PathBuf,
    /// Percent over 1,000 tokens a second read and 50 written.
    gain_pct: f64,
    /// A further gain in prompt speed, in percent, for prompts whose chunks differ from the plain planner's.
    layout_gain_pct: f64,
    /// Each start is this much slower than the one before, of any arm.
    drift_pct: f64,
    /// Routes and parts of replies that it lacks: `tokenize`, `timings`, `usage`, `extensions`, `all_on_card`.
    lacks: Vec<String>,
    key: Option<String>,
    /// What it lists, if not one model. Each reads prompts 1,000 tokens a second faster than the one before.
    models: Vec<String>,
    context: Option<usize>,
    /// Reads no more of a prompt than this, and says nothing.
    cuts_at: Option<usize>,
    ends_after: Option<u64>,
    /// Its prefix cache is the journal, so it lasts across boots and runs.
    remembers: bool,
    /// With a chunk size it answers `/plan`.
    chunk: Option<usize>,
    equal_chunks: bool,
    settings: Value,
    /// It has an expert cache, and odds that change from start to start unless a request has `all_on_card`.
    expert_cache: bool,
    /// `real`, `tilted`, `placeholder`, `refused`, `long ones fail`, `NaN`, `long ones are NaN`, or `patchy`, which leaves
    /// them out of some replies.
    logprobs: String,
    /// The same, for a chat with a picture.
    picture_logprobs: String,
    /// See [`Script::chat`] and [`serve`].
    fault: String,
    /// How a sound reply is sent: see [`Script::write`].
    manner: String,
    /// Where it says that nine tenths of a prompt were reused: `timings` or `usage`.
    reuses_in: String,
    /// The fault strikes only in this start, counted from 1 over all arms.
    faulty_start: Option<usize>,
    /// Leaves a child that ignores SIGTERM, and one in a session of its own.
    orphans: bool,
    /// A request can switch `prompt_gemm`, whose `f16` is faster by this percentage.
    f16_gain_pct: Option<f64>,
    /// Its expert cache's hit rate. Each miss makes decode wait for the link.
    hit_rate: Option<f64>,
    /// From this length on, prompts take a route whose experts need 60% of the time. It then answers `profile`.
    fused_from: Option<usize>,
    /// It serves this many long replies at once, and takes a second for each. The others wait in turn.
    slots: Option<usize>,
    /// The gain in percent that each of these words brings if it is among its flags. A loss of 100 crashes it.
    flag_gains: serde_json::Map<String, Value>,
    /// With this word among its flags, its logprobs are `tilted`.
    tilted_by: String,
    /// What it writes, by a word of the prompt: a text, or a call's name and arguments.
    replies: serde_json::Map<String, Value>,
    /// It says that it reads images, and does so as another server (`silently`), or as our engine would that
    /// `ignores` them or `has seen` them. Or it `quotes` them in an error.
    vision: String,
    /// When each slot is free again.
    #[serde(skip)]
    free_at: Arc<Mutex<Vec<Instant>>>,
    #[serde(skip)]
    start: usize,
}

#[test]
#[ignore = "not a test: the other tests start this as their server"]
fn serve() {
    let (Ok(script), Ok(port)) = (std::env::var("SCRIPT"), std::env::var("PORT")) else { return };
    let mut script: Script = serde_json::from_str(&script).unwrap();
    for flag in std::env::var("FLAGS").unwrap_or_default().split_whitespace() {
        if flag == script.tilted_by {
            script.logprobs = "tilted".into();
        }
        match script.flag_gains.get(flag).and_then(Value::as_f64) {
            Some(-100.0) => script.fault = "crashes".into(),
            gain_pct => script.gain_pct += gain_pct.unwrap_or(0.0),
        }
    }
    let earlier = script.history();
    script.start = 1 + earlier.lines().filter(|line| line.starts_with("start ")).count();
    script.note(&format!("start {}", script.name));
    for pid in crate::bench::survivors(&earlier) {
        script.note(&format!("survivor {pid}"));
    }
    script.note(&format!("pid {}", std::process::id()));
    for own_group in [false, true].into_iter().filter(|_| script.orphans) {
        let mut child = Command::new("sh");
        if own_group {
            std::os::unix::process::CommandExt::process_group(&mut child, 0);
        } else {
            child.env_clear();
        }
        #[allow(clippy::zombie_processes, reason = "the harness must be the one to end it")]
        let child = child.args(["-c", "trap '' TERM; exec sleep 600"]).spawn().unwrap();
        script.note(&format!("pid {}", child.id()));
    }
    println!("loading /home/somebody/models/scripted.gguf for somebody@example.org");
    match script.fault() {
        "dies loading" => {
            eprintln!("out of device memory");
            std::process::exit(7);
        }
        "never ready" => std::thread::sleep(Duration::MAX),
        _ => script.listen(TcpListener::bind(format!("127.0.0.1:{port}")).unwrap()),
    }
}

fn piece(text: &str) -> Value {
    json!({"choices": [{"delta": {"content": text}}]})
}

/// Longer than any probe but those at a cell's own length.
fn is_long(prompt: &str) -> bool {
    prompt.split_whitespace().count() > 5000
}

impl Script {
    pub fn listen(self, listener: TcpListener) {
        for stream in listener.incoming().flatten() {
            let script = self.clone();
            std::thread::spawn(move || script.answer(Exchange::read(stream)?));
        }
    }

    fn history(&self) -> String {
        fs::read_to_string(&self.journal).unwrap_or_default()
    }

    fn note(&self, line: &str) {
        let mut journal = OpenOptions::new().create(true).append(true).open(&self.journal).unwrap();
        journal.write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    fn has(&self, part: &str) -> bool {
        !self.lacks.iter().any(|lack| lack == part)
    }

    fn takes_all_on_card(&self) -> bool {
        self.expert_cache && self.has("all_on_card")
    }

    fn fault(&self) -> &str {
        if self.faulty_start.is_none_or(|start| start == self.start) { &self.fault } else { "" }
    }

    fn answer(&self, mut exchange: Exchange) -> Result<()> {
        let body = exchange.body.clone();
        let messages = body["messages"].as_array().into_iter().flatten();
        let contents = messages.map(|m| &m["content"]).chain([&body["content"]]);
        let text: Vec<&str> = contents.filter_map(|content| content.as_str().or(content[1]["text"].as_str())).collect();
        let picture = body["messages"][0]["content"][0]["image_url"]["url"].as_str();
        let text = text.join(" ");
        let tokens = text.split_whitespace().count() + if body["messages"].is_array() { TEMPLATE_TOKENS } else { 0 };
        let refusal = |message: &str| json!({"error": {"message": message}});
        let reply = match exchange.path.as_str() {
            "/health" => json!({"status": "ok"}),
            _ if self.key.is_some() && exchange.key != self.key => return exchange.json(401, refusal("who?")),
            _ if !self.has("extensions") && body["ignore_eos"] == true => return exchange.json(400, refusal("what?")),
            "/v1/models" if !self.models.is_empty() => {
                json!({"data": self.models.iter().map(|id| json!({"id": id})).collect::<Vec<_>>()})
            }
            "/v1/models" => json!({"data": [{"id": "scripted", "max_model_len": self.context}]}),
            _ if !self.takes_all_on_card() && body["all_on_card"].is_boolean() => {
                return exchange.json(500, refusal("what is all_on_card?"));
            }
            "/props" if self.vision == "silently" => json!({"modalities": {"vision": true}}),
            "/props" if !self.vision.is_empty() => {
                json!({"modalities": {"vision": true}, "service": "strata", "model": {"vocabulary": 2}})
            }
            "/props" if self.f16_gain_pct.is_some() => json!({
                "settings": {"prompt_gemm": if std::env::var("STRATA_HIP_PROMPT_F16").is_ok() { "f16" } else { "f32" }},
                "switchable": {"prompt_gemm": "STRATA_HIP_PROMPT_F16"},
                "memory": {"kv_bytes": if std::env::var("FLAGS").unwrap().contains("--kv") { 500 } else { 1000 }},
            }),
            "/props" if self.hit_rate.is_some() || self.fused_from.is_some() => json!({"features": ["profile"]}),
            "/props" if self.settings.is_object() => json!({
                "settings": self.settings,
                "features": self.takes_all_on_card().then_some(["all_on_card"]),
                "memory": {"expert_cache": self.expert_cache.then(|| json!({"vram_bytes": 1}))},
            }),
            "/tokenize" if self.has("tokenize") => json!({"tokens": vec![1; tokens]}),
            "/plan" if self.chunk.is_some() => {
                json!({"chunks": self.chunks(body["tokens"].as_u64().unwrap() as usize, self.equal_chunks)})
            }
            "/v1/completions" if self.logprobs == "refused" => return exchange.json(400, refusal("no logprobs")),
            "/v1/completions" if self.logprobs == "long ones fail" && is_long(body["prompt"].as_str().unwrap()) => {
                return exchange.json(500, refusal("out of device memory"));
            }
            "/v1/completions" => self.completion(body["prompt"].as_str().unwrap(), body["all_on_card"] == true),
            "/v1/chat/completions" if self.vision == "quotes" && picture.is_some() => {
                println!("cannot read {}", picture.unwrap());
                return exchange.json(400, refusal(&format!("cannot read {}", picture.unwrap())));
            }
            "/v1/chat/completions" if body["logprobs"] == true && picture.is_some() => {
                Script { logprobs: self.picture_logprobs.clone(), ..self.clone() }.completion(&text, false)
            }
            "/v1/chat/completions" => return self.chat(exchange, &text, tokens),
            _ => return exchange.json(404, refusal("no such route")),
        };
        exchange.json(200, reply)
    }

    fn chunks(&self, tokens: usize, equal: bool) -> Vec<usize> {
        let largest = self.chunk.unwrap_or(tokens);
        let size = if equal { tokens.div_ceil(tokens.div_ceil(largest)) } else { largest };
        (0..tokens).step_by(size).map(|start| size.min(tokens - start)).collect()
    }

    fn chat(&self, mut exchange: Exchange, text: &str, tokens: usize) -> Result<()> {
        let (key, asked) = (text.split_whitespace().next().unwrap(), exchange.body["max_tokens"].as_u64().unwrap());
        if text.contains("unspeakable") {
            println!("cannot say: {text}");
            return exchange.json(400, json!({"error": {"message": format!("cannot say: {text}")}}));
        }
        if exchange.body["seed"].is_u64() {
            let sampling = ["temperature", "top_k", "seed"].map(|name| exchange.body[name].to_string());
            self.note(&format!("sampled {} {}", self.name, sampling.join(" ")));
        }
        let seen = self.remembers && tokens >= FAULTY_TOKENS && self.history().contains(key);
        self.note(&format!("prompt {} {key} {tokens} {asked}", self.name));
        let fault = if tokens >= FAULTY_TOKENS { self.fault() } else { "" };
        if fault == "silent" || (fault == "silent with tools" && exchange.body["tools"].is_array()) {
            self.note("stuck");
            std::thread::sleep(Duration::MAX);
        }
        exchange.begin(200, "text/event-stream")?;
        exchange.event(json!({"choices": [{"delta": {"role": "assistant", "content": ""}}]}))?;
        loop {
            match fault {
                "pings" => exchange.send(": ping\n\n").map(|()| std::thread::sleep(Duration::from_millis(20)))?,
                "never stops" => exchange.event(piece("on "))?,
                "floods" => exchange.send(&format!(": {}\n", "x".repeat(1 << 20)))?,
                _ => break,
            }
        }
        let written = self.ends_after.unwrap_or(asked).min(asked);
        let code = text.split_once("archive room is ").map(|(_, rest)| &rest[..6]).filter(|_| fault != "forgets");
        if let Some(slots) = self.slots.filter(|_| asked >= 100) {
            self.wait_for_service(slots);
        }
        match self.replies.iter().find(|(word, _)| text.contains(word.as_str())).map(|(_, reply)| reply) {
            Some(Value::String(reply)) => exchange.event(piece(reply))?,
            Some(call) => {
                exchange.event(json!({"choices": [{"delta": {"tool_calls": [{"index": 0, "function": call}]}}]}))?
            }
            None => {
                let token = code.unwrap_or(if self.manner == "empty" { "" } else { "wörd " });
                self.write(&mut exchange, token, written as usize)?;
            }
        }
        match fault {
            "error event" => return exchange.event(json!({"error": {"message": "the device fell off the bus"}})),
            "just ends" => return Ok(()),
            "crashes" => {
                eprintln!("illegal memory access");
                std::process::exit(11);
            }
            _ => {}
        }

        let tokens = tokens.min(self.cuts_at.unwrap_or(tokens));
        let reused = if seen { tokens - 1 } else { usize::from(!self.reuses_in.is_empty()) * tokens * 9 / 10 };
        let chunks = self.chunks(tokens, self.equal_chunks);
        let layout_gain_pct = if chunks == self.chunks(tokens, false) { 0.0 } else { self.layout_gain_pct };
        let speed = (1.0 + self.gain_pct / 100.0) * (1.0 - self.drift_pct / 100.0).powi(self.start as i32);
        let speed =
            speed * self.models.iter().position(|id| exchange.body["model"] == *id).map_or(1.0, |at| 1.0 + at as f64);
        let is_f16 = exchange.body["settings"]["prompt_gemm"] == "f16";
        let speed = speed * (1.0 + self.f16_gain_pct.filter(|_| is_f16).unwrap_or(0.0) / 100.0);
        let is_fused = self.fused_from.map(|from| tokens >= from);
        let (experts, link) = (if is_fused == Some(true) { 0.24 } else { 0.4 }, 1.0 - self.hit_rate.unwrap_or(1.0));
        let mut last = json!({"choices": [{"delta": {}, "finish_reason": "length"}], "strata": {"chunks": chunks}});
        last["strata"]["fused_experts"] = json!(is_fused);
        if self.vision == "has seen" {
            last["strata"]["images"] = json!({"count": 1, "encoded": 0, "encode_ms": 0});
        }
        if let Some(hit_rate) = self.hit_rate {
            last["strata"]["expert_cache"] =
                json!({"hit_rate": hit_rate, "decode_bytes_moved": link * 1e8 * written as f64});
        }
        if exchange.body["profile"] == true {
            let stage = |phase, stage, ms: f64| json!({"phase": phase, "stage": stage, "ms": ms / speed});
            last["strata"]["stages"] = json!([
                stage("prompt", "attention", 0.6 * tokens as f64),
                stage("prompt", "routed_experts", experts * tokens as f64),
                stage("decode", "attention", 20.0),
                stage("decode", "link", 20.0 * link),
            ]);
        }
        if self.has("timings") {
            let read = tokens - reused;
            last["timings"] = json!({
                "cache_n": reused,
                "prompt_n": read,
                "prompt_ms": read as f64 * (0.6 + experts) / speed / (1.0 + layout_gain_pct / 100.0),
                "predicted_n": written,
                "predicted_ms": written as f64 * 20.0 * (1.0 + link) / speed,
            });
        }
        exchange.event(last)?;
        if self.has("usage") && exchange.body["stream_options"]["include_usage"] == true {
            let mut usage = json!({"prompt_tokens": tokens, "completion_tokens": written});
            if self.reuses_in == "usage" {
                usage["prompt_tokens_details"] = json!({"cached_tokens": reused});
            }
            exchange.event(json!({"choices": [], "usage": usage}))?;
        }
        exchange.send("data: [DONE]\n\n")
    }

    /// The ends of service are reckoned from each other, so a thread that wakes late does not lower the capacity.
    fn wait_for_service(&self, slots: usize) {
        let mut free_at = self.free_at.lock().unwrap();
        free_at.resize(slots, Instant::now());
        let slot = free_at.iter_mut().min().unwrap();
        let end = Instant::now().max(*slot) + Duration::from_secs(1);
        *slot = end;
        drop(free_at);
        std::thread::sleep(end.saturating_duration_since(Instant::now()));
    }

    /// Sends `token` so many times.
    fn write(&self, exchange: &mut Exchange, token: &str, times: usize) -> Result<()> {
        let in_delta = |delta: Value| json!({"choices": [{"delta": delta}]});
        let together = match self.manner.as_str() {
            "in fours" => 4,
            "at once" => times,
            _ => 1,
        };
        if self.manner == "late" {
            std::thread::sleep(Duration::from_millis(500));
        }
        for tokens in vec![token; times].chunks(together) {
            let text = tokens.concat();
            match self.manner.as_str() {
                "reasoning" => exchange.event(in_delta(json!({"reasoning_content": text})))?,
                "tool call" => exchange.event(in_delta(json!({"tool_calls": [{"function": {"arguments": text}}]})))?,
                "byte by byte" => {
                    let event = format!("data: {}\r\n\r\n", piece(&text));
                    event.bytes().try_for_each(|byte| exchange.stream.write_all(&[byte]))?;
                }
                _ => exchange.event(piece(&text))?,
            }
            if !self.has("timings") {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        Ok(())
    }

    fn completion(&self, prompt: &str, all_on_card: bool) -> Value {
        let odds = |yes: f64, no: f64| json!({"tokens": ["yes"], "top_logprobs": [{"yes": yes.ln(), "no": no.ln()}]});
        let mut choice = json!({"text": "yes"});
        match self.logprobs.as_str() {
            _ if self.expert_cache && !all_on_card => choice["logprobs"] = odds(0.9 - 0.08 * self.start as f64, 0.05),
            "tilted" => choice["logprobs"] = odds(0.25, 0.5),
            "placeholder" => {
                choice["logprobs"] = json!({"content": [{"token": "yes", "logprob": 0.0, "top_logprobs": []}]})
            }
            "NaN" => choice["logprobs"] = odds(f64::NAN, f64::NAN),
            "long ones are NaN" if is_long(prompt) => choice["logprobs"] = odds(f64::NAN, f64::NAN),
            "patchy" if prompt.split_whitespace().count() == 1536 => {}
            _ => choice["logprobs"] = odds(0.5, 0.25),
        }
        json!({"choices": [choice]})
    }
}
