//! The prompts of the parity probes. One arm builds them for all.

use serde_json::{Value, json};
use strata_suites::{Image, Picture, rest_of_running_text, running_text};

use super::fit::{Cut, FREE_TRIES, MAX_BYTES_PER_TOKEN, fit};
use super::pictures::Shown;
use super::ruler::{ids_of, tokenize};
use super::texts::Key;
use super::{Client, Fault, Gauge, Profile, Work};
use crate::plan::{PROBE_REPLY_TOKENS, picture_prompt_tokens};
use crate::record::Parity;

/// Greedy text reads its prompt once more, so only the shortest prompts have it.
const GREEDY_PROMPTS: u32 = 3;

/// Their KLs are averaged apart from those of text, and one prompt's would be too noisy for the limits.
const PICTURE_PROMPTS: u32 = 3;

/// Running text, with no template; or a chat about a picture.
#[derive(Clone, Debug)]
pub struct ProbePrompt {
    pub number: u32,
    pub tokens: u32,
    /// Set when it has a cell's own length.
    pub cell: Option<String>,
    /// Teacher-forced positions before the last.
    pub(super) forced: usize,
    pub(super) text: String,
    /// Present when the server that built it is our engine.
    pub(super) ids: Option<Vec<Value>>,
    /// The ids that follow those, for decode steps.
    pub(super) sequel: Vec<Value>,
    /// With one, `tokens` is an upper bound, since each arm scales it for itself.
    pub(super) picture: Option<Shown>,
}

impl ProbePrompt {
    pub fn has_picture(&self) -> bool {
        self.picture.is_some()
    }

    pub(super) fn is_greedy(&self) -> bool {
        self.number < GREEDY_PROMPTS && !self.has_picture()
    }

    /// What messages call it.
    pub(super) fn subject(&self) -> String {
        if self.has_picture() { "a picture".into() } else { format!("{} tokens", self.tokens) }
    }

    /// `whole` is whether all arms give the whole vocabulary.
    pub fn work(&self, whole: bool) -> Work {
        let greedy = self.is_greedy();
        let steps = if whole { self.sequel.len() as u32 } else { 0 } + if greedy { PROBE_REPLY_TOKENS } else { 1 };
        Work::new(self.tokens * if whole && greedy { 2 } else { 1 }, steps)
    }
}

/// Builds the plan's prompts, shortened to the context, and some at each cell's length.
pub async fn probe_prompts(
    client: &Client,
    profile: &Profile,
    seed: u64,
    parity: &Parity,
    cells: &[(String, u32)],
) -> Result<Vec<ProbePrompt>, Fault> {
    let longest = profile.server.context.map_or(u32::MAX, |context| context.saturating_sub(PROBE_REPLY_TOKENS).max(2));
    let general = parity.prompt_tokens.iter().map(|&tokens| (None, tokens.min(longest)));
    let of_cells = cells.iter().flat_map(|(name, tokens)| {
        std::iter::repeat_n((Some(name.clone()), *tokens), if *tokens <= 8192 { 3 } else { 1 })
    });
    let mut prompts = Vec::new();
    for (number, (cell, tokens)) in (0..).zip(general.chain(of_cells)) {
        let key = Key::new(seed, &format!("probe {number}"));
        let ending = (seed % 1000) as usize + number as usize;
        // The text is kept from its end, so that it stops where it was meant to.
        let source = running_text(key.0, ending, tokens as usize * MAX_BYTES_PER_TOKEN);
        let tail = |cut: &Cut| {
            let start = source.ceil_char_boundary(source.len().saturating_sub(cut.bytes));
            key.opening(&(cut.filler.clone() + &source[start..]))
        };
        let request = |cut: &Cut| json!({"content": tail(cut), "add_special": true});
        let cut = match tokenize(client, "a").await {
            Ok(ids) if !ids.is_empty() => {
                fit(tokens, FREE_TRIES, async |cut| Ok(ids_of(client, &request(cut)).await?.len() as u32)).await?.0
            }
            _ => Cut::at(profile.bytes_for(tokens) * 9 / 10),
        };
        let ids = if profile.native { Some(ids_of(client, &request(&cut)).await?) } else { None };
        let forced = forced_in_each(parity).min(ids.as_ref().map_or(0, |ids| ids.len() / 2));
        let mut sequel =
            if profile.native { tokenize(client, rest_of_running_text(key.0, ending)).await? } else { Vec::new() };
        sequel.truncate(parity.decode_tokens as usize);
        prompts.push(ProbePrompt { number, tokens, cell, forced, text: tail(&cut), ids, sequel, picture: None });
    }
    Ok(prompts)
}

