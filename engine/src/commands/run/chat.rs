//! The chat of `strata run`: reads messages and commands from a line editor.

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};
use tokio::runtime::Runtime;

use super::Arguments;
use super::reply::{answer, aside};
use crate::chat::{Conversation, Effort, ImagePart, Message, Parts, Role};
use crate::log;
use crate::session::Engine;

const HISTORY_LINES: usize = 1000;

const HELP: &str = "\
/clear          start a new conversation
/retry          answer the last message again
/undo           take back the last message and its answer
/system [TEXT]  set the system message, or remove it
/think LEVEL    on, off, or an effort from minimal to max
/help           show this
/exit           leave, as Ctrl-D does

Enter sends. Alt-Enter starts a new line, and a paste keeps its lines.
Up and Ctrl-R recall earlier messages. Ctrl-C stops a reply.
To send a message that looks like a command, start it with a space.
";

pub struct Chat<'a> {
    pub engine: &'a Engine,
    pub arguments: &'a Arguments,
    pub runtime: &'a Runtime,
    pub conversation: Conversation,
    /// For the first message.
    pub images: Vec<ImagePart>,
}

impl Chat<'_> {
    pub fn run(mut self) -> Result<()> {
        // The editor uses the terminal itself, so standard output holds only replies.
        let config = Config::builder().behavior(Behavior::PreferTerm).max_history_size(HISTORY_LINES)?.build();
        let mut editor = DefaultEditor::with_config(config)?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        let history = self.arguments.history.as_ref();
        let named = || history.map(|path| format!("--history {}", path.display())).unwrap_or_default();
        history.filter(|path| path.exists()).map(|path| editor.load_history(path)).transpose().with_context(named)?;
        aside("Type a message, or /help. Ctrl-D ends the chat.\n");
        loop {
            log::flush();
            let line = match editor.readline("> ") {
                Ok(line) if line.trim().is_empty() => continue,
                Ok(line) if ["/exit", "/quit", "/bye"].contains(&line.trim_end()) => return Ok(()),
                Ok(line) => line,
                Err(ReadlineError::Interrupted) => {
                    aside("Ctrl-D or /exit ends the chat.\n");
                    continue;
                }
                Err(ReadlineError::Eof) => return Ok(()),
                Err(error) => return Err(error).context("cannot read from the terminal"),
            };
            editor.add_history_entry(&line)?;
            let saved = history.map(|path| editor.append_history(path)).transpose().with_context(named);
            if let Err(error) = self.obey(&line).and(saved) {
                log::print(format_args!("error: {error:#}\n"));
            }
        }
    }

    fn obey(&mut self, line: &str) -> Result<()> {
        let (word, rest) = line.split_once(' ').map_or((line, ""), |(word, rest)| (word, rest.trim()));
        // A path or a comment is a message.
        let is_name =
            |name: &&str| !name.is_empty() && name.chars().all(|letter| letter.is_ascii_lowercase() || letter == '?');
        let messages = &mut self.conversation.messages;
        let last_question =
            messages.iter().rposition(|message| message.role == Role::User).context("nothing has been asked yet");
        match word.strip_prefix('/').filter(is_name) {
            None => return self.ask(usize::MAX, line.into()),
            Some("help" | "?") => log::print(format_args!("{HELP}")),
            Some("clear") => {
                messages.retain(|message| message.role == Role::System);
                self.images.clear();
                aside("This is a new conversation.\n");
            }
            Some("retry") => {
                let question = last_question?;
                let text = messages[question].content.clone();
                return self.ask(question, text);
            }
            Some("undo") => {
                messages.truncate(last_question?);
                aside("The last message and its answer are gone.\n");
            }
            Some("system") => {
                messages.retain(|message| message.role != Role::System);
                messages.splice(..0, (!rest.is_empty()).then(|| Message::new(Role::System, rest)));
                aside(if rest.is_empty() {
                    "There is no system message now.\n"
                } else {
                    "The system message is set.\n"
                });
            }
            Some("think") => self.think(rest)?,
            Some(_) => bail!("{word} is no command: see /help"),
        }
        Ok(())
    }

    fn think(&mut self, level: &str) -> Result<()> {
        ensure!(self.engine.chat.reasons(), "this model does not reason");
        let effort = match level {
            "on" => None,
            "off" => Some(Effort::None),
            level => Some(level.parse().map_err(|choices| anyhow!("the level {choices}, on or off"))?),
        };
        let thinks = effort != Some(Effort::None);
        self.conversation.effort = effort;
        self.conversation.variables.insert("enable_thinking".into(), thinks.into());
        aside(if thinks { "Thinking is on.\n" } else { "Thinking is off.\n" });
        Ok(())
    }

    /// Asks `text` after the first `kept` messages. The conversation stays as it was unless an answer has begun.
    fn ask(&mut self, kept: usize, text: String) -> Result<()> {
        let (mut conversation, mut reply) = (self.conversation.clone(), Parts::default());
        conversation.messages.truncate(kept);
        let is_first = conversation.messages.iter().all(|message| message.role == Role::System);
        let images = if is_first { self.images.clone() } else { Vec::new() };
        conversation.messages.push(Message { images, ..Message::new(Role::User, text) });
        let is_whole = self.runtime.block_on(async {
            // A second Ctrl-C at the last reply must not stop this one.
            tokio::task::yield_now().await;
            tokio::select! {
                biased;
                signal = tokio::signal::ctrl_c() => Ok(signal.map(|()| false)?),
                outcome = answer(self.engine, self.arguments, &conversation, &mut reply) => outcome.map(|()| true),
            }
        })?;
        if !is_whole {
            aside("\n[stopped]\n");
        }
        if is_whole || !reply.content.is_empty() {
            let reasoning = Some(reply.reasoning).filter(|reasoning| !reasoning.is_empty());
            conversation.messages.push(Message { reasoning, ..Message::new(Role::Assistant, reply.content) });
            self.conversation = conversation;
        }
        Ok(())
    }
}
