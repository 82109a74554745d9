//! The dense feed-forward block and the mixture of experts.

use anyhow::Result;
use strata_kernels::network::{Experts, FeedForward, Gated, Input, Matrix, Op, Output, SharedExpert, Stack};

use crate::models::builder::Builder;
use crate::models::config::{ExpertsConfig, SharedExpertConfig};

impl Builder<'_> {
    pub fn feed_forward(&mut self, input: Input, output: Output) -> Result<()> {
        let weights = self.gated("", self.config.feed_forward_width)?;
        self.push(Op::FeedForward(FeedForward { input, weights, output }));
        Ok(())
    }

    pub fn experts(&mut self, input: Input, output: Output, config: ExpertsConfig) -> Result<()> {
        let experts = Experts {
            input,
            router: self.matrix("ffn_gate_inp", config.count, self.config.width)?,
            chosen: config.chosen,
            routed: self.routed(config.count)?,
            shared: config.shared.map(|shared| self.shared(shared)).transpose()?,
            output,
        };
        self.push(Op::Experts(experts));
        Ok(())
    }

    fn gated(&mut self, suffix: &str, inner: usize) -> Result<Gated<Matrix>> {
        let width = self.config.width;
        Ok(Gated {
            gate: self.matrix(&format!("ffn_gate{suffix}"), inner, width)?,
            up: self.matrix(&format!("ffn_up{suffix}"), inner, width)?,
            down: self.matrix(&format!("ffn_down{suffix}"), width, inner)?,
        })
    }

    fn shared(&mut self, config: SharedExpertConfig) -> Result<SharedExpert> {
        let gate = config.gated.then(|| self.matrix("ffn_gate_inp_shexp", 1, self.config.width)).transpose()?;
        Ok(SharedExpert { weights: self.gated("_shexp", config.width)?, gate })
    }

    fn routed(&mut self, count: usize) -> Result<Gated<Stack>> {
        let (width, inner) = (self.config.width, self.config.feed_forward_width);
        let (gate, up) = if self.has("ffn_gate_up_exps") {
            let both = self.stack("ffn_gate_up_exps", count, 2 * inner, width)?;
            let (all, half) = (both.bytes.len(), both.stride / 2);
            let part = |bytes| Stack { bytes: both.bytes.slice(bytes), rows: inner, ..both.clone() };
            (part(0..all - half), part(half..all))
        } else {
            (self.stack("ffn_gate_exps", count, inner, width)?, self.stack("ffn_up_exps", count, inner, width)?)
        };
        Ok(Gated { gate, up, down: self.stack("ffn_down_exps", count, width, inner)? })
    }
}
