//! The architectures that Strata runs, a file each. Only [`Architecture::find`] tests an architecture's name.

use anyhow::{Context, Result, anyhow};

use super::config::Config;
use super::keys::Keys;
use super::transformers::Dialect;
use crate::weights::{ARCHITECTURE_KEY, Metadata, Weights};

/// Declares each module, and lists its `ARCHITECTURE`.
macro_rules! architectures {
    ($($module:ident,)*) => {
        $(mod $module;)*
        static ARCHITECTURES: &[Architecture] = &[$($module::ARCHITECTURE),*];
    };
}

architectures! {
    llama,
    granitemoe,
    qwen3,
    qwen3moe,
    qwen35,
    qwen35moe,
    qwen4exp,
}

/// All that sets one architecture apart from the others.
pub struct Architecture {
    /// The value of `general.architecture` in a GGUF file, and the prefix of its other keys.
    pub name: &'static str,
    /// Reads a GGUF file's keys, and says which blocks the model is made of.
    pub(super) config: fn(&Keys) -> Result<Config>,
    pub(super) transformers: Dialect,
}

impl Architecture {
    pub fn names() -> impl Iterator<Item = &'static str> {
        ARCHITECTURES.iter().map(|architecture| architecture.name)
    }

    pub fn from_name(name: &str) -> Result<&'static Architecture> {
        Architecture::find(name, |architecture| architecture.name)
    }

    pub(super) fn from_model_type(model_type: &str) -> Result<&'static Architecture> {
        let model_type = model_type.strip_suffix("_text").unwrap_or(model_type);
        Architecture::find(model_type, |architecture| architecture.transformers.model_type)
    }

    fn find(name: &str, spelling: fn(&Architecture) -> &'static str) -> Result<&'static Architecture> {
        ARCHITECTURES.iter().find(|architecture| spelling(architecture) == name).ok_or_else(|| {
            let known: Vec<_> = ARCHITECTURES.iter().map(spelling).collect();
            anyhow!("unknown architecture {name:?}; Strata runs {}", known.join(", "))
        })
    }
}

/// Reads and checks a model's dimensions and blocks from its metadata.
pub fn read_config(metadata: &Metadata) -> Result<Config> {
    let architecture = Architecture::from_name(metadata.require(ARCHITECTURE_KEY)?)?;
    (architecture.config)(&Keys { metadata, architecture: architecture.name })
}

/// As [`read_config`], with the file's path in an error.
pub fn config_of(weights: &Weights) -> Result<Config> {
    read_config(weights.metadata()).with_context(|| weights.path().display().to_string())
}
