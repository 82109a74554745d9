//! The forms in which models write tool calls.

use serde_json::Value;

use super::markers::{CALL_CLOSE, CALL_OPEN};
use super::provenance::Provenance;
use super::template::spaced_json;

pub const PARAMETER_CLOSE: &str = "</parameter>";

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

    /// Earlier calls as text, for a template that would leave them out. Each has a `name` and `arguments`.
    pub fn write(self, calls: impl Iterator<Item = Value>, provenance: &Provenance) -> String {
        let [open, close] = [CALL_OPEN, CALL_CLOSE].map(|marker| provenance.trusted(marker));
        if self == Self::JsonList {
            return open + &spaced_json(&calls.collect());
        }
        Vec::from_iter(calls.map(|call| format!("{open}\n{}\n{close}", spaced_json(&call)))).join("\n")
    }
}

/// Teaches [`CallForm::Json`] to a model whose template has no form of ours.
pub fn tool_instructions(definitions: &[Value], provenance: &Provenance) -> String {
    let before = provenance.trusted("You can use these tools:\n<tools>\n");
    let after = provenance.trusted(
        "\n</tools>\nTo use one, reply in this form, and wait for its result:\n\
         <tool_call>\n{\"name\": \"the tool's name\", \"arguments\": {\"a parameter\": \"its value\"}}\n</tool_call>",
    );
    before + &Vec::from_iter(definitions.iter().map(spaced_json)).join("\n") + &after
}
