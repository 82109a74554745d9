//! Runs the jobs of one request: one for each of its prompts, times the copies that it asks of each.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::error::ApiError;
use super::fields::Result;
use super::http::{Running, Share};
use super::reply::{Ending, ReplyEvent, ReplyReader, StopReason};
use super::report::Report;
use super::request::Prepared;
use crate::images::PlacedImage;
use crate::session::{Engine, Generation, Job, Refusal, Task};

/// How long a request that has begun waits before it tries the full queue again.
const RETRY: Duration = Duration::from_millis(20);

/// The jobs of a request. Choice `i` is copy `i % copies` of prompt `i / copies`.
pub struct Batch {
    pub prompts: Vec<Vec<u32>>,
    /// Of a chat's prompt, which comes alone.
    pub images: Vec<PlacedImage>,
    pub copies: usize,
    /// With its grammar and parser. A lone job takes it, and others copy it.
    generation: Option<Box<Generation>>,
    reader: ReplyReader,
}

impl From<Prepared> for Batch {
    fn from(Prepared { job: Job { prompt, images, task }, reader, .. }: Prepared) -> Self {
        let Task::Generate(generation) = task else { unreachable!("a request generates") };
        Self { prompts: vec![prompt], images, copies: 1, generation: Some(generation), reader }
    }
}

impl Batch {
    pub fn choices(&self) -> usize {
        self.prompts.len() * self.copies
    }

    pub fn generation(&mut self) -> &mut Generation {
        self.generation.as_mut().expect("no lone job has started")
    }
}

pub struct Choices {
    batch: Batch,
    engine: Arc<Engine>,
    share: Arc<Share>,
    /// The request asks for no tokens. A job must write one, which is dropped.
    is_silent: bool,
    /// The index of the next choice to start.
    next: usize,
    open: Vec<Choice>,
    /// Complete once [`Self::has_ended`].
    pub report: Report,
}

struct Choice {
    index: usize,
    running: Running,
    reader: ReplyReader,
    has_read_prompt: bool,
}

impl Choices {
    /// Queues the first job. Only that one can be refused for a full queue.
    pub fn start(mut batch: Batch, engine: Arc<Engine>, share: Share, ignored: Vec<String>) -> Result<Self> {
        let max_tokens = &mut batch.generation().max_tokens;
        let is_silent = std::mem::replace(max_tokens, (*max_tokens).max(1)) == 0;
        let report = Report { ignored, ..Report::default() };
        let mut choices = Self { batch, engine, share: share.into(), is_silent, next: 0, open: Vec::new(), report };
        choices.start_next()?;
        Ok(choices)
    }

    pub fn share(&self) -> &Share {
        &self.share
    }

    pub fn has_ended(&self) -> bool {
        self.open.is_empty() && self.next == self.batch.choices()
    }

    pub fn first_unfinished(&self) -> usize {
        self.open.first().map_or(self.next, |choice| choice.index)
    }

    /// The next event of any choice, with that choice's index. It may be cancelled without loss.
    pub async fn next(&mut self) -> Result<(usize, ReplyEvent)> {
        loop {
            if self.may_start_next() {
                match self.start_next() {
                    Err(Refusal::QueueFull) if self.open.is_empty() => {
                        tokio::time::sleep(RETRY).await;
                        continue;
                    }
                    Err(Refusal::QueueFull) => {}
                    outcome => outcome?,
                }
            }
            let (place, event) = std::future::poll_fn(|context| {
                let ready = |(place, choice): (usize, &mut Choice)| match choice.running.poll_next(context) {
                    Poll::Ready(event) => Some((place, event)),
                    Poll::Pending => None,
                };
                self.open.iter_mut().enumerate().find_map(ready).map_or(Poll::Pending, Poll::Ready)
            })
            .await;
            let choice = &mut self.open[place];
            let (index, mut event) = (choice.index, choice.reader.read(event).map_err(ApiError::failed)?);
            match &mut event {
                ReplyEvent::Delta(delta) if !delta.is_prompt && self.is_silent => continue,
                ReplyEvent::Delta(delta) => choice.has_read_prompt |= !delta.is_prompt,
                ReplyEvent::End(ending) => {
                    self.open.remove(place);
                    self.count(index, ending);
                }
                ReplyEvent::Progress(_) => {}
            }
            return Ok((index, event));
        }
    }

    /// A job starts once the one before it has read its prompt. So it finds their shared start in the conversation cache,
    /// and a request has at most one job in the queue.
    fn may_start_next(&self) -> bool {
        self.next < self.batch.choices()
            && self.open.len() < self.engine.settings.batch
            && self.open.last().is_none_or(|choice| choice.has_read_prompt)
    }

    fn start_next(&mut self) -> std::result::Result<(), Refusal> {
        let (batch, index) = (&mut self.batch, self.next);
        let (prompt, copy) = (index / batch.copies, index % batch.copies);
        // A refused job is lost, so only one that is not tried again may take the originals.
        let (prompt, mut generation) = match batch.generation.take_if(|_| batch.prompts.len() * batch.copies == 1) {
            Some(generation) => (std::mem::take(&mut batch.prompts[0]), generation),
            None => (batch.prompts[prompt].clone(), Box::new(batch.generation().clone())),
        };
        generation.sampling.seed = generation.sampling.seed.wrapping_add(copy as u64);
        let job = Job { prompt, images: batch.images.clone(), task: Task::Generate(generation) };
        let running = Running::start(&self.engine, job, self.share.clone())?;
        self.open.push(Choice { index, running, reader: batch.reader.clone(), has_read_prompt: false });
        self.next += 1;
        Ok(())
    }

    fn count(&mut self, index: usize, ending: &mut Ending) {
        if self.is_silent {
            (ending.reason, ending.stop, ending.summary.generated) = (StopReason::Length, None, 0);
        }
        let (usage, summary) = (&mut self.report.usage, &mut ending.summary);
        if index.is_multiple_of(self.batch.copies) {
            usage.prompt += summary.prompt_tokens;
            usage.cached += summary.cached_tokens;
        }
        usage.generated += summary.generated;
        usage.reasoning += ending.reasoning_tokens;
        // A request may have thousands of choices, so only the report keeps a summary.
        let summary = std::mem::take(summary);
        if index == 0 {
            self.report.summary = summary;
        }
    }
}
