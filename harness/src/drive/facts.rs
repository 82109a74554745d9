//! What a server is, and how to talk to it.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use strata_suites::Sampling;

use super::lenient::count;
use super::ruler::Ruler;
use super::stream::Reply;
use super::{Client, Fault, FaultKind, Work, served_model, texts};
use crate::plan::WantedModel;
use crate::record::{Model, Request, Server};

/// Learnt once for each arm, before the first boot.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub server: Server,
    /// What requests call the model.
    pub model_id: Option<String>,
    /// Our own engine, with `/logprobs` and an event for every token.
    pub native: bool,
    /// A request can ask that the card run every expert, whatever the CPU's share.
    pub takes_all_on_card: bool,
    /// A request can ask for its stage times.
    pub takes_profile: bool,
    /// The settings that a request can switch, each with the variable that sets it, if one does.
    pub switchable: BTreeMap<String, Option<String>>,
    /// The server rejects parameters that OpenAI's API lacks.
    pub strict: bool,
    /// See [`crate::record::Timings::rate_after_first`].
    pub rate_after_first: bool,
    pub ruler: Ruler,
    /// The length of a chat prompt of one short word.
    pub template_tokens: Option<u32>,
    /// The count of a sample that is the same for all arms, which tells tokenizers apart.
    pub sample_tokens: Option<u32>,
    pub bytes_per_token: Option<f64>,
}

impl Profile {
    /// Asks the routes that describe a server. Any of them may be missing. Fails on a wrong key or model.
    pub async fn ask(client: &Client, wanted: &WantedModel) -> Result<Self, Fault> {
        let optional = async |path| match client.get(path).await {
            Err(fault) if fault.kind == FaultKind::Key => Err(fault),
            answer => Ok(answer.unwrap_or_default()),
        };
        let (health, models, mut props) =
            (optional("/health").await?, optional("/v1/models").await?, optional("/props").await?);
        let listed = served_model::choose(&models, wanted)?;
        let is_one_of_several = models["data"][1].is_object();
        if is_one_of_several && props["model"]["name"] != listed["id"] {
            // The rest may describe another of them.
            props = json!({"service": props["service"], "build": props["build"], "build_info": props["build_info"]});
        }
        let mut profile = Self::from_routes(&health, listed, &props);
        profile.model_id = profile.model_id.or(wanted.names.first().filter(|_| wanted.is_required).cloned());
        Ok(profile)
    }

    /// `listed` is the model's entry in `/v1/models`.
    fn from_routes(health: &Value, listed: &Value, props: &Value) -> Self {
        let text = |values: &[&Value]| values.iter().find_map(|value| value.as_str()).map(String::from);
        let number = |values: &[&Value]| values.iter().find_map(|value| count(value).filter(|&number| number > 0));
        let (build, device, model, settings) = (&props["build"], &props["device"], &props["model"], &props["settings"]);
        let generation = &props["default_generation_settings"];
        let llama = json!(props["build_info"].is_string().then_some("llama.cpp"));
        let model_id = text(&[&listed["id"]]);
        let name = text(&[&model["name"], &listed["id"], &health["model"]]);
        let server = Server {
            software: text(&[&props["service"], &health["service"], &llama, &listed["owned_by"]]),
            version: text(&[&build["version"], &props["build_info"], &props["version"], &health["version"]]),
            commit: text(&[&build["commit"]]),
            backend: text(&[&device["backend"]]),
            device: text(&[&device["name"]]),
            gpus: serde_json::from_value(settings["gpus"].clone()).unwrap_or_default(),
            kernel_compiler: text(&[&device["compiler"]]),
            model: Model {
                name: name.map(|name| name.rsplit(['/', '\\']).next().unwrap_or_default().into()),
                architecture: text(&[&model["architecture"]]),
                quant: text(&[&model["quantization"]]),
                file_bytes: model["file_bytes"].as_u64(),
                fingerprint: None,
                synthetic: model["synthetic"] == true,
            },
            vision: props["modalities"]["vision"] == true,
            context: number(&[
                &settings["max_context"],
                &generation["n_ctx"],
                &props["n_ctx"],
                &props["max_context"],
                &health["max_context"],
                &listed["max_model_len"],
                &listed["context_length"],
            ]),
            slots: number(&[&settings["batch"], &props["total_slots"]]),
            settings: flatten(if settings.is_object() { settings } else { props }),
            memory: flatten(&props["memory"]),
        };
        let native = props["service"] == "strata" && model["vocabulary"].is_u64();
        let has = |feature: &str| props["features"].as_array().is_some_and(|all| all.contains(&feature.into()));
        let (takes_all_on_card, takes_profile) = (has("all_on_card"), has("profile"));
        let switchable = serde_json::from_value(props["switchable"].clone()).unwrap_or_default();
        Self { server, model_id, native, takes_all_on_card, takes_profile, switchable, ..Self::default() }
    }

