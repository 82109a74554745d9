//! Decides the work: which job starts, which chunk is read next, and what a decode pass holds. It touches no device.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use strata_kernels::backend::{Checkpoint, Limits, MAX_DECODE_ROWS};

use super::block_manager::{BlockManager, Start, Transfer};
use super::checkpoints::Purpose;
use super::costs::{CostMeter, Costs};
use super::cuts::{Layout, Reading};
use super::drafts::Drafter;
use super::job::{self, Event, Generation, Job, Progress, Summary, Task, Ticket};
use super::planner::Planner;
use super::sequence::{Output, Reply, Sequence};
use crate::chat::{Tokenizer, Turns};
use crate::models::Facts;
use crate::settings::Settings;

/// What the scheduler knows of the model and its device.
pub(super) struct Config {
    pub settings: Settings,
    pub facts: Facts,
    pub limits: Limits,
    pub tokenizer: Arc<Tokenizer>,
    pub assumed_costs: Costs,
}

pub(super) struct Scheduler {
    pub waiting: VecDeque<Ticket>,
    pub running: Vec<Sequence>,
    pub blocks: BlockManager,
    pub meter: CostMeter,
    config: Config,
    /// How many tokens the last job added to its conversation.
    last_new_tokens: usize,
}

/// The next step through one prompt.
pub(super) struct Prefill<'a> {
    pub transfers: Vec<Transfer>,
    pub sequence: &'a mut Sequence,
    /// `None` for one of the tokens that are scored in decode, which come after all chunks.
    pub chunk: Option<PlannedChunk>,
}

pub(super) struct PlannedChunk {
    /// The chunk's size as the reply reports it, with any tokens that are left to [`FirstToken`].
    pub size: usize,
    /// The positions that the chunk reads, which may be none.
    pub positions: Range<usize>,
    pub checkpoint: Option<Checkpoint>,
    /// There if the chunk is the last before a reply.
    pub first_token: Option<FirstToken>,
}

/// The pass that reads what no chunk has read of a prompt, and picks the reply's first token.
pub(super) struct FirstToken {
    /// The slot to which the sequence's state is copied before the pass.
    pub checkpoint_before: Option<usize>,
    /// The slot to which the sequence's state is copied after the pass.
    pub checkpoint_after: Option<usize>,
}

/// One decode pass over all replies.
pub(super) struct Decode<'a> {
    pub transfers: Vec<Transfer>,
    /// Each sequence, and the length to which the draft block should bring its tokens before the pass.
    pub sequences: Vec<(&'a mut Sequence, usize)>,
}

