//! Records spans for a back end that runs its operations on the host, one after another.

use std::ops::Range;
use std::time::Instant;

use super::profile::{Span, Stage};
use super::work::Work;
use super::{KvType, Row};
use crate::network::{Encoder, Network, Op, TokenGrid};

/// Each span starts where the one before it in its pass ended. While it is off, every method is one untaken branch.
pub(crate) struct Stopwatch {
    pub on: bool,
    pub spans: Vec<Span>,
    /// The place and the stage of the operation that is running.
    place: usize,
    stage: Stage,
    /// When the span at hand began.
    since: Instant,
    /// The places of the head's operations.
    head: Range<usize>,
    widths: Vec<usize>,
    kv: KvType,
}

impl Stopwatch {
    pub fn new(network: &Network, kv: KvType) -> Stopwatch {
        let (head, widths) = (network.body.len()..network.body.len() + network.head.len(), network.widths.clone());
        Stopwatch {
            on: false,
            spans: Vec::new(),
            place: 0,
            stage: Stage::Idle,
            since: Instant::now(),
            head,
            widths,
            kv,
        }
    }

    pub fn begin_pass(&mut self) {
        if self.on {
            self.since = Instant::now();
        }
    }

    /// `place` is the operation's among [`Network::ops`].
    pub fn begin_op(&mut self, place: usize, op: &Op) {
        if self.on {
            (self.place, self.stage) = (place, if self.head.contains(&place) { Stage::Head } else { Stage::of(op) });
        }
    }

    /// Ends a span that covers a whole operation on `tokens` rows. `rows` may be empty if the operation has no state.
    pub fn end_op(&mut self, op: &Op, tokens: usize, rows: &[Row]) {
        if self.on {
            let values: usize = op.reads().iter().chain(&op.writes()).map(|buffer| self.widths[buffer.0]).sum();
            let work = Work::of(op, tokens, rows, self.kv) + Work::moving(tokens * values * size_of::<f32>());
            self.end(self.stage, kernel_name(op), work);
        }
    }

    /// Ends a span that covers a part of an operation, in the operation's own stage unless it is given another.
    pub fn end_part(&mut self, stage: Option<Stage>, kernel: &'static str, work: impl FnOnce() -> Work) {
        if self.on {
            self.end(stage.unwrap_or(self.stage), kernel, work());
        }
    }

    /// Ends the span in which tokens were picked from so many logits.
    pub fn end_sampling(&mut self, logits: usize) {
        self.end_part(Some(Stage::Sampling), "sample", || Work::moving(logits * size_of::<f32>()));
    }

    /// Ends a pass of the vision encoder, which is one span and counts for the first operation.
    pub fn end_encoding(&mut self, encoder: &Encoder, grid: TokenGrid) {
        self.place = 0;
        self.end_part(Some(Stage::Encoder), "encoder", || Work::encoder(encoder, grid));
    }

    fn end(&mut self, stage: Stage, kernel: &'static str, work: Work) {
        let start = std::mem::replace(&mut self.since, Instant::now());
        self.spans.push(Span { stage, kernel, op: self.place, start, time: self.since - start, work });
    }
}

fn kernel_name(op: &Op) -> &'static str {
    match op {
        Op::Embed(_) => "embed",
        Op::Unpack(_) => "unpack",
        Op::Project(_) => "matmul",
        Op::Attention(op) if op.indexer.is_some() => "sparse_attention",
        Op::Attention(_) => "attention",
        Op::FeedForward(_) => "feed_forward",
        Op::Experts(_) => "experts",
        Op::HyperConnection(_) => "hyper_connection",
        Op::DeltaNet(_) => "delta_net",
        Op::Ngram(_) => "ngram",
        Op::Join(_) => "join",
    }
}
