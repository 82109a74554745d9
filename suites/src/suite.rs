//! Suites and named arms, from their TOML.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, de};

use crate::Length;

const MOST_REPLY_TOKENS: u32 = 32_768;
const MOST_PROMPTS: usize = 1000;

/// In pixels. A square of this side is the most that the engine reads unscaled.
pub const MOST_PICTURE_SIDE: u32 = 4096;

/// The cells that the harness names itself. `image` is not among them: a suite may have a cell of its own by that name.
const RESERVED_NAMES: [&str; 8] = ["chat", "agent", "clients", "rate", "replay", "none", "layout", "parity"];

/// What is wrong with a suite, on one line.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// A section that is left out is a cell that does not run. A key that is left out has the default suite's value.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Suite {
    pub name: Option<String>,
    #[serde(default)]
    pub think: bool,
    /// Without it, replies are greedy.
    pub sampling: Option<Sampling>,
    pub chat: Option<Chat>,
    pub prompts: Option<Prompts>,
    pub agent: Option<Agent>,
    pub image: Option<Image>,
    #[serde(default, rename = "cell")]
    pub cells: Vec<OwnCell>,
    pub depth: Option<Depth>,
    /// Shapes the cells that `--clients` and `--rate` add.
    #[serde(default)]
    pub clients: Clients,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Chat {
    #[serde(deserialize_with = "within::<_, 1, 8>")]
    pub questions: u32,
    #[serde(deserialize_with = "within::<_, 1, MOST_REPLY_TOKENS>")]
    pub max_tokens: u32,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prompts {
    pub lengths: Vec<Length>,
    #[serde(deserialize_with = "within::<_, 1, MOST_REPLY_TOKENS>")]
    pub max_tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    #[serde(deserialize_with = "within::<_, 1, 100>")]
    pub turns: u32,
    #[serde(deserialize_with = "within::<_, 50, 20_000>")]
    pub words: u32,
    #[serde(deserialize_with = "within::<_, 0, 4>")]
    pub tools: u32,
    #[serde(deserialize_with = "within::<_, 1, MOST_REPLY_TOKENS>")]
    pub max_tokens: u32,
}

/// Requests that each have one drawn picture, of a size in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Image {
    #[serde(deserialize_with = "within::<_, 1, 100>")]
    pub pictures: u32,
    #[serde(deserialize_with = "within::<_, 32, MOST_PICTURE_SIDE>")]
    pub width: u32,
    #[serde(deserialize_with = "within::<_, 32, MOST_PICTURE_SIDE>")]
    pub height: u32,
    #[serde(deserialize_with = "within::<_, 1, MOST_REPLY_TOKENS>")]
    pub max_tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Clients {
    #[serde(deserialize_with = "within::<_, 1, MOST_REPLY_TOKENS>")]
    pub max_tokens: u32,
}

/// A cell of the suite's own prompts.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OwnCell {
    #[serde(deserialize_with = "cell_name")]
    pub name: String,
    #[serde(deserialize_with = "prompts")]
    pub prompts: Vec<String>,
    #[serde(default = "long_reply")]
    #[serde(deserialize_with = "within::<_, 1, MOST_REPLY_TOKENS>")]
    pub max_tokens: u32,
}

/// A prompt of `tokens` on top of a conversation that the server has cached, for each of the `cached` lengths.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Depth {
    pub cached: Vec<Length>,
    pub tokens: Length,
    #[serde(deserialize_with = "within::<_, 1, MOST_REPLY_TOKENS>")]
    pub max_tokens: u32,
}

/// The request's parameters of the same names. One that is left out is the server's to choose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sampling {
    #[serde(deserialize_with = "between::<_, 0, 100>", skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    #[serde(deserialize_with = "between::<_, 0, 1>", skip_serializing_if = "Option::is_none")]
    pub top_p: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_k: Option<u32>,
    #[serde(deserialize_with = "between::<_, 0, 1>", skip_serializing_if = "Option::is_none")]
    pub min_p: Option<f64>,
    #[serde(deserialize_with = "between::<_, -2, 2>", skip_serializing_if = "Option::is_none")]
    pub presence_penalty: Option<f64>,
}

