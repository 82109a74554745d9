//! A checked chat, in no protocol's words and before any template.

use std::collections::HashMap;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::schema::normalised;

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// The reply ends with its first call.
    pub single_call: bool,
    /// The JSON Schema that the reply's content must fit.
    pub format: Option<Value>,
    /// More variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

/// A tool's result whose `tool_call_id` is that of no earlier call.
#[derive(Debug, PartialEq, Eq)]
pub struct UnmatchedResult {
    /// The index of the result's message.
    pub message: usize,
}

impl Conversation {
    /// Puts each run of tool results in the order of their calls. Most templates drop the ids, so only that order pairs them.
    pub fn pair_results(&mut self) -> Result<(), UnmatchedResult> {
        // Each result is ranked by the place of its call in that call's message.
        let (mut ranked, mut call_places) = (Vec::with_capacity(self.messages.len()), HashMap::new());
        for (index, message) in self.messages.iter().enumerate() {
            call_places.extend(message.calls.iter().map(|call| call.id.as_deref()).zip(0..));
            let id = message.details.get("tool_call_id").and_then(Value::as_str);
            let place = if message.role == Role::Tool { call_places.get(&id).copied() } else { Some(0usize) };
            ranked.push(place.ok_or(UnmatchedResult { message: index })?);
        }
        let mut ranked: Vec<_> = self.messages.drain(..).zip(ranked).collect();
        for results in ranked.chunk_by_mut(|(one, _), (next, _)| one.role == Role::Tool && next.role == Role::Tool) {
            results.sort_by_key(|&(_, place)| place);
        }
        self.messages.extend(ranked.into_iter().map(|(message, _)| message));
        Ok(())
    }

    /// Joins the system messages that open the conversation, since templates take only one. With `by_name`, the joining
    /// ends at a message of another `name`.
    pub fn merge_system_messages(&mut self, by_name: bool) {
        let Some(first) = self.messages.first().filter(|first| first.role == Role::System) else { return };
        let joins = |next: &&Message| {
            next.role == Role::System && (!by_name || next.details.get("name") == first.details.get("name"))
        };
        let count = self.messages.iter().take_while(joins).count();
        for next in Vec::from_iter(self.messages.drain(1..count)) {
            self.messages[0].content.extend(["\n\n", &next.content]);
            self.messages[0].details.extend(next.details);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: Option<String>,
    pub calls: Vec<Call>,
    /// Its other fields, such as `name` and `tool_call_id`, which the template gets as they are.
    pub details: Map<String, Value>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning: None, calls: Vec::new(), details: Map::new() }
    }
}

/// A call in an earlier message.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub id: Option<String>,
    pub name: String,
    pub arguments: Map<String, Value>,
}

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// `{"type": "function", "function": {...}}`, the form that templates take, in the client's own order of keys.
    pub definition: Value,
}

impl Tool {
    pub fn is_strict(&self) -> bool {
        self.definition["function"]["strict"] == true
    }

    /// The schema that the arguments must fit if the tool is strict. One that declares no parameters takes none.
    pub(super) fn strict_parameters(&self) -> Result<Value> {
        let declared = Some(&self.definition["function"]["parameters"]).filter(|schema| schema.is_object());
        let mut schema = declared.map_or(Ok(json!({"additionalProperties": false})), normalised)?;
        schema["type"] = "object".into();
        Ok(schema)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}
