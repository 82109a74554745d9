//! What taking back rows of a decode step needs. A sequence with several rows copies each operation's state to its spare
//! slot and keeps the operation's inputs. To rewind is to restore the state and run the rows that stay once more, which
//! reads no matrix but the join's.

use super::buffers::Buffers;
use crate::backend::Row;
use crate::network::{Buffer, Op};

/// One sequence's part of its latest decode step.
#[derive(Default)]
pub(super) struct Trail {
    pub rows: Vec<Row>,
    /// Where they lay in the buffers.
    first_row: usize,
    /// With the operation's place in the body.
    inputs: Vec<(usize, Buffer, Vec<f32>)>,
}

impl Trail {
    pub fn new(rows: &[Row], first_row: usize) -> Trail {
        Trail { rows: rows.to_vec(), first_row, inputs: Vec::new() }
    }

    pub fn keep_inputs(&mut self, place: usize, op: &Op, buffers: &Buffers) {
        for buffer in op.reads() {
            let width = buffers.width(buffer);
            let values = &buffers.get(buffer)[self.first_row * width..][..self.rows.len() * width];
            self.inputs.push((place, buffer, values.to_vec()));
        }
    }

    /// To the first rows of their buffers.
    pub fn restore_inputs(&self, place: usize, buffers: &mut Buffers) {
        for (_, buffer, values) in self.inputs.iter().filter(|input| input.0 == place) {
            buffers.whole_mut(*buffer)[..values.len()].copy_from_slice(values);
        }
    }
}
