//! What blocks are built with: tensors by name with their shapes checked, and buffers that layers share.

use std::collections::HashSet;

use anyhow::{Result, anyhow, bail, ensure};
use strata_kernels::network::{Buffer, Matrix, Norm, Op, Stack, Vector};

use super::config::Config;
use super::draft::DraftWeights;
use crate::weights::{Tensor, Weights, layer_of};

pub struct Builder<'a> {
    pub weights: &'a Weights,
    pub config: &'a Config,
    /// What tensors' names begin with: `blk.N.` inside a layer, and nothing outside.
    prefix: String,
    residual_role: &'static str,
    buffers: Vec<(&'static str, usize)>,
    ops: Vec<Op>,
    used: HashSet<String>,
}

impl<'a> Builder<'a> {
    pub fn new(weights: &'a Weights, config: &'a Config) -> Builder<'a> {
        Builder {
            weights,
            config,
            prefix: String::new(),
            residual_role: "residual",
            buffers: Vec::new(),
            ops: Vec::new(),
            used: HashSet::new(),
        }
    }

    pub fn enter_layer(&mut self, layer: Option<usize>) {
        self.prefix = layer.map_or(String::new(), |layer| format!("blk.{layer}."));
    }

    /// From here on, tensors are the draft block's, and so is the residual. Returns the model's weights.
    pub fn enter_draft(&mut self, draft: &'a DraftWeights) -> &'a Weights {
        self.enter_layer(Some(draft.layer));
        self.residual_role = "draft residual";
        std::mem::replace(&mut self.weights, &draft.weights)
    }

    pub fn push(&mut self, op: Op) {
        self.ops.push(op);
    }

    pub fn take_ops(&mut self) -> Vec<Op> {
        std::mem::take(&mut self.ops)
    }

    /// Returns the buffers' widths. A tensor that no block took, such as a bias, means that the results would be wrong.
    pub fn finish(self) -> Result<Vec<usize>> {
        for (name, tensor) in self.weights.tensors() {
            // Draft blocks follow the layers, and a file may turn a layer's indexer off.
            let optional = layer_of(name) >= Some(self.config.layers.len()) || name.contains(".indexer.");
            let (file, architecture) = (self.weights.origin(tensor), self.config.architecture);
            ensure!(
                optional || self.used.contains(name),
                "{}: tensor {name} is unknown in the architecture {architecture}",
                file.display()
            );
        }
        Ok(self.buffers.into_iter().map(|(_, width)| width).collect())
    }

    /// A buffer of `width` values for each token. Calls with the same role and width share one.
    pub fn buffer(&mut self, role: &'static str, width: usize) -> Buffer {
        Buffer(self.buffers.iter().position(|known| *known == (role, width)).unwrap_or_else(|| {
            self.buffers.push((role, width));
            self.buffers.len() - 1
        }))
    }

    pub fn residual(&mut self) -> Buffer {
        self.buffer(self.residual_role, self.config.residual_width())
    }

    fn full_name(&self, stem: &str) -> String {
        format!("{}{stem}.weight", self.prefix)
    }

    pub fn has(&self, stem: &str) -> bool {
        self.weights.tensor(&self.full_name(stem)).is_some()
    }

    /// The tensor of this full name, which must have the shape `dims`, in GGUF's order.
    pub fn tensor(&mut self, name: String, dims: &[usize]) -> Result<&'a Tensor> {
        let missing = || anyhow!("{}: tensor {name} is missing", self.weights.path().display());
        let tensor = self.weights.tensor(&name).ok_or_else(missing)?;
        ensure!(
            tensor.has_dims(dims),
            "{}: tensor {name} has the shape {:?}, but the model's dimensions call for {dims:?}",
            self.weights.origin(tensor).display(),
            tensor.dims
        );
        self.used.insert(name);
        Ok(tensor)
    }

    /// Reads all of a tensor.
    pub fn ensure_finite(&self, stem: &str) -> Result<()> {
        let name = self.full_name(stem);
        let damaged =
            self.weights.tensor(&name).filter(|tensor| !tensor.values().iter().all(|value| value.is_finite()));
        let Some(tensor) = damaged else { return Ok(()) };
        bail!(
            "{}: tensor {name} has a value that is not finite; the file is damaged",
            self.weights.origin(tensor).display()
        )
    }

    pub fn vector(&mut self, stem: &str, dims: &[usize]) -> Result<Vector> {
        Ok(self.tensor(self.full_name(stem), dims)?.values().into())
    }

    /// A vector with one of the few names that do not end in `.weight`.
    pub fn bare_vector(&mut self, name: &str, length: usize) -> Result<Vector> {
        Ok(self.tensor(format!("{}{name}", self.prefix), &[length])?.values().into())
    }

    pub fn norm(&mut self, stem: &str, width: usize) -> Result<Norm> {
        Ok(Norm { weight: self.vector(stem, &[width])?, epsilon: self.config.epsilon })
    }

    pub fn matrix(&mut self, stem: &str, rows: usize, columns: usize) -> Result<Matrix> {
        let tensor = self.tensor(self.full_name(stem), &[columns, rows])?;
        Ok(Matrix { bytes: tensor.contiguous(), format: tensor.format, rows, columns })
    }

    /// Matrices, given by name and rows, that a file holds either apart or stacked as the tensor `merged`.
    pub fn matrices<const N: usize>(
        &mut self,
        merged: &str,
        parts: [(&str, usize); N],
        columns: usize,
    ) -> Result<[Matrix; N]> {
        let rows = parts.iter().map(|(_, rows)| rows).sum();
        let whole = self.has(merged).then(|| self.matrix(merged, rows, columns)).transpose()?;
        let (mut matrices, mut first) = (Vec::new(), 0);
        for (stem, rows) in parts {
            matrices.push(match &whole {
                Some(whole) => whole.slice_rows(first..first + rows),
                None => self.matrix(stem, rows, columns)?,
            });
            first += rows;
        }
        Ok(matrices.try_into().expect("there is one matrix for each part"))
    }

    pub fn stack(&mut self, stem: &str, count: usize, rows: usize, columns: usize) -> Result<Stack> {
        let tensor = self.tensor(self.full_name(stem), &[columns, rows, count])?;
        let stride = rows * tensor.row_bytes();
        Ok(Stack { bytes: tensor.contiguous(), format: tensor.format, rows, columns, count, stride })
    }
}
