//! The gated delta net.

use anyhow::Result;
use strata_kernels::network::{Convolution, DeltaNet, Input, Op, Output, Project};

use crate::models::builder::Builder;
use crate::models::config::DeltaNetConfig;

impl Builder<'_> {
    pub fn delta_net(&mut self, input: Input, output: Output, net: DeltaNetConfig) -> Result<()> {
        let DeltaNetConfig { key_heads, value_heads, head_width, taps, gate_activation } = net;
        let (width, channels, values) = (self.config.width, net.channels(), net.value_width());
        let [qkv, gate] = self.matrices("attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", values)], width)?;
        let [beta, alpha] =
            self.matrices("ssm_beta_alpha", [("ssm_beta", value_heads), ("ssm_alpha", value_heads)], width)?;

        let mut matmuls = Vec::new();
        let heads = self.buffer("heads", values);
        let delta_net = DeltaNet {
            qkv: self.matmul("channels", qkv, &mut matmuls),
            gate: self.matmul("gate", gate, &mut matmuls),
            beta: self.matmul("beta", beta, &mut matmuls),
            alpha: self.matmul("alpha", alpha, &mut matmuls),
            output: heads,
            key_heads,
            value_heads,
            head_width,
            convolution: Convolution { weights: self.vector("ssm_conv1d", &[taps, channels])?, taps, dilation: 1 },
            decay: self.bare_vector("ssm_a", value_heads)?,
            alpha_bias: self.bare_vector("ssm_dt.bias", value_heads)?,
            norm: self.norm("ssm_norm", head_width)?,
            gate_activation,
        };
        self.push(Op::Project(Project { input, matmuls }));
        self.push(Op::DeltaNet(delta_net));
        let matrix = self.matrix("ssm_out", width, values)?;
        self.project_out(heads, matrix, output);
        Ok(())
    }
}
