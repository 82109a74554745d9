//! What a client asks for, in no protocol's words, and the job that comes of it.

use super::images::{self, Images};
use super::rejection::Rejection;
use super::reply::ReplyReader;
use crate::chat::{Conversation, Prompt, ReplyParser};
use crate::images::{Image, PlacedImage, expand, is_image_token};
use crate::session::{Engine, Generation, Job, SamplingOptions, Task};
use crate::settings::MAX_CONTEXT;

/// Tokenizing gives up beyond this, so that a huge text is refused quickly.
pub const MOST_TOKENS: usize = 4 * MAX_CONTEXT;

#[allow(clippy::large_enum_variant, reason = "a request has only one")]
pub enum Input {
    Chat(Conversation),
    /// Continued as it is, without the chat template.
    Text(String),
    Tokens(Vec<u32>),
}

pub struct Request {
    pub input: Input,
    /// The reply's content ends before the first of these.
    pub stops: Vec<String>,
    /// Preparing the request fills in what follows from `input` and `stops`, such as the grammar.
    pub generation: Generation,
}

pub struct Prepared {
    pub job: Job,
    /// Turns the job's events into the reply's.
    pub reader: ReplyReader,
    /// What the template made of a chat.
    pub rendered: Option<String>,
    /// The fields of the images that became notes.
    pub unseen: Vec<String>,
}

impl Request {
    /// Draws with `seed` in place of the one in `sampling`, or without one at random.
    pub fn new(input: Input, sampling: SamplingOptions, seed: Option<u64>) -> Self {
        let repeats = seed.is_some() || sampling.temperature == 0.0;
        let sampling = SamplingOptions { seed: seed.unwrap_or_else(|| fastrand::u64(..)), ..sampling };
        Self { input, stops: Vec::new(), generation: Generation { repeats, ..Generation::new(sampling) } }
    }

    /// Renders and tokenizes the prompt, compiles any grammar, and checks that the model has room for a reply.
    pub fn prepare(self, engine: &Engine) -> Result<Prepared, Rejection> {
        let prepared = self.prepare_within(engine.limits.context, engine)?;
        check_prompt(&prepared.job.prompt, &prepared.job.images, 1, engine)?;
        Ok(prepared)
    }

    /// As [`Self::prepare`], but the job is only to be looked at: its prompt may not fit the model.
    pub fn prepare_unchecked(self, engine: &Engine) -> Result<Prepared, Rejection> {
        self.prepare_within(usize::MAX, engine)
    }

    /// Images of more than `image_tokens` in all are refused before they are decoded.
    fn prepare_within(self, image_tokens: usize, engine: &Engine) -> Result<Prepared, Rejection> {
        let (Self { input, stops, mut generation }, mut images) = (self, Images::default());
        let (prompt, parser, rendered) = match input {
            Input::Chat(mut conversation) => {
                conversation.repair(&engine.chat);
                if let Some((reader, _)) = &engine.images {
                    images = images::read(&mut conversation.messages, reader, image_tokens)?;
                }
                let Prompt { rendered, rewritten_tail, answers_user, parser, guide } =
                    engine.chat.prompt(&conversation, &jiff::ZonedDateTime::now())?;
                generation = Generation { guide, rewritten_tail, answers_user, ..generation };
                (bounded(rendered.tokens(MOST_TOKENS))?, Some(parser), Some(rendered.text))
            }
            Input::Text(text) => (encode(&text, true, engine)?, None, None),
            Input::Tokens(tokens) => (tokens, None, None),
        };
        let parser = parser.unwrap_or_else(|| ReplyParser::plain(engine.chat.tokenizer().clone())).stopping_at(stops);
        // The worker's thread parses a reply only if that can end it.
        generation.until = parser.can_end_reply().then(|| parser.clone());
        let (unseen, (prompt, images)) = (images.unseen, with_images(prompt, images.seen, engine)?);
        let job = Job { prompt, images, task: Task::Generate(generation.into()) };
        Ok(Prepared { job, reader: ReplyReader::new(parser), rendered, unseen })
    }
}

/// Puts each image's tokens in the place of the next pad token.
pub fn with_images(
    tokens: Vec<u32>,
    images: Vec<Image>,
    engine: &Engine,
) -> Result<(Vec<u32>, Vec<PlacedImage>), Rejection> {
    Ok(expand(tokens, engine.images.as_ref().map_or(0, |&(_, pad)| pad), images)?)
}

pub fn encode(text: &str, add_special: bool, engine: &Engine) -> Result<Vec<u32>, Rejection> {
    bounded(engine.chat.tokenizer().encode_until(text, add_special, MOST_TOKENS))
}

fn bounded(tokens: Vec<u32>) -> Result<Vec<u32>, Rejection> {
    if tokens.len() > MOST_TOKENS {
        Err(Rejection::TooLong { tokens: MOST_TOKENS, is_counted: false })
    } else {
        Ok(tokens)
    }
}

/// Checks that the model can read `tokens`, and have `room` positions left.
pub fn check_prompt(tokens: &[u32], images: &[PlacedImage], room: usize, engine: &Engine) -> Result<(), Rejection> {
    if tokens.is_empty() {
        return Err(Rejection::Empty);
    }
    if tokens.len() + room > engine.limits.context {
        return Err(Rejection::TooLong { tokens: tokens.len(), is_counted: true });
    }
    // A client's own ids come without images, so they cannot pass for an image's.
    let is_known =
        |token: u32| (token as usize) < engine.facts.vocabulary || is_image_token(token) && !images.is_empty();
    let unknown = tokens.iter().find(|&&token| !is_known(token));
    unknown.map_or(Ok(()), |&token| Err(Rejection::UnknownToken(token)))
}
