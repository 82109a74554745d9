//! All that happened during one step of a model.

use std::ops::Range;
use std::time::Instant;

use serde::Serialize;
use strata_kernels::backend::{Span, Stage, Traffic, Work};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Prompt,
    Decode,
}

/// Made by `Model::start_recording` and `Model::stop_recording`.
#[derive(Debug)]
pub struct Recording {
    pub(super) wall: Range<Instant>,
    /// In order, and without overlap. The time that they leave uncovered is idle.
    pub(super) spans: Vec<Span>,
    /// What the expert cache did during the step. Until the recording is finished, its counters at the start.
    pub(super) traffic: Option<Traffic>,
    /// The host's lookups in the n-gram table, which may overlap a card's work.
    pub(super) lookups: Vec<Range<Instant>>,
}

impl Recording {
    /// `traffic` is the expert cache's counters now, as it is in [`Recording::finish`].
    pub fn start(traffic: Option<Traffic>) -> Recording {
        let now = Instant::now();
        Recording { wall: now..now, spans: Vec::new(), traffic, lookups: Vec::new() }
    }

    pub fn note_lookup(&mut self, lookup: Range<Instant>) {
        self.lookups.push(lookup);
    }

    /// `spans` are the back end's. A lookup in the n-gram table becomes a span as far as none of those covers it.
    pub fn finish(self, end: Instant, mut spans: Vec<Span>, traffic: Option<Traffic>) -> Recording {
        for lookup in &self.lookups {
            // Once a pass has begun, the back end accounts for all its time, and so for any wait for the host.
            let next = spans.partition_point(|span| span.start + span.time <= lookup.start);
            let until = spans.get(next).map_or(lookup.end, |span| span.start.min(lookup.end));
            if let Some(time) = until.checked_duration_since(lookup.start) {
                let (start, work) = (lookup.start, Work::default());
                spans.insert(next, Span { stage: Stage::NgramTable, kernel: "", op: 0, start, time, work });
            }
        }
        let traffic = traffic.zip(self.traffic).map(|(after, before)| after - before);
        Recording { wall: self.wall.start..end, spans, traffic, lookups: self.lookups }
    }
}

#[cfg(test)]
impl Recording {
    /// A step of `end` milliseconds. Spans and lookups are ranges of milliseconds, and each span moves 1 MB.
    pub(super) fn made_up(end: u64, spans: &[(Stage, &'static str, Range<u64>)], lookups: &[Range<u64>]) -> Recording {
        let mut recording = Recording::start(None);
        let origin = recording.wall.start;
        let at = |ms| origin + std::time::Duration::from_millis(ms);
        lookups.iter().for_each(|ms| recording.note_lookup(at(ms.start)..at(ms.end)));
        let spans = spans.iter().map(|&(stage, kernel, ref ms)| {
            let (start, work) = (at(ms.start), Work::moving(1_000_000));
            Span { stage, kernel, op: 0, start, time: at(ms.end) - start, work }
        });
        recording.finish(at(end), spans.collect(), None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_counts_only_until_the_device_starts() {
        let spans =
            [(Stage::Embedding, "embed", 5..9), (Stage::Ngram, "ngram", 9..12), (Stage::Head, "matmul", 16..20)];
        let recording = Recording::made_up(20, &spans, &[2..7, 8..10, 13..14]);
        let times = Vec::from_iter(recording.spans.iter().map(|span| (span.stage, span.time.as_millis())));
        use Stage::{Embedding, Head, Ngram, NgramTable};
        assert_eq!(times, [(NgramTable, 3), (Embedding, 4), (Ngram, 3), (NgramTable, 1), (Head, 4)]);
    }
}
