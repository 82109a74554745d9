//! Continuous batching: each turn reads one chunk of one prompt, then decodes all replies in one pass.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use anyhow::Result;
use strata_kernels::backend::{Checkpoint, Chunk, MAX_DECODE_ROWS, Row, Sampling, Traffic};

use super::cache::{Cache, Resume};
use super::drafts::Drafter;
use super::job::{self, Ticket};
use super::places::Places;
use super::sequence::{Output, Reply, Sequence};
use super::{Activity, Engine, Event, Finish, Generation, Job, Planner, Summary, Task};
use crate::chat::Tokenizer;
use crate::load::{Model, NotFinite, tokens_of};
use crate::settings::Settings;

pub struct Scheduler {
    queue: mpsc::Receiver<Ticket>,
    waiting: VecDeque<Ticket>,
    running: Vec<Sequence>,
    activity: Arc<Activity>,
    runner: Runner,
    /// That the last job added to its conversation.
    last_new_tokens: usize,
    /// Off where the log shares a terminal with the reply, which is still being printed when its job ends.
    pub logs_summaries: bool,
}

/// Takes sequences through the model.
struct Runner {
    model: Model,
    cache: Cache,
    places: Places,
    tokenizer: Arc<Tokenizer>,
    planner: Planner,
    settings: Settings,
}

impl Scheduler {
    pub(super) fn new(model: Model, queue: mpsc::Receiver<Ticket>, engine: &Engine) -> Self {
        let places = Places::new(model.limits());
        let runner = Runner {
            cache: Cache::new(model.limits(), places.pages(), model.facts().recurrent),
            places,
            model,
            tokenizer: engine.chat.tokenizer().clone(),
            planner: engine.planner,
            settings: engine.settings.clone(),
        };
        Self {
            queue,
            waiting: VecDeque::new(),
            running: Vec::new(),
            activity: engine.activity.clone(),
            runner,
            last_new_tokens: 0,
            logs_summaries: true,
        }
    }

    /// Moves pages about as a card would that had only `resident` of them in VRAM.
    #[cfg(test)]
    pub(super) fn spill_beyond(&mut self, resident: usize) {
        let Runner { model, cache, places, .. } = &mut self.runner;
        *places = Places::new(&strata_kernels::backend::Limits { resident_pages: Some(resident), ..*model.limits() });
        *cache = Cache::new(model.limits(), places.pages(), model.facts().recurrent);
    }

    /// Serves until the engine is dropped. A device that has failed once cannot be trusted, so an error ends all jobs.
    pub fn run(mut self) -> Result<()> {
        loop {
            if self.running.is_empty() && self.waiting.is_empty() {
                let Some(ticket) = self.await_ticket()? else { return Ok(()) };
                self.waiting.push_back(ticket);
            }
            if let Err(error) = self.turn() {
                self.send_tokens();
                self.waiting.extend(self.queue.try_iter());
                let running = self.running.iter().map(|sequence| &sequence.events);
                for events in running.chain(self.waiting.iter().map(|ticket| &ticket.events)) {
                    let _ = events.send(Event::Failed(format!("{error:#}")));
                }
                return Err(error);
            }
        }
    }

    /// RAM is slow when it is first written. So an idle CPU writes the pages that a job like the last would take.
    fn await_ticket(&mut self) -> Result<Option<Ticket>> {
        let Runner { model, cache, places, .. } = &mut self.runner;
        while model.device().free_vram.is_none()
            && let Some(page) = cache.unwritten_page(self.last_new_tokens)
        {
            match self.queue.try_recv() {
                Err(mpsc::TryRecvError::Empty) => model.copy_pages(&[(places.of(0), places.of(page))])?,
                received => return Ok(received.ok()),
            }
        }
        Ok(self.queue.recv().ok())
    }

