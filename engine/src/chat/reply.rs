//! Splits a reply into reasoning, content and tool calls as it streams. Where the text is cut changes nothing.

use super::calls::{self, Miss, after};
use super::conversation::{Call, Tool};
use super::markup::{CALL_CLOSE, CALL_OPENERS, THINK_CLOSE, THINK_OPEN};
use super::text::certain_length;

/// What a piece of text added to a reply.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Parts {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
}

impl Parts {
    pub fn append(&mut self, later: Parts) {
        self.reasoning += &later.reasoning;
        self.content += &later.content;
        self.calls.extend(later.calls);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Place {
    /// The reply may open with reasoning.
    Start,
    BeforeReasoning,
    Reasoning,
    /// The held text starts with a call's marker. It is reasoning, unless the reply ends with nothing but calls in it.
    CallInReasoning,
    BeforeContent,
    #[default]
    Content,
    /// The held text is white space, an opening marker and a call so far.
    Call,
    AfterCall,
    /// Nothing more counts, as after the only call that was allowed.
    Ended,
}

/// The default passes all text through as content.
#[derive(Clone, Debug, Default)]
pub struct ReplyParser {
    place: Place,
    held: String,
    tools: Vec<Tool>,
    single_call: bool,
    /// Then a marker inside the content is part of a string.
    pub(super) content_is_json: bool,
}

impl ReplyParser {
    /// `opening` is the start of the reply that the prompt already holds.
    pub(super) fn new(place: Place, opening: String, tools: Vec<Tool>, single_call: bool) -> Self {
        Self { place, held: opening, tools, single_call, content_is_json: false }
    }

    /// Whether the reply ends with its first call.
    pub fn takes_single_call(&self) -> bool {
        self.single_call && !self.tools.is_empty()
    }

    pub fn push(&mut self, text: &str) -> Parts {
        self.held += text;
        let mut parts = Parts::default();
        // Parsing a long call again for every token would take quadratic time.
        if !matches!(self.place, Place::Call | Place::CallInReasoning) || text.contains(['}', ']', '>']) {
            while self.advance(false, &mut parts).is_some() {}
        }
        parts
    }

    pub fn finish(&mut self) -> Parts {
        let mut parts = Parts::default();
        while self.advance(true, &mut parts).is_some() {}
        parts
    }

    /// Moves what is certain to `parts`, and returns `None` when it needs more text.
    fn advance(&mut self, ended: bool, parts: &mut Parts) -> Option<()> {
        self.place = match self.place {
            Place::Start => match self.skip(THINK_OPEN, ended)? {
                true => Place::BeforeReasoning,
                false => Place::Content,
            },
            Place::BeforeReasoning => self.skip_space().map(|()| Place::Reasoning)?,
            Place::Reasoning => {
                let markers = if self.tools.is_empty() { &[THINK_CLOSE][..] } else { &[THINK_CLOSE, CALL_OPENERS[0]] };
                self.emit_until(markers, ended, &mut parts.reasoning)?;
                if self.skip(THINK_CLOSE, ended)? { Place::BeforeContent } else { Place::CallInReasoning }
            }
            Place::CallInReasoning if self.held.contains(THINK_CLOSE) => {
                self.emit_until(&[THINK_CLOSE], ended, &mut parts.reasoning).map(|()| Place::Reasoning)?
            }
            Place::CallInReasoning => ended.then(|| self.end_in_reasoning(parts))?,
            Place::BeforeContent => self.skip_space().map(|()| Place::Content)?,
            Place::Content if self.tools.is_empty() => {
                parts.content += &std::mem::take(&mut self.held);
                return None;
            }
            Place::Content if self.content_is_json && self.held.trim_start().starts_with(|first| first != '<') => {
                self.tools.clear();
                Place::Content
            }
            Place::Content => self.emit_until(&CALL_OPENERS, ended, &mut parts.content).map(|()| Place::Call)?,
            Place::Call => self.take_calls(ended, parts)?,
            Place::AfterCall => self.skip(CALL_CLOSE, ended).map(|_| Place::BeforeContent)?,
            Place::Ended => return None,
        };
        Some(())
    }

    fn keep_last(&mut self, bytes: usize) {
        self.held.drain(..self.held.len() - bytes);
    }

    fn skip_space(&mut self) -> Option<()> {
        self.keep_last(self.held.trim_start().len());
        (!self.held.is_empty()).then_some(())
    }

    /// Whether `marker` came next, and was dropped.
    fn skip(&mut self, marker: &str, ended: bool) -> Option<bool> {
        match after(&self.held, marker).map(str::len) {
            Ok(rest) => self.keep_last(rest),
            Err(Miss::Incomplete) if !ended => return None,
            Err(_) => return Some(false),
        }
        Some(true)
    }

    /// Emits the text before a marker, but for the white space next to it. Returns `None` if there is no marker yet.
    fn emit_until(&mut self, markers: &[&str], ended: bool, output: &mut String) -> Option<()> {
        let found = markers.iter().filter_map(|marker| self.held.find(marker)).min();
        let length = match found {
            None if ended => self.held.len(),
            _ => self.held[..found.unwrap_or_else(|| certain_length(&self.held, markers))].trim_end().len(),
        };
        output.extend(self.held.drain(..length));
        found.map(|_| ())
    }

    fn end_in_reasoning(&mut self, parts: &mut Parts) -> Place {
        let Parts { content, calls, .. } =
            Self { place: Place::Content, single_call: false, content_is_json: false, ..self.clone() }.finish();
        if content.is_empty() {
            parts.calls.extend(calls.into_iter().take(self.most_calls()));
        } else {
            parts.reasoning += &self.held;
        }
        Place::Ended
    }

    fn most_calls(&self) -> usize {
        if self.single_call { 1 } else { usize::MAX }
    }

    fn take_calls(&mut self, ended: bool, parts: &mut Parts) -> Option<Place> {
        let body = CALL_OPENERS.iter().find_map(|opener| after(&self.held, opener).ok())?;
        match calls::parse(body, &self.tools) {
            Ok((calls, rest)) => {
                parts.calls.extend(calls.into_iter().take(self.most_calls()));
                self.keep_last(rest.len());
                Some(if self.single_call { Place::Ended } else { Place::AfterCall })
            }
            Err(Miss::Incomplete) if !ended => None,
            Err(_) => {
                let opener_end = self.held.len() - body.len();
                parts.content.extend(self.held.drain(..opener_end));
                Some(Place::Content)
            }
        }
    }
}

#[cfg(test)]
mod tests;
