//! Attention, with or without an output gate, norms on the heads, and an indexer.

use anyhow::Result;
use strata_kernels::network::{Attention, Indexer, Input, Matrix, Op, Output, Project, Rope};

use crate::models::builder::Builder;
use crate::models::config::{AttentionConfig, IndexerConfig};

impl Builder<'_> {
    pub fn attention(
        &mut self,
        input: Input,
        output: Output,
        rope: &Rope,
        indexer: Option<IndexerConfig>,
    ) -> Result<()> {
        let config = self.config;
        let AttentionConfig { heads, kv_heads, head_width, scale, form, .. } = config.attention;
        let gated = form.output_gate;
        let (query_rows, kv_rows) = (heads * head_width * (1 + usize::from(gated)), kv_heads * head_width);
        let parts = [("attn_q", query_rows), ("attn_k", kv_rows), ("attn_v", kv_rows)];
        let [query, key, value] = self.matrices("attn_qkv", parts, config.width)?;

        let mut matmuls = Vec::new();
        let attended = self.buffer("heads", heads * head_width);
        let attention = Attention {
            query: self.matmul("query", query, &mut matmuls),
            key: self.matmul("key", key, &mut matmuls),
            value: self.matmul("value", value, &mut matmuls),
            output: attended,
            heads,
            kv_heads,
            head_width,
            scale,
            gated,
            query_norm: form.head_norms.then(|| self.norm("attn_q_norm", head_width)).transpose()?,
            key_norm: form.head_norms.then(|| self.norm("attn_k_norm", head_width)).transpose()?,
            rope: rope.clone(),
            indexer: indexer.map(|indexer| self.indexer(indexer, &mut matmuls)).transpose()?,
        };
        self.push(Op::Project(Project { input, matmuls }));
        self.push(Op::Attention(attention));
        let matrix = self.matrix("attn_output", config.width, heads * head_width)?;
        self.project_out(attended, matrix, output);
        Ok(())
    }

    fn indexer(&mut self, config: IndexerConfig, matmuls: &mut Vec<(Matrix, Output)>) -> Result<Indexer> {
        let IndexerConfig { heads, width, block_tokens, budget_tokens } = config;
        let query = self.matrix("indexer.q_proj", heads * width, self.config.width)?;
        let key = self.matrix("indexer.k_proj", width, self.config.width)?;
        // These only choose blocks of keys, so a NaN in them would give a wrong answer and never reach the logits.
        for stem in ["indexer.q_proj", "indexer.k_proj", "indexer.q_norm", "indexer.k_norm"] {
            self.ensure_finite(stem)?;
        }
        Ok(Indexer {
            query: self.matmul("indexer query", query, matmuls),
            key: self.matmul("indexer key", key, matmuls),
            heads,
            width,
            block_tokens,
            budget_blocks: budget_tokens / block_tokens,
            query_norm: self.norm("indexer.q_norm", width)?,
            key_norm: self.norm("indexer.k_norm", width)?,
        })
    }
}
