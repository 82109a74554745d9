//! Models with random weights in the shapes of real ones. They cost an engine the same work, and answer nonsense.
//! Internal.

mod document;
mod encoder;
mod mixes;
mod shapes;
mod tensors;
mod vocabulary;

use std::path::Path;

use anyhow::{Result, ensure};

use crate::images::{END_NAME, PAD_NAME, START_NAME};
use crate::models::read_config;
use crate::weights::folder::has_extension;
use crate::weights::{MIX_KEY, Metadata, Recipe, SYNTHETIC_KEY, Store, Weights, gguf};
pub use document::Document;
use mixes::Mix;
use shapes::{EPSILON_KEY, Shape};
use tensors::Regions;

/// True in a file with natural routing.
const NATURAL_KEY: &str = "strata.natural_routing";
/// The norms' epsilon with natural routing. The slowest running mean is small until a text is long.
const NATURAL_EPSILON: f32 = 1e-9;

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Routing {
    /// Neighbouring tokens and those of one document share experts, as in the real Flash-Next; tiny shapes get skewed
    #[default]
    Natural,
    /// A few experts take most tokens, whatever the text
    Skewed,
    /// Every expert is as likely as any other
    Uniform,
}

#[derive(clap::Args, Clone, Debug)]
pub struct Synthesis {
    /// The shape: granite, smollm2, flash-next, qwen3.6-35b-a3b, qwen3.5-9b, qwen3-30b-a3b, qwen3-8b, or tiny- and an
    /// architecture, such as tiny-qwen4exp
    #[arg(long, short, value_name = "SHAPE", default_value = "granite")]
    pub model: String,

    /// One of the shape's published mixes, such as IQ3_S for flash-next, or any tensor type [default: the shape's usual]
    #[arg(long = "type", visible_alias = "mix", value_name = "TYPE")]
    pub mix: Option<String>,

    /// Layers to write [default: as many as the real model has]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024))]
    pub layers: Option<u32>,

    /// Tokens in the vocabulary [default: as many as the real model has]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(512..=300_000))]
    pub vocabulary: Option<u32>,

    /// How tokens spread over the experts
    #[arg(long, value_enum, default_value_t)]
    pub routing: Routing,

    /// The n-gram table gets 1/N of its real size
    #[arg(long, value_name = "N", default_value_t = Synthesis::TABLE_DIVISOR)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    pub table_divisor: u64,

    /// Stack matrices that share an input into one tensor, as llama.cpp's newest converter does
    #[arg(long)]
    pub merged: bool,

    /// Add a draft block, so that the file can also be given as --mtp; for flash-next and tiny-qwen4exp
    #[arg(long)]
    pub mtp: bool,

    /// Also write a vision encoder, as mmproj-NAME.gguf beside the file; for Flash-Next's and Qwen3.5's shapes
    #[arg(long)]
    pub mmproj: bool,

    /// The same seed gives the same file
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub seed: u64,
}

impl Synthesis {
    const TABLE_DIVISOR: u64 = 16;

    pub fn new(shape: &str) -> Synthesis {
        let table_divisor = Synthesis::TABLE_DIVISOR;
        Synthesis {
            model: shape.into(),
            mix: None,
            layers: None,
            vocabulary: None,
            routing: Routing::default(),
            table_divisor,
            merged: false,
            mtp: false,
            mmproj: false,
            seed: 1,
        }
    }

    /// Returns the written file's size in bytes. Random weights never replace real ones.
    pub fn write(&self, path: &Path) -> Result<u64> {
        let mmproj = self.mmproj.then(|| gguf::encoder_beside(path));
        for path in [path].into_iter().chain(mmproj.as_deref()) {
            ensure!(
                !(gguf::shards::is_real(path) || path.is_file() && has_extension(path, "safetensors")),
                "cannot write {}: it holds a model that synth did not write; delete it, or choose another output",
                path.display()
            );
        }
        let (metadata, tensors) = self.recipes()?;
        if let Some(mmproj) = mmproj {
            let (keys, tensors) =
                encoder::recipes(metadata.require("general.name")?, read_config(&metadata)?.width, self.seed);
            gguf::write(&mmproj, &keys, &tensors)?;
        }
        gguf::write(path, &metadata, &tensors)
    }

    /// Makes the model in memory, without a file.
    pub fn make(&self) -> Result<Weights> {
        Ok(self.in_memory(self.recipes()?))
    }

    fn in_memory(&self, (metadata, tensors): (Metadata, Vec<Recipe>)) -> Weights {
        let tensors = tensors.iter().map(|recipe| (recipe.name.clone(), recipe.make())).collect();
        Weights::new(&self.model, Path::new(&self.model), metadata, Store::in_memory(tensors))
    }

    /// The model's metadata and its tensors' recipes, before any matrix is drawn.
    pub fn recipes(&self) -> Result<(Metadata, Vec<Recipe>)> {
        self.recipes_for(Shape::find(&self.model)?)
    }

    fn recipes_for(&self, mut shape: Shape) -> Result<(Metadata, Vec<Recipe>)> {
        shape.vocabulary = self.vocabulary.unwrap_or(shape.vocabulary);
        let mix = Mix::find((shape.mixes)(), &shape.name, self.mix.as_deref())?;
        ensure!(
            shape.table_head_rows.is_none_or(|rows| rows >= self.table_divisor),
            "--table-divisor leaves the table no rows"
        );
        let mut metadata = shape.metadata(self.layers, self.table_divisor, self.mtp);
        let config = read_config(&metadata)?;
        let fits = !self.mtp || config.takes_draft_block;
        ensure!(fits, "--mtp needs the shape flash-next or tiny-qwen4exp, not {}", self.model);
        let has_axes = metadata.get::<Vec<u32>>(&shape.key("rope.dimension_sections"))?.is_some();
        ensure!(!self.mmproj || has_axes, "--mmproj needs a shape of Flash-Next or Qwen3.5, not {}", self.model);
        let last_tokens: &[&str] = if self.mmproj { &[START_NAME, END_NAME, PAD_NAME] } else { &[] };
        vocabulary::describe(shape.vocabulary as usize, last_tokens, shape.pre_tokenizer, &mut metadata);
        metadata.set("general.name", format!("{}, random weights", shape.name).as_str());
        metadata.set(SYNTHETIC_KEY, true);
        metadata.set(MIX_KEY, mix.name);
        let natural = Regions::of(&config).filter(|_| self.routing == Routing::Natural);
        if natural.is_some() {
            metadata.set(NATURAL_KEY, true);
            metadata.set(shape.key(EPSILON_KEY), NATURAL_EPSILON);
        }
        let tensors = tensors::list(self, &shape, &mix, &config, natural.as_ref());
        Ok((metadata, tensors))
    }
}

/// A tiny model of an architecture, in memory, for tests.
pub fn tiny(architecture: &str) -> Result<Weights> {
    Synthesis::new(&format!("tiny-{architecture}")).make()
}

#[cfg(test)]
mod tests;
