//! Activations. Operations copy their inputs out of the buffers and their results in, which keeps them simple.

use std::ops::Range;
use std::slice::{ChunksExact, ChunksExactMut};

use super::math::{add_scaled, normalise};
use crate::backend::Embeddings;
use crate::network::{Buffer, Input, Norm, Output};

/// One row of `width` values for each token.
#[derive(Clone, Debug)]
pub struct Rows {
    pub width: usize,
    pub values: Vec<f32>,
}

impl Rows {
    pub fn zeros(count: usize, width: usize) -> Rows {
        Rows { width, values: vec![0.0; count * width] }
    }

    /// Parts with equally many rows, side by side.
    pub fn join(parts: &[Rows]) -> Rows {
        let rows = (0..parts[0].count()).flat_map(|row| parts.iter().flat_map(move |part| part.row(row)));
        Rows { width: parts.iter().map(|part| part.width).sum(), values: rows.copied().collect() }
    }

    pub fn count(&self) -> usize {
        self.values.len() / self.width
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.width..][..self.width]
    }

    pub fn iter(&self) -> ChunksExact<'_, f32> {
        self.values.chunks_exact(self.width)
    }

    pub fn iter_mut(&mut self) -> ChunksExactMut<'_, f32> {
        self.values.chunks_exact_mut(self.width)
    }

    pub fn map(mut self, function: impl Fn(f32) -> f32) -> Rows {
        self.values.iter_mut().for_each(|value| *value = function(*value));
        self
    }

    /// Combines values with those at the same place in `other`.
    pub fn zip(mut self, other: &Rows, function: impl Fn(f32, f32) -> f32) -> Rows {
        self.values.iter_mut().zip(&other.values).for_each(|(value, &other)| *value = function(*value, other));
        self
    }

    /// Normalises each row's `streams` parts one by one, each with its part of the weight.
    pub fn normed(mut self, norm: &Norm, streams: usize) -> Rows {
        let width = self.width / streams;
        for (stream, weight) in self.values.chunks_exact_mut(width).zip(norm.weight.chunks_exact(width).cycle()) {
            normalise(stream, weight, norm.epsilon);
        }
        self
    }
}

/// A network's buffers. They grow as they are used, with zeros.
pub struct Buffers(Vec<Rows>);

impl Buffers {
    pub fn new(widths: &[usize]) -> Buffers {
        Buffers(widths.iter().map(|&width| Rows::zeros(0, width)).collect())
    }

    pub fn width(&self, buffer: Buffer) -> usize {
        self.0[buffer.0].width
    }

    pub fn get(&mut self, buffer: Buffer, rows: Range<usize>) -> Rows {
        Rows { width: self.width(buffer), values: self.part(buffer, rows).to_vec() }
    }

    pub fn set(&mut self, buffer: Buffer, first_row: usize, rows: &Rows) {
        self.part(buffer, first_row..first_row + rows.count()).copy_from_slice(&rows.values);
    }

    /// Overwrites those of `rows` that are given.
    pub fn give(&mut self, buffer: Buffer, given: &Embeddings, rows: Range<usize>) {
        let (first, end, width) =
            (given.first.max(rows.start), (given.first + given.rows()).min(rows.end), self.width(buffer));
        given.spread(first - given.first, self.part(buffer, first..end.max(first)), width);
    }

    pub fn input(&mut self, input: &Input, rows: Range<usize>) -> Rows {
        let values = self.get(input.buffer, rows);
        match &input.norm {
            Some(norm) => values.normed(norm, 1),
            None => values,
        }
    }

    pub fn output(&mut self, output: &Output, rows: Range<usize>, result: Rows) {
        let new = match *output {
            Output::Store { scale, .. } => result.map(|y| scale * y),
            Output::Add { buffer, scale } => self.get(buffer, rows.clone()).zip(&result, |old, y| old + scale * y),
            Output::Inject { streams, weights } => {
                let (mut streams, weights) = (self.get(streams, rows.clone()), self.get(weights, rows.clone()));
                for ((streams, weights), y) in streams.iter_mut().zip(weights.iter()).zip(result.iter()) {
                    for (stream, &weight) in streams.chunks_exact_mut(y.len()).zip(weights) {
                        add_scaled(stream, weight, y);
                    }
                }
                streams
            }
        };
        self.set(output.buffer(), rows.start, &new);
    }

    fn part(&mut self, buffer: Buffer, rows: Range<usize>) -> &mut [f32] {
        let Rows { width, values } = &mut self.0[buffer.0];
        values.resize(values.len().max(rows.end * *width), 0.0);
        &mut values[rows.start * *width..rows.end * *width]
    }
}
