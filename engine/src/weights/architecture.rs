//! The architectures that Strata runs, and what sets each apart that no key records.

use anyhow::{Result, anyhow};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    Llama,
    GraniteMoe,
    Qwen3,
    Qwen3Moe,
    Qwen35,
    Qwen35Moe,
    Qwen4Exp,
}

use Architecture::*;

impl Architecture {
    pub const ALL: [Architecture; 7] = [Llama, GraniteMoe, Qwen3, Qwen3Moe, Qwen35, Qwen35Moe, Qwen4Exp];

    /// As `general.architecture` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Llama => "llama",
            GraniteMoe => "granitemoe",
            Qwen3 => "qwen3",
            Qwen3Moe => "qwen3moe",
            Qwen35 => "qwen35",
            Qwen35Moe => "qwen35moe",
            Qwen4Exp => "qwen4exp",
        }
    }

    /// As `model_type` in config.json spells it.
    fn model_type(self) -> &'static str {
        match self {
            Qwen3Moe => "qwen3_moe",
            Qwen35 => "qwen3_5",
            Qwen35Moe => "qwen3_5_moe",
            Qwen4Exp => "qwen4_exp",
            other => other.name(),
        }
    }

    pub fn from_name(name: &str) -> Result<Architecture> {
        Architecture::find(name, Architecture::name)
    }

    pub fn from_model_type(model_type: &str) -> Result<Architecture> {
        Architecture::find(model_type.strip_suffix("_text").unwrap_or(model_type), Architecture::model_type)
    }

    fn find(name: &str, spelling: fn(Architecture) -> &'static str) -> Result<Architecture> {
        let known = Architecture::ALL.map(spelling).join(", ");
        let found = Architecture::ALL.into_iter().find(|architecture| spelling(*architecture) == name);
        found.ok_or_else(|| anyhow!("unknown architecture {name:?}; Strata runs {known}"))
    }

    pub fn key(self, suffix: &str) -> String {
        format!("{}.{suffix}", self.name())
    }

    /// Most layers are delta nets, and attention has an output gate.
    pub fn is_hybrid(self) -> bool {
        matches!(self, Qwen35 | Qwen35Moe | Qwen4Exp)
    }

    /// Queries and keys are normed, the rope pairs the halves of a head, and a shared expert has a gate.
    pub fn is_qwen(self) -> bool {
        !matches!(self, Llama | GraniteMoe)
    }

    pub fn needs_experts(self) -> bool {
        matches!(self, GraniteMoe | Qwen3Moe | Qwen35Moe | Qwen4Exp)
    }

    /// The name of the norm before a layer's feed-forward block.
    pub fn feed_forward_norm(self) -> &'static str {
        if self.is_hybrid() { "post_attention_norm" } else { "ffn_norm" }
    }
}
