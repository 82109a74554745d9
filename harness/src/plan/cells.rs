//! Which cells run, and how much context each takes.

use anyhow::{Context, Result};
use strata_suites::{Length, OwnCell, Suite};

use super::replay::Replay;
use super::{Options, Usage, refuse, users_files};
use crate::record::{Cell, CellKind, Control, Job};

/// An upper bound for the length of a chat question in any template.
const QUESTION_TOKENS: u32 = 256;

/// What a template puts around a reply.
const TURN_MARKUP_TOKENS: u32 = 32;

/// The side of the square of pixels that our engine makes one token of.
const TOKEN_PIXELS: u32 = 32;

/// A prompt's reply is cut short if the context has no room for it, but not below this.
const LEAST_REPLY_TOKENS: u32 = 24;

/// With fewer arrivals, chance alone would look like a server that falls behind. More could be open at once than a
/// process usually has sockets for.
const ARRIVALS: std::ops::RangeInclusive<u32> = 30..=800;

/// `check` takes plans of up to 200 cells, and a run may add a few.
const MOST_CELLS: usize = 128;

pub struct Selection {
    pub suite: Suite,
    pub cells: Vec<Cell>,
    pub control: Option<Control>,
    /// The cells that the user named.
    pub named: Vec<String>,
    pub replay: Option<Replay>,
    /// See [`crate::record::Plan::range`]. Its ends are among the cells.
    pub range: Option<(u32, u32)>,
}

pub fn select(job: Job, options: &Options) -> Result<Selection> {
    let suite = load(options)?;
    let listed = options.cells.iter().map(|name| name.trim()).filter(|name| !name.is_empty());
    let is_listed = listed.clone().next().is_some();
    let listed = listed.filter(|name| !name.eq_ignore_ascii_case("none"));
    let (mut cells, mut range) = (Vec::new(), None);
    for name in listed {
        let Some((low, high)) = name.split_once("..") else {
            cells.push(named_cell(name, &suite)?);
            continue;
        };
        match (low.parse(), high.parse(), range) {
            (Ok(Length(low)), Ok(Length(high)), None) if low < high => range = Some((low, high)),
            _ => {
                refuse!("--cells `{name}`: a run searches one range, from a shorter length to a longer, such as 2K..8K")
            }
        }
        cells.extend(range.into_iter().flat_map(|(low, high)| [low, high].map(step_cell)));
    }
    if range.is_some() && matches!(job, Job::Parity | Job::Tune) {
        refuse!("parity and tune search no range of lengths: name the lengths in --cells");
    }
    let mut named: Vec<String> = cells.iter().map(|cell| cell.name.clone()).collect();
    if job == Job::Parity {
        let is_timed = options.paired || options.replay.is_some() || !options.rate.is_empty();
        if options.control.is_some() || options.until_decided || is_timed {
            refuse!("parity times nothing: leave out --control, --until-decided, --paired, --replay and --rate");
        }
        if let Some(cell) = cells.iter().find(|cell| !matches!(cell.kind, CellKind::Prompt { .. })) {
            refuse!("{} cannot run: parity takes only prompt lengths in --cells, such as 4K", cell.name);
        }
        if !cells.is_empty() && options.parity_text.is_some() {
            refuse!("--parity-text probes windows of one length: leave out --cells");
        }
        let suite = Suite { name: Some("parity".into()), ..suite };
        return Ok(Selection { suite, cells: Vec::new(), control: None, named, replay: None, range });
    }
    let replay = options.replay.as_deref().map(Replay::read).transpose()?;
    let names_suite = options.suite.is_some() || options.quick || options.long;
    if !is_listed && (replay.is_none() || names_suite) {
        cells = all_of(&suite);
    }
    cells.extend(replay.as_ref().map(Replay::cell));
    cells.extend(load_cells(options, suite.clients.max_tokens));
    if cells.len() > MOST_CELLS {
        refuse!("more than the limit of {MOST_CELLS} cells");
    }
    let is_repeated = |(index, cell): &(usize, &Cell)| cells[..*index].iter().any(|other| other.name == cell.name);
    if let Some((_, twice)) = cells.iter().enumerate().find(is_repeated) {
        refuse!("the cell {} is named twice", twice.name);
    }
    if cells.is_empty() && is_listed && (options.quality.is_none() || job == Job::Tune || options.until_decided) {
        refuse!("--cells none leaves nothing to time: add --clients, --rate or --replay");
    } else if cells.is_empty() && !is_listed {
        let file = options.suite.clone().unwrap_or_default();
        refuse!(
            "{}: the suite has no cells: give it a [chat], [prompts], [agent], [image], [depth] or [[cell]] section",
            file.display()
        );
    }

    let control = match options.control.as_deref().map(str::trim) {
        None => None,
        Some(word) if word.eq_ignore_ascii_case("layout") => {
            if !cells.iter().any(|cell| matches!(cell.kind, CellKind::Prompt { .. })) {
                refuse!("--control layout needs a cell that is a prompt length, such as 16K");
            }
            Some(Control::Layout)
        }
        Some(name) => {
            let cell = named_cell(name, &suite)?;
            if named.contains(&cell.name) || cells == [cell.clone()] {
                refuse!(
                    "the control {} is also a target: a control is a cell that the change cannot affect",
                    cell.name
                );
            }
            named.push(cell.name.clone());
            if !cells.contains(&cell) {
                cells.push(cell.clone());
            }
            Some(Control::Cell { cell: cell.name })
        }
    };
    Ok(Selection { suite, cells, control, named, replay, range })
}

