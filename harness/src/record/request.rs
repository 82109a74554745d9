//! One request as it was observed, and the rates that follow from it.

use serde::{Deserialize, Serialize};

use super::Metric;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub cell: String,
    pub phase: Phase,
    /// Counts the cell's runs within the boot, from 0.
    pub repeat: u32,
    /// The chat question, the picture, the agent turn or the client, from 0.
    pub item: u32,
    /// The length asked for, in a prompt cell.
    pub target_tokens: Option<u32>,
    pub max_tokens: u32,
    /// The first 16 hex digits of the SHA-256 of the messages that were sent.
    pub prompt_hash: String,
    /// Why it failed. A failed request has no rates.
    pub error: Option<String>,
    /// Why a request that succeeded has no rates.
    pub excluded: Option<Exclusion>,
    /// By the harness's clock, from sending: the first piece of text, reasoning or tool call; the last; the end.
    pub ttft_s: Option<f64>,
    pub last_token_s: Option<f64>,
    pub total_s: Option<f64>,
    /// In a cell of arrivals: when it was due, in seconds from the round's start, and how long after that it was sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub due_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub late_s: Option<f64>,
    /// Events that carried a piece. An event may hold several tokens.
    pub pieces: u32,
    /// The milliseconds from each piece to the next, by the harness's clock.
    pub gaps_ms: Vec<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expert_cache: Option<ExpertTraffic>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<Images>,
    /// The whole prompt, reused or not.
    pub prompt_tokens: Option<u32>,
    pub reused_tokens: Option<u32>,
    pub generated_tokens: Option<u32>,
    pub finish_reason: Option<String>,
    pub timings: Option<Timings>,
    pub drafts_offered: Option<u32>,
    pub drafts_accepted: Option<u32>,
    /// Tokens in each chunk of the prompt.
    pub layout: Option<Vec<u32>>,
    /// The routes that the prompt took, such as `prompt_gemm=f16`, sorted.
    pub routes: Option<Vec<String>>,
    /// The first 16 hex digits of the SHA-256 of the reply's text.
    pub text_hash: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    WarmUp,
    #[default]
    Measured,
    /// Such a request is recorded as a [`super::Event::Profile`].
    Profile,
}

/// What a server with an expert cache says of one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ExpertTraffic {
    /// The share of the experts that decode found on the card.
    pub hit_rate: Option<f64>,
    /// The share of decode's missing experts that the CPU multiplied.
    pub cpu_share: Option<f64>,
    pub prompt_bytes_moved: Option<f64>,
    pub decode_bytes_moved: Option<f64>,
}

/// What our engine says of the images that it read for one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Images {
    pub count: u32,
    /// Those that were in no cache.
    pub encoded: u32,
    /// A part of the prompt's time.
    pub encode_ms: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exclusion {
    /// The prompt should have been cold, but the server reused more than the template, or did not encode its picture.
    Cached,
    /// The server counted a length that is not the cell's, as when it cuts a prompt silently.
    WrongLength,
    /// The prompt should have gone on from a cached conversation, but the server reused less than half of that.
    NotCached,
    /// The server answered without the prompt's picture.
    Unseen,
}

impl Exclusion {
    pub const ALL: [Self; 4] = [Self::WrongLength, Self::Cached, Self::NotCached, Self::Unseen];

    /// What the server did, as a clause.
    pub fn cause(self) -> &'static str {
        match self {
            Self::Cached => "had cached a prompt that should be cold",
            Self::WrongLength => "counted another length than the prompt has",
            Self::NotCached => "did not reuse the conversation that it had just read",
            Self::Unseen => "answered without reading the picture",
        }
    }
}

/// The server's own account, in llama.cpp's terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Timings {
    pub prompt_n: Option<f64>,
    pub prompt_ms: Option<f64>,
    pub prompt_per_second: Option<f64>,
    pub predicted_n: Option<f64>,
    pub predicted_ms: Option<f64>,
    pub predicted_per_second: Option<f64>,
    /// Set when Strata is compared with llama.cpp. Both time from the first token to the last, but some releases of
    /// llama.cpp count the first token in their rate, so both rates are worked out from the tokens after it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub rate_after_first: bool,
}

/// Whose times the rates come from. One experiment uses one: see [`super::Records::clock`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    Server,
    Harness,
}

/// Whether an error says that the model's output is not a number.
pub fn says_not_finite(error: &str) -> bool {
    error.contains("not finite") || error.contains("NaN")
}

impl Request {
    /// Whether it belongs in the speeds.
    pub fn counts(&self) -> bool {
        self.phase == Phase::Measured && self.error.is_none() && self.excluded.is_none()
    }

    /// Tokens of the prompt that the server had to read.
    pub fn read_tokens(&self) -> Option<u32> {
        Some(self.prompt_tokens?.saturating_sub(self.reused_tokens.unwrap_or(0)))
    }

    /// A positive, finite value, whether or not the request [counts](Self::counts). Totals and percentiles are of whole boots.
    pub fn value(&self, metric: Metric, clock: Clock) -> Option<f64> {
        let value = match metric {
            Metric::PromptTps => self.prompt_tps(clock),
            Metric::DecodeTps => self.decode_tps(clock),
            Metric::TotalTps | Metric::GapP99S => None,
            Metric::TtftS => self.since_due(self.ttft_s),
        };
        value.filter(|value| self.error.is_none() && value.is_finite() && *value > 0.0)
    }

    /// One of its times, counted from when it was due, so that a late start hides no wait.
    pub fn since_due(&self, seconds: Option<f64>) -> Option<f64> {
        Some(seconds? + self.late_s.unwrap_or(0.0))
    }

    pub fn gaps_s(&self) -> impl Iterator<Item = f64> {
        self.gaps_ms.iter().map(|ms| ms / 1e3)
    }

    fn prompt_tps(&self, clock: Clock) -> Option<f64> {
        match clock {
            Clock::Server => {
                let timings = self.timings?;
                timings.prompt_per_second.or_else(|| Some(1e3 * timings.prompt_n? / timings.prompt_ms?))
            }
            Clock::Harness => Some(f64::from(self.read_tokens()?) / self.ttft_s?),
        }
    }

    /// The first token comes from the prompt, so a reply of one token, or in one piece, has no rate.
    fn decode_tps(&self, clock: Clock) -> Option<f64> {
        let after_first = self.generated_tokens?.checked_sub(1).filter(|&tokens| tokens > 0)?;
        match clock {
            Clock::Server => {
                let timings = self.timings?;
                if timings.rate_after_first {
                    return Some(1e3 * (timings.predicted_n? - 1.0) / timings.predicted_ms?);
                }
                timings.predicted_per_second.or_else(|| Some(1e3 * timings.predicted_n? / timings.predicted_ms?))
            }
            Clock::Harness if self.pieces < 2 => None,
            Clock::Harness => Some(f64::from(after_first) / (self.last_token_s? - self.ttft_s?)),
        }
    }
}