/// A whole number, which may be written as a length: `"2k"`.
fn within<'de, D: Deserializer<'de>, const LEAST: u32, const MOST: u32>(deserializer: D) -> Result<u32, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    let number = match &value {
        toml::Value::String(text) => text.parse().ok().map(|Length(number)| number),
        other => other.as_integer().and_then(|number| number.try_into().ok()),
    };
    let complaint = || de::Error::custom(format!("{value} is not a whole number from {LEAST} to {MOST}"));
    number.filter(|number| (LEAST..=MOST).contains(number)).ok_or_else(complaint)
}

fn between<'de, D: Deserializer<'de>, const LEAST: i32, const MOST: i32>(from: D) -> Result<Option<f64>, D::Error> {
    match f64::deserialize(from)? {
        number if (f64::from(LEAST)..=f64::from(MOST)).contains(&number) => Ok(Some(number)),
        number => Err(de::Error::custom(format!("{number} is not a number from {LEAST} to {MOST}"))),
    }
}

fn cell_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let name = String::deserialize(deserializer)?;
    let is_word = name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.len() <= 32
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    let is_reserved = RESERVED_NAMES.iter().any(|reserved| reserved.eq_ignore_ascii_case(&name))
        || name.starts_with("clients-")
        || name.starts_with("rate-");
    match (is_word, is_reserved) {
        (true, false) => Ok(name),
        (true, true) => Err(de::Error::custom(format!("`{name}` names a built-in cell"))),
        (false, _) => Err(de::Error::custom("a cell's name is a letter, then up to 31 letters, digits, - and _")),
    }
}

fn prompts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let prompts = Vec::<String>::deserialize(deserializer)?;
    if !(1..=MOST_PROMPTS).contains(&prompts.len()) || prompts.iter().any(|prompt| prompt.trim().is_empty()) {
        return Err(de::Error::custom(format!("a cell has 1 to {MOST_PROMPTS} prompts, and none is empty")));
    }
    Ok(prompts)
}

fn long_reply() -> u32 {
    512
}

impl Default for Depth {
    fn default() -> Self {
        Self { cached: vec![Length(16_384)], tokens: Length(2048), max_tokens: long_reply() }
    }
}

impl Default for Chat {
    fn default() -> Self {
        Self { questions: 3, max_tokens: 100 }
    }
}

impl Default for Prompts {
    fn default() -> Self {
        Self { lengths: vec![Length(4096), Length(16384)], max_tokens: 256 }
    }
}

impl Default for Agent {
    fn default() -> Self {
        Self { turns: 5, words: 1500, tools: 4, max_tokens: 64 }
    }
}

impl Default for Image {
    fn default() -> Self {
        Self { pictures: 3, width: 640, height: 480, max_tokens: 64 }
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

    pub fn built_in(name: &str) -> Option<Self> {
        match name {
            "default" => Some(Self::standard()),
            "long" => Some(Self::long()),
            "quick" => Some(Self::quick()),
            "real" => Some(Self::embedded(include_str!("../real.toml"))),
            _ => None,
        }
    }

    fn embedded(text: &str) -> Self {
        Self::parse(text).expect("the embedded suites are tested")
    }

    pub fn parse(text: &str) -> Result<Self, Error> {
        toml::from_str(text).map_err(|error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
            let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
            Error(format!("line {line}: {}", error.message().trim().replace('\n', "; ")))
        })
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
        assert_eq!(Suite::built_in("real").unwrap().cells.iter().map(|cell| cell.max_tokens).sum::<u32>(), 2 * 512);
        // The limits of `questions` and `tools`.
        assert_eq!((crate::script().questions.len(), crate::script().agent.tools.len()), (8, 4));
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
        assert_eq!(fault("[agent]\nturns = 0"), "line 2: 0 is not a whole number from 1 to 100");
        assert_eq!(fault("[image]\nwidth = 31"), "line 2: 31 is not a whole number from 32 to 4096");
        assert_eq!(fault("[sampling]\n\ntop_p = nan"), "line 3: NaN is not a number from 0 to 1");
        assert_eq!(fault("[[cell]]\nname = 'chat'\nprompts = ['Hi']"), "line 2: `chat` names a built-in cell");
        assert!(fault("[[cell]]\nname = 'mine'\nprompts = []").starts_with("line 3: a cell has 1 to"));
    }
}
