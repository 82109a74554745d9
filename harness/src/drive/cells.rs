//! Runs a cell's requests, and times each.

use anyhow::Result;
use serde_json::Value;

use super::pictures::Shown;
use super::prompts::Gauge;
use super::stream::Reply;
use super::texts::{self, Key};
use super::work::QUESTION_TOKENS;
use super::{Fault, Session, Work, work_of};
use crate::record::{Cell, CellKind, Event, Exclusion, Phase, Request, short_hash};

/// What a request may find in the server's cache.
#[derive(Clone, Copy)]
pub(super) enum Cache {
    /// Nothing but the template.
    Cold,
    /// As [`Cache::Cold`], and not the embeddings of its picture.
    NewPicture,
    Free,
    /// A conversation of this many tokens, which it must go on from.
    Holding(u32),
}

/// A request as it ended.
pub(super) type Timed = (Reply, Option<Fault>);

/// Into how many parts a run of the cell falls. Between two parts, the server may serve another arm.
pub fn parts_of(cell: &Cell) -> u32 {
    if cell.kind.is_load() || cell.kind.is_conversation() { 1 } else { cell.kind.requests() }
}

impl<'a> Session<'a> {
    /// Runs one of the cell's [parts](parts_of).
    pub async fn run(&mut self, cell: &Cell, phase: Phase, repeat: u32, part: u32) -> Result<()> {
        let (name, max_tokens) = (cell.name.clone(), cell.max_tokens);
        let request = Request { cell: name, phase, repeat, item: part, max_tokens, ..Request::default() };
        let label = match phase {
            Phase::WarmUp => format!("warm-up {}", cell.name),
            Phase::Measured => cell.name.clone(),
            Phase::Profile => format!("profile of {}", cell.name),
        };
        let (key, work) = (self.key(&request), work_of(cell));
        self.observer.step(&label, work[0]);
        let (request, conversation) = match cell.kind {
            CellKind::Agent { words, tools, .. } => return self.agent(request, words, tools, &work).await,
            CellKind::Depth { cached, tokens } => return self.depth(request, cached, tokens).await,
            CellKind::Burst { .. } | CellKind::Rate { .. } => return self.load(request, cell.kind, work[0]).await,
            CellKind::Replay { .. } => return self.replay(request).await,
            CellKind::Image { width, height, .. } => {
                let conversation = Shown::new(key, self.opening_key(key), width, height).conversation();
                return self.report(self.timed(request, Ok(conversation), work[0], Cache::NewPicture).await);
            }
            CellKind::Chat { .. } => (request, Ok(texts::question(key, part))),
            CellKind::Own { .. } => {
                (request, Ok(texts::from_user(&key.opening(&self.prompts.own[&cell.name][part as usize]))))
            }
            CellKind::Prompt { tokens } => {
                let message = match phase {
                    Phase::WarmUp => self.gauge().message(key.0, tokens, |text| texts::long_prompt(key, text)).await,
                    _ => self.prompts.exact(self.gauge(), key, tokens).await,
                };
                (Request { target_tokens: Some(tokens), ..request }, message.map(|message| texts::from_user(&message)))
            }
        };
        self.report(self.timed(request, conversation, work[0], Cache::Cold).await)
    }

    pub(super) fn gauge(&self) -> Gauge<'a> {
        Gauge { client: self.client, profile: self.profile, think: self.think }
    }

    pub(super) fn key(&self, request: &Request) -> Key {
        let Request { cell, phase, repeat, item, .. } = request;
        let phase = match phase {
            Phase::WarmUp => "warm-up",
            Phase::Measured => "measured",
            Phase::Profile => "profile",
        };
        Key::new(self.prompts.seed, &format!("{} {cell} {phase} {repeat} {item}", self.round))
    }

    /// Arms that share a server send the same text or picture with openings or stamps of their own, so none finds
    /// another's in a cache.
    pub(super) fn opening_key(&self, key: Key) -> Key {
        self.paired_arm.map_or(key, |arm| Key::new(key.0, &format!("arm {arm}")))
    }

    pub(super) async fn timed(
        &self,
        request: Request,
        conversation: Result<Value, Fault>,
        work: Work,
        cache: Cache,
    ) -> Timed {
        let prompt_hash = conversation.as_ref().map(|sent| short_hash(&sent.to_string())).unwrap_or_default();
        let body = conversation.map(|conversation| {
            let mut body = self.profile.body(conversation, request.max_tokens, self.think);
            if let Some(sampling) = &self.prompts.sampling {
                self.profile.sample(&mut body, sampling, self.key(&request).sampling_seed());
            }
            if !matches!(cache, Cache::Cold | Cache::NewPicture) {
                body.as_object_mut().map(|body| body.remove("cache_prompt"));
            }
            if request.phase == Phase::Profile {
                body["profile"] = true.into();
            }
            body
        });
        self.send(Request { prompt_hash, ..request }, body, work, cache).await
    }

    pub(super) async fn send(&self, request: Request, body: Result<Value, Fault>, work: Work, cache: Cache) -> Timed {
        let mut reply = Reply::new(request, self.profile.native);
        let outcome = async {
            self.client.chat(&body?, work, &mut reply).await?;
            // One token may be part of a character, and random weights may choose only tokens that have no text.
            let may_be_empty = reply.request.max_tokens == 1 || self.profile.server.model.synthetic;
            if reply.is_empty() && !may_be_empty { Err(Fault::other("the reply is empty")) } else { Ok(()) }
        };
        let fault = outcome.await.err();
        let request = &mut reply.request;
        request.error = fault.as_ref().map(|fault| fault.message.clone());
        request.timings.iter_mut().for_each(|timings| timings.rate_after_first = self.profile.rate_after_first);
        if request.phase == Phase::Measured && fault.is_none() {
            request.excluded = self.exclusion(request, cache);
        }
        (reply, fault)
    }

    fn exclusion(&self, request: &Request, cache: Cache) -> Option<Exclusion> {
        let lengths = request.target_tokens.zip(request.prompt_tokens);
        if lengths.is_some_and(|(target, counted)| target.abs_diff(counted) > (target / 50).max(8)) {
            return Some(Exclusion::WrongLength);
        }
        // A cold prompt can share the template with others, and a few digits of the key by chance.
        let most_shared = self.profile.template_tokens.unwrap_or(QUESTION_TOKENS) + 6;
        match (cache, request.reused_tokens.unwrap_or(0)) {
            // Only our engine says which images it read.
            (Cache::NewPicture, _) if self.profile.native && request.images.is_none() => Some(Exclusion::Unseen),
            (Cache::NewPicture, _) if request.images.is_some_and(|images| images.encoded < images.count) => {
                Some(Exclusion::Cached)
            }
            (Cache::Cold | Cache::NewPicture, reused) if reused > most_shared => Some(Exclusion::Cached),
            (Cache::Holding(tokens), reused) if reused < tokens / 2 => Some(Exclusion::NotCached),
            _ => None,
        }
    }

    pub(super) fn report(&mut self, (Reply { request, stages, .. }, fault): Timed) -> Result<()> {
        self.observer.event(match request.phase {
            Phase::Profile => Event::Profile { cell: request.cell, stages, reason: request.error },
            Phase::WarmUp | Phase::Measured => Event::Request(Box::new(request)),
        })?;
        self.observer.outcome(fault.as_ref())
    }
}
