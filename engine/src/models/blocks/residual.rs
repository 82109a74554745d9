//! How a block reads and writes the residual: through a norm and a sum, or through a hyper-connection of several
//! streams.

use anyhow::Result;
use strata_kernels::network::{Buffer, HyperConnection, Input, Matrix, Op, Output};

use crate::models::builder::Builder;
use crate::models::config::HyperConnectionsConfig;

impl Builder<'_> {
    /// A block's input and output. `norm` and `hyper_connection` are the names of the tensors that it reads the
    /// residual through, in a model without hyper-connections and in one with them.
    pub fn branch(&mut self, norm: &str, hyper_connection: &str) -> Result<(Input, Output)> {
        let residual = self.residual();
        let Some(streams) = self.config.hyper_connections else {
            return Ok((self.normed(norm)?, Output::Add { buffer: residual, scale: self.config.residual_scale }));
        };
        let (down, inject) = (format!("{hyper_connection}_down"), format!("{hyper_connection}_inject"));
        let parts = [(down.as_str(), streams.rank), (inject.as_str(), streams.count)];
        let [down, inject] =
            self.matrices(&format!("{hyper_connection}_down_inject"), parts, self.config.residual_width())?;
        let weights = self.buffer("stream weights", streams.count);
        let input = self.hyper_connected(hyper_connection, streams, down, Some((inject, weights)))?;
        Ok((input, Output::Inject { streams: residual, weights }))
    }

    /// The input of the output head.
    pub fn final_input(&mut self, hyper_connection: &str) -> Result<Input> {
        let Some(streams) = self.config.hyper_connections else { return self.normed("output_norm") };
        let down = self.matrix(&format!("{hyper_connection}_down"), streams.rank, self.config.residual_width())?;
        self.hyper_connected(hyper_connection, streams, down, None)
    }

    fn normed(&mut self, norm: &str) -> Result<Input> {
        Ok(Input { buffer: self.residual(), norm: Some(self.norm(norm, self.config.width)?) })
    }

    fn hyper_connected(
        &mut self,
        hyper_connection: &str,
        streams: HyperConnectionsConfig,
        down: Matrix,
        inject: Option<(Matrix, Buffer)>,
    ) -> Result<Input> {
        let wide = self.config.residual_width();
        let output = self.buffer("mixed", self.config.width);
        let op = HyperConnection {
            streams: self.residual(),
            count: streams.count,
            norm: self.norm(&format!("{hyper_connection}_norm"), wide)?,
            down,
            up: self.matrix(&format!("{hyper_connection}_up"), wide, streams.rank)?,
            inject,
            output,
        };
        self.push(Op::HyperConnection(op));
        Ok(Input { buffer: output, norm: None })
    }
}