    /// Admits what has come, and runs one chunk and one decode pass.
    pub fn turn(&mut self) -> Result<()> {
        self.admit()?;
        if self.running.iter().any(Sequence::is_reading) {
            self.send_tokens();
        }
        // The shortest prompt goes first, so that a short question does not wait for a long document.
        let reading = self.running.iter_mut().filter(|sequence| sequence.is_reading());
        if let Some(sequence) = reading.min_by_key(|sequence| sequence.tokens.len() - sequence.read) {
            let before = self.runner.model.traffic();
            match self.runner.read_chunk(sequence) {
                Err(error) if error.is::<NotFinite>() => spoil(sequence),
                outcome => outcome?,
            }
            sequence.summary.count_experts(self.runner.traffic_since(before));
            self.retire()?;
        }
        self.runner.decode(&mut self.running)?;
        self.retire()
    }

    fn send_tokens(&mut self) {
        self.running.iter_mut().for_each(Sequence::send_tokens);
    }

    fn admit(&mut self) -> Result<()> {
        self.waiting.extend(self.queue.try_iter());
        self.waiting.retain(|ticket| !ticket.events.is_closed());
        while let Some(slot) = (0..self.runner.settings.batch).find(|&slot| self.running.iter().all(|s| s.slot != slot))
            && let Some(ticket) = self.waiting.pop_front()
        {
            self.send_tokens();
            self.running.push(self.runner.start(slot, ticket, &self.running)?);
            self.activity.running.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }

    fn retire(&mut self) -> Result<()> {
        while let Some(index) = self.running.iter().position(Sequence::is_over) {
            self.send_tokens();
            self.runner.checkpoint(&mut self.running[index])?;
            let reusable = self.running[index].reusable().len();
            let Sequence { slot, mut tokens, read, stable, holding, summary, events, place, .. } =
                self.running.remove(index);
            self.last_new_tokens = read.saturating_sub(summary.cached_tokens);
            tokens.truncate(reusable);
            self.runner.cache.store(tokens, stable, holding);
            self.runner.places.release(slot);

            // All is settled before the client hears, so its next request finds its place free and the counters true.
            self.activity.running.fetch_sub(1, Ordering::Relaxed);
            let experts = self.runner.model.traffic().unwrap_or_default();
            self.activity.totals.lock().expect("no holder panics").add(&summary, experts);
            drop(place);
            if self.logs_summaries {
                tracing::info!("{summary}");
            }
            let _ = events.send(Event::Done(summary));
        }
        Ok(())
    }
}

/// Fails a job whose logits are not finite. Its pages and state hold NaNs too, so the cache gets none of them.
fn spoil(sequence: &mut Sequence) {
    tracing::error!("{NotFinite}");
    sequence.fail(NotFinite.to_string());
    sequence.read = 0;
}

impl Runner {
    fn start(&mut self, slot: usize, ticket: Ticket, running: &[Sequence]) -> Result<Sequence> {
        let started = Instant::now();
        let Ticket { job: Job { prompt: mut tokens, task }, events, place } = ticket;
        let prompt_tokens = tokens.len();
        let (resume, rewritten_tail, output) = match task {
            Task::Logits(scoring) => (Resume::default(), 0, Output::Logits(scoring)),
            Task::Generate(generation) => {
                let running: Vec<_> = running.iter().map(|other| (other.reusable(), &other.holding)).collect();
                let resume =
                    if generation.reuse_cache { self.cache.resume(&tokens, &running) } else { Resume::default() };
                // The same prompt may come again, and then its last token must be read for the logits.
                let rewritten_tail = generation.rewritten_tail.max(generation.reuse_cache.into());
                let reply = self.reply(*generation, prompt_tokens);
                tokens.reserve_exact(reply.max_tokens);
                (resume, rewritten_tail, Output::Reply(Box::new(reply)))
            }
        };
        let Resume { position, holding, copy_page, state_slot } = resume;
        if let Some((from, to)) = copy_page {
            self.model.copy_pages(&[(self.places.of(from), self.places.of(to))])?;
        }
        if let Some(from) = state_slot {
            self.model.copy_state(from, slot)?;
        }
        self.map_pages(slot, &holding.pages, holding.pages.len())?;

        let chunked = prompt_tokens - if let Output::Logits(scoring) = &output { scoring.decoded } else { 0 };
        let chunks = self.planner.chunks(chunked - position);
        // Recurrent state goes back only within a pass, so the next turn needs a checkpoint from before what it will rewrite.
        let checkpoint_tail =
            if self.model.facts().recurrent { rewritten_tail.min(prompt_tokens - position) } else { 0 };
        let prefill_path = job::prefill_path(&self.settings, self.model.facts(), chunked);
        let summary =
            Summary { prompt_tokens, cached_tokens: position, prefill_path, checkpoint_tail, ..Summary::default() };
        let stable = prompt_tokens.saturating_sub(rewritten_tail);
        Ok(Sequence {
            slot,
            tokens,
            read: position,
            chunks: chunks.into(),
            stable,
            holding,
            output,
            summary,
            started,
            events,
            unsent: Vec::new(),
            place,
        })
    }

