//! A checked chat, before any template.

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
    /// `{"type": "function", "function": {...}}`, as the client sent it.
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
