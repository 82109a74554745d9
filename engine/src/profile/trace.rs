//! Writes recordings as Chrome's trace-event JSON, which Perfetto opens.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use strata_kernels::backend::Span;

use super::recording::{Phase, Recording};

/// Writing between two steps would leave gaps in the timeline, so this many spans (under 40 MB) may wait in memory.
const MOST_PENDING_SPANS: usize = 1 << 19;

/// Viewers round a start and a duration separately, and drop a slice that then overlaps the next.
const SLACK: Duration = Duration::from_nanos(2);

/// A row of the timeline. The format calls it a thread.
#[derive(Clone, Copy)]
enum Track {
    Steps = 1,
    Stages,
    Kernels,
    Host,
}

pub struct Trace {
    file: BufWriter<File>,
    origin: Instant,
    /// Each run is a process of the trace, numbered from 1.
    run: usize,
    has_events: bool,
    pending: Vec<(Phase, Recording)>,
    pending_spans: usize,
}

impl Trace {
    /// Fails if [`Trace::create`] would, but changes no file.
    pub fn check_writable(path: &Path) -> io::Result<()> {
        match File::create_new(path) {
            Ok(_) => fs::remove_file(path),
            Err(_) => File::options().append(true).create(true).open(path).map(drop),
        }
    }

    pub fn create(path: &Path) -> io::Result<Trace> {
        let mut file = BufWriter::new(File::create(path)?);
        file.write_all(br#"{"displayTimeUnit":"ms","traceEvents":["#)?;
        Ok(Trace { file, origin: Instant::now(), run: 0, has_events: false, pending: Vec::new(), pending_spans: 0 })
    }

    /// The steps that follow get tracks of their own, under this name.
    pub fn begin_run(&mut self, name: &str) -> io::Result<()> {
        self.write_pending()?;
        self.run += 1;
        self.write(json!({"ph": "M", "name": "process_name", "pid": self.run, "args": {"name": name}}))?;
        let tracks =
            [(Track::Steps, "steps"), (Track::Stages, "stages"), (Track::Kernels, "kernels"), (Track::Host, "host")];
        tracks.into_iter().try_for_each(|(track, name)| {
            let tid = self.thread(track);
            self.write(json!({"ph": "M", "name": "thread_name", "pid": self.run, "tid": tid, "args": {"name": name}}))
        })
    }

    pub fn add(&mut self, phase: Phase, recording: Recording) -> io::Result<()> {
        self.pending_spans += recording.spans.len();
        self.pending.push((phase, recording));
        if self.pending_spans >= MOST_PENDING_SPANS { self.write_pending() } else { Ok(()) }
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.write_pending()?;
        self.file.write_all(b"\n]}\n")?;
        self.file.flush()
    }

    fn write_pending(&mut self) -> io::Result<()> {
        self.pending_spans = 0;
        let end = |span: &Span| span.start + span.time;
        for (phase, Recording { wall, spans, lookups, .. }) in std::mem::take(&mut self.pending) {
            self.slice(Track::Steps, json!(phase), wall, json!({}))?;
            for stage in spans.chunk_by(|span, next| span.stage == next.stage && end(span) == next.start) {
                let time = stage[0].start..end(&stage[stage.len() - 1]);
                self.slice(Track::Stages, stage[0].stage.name().into(), time, json!({}))?;
            }
            for span @ Span { stage, kernel, op, work, .. } in spans.iter().filter(|span| !span.kernel.is_empty()) {
                let about =
                    json!({"stage": stage.name(), "op": op, "bytes": work.bytes, "operations": work.operations});
                self.slice(Track::Kernels, json!(kernel), span.start..end(span), about)?;
            }
            for lookup in lookups {
                self.slice(Track::Host, "ngram_lookup".into(), lookup, json!({}))?;
            }
        }
        Ok(())
    }

    /// A number that no other run's tracks have.
    fn thread(&self, track: Track) -> usize {
        10 * self.run + track as usize
    }

    /// Writes a complete event, whose times are in microseconds.
    fn slice(&mut self, track: Track, name: Value, time: Range<Instant>, args: Value) -> io::Result<()> {
        let [ts, dur] = [time.start - self.origin, (time.end - time.start).saturating_sub(SLACK)]
            .map(|time| time.as_nanos() as f64 / 1e3);
        let (pid, tid) = (self.run, self.thread(track));
        self.write(json!({"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}))
    }

    fn write(&mut self, event: Value) -> io::Result<()> {
        let separator = if std::mem::replace(&mut self.has_events, true) { "," } else { "" };
        write!(self.file, "{separator}\n{event}")
    }
}
