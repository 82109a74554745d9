//! What every operation works with during one step.

use super::buffers::Buffers;
use super::matmuls::Activations;
use super::pool::Pool;
use crate::backend::{CallValidator, PrefillPath, Row, Stopwatch};
use crate::network::Input;
use crate::quant::Format;

pub(super) struct Step<'a> {
    pub pool: &'a mut Pool,
    /// The token in each row of the buffers. Empty in the head, which has no operation with state.
    pub rows: &'a [Row],
    pub prefill_path: PrefillPath,
    pub buffers: &'a mut Buffers,
    /// Has the page tables.
    pub validator: &'a CallValidator,
    /// The input of the present operation's matmuls.
    pub input: &'a mut Activations,
    pub stopwatch: &'a mut Stopwatch,
}

impl Step<'_> {
    /// Makes `input` the input of matrices in these formats.
    pub fn read_input(&mut self, input: &Input, formats: &[Format]) {
        let (values, width) = (self.buffers.get(input.buffer), self.buffers.width(input.buffer));
        self.input.fill(self.pool, values, width, input.norm.as_ref(), formats);
    }
}