impl Scheduler {
    pub fn new(config: Config) -> Self {
        let blocks = BlockManager::new(&config.limits, config.facts.recurrent);
        let meter = CostMeter::new(config.assumed_costs);
        Self { waiting: VecDeque::new(), running: Vec::new(), blocks, meter, config, last_new_tokens: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Queues `tickets`, and drops the waiting jobs whose clients have gone.
    pub fn add(&mut self, tickets: impl IntoIterator<Item = Ticket>) {
        self.waiting.extend(tickets);
        self.waiting.retain(|ticket| !ticket.events.is_closed());
    }

    /// The sequence that the next job would take, if one waits and the batch has room.
    pub fn next_slot(&self) -> Option<usize> {
        let is_free = |slot: &usize| self.running.iter().all(|other| other.slot != *slot);
        (0..self.config.settings.batch).find(is_free).filter(|_| !self.waiting.is_empty())
    }

    /// Starts the job that has waited longest in [`Self::next_slot`]. It counts as having left the queue at `started`.
    pub fn admit(&mut self, slot: usize, started: Instant) -> Vec<Transfer> {
        let ticket = self.waiting.pop_front().expect("a job waits");
        let sequence = self.start(slot, ticket, started);
        sequence.send_progress();
        self.running.push(sequence);
        self.blocks.take_transfers()
    }

    /// Tells the waiting jobs that asked for it of their new places in the queue.
    pub fn report_places(&mut self) {
        for (ticket, ahead) in self.waiting.iter_mut().zip(self.running.len()..) {
            if std::mem::replace(&mut ticket.told_ahead, ahead) != ahead && ticket.job.reports_progress() {
                let progress = Progress { ahead, total: ticket.job.prompt.len(), ..Progress::default() };
                let _ = ticket.events.send(Event::Progress(progress));
            }
        }
    }

    fn start(&mut self, slot: usize, ticket: Ticket, started: Instant) -> Sequence {
        let reports_progress = ticket.job.reports_progress();
        let Ticket { job: Job { prompt: mut tokens, images, task }, events, permit, .. } = ticket;
        let prompt_tokens = tokens.len();
        let profile = matches!(&task, Task::Generate(generation) if generation.profile).then(Box::default);
        let settings = match &task {
            Task::Logits(scoring) => scoring.switches.over(&self.config.settings),
            Task::Generate(generation) => generation.switches.over(&self.config.settings),
        };
        let (reuses_cache, rewritten_tail, output) = match task {
            Task::Logits(scoring) => (false, 0, Output::Logits(scoring)),
            Task::Generate(generation) => {
                let reuses_cache = generation.reuse_cache;
                // The same prompt may come again, and then its last token must be read for the logits.
                let rewritten_tail = generation.rewritten_tail.max(reuses_cache.into());
                // The tail may be decoded, which an image's tokens cannot.
                let rewritten_tail =
                    rewritten_tail.min(prompt_tokens - images.last().map_or(0, |last| last.span.end()));
                let reply = self.reply(*generation, prompt_tokens, settings.spec);
                tokens.reserve_exact(reply.max_tokens);
                (reuses_cache, rewritten_tail, Output::Reply(Box::new(reply)))
            }
        };
        let reusable = if reuses_cache { &tokens[..] } else { &[] };
        let Start { cached: cached_tokens, shared, blocks } = self.blocks.start(slot, reusable, &self.running);

        let (facts, planner) = (&self.config.facts, Planner::new(&settings, self.config.limits.chunk));
        let chunked = prompt_tokens - if let Output::Logits(scoring) = &output { scoring.decoded } else { 0 };
        // Recurrent state goes back only within a pass, so the next turn needs a checkpoint from before what it will rewrite.
        let checkpoint_tail = if facts.recurrent { rewritten_tail.min(prompt_tokens - cached_tokens) } else { 0 };
        let prefill_path = job::prefill_path(&settings, facts, chunked);
        let limits = &self.config.limits;
        let layout = match &output {
            // Each running job needs two checkpoints for its end, and earlier ones would only be lost to those.
            Output::Reply(reply) if reuses_cache && limits.checkpoints > 2 * limits.sequences => Reading {
                unread: cached_tokens..prompt_tokens - checkpoint_tail,
                turns: &Turns::of(&tokens, &self.config.tokenizer),
                shared,
                answers_user: reply.answers_user,
                interval_quota: self.blocks.rung_quota(),
            }
            .layout(planner, prompt_tokens),
            _ => Layout { chunks: planner.chunks(chunked - cached_tokens).into(), ..Layout::default() },
        };
        Sequence {
            slot,
            tokens,
            read: cached_tokens,
            layout,
            stable: prompt_tokens.saturating_sub(rewritten_tail),
            blocks,
            output,
            summary: Summary {
                prompt_tokens,
                cached_tokens,
                images: images.len(),
                prefill_path,
                checkpoint_tail,
                profile,
                ..Summary::default()
            },
            images: Some(images),
            started,
            reuses_cache,
            reports_progress,
            events,
            unsent: Vec::new(),
            permit,
        }
    }

    fn reply(&self, generation: Generation, prompt_tokens: usize, most_rows: usize) -> Reply {
        let Config { facts, limits, tokenizer, assumed_costs, .. } = &self.config;
        let end_tokens = tokenizer.end_tokens().iter().copied().filter(|&token| (token as usize) < facts.vocabulary);
        let max_tokens = generation.max_tokens.min(limits.context - prompt_tokens);
        // With a share for the CPU, timing changes a reply's rounding anyway.
        let has_cpu_share = !generation.all_on_card && limits.offload.is_some_and(|offload| offload.shares_decode());
        let fixed_costs = (generation.repeats && !has_cpu_share).then_some(*assumed_costs);
        let drafter = || Drafter::new(fixed_costs, prompt_tokens + max_tokens, facts.has_draft_block);
        let drafter = (most_rows > 1).then(drafter);
        Reply::new(Generation { max_tokens, ..generation }, prompt_tokens, end_tokens.collect(), drafter, most_rows)
    }

    /// The shortest prompt goes first, so that a short question does not wait for a long document.
    pub fn schedule_prefill(&mut self) -> Option<Prefill<'_>> {
        let reading = self.running.iter_mut().filter(|sequence| sequence.is_reading());
        let sequence = reading.min_by_key(|sequence| sequence.tokens.len() - sequence.read)?;
        let chunk = sequence.layout.chunks.pop_front().map(|size| plan_chunk(sequence, size, &mut self.blocks));
        Some(Prefill { transfers: self.blocks.take_transfers(), sequence, chunk })
    }

    /// Shares a pass's rows among the replies, and gives each its looked-up drafts and its pages.
    pub fn schedule_decode(&mut self) -> Option<Decode<'_>> {
        let decoding: Vec<_> = self.running.iter_mut().filter(|sequence| sequence.is_decoding()).collect();
        let most_drafts = MAX_DECODE_ROWS.checked_div(decoding.len())? - 1;
        let (batch, mut sequences) = (decoding.len(), Vec::with_capacity(decoding.len()));
        for sequence in decoding {
            let end = sequence.draft(most_drafts, &self.meter.costs, batch) + sequence.tokens.len();
            self.blocks.grow(sequence, end);
            sequences.push((sequence, end));
        }
        Some(Decode { transfers: self.blocks.take_transfers(), sequences })
    }

