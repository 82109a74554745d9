//! Measurements other than requests: parity probes, needles, kernels and raw matmuls.

use serde::{Deserialize, Serialize};

/// One prompt's answers in this boot against those in the baseline's first probed boot. In a later boot of the
/// baseline itself, it gives the floor. Every KL is `KL(reference || this)`, in nats.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Probe {
    pub reference_boot: usize,
    /// Both boots ran every expert on the card. Otherwise a server with an expert cache used its CPU's share.
    pub all_on_card: bool,
    /// Names the prompt; the same in every arm.
    pub prompt: u32,
    pub prompt_tokens: Option<u32>,
    /// Set when the prompt has a cell's own length.
    pub cell: Option<String>,
    /// The prompt includes a picture.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub picture: bool,
    /// Whether the two boots read it by different routes or in different chunks; `None` if a server does not say.
    pub path_differs: Option<bool>,
    /// Why the prompt has no KL. It is left out and counted.
    pub left_out: Option<String>,
    /// This boot's request failed, which a server that merely has no logprobs does not count as.
    pub failed: bool,
    /// This boot's odds are not finite, and the reference's are.
    pub not_finite: bool,
    pub coverage: Option<Coverage>,
    pub first_token_kl: Option<f64>,
    pub same_first_token: Option<bool>,
    /// Teacher-forced positions at the end of the prompt.
    pub forced: Option<Forced>,
    /// The tokens that follow the prompt, each in a decode step.
    pub decoded: Option<Forced>,
    pub greedy: Option<Greedy>,
}

impl Probe {
    /// The place of a probe's [`super::Event::Failure`].
    pub const PLACE: &str = "parity probe";
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Coverage {
    Vocabulary,
    /// The tokens that both top lists hold, and one bucket for the rest: a lower bound. `mass` is the reference's
    /// probability on those tokens.
    TopK {
        tokens: u32,
        mass: f64,
    },
}

/// Teacher-forced positions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Forced {
    /// The KL at each position.
    pub kl: Vec<f64>,
    /// Positions with the same most likely token.
    pub same_top: u32,
}

/// The greedy continuation of the prompt. Hashes are the first 16 hex digits of a SHA-256.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Greedy {
    pub tokens: Option<u32>,
    pub hash: String,
    pub reference_hash: String,
    /// From 0; `None` if the texts are equal, or if a server does not show its tokens.
    pub first_difference: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Needle {
    pub tokens: u32,
    pub depth_pct: u32,
    pub code: String,
    /// `None` if the request failed.
    pub found: Option<bool>,
    pub answer: Option<String>,
    pub error: Option<String>,
}

/// One stage of a profile.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StageTime {
    /// `prompt` or `decode`.
    pub phase: String,
    pub stage: String,
    /// Milliseconds for the whole prompt, or for the mean decode step.
    pub ms: f64,
}

/// One expert layer in Flash-Next's shape, in one run of one build.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KernelTiming {
    /// Gate and up over down, such as `IQ3_S/IQ4_NL`.
    pub formats: String,
    pub tokens: u32,
    /// Each timed repeat.
    pub ms: Vec<f64>,
    pub output_hash: Option<String>,
    /// The root mean square of the difference from the reference, over that of the reference.
    pub relative_error: Option<f64>,
    /// Why it did not run, or why its output is wrong.
    pub error: Option<String>,
}

/// A matmul of `tokens` x `inputs` by `inputs` x `outputs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MatmulTiming {
    pub name: String,
    pub tokens: u32,
    pub inputs: u32,
    pub outputs: u32,
    /// The weights' format.
    pub input_type: String,
    /// `f32` or `f16`.
    pub output_type: String,
    /// The median time.
    pub ms: Option<f64>,
    /// As in [`KernelTiming`], against the CPU.
    pub relative_error: Option<f64>,
    pub error: Option<String>,
}
