//! Hands a conversation to the model's template, so that only the template makes control tokens.

mod rules;

use std::sync::Arc;

use anyhow::{Result, anyhow};
use serde_json::{Map, Value, json};

use super::Tokenizer;
use super::conversation::{Call, Message, Role, Tool};
use super::markers::{CALL_CLOSE, CALL_LIST_OPEN, CALL_OPEN, RESULT_CLOSE, RESULT_OPEN, THINK_CLOSE, THINK_OPEN};
use super::markup::{self, CallForm};
use super::provenance::Provenance;
use super::template::Template;
use crate::images::{END_NAME, PAD_NAME, START_NAME};
use rules::Rules;

/// What a client may send back in an assistant's content. A turn's own tokens are not among them: a model that quotes
/// a web page must not open a turn with it.
const CONTENT_MARKERS: [&str; 7] =
    [THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_LIST_OPEN, CALL_CLOSE, RESULT_OPEN, RESULT_CLOSE];
/// Reasoning may hold a call that was not made, but it can only quote its own end.
const REASONING_MARKERS: [&str; 3] = [CALL_OPEN, CALL_LIST_OPEN, CALL_CLOSE];

pub struct Renderer {
    /// A model without a usable template still completes text, so the cause waits for the first chat.
    template: Result<Template, String>,
    boundary_names: [String; 2],
    image_marker: String,
    pub provenance: Provenance,
    pub call_form: Option<CallForm>,
    writes_calls: bool,
    pub rules: Rules,
}

impl Renderer {
    pub fn new(tokenizer: Arc<Tokenizer>, source: Option<&str>) -> Self {
        let provenance = Provenance::new(tokenizer.clone());
        let template = match source.map(|source| Template::new(&provenance.trusted(source))) {
            Some(template) => template.map_err(|error| format!("the model's template is broken: {error}")),
            None => Err("this model has no chat template: it can only complete text".into()),
        };
        let source = source.unwrap_or_default();
        let call_form = CallForm::of_template(source);
        let mut renderer = Self {
            template,
            boundary_names: tokenizer.boundary_names().map(|name| provenance.trusted(&name)),
            image_marker: provenance.trusted(&[START_NAME, PAD_NAME, END_NAME].concat()),
            provenance,
            call_form,
            writes_calls: call_form.is_some() && source.contains("tool_calls"),
            rules: Rules::default(),
        };
        rules::samples(&renderer).iter().for_each(|sample| renderer.provenance.learn_assembled(sample));
        renderer.rules = Rules::learn(&renderer, source);
        renderer
    }

    /// The result is for [`Provenance::resolve`].
    pub fn render(
        &self,
        messages: &[Message],
        tools: &[Tool],
        variables: &Map<String, Value>,
        now: &jiff::ZonedDateTime,
    ) -> Result<String> {
        let (provenance, mut context) = (&self.provenance, json!({}));
        for (name, value) in variables {
            context[name] = provenance.untrusted_value(value);
        }
        let mut entries: Vec<Value> = messages.iter().map(|message| self.entry(message)).collect();
        let definitions: Vec<Value> = tools.iter().map(|tool| provenance.untrusted_value(&tool.definition)).collect();
        let instructions = || markup::tool_instructions(&definitions, provenance);
        match (tools, self.call_form, messages.first()) {
            ([], ..) => {}
            (_, Some(_), _) => context["tools"] = definitions.into(),
            (_, None, Some(Message { role: Role::System, content, .. })) => {
                entries[0]["content"] = format!("{}\n\n{}", provenance.untrusted(content, &[]), instructions()).into();
            }
            (_, None, _) => entries.insert(0, json!({"role": "system", "content": instructions()})),
        }
        if self.rules.alternates || self.rules.lacks_system {
            entries = alternate(entries, !self.rules.lacks_system);
        }
        self.render_entries(entries, context, now)
    }