fn forced_in_each(parity: &Parity) -> usize {
    parity.forced_positions as usize / parity.prompt_tokens.len().max(1)
}

/// Chats about pictures, numbered after the prompts of text. Our engine is forced through a true answer, whose words
/// only the picture can tell.
pub async fn picture_prompts(
    client: &Client,
    profile: &Profile,
    seed: u64,
    parity: &Parity,
    first_number: u32,
) -> Result<Vec<ProbePrompt>, Fault> {
    let Image { width, height, .. } = Image::default();
    let mut prompts = Vec::new();
    for index in 0..PICTURE_PROMPTS {
        let key = Key::new(seed, &format!("picture probe {index}"));
        let shown = Shown::new(key, key, width, height);
        let (mut ids, mut answer, mut sequel) = (None, Vec::new(), Vec::new());
        if profile.native {
            answer = tokenize(client, &Picture::new(key.0).caption()).await?;
            sequel = answer.split_off(answer.len().saturating_sub(parity.decode_tokens as usize));
            ids =
                Some([Gauge { client, profile, think: false }.unexpanded_ids(&shown).await?, answer.clone()].concat());
        }
        prompts.push(ProbePrompt {
            number: first_number + index,
            tokens: picture_prompt_tokens(width, height) + answer.len() as u32,
            cell: None,
            forced: forced_in_each(parity).min(answer.len()),
            text: shown.conversation().to_string(),
            ids,
            sequel,
            picture: Some(shown),
        });
    }
    Ok(prompts)
}

pub(super) struct Tokenized {
    ids: Vec<Value>,
    /// How many of the first ids the tokenizer puts before any text.
    start_tokens: usize,
}

impl Tokenized {
    pub async fn of(client: &Client, text: &str) -> Result<Self, Fault> {
        let ids = ids_of(client, &json!({"content": text, "add_special": true})).await?;
        Ok(Self { start_tokens: ids.len().saturating_sub(tokenize(client, text).await?.len()), ids })
    }

    /// Consecutive windows, as many as the text fills. Each starts as a prompt would.
    pub fn windows(&self, tokens: usize) -> impl Iterator<Item = Vec<Value>> {
        let start = &self.ids[..self.start_tokens];
        self.ids
            .chunks_exact(tokens)
            .map(move |window| start.iter().chain(window.iter().skip(start.len())).cloned().collect())
    }
}

/// The probes of a user's text.
pub async fn text_windows(client: &Client, parity: &Parity, text: &str) -> Result<Vec<ProbePrompt>, Fault> {
    let text = Tokenized::of(client, text).await?;
    let Some(&tokens) = parity.prompt_tokens.first() else { return Ok(Vec::new()) };
    let forced = forced_in_each(parity);
    let window = |(number, ids): (u32, Vec<Value>)| {
        let following = &text.ids[(number as usize + 1) * tokens as usize..];
        let sequel = following.iter().take(parity.decode_tokens as usize).cloned().collect();

        ProbePrompt {
            number,
            tokens,
            cell: None,
            forced,
            text: json!(ids).to_string(),
            ids: Some(ids),
            sequel,
            picture: None,
        }
    };
    Ok((0..).zip(text.windows(tokens as usize)).take(parity.prompt_tokens.len()).map(window).collect())
}
