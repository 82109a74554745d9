//! Asks the engine, and prints its reply as it comes.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};

use anyhow::{Result, anyhow};

use super::Arguments;
use crate::api::{Input, Prepared, Rejection, ReplyEvent, Request};
use crate::chat::{Conversation, Parts};
use crate::log;
use crate::session::Engine;

/// Prints the reply to `conversation`, and gathers it in `reply`. Dropping the future cancels the job.
pub async fn answer(
    engine: &Engine,
    arguments: &Arguments,
    conversation: &Conversation,
    reply: &mut Parts,
) -> Result<()> {
    let input = match conversation.messages.last().filter(|_| arguments.raw) {
        Some(last) => Input::Text(last.content.clone()),
        None => Input::Chat(conversation.clone()),
    };
    let mut request = Request::new(input, engine.sampling.clone(), arguments.seed);
    request.generation.max_tokens = arguments.max_tokens.map_or(usize::MAX, |count| count as usize);
    let Prepared { job, mut reader, .. } = request.prepare(engine).map_err(|rejection| refusal(rejection, engine))?;

    let mut events = engine.submit(job).map_err(|_| anyhow!("the engine has stopped"))?;
    let summary = loop {
        match reader.read(events.recv().await).map_err(anyhow::Error::msg)? {
            ReplyEvent::Delta(delta) => print(delta.parts, reply)?,
            ReplyEvent::Progress(_) => {}
            ReplyEvent::End(ending) => break ending.summary,
        }
    };
    log::flush();
    writeln!(io::stdout())?;
    aside(&format!("[{summary}]\n"));
    Ok(())
}

fn refusal(rejection: Rejection, engine: &Engine) -> anyhow::Error {
    match rejection {
        Rejection::Unrenderable(error) => error,
        Rejection::Unenforceable(error) => error.into(),
        Rejection::BadImage { field, cause } => cause.context(field),
        Rejection::Empty => anyhow!("the prompt has no tokens"),
        Rejection::TooLong { .. } => {
            anyhow!("the prompt leaves no room for a reply in {} tokens: see --max-context", engine.limits.context)
        }
        Rejection::UnknownToken(token) => {
            anyhow!("the prompt has token {token}, which is beyond the model's vocabulary")
        }
    }
}

/// Prints what is no part of the answer: to standard error, and dimmed in a terminal.
pub fn aside(text: &str) {
    if !text.is_empty() {
        log::print(format_args!("{}", console::style(shown(text, io::stderr())).for_stderr().dim()));
    }
}

fn print(parts: Parts, reply: &mut Parts) -> io::Result<()> {
    aside(&parts.reasoning);
    let after_reasoning = !reply.reasoning.is_empty() && reply.content.is_empty();
    if after_reasoning && !parts.content.is_empty() {
        log::print(format_args!("\n\n"));
        log::flush();
    }
    io::stdout().write_all(shown(&parts.content, io::stdout()).as_bytes())?;
    reply.append(parts);
    io::stdout().flush()
}

/// A terminal would obey control characters, which a model may copy from any text that it was given.
fn shown(text: &str, stream: impl IsTerminal) -> Cow<'_, str> {
    let is_command = |letter: char| letter.is_control() && !"\n\t".contains(letter);
    if text.contains(is_command) && stream.is_terminal() {
        text.replace('\r', "").replace(is_command, "\u{FFFD}").into()
    } else {
        text.into()
    }
}
