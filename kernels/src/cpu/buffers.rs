//! A network's buffers, and the rows of them that a step works on.

use std::ops::Range;

use super::memory::Aligned;
use crate::Result;
use crate::backend::{Limits, MAX_DECODE_ROWS};
use crate::network::{Buffer, Network};

/// The network's buffers, of which operations see the step's rows.
pub(super) struct Buffers {
    widths: Vec<usize>,
    values: Vec<Aligned<f32>>,
    residual: Buffer,
    /// The step's rows of the residual.
    rows: Range<usize>,
    /// Where those of other buffers begin.
    first_row: usize,
}

impl Buffers {
    /// The values in each buffer.
    pub fn lengths(network: &Network, limits: &Limits) -> impl Iterator<Item = usize> {
        let rows = |index| if Buffer(index) == network.logits { MAX_DECODE_ROWS } else { limits.buffer_rows() };
        network.widths.iter().enumerate().map(move |(index, width)| width.saturating_mul(rows(index)))
    }

    pub fn new(network: &Network, limits: &Limits) -> Result<Buffers> {
        let values = Buffers::lengths(network, limits).map(|length| Aligned::try_zeroed(length, "a prompt chunk"));
        let values = values.collect::<Result<_>>()?;
        Ok(Buffers { widths: network.widths.clone(), values, residual: network.residual, rows: 0..0, first_row: 0 })
    }

    pub fn select_rows(&mut self, rows: Range<usize>) {
        (self.first_row, self.rows) = (rows.start, rows);
    }

    /// The head reads these rows of the residual, and works in the first rows of other buffers.
    pub fn select_for_head(&mut self, rows: Range<usize>) {
        (self.first_row, self.rows) = (0, rows);
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn width(&self, buffer: Buffer) -> usize {
        self.widths[buffer.0]
    }

    /// All rows, not only the step's.
    pub fn whole_mut(&mut self, buffer: Buffer) -> &mut [f32] {
        &mut self.values[buffer.0]
    }

    pub fn get(&self, buffer: Buffer) -> &[f32] {
        &self.values[buffer.0][self.range(buffer)]
    }

    /// Panics if a buffer is named twice, as [`Buffers::list_mut`] does.
    pub fn get_mut<const COUNT: usize>(&mut self, buffers: [Buffer; COUNT]) -> [&mut [f32]; COUNT] {
        self.list_mut(buffers).try_into().expect("there is a slice for each buffer")
    }

    pub fn list_mut(&mut self, buffers: impl IntoIterator<Item = Buffer>) -> Vec<&mut [f32]> {
        let wanted: Vec<_> = buffers.into_iter().map(|buffer| (buffer.0, self.range(buffer))).collect();
        let mut all: Vec<_> = self.values.iter_mut().map(Some).collect();
        let take = |(index, range): (usize, Range<usize>)| &mut all[index].take().expect("buffers are distinct")[range];
        wanted.into_iter().map(take).collect()
    }

    fn range(&self, buffer: Buffer) -> Range<usize> {
        let first = if buffer == self.residual { self.rows.start } else { self.first_row };
        first * self.width(buffer)..(first + self.rows()) * self.width(buffer)
    }
}
