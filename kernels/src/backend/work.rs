//! The bytes and operations that a piece of a step needs at least, which a profile holds against the device's limits.

use std::iter::Sum;
use std::ops::{Add, Mul};

use super::KvType;
use crate::network::{Attention, DeltaNet, Indexer};
use crate::quant::Format;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Of the device's memory, with each input read once and each output written once.
    pub bytes: f64,
    /// A multiply-add counts as two.
    pub operations: f64,
}

impl Work {
    pub fn moving(bytes: usize) -> Work {
        Work { bytes: bytes as f64, operations: 0.0 }
    }

    /// A `[rows, columns]` matrix times `tokens` inputs. Only the weights' bytes count.
    pub fn matmul(format: Format, rows: usize, columns: usize, tokens: usize) -> Work {
        let operations = 2.0 * (rows * columns) as f64 * tokens as f64;
        Work { operations, ..Work::moving(rows * format.row_bytes(columns)) }
    }

    /// From one expert's work for one token, that of `tokens` which each choose `chosen` of `experts`. The bytes are those
    /// of uniform routing, which reads more experts than real text does.
    pub fn routed(self, tokens: usize, chosen: usize, experts: usize) -> Work {
        let unused = (1.0 - chosen as f64 / experts as f64).powf(tokens as f64);
        Work {
            bytes: self.bytes * experts as f64 * (1.0 - unused),
            operations: self.operations * (tokens * chosen) as f64,
        }
    }

    /// For each key that `tokens` of one sequence see.
    pub fn attention_per_key(op: &Attention, kv: KvType, tokens: usize) -> Work {
        let values = 2 * op.kv_heads * op.head_width;
        let bytes = if kv == KvType::Int8 { values + values / 16 } else { 2 * values };
        Work { operations: (4 * op.heads * op.head_width * tokens) as f64, ..Work::moving(bytes) }
    }

    /// For each key of the context that `tokens` of one sequence choose from.
    pub fn indexer_per_key(op: &Indexer, tokens: usize) -> Work {
        Work::matmul(Format::F16, 1, op.width, tokens * op.heads) * (1.0 / op.block_tokens as f64)
    }

    /// The recurrence over `tokens` of one sequence: three multiply-adds for each value of the state and each token.
    pub fn delta_net(op: &DeltaNet, tokens: usize) -> Work {
        let state = op.value_heads * op.head_width * op.head_width;
        Work { operations: (6 * state * tokens) as f64, ..Work::moving(2 * state * size_of::<f32>()) }
    }
}

impl Add for Work {
    type Output = Work;

    fn add(self, other: Work) -> Work {
        Work { bytes: self.bytes + other.bytes, operations: self.operations + other.operations }
    }
}

impl Mul<f64> for Work {
    type Output = Work;

    fn mul(self, factor: f64) -> Work {
        Work { bytes: self.bytes * factor, operations: self.operations * factor }
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Work>>(parts: I) -> Work {
        parts.fold(Work::default(), Add::add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_token_reads_its_own_experts_and_a_long_chunk_reads_all() {
        let expert = Work::matmul(Format::Q8_0, 64, 32, 1);
        assert_eq!(expert, Work { bytes: 64.0 * 34.0, operations: 4096.0 });
        assert_eq!(expert.routed(1, 8, 32), expert * 8.0);
        assert_eq!(expert.routed(4096, 8, 32), Work { bytes: 32.0 * expert.bytes, ..expert * (4096.0 * 8.0) });
    }
}
