//! Which cells run, and how much context each takes.

use anyhow::{Context, Result};
use strata_suites::{Length, Suite};

use super::{Options, Usage, read_users_file, refuse};
use crate::record::{Cell, CellKind, Control, Job};

/// An upper bound for the length of a chat question in any template.
const QUESTION_TOKENS: u32 = 256;

/// What a template puts around a reply.
const TURN_MARKUP_TOKENS: u32 = 32;

pub struct Selection {
    pub suite: String,
    pub cells: Vec<Cell>,
    pub control: Option<Control>,
    /// The cells that the user named.
    pub named: Vec<String>,
}

pub fn select(job: Job, options: &Options) -> Result<Selection> {
    if job == Job::Parity {
        if options.control.is_some() || options.until_decided {
            refuse!("parity times nothing: leave out --control and --until-decided");
        }
        let suite = load(options)?;
        let cells = options.cells.iter().map(|name| named_cell(name, &suite)).collect::<Result<Vec<_>>>()?;
        if let Some(cell) = cells.iter().find(|cell| !matches!(cell.kind, CellKind::Prompt { .. })) {
            refuse!("{} cannot run: parity takes only prompt lengths in --cells, such as 4K", cell.name);
        }
        if !cells.is_empty() && options.parity_text.is_some() {
            refuse!("--parity-text probes windows of one length: leave out --cells");
        }
        let named = cells.into_iter().map(|cell| cell.name).collect();
        return Ok(Selection { suite: "parity".into(), cells: Vec::new(), control: None, named });
    }
    let suite = load(options)?;
    let listed = options.cells.iter().filter(|name| !name.trim().is_empty());
    let mut cells = listed.map(|name| named_cell(name, &suite)).collect::<Result<Vec<_>>>()?;
    let mut named: Vec<String> = cells.iter().map(|cell| cell.name.clone()).collect();
    if cells.is_empty() {
        cells.extend(suite.chat.map(|_| chat_cell(&suite)));
        if let Some(prompts) = &suite.prompts {
            cells.extend(prompts.lengths.iter().map(|length| prompt_cell(length.0, prompts.max_tokens)));
        }
        cells.extend(suite.agent.map(|_| agent_cell(&suite)));
    }
    if let Some(clients) = options.clients.filter(|&clients| clients > 0) {
        let kind = CellKind::Burst { clients };
        cells.push(Cell { name: "clients".into(), kind, max_tokens: suite.clients.max_tokens });
    }
    if let Some((_, twice)) = cells.iter().enumerate().find(|(index, cell)| cells[..*index].contains(cell)) {
        refuse!("the cell {} is named twice", twice.name);
    }
    if cells.is_empty() {
        let file = options.suite.clone().unwrap_or_default();
        refuse!("{}: the suite has no cells: give it a [chat], [prompts] or [agent] section", file.display());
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
    Ok(Selection { suite: suite.name.unwrap_or("custom".into()), cells, control, named })
}

fn load(options: &Options) -> Result<Suite> {
    Ok(match &options.suite {
        Some(path) => Suite::parse(&read_users_file(path)?).with_context(|| Usage(path.display().to_string()))?,
        None if options.quick => Suite::quick(),
        None if options.long => Suite::long(),
        None => Suite::standard(),
    })
}

fn named_cell(name: &str, suite: &Suite) -> Result<Cell> {
    match name.trim().to_ascii_lowercase().as_str() {
        "chat" => Ok(chat_cell(suite)),
        "agent" => Ok(agent_cell(suite)),
        _ => match name.parse::<Length>() {
            Ok(Length(tokens)) => Ok(prompt_cell(tokens, suite.prompts.clone().unwrap_or_default().max_tokens)),
            Err(reason) => refuse!("unknown cell: {reason}, nor `chat` or `agent`"),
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

pub fn prompt_cell(tokens: u32, max_tokens: u32) -> Cell {
    Cell { name: Length(tokens).to_string(), kind: CellKind::Prompt { tokens }, max_tokens }
}

/// Turns are cut by tokens, so that a session has one length under any tokenizer. The original script's words
/// come to 1.8 tokens each.
pub fn agent_turn_tokens(words: u32) -> u32 {
    words * 9 / 5
}

/// The cell's longest prompt with its reply. `agent_opening` is the length of an agent session's first prompt.
pub fn context_needed(cell: &Cell, agent_opening: u32) -> u32 {
    cell.max_tokens
        + match cell.kind {
            CellKind::Chat { .. } | CellKind::Burst { .. } => QUESTION_TOKENS,
            CellKind::Prompt { tokens } => tokens,
            CellKind::Agent { turns, words, .. } => {
                agent_opening + turns * (cell.max_tokens + TURN_MARKUP_TOKENS + agent_turn_tokens(words))
            }
        }
}

/// Why something that needs so many tokens cannot run.
pub fn beyond(needed: u32, context: u32) -> Option<String> {
    (needed > context).then(|| format!("it needs {needed} tokens with its reply, and the context is {context}"))
}