    fn reply(&self, generation: Generation, prompt_tokens: usize) -> Reply {
        let (facts, context) = (self.model.facts(), self.model.limits().context);
        let max_tokens = generation.max_tokens.min(context - prompt_tokens);
        let end_tokens =
            self.tokenizer.end_tokens().iter().copied().filter(|&token| (token as usize) < facts.vocabulary);
        // A further row brings its own experts, and a CPU has little arithmetic to spare.
        let row_cost = match (self.model.device().free_vram, facts.has_experts) {
            (Some(_), true) if self.model.traffic().is_none() => 0.3,
            (_, true) => 0.45,
            (None, false) => 0.3,
            (Some(_), false) => 0.2,
        };
        let drafter = || Drafter::new(row_cost, prompt_tokens + max_tokens, facts.has_draft_block);
        let drafter = (self.settings.spec > 1).then(drafter);
        Reply::new(Generation { max_tokens, ..generation }, prompt_tokens, end_tokens.collect(), drafter)
    }

    fn traffic_since(&self, before: Option<Traffic>) -> Option<Traffic> {
        Some(self.model.traffic()? - before?)
    }

    fn make_room(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<()> {
        let filled = sequence.holding.pages.len();
        self.cache.grow(&mut sequence.holding, tokens);
        if sequence.holding.pages.len() > filled {
            self.map_pages(sequence.slot, &sequence.holding.pages, filled)?;
        }
        Ok(())
    }

    /// See [`Places::assign`].
    fn map_pages(&mut self, slot: usize, pages: &[u32], filled: usize) -> Result<()> {
        let copies = self.places.assign(slot, pages, filled, |page| self.cache.is_held(page));
        self.model.copy_pages(&copies)?;
        let mut changed = if copies.is_empty() { slot..slot + 1 } else { 0..self.settings.batch };
        changed.try_for_each(|slot| self.model.map_pages(slot, &self.places.table(slot)))
    }

    /// The slot for the sequence's state at `position`, if it should be kept.
    fn checkpoint_slot(&mut self, sequence: &mut Sequence, position: usize) -> Option<usize> {
        let Output::Reply(reply) = &sequence.output else { return None };
        let anchors = reply.answers_user && position <= sequence.stable;
        self.cache.checkpoint(&mut sequence.holding, position, anchors)
    }

    fn checkpoint(&mut self, sequence: &mut Sequence) -> Result<()> {
        let slot = self.checkpoint_slot(sequence, sequence.read);
        slot.map_or(Ok(()), |slot| self.model.copy_state(sequence.slot, slot))
    }

    fn read_chunk(&mut self, sequence: &mut Sequence) -> Result<()> {
        self.model.keep_all_on_card(sequence.all_on_card());
        let Some(size) = sequence.chunks.pop_front() else { return self.score_step(sequence) };
        let Summary { prompt_tokens, checkpoint_tail, prefill_path, .. } = sequence.summary;
        let (start, last) = (sequence.read, sequence.chunks.is_empty());
        // Sent again, a prompt goes on from the cache with one decode pass over its tail, which rounds otherwise than a
        // chunk. So a reply that must repeat takes that pass the first time too.
        let repeats = matches!(&sequence.output, Output::Reply(reply) if reply.repeats);
        let tail_start = prompt_tokens - checkpoint_tail.max(repeats.into());
        // What no chunk reads waits for `pick_first_token`.
        let end = match start < tail_start {
            true if repeats => tail_start.min(start + size),
            true => start + size,
            false => start,
        };
        self.make_room(sequence, if last { prompt_tokens } else { end })?;
        if start < end {
            let reaches_tail = checkpoint_tail > 0 && tail_start <= end;
            let slot = reaches_tail.then(|| self.checkpoint_slot(sequence, tail_start)).flatten();
            let checkpoint = slot.map(|slot| Checkpoint { slot, tail: end - tail_start });
            let tokens = &sequence.tokens[start..end];
            let next = &sequence.tokens[end..][..sequence.chunks.front().copied().unwrap_or(0)];
            self.model
                .prompt_before(&Chunk { sequence: sequence.slot, start, tokens, prefill_path, checkpoint }, next)?;
        }
        sequence.read = end;
        sequence.summary.chunks.push(size);
        sequence.summary.prompt_time = sequence.started.elapsed();
        match &sequence.output {
            Output::Logits(scoring) => {
                self.send_logits(sequence, &scoring.positions, start..end)?;
                if end == prompt_tokens {
                    sequence.summary.finish = Finish::Stop;
                }
            }
            Output::Reply(reply) if last => {
                let sampling = reply.sampler.sampling(&sequence.tokens);
                self.pick_first_token(sequence, end - start, sampling)?;
            }
            Output::Reply(_) => {}
        }
        Ok(())
    }

    fn send_logits(&mut self, sequence: &Sequence, positions: &[usize], chunk: Range<usize>) -> Result<()> {
        let [first, end] = [chunk.start, chunk.end].map(|edge| positions.partition_point(|&position| position < edge));
        for rows in positions[first..end].chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(MAX_DECODE_ROWS)) {
            self.model.head(rows[0] - chunk.start, &vec![Sampling::GREEDY; rows.len()])?;
            sequence.send(Event::Logits(self.model.logits(0..rows.len())?));
        }
        Ok(())
    }

