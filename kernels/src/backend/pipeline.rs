//! Several back ends as one. Each holds a slice of the network, and hands the residual to the next through host memory.
//!
//! A chunk's call returns once the first slice has run. Each later one has a thread, and works on an earlier chunk
//! meanwhile. Calls without a result follow the chunks down that line. The others wait for it to drain, and then run on the
//! caller's thread. So a later slice's error may be that of the next call.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};

use super::{
    Backend, CallValidator, Chunk, Fill, HostRows, ImageSpan, Limits, Part, Picked, Row, Sampling, Saved, Span, Traffic,
};
use crate::network::{Buffer, Network, TokenGrid};
use crate::{Error, Result};

struct Slice {
    network: Network,
    backend: Mutex<Box<dyn Backend>>,
    /// After its last call.
    traffic: Mutex<Option<Traffic>>,
}

impl Slice {
    fn call<T>(&self, call: impl FnOnce(&mut dyn Backend) -> Result<T>) -> Result<T> {
        let mut backend = self.backend.lock().map_err(|_| stopped())?;
        let result = call(&mut **backend);
        *self.traffic.lock().expect("no holder of this lock panics") = backend.traffic();
        result
    }

    /// Copies the residual of so many rows to the start of `handed`, unless this is the last slice.
    fn hand_on(&self, rows: usize, handed: &mut [f32]) -> Result<()> {
        let (residual, is_last) = (self.network.residual, self.network.has_head());
        let handed = &mut handed[..rows * self.network.width(residual)];
        if is_last { Ok(()) } else { self.call(|backend| backend.read_into(residual, rows, handed)) }
    }

    /// Runs a step of `rows` on the residual that the slice before has handed on, and hands its own on.
    fn step<T>(&self, rows: usize, handed: &mut [f32], step: impl FnOnce(&mut dyn Backend) -> Result<T>) -> Result<T> {
        let residual = self.network.residual;
        self.call(|backend| backend.write(residual, &handed[..rows * self.network.width(residual)]))?;
        let result = self.call(step)?;
        self.hand_on(rows, handed).map(|()| result)
    }
}

fn stopped() -> Error {
    Error::Device("a card's thread has stopped".into())
}

type Call = Box<dyn Fn(&mut dyn Backend) -> Result<()> + Send>;

/// What passes down the line, and then back to the caller.
enum Message {
    Call(Call),
    /// With its count of rows, and their residual.
    Chunk(Call, usize, HostRows),
}

fn serve(slice: &Slice, inbox: Receiver<Message>, next: &Sender<Message>, failure: &OnceLock<String>) {
    for mut message in inbox {
        let outcome = match &mut message {
            _ if failure.get().is_some() => Ok(()),
            Message::Call(call) => slice.call(call),
            Message::Chunk(call, rows, handed) => slice.step(*rows, handed, call),
        };
        outcome.unwrap_or_else(|error| _ = failure.set(error.to_string()));
        let _ = next.send(message);
    }
}

pub struct Pipeline {
    /// Of the whole network, so that no slice takes a call that another refuses.
    validator: CallValidator,
    slices: Vec<Arc<Slice>>,
    /// `None` tells the threads to end.
    line: Option<Sender<Message>>,
    returned: Receiver<Message>,
    threads: Vec<JoinHandle<()>>,
    under_way: usize,
    /// For residuals. There is one for each slice, so that all can work at once.
    spare: Vec<HostRows>,
    /// The first error on a thread, after which nothing more runs.
    failure: Arc<OnceLock<String>>,
    /// A profile's spans must not overlap.
    is_profiling: bool,
}

impl Pipeline {
    /// The `whole` network's slices come in order, each loaded with these limits but for its own placement of memory.
    pub fn new(whole: &Network, slices: Vec<(Network, Box<dyn Backend>)>, limits: &Limits) -> Result<Pipeline> {
        let rows = |(network, backend): &(Network, Box<dyn Backend>)| {
            backend.allocate_rows(limits.buffer_rows() * network.width(network.residual))
        };
        let spare = slices.iter().map(rows).collect::<Result<_>>()?;
        let slice = |(network, backend): (Network, Box<dyn Backend>)| {
            Arc::new(Slice { network, traffic: backend.traffic().into(), backend: backend.into() })
        };
        let (slices, failure) = (Vec::from_iter(slices.into_iter().map(slice)), Arc::<OnceLock<String>>::default());
        let ((line, mut returned), mut threads) = (mpsc::channel(), Vec::new());
        for slice in &slices[1..] {
            let ((next, outbox), slice, failure) = (mpsc::channel(), slice.clone(), failure.clone());
            let inbox = std::mem::replace(&mut returned, outbox);
            let thread = thread::Builder::new().name("strata-card".into());
            let thread = thread.spawn(move || serve(&slice, inbox, &next, &failure));
            threads.push(thread.map_err(|error| Error::Device(format!("cannot start a thread: {error}")))?);
        }
        let validator = CallValidator::new(whole, *limits)?;
        Ok(Pipeline {
            validator,
            slices,
            line: Some(line),
            returned,
            threads,
            under_way: 0,
            spare,
            failure,
            is_profiling: false,
        })
    }

    fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(Error::Device(failure.clone())))
    }

    fn send(&mut self, message: Message) -> Result<()> {
        self.line.as_ref().and_then(|line| line.send(message).ok()).ok_or_else(stopped)?;
        self.under_way += 1;
        if self.is_profiling { self.drain() } else { self.check() }
    }

    fn receive(&mut self) -> Result<()> {
        if let Message::Chunk(_, _, handed) = self.returned.recv().map_err(|_| stopped())? {
            self.spare.push(handed);
        }
        self.under_way -= 1;
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        while self.under_way > 0 {
            self.receive()?;
        }
        self.check()
    }

    fn on_all(&mut self, call: impl Fn(&mut dyn Backend) -> Result<()> + Send + 'static) -> Result<()> {
        if self.under_way == 0 {
            // Waking a thread would take longer than most calls.
            return self.check().and_then(|()| self.slices.iter().try_for_each(|slice| slice.call(&call)));
        }
        self.slices[0].call(&call)?;
        self.send(Message::Call(Box::new(call)))
    }

    fn on_last<T>(&mut self, call: impl FnOnce(&mut dyn Backend) -> Result<T>) -> Result<T> {
        self.drain()?;
        self.slices[self.slices.len() - 1].call(call)
    }

    /// `run_first` runs the chunk on the first slice.
    fn start_chunk(&mut self, chunk: &Chunk, run_first: impl FnOnce(&mut dyn Backend) -> Result<()>) -> Result<()> {
        self.check()?;
        self.validator.prompt(chunk)?;
        self.slices[0].call(run_first)?;
        while self.spare.is_empty() {
            self.receive()?;
        }
        let (rows, last) = (chunk.tokens.len(), self.spare.len() - 1);
        self.slices[0].hand_on(rows, &mut self.spare[last])?;
        let (Chunk { sequence, start, prefill_path, checkpoint, .. }, tokens) = (*chunk, chunk.tokens.to_vec());
        let run = move |backend: &mut dyn Backend| {
            backend.prompt(&Chunk { sequence, start, tokens: &tokens, prefill_path, checkpoint, embeddings: &[] })
        };
        let handed = self.spare.remove(last);
        self.send(Message::Chunk(Box::new(run), rows, handed))
    }

    /// The later slices that read what the host writes to a buffer.
    fn later_readers(&self, buffer: Buffer) -> impl Iterator<Item = &Arc<Slice>> {
        let reads = move |network: &Network| {
            let first_use = network.ops().find(|op| op.uses(buffer));
            buffer != network.residual && first_use.is_some_and(|op| op.reads().contains(&buffer))
        };
        self.slices[1..].iter().filter(move |slice| reads(&slice.network))
    }
}

impl Backend for Pipeline {
    fn map_pages(&mut self, sequence: usize, pages: &[u32]) -> Result<()> {
        self.validator.map_pages(sequence, pages)?;
        let pages = pages.to_vec();
        self.on_all(move |backend| backend.map_pages(sequence, &pages))
    }

    fn place_images(&mut self, sequence: usize, images: &[ImageSpan]) -> Result<()> {
        self.validator.place_images(sequence, images)?;
        let images = images.to_vec();
        self.on_all(move |backend| backend.place_images(sequence, &images))
    }

    fn encode(&mut self, grid: TokenGrid, patches: &[u8]) -> Result<Vec<f32>> {
        self.validator.encode(grid, patches)?;
        self.slices[0].call(|backend| backend.encode(grid, patches))
    }

    fn fill(&mut self, buffer: Buffer, length: usize, fill: Fill) -> Result<()> {
        self.validator.fill(buffer, length)?;
        if self.later_readers(buffer).next().is_none() {
            return self.slices[0].call(|backend| backend.fill(buffer, length, fill));
        }
        self.drain()?;
        let mut values = vec![0.0; length];
        fill(0, &mut values);
        let mut readers = self.slices[..1].iter().chain(self.later_readers(buffer));
        readers.try_for_each(|slice| slice.call(|backend| backend.write(buffer, &values)))
    }

    fn read(&mut self, buffer: Buffer, rows: Range<usize>) -> Result<Vec<f32>> {
        self.validator.read(buffer, &rows)?;
        self.drain()?;
        let writer = self.slices.iter().rfind(|slice| slice.network.ops().any(|op| op.writes().contains(&buffer)));
        writer.unwrap_or(&self.slices[0]).call(|backend| backend.read(buffer, rows))
    }

    fn prompt(&mut self, chunk: &Chunk) -> Result<()> {
        self.start_chunk(chunk, |backend| backend.prompt(chunk))
    }