fn all_of(suite: &Suite) -> Vec<Cell> {
    let mut cells = Vec::from_iter(suite.chat.map(|_| chat_cell(suite)));
    if let Some(prompts) = &suite.prompts {
        cells.extend(prompts.lengths.iter().map(|length| prompt_cell(length.0, prompts.max_tokens)));
    }
    cells.extend(suite.agent.map(|_| agent_cell(suite)));
    cells.extend(suite.image.map(|_| image_cell(suite)));
    cells.extend(suite.cells.iter().map(own_cell));
    if let Some(depth) = &suite.depth {
        cells.extend(depth.cached.iter().map(|&cached| depth_cell(depth.tokens, cached, suite)));
    }
    cells
}

fn load_cells(options: &Options, max_tokens: u32) -> impl Iterator<Item = Cell> {
    let bursts = options.clients.iter().filter(|&&clients| clients > 0).map(|&clients| {
        let name = if options.clients.len() == 1 { "clients".into() } else { format!("clients-{clients}") };
        (name, CellKind::Burst { clients })
    });
    let rates = options.rate.iter().map(|&per_second| {
        let requests = ((per_second * options.rate_seconds).round() as u32).clamp(*ARRIVALS.start(), *ARRIVALS.end());
        (format!("rate-{per_second}"), CellKind::Rate { per_second, requests })
    });
    bursts.chain(rates).map(move |(name, kind)| Cell { name, kind, max_tokens })
}

fn load(options: &Options) -> Result<Suite> {
    Ok(match &options.suite {
        Some(path) => match path.to_str().filter(|_| !path.is_file()).and_then(Suite::built_in) {
            Some(suite) => suite,
            None => {
                Suite::parse(&users_files::read_text(path, 1)?).with_context(|| Usage(path.display().to_string()))?
            }
        },
        None if options.quick => Suite::quick(),
        None if options.long => Suite::long(),
        None => Suite::standard(),
    })
}

fn named_cell(name: &str, suite: &Suite) -> Result<Cell> {
    if let Some(own) = suite.cells.iter().find(|own| own.name.eq_ignore_ascii_case(name.trim())) {
        return Ok(own_cell(own));
    }
    if let Some((Ok(tokens), Ok(cached))) =
        name.split_once('@').map(|(tokens, cached)| (tokens.parse(), cached.parse()))
    {
        return Ok(depth_cell(tokens, cached, suite));
    }
    match name.trim().to_ascii_lowercase().as_str() {
        "chat" => Ok(chat_cell(suite)),
        "agent" => Ok(agent_cell(suite)),
        "image" => Ok(image_cell(suite)),
        _ => match name.parse::<Length>() {
            Ok(Length(tokens)) => Ok(prompt_cell(tokens, suite.prompts.clone().unwrap_or_default().max_tokens)),
            Err(reason) => {
                refuse!(
                    "unknown cell: {reason}, nor `chat`, `agent`, `image`, one such as 2K@16K, or a cell of the suite"
                )
            }
        },
    }
}

