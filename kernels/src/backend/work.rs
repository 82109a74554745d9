//! The bytes and operations that a piece of a step needs at least, which a profile holds against the device's limits.

use std::iter::Sum;
use std::ops::{Add, Mul};

use super::{KvType, Row, runs};
use crate::network::{Attention, DeltaNet, Encoder, Experts, Gated, Indexer, Linear, Matrix, Op, TokenGrid};
use crate::quant::Format;

/// The instructions that do a launch's operations. Each kind has its own peak rate on a card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Arithmetic {
    /// Matrix units, with f16 inputs and f32 sums. This is taken for a launch that says nothing.
    #[default]
    F16Matrix,
    Int8Matrix,
    /// Dot products of four int8 pairs, without matrix units.
    Int8Dot,
    /// Multiply-adds of floats, without matrix units.
    Float,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Of the device's memory, with each input read once and each output written once.
    pub bytes: f64,
    /// A multiply-add counts as two.
    pub operations: f64,
    /// In a sum, that of the part with more operations.
    pub arithmetic: Arithmetic,
}

impl Work {
    pub fn moving(bytes: usize) -> Work {
        Work { bytes: bytes as f64, ..Work::default() }
    }

    pub fn on(self, arithmetic: Arithmetic) -> Work {
        Work { arithmetic, ..self }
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
            ..self
        }
    }

    /// The weights, state and arithmetic of a whole operation on `tokens` rows, without its buffers. `rows` may be empty
    /// if the operation has no state.
    pub fn of(op: &Op, tokens: usize, rows: &[Row], kv: KvType) -> Work {
        let matmul = |matrix: &Matrix| Work::matmul(matrix.format, matrix.rows, matrix.columns, tokens);
        let gated = |Gated { gate, up, down }: &Gated<Matrix>| matmul(gate) + matmul(up) + matmul(down);
        match op {
            Op::Embed(op) => Work::moving(tokens * op.table.row_bytes()),
            Op::Unpack(_) | Op::Ngram(_) => Work::default(),
            Op::Project(op) => op.matmuls.iter().map(|(matrix, _)| matmul(matrix)).sum(),
            Op::Attention(op) => runs(rows).map(|run| Work::attention(op, kv, run)).sum(),
            Op::FeedForward(op) => gated(&op.weights),
            Op::Experts(Experts { router, chosen, routed: Gated { gate, up, down }, shared, .. }) => {
                let expert = [gate, up, down].map(|stack| Work::matmul(stack.format, stack.rows, stack.columns, 1));
                let routed = expert.into_iter().sum::<Work>().routed(tokens, *chosen, gate.count);
                matmul(router) + routed + shared.iter().map(|shared| gated(&shared.weights)).sum()
            }
            Op::HyperConnection(op) => {
                matmul(&op.down) + matmul(&op.up) + op.inject.iter().map(|(matrix, _)| matmul(matrix)).sum()
            }
            Op::DeltaNet(op) => runs(rows).map(|run| Work::delta_net(op, run.len())).sum(),
            Op::Join(op) => Work::matmul(op.matrix.format, op.matrix.rows, op.matrix.columns, tokens * op.count),
        }
    }

    pub fn encoder(encoder: &Encoder, grid: TokenGrid) -> Work {
        let (patches, before_merger) = (grid.patches(), encoder.linears().count() - 2);
        let of_linear = |(index, Linear { matrix, .. }): (usize, &Linear)| {
            let rows = if index < before_merger { patches } else { grid.tokens() };
            Work::matmul(matrix.format, matrix.rows, matrix.columns, rows)
        };
        let operations = (4 * patches * patches * encoder.width() * encoder.blocks.len()) as f64;
        encoder.linears().enumerate().map(of_linear).sum::<Work>() + Work { operations, ..Work::default() }
    }

    /// Attention and its indexer, over consecutive rows of one sequence.
    fn attention(op: &Attention, kv: KvType, run: &[Row]) -> Work {
        // Each key is read once, and meets each row that sees it.
        let over_keys = |per_key: Work, most_keys: usize| {
            let pairs: usize = run.iter().map(|row| most_keys.min(row.position + 1)).sum();
            let keys = pairs.min(run[run.len() - 1].position + 1);
            Work { bytes: per_key.bytes * keys as f64, operations: per_key.operations * pairs as f64, ..per_key }
        };
        let per_key = Work::attention_per_key(op, kv, 1);
        let Some(indexer) = &op.indexer else { return over_keys(per_key, usize::MAX) };
        over_keys(per_key, indexer.budget_blocks * indexer.block_tokens)
            + over_keys(Work::indexer_per_key(indexer, 1), usize::MAX)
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
        let arithmetic = if other.operations > self.operations { other.arithmetic } else { self.arithmetic };
        Work { bytes: self.bytes + other.bytes, operations: self.operations + other.operations, arithmetic }
    }
}

impl Mul<f64> for Work {
    type Output = Work;

    fn mul(self, factor: f64) -> Work {
        Work { bytes: self.bytes * factor, operations: self.operations * factor, ..self }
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
        assert_eq!(expert, Work { operations: 4096.0, ..Work::moving(64 * 34) });
        assert_eq!(expert.routed(1, 8, 32), expert * 8.0);
        assert_eq!(expert.routed(4096, 8, 32), Work { bytes: 32.0 * expert.bytes, ..expert * (4096.0 * 8.0) });
    }
}
