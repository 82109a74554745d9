//! How a block reads and writes the residual: through a norm and a sum, or through a mixer of several streams.

use anyhow::Result;
use strata_kernels::network::{Buffer, Input, Matrix, Mix, Op, Output};

use crate::model::builder::Builder;
use crate::weights::config::StreamsConfig;

impl Builder<'_> {
    /// The two ends of a block. `norm` names its norm in a model of one stream, `mixer` its mixer in one of several.
    pub fn branch(&mut self, norm: &str, mixer: &str) -> Result<(Input, Output)> {
        let residual = self.residual();
        let Some(streams) = self.config.streams else {
            return Ok((self.normed(norm)?, Output::Add { buffer: residual, scale: self.config.residual_scale }));
        };
        let (down, inject) = (format!("{mixer}_down"), format!("{mixer}_inject"));
        let parts = [(down.as_str(), streams.rank), (inject.as_str(), streams.count)];
        let [down, inject] = self.matrices(&format!("{mixer}_down_inject"), parts, self.config.residual_width())?;
        let weights = self.buffer("stream weights", streams.count);
        let input = self.mixed(mixer, streams, down, Some((inject, weights)))?;
        Ok((input, Output::Inject { streams: residual, weights }))
    }

    /// What the head reads.
    pub fn final_input(&mut self, mixer: &str) -> Result<Input> {
        let Some(streams) = self.config.streams else { return self.normed("output_norm") };
        let down = self.matrix(&format!("{mixer}_down"), streams.rank, self.config.residual_width())?;
        self.mixed(mixer, streams, down, None)
    }

    fn normed(&mut self, norm: &str) -> Result<Input> {
        Ok(Input { buffer: self.residual(), norm: Some(self.norm(norm, self.config.width)?) })
    }

    fn mixed(
        &mut self,
        mixer: &str,
        streams: StreamsConfig,
        down: Matrix,
        inject: Option<(Matrix, Buffer)>,
    ) -> Result<Input> {
        let wide = self.config.residual_width();
        let output = self.buffer("mixed", self.config.width);
        let mix = Mix {
            streams: self.residual(),
            count: streams.count,
            norm: self.norm(&format!("{mixer}_norm"), wide)?,
            down,
            up: self.matrix(&format!("{mixer}_up"), wide, streams.rank)?,
            inject,
            output,
        };
        self.push(Op::Mix(mix));
        Ok(Input { buffer: output, norm: None })
    }
}
