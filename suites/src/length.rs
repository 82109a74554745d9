//! A number of tokens, as people write it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, de};

/// The longest prompt that the harness builds.
pub const MAX_TOKENS: u32 = 1 << 20;

/// Reads `4096`, `4K` and `4k` alike, and writes `4K`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Length(pub u32);

impl FromStr for Length {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (digits, unit) = text.strip_suffix(['K', 'k']).map_or((text, 1), |digits| (digits, 1024));
        let tokens = digits.trim_end().parse::<u32>().ok().and_then(|number| number.checked_mul(unit));
        match tokens {
            Some(tokens @ 1..=MAX_TOKENS) => Ok(Length(tokens)),
            _ => Err(format!("`{text}` is not a length from 1 to {} tokens, such as 4K or 22588", Length(MAX_TOKENS))),
        }
    }
}

impl fmt::Display for Length {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            tokens if tokens.is_multiple_of(1024) => write!(formatter, "{}K", tokens / 1024),
            tokens => write!(formatter, "{tokens}"),
        }
    }
}

impl<'de> Deserialize<'de> for Length {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => text.parse(),
            other => other.to_string().parse(),
        }
        .map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_length_agree() {
        for text in ["4096", "4K", "4k", " 4 K "] {
            assert_eq!(text.parse::<Length>().unwrap().to_string(), "4K");
        }
        assert_eq!("4095".parse::<Length>().unwrap().to_string(), "4095");
    }

    #[test]
    fn impossible_lengths_are_refused() {
        for text in ["0", "-1", "1.5K", "K", "", "1025K", "4194304K"] {
            assert!(text.parse::<Length>().is_err(), "{text}");
        }
    }
}
