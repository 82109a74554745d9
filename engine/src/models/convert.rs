//! Writes opened weights as one GGUF file, in another format or with fewer layers.

use std::path::Path;

use anyhow::{Result, ensure};
use strata_kernels::quant::Format;

use super::architectures::config_of;
use super::config::Config;
use super::open::open_encoder;
use crate::weights::safetensors::SMALL_FILES;
use crate::weights::{FILE_TYPE_KEY, MIX_KEY, Metadata, NGRAM_TABLE, Recipe, Tensor, Value, Weights, gguf, layer_of};

#[derive(Clone, Copy, Debug, Default)]
pub struct Conversion {
    /// The format of the matrices, one of [`Format::ENCODABLE`]. Without it, matrices keep their formats.
    pub format: Option<Format>,
    /// Keep only the first layers.
    pub layers: Option<usize>,
}

/// Writes a checkpoint's vision encoder, if it has one, as an mmproj file. Its matrices keep their precision.
pub fn write_encoder(weights: &Weights, path: &Path) -> Result<Option<u64>> {
    let encoder = weights.path().is_dir().then(|| open_encoder(weights.path())).transpose()?.flatten();
    let Some(encoder) = encoder else { return Ok(None) };
    let mut metadata = encoder.metadata().clone();
    metadata.set("general.name", weights.metadata().require::<&str>("general.name")?);
    let recipe = |(name, tensor): (&str, &Tensor)| {
        // llama.cpp takes all others only in f32.
        let is_matrix = tensor.dims.len() == 2 && !name.contains("position");
        Recipe::recode(name.into(), tensor.clone(), if is_matrix { tensor.format } else { Format::F32 })
    };
    let tensors: Vec<_> = encoder.tensors().map(recipe).collect();
    gguf::write_if(path, &metadata, &tensors, || encoder.watch().vouch_for(Ok(()))).map(Some)
}

impl Conversion {
    /// Returns the size of the written file, in bytes.
    pub fn write(&self, weights: &Weights, path: &Path) -> Result<u64> {
        self.write_if(weights, path, || Ok(()))
    }

    /// As [`Conversion::write`], but only if `may_write` agrees, both before the work and after it.
    pub fn write_if(&self, weights: &Weights, path: &Path, may_write: impl Fn() -> Result<()>) -> Result<u64> {
        may_write()?;
        let is_source =
            |source: &Path| matches!((source.canonicalize(), path.canonicalize()), (Ok(a), Ok(b)) if a == b);
        let mapped = weights.files().iter().map(|(source, _)| source.clone());
        let overwrites = mapped.chain(SMALL_FILES.map(|name| weights.path().join(name))).any(|file| is_source(&file));
        ensure!(!overwrites, "{}: this is a file of the model itself; choose another output", path.display());
        let config = config_of(weights)?;
        let available = config.layers.len();
        ensure!(
            self.layers.is_none_or(|layers| (1..=available).contains(&layers)),
            "{}: --layers must be from 1 to the model's {available}",
            weights.path().display()
        );
        let (metadata, tensors) = (self.metadata(weights, &config), self.tensors(weights, &config));
        gguf::write_if(path, &metadata, &tensors, || weights.watch().vouch_for(may_write()))
    }

    fn drops_ngram_table(&self, config: &Config) -> bool {
        config.ngram.as_ref().zip(self.layers).is_some_and(|(ngram, layers)| ngram.layer >= layers)
    }

    fn metadata(&self, weights: &Weights, config: &Config) -> Metadata {
        let prefix = format!("{}.", config.architecture);
        let mut metadata = weights.metadata().clone();
        metadata.retain(|key, _| !key.starts_with("split.") && key != "general.alignment");
        metadata.set(
            "general.name",
            metadata.get("general.name").ok().flatten().unwrap_or(weights.name()).to_owned().as_str(),
        );
        if let Some(format) = self.format {
            metadata.set(FILE_TYPE_KEY, gguf::file_type(format));
            metadata.set("general.quantization_version", 2u32);
            metadata.set(MIX_KEY, format.name());
        }
        if let Some(layers) = self.layers {
            metadata.set(format!("{prefix}block_count"), layers as u32);
            metadata.retain(|key, value| match (key.strip_prefix(&prefix).unwrap_or(""), value) {
                ("attention.compress_ratios" | "attention.recurrent_layers", Value::Numbers(scalar, bytes)) => {
                    bytes.truncate(layers * scalar.bytes());
                    true
                }
                ("nextn_predict_layers", _) => false,
                (key, _) if key.starts_with("ple.") || key == "embedding_length_per_layer_input" => {
                    !self.drops_ngram_table(config)
                }
                _ => true,
            });
        }
        metadata
    }

    fn tensors(&self, weights: &Weights, config: &Config) -> Vec<Recipe> {
        let kept = |name: &str| match layer_of(name) {
            Some(layer) => self.layers.is_none_or(|layers| layer < layers),
            None => name != NGRAM_TABLE || !self.drops_ngram_table(config),
        };
        let mut tensors: Vec<_> = weights.tensors().filter(|(name, _)| kept(name)).flat_map(split_gate_up).collect();
        tensors.sort_by_key(|(name, _)| layer_of(name));
        let head = if weights.tensor("output.weight").is_some() { "output.weight" } else { "token_embd.weight" };
        let recode = |(name, tensor): (String, Tensor)| {
            let format = match self.format {
                _ if stays_f32(&name, &tensor.dims) => Format::F32,
                None => tensor.format,
                Some(wanted) if wanted.is_quantized() && stays_unquantized(&name) => tensor.format,
                Some(Format::Q4_0) if name == head => fitting(Format::Q8_0, tensor.columns()),
                Some(wanted) => fitting(wanted, tensor.columns()),
            };
            Recipe::recode(name, tensor, format)
        };
        tensors.into_iter().map(recode).collect()
    }
}

/// Vectors, convolutions and routers are small, and llama.cpp keeps them in F32 too.
fn stays_f32(name: &str, dims: &[usize]) -> bool {
    dims.len() == 1 || name.contains("conv1d") || name.contains("ffn_gate_inp")
}

/// Matrices that choose or gate, where rounding matters most and saves least.
fn stays_unquantized(name: &str) -> bool {
    ["indexer.", "_inject", "ssm_alpha", "ssm_beta"].iter().any(|part| name.contains(part))
}

/// The format `wanted` if a row of `columns` values is whole blocks of it; otherwise Q8_0, or at last F16.
pub(crate) fn fitting(wanted: Format, columns: usize) -> Format {
    [wanted, Format::Q8_0]
        .into_iter()
        .find(|format| columns.is_multiple_of(format.block_values()))
        .unwrap_or(Format::F16)
}

/// llama.cpp reads the experts' merged gate and up for some architectures only, so files get them apart.
fn split_gate_up((name, tensor): (&str, &Tensor)) -> Vec<(String, Tensor)> {
    match tensor.dims[..] {
        [columns, both, experts] if name.ends_with("ffn_gate_up_exps.weight") && both % 2 == 0 => {
            let half = |part: &str, first: usize| {
                let starts = (0..experts).map(|expert| expert * both + first);
                let mut half = tensor.gather_rows(starts.map(|start| start..start + both / 2));
                half.dims = vec![columns, both / 2, experts];
                (name.replace("gate_up", part), half)
            };
            vec![half("gate", 0), half("up", both / 2)]
        }
        _ => vec![(name.into(), tensor.clone())],
    }
}
