//! How a block reads and writes the residual: through a norm and a sum, or through a hyper-connection of several streams.

use anyhow::Result;
use strata_kernels::network::{Buffer, HyperConnection, Input, Matrix, Op, Output};

use crate::models::builder::Builder;
use crate::weights::config::StreamsConfig;

impl Builder<'_> {
    /// The two ends of a block. `norm` names its norm in a model of one stream, `hyper-connection` its hyper-connection in one of several.
    pub fn branch(&mut self, norm: &str, hyper_connection: &str) -> Result<(Input, Output)> {
        let residual = self.residual();
        let Some(streams) = self.config.streams else {
            return Ok((self.normed(norm)?, Output::Add { buffer: residual, scale: self.config.residual_scale }));
        };
        let (down, inject) = (format!("{hyper_connection}_down"), format!("{hyper_connection}_inject"));
        let parts = [(down.as_str(), streams.rank), (inject.as_str(), streams.count)];
        let [down, inject] =
            self.matrices(&format!("{hyper_connection}_down_inject"), parts, self.config.residual_width())?;
        let weights = self.buffer("stream weights", streams.count);
        let input = self.mixed(hyper_connection, streams, down, Some((inject, weights)))?;
        Ok((input, Output::Inject { streams: residual, weights }))
    }

    /// What the head reads.
    pub fn final_input(&mut self, hyper_connection: &str) -> Result<Input> {
        let Some(streams) = self.config.streams else { return self.normed("output_norm") };
        let down = self.matrix(&format!("{hyper_connection}_down"), streams.rank, self.config.residual_width())?;
        self.mixed(hyper_connection, streams, down, None)
    }

    fn normed(&mut self, norm: &str) -> Result<Input> {
        Ok(Input { buffer: self.residual(), norm: Some(self.norm(norm, self.config.width)?) })
    }

    fn mixed(
        &mut self,
        hyper_connection: &str,
        streams: StreamsConfig,
        down: Matrix,
        inject: Option<(Matrix, Buffer)>,
    ) -> Result<Input> {
        let wide = self.config.residual_width();
        let output = self.buffer("mixed", self.config.width);
        let mix = HyperConnection {
            streams: self.residual(),
            count: streams.count,
            norm: self.norm(&format!("{hyper_connection}_norm"), wide)?,
            down,
            up: self.matrix(&format!("{hyper_connection}_up"), wide, streams.rank)?,
            inject,
            output,
        };
        self.push(Op::HyperConnection(mix));
        Ok(Input { buffer: output, norm: None })
    }
}
