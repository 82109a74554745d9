//! Queries, keys and values that a matmul in bands norms, turns and appends itself, which spares a pass over them.

use super::attention::AppendArgs;
use super::bands::BAND_ROWS;
use super::{Lifetime, Lowering};
use crate::backend::KvType;
use crate::gpu::Tier;
use crate::network::{Op, Output, Pairing, Project};

/// The cosines and sines of more would not fit in registers beside a tile's sums.
const MOST_TURNED: usize = 128;

/// By default, there are none.
#[derive(Clone, Copy, Default)]
pub struct BandedHeads {
    pub append: AppendArgs,
    /// Of one head.
    pub bands: usize,
}

impl BandedHeads {
    pub fn constants(&self) -> [(&'static str, usize); 3] {
        let rope = self.append.rope;
        let turned = 2 * rope.pairs as usize / BAND_ROWS;
        [("HEAD_BANDS", self.bands), ("TURNED_BANDS", turned), ("NEIGHBOURS", rope.neighbours.into())]
    }
}

impl Lowering<'_> {
    /// Those that a prompt's projection makes for the next operation, if its kernel can append them.
    pub(super) fn banded_heads(&mut self, op: &Project) -> Option<BandedHeads> {
        let (network, next) = (self.program.network.clone(), self.op + 1);
        let Op::Attention(attention) = network.body.get(next).filter(|_| next < self.end)? else { return None };
        let plain = op.products.iter().take(3).map(|(_, output)| match *output {
            Output::Store { buffer, scale: 1.0 } => Some(buffer),
            _ => None,
        });
        let leads = plain.eq([attention.query, attention.key, attention.value].map(Some));
        // A lane must hold both values of each pair.
        let unit = if attention.rope.pairing == Pairing::Halves { 2 * BAND_ROWS } else { BAND_ROWS };
        let turned = 2 * attention.rope.frequencies.len();
        let suits = turned <= MOST_TURNED && turned.is_multiple_of(unit) && self.program.limits.kv == KvType::F16;
        (leads && suits && self.program.tier == Tier::Warpgroup).then(|| BandedHeads {
            append: self.append_arguments(attention, next, Lifetime::Delivery),
            bands: attention.head_width / BAND_ROWS,
        })
    }
}
