//! The forms in which models write tool calls.

use serde_json::{Value, json};

use super::conversation::{Call, Tool};
use super::template::spaced_json;

/// Templates write earlier calls' values in Python's spelling, and models copy it.
pub const PYTHON_WORDS: [(&str, Value); 3] =
    [("None", Value::Null), ("True", Value::Bool(true)), ("False", Value::Bool(false))];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallForm {
    /// One marker, then a JSON list of calls: granite.
    JsonList,
    /// A JSON object between markers for each call: Qwen3.
    Json,
    /// `<function=NAME>` with `<parameter=KEY>` elements: Qwen3.5 and later.
    Xml,
}

impl CallForm {
    /// The form that a template teaches, if it is one of ours.
    pub fn of_template(source: &str) -> Option<Self> {
        let forms = [("<function=", Self::Xml), ("<|tool_call|>", Self::JsonList), ("<tool_call>", Self::Json)];
        forms.into_iter().find(|(sign, _)| source.contains(sign) && source.contains("tools")).map(|(_, form)| form)
    }

    /// The start of a reply that can only go on as a call, to `name` if one is given.
    pub fn opening(self, name: Option<&str>) -> String {
        let json = match name {
            Some(name) => format!(r#"{{"name": {}, "arguments":"#, Value::from(name)),
            None => r#"{"name": ""#.into(),
        };
        match (self, name) {
            (Self::JsonList, _) => format!("<tool_call>[{json}"),
            (Self::Json, _) => format!("<tool_call>\n{json}"),
            (Self::Xml, Some(name)) => format!("<tool_call>\n<function={name}>\n"),
            (Self::Xml, None) => "<tool_call>\n<function=".into(),
        }
    }

    /// Earlier calls as text, for a template that would leave them out.
    pub fn write(self, calls: &[Call]) -> String {
        let objects = calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments}));
        if self == Self::JsonList {
            return format!("<tool_call>{}", spaced_json(&objects.collect()));
        }
        Vec::from_iter(objects.map(|call| format!("<tool_call>\n{}\n</tool_call>", spaced_json(&call)))).join("\n")
    }
}

/// Teaches [`CallForm::Json`] to a model whose template has no form of ours.
pub fn tool_instructions(tools: &[Tool]) -> String {
    let definitions: Vec<String> = tools.iter().map(|tool| spaced_json(&tool.definition)).collect();
    format!(
        "You can use these tools:\n<tools>\n{}\n</tools>\nTo use one, reply in this form, and wait for its result:\n\
         <tool_call>\n{{\"name\": \"the tool's name\", \"arguments\": {{\"a parameter\": \"its value\"}}}}\n</tool_call>",
        definitions.join("\n")
    )
}
