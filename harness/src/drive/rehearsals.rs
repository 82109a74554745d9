//! The untimed forms of cells: their warm-ups, and their profiles.

use crate::plan::{agent_turn_tokens, prompt_cell};
use crate::record::{Cell, CellKind};

/// Prompts up to this length are warmed up at their own.
const WARM_UP_TOKENS: u32 = 4096;

/// A full chunk, on a server that does not show its layouts.
const USUAL_CHUNK_TOKENS: u32 = 8192;

const WARM_UP_REPLY_TOKENS: u32 = 8;

/// Enough decode steps for their mean.
const PROFILE_REPLY_TOKENS: u32 = 64;

/// What a boot runs before it measures: each size up to 4K, and one full chunk for all that are longer.
pub fn warm_ups(cells: &[Cell], chunk: Option<u32>) -> Vec<Cell> {
    let full_chunk = chunk.unwrap_or(USUAL_CHUNK_TOKENS).max(WARM_UP_TOKENS);
    let length = |cell: &Cell| if let CellKind::Prompt { tokens } = cell.kind { Some(tokens) } else { None };
    let longest = cells.iter().filter_map(length).max().unwrap_or(0);
    let mut warm_ups = Vec::new();
    for cell in cells {
        let max_tokens = WARM_UP_REPLY_TOKENS.min(cell.max_tokens);
        let brief = |kind| Cell { name: cell.name.clone(), kind, max_tokens };
        let warm_up = match cell.kind {
            CellKind::Chat { .. } | CellKind::Own { .. } | CellKind::Replay { .. } => {
                brief(CellKind::Chat { questions: 1 })
            }
            CellKind::Image { width, height, .. } => brief(CellKind::Image { pictures: 1, width, height }),
            CellKind::Burst { .. } => brief(cell.kind),
            CellKind::Rate { .. } => brief(CellKind::Burst { clients: 4 }),
            CellKind::Prompt { tokens } if tokens <= WARM_UP_TOKENS => prompt_cell(tokens, max_tokens),
            CellKind::Prompt { .. } => prompt_cell(longest.min(full_chunk), max_tokens),
            CellKind::Agent { words, .. } if agent_turn_tokens(words) <= longest => continue,
            CellKind::Agent { words, .. } => prompt_cell(agent_turn_tokens(words).min(full_chunk), max_tokens),
            CellKind::Depth { tokens, .. } => prompt_cell(tokens.min(full_chunk), max_tokens),
        };
        if !warm_ups.contains(&warm_up) {
            warm_ups.push(warm_up);
        }
    }
    warm_ups
}

/// The least of a cell that shows where its time goes. Overlapping requests share their passes, and replayed ones are
/// in the cache by then, so those cells have no profile.
pub fn profiled(cell: &Cell) -> Option<Cell> {
    let kind = match cell.kind {
        CellKind::Chat { .. } => CellKind::Chat { questions: 1 },
        CellKind::Own { longest_bytes, .. } => CellKind::Own { prompts: 1, longest_bytes },
        CellKind::Agent { words, tools, .. } => CellKind::Agent { turns: 1, words, tools },
        CellKind::Image { width, height, .. } => CellKind::Image { pictures: 1, width, height },
        CellKind::Prompt { .. } | CellKind::Depth { .. } => cell.kind,
        CellKind::Burst { .. } | CellKind::Rate { .. } | CellKind::Replay { .. } => return None,
    };
    Some(Cell { name: cell.name.clone(), kind, max_tokens: cell.max_tokens.min(PROFILE_REPLY_TOKENS) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_short_size_and_one_full_chunk_are_warmed_up() {
        let names = |lengths: &[u32], chunk| {
            let cells: Vec<Cell> = lengths.iter().map(|&tokens| prompt_cell(tokens, 24)).collect();
            warm_ups(&cells, chunk).into_iter().map(|cell| cell.name).collect::<Vec<_>>()
        };
        assert_eq!(names(&[256, 4096, 16_384, 32_768], Some(6144)), ["256", "4K", "6K"]);
        assert_eq!(names(&[4095, 4096, 4097], Some(8192)), ["4095", "4K", "4097"]);
        assert_eq!(names(&[4096, 16_384], Some(512)), ["4K"]);
        assert_eq!(names(&[32_768], None), ["8K"]);
    }
}
