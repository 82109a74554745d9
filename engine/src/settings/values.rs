//! The values of flags, and their spellings.

use std::fmt;
use std::str::FromStr;

use strata_kernels::backend::{KvType, PrefillPath};
use strata_kernels::gpu::{Activations, Tiers};

use super::MAX_CONTEXT;

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BackendChoice {
    #[default]
    Auto,
    Cpu,
    Cuda,
    Hip,
    // The slow all-f32 oracle, for tests.
    #[value(hide = true)]
    Reference,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kernels {
    #[default]
    Auto,
    Matrix,
    Turing,
    Portable,
}

impl Kernels {
    pub fn tiers(self) -> Tiers {
        match self {
            Kernels::Auto => Tiers::All,
            Kernels::Matrix => Tiers::UpToMatrix,
            Kernels::Turing => Tiers::UpToTuring,
            Kernels::Portable => Tiers::Portable,
        }
    }
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PromptActivations {
    #[default]
    Auto,
    Int8,
    F16,
}

impl PromptActivations {
    pub fn chosen(self) -> Option<Activations> {
        match self {
            PromptActivations::Auto => None,
            PromptActivations::Int8 => Some(Activations::Int8),
            PromptActivations::F16 => Some(Activations::F16),
        }
    }
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HyperConnections {
    #[default]
    Int8,
    File,
}

/// The aliases are the values of `STRATA_HIP_PROMPT_F16`.
#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PromptGemm {
    #[default]
    #[value(alias = "0")]
    F32,
    #[value(alias = "1")]
    F16,
}

impl PromptGemm {
    pub fn of(prefill_path: PrefillPath) -> Self {
        if prefill_path.f16_products { Self::F16 } else { Self::F32 }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
        }
    }
}

/// The size of the largest prompt chunk, in tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefill {
    /// The memory plan chooses, up to `cap` if there is one.
    Auto {
        cap: Option<usize>,
    },
    Pinned(usize),
}

impl FromStr for Prefill {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let tokens = |digits: &str| {
            let count = digits.parse().ok().filter(|count| (1..=MAX_CONTEXT).contains(count));
            count.ok_or_else(|| format!("expected auto, auto:N or N, with N from 1 to {MAX_CONTEXT}"))
        };
        match text.strip_prefix("auto:") {
            Some(cap) => Ok(Self::Auto { cap: Some(tokens(cap)?) }),
            None if text == "auto" => Ok(Self::Auto { cap: None }),
            None => tokens(text).map(Self::Pinned),
        }
    }
}

impl fmt::Display for Prefill {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto { cap: None } => write!(out, "auto"),
            Self::Auto { cap: Some(cap) } => write!(out, "auto:{cap}"),
            Self::Pinned(tokens) => write!(out, "{tokens}"),
        }
    }
}

/// The cards that `--gpu` names, in the order of their layers. Empty for `auto`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gpus(pub Vec<usize>);

impl FromStr for Gpus {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let indices = text.split(',').filter(|_| text != "auto").map(|index| index.trim().parse().ok());
        let indices = indices.collect::<Option<Vec<usize>>>().filter(|indices| indices.len() <= 16);
        indices.map(Gpus).ok_or("expected auto, or up to 16 cards counted from 0, such as 0,1")
    }
}

/// The share of a step's missing experts that the CPU takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CpuShare {
    /// The share follows from the rates of the CPU and the link, measured at load.
    Auto,
    Fixed(f32),
}

impl CpuShare {
    pub fn fixed(self) -> Option<f32> {
        if let Self::Fixed(share) = self { Some(share) } else { None }
    }
}

impl FromStr for CpuShare {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let fixed = || text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).map(Self::Fixed);
        if text == "auto" { Ok(Self::Auto) } else { fixed().ok_or("expected auto, or a share from 0 to 1") }
    }
}

impl fmt::Display for CpuShare {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => write!(out, "auto"),
            Self::Fixed(share) => write!(out, "{share}"),
        }
    }
}

pub(super) fn switch(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "1" | "true" => Ok(true),
        "off" | "0" | "false" => Ok(false),
        _ => Err("expected on or off, from the flag or its environment variable"),
    }
}

pub(super) fn kv_type(text: &str) -> Result<KvType, &'static str> {
    match text {
        "f16" => Ok(KvType::F16),
        "int8" => Ok(KvType::Int8),
        _ => Err("expected f16 or int8"),
    }
}
