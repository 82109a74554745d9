//! Runs a suite's cells and their warm-ups.

use std::time::Instant;

use anyhow::Result;
use futures_util::future::join_all;
use serde_json::{Value, json};
use strata_suites::script;

use super::prompts::Gauge;
use super::stream::Reply;
use super::texts::{self, AGENT_OPENING_TOKENS, Key};
use super::{Fault, Session, Work};
use crate::plan::{agent_turn_tokens, prompt_cell};
use crate::record::{Cell, CellKind, Event, Exclusion, Phase, Request, short_hash};

/// Prompts up to this length are warmed up at their own.
const WARM_UP_TOKENS: u32 = 4096;

/// A full chunk, on a server that does not show its layouts.
const USUAL_CHUNK_TOKENS: u32 = 8192;

const WARM_UP_REPLY_TOKENS: u32 = 8;

/// About the length of a chat question, for deadlines and the time left.
const QUESTION_TOKENS: u32 = 100;

/// The steps of one run of a cell.
pub fn work_of(cell: &Cell) -> Vec<Work> {
    let work = |read| Work::new(read, cell.max_tokens);
    match cell.kind {
        CellKind::Chat { questions } => vec![work(QUESTION_TOKENS); questions as usize],
        CellKind::Prompt { tokens } => vec![work(tokens)],
        CellKind::Agent { turns, words, .. } => (0..=turns)
            .map(|turn| work(if turn == 0 { AGENT_OPENING_TOKENS } else { agent_turn_tokens(words) }))
            .collect(),
        CellKind::Burst { clients } => vec![Work::new(clients * QUESTION_TOKENS, clients * cell.max_tokens)],
    }
}

/// What a boot runs before it measures: each size up to 4K, and one full chunk for all that are longer.
pub fn warm_ups(cells: &[Cell], chunk: Option<u32>) -> Vec<Cell> {
    let full_chunk = chunk.unwrap_or(USUAL_CHUNK_TOKENS).max(WARM_UP_TOKENS);
    let length = |cell: &Cell| if let CellKind::Prompt { tokens } = cell.kind { Some(tokens) } else { None };
    let longest = cells.iter().filter_map(length).max().unwrap_or(0);
    let mut warm_ups = Vec::new();
    for cell in cells {
        let brief =
            |kind| Cell { name: cell.name.clone(), kind, max_tokens: WARM_UP_REPLY_TOKENS.min(cell.max_tokens) };
        let prompt = |tokens: u32| prompt_cell(tokens, WARM_UP_REPLY_TOKENS.min(cell.max_tokens));
        let warm_up = match cell.kind {
            CellKind::Chat { .. } => brief(CellKind::Chat { questions: 1 }),
            CellKind::Burst { .. } => brief(cell.kind),
            CellKind::Prompt { tokens } if tokens <= WARM_UP_TOKENS => prompt(tokens),
            CellKind::Prompt { .. } => prompt(longest.min(full_chunk)),
            CellKind::Agent { words, .. } if agent_turn_tokens(words) <= longest => continue,
            CellKind::Agent { words, .. } => prompt(agent_turn_tokens(words).min(full_chunk)),
        };
        if !warm_ups.contains(&warm_up) {
            warm_ups.push(warm_up);
        }
    }
    warm_ups
}

impl<'a> Session<'a> {
    pub async fn run(&mut self, cell: &Cell, phase: Phase, repeat: u32) -> Result<()> {
        let blank =
            Request { cell: cell.name.clone(), phase, repeat, max_tokens: cell.max_tokens, ..Request::default() };
        let label = if phase == Phase::WarmUp { format!("warm-up {}", cell.name) } else { cell.name.clone() };
        let work = work_of(cell);
        match cell.kind {
            CellKind::Chat { questions } => {
                for item in 0..questions {
                    self.observer.step(&label, work[0]);
                    let request = Request { item, ..blank.clone() };
                    let question = texts::question(self.key(&request), item);
                    self.report(self.timed(request, Ok(question), work[0], self.cold_allowance()).await)?;
                }
            }
            CellKind::Prompt { tokens } => {
                self.observer.step(&label, work[0]);
                let request = Request { target_tokens: Some(tokens), ..blank };
                let key = self.key(&request);
                let message = match phase {
                    Phase::Measured => self.prompts.exact(self.gauge(), key, tokens).await,
                    Phase::WarmUp => self.gauge().message(key.0, tokens, |text| texts::long_prompt(key, text)).await,
                };
                let conversation = message.map(|message| texts::from_user(&message));
                self.report(self.timed(request, conversation, work[0], self.cold_allowance()).await)?;
            }
            CellKind::Agent { words, tools, .. } => self.agent(blank, words, tools, &work).await?,
            CellKind::Burst { clients } => {
                self.observer.step(&label, work[0]);
                self.burst(blank, clients, work[0]).await?;
            }
        }
        Ok(())
    }