    fn fill_and_prompt(&mut self, buffer: Buffer, length: usize, fill: Fill, chunk: &Chunk) -> Result<()> {
        self.validator.fill(buffer, length)?;
        if self.later_readers(buffer).next().is_some() {
            return self.fill(buffer, length, fill).and_then(|()| self.prompt(chunk));
        }
        self.start_chunk(chunk, |backend| backend.fill_and_prompt(buffer, length, fill, chunk))
    }

    fn head(&mut self, first_row: usize, samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.validator.head(first_row, samplings)?;
        self.on_last(|backend| backend.head(first_row, samplings))
    }

    fn decode(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.decode_during(rows, samplings, &mut || ())
    }

    fn decode_during(&mut self, rows: &[Row], samplings: &[Sampling], task: &mut dyn FnMut()) -> Result<Vec<Picked>> {
        self.validator.decode(rows, samplings)?;
        self.drain()?;
        let (first, handed) = (&self.slices[0], &mut self.spare[0]);
        let mut picked = first.call(|backend| backend.decode_during(rows, &[], task))?;
        first.hand_on(rows.len(), handed)?;
        for slice in &self.slices[1..] {
            let samplings = if slice.network.has_head() { samplings } else { &[] };
            picked = slice.step(rows.len(), handed, |backend| backend.decode(rows, samplings))?;
        }
        Ok(picked)
    }

    fn rewind(&mut self, sequence: usize, count: usize) -> Result<()> {
        self.validator.rewind(sequence, count)?;
        self.on_all(move |backend| backend.rewind(sequence, count))
    }

    fn draft(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.validator.draft(rows, samplings)?;
        self.on_last(|backend| backend.draft(rows, samplings))
    }

    fn limit_drafts(&mut self, vocabulary: usize) {
        // A failure stays, so the next call has it.
        let _ = self.on_all(move |backend| {
            backend.limit_drafts(vocabulary);
            Ok(())
        });
    }

    fn copy_pages(&mut self, copies: &[(u32, u32)]) -> Result<()> {
        self.validator.copy_pages(copies)?;
        let copies = copies.to_vec();
        self.on_all(move |backend| backend.copy_pages(&copies))
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.validator.copy_state(from, to)?;
        self.on_all(move |backend| backend.copy_state(from, to))
    }

    /// Each slice's bytes, after their count as a little-endian u64.
    fn export(&mut self, part: Part) -> Result<Saved> {
        self.validator.export(part)?;
        self.drain()?;
        let mut all = Saved { bytes: Vec::new(), position: 0 };
        for slice in &self.slices {
            let Saved { bytes, position } = slice.call(|backend| backend.export(part))?;
            all.bytes.extend((bytes.len() as u64).to_le_bytes());
            all.bytes.extend(bytes);
            all.position = position;
        }
        Ok(all)
    }

    fn import(&mut self, part: Part, saved: &Saved) -> Result<()> {
        self.drain()?;
        let mut rest = &saved.bytes[..];
        let mut next = |_| {
            let (count, after) = rest.split_first_chunk()?;
            let own;
            (own, rest) = after.split_at_checked(usize::try_from(u64::from_le_bytes(*count)).ok()?)?;
            Some(Saved { bytes: own.to_vec(), position: saved.position })
        };
        let each = self.slices.iter().map(&mut next).collect::<Option<Vec<_>>>().filter(|_| rest.is_empty());
        let length = saved.bytes.len();
        let each = each.ok_or_else(|| Error::Shape(format!("{length} bytes were saved, but not by these cards")))?;
        self.slices.iter().zip(each).try_for_each(|(slice, own)| slice.call(|backend| backend.import(part, &own)))?;
        self.validator.import(part, saved, length)
    }

    fn keep_all_on_card(&mut self, all_on_card: bool) {
        let _ = self.on_all(move |backend| {
            backend.keep_all_on_card(all_on_card);
            Ok(())
        });
    }

    /// The first card refills while the others do.
    fn refill_experts(&mut self) -> Result<()> {
        self.send(Message::Call(Box::new(|backend| backend.refill_experts())))?;
        self.slices[0].call(|backend| backend.refill_experts()).and(self.drain())
    }

    fn set_profiling(&mut self, on: bool) -> Result<()> {
        self.drain()?;
        self.is_profiling = on;
        self.on_all(move |backend| backend.set_profiling(on))
    }

    fn take_spans(&mut self) -> Vec<Span> {
        let (mut spans, mut first_op) = (Vec::new(), 0);
        for slice in &self.slices {
            let own = slice.call(|backend| Ok(backend.take_spans())).unwrap_or_default();
            spans.extend(own.into_iter().map(|span| Span { op: first_op + span.op, ..span }));
            first_op += slice.network.body.len();
        }
        spans.sort_by_key(|span| span.start);
        spans
    }

    fn traffic(&self) -> Option<Traffic> {
        let each = self.slices.iter().filter_map(|slice| *slice.traffic.lock().expect("no holder of this lock panics"));
        each.reduce(|mut sum, more| {
            sum += more;
            sum
        })
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.line = None;
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
