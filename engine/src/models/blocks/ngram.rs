//! The n-gram embedding: rows that the host looks up, gated into the residual streams.

use anyhow::{Result, ensure};
use strata_kernels::network::{Convolution, Input, Ngram, Op, Project, Unpack};

use crate::models::builder::Builder;
use crate::models::config::NgramConfig;
use crate::models::ngram_table::NgramTable;
use crate::weights::NGRAM_TABLE;

impl Builder<'_> {
    pub fn ngram(&mut self, config: &NgramConfig) -> Result<NgramTable> {
        let rows = self.weights.tensor(NGRAM_TABLE).map_or(1, |table| table.rows());
        let table = self.tensor(NGRAM_TABLE.into(), &[config.row_width, rows])?;
        ensure!(
            rows as u64 >= config.table_rows(),
            "{}: tensor {NGRAM_TABLE} has {rows} rows, but the n-gram heads need {}",
            self.weights.origin(table).display(),
            config.table_rows()
        );

        let (width, wide) = (self.config.width, self.config.residual_width());
        let (format, embedding) = (table.format, self.buffer("n-gram embedding", config.embedding_width()));
        let packed = self.buffer("n-gram rows", Unpack::packed_width(format, config.embedding_width()));
        let key = self.matrix("ple_key", wide, config.embedding_width())?;
        let value = self.matrix("ple_value", width, config.embedding_width())?;
        let mut matmuls = Vec::new();
        let ngram = Ngram {
            streams: self.residual(),
            count: wide / width,
            // The delta net's and the hyper-connection's buffers are idle here, and in Flash-Next they have the
            // right widths.
            key: self.matmul("channels", key, &mut matmuls),
            value: self.matmul("mixed", value, &mut matmuls),
            key_norm: self.norm("ple_norm_key", wide)?,
            query_norm: self.norm("ple_norm_query", wide)?,
            convolution_norm: self.norm("ple_norm_conv", wide)?,
            convolution: Convolution {
                weights: self.vector("ple_conv1d", &[config.taps, wide])?,
                taps: config.taps,
                dilation: config.multipliers.len(),
            },
        };
        self.push(Op::Unpack(Unpack { packed, format, output: embedding }));
        self.push(Op::Project(Project { input: Input { buffer: embedding, norm: None }, matmuls }));
        self.push(Op::Ngram(ngram));
        Ok(NgramTable::new(self.weights, table.clone(), config.clone(), packed))
    }
}
