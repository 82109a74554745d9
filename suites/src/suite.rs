//! Suites and named arms, from their TOML.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::Deserialize;

use crate::{Length, script};

/// What is wrong with a suite, on one line.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// A section that is left out is a cell that does not run. A key that is left out has the default suite's value.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Suite {
    pub name: Option<String>,
    pub chat: Option<Chat>,
    pub prompts: Option<Prompts>,
    pub agent: Option<Agent>,
    /// Shapes the cell that `--clients` adds.
    #[serde(default)]
    pub clients: Clients,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Chat {
    pub questions: u32,
    pub max_tokens: u32,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prompts {
    pub lengths: Vec<Length>,
    pub max_tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    pub turns: u32,
    pub words: u32,
    pub tools: u32,
    pub max_tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Clients {
    pub max_tokens: u32,
}

impl Default for Chat {
    fn default() -> Self {
        Self { questions: 3, max_tokens: 100 }
    }
}

impl Default for Prompts {
    fn default() -> Self {
        Self { lengths: vec![Length(4096), Length(16384)], max_tokens: 24 }
    }
}

impl Default for Agent {
    fn default() -> Self {
        Self { turns: 5, words: 1500, tools: 4, max_tokens: 64 }
    }
}

impl Default for Clients {
    fn default() -> Self {
        Self { max_tokens: 128 }
    }
}

impl Suite {
    pub fn standard() -> Self {
        Self::embedded(include_str!("../default.toml"))
    }

    pub fn long() -> Self {
        Self::embedded(include_str!("../long.toml"))
    }

    pub fn quick() -> Self {
        Self::embedded(include_str!("../quick.toml"))
    }

    fn embedded(text: &str) -> Self {
        Self::parse(text).expect("the embedded suites are tested")
    }

    pub fn parse(text: &str) -> Result<Self, Error> {
        let suite: Self = toml::from_str(text).map_err(|error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
            let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
            Error(format!("line {line}: {}", error.message().trim().replace('\n', "; ")))
        })?;
        suite.check_limits()?;
        Ok(suite)
    }

    fn check_limits(&self) -> Result<(), Error> {
        const REPLY: RangeInclusive<u32> = 1..=32_768;
        let (chat, agent) = (self.chat.unwrap_or_default(), self.agent.unwrap_or_default());
        let limits = [
            ("chat.questions", chat.questions, 1..=script().questions.len() as u32),
            ("chat.max_tokens", chat.max_tokens, REPLY),
            ("prompts.max_tokens", self.prompts.clone().unwrap_or_default().max_tokens, REPLY),
            ("agent.turns", agent.turns, 1..=100),
            ("agent.words", agent.words, 50..=20_000),
            ("agent.tools", agent.tools, 0..=script().agent.tools.len() as u32),
            ("agent.max_tokens", agent.max_tokens, REPLY),
            ("clients.max_tokens", self.clients.max_tokens, REPLY),
        ];
        match limits.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((key, value, range)) => {
                Err(Error(format!("{key} is {value}, but must be from {} to {}", range.start(), range.end())))
            }
            None => Ok(()),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NamedArm {
    pub about: String,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
}

/// The arms that `--arms` can name.
pub fn named_arms() -> BTreeMap<String, NamedArm> {
    toml::from_str(include_str!("../arms.toml")).expect("the embedded arms are tested")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn embedded_files_have_the_documented_shape() {
        let lengths = |suite: Suite| suite.prompts.unwrap().lengths.iter().map(|length| length.0).collect::<Vec<_>>();
        assert_eq!(lengths(Suite::long()), [4096, 16384, 32768]);
        assert_eq!(lengths(Suite::quick()), [256, 1024]);
        assert_eq!(named_arms()["f16"].env["STRATA_HIP_PROMPT_F16"], "1");
    }

    #[test]
    fn missing_keys_take_the_default_suites_values() {
        assert_eq!(Suite::parse("name = 'default'\n[chat]\n[prompts]\n[agent]").unwrap(), Suite::standard());
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let saved = format!("\u{feff}{}", include_str!("../long.toml").replace('\n', "\r\n").replace("4K", "4k"));
        assert_eq!(Suite::parse(&saved).unwrap(), Suite::long());
    }

    #[test]
    fn faults_are_named_on_one_line() {
        let fault = |text| Suite::parse(text).unwrap_err().to_string();
        assert!(fault("[chat]\n\nquestoins = 3").starts_with("line 3: unknown field `questoins`"));
        assert!(fault("[prompts]\nlengths = [0]").starts_with("line 2: `0` is not a length"));
        assert_eq!(fault("[agent]\nturns = 0"), "agent.turns is 0, but must be from 1 to 100");
    }
}
