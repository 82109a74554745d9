//! A reply as a stream of events, in no protocol's words: one for each token, and then its end.

use crate::chat::{Parts, ReplyParser};
use crate::session::{Event, Finish, Logprobs, Summary, Token};

pub enum ReplyEvent {
    Delta(Delta),
    End(Box<Ending>),
}

/// What one token adds to a reply.
pub struct Delta {
    pub token: u32,
    /// Empty while text is held back that may become a call, a stop string or a character. Calls come whole.
    pub parts: Parts,
    pub logprobs: Option<Logprobs>,
}

pub struct Ending {
    pub reason: StopReason,
    pub summary: Summary,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StopReason {
    /// The model ended its turn, or wrote a stop string.
    Stop,
    /// The reply ended by itself, and has calls that wait for their results.
    ToolCalls,
    /// The reply reached its limit of tokens, or the end of the context.
    Length,
}

/// Turns the events of one job into those of its reply.
pub struct ReplyReader {
    parser: ReplyParser,
    has_calls: bool,
}

impl ReplyReader {
    pub fn new(parser: ReplyParser) -> Self {
        Self { parser, has_calls: false }
    }

    /// `event` is the job's next, or `None` if no more will come. The error is the cause of a failure, which ends the reply.
    pub fn read(&mut self, event: Option<Event>) -> Result<ReplyEvent, String> {
        match event {
            Some(Event::Token(Token { id, is_last, logprobs })) => {
                let mut parts = self.parser.push(id);
                if is_last {
                    parts.append(self.parser.finish());
                }
                self.has_calls |= !parts.calls.is_empty();
                Ok(ReplyEvent::Delta(Delta { token: id, parts, logprobs }))
            }
            Some(Event::Done(summary)) => {
                let reason = match summary.finish {
                    Finish::Length => StopReason::Length,
                    _ if self.has_calls => StopReason::ToolCalls,
                    _ => StopReason::Stop,
                };
                Ok(ReplyEvent::End(Box::new(Ending { reason, summary })))
            }
            other => Err(failure(other)),
        }
    }
}

/// Why a job ends that gave `event` in place of its output.
pub fn failure(event: Option<Event>) -> String {
    match event {
        Some(Event::Failed(cause)) => cause,
        _ => "the engine has stopped".into(),
    }
}