    /// Sends two small requests to learn the template and the tokenizer. Returns the second, which shows the pace.
    pub async fn learn(&mut self, client: &Client, seed: u64, sample_tokens: u32) -> Result<Request, Fault> {
        let smallest = match self.send(client, texts::SMALLEST, 1).await {
            Err(fault) if fault.kind == FaultKind::Rejected => {
                self.strict = true;
                self.send(client, texts::SMALLEST, 1).await.inspect_err(|_| self.strict = false)
            }
            answer => answer,
        };
        self.template_tokens = smallest.as_ref().ok().and_then(|request| request.prompt_tokens);
        let inputs = self.template_inputs(texts::from_user(texts::SMALLEST), false);
        self.ruler = Ruler::find(client, &inputs, self.template_tokens).await;
        smallest?;

        // No token is shorter than a byte, so this fits.
        let bytes = (sample_tokens * 4).min(self.server.context.map_or(u32::MAX, |context| context / 2));
        let sample = texts::sample(seed, bytes as usize);
        let request = self.send(client, &sample, 8).await?;
        self.sample_tokens = request.prompt_tokens;
        let added = request.prompt_tokens.zip(self.template_tokens).map(|(all, template)| all.saturating_sub(template));
        self.bytes_per_token = added.map(|added| (sample.len() as f64 / f64::from(added)).clamp(1.0, 12.0));
        Ok(request)
    }

    /// One untimed user message.
    pub async fn send(&self, client: &Client, content: &str, max_tokens: u32) -> Result<Request, Fault> {
        let body = self.body(texts::from_user(content), max_tokens, false);
        let mut reply = Reply::new(Request { max_tokens, ..Request::default() }, self.native);
        client.chat(&body, Work::new(content.len() as u32, max_tokens), &mut reply).await?;
        Ok(reply.request)
    }

    /// Makes a greedy, streamed request of a fixed length from a conversation: `messages`, and perhaps `tools`.
    ///
    /// It asks for a cold cache: even a reused template would shorten the prompt, and so change its chunks.
    pub fn body(&self, conversation: Value, max_tokens: u32, think: bool) -> Value {
        let mut body = self.template_inputs(conversation, think);
        body["max_tokens"] = max_tokens.into();
        body["temperature"] = 0.into();
        body["stream"] = true.into();
        body["stream_options"] = json!({"include_usage": true});
        if !self.strict {
            (body["ignore_eos"], body["cache_prompt"]) = (true.into(), false.into());
        }
        body
    }

    /// Makes a greedy request a sampled one. All arms draw with the same seed.
    pub fn sample(&self, body: &mut Value, sampling: &Sampling, seed: u32) {
        let Some(fields) = body.as_object_mut() else { return };
        fields.remove("temperature");
        fields.insert("seed".into(), seed.into());
        let sampling = if self.strict { Sampling { top_k: None, min_p: None, ..*sampling } } else { *sampling };
        if let Value::Object(parameters) = json!(sampling) {
            fields.extend(parameters);
        }
    }

    /// All that shapes the rendered prompt.
    pub fn template_inputs(&self, mut conversation: Value, think: bool) -> Value {
        conversation["model"] = self.model_id.as_deref().unwrap_or("default").into();
        if !think && !self.strict {
            conversation["reasoning_effort"] = "none".into();
            conversation["chat_template_kwargs"] = json!({"enable_thinking": false});
        }
        conversation
    }

    /// About how many bytes of our text make so many tokens.
    pub fn bytes_for(&self, tokens: u32) -> usize {
        (f64::from(tokens) * self.bytes_per_token.unwrap_or(4.0)) as usize
    }
}

/// The short scalar values, under dotted keys. Templates and lists are not settings that a table can show, and
/// llama.cpp draws its media marker afresh at each start.
fn flatten(value: &Value) -> BTreeMap<String, Value> {
    let mut flat = BTreeMap::new();
    for (key, value) in value.as_object().into_iter().flatten().filter(|(key, _)| *key != "media_marker") {
        match value {
            Value::Object(_) => flat.extend(flatten(value).into_iter().map(|(inner, v)| (format!("{key}.{inner}"), v))),
            Value::Array(_) => {}
            Value::String(text) if text.len() > 200 || text.contains('\n') => {}
            _ => _ = flat.insert(key.clone(), value.clone()),
        }
    }
    flat.into_iter().take(256).collect()
}