    /// `entries` are messages as templates expect them, and `context` is an object of more variables.
    pub fn render_entries(&self, entries: Vec<Value>, mut context: Value, now: &jiff::ZonedDateTime) -> Result<String> {
        let template = self.template.as_ref().map_err(|cause| anyhow!("{cause}"))?;
        let (provenance, [bos, eos]) = (&self.provenance, &self.boundary_names);
        let usual = [
            ("bos_token", json!(bos)),
            ("eos_token", json!(eos)),
            ("add_generation_prompt", json!(true)),
            ("tools", Value::Null),
            ("documents", Value::Null),
        ];
        for (name, value) in usual {
            if context.get(name).is_none() {
                context[name] = value;
            }
        }
        context["messages"] = entries.into();
        template.render(&context, now.clone()).map_err(|error| {
            let cause = provenance.resolve(error.detail().unwrap_or(&error.to_string()));
            anyhow!("the model's template refused: {}", cause.text)
        })
    }

    /// A message as templates expect it. What this template would leave out is written into the content.
    fn entry(&self, message: &Message) -> Value {
        let (Message { role, reasoning, calls, details, .. }, provenance) = (message, &self.provenance);
        let markers: &[&str] = if *role == Role::Assistant { &CONTENT_MARKERS } else { &[] };
        let texts = Vec::from_iter(message.texts().map(|text| provenance.untrusted(text, markers)));
        // Qwen's templates write just this for an image among a message's parts.
        let mut content = texts.join(&self.image_marker);
        let mut entry = json!({"role": role, "content": null});
        for (key, value) in details {
            entry[provenance.untrusted(key, &[])] = provenance.untrusted_value(value);
        }
        if *role == Role::Tool && self.call_form.is_none() {
            let [open, close] = [RESULT_OPEN, RESULT_CLOSE].map(|marker| provenance.trusted(marker));
            (entry["role"], content) = ("user".into(), format!("{open}\n{content}\n{close}"));
        }
        if let Some(reasoning) = reasoning {
            entry["reasoning_content"] = provenance.untrusted(reasoning, &REASONING_MARKERS).into();
            entry["thinking"] = entry["reasoning_content"].clone();
        }
        let function =
            |call: &Call| provenance.untrusted_value(&json!({"name": call.name, "arguments": call.arguments}));
        match (calls.is_empty(), self.writes_calls) {
            (true, _) => {}
            (false, true) => {
                let listed = |call: &Call| {
                    let mut listed = json!({"type": "function", "function": function(call)});
                    call.id.iter().for_each(|id| listed["id"] = provenance.untrusted(id, &[]).into());
                    listed
                };
                entry["tool_calls"] = calls.iter().map(listed).collect();
            }
            (false, false) => {
                let calls = self.call_form.unwrap_or(CallForm::Json).write(calls.iter().map(function), provenance);
                content = format!("{content}\n{calls}").trim_start().into();
            }
        }
        entry["content"] = content.into();
        entry
    }
}

/// For a template that takes only a user and an assistant in turns, joins the entries of one role that follow each
/// other, and lets the user start. A system message that it would refuse becomes the user's.
fn alternate(entries: Vec<Value>, takes_system: bool) -> Vec<Value> {
    let mut turns: Vec<Value> = Vec::with_capacity(entries.len());
    for mut entry in entries {
        if entry["role"] == "system" && !takes_system {
            entry["role"] = "user".into();
        }
        if entry["role"] == "assistant" && turns.last().is_none_or(|last| last["role"] == "system") {
            turns.push(json!({"role": "user", "content": ""}));
        }
        let joins = |last: &&mut Value| {
            last["role"] == entry["role"] && entry["role"] != "tool" && last.get("tool_calls").is_none()
        };
        if let Some(last) = turns.last_mut().filter(joins)
            && let (Value::String(mut text), Some(more)) = (last["content"].take(), entry["content"].as_str())
        {
            text.extend([if text.is_empty() { "" } else { "\n\n" }, more]);
            entry["content"] = text.into();
            *last = entry;
        } else {
            turns.push(entry);
        }
    }
    turns
}
