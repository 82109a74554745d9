//! A checked chat, in no protocol's words and before any template.

use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::Effort;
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
    /// `variables` win over it. Without either, the server's default holds, and then the template's.
    pub effort: Option<Effort>,
    /// The most tokens of reasoning in the reply, in place of the server's default. `usize::MAX` is no limit.
    pub reasoning_budget: Option<usize>,
    /// The reply is a turn of its own even after an assistant's message, which it would otherwise continue.
    pub new_turn: bool,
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
    /// In order. Only a user's message and a tool's have any.
    pub images: Vec<ImagePart>,
    pub reasoning: Option<String>,
    pub calls: Vec<Call>,
    /// Its other fields, such as `name` and `tool_call_id`, which the template gets as they are.
    pub details: Map<String, Value>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            images: Vec::new(),
            reasoning: None,
            calls: Vec::new(),
            details: Map::new(),
        }
    }

    /// Adds another's content and images.
    pub fn append(&mut self, separator: &str, more: Message) {
        self.content += separator;
        let start = self.content.len();
        self.images.extend(more.images.into_iter().map(|image| ImagePart { at: start + image.at, ..image }));
        self.content += &more.content;
    }

    /// The content before each image, and then that after the last.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let cuts = || self.images.iter().map(|image| image.at);
        [0].into_iter()
            .chain(cuts())
            .zip(cuts().chain([self.content.len()]))
            .map(|(start, end)| &self.content[start..end])
    }

    /// Asks `note` for each image in turn, and puts any text that it gives in the image's place.
    pub fn replace_images(&mut self, mut note: impl FnMut() -> Option<&'static str>) {
        if self.images.is_empty() {
            return;
        }
        let (mut content, mut kept) = (String::new(), Vec::new());
        for (text, image) in self.texts().zip(self.images.iter().map(Some).chain([None])) {
            content += text;
            match image.map(|image| (image, note())) {
                Some((_, Some(note))) => content += note,
                Some((image, None)) => kept.push(ImagePart { at: content.len(), ..image.clone() }),
                None => {}
            }
        }
        (self.content, self.images) = (content, kept);
    }
}

#[derive(Clone, Debug)]
pub struct ImagePart {
    /// The byte of its message's content before which it stands.
    pub at: usize,
    /// What the client calls it, such as `messages[2].content[0].image_url.url`.
    pub field: String,
    /// Or why the part has none.
    pub file: Result<Arc<[u8]>, &'static str>,
}

/// A call in an earlier message.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub id: Option<String>,
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl Call {
    /// `arguments` are an object or its JSON text. Anything else, such as text that was cut off, is kept under one key,
    /// since templates take only objects.
    pub fn new(id: Option<String>, name: String, mut arguments: Value) -> Self {
        // Some clients encode the text a second time.
        while let Some(decoded) = arguments.as_str().and_then(|text| serde_json::from_str(text).ok()) {
            arguments = decoded;
        }
        let arguments = match arguments {
            Value::Object(arguments) => arguments,
            Value::Null => Map::new(),
            Value::String(text) if text.trim().is_empty() => Map::new(),
            other => Map::from_iter([("arguments".into(), other)]),
        };
        Self { id, name, arguments }
    }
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
