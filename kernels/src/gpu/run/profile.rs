//! Turns the times that kernels note of themselves into spans.
//!
//! A timed kernel stores the card's clock when it starts and when it ends. Events between launches would do without such
//! builds, but they keep launches from overlapping and take as long as a decode step's kernels do.

use std::time::{Duration, Instant};

use crate::backend::{Span, Stage, Work};
use crate::gpu::driver::{Address, Driver};
use crate::gpu::ops::{Label, Launch, Wait};
use crate::{Error, Result};

/// The most launches in one pass.
const MOST_LAUNCHES: usize = 1 << 15;

/// A launch's start and end, in nanoseconds of the card's clock.
type Stamps = [u64; 2];

/// What is known of a launch before it runs. Its place in its pass is that of its stamps.
#[derive(Clone, Copy)]
pub struct Mark {
    kernel: &'static str,
    label: Label,
    after: Option<Wait>,
}

pub struct Timeline {
    stamps: Address,
    /// Of the pass at hand.
    marks: Vec<Mark>,
    last_wait: Option<Wait>,
    pub spans: Vec<Span>,
}

impl Timeline {
    pub fn new(driver: &dyn Driver) -> Result<Timeline> {
        let zeros = vec![0; MOST_LAUNCHES * size_of::<Stamps>()];
        let stamps = driver.allocate(zeros.len())?;
        // SAFETY: it has just been allocated with this size. Ends are maxima, so they need no clearing later.
        unsafe { driver.copy_in(stamps, &zeros)? };
        Ok(Timeline { stamps, marks: Vec::new(), last_wait: None, spans: Vec::new() })
    }

    pub fn note_launch(&mut self, launch: &mut Launch) -> Result<()> {
        if self.marks.len() == MOST_LAUNCHES {
            return Err(Error::Unsupported(format!("a profile holds at most {MOST_LAUNCHES} launches in a pass")));
        }
        launch.set_stamps(self.stamps + (self.marks.len() * size_of::<Stamps>()) as Address);
        self.marks.push(Mark { kernel: launch.kernel_name(), label: launch.label, after: self.last_wait.take() });
        Ok(())
    }

    pub fn note_wait(&mut self, wait: Wait) {
        self.last_wait = Some(wait);
    }

    /// Those of the launches since the last call. The next launch begins a new pass.
    pub fn take_marks(&mut self) -> Vec<Mark> {
        std::mem::take(&mut self.marks)
    }

    /// Adds the spans of a pass that has just ended. Its rows have about `keys` before them, and `cause` names what the
    /// card waited for at a wait.
    pub fn close_pass(
        &mut self,
        driver: &dyn Driver,
        marks: &[Mark],
        keys: usize,
        cause: impl Fn(Wait) -> Stage,
    ) -> Result<()> {
        let (ended, mut stamps) = (Instant::now(), vec![Stamps::default(); marks.len()]);
        // SAFETY: the region has room for every launch that got a mark.
        unsafe { driver.copy_out(bytemuck::cast_slice_mut(&mut stamps), self.stamps)? };
        self.spans.extend(spans(marks, &stamps, ended, keys, cause));
        let (time, work) = (ended.elapsed(), Work::default());
        self.spans.push(Span { stage: Stage::Profiler, kernel: "", op: 0, start: ended, time, work });
        Ok(())
    }
}

/// `ended` is the host's time for the last launch's end.
fn spans(marks: &[Mark], stamps: &[Stamps], ended: Instant, keys: usize, cause: impl Fn(Wait) -> Stage) -> Vec<Span> {
    let Some(last) = stamps.iter().map(|&[_, end]| end).max() else { return Vec::new() };
    let (mut spans, mut reached) = (Vec::new(), stamps[0][0].min(last));
    for (&Mark { kernel, label, after }, &[start, end]) in marks.iter().zip(stamps) {
        let has_gap = start > reached && start <= end;
        let mut add = |stage, kernel, work, until: u64| {
            let [before_the_end, time] = [last - reached, until.saturating_sub(reached)].map(Duration::from_nanos);
            let start = ended.checked_sub(before_the_end).unwrap_or(ended);
            spans.push(Span { stage, kernel, op: label.op, start, time, work });
            reached = reached.max(until);
        };
        if has_gap {
            add(after.map_or(Stage::Idle, &cause), "", Work::default(), start);
        }
        add(label.stage, kernel, label.work_at(keys), end);
    }
    spans
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_launches_count_from_the_end_of_the_one_before_and_gaps_go_to_their_cause() {
        let per_key = Work::moving(8);
        let label = Label { per_key, most_keys: 10, ..Label::new(Stage::Attention, 3, Work::moving(1)) };
        let marks = [None, None, None, Some(Wait::Given(0))].map(|after| Mark { kernel: "attention", label, after });
        let ended = Instant::now();
        let spans = spans(&marks, &[[100, 150], [120, 200], [210, 260], [400, 500]], ended, 50, |_| Stage::Link);
        let times = Vec::from_iter(spans.iter().map(|span| (span.stage, span.time.as_nanos())));
        use Stage::{Attention, Idle, Link};
        assert_eq!(
            times,
            [(Attention, 50), (Attention, 50), (Idle, 10), (Attention, 50), (Link, 140), (Attention, 100)]
        );
        assert!(spans.windows(2).all(|pair| pair[0].start + pair[0].time == pair[1].start));
        assert_eq!((spans[5].start + spans[5].time, spans[5].work.bytes), (ended, 81.0));
    }
}
