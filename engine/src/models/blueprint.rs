//! Builds the network that a model's config describes, block by block.

use anyhow::Result;
use strata_kernels::network::{Embed, Network, Op, Output, Project};

use super::architectures::config_of;
use super::builder::Builder;
use super::config::Layer;
use super::draft::DraftWeights;
use super::facts::Facts;
use super::ngram_table::NgramTable;
use super::vision::Vision;
use crate::weights::Weights;

/// A model that is checked and ready to load. Making one reads no matrix.
pub struct Blueprint {
    pub network: Network,
    pub ngram_table: Option<NgramTable>,
    pub facts: Facts,
    pub vision: Option<Vision>,
}

impl Blueprint {
    pub fn new(weights: &Weights) -> Result<Blueprint> {
        Blueprint::with_draft(weights, None)
    }

    pub fn with_draft(weights: &Weights, draft: Option<&DraftWeights>) -> Result<Blueprint> {
        let config = &config_of(weights)?;
        let mut builder = Builder::new(weights, config);
        let residual = builder.residual();
        let vocabulary = weights.tensor("token_embd.weight").map_or(1, |table| table.rows());
        let table = builder.matrix("token_embd", vocabulary, config.width)?;
        let embed = Embed { table: table.clone(), scale: config.embedding_scale, output: residual };
        builder.push(Op::Embed(embed.clone()));

        let rope = builder.rope()?;
        let mut ngram_table = None;
        for (index, layer) in config.layers.iter().enumerate() {
            builder.enter_layer(Some(index));
            if let Some(ngram) = config.ngram.as_ref().filter(|ngram| ngram.layer == index) {
                ngram_table = Some(builder.ngram(ngram)?);
            }
            let (input, output) = builder.branch("attn_norm", "hc_attn")?;
            match layer {
                Layer::Attention(indexer) => builder.attention(input, output, &rope, *indexer)?,
                Layer::DeltaNet(net) => builder.delta_net(input, output, *net)?,
            }
            let (input, output) = builder.branch(config.feed_forward_norm, "hc_ffn")?;
            match config.experts {
                Some(experts) => builder.experts(input, output, experts)?,
                None => builder.feed_forward(input, output)?,
            }
        }
        let mut body = builder.take_ops();

        builder.enter_layer(None);
        let input = builder.final_input("output_hc")?;
        let matrix = if builder.has("output") { builder.matrix("output", vocabulary, config.width)? } else { table };
        let logits = builder.buffer("logits", vocabulary);
        let output = Output::Store { buffer: logits, scale: config.logit_scale.recip() };
        let to_logits = Project { input, matmuls: vec![(matrix, output)] };
        builder.push(Op::Project(to_logits.clone()));
        let head = builder.take_ops();

        let draft = draft.map(|draft| builder.draft_block(draft, embed, &rope, to_logits, &mut body)).transpose()?;
        let facts = Facts { has_draft_block: draft.is_some(), ..Facts::of(weights, config, vocabulary) };
        let network = Network { widths: builder.finish()?, body, head, residual, logits, draft, encoder: None };
        Ok(Blueprint { network, ngram_table, facts, vision: None })
    }

    pub fn seeing(mut self, vision: Vision) -> Blueprint {
        self.network.encoder = Some(vision.encoder.clone());
        Blueprint { vision: Some(vision), ..self }
    }
}
