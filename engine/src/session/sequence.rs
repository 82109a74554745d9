//! A running job: its tokens, and what it tells its client.

use std::time::Instant;

use anyhow::Result;
use strata_kernels::backend::{Row, Sampling};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use super::conversation_cache::BlockList;
use super::costs::Costs;
use super::cuts::Layout;
use super::drafts::Drafter;
use super::sampler::{self, Sampler};
use super::status::JobStatus;
use super::{Event, Finish, Generation, Logprobs, Progress, Scoring, Summary, Token};
use crate::chat::{Guide, ReplyParser, Tokenizer};
use crate::images::PlacedImage;
use crate::load::NotFinite;

pub(super) struct Sequence {
    /// The back end's sequence.
    pub slot: usize,
    /// The prompt, then the reply.
    pub tokens: Vec<u32>,
    /// The prompt's, until the model has been told of them before the first chunk.
    pub images: Option<Vec<PlacedImage>>,
    /// How many of `tokens` the model has read.
    pub read: usize,
    /// What is left to read of the prompt.
    pub layout: Layout,
    /// The prompt's length, less what the next turn will rewrite.
    pub stable: usize,
    pub blocks: BlockList,
    pub output: Output,
    pub summary: Summary,
    pub started: Instant,
    /// See [`Generation::reuse_cache`].
    pub reuses_cache: bool,
    /// See [`Generation::reports_progress`].
    pub reports_progress: bool,
    pub events: UnboundedSender<Event>,
    /// Waking the client takes long enough to slow a fast card, so these wait until its next step has started.
    pub unsent: Vec<Token>,
    /// See [`super::job::Ticket::permit`].
    pub permit: OwnedSemaphorePermit,
}

pub(super) enum Output {
    Reply(Box<Reply>),
    Logits(Scoring),
}

pub(super) struct Reply {
    pub sampler: Sampler,
    pub drafter: Option<Drafter>,
    /// The most rows that it may have in a decode pass.
    pub most_rows: usize,
    pub until: Option<ReplyParser>,
    pub guide: Option<Guide>,
    pub answers_user: bool,
    pub max_tokens: usize,
    pub logprobs: Option<usize>,
    pub scores_prompt: bool,
    pub all_on_card: bool,
    /// See [`Generation::repeats`]. False if the reply does not use the conversation cache.
    pub repeats: bool,
}

impl Reply {
    pub fn new(
        generation: Generation,
        prompt_tokens: usize,
        end_tokens: Vec<u32>,
        drafter: Option<Drafter>,
        most_rows: usize,
    ) -> Self {
        Self {
            sampler: Sampler::new(generation.sampling, end_tokens, prompt_tokens),
            drafter,
            most_rows,
            until: generation.until,
            guide: generation.guide,
            answers_user: generation.answers_user,
            max_tokens: generation.max_tokens,
            logprobs: generation.logprobs,
            scores_prompt: generation.scores_prompt,
            all_on_card: generation.all_on_card,
            repeats: generation.repeats && generation.reuse_cache,
        }
    }
}

impl Sequence {
    /// Whether it has its answer, or nobody to give it to.
    pub fn is_over(&self) -> bool {
        self.is_answered() || self.events.is_closed()
    }

    pub fn is_answered(&self) -> bool {
        self.summary.finish != Finish::Cancelled
    }

    pub fn is_reading(&self) -> bool {
        !self.is_over() && !self.is_decoding()
    }

    /// Whether it is writing a reply.
    pub fn is_decoding(&self) -> bool {
        matches!(self.output, Output::Reply(_)) && self.layout.chunks.is_empty() && !self.is_over()
    }

    /// The tokens whose reading another prompt may take over.
    pub fn reusable(&self) -> &[u32] {
        if matches!(self.output, Output::Reply(_)) { &self.tokens[..self.read] } else { &[] }
    }

    /// See [`Generation::all_on_card`].
    pub fn all_on_card(&self) -> bool {
        match &self.output {
            Output::Reply(reply) => reply.all_on_card,
            Output::Logits(scoring) => scoring.all_on_card,
        }
    }

    pub fn wants_logprobs(&self) -> bool {
        matches!(&self.output, Output::Reply(reply) if reply.logprobs.is_some())
    }

    pub fn send(&self, event: Event) {
        // A client that has gone is noticed before the next pass.
        let _ = self.events.send(event);
    }

    pub fn status(&self) -> JobStatus {
        let Summary { prompt_tokens: total, cached_tokens: cached, prompt_time: elapsed, generated, .. } = self.summary;
        let prompt = Progress { ahead: 0, total, cached, processed: self.read.min(total), elapsed };
        JobStatus { prompt, generated, decode_rate: self.summary.decode_rate() }
    }

    pub fn send_progress(&self) {
        if self.reports_progress {
            self.send(Event::Progress(self.status().prompt));
        }
    }