fn chat_cell(suite: &Suite) -> Cell {
    let chat = suite.chat.unwrap_or_default();
    Cell { name: "chat".into(), kind: CellKind::Chat { questions: chat.questions }, max_tokens: chat.max_tokens }
}

fn agent_cell(suite: &Suite) -> Cell {
    let strata_suites::Agent { turns, words, tools, max_tokens } = suite.agent.unwrap_or_default();
    Cell { name: "agent".into(), kind: CellKind::Agent { turns, words, tools }, max_tokens }
}

fn image_cell(suite: &Suite) -> Cell {
    let strata_suites::Image { pictures, width, height, max_tokens } = suite.image.unwrap_or_default();
    Cell { name: "image".into(), kind: CellKind::Image { pictures, width, height }, max_tokens }
}

fn own_cell(OwnCell { name, prompts, max_tokens }: &OwnCell) -> Cell {
    let longest_bytes = prompts.iter().map(|prompt| prompt.len() as u32).max().unwrap_or(0);
    let kind = CellKind::Own { prompts: prompts.len() as u32, longest_bytes };
    Cell { name: name.clone(), kind, max_tokens: *max_tokens }
}

fn depth_cell(tokens: Length, cached: Length, suite: &Suite) -> Cell {
    let max_tokens =
        suite.depth.as_ref().map_or(suite.prompts.clone().unwrap_or_default().max_tokens, |depth| depth.max_tokens);
    Cell {
        name: format!("{tokens}@{cached}"),
        kind: CellKind::Depth { cached: cached.0, tokens: tokens.0 },
        max_tokens,
    }
}

/// A length of a search for steps, which is about prompts alone.
pub fn step_cell(tokens: u32) -> Cell {
    prompt_cell(tokens, 1)
}

pub fn prompt_cell(tokens: u32, max_tokens: u32) -> Cell {
    Cell { name: Length(tokens).to_string(), kind: CellKind::Prompt { tokens }, max_tokens }
}

/// Turns are cut by tokens, so that a session has one length under any tokenizer. The original script's words
/// come to 1.8 tokens each.
pub fn agent_turn_tokens(words: u32) -> u32 {
    words * 9 / 5
}

/// Room for a picture and its question, before any server has counted them. A server may scale the picture down.
pub fn picture_prompt_tokens(width: u32, height: u32) -> u32 {
    QUESTION_TOKENS + width.div_ceil(TOKEN_PIXELS) * height.div_ceil(TOKEN_PIXELS)
}

/// The context without which the cell cannot run. Of the user's own texts, only the server knows the lengths.
pub fn context_needed(cell: &Cell, agent_opening: u32) -> u32 {
    match cell.kind {
        CellKind::Prompt { tokens } => tokens + cell.max_tokens.min(LEAST_REPLY_TOKENS),
        CellKind::Own { .. } => QUESTION_TOKENS + cell.max_tokens,
        CellKind::Replay { .. } => 0,
        _ => context_wanted(cell, agent_opening),
    }
}

/// Room for the cell's longest prompt with its reply. `agent_opening` is the length of an agent session's first prompt.
pub fn context_wanted(cell: &Cell, agent_opening: u32) -> u32 {
    cell.max_tokens
        + match cell.kind {
            CellKind::Chat { .. } | CellKind::Burst { .. } | CellKind::Rate { .. } => QUESTION_TOKENS,
            // Even dense code has two bytes to a token.
            CellKind::Own { longest_bytes, .. } | CellKind::Replay { longest_bytes, .. } => {
                QUESTION_TOKENS + longest_bytes / 2
            }
            CellKind::Depth { cached, tokens } => cached + tokens + 2 * TURN_MARKUP_TOKENS,
            CellKind::Prompt { tokens } => tokens,
            CellKind::Image { width, height, .. } => picture_prompt_tokens(width, height),
            CellKind::Agent { turns, words, .. } => {
                agent_opening + turns * (cell.max_tokens + TURN_MARKUP_TOKENS + agent_turn_tokens(words))
            }
        }
}

/// Why something that needs so many tokens cannot run.
pub fn beyond(needed: u32, context: u32) -> Option<String> {
    (needed > context).then(|| format!("it needs {needed} tokens with its reply, and the context is {context}"))
}