    /// The index of a sequence that is over, and the transfers to make before it is retired.
    pub fn next_ended(&mut self) -> Option<(usize, Vec<Transfer>)> {
        let index = self.running.iter().position(Sequence::is_over)?;
        self.blocks.checkpoint(&self.running[index]);
        Some((index, self.blocks.take_transfers()))
    }

    /// Takes a sequence out of the batch. Its tokens and blocks stay in the conversation cache.
    pub fn retire(&mut self, index: usize) -> Sequence {
        let mut sequence = self.running.remove(index);
        self.last_new_tokens = sequence.read.saturating_sub(sequence.summary.cached_tokens);
        self.blocks.release(&mut sequence);
        sequence
    }

    /// Work for an idle time: the first write to one more of the pages that a job like the last would take.
    pub fn schedule_prefault(&mut self) -> Option<Vec<Transfer>> {
        self.blocks.prefault_page(self.last_new_tokens);
        Some(self.blocks.take_transfers()).filter(|transfers| !transfers.is_empty())
    }
}

/// Plans a sequence's next chunk, whose `size` has just been taken from its list.
fn plan_chunk(sequence: &mut Sequence, size: usize, blocks: &mut BlockManager) -> PlannedChunk {
    let Summary { prompt_tokens, checkpoint_tail, .. } = sequence.summary;
    let (start, is_last) = (sequence.read, sequence.layout.chunks.is_empty());
    // Sent again, a prompt goes on from the cache with one decode pass over its tail, which rounds otherwise than a
    // chunk. So a reply that must repeat takes that pass the first time too.
    let repeats = matches!(&sequence.output, Output::Reply(reply) if reply.repeats);
    let tail_start = prompt_tokens - checkpoint_tail.max(repeats.into());
    let end = match start < tail_start {
        true if repeats => tail_start.min(start + size),
        true => start + size,
        false => start,
    };
    blocks.grow(sequence, if is_last { prompt_tokens } else { end });
    let starts_reply = is_last && matches!(sequence.output, Output::Reply(_));
    if let Some((_, purpose)) = sequence.layout.checkpoints.pop_front_if(|(position, _)| *position == end) {
        let checkpoint = blocks.checkpoint_slot(sequence, end, purpose).map(|slot| Checkpoint { slot, tail: 0 });
        return PlannedChunk { size, positions: start..end, checkpoint, first_token: None };
    }
    let anchors = matches!(&sequence.output, Output::Reply(reply) if reply.answers_user);
    let mut slot_at = |position, is_wanted: bool| {
        is_wanted.then(|| blocks.checkpoint_slot(sequence, position, Purpose::Prompt { anchors })).flatten()
    };
    let reaches_tail = start < end && checkpoint_tail > 0 && tail_start <= end;
    let checkpoint = slot_at(tail_start, reaches_tail).map(|slot| Checkpoint { slot, tail: end - tail_start });
    let first_token = starts_reply.then(|| FirstToken {
        checkpoint_before: slot_at(end, checkpoint_tail > 0 && end + checkpoint_tail == prompt_tokens),
        checkpoint_after: slot_at(prompt_tokens, checkpoint_tail == 0),
    });
    PlannedChunk { size, positions: start..end, checkpoint, first_token }
}
