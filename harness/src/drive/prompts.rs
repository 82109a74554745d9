//! The texts that are sent. Each is a function of the seed and its place in the experiment, and opens with a key of
//! its own, so that no cache has seen it.

use std::cell::RefCell;
use std::collections::HashMap;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use strata_suites::{notes, script};

use super::fit::{COSTLY_TRIES, Cut, FREE_TRIES, MAX_BYTES_PER_TOKEN, fit};
use super::ruler::Ruler;
use super::{Client, Fault, Profile};

pub const SMALLEST: &str = "Hi";

/// The prompts of one experiment.
#[derive(Clone, Debug, Default)]
pub struct Prompts {
    pub seed: u64,
    /// Some arm can count only by running a prompt. All prompts of a length then share the text after their keys, so
    /// that it is fitted once.
    pub shared_text: bool,
    /// By the tokenizer's count of the sample, and the length.
    cuts: RefCell<HashMap<(Option<u32>, u32), Cut>>,
}

/// Stands for one prompt.
#[derive(Clone, Copy, Debug)]
pub struct Key(pub u64);

impl Key {
    pub fn new(seed: u64, place: &str) -> Self {
        let digest = Sha256::digest(format!("{seed} {place}"));
        Self(digest[..8].iter().fold(0, |key, &byte| key << 8 | u64::from(byte)))
    }

    /// Twelve digits are the same number of tokens whatever they are, in the tokenizers of current models.
    pub fn opening(self, text: &str) -> String {
        format!("{:012}\n{text}", self.0 % 1_000_000_000_000)
    }
}

pub fn from_user(content: &str) -> Value {
    json!({"messages": [{"role": "user", "content": content}]})
}

pub fn sample(seed: u64, bytes: usize) -> String {
    Key::new(seed, "sample").opening(&Cut::at(bytes).of(&notes(seed, bytes)))
}

pub fn question(key: Key, number: u32) -> Value {
    let questions = &script().questions;
    from_user(&key.opening(&questions[number as usize % questions.len()]))
}

/// The system prompt, the tools and the first message. Templates differ in which comes first, so both have the key.
pub fn agent_opening(key: Key, tools: u32) -> Value {
    let agent = &script().agent;
    let system = json!({"role": "system", "content": key.opening(&agent.system)});
    let mut conversation = json!({"messages": [system, {"role": "user", "content": agent.opening}]});
    let tool = |(index, tool): (usize, &strata_suites::ToolText)| {
        let parameter = |(name, about): (&String, _)| (name.clone(), json!({"type": "string", "description": about}));
        let properties: serde_json::Map<_, _> = tool.parameters.iter().map(parameter).collect();
        let required: Vec<_> = tool.parameters.keys().collect();
        json!({"type": "function", "function": {
            "name": tool.name,
            "description": if index == 0 { key.opening(&tool.description) } else { tool.description.clone() },
            "parameters": {"type": "object", "properties": properties, "required": required},
        }})
    };
    if tools > 0 {
        conversation["tools"] = agent.tools.iter().take(tools as usize).enumerate().map(tool).collect();
    }
    conversation
}

/// What a prompt is measured with.
#[derive(Clone, Copy)]
pub struct Gauge<'a> {
    pub client: &'a Client,
    pub profile: &'a Profile,
    pub think: bool,
}

impl Gauge<'_> {
    pub async fn count(&self, conversation: Value) -> Result<u32, Fault> {
        self.profile.ruler.count(self.client, &self.profile.template_inputs(conversation, self.think)).await
    }

    /// The length of a long prompt without any text.
    pub async fn shortest_prompt(&self) -> Option<u32> {
        self.count(from_user(&long_prompt(Key(0), ""))).await.ok().or(self.profile.template_tokens)
    }

    /// The length of an agent session's first prompt.
    pub async fn agent_opening(&self, tools: u32) -> u32 {
        self.count(agent_opening(Key(0), tools)).await.unwrap_or(super::cells::AGENT_OPENING_TOKENS)
    }

    /// A user's message whose prompt has exactly `tokens` if counting is free, and a little less otherwise.
    pub async fn message(&self, seed: u64, tokens: u32, frame: impl Fn(&str) -> String) -> Result<String, Fault> {
        let text = notes(seed, tokens as usize * MAX_BYTES_PER_TOKEN);
        let cut = if self.profile.ruler.is_free() {
            fit(tokens, FREE_TRIES, async |cut| self.count(from_user(&frame(&cut.of(&text)))).await).await?.0
        } else {
            let bytes = self.profile.bytes_for(tokens.saturating_sub(self.profile.template_tokens.unwrap_or(0)));
            Cut::at((bytes * 19 / 20).saturating_sub(frame("").len()))
        };
        Ok(frame(&cut.of(&text)))
    }
}

impl Prompts {
    pub fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    /// Does ahead of the boots the fitting that takes real requests. If it fails, a boot tries again.
    pub async fn prepare(&self, gauge: Gauge<'_>, tokens: u32) {
        if gauge.profile.ruler == Ruler::Usage {
            let _ = self.exact(gauge, Key(0), tokens).await;
        }
    }

    /// A long prompt of `tokens`, the template's included.
    pub async fn exact(&self, gauge: Gauge<'_>, key: Key, tokens: u32) -> Result<String, Fault> {
        let shared_seed = Key::new(self.seed, &format!("text {tokens}")).0;
        let frame = |text: &str| long_prompt(key, text);
        if gauge.profile.ruler != Ruler::Usage {
            return gauge.message(if self.shared_text { shared_seed } else { key.0 }, tokens, frame).await;
        }
        let text = notes(shared_seed, tokens as usize * MAX_BYTES_PER_TOKEN);
        let known = self.cuts.borrow().get(&(gauge.profile.sample_tokens, tokens)).cloned();
        let cut = match known {
            Some(cut) => cut,
            None => self.calibrate(gauge, &text, tokens).await?,
        };
        Ok(frame(&cut.of(&text)))
    }

    /// Fits by real requests under a key that is never timed.
    async fn calibrate(&self, gauge: Gauge<'_>, text: &str, tokens: u32) -> Result<Cut, Fault> {
        let Gauge { client, profile, .. } = gauge;
        let key = Key::new(self.seed, &format!("calibration {tokens}"));
        let count = async |cut: &Cut| match profile.send(client, &long_prompt(key, &cut.of(text)), 1).await {
            Ok(request) => request.prompt_tokens.ok_or(Fault::other("the reply has no count of the prompt")),
            // A guess beyond the context is too long.
            Err(fault) if fault.kind == super::FaultKind::Rejected && cut.bytes > 0 => Ok(tokens + tokens / 16 + 1),
            Err(fault) => Err(fault),
        };
        let (cut, _) = fit(tokens, COSTLY_TRIES, count).await?;
        self.cuts.borrow_mut().insert((profile.sample_tokens, tokens), cut.clone());
        Ok(cut)
    }
}

pub fn long_prompt(key: Key, text: &str) -> String {
    key.opening(&format!("{text}\n\n{}", script().summarise))
}