    /// Reads one of the tokens that are scored in decode. It has the pass to itself, so that its bits repeat.
    fn score_step(&mut self, sequence: &mut Sequence) -> Result<()> {
        let Output::Logits(scoring) = &sequence.output else { return Ok(()) };
        let position = sequence.read;
        let row = Row { sequence: sequence.slot, position, token: sequence.tokens[position] };
        self.model.decode(&[row], &[Sampling::GREEDY])?;
        if scoring.positions.binary_search(&position).is_ok() {
            sequence.send(Event::Logits(self.model.logits(0..1)?));
        }
        sequence.read += 1;
        if sequence.read == sequence.tokens.len() {
            sequence.summary.finish = Finish::Stop;
        }
        Ok(())
    }

    /// What no chunk has read of the tail runs as one decode pass, which costs far less than one more chunk.
    fn pick_first_token(&mut self, sequence: &mut Sequence, chunk_rows: usize, sampling: Sampling) -> Result<()> {
        let row = |position| Row { sequence: sequence.slot, position, token: sequence.tokens[position] };
        let unread: Vec<Row> = (sequence.read..sequence.tokens.len()).map(row).collect();
        let tail = sequence.summary.checkpoint_tail;
        let mut picks = if unread.is_empty() {
            self.model.head(chunk_rows - 1, &[sampling])?
        } else {
            if unread.len() == tail {
                self.checkpoint(sequence)?;
            }
            let mut samplings = vec![Sampling::GREEDY; unread.len() - 1];
            samplings.push(sampling);
            self.model.decode(&unread, &samplings)?
        };
        let row = picks.len() - 1;
        let logits = sequence.wants_logprobs().then(|| self.model.logits(row..row + 1)).transpose()?;
        sequence.read = sequence.tokens.len();
        sequence.steer(sequence.read - 1, &mut picks[row..], |_| self.model.logits(row..row + 1))?;
        sequence.emit(picks[row], logits.as_deref(), &self.tokenizer);
        if tail == 0 { self.checkpoint(sequence) } else { Ok(()) }
    }