    /// A turn that fails ends the session, since the next would not be the same conversation.
    async fn agent(&mut self, blank: Request, words: u32, tools: u32, work: &[Work]) -> Result<()> {
        let mut conversation = Ok(texts::agent_opening(self.key(&blank), tools));
        let mut so_far = Work::default();
        for (turn, &step) in (0..).zip(work) {
            self.observer.step(&format!("agent turn {turn}"), step);
            // A server without a cache reads everything again.
            so_far = Work { read: so_far.read + step.read + step.written, ..step };
            let request = Request { item: turn, ..blank.clone() };
            let (key, requests) = (self.key(&request), &script().agent.requests);
            if let (Ok(history), 1..) = (conversation.clone(), turn) {
                let frame = |text: &str| format!("{text}\n\n{}", requests[(turn as usize - 1) % requests.len()]);
                let tokens = agent_turn_tokens(words) + self.profile.template_tokens.unwrap_or(0);
                conversation =
                    self.gauge().message(key.0, tokens, frame).await.map(|text| with(history, "user", &text));
            }
            // A template may open with a long text of its own about tools, so the first turn is not held to be cold.
            let (reply, fault) = self.timed(request, conversation.clone(), so_far, None).await;
            let said = if reply.content.trim().is_empty() { "Understood." } else { &reply.content };
            conversation = conversation.map(|history| with(history, "assistant", said));
            let failed = fault.is_some();
            self.report((reply, fault))?;
            if failed {
                break;
            }
        }
        Ok(())
    }

    async fn burst(&mut self, blank: Request, clients: u32, work: Work) -> Result<()> {
        let began = Instant::now();
        let replies = join_all((0..clients).map(|item| {
            let request = Request { item, ..blank.clone() };
            let question = texts::question(self.key(&request), item);
            self.timed(request, Ok(question), work, self.cold_allowance())
        }));
        let replies = replies.await;
        let wall_s = began.elapsed().as_secs_f64();
        let fault = replies.iter().find_map(|(_, fault)| fault.clone());
        for (reply, _) in replies {
            self.observer.event(Event::Request(Box::new(reply.request)))?;
        }
        if blank.phase == Phase::Measured {
            self.observer.event(Event::Burst { repeat: blank.repeat, wall_s })?;
        }
        self.observer.outcome(fault.as_ref())
    }

    pub(super) fn gauge(&self) -> Gauge<'a> {
        Gauge { client: self.client, profile: self.profile, think: self.think }
    }

    fn key(&self, request: &Request) -> Key {
        let Request { cell, phase, repeat, item, .. } = request;
        let phase = if *phase == Phase::WarmUp { "warm-up" } else { "measured" };
        Key::new(self.prompts.seed, &format!("{} {cell} {phase} {repeat} {item}", self.round))
    }

    /// The most that a cold prompt can share with others: the template, and a few digits of the key by chance.
    fn cold_allowance(&self) -> Option<u32> {
        Some(self.profile.template_tokens.unwrap_or(QUESTION_TOKENS) + 6)
    }

    /// With no `most_reused`, the server may use its cache freely.
    async fn timed(
        &self,
        request: Request,
        conversation: Result<Value, Fault>,
        work: Work,
        most_reused: Option<u32>,
    ) -> (Reply, Option<Fault>) {
        let mut reply = Reply::new(request, self.profile.native);
        let outcome = async {
            let conversation = conversation?;
            reply.request.prompt_hash = short_hash(&conversation.to_string());
            let mut body = self.profile.body(conversation, reply.request.max_tokens, self.think);
            if most_reused.is_none() {
                body.as_object_mut().map(|body| body.remove("cache_prompt"));
            }
            self.client.chat(&body, work, &mut reply).await?;
            // One token may be part of a character, and random weights may choose only tokens that have no text.
            let may_be_empty = reply.request.max_tokens == 1 || self.profile.server.model.synthetic;
            if reply.is_empty() && !may_be_empty { Err(Fault::other("the reply is empty")) } else { Ok(()) }
        };
        let fault = outcome.await.err();
        let request = &mut reply.request;
        request.error = fault.as_ref().map(|fault| fault.message.clone());
        request.timings.iter_mut().for_each(|timings| timings.rate_after_first = self.profile.rate_after_first);
        if request.phase == Phase::Measured {
            request.excluded = exclusion(request, most_reused);
        }
        (reply, fault)
    }

    fn report(&mut self, (reply, fault): (Reply, Option<Fault>)) -> Result<()> {
        self.observer.event(Event::Request(Box::new(reply.request)))?;
        self.observer.outcome(fault.as_ref())
    }
}

fn with(mut conversation: Value, role: &str, content: &str) -> Value {
    if let Some(messages) = conversation["messages"].as_array_mut() {
        messages.push(json!({"role": role, "content": content}));
    }
    conversation
}

fn exclusion(request: &Request, most_reused: Option<u32>) -> Option<Exclusion> {
    let lengths = request.target_tokens.zip(request.prompt_tokens);
    if lengths.is_some_and(|(target, counted)| target.abs_diff(counted) > (target / 50).max(8)) {
        return Some(Exclusion::WrongLength);
    }
    (request.reused_tokens? > most_reused?).then_some(Exclusion::Cached)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_short_size_and_one_full_chunk_are_warmed_up() {
        let names = |lengths: &[u32], chunk| {
            let cells: Vec<Cell> = lengths.iter().map(|&tokens| prompt_cell(tokens, 24)).collect();
            warm_ups(&cells, chunk).into_iter().map(|cell| cell.name).collect::<Vec<_>>()
        };
        assert_eq!(names(&[256, 4096, 16_384, 32_768], Some(6144)), ["256", "4K", "6K"]);
        assert_eq!(names(&[4095, 4096, 4097], Some(8192)), ["4095", "4K", "4097"]);
        assert_eq!(names(&[4096, 16_384], Some(512)), ["4K"]);
        assert_eq!(names(&[32_768], None), ["8K"]);
    }
}
