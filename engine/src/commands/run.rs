//! `strata run`: one prompt, or a chat, in the terminal. Replies go to standard output, and all else to standard error.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::chat::{Conversation, Message, Parts, ReplyParser, Role};
use crate::session::{Engine, Event, Generation, Job, SamplingOptions, Task};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    /// Answer this and exit. Without it: chat, or answer standard input if that is not a terminal
    prompt: Option<String>,

    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,

    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "no_think"])]
    raw: bool,

    /// Turn a reasoning model's thinking off
    #[arg(long)]
    no_think: bool,

    /// The most tokens in a reply
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: Option<u32>,

    /// 0 always picks the likeliest token [default: the model's, else 1]
    #[arg(long, value_name = "T", value_parser = temperature)]
    temperature: Option<f32>,

    /// Makes the replies repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    #[command(flatten)]
    settings: Settings,
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..=100.0).contains(value)).ok_or("expected a number from 0 to 100")
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    if arguments.prompt.is_none() && !io::stdin().is_terminal() {
        let text = io::read_to_string(io::stdin()).context("cannot read the prompt from standard input")?;
        arguments.prompt = Some(text.trim_start_matches('\u{FEFF}').into());
    }
    ensure!(arguments.prompt.as_ref().is_none_or(|prompt| !prompt.is_empty()), "the prompt is empty");
    let (engine, mut scheduler) = Engine::load(arguments.settings.clone(), 0)?;
    scheduler.logs_summaries = false;
    let terminal = std::thread::spawn(move || converse(&engine, &arguments));
    scheduler.run()?;
    match terminal.join().map_err(|_| anyhow!("the terminal's thread crashed"))? {
        // The reader, such as `head`, has all that it wants.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) => {
            Ok(())
        }
        outcome => outcome,
    }
}

fn converse(engine: &Engine, arguments: &Arguments) -> Result<()> {
    let mut conversation = Conversation::default();
    conversation.messages.extend(arguments.system.iter().map(|text| Message::new(Role::System, text)));
    if arguments.no_think {
        conversation.variables.insert("enable_thinking".into(), false.into());
    }
    if let Some(prompt) = &arguments.prompt {
        return answer(engine, arguments, &mut conversation, prompt);
    }
    eprint!("Type a message. Ctrl-D ends the chat.\n> ");
    for line in io::stdin().lines() {
        let (line, turns) = (line?, conversation.messages.len());
        if !line.trim().is_empty()
            && let Err(error) = answer(engine, arguments, &mut conversation, &line)
        {
            conversation.messages.truncate(turns);
            eprintln!("error: {error:#}");
        }
        eprint!("> ");
    }
    eprintln!();
    Ok(())
}

/// Prints the reply to `text`, and adds both to the conversation.
fn answer(engine: &Engine, arguments: &Arguments, conversation: &mut Conversation, text: &str) -> Result<()> {
    let mut generation = Generation::new(SamplingOptions {
        temperature: arguments.temperature.unwrap_or(engine.sampling.temperature),
        seed: arguments.seed.unwrap_or_else(|| fastrand::u64(..)),
        ..engine.sampling.clone()
    });
    generation.repeats = arguments.seed.is_some() || generation.sampling.temperature == 0.0;
    generation.max_tokens = arguments.max_tokens.map_or(usize::MAX, |count| count as usize);
    conversation.messages.push(Message::new(Role::User, text));
    let (text, mut parser) = if arguments.raw {
        (text.to_owned(), ReplyParser::plain(engine.chat.tokenizer().clone()))
    } else {
        let prompt = engine.chat.prompt(conversation, &jiff::ZonedDateTime::now())?;
        (generation.rewritten_tail, generation.answers_user) = (prompt.rewritten_tail, prompt.answers_user);
        (prompt.text, prompt.parser)
    };
    let context = engine.limits.context;
    let prompt = engine.chat.tokenizer().encode_until(&text, true, context);
    ensure!(!prompt.is_empty(), "the prompt has no tokens");
    ensure!(prompt.len() < context, "the prompt leaves no room for a reply in {context} tokens: see --max-context");

    let job = Job { prompt, task: Task::Generate(generation.into()) };
    let mut events = engine.submit(job).map_err(|_| anyhow!("the engine has stopped"))?;
    let mut reply = Parts::default();
    let summary = loop {
        match events.blocking_recv().context("the engine has stopped")? {
            Event::Token(token) => print(token.parts(&mut parser), &mut reply)?,
            Event::Done(summary) => break summary,
            Event::Failed(cause) => bail!(cause),
            Event::Logits(_) => {}
        }
    };
    writeln!(io::stdout())?;
    eprintln!("[{summary}]");
    conversation.messages.push(Message::new(Role::Assistant, reply.content));
    Ok(())
}

fn print(parts: Parts, reply: &mut Parts) -> io::Result<()> {
    eprint!("{}", parts.reasoning);
    let after_reasoning = !reply.reasoning.is_empty() && reply.content.is_empty();
    if after_reasoning && !parts.content.is_empty() {
        eprintln!("\n");
    }
    io::stdout().write_all(parts.content.as_bytes())?;
    reply.append(parts);
    io::stdout().flush()
}
