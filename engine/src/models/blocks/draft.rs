//! Flash-Next's block for multi-token prediction: one more layer, between the model's own embedding and head.

use anyhow::{Context, Result};
use strata_kernels::network::{DraftBlock, Embed, Join, Op, Project, Rope};

use crate::models::builder::Builder;
use crate::models::draft::DraftWeights;

impl<'a> Builder<'a> {
    /// Appends the block's first part to `body`.
    pub fn draft_block(
        &mut self,
        draft: &'a DraftWeights,
        embed: Embed,
        rope: &Rope,
        to_logits: Project,
        body: &mut Vec<Op>,
    ) -> Result<DraftBlock> {
        let (width, wide, source) = (self.config.width, self.config.residual_width(), self.residual());
        let model = self.enter_draft(draft);
        let embedding = self.buffer("mixed", width);
        self.push(Op::Embed(Embed { output: embedding, ..embed }));
        let join = Join {
            source,
            count: wide / width,
            norm: self.norm("nextn.hnorm", wide)?,
            embedding,
            embedding_norm: self.norm("nextn.enorm", width)?,
            matrix: self.matrix("nextn.eh_proj", width, 2 * width)?,
            streams: self.residual(),
        };
        self.push(Op::Join(join));

        // Some files call the block's attention dense though they hold its indexer, so the tensors decide.
        let indexer = self.config.indexer().filter(|_| self.has("indexer.q_proj"));
        let (input, output) = self.branch("attn_norm", "hc_attn")?;
        self.attention(input, output, rope, indexer)?;
        let (input, output) = self.branch(self.config.feed_forward_norm, "hc_ffn")?;
        self.experts(input, output, self.config.experts.context("a draft block needs a model with experts")?)?;
        let input = self.final_input("nextn.hc_head")?;
        self.push(Op::Project(Project { input, ..to_logits }));
        self.weights = model;

        let (first, mut ops) = (body.len(), self.take_ops());
        let attention = ops.iter().position(|op| matches!(op, Op::Attention(_))).expect("it was just added");
        body.extend(ops.drain(..=attention));
        Ok(DraftBlock { first, tail: ops })
    }
}
