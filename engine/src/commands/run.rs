//! `strata run`: one prompt, or a chat, in the terminal. Replies go to standard output, and all else to standard error.

mod chat;
mod pipe;
mod reply;

use std::fs::File;
use std::io::Read;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use crate::chat::{Conversation, ImagePart, Message, Parts, Role};
use crate::images;
use crate::log;
use crate::session::Engine;
use crate::settings::{Defaults, Settings};
use chat::Chat;
use pipe::Pipe;

/// A reply that was stopped keeps its place until the pass that it is in has ended, and the next must wait behind it.
const QUEUE: usize = 64;

#[derive(clap::Args)]
pub struct Arguments {
    /// Answer this and exit. Text that is piped in goes before it. With neither: chat
    prompt: Option<String>,

    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,

    /// A PNG, JPEG, WebP or GIF file that goes before the prompt, or before a chat's first message; repeat it for more
    #[arg(long = "image", value_name = "FILE")]
    image_paths: Vec<PathBuf>,

    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "no_think", "image_paths"])]
    raw: bool,

    /// Turn a reasoning model's thinking off
    #[arg(long)]
    no_think: bool,

    /// The most tokens in a reply
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: Option<u32>,

    /// Makes the replies repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// Keep what is typed in a chat in this file, for the next chat to recall [default: nowhere]
    #[arg(long, value_name = "FILE")]
    history: Option<PathBuf>,

    #[command(flatten)]
    defaults: Defaults,

    #[command(flatten)]
    settings: Settings,
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    let mut pipe = (!io::stdin().is_terminal()).then(Pipe::open);
    if let Some(pipe) = pipe.take_if(|_| arguments.prompt.as_ref().is_none_or(String::is_empty)) {
        prepend(pipe.text()?, &mut arguments);
    }
    ensure!(arguments.prompt.as_ref().is_none_or(|prompt| !prompt.is_empty()), "the prompt is empty");
    let images = arguments.image_paths.iter().map(|path| read_image(path)).collect::<Result<Vec<_>>>()?;
    let (engine, mut worker) =
        Engine::load(Settings { defaults: arguments.defaults.clone(), ..arguments.settings.clone() }, QUEUE)?;
    ensure!(
        images.is_empty() || engine.images.is_some(),
        "--image needs a vision encoder, and {} has none; see --mmproj",
        engine.file.name
    );
    if let Some(pipe) = pipe {
        if pipe.stays_open() {
            tracing::info!(
                "waiting for the end of standard input, whose text goes before the prompt; </dev/null avoids this"
            );
        }
        prepend(pipe.text()?, &mut arguments);
    }
    log::flush();
    worker.logs_summaries = false;
    let terminal = std::thread::spawn(move || converse(&engine, &arguments, images));
    worker.run()?;
    match terminal.join().map_err(|_| anyhow!("the terminal's thread crashed"))? {
        // The reader, such as `head`, has all that it wants.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) => {
            Ok(())
        }
        outcome => outcome,
    }
}

/// Puts piped text before the prompt: as it is with `--raw`, and else as a paragraph of its own.
fn prepend(piped: String, arguments: &mut Arguments) {
    arguments.prompt = Some(match arguments.prompt.take().unwrap_or_default() {
        prompt if prompt.is_empty() || arguments.raw => piped + &prompt,
        prompt if piped.trim().is_empty() => prompt,
        prompt => format!("{}\n\n{prompt}", piped.trim_end_matches(['\r', '\n'])),
    });
}

/// Refuses a bad file before the model is loaded, as far as its header shows.
fn read_image(path: &Path) -> Result<ImagePart> {
    let read = || {
        let mut file = Vec::new();
        File::open(path)?.take(images::MOST_BYTES as u64 + 1).read_to_end(&mut file)?;
        images::check_header(&file).map(|_| file.into())
    };
    let field = path.display().to_string();
    Ok(ImagePart { at: 0, file: Ok(read().context(field.clone())?), field })
}

fn converse(engine: &Engine, arguments: &Arguments, images: Vec<ImagePart>) -> Result<()> {
    let mut conversation = Conversation::default();
    conversation.messages.extend(arguments.system.iter().map(|text| Message::new(Role::System, text)));
    if arguments.no_think {
        conversation.variables.insert("enable_thinking".into(), false.into());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let Some(prompt) = &arguments.prompt else {
        return Chat { engine, arguments, runtime: &runtime, conversation, images }.run();
    };
    conversation.messages.push(Message { images, ..Message::new(Role::User, prompt) });
    runtime.block_on(reply::answer(engine, arguments, &conversation, &mut Parts::default()))
}
