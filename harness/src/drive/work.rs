//! The size of a request, from which its deadline and the time left are reckoned.

use super::texts::AGENT_OPENING_TOKENS;
use crate::plan::{agent_turn_tokens, picture_prompt_tokens};
use crate::record::{Cell, CellKind};

/// About the length of a chat question.
pub const QUESTION_TOKENS: u32 = 100;

/// Tokens to read and to write.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub read: u64,
    pub written: u64,
}

impl Work {
    pub fn new(read: u32, written: u32) -> Self {
        Self { read: read.into(), written: written.into() }
    }
}

/// The steps of one run of a cell.
pub fn work_of(cell: &Cell) -> Vec<Work> {
    let (work, count) = (|read| Work::new(read, cell.max_tokens), cell.kind.requests());
    match cell.kind {
        CellKind::Chat { .. } => vec![work(QUESTION_TOKENS); count as usize],
        CellKind::Own { longest_bytes, .. } | CellKind::Replay { longest_bytes, .. } => {
            vec![work(QUESTION_TOKENS + longest_bytes / 4); count as usize]
        }
        CellKind::Prompt { tokens } => vec![work(tokens)],
        CellKind::Image { width, height, .. } => vec![work(picture_prompt_tokens(width, height)); count as usize],
        CellKind::Agent { words, .. } => (0..count)
            .map(|turn| work(if turn == 0 { AGENT_OPENING_TOKENS } else { agent_turn_tokens(words) }))
            .collect(),
        CellKind::Depth { cached, tokens } => vec![Work::new(cached, 1), work(tokens)],
        CellKind::Burst { .. } | CellKind::Rate { .. } => {
            vec![Work::new(count * QUESTION_TOKENS, count * cell.max_tokens)]
        }
    }
}
