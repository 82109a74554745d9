//! What the harness says to a model, around the passages.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Script {
    pub questions: Vec<String>,
    /// Ends a long prompt.
    pub summarise: String,
    /// Holds `{code}`.
    pub needle: String,
    pub needle_question: String,
    /// Follows a picture.
    pub picture_question: String,
    pub agent: AgentScript,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AgentScript {
    pub system: String,
    pub opening: String,
    /// One ends each turn.
    pub requests: Vec<String>,
    pub tools: Vec<ToolText>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ToolText {
    pub name: String,
    pub description: String,
    /// Required strings, with their descriptions.
    pub parameters: BTreeMap<String, String>,
}

pub fn script() -> &'static Script {
    static SCRIPT: LazyLock<Script> =
        LazyLock::new(|| toml::from_str(include_str!("../text/script.toml")).expect("the embedded script is tested"));
    &SCRIPT
}