    fn decode(&mut self, running: &mut [Sequence]) -> Result<()> {
        let mut decoding: Vec<&mut Sequence> = running.iter_mut().filter(|sequence| sequence.is_decoding()).collect();
        let Some(rows_each) = MAX_DECODE_ROWS.checked_div(decoding.len()) else { return Ok(()) };
        self.model.keep_all_on_card(decoding.iter().any(|sequence| sequence.all_on_card()));
        self.draft(&mut decoding, rows_each.min(self.settings.spec) - 1)?;
        decoding.retain(|sequence| !sequence.is_answered());
        if decoding.is_empty() {
            return Ok(());
        }
        let (rows, samplings): (Vec<_>, Vec<_>) = decoding
            .iter()
            .flat_map(|sequence| (sequence.read..sequence.tokens.len()).map(|position| sequence.step_at(position)))
            .unzip();
        let before = self.model.traffic();
        let send_tokens = || decoding.iter_mut().for_each(|sequence| sequence.send_tokens());
        let picks = self.model.decode_during(&rows, &samplings, send_tokens)?;
        let mut first = 0;
        for sequence in decoding {
            sequence.summary.count_experts(self.traffic_since(before));
            let end = sequence.tokens.len();
            let own = first..first + end - sequence.read;
            first = own.end;
            let Ok(mut picks) = tokens_of(&picks[own.clone()]) else {
                spoil(sequence);
                continue;
            };
            let logits = sequence.wants_logprobs().then(|| self.model.logits(own.clone())).transpose()?;
            let row_logits = |row| self.model.logits(own.start + row..own.start + row + 1);
            sequence.steer(sequence.read, &mut picks, row_logits)?;
            sequence.verify(&picks, logits.as_deref(), &self.tokenizer);
            if sequence.read < end {
                self.model.rewind(sequence.slot, end - sequence.read)?;
            }
        }
        Ok(())
    }

    /// Appends up to `most` drafts to each sequence, and makes room for its pass. The draft block draws with the very
    /// seed that the model will, so the two agree more often than independent draws would.
    fn draft(&mut self, decoding: &mut [&mut Sequence], most: usize) -> Result<()> {
        let mut drafting = Vec::new();
        for sequence in decoding {
            let end = sequence.draft(most) + sequence.tokens.len();
            self.make_room(sequence, end)?;
            drafting.push((sequence, end));
        }
        loop {
            drafting.retain(|(sequence, end)| sequence.tokens.len() < *end && !sequence.is_answered());
            if drafting.is_empty() {
                return Ok(());
            }
            drafting.iter_mut().for_each(|(sequence, _)| sequence.send_tokens());
            let (rows, samplings): (Vec<_>, Vec<_>) =
                drafting.iter().map(|(sequence, _)| sequence.step_at(sequence.tokens.len() - 1)).unzip();
            let picks = self.model.draft(&rows, &samplings)?;
            for ((sequence, _), pick) in drafting.iter_mut().zip(picks) {
                match pick {
                    Some(token) => sequence.tokens.push(token),
                    None => spoil(sequence),
                }
            }
        }
    }
}