    /// Sends the tokens that wait. It must come before any other work that takes time, and before any other event.
    pub fn send_tokens(&mut self) {
        std::mem::take(&mut self.unsent).into_iter().for_each(|token| self.send(Event::Token(token)));
    }

    /// Ends this job, and no other, with an error.
    pub fn fail(&mut self, cause: String) {
        self.send_tokens();
        self.send(Event::Failed(cause));
        self.summary.finish = Finish::Length;
    }

    /// Fails a job whose logits are not finite. Its pages and state hold NaNs too, so the cache gets none of them.
    pub fn spoil(&mut self) {
        tracing::error!("{NotFinite}");
        self.fail(NotFinite.to_string());
        self.read = 0;
    }

    /// Appends the looked-up drafts that should pay, up to `most`, or returns how many the draft block should make.
    pub fn draft(&mut self, most: usize, costs: &Costs, batch: usize) -> usize {
        let Output::Reply(reply) = &mut self.output else { return 0 };
        let Some(drafter) = &mut reply.drafter else { return 0 };
        let most = most.min(reply.most_rows - 1);
        drafter.draft(&mut self.tokens, most.min(reply.max_tokens - self.summary.generated - 1), costs, batch);
        drafter.block_drafts
    }

    /// The row of a token, and how to pick the one after it.
    pub fn step_at(&self, position: usize) -> (Row, Sampling) {
        let Output::Reply(reply) = &self.output else { unreachable!("logits end with their prompt") };
        let row = Row { sequence: self.slot, position, token: self.tokens[position] };
        (row, reply.sampler.sampling(&self.tokens[..=position]))
    }

    /// Replaces the picks that the grammar forbids, as far as the drafts hold. The first pick follows the token at
    /// `position`, and `logits` gives a pick's row. A grammar that fails ends this reply and no other.
    pub fn steer(
        &mut self,
        position: usize,
        picks: &mut [u32],
        mut logits: impl FnMut(usize) -> Result<Vec<f32>>,
    ) -> Result<()> {
        let Output::Reply(reply) = &mut self.output else { return Ok(()) };
        let Some(guide) = &mut reply.guide else { return Ok(()) };
        for (row, pick) in picks.iter_mut().enumerate() {
            let (history, drafts) = self.tokens.split_at(position + row + 1);
            let steered = match guide.accept(*pick) {
                Ok(false) => sampler::pick_again(logits(row)?, reply.sampler.sampling(history), guide),
                accepted => accepted.map(|_| *pick),
            };
            match steered {
                Ok(token) => *pick = token,
                Err(cause) => {
                    self.fail(format!("the reply could not be held to its schema: {cause}"));
                    break;
                }
            }
            if drafts.first() != Some(pick) {
                break;
            }
        }
        Ok(())
    }

    /// Adds a token to the reply. `logits` are its row's, if log-probabilities are wanted.
    pub fn emit(&mut self, id: u32, logits: Option<&[f32]>, tokenizer: &Tokenizer) {
        let (Output::Reply(reply), summary) = (&mut self.output, &mut self.summary) else { return };
        let elapsed = self.started.elapsed();
        if summary.generated == 0 {
            summary.prompt_time = elapsed;
        }
        summary.decode_time = elapsed - summary.prompt_time;
        summary.generated += 1;
        self.tokens.push(id);
        reply.sampler.accept(id);

        let is_cut = reply.until.as_mut().is_some_and(|parser| {
            parser.push(id);
            parser.has_ended()
        });
        let stops = is_cut || tokenizer.end_tokens().contains(&id);
        let is_last = stops || summary.generated == reply.max_tokens;
        if is_last {
            summary.finish = if stops { Finish::Stop } else { Finish::Length };
        }
        let logprobs = logits.zip(reply.logprobs).map(|(logits, count)| Logprobs::new(logits, id, count));
        self.unsent.push(Token { id, is_last, logprobs });
    }

    /// Takes the picks of a pass whose rows were the last token and its drafts. A draft stands only if it is the very
    /// token that was picked, so the reply is what it would be without drafts.
    pub fn verify(&mut self, picks: &[u32], logits: Option<&[f32]>, tokenizer: &Tokenizer) {
        let drafts = &self.tokens[self.read + 1..];
        let matching = drafts.iter().zip(picks).take_while(|(draft, pick)| draft == pick).count();
        self.summary.drafted += drafts.len();
        self.tokens.truncate(self.read + 1);
        let mut rows = logits.map(|logits| logits.chunks(logits.len() / picks.len()));
        for (index, &pick) in picks[..=matching].iter().enumerate() {
            self.read += 1;
            self.summary.drafts_accepted += usize::from(index < matching);
            self.emit(pick, rows.as_mut().and_then(Iterator::next), tokenizer);
            if self.is_answered() {
                return;
            }
        }
        if let Output::Reply(reply) = &mut self.output
            && let Some(drafter) = &mut reply.drafter
        {
            drafter.review(&self.tokens, matching);
        }
    }
}
