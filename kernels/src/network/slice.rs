//! Runs of a network's layers as networks of their own, so that several devices can share a model.

use std::ops::Range;

use super::{Buffer, DraftBlock, Network, Op};
use crate::{Error, Result};

impl Network {
    /// The places in the body before which it can be cut: there, later operations need only the residual of what earlier
    /// ones wrote. The draft block stays with the head.
    pub fn cuts(&self) -> Vec<usize> {
        let ops: Vec<&Op> = self.ops().collect();
        let first_write = |buffer: &Buffer| ops.iter().position(|op| op.writes().contains(buffer));
        let (mut needed, mut cuts) = (Vec::<Buffer>::new(), Vec::new());
        for (place, op) in ops.iter().enumerate().skip(1).rev() {
            let (reads, writes) = (op.reads(), op.writes());
            needed.retain(|buffer| !writes.contains(buffer) && !reads.contains(buffer));
            needed.extend(reads);
            let crosses =
                |buffer: &Buffer| *buffer != self.residual && first_write(buffer).is_some_and(|at| at < place);
            if place < self.draft_part().start && !needed.iter().any(crosses) {
                cuts.push(place);
            }
        }
        cuts.reverse();
        cuts
    }

    /// The cuts that end a layer, but for the last layer's.
    pub fn cuts_between_layers(&self) -> Vec<usize> {
        let ends_layer = |op: &Op| matches!(op, Op::Experts(_) | Op::FeedForward(_));
        let is_between = |&cut: &usize| {
            ends_layer(&self.body[cut - 1]) && self.body[cut..self.draft_part().start].iter().any(ends_layer)
        };
        self.cuts().into_iter().filter(is_between).collect()
    }

    /// The operations of the body between two [`Network::cuts`], or its ends, with the same buffers. Only the last slice
    /// has the head and the draft block. Before a step, the host fills a later slice's residual with the rows that it read
    /// from the slice before.
    pub fn slice(&self, places: Range<usize>) -> Result<Network> {
        let (cuts, is_last) = (self.cuts(), places.end == self.body.len());
        let ends_at_cuts =
            (places.start == 0 || cuts.contains(&places.start)) && (is_last || cuts.contains(&places.end));
        if places.is_empty() || !ends_at_cuts {
            return Err(Error::Shape(format!("operations {places:?} are no slice: the body can be cut at {cuts:?}")));
        }
        let moved = |draft: &DraftBlock| DraftBlock { first: draft.first - places.start, tail: draft.tail.clone() };
        Ok(Network {
            widths: self.widths.clone(),
            head: if is_last { self.head.clone() } else { Vec::new() },
            draft: self.draft.as_ref().filter(|_| is_last).map(moved),
            encoder: self.encoder.clone().filter(|_| places.start == 0),
            body: self.body[places].to_vec(),
            residual: self.residual,
            logits: self.logits,
        })
    }
}
