//! Attention a row at a time: which positions a row sees, how they are cut into pieces, and how those are merged.

use std::ops::Range;

use super::heads::{BATCH, Heads, SHARE_EXTRA, attend_offsets};
use super::{Layer, Selection};
use crate::cpu::math::add_scaled;
use crate::cpu::memory::Aligned;
use crate::cpu::pool::Pool;
use crate::cpu::simd::{Simd, dispatch};
use crate::cpu::{Isa, Scratch};

/// A decode row's positions are cut into pieces, whatever the count of threads, so that more threads than KV heads have
/// work. This is the least of a piece's positions times its queries' values.
const PIECE_WORK: usize = 1 << 17;
const MOST_PIECES: usize = 32;

/// The positions that a row sees: those of some blocks, then a run.
struct Visible<'a> {
    blocks: &'a [u32],
    block_tokens: usize,
    run: Range<usize>,
}

impl<'a> Visible<'a> {
    fn of(layer: &Layer, selection: Option<&Selection<'a>>, row: usize) -> Self {
        let end = layer.rows[row].position + 1;
        match selection {
            Some(&Selection { blocks, block_tokens, budget_blocks }) if end / block_tokens > budget_blocks => {
                let blocks = &blocks[row * budget_blocks..][..budget_blocks];
                Visible { blocks, block_tokens, run: end - end % block_tokens..end }
            }
            _ => Visible { blocks: &[], block_tokens: 1, run: 0..end },
        }
    }

    fn count(&self) -> usize {
        self.blocks.len() * self.block_tokens + self.run.len()
    }

    #[inline(always)]
    fn position(&self, index: usize) -> usize {
        match index.checked_sub(self.blocks.len() * self.block_tokens) {
            Some(index) => self.run.start + index,
            // Blocks divide a page, so their length is a power of two.
            None => {
                let block = self.blocks[index >> self.block_tokens.trailing_zeros()] as usize;
                block * self.block_tokens + (index & (self.block_tokens - 1))
            }
        }
    }
}

/// Some of the positions that one row's heads see of one KV head.
struct Piece {
    row: usize,
    kv_head: usize,
    indices: Range<usize>,
}

/// For a decode step.
pub(super) fn attend_in_pieces(
    layer: &Layer,
    pool: &mut Pool,
    selection: Option<&Selection>,
    memory: &mut Aligned<f32>,
) {
    let (isa, mut pieces) = (pool.isa, Vec::new());
    for row in 0..layer.rows.len() {
        let count = Visible::of(layer, selection, row).count();
        let length = count.div_ceil((count * layer.group() * layer.op.head_width / PIECE_WORK).clamp(1, MOST_PIECES));
        for kv_head in 0..layer.op.kv_heads {
            let piece = |first: usize| Piece { row, kv_head, indices: first..count.min(first + length) };
            pieces.extend((0..count).step_by(length).map(piece));
        }
    }
    let piece_values = layer.group() * (layer.op.head_width + SHARE_EXTRA);
    let mut shares = memory.reuse(pieces.len() * piece_values);
    pool.for_chunks(shares, piece_values, |task, shares, scratch| {
        attend_piece(isa, layer, selection, &pieces[task], shares, scratch);
    });
    for pieces in pieces.chunk_by(|_, next| next.indices.start > 0) {
        let own = shares.split_off_mut(..pieces.len() * piece_values).expect("every piece has its shares");
        dispatch!(isa, merge(layer, &pieces[0], own));
    }
}

/// For rows of a prompt, which are many enough to keep all threads busy.
pub(super) fn attend_whole(layer: &Layer, pool: &mut Pool, selection: Option<&Selection>, rows: Range<usize>) {
    let isa = pool.isa;
    pool.run(layer.op.kv_heads * rows.len(), |task, scratch| {
        let row = rows.start + task % rows.len();
        let piece = Piece { row, kv_head: task / rows.len(), indices: 0..Visible::of(layer, selection, row).count() };
        let mut shares = vec![0.0; layer.group() * (layer.op.head_width + SHARE_EXTRA)];
        attend_piece(isa, layer, selection, &piece, &mut shares, scratch);
        dispatch!(isa, merge(layer, &piece, &mut shares));
    });
}

/// Adds up the shares of all pieces of a row and KV head, and finishes its heads.
#[inline(always)]
fn merge<S: Simd>(_: S, layer: &Layer, piece: &Piece, shares: &mut [f32]) {
    let (width, group) = (layer.op.head_width, layer.group());
    for head in 0..group {
        let shares = shares.chunks_exact(width + SHARE_EXTRA).skip(head).step_by(group);
        let largest = shares.clone().map(|share| share[width]).fold(f32::MIN, f32::max);
        let (sums, mut total) = (&mut [0.0; 256][..width], 0.0);
        for share in shares {
            let shrink = (share[width] - largest).exp();
            add_scaled(sums, shrink, share);
            total += shrink * share[width + 1];
        }
        // SAFETY: each row and KV head is merged once.
        unsafe { layer.finish::<S::Floats>(piece.row, piece.kv_head * group + head, sums, total) };
    }
}

fn attend_piece(
    isa: Isa,
    layer: &Layer,
    selection: Option<&Selection>,
    piece: &Piece,
    shares: &mut [f32],
    Scratch { offsets, floats, .. }: &mut Scratch,
) {
    let (visible, shape) = (Visible::of(layer, selection, piece.row), layer.cache.shape);
    let (pages, count) = (layer.validator.pages(layer.rows[piece.row].sequence), piece.indices.len());
    let offset = |index| shape.key_offset(pages, piece.kv_head, visible.position(piece.indices.start + index));
    // The order is free, and memory is read faster in four places at once.
    let quarter = count / 4;
    offsets.clear();
    offsets.resize(count, 0);
    let (fours, rest) = offsets.as_chunks_mut::<4>();
    for run in 0..4 {
        for (four, index) in fours.iter_mut().zip(run * quarter..) {
            four[run] = offset(index);
        }
    }
    rest.iter_mut().zip(4 * quarter..).for_each(|(slot, index)| *slot = offset(index));
    offsets.resize(count.next_multiple_of(BATCH), offsets[0]);
    let query = |head| layer.query_and_gate(piece.row, piece.kv_head * layer.group() + head);
    let queries: Vec<_> = (0..layer.group()).map(|head| &query(head)[..layer.op.head_width]).collect();
    let scores = floats.reuse(queries.len() * offsets.len());
    attend_offsets(isa, &Heads { cache: layer.cache, queries: &queries, offsets, count }, scores, shares);
}
