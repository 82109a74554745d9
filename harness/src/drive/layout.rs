//! Asks an engine how it would read prompts, and searches for a length that all arms read alike.

use std::collections::BTreeMap;

use serde_json::json;

use super::{Client, Path, Work};

/// One arm's chunks, by the prompt's length.
pub type Layouts = BTreeMap<u32, Vec<u32>>;

pub async fn ask_path(client: &Client, tokens: u32) -> Option<Path> {
    Path::from_json(&client.post("/plan", &json!({"tokens": tokens}), Work::default()).await.ok()?)
}

/// The layouts of the lengths up to `longest` that could be a control: a grid, and whole numbers of chunks. The arms
/// never run together, so each is asked for all of them.
pub async fn ask_layouts(client: &Client, longest: u32) -> Layouts {
    let grid = |step: u32| (step..=longest).step_by(step as usize);
    let mut layouts = Layouts::new();
    let mut lengths: Vec<u32> = grid(128).chain(grid(1000)).collect();
    for _ in 0..2 {
        for tokens in lengths {
            let Some(path) = ask_path(client, tokens).await else { continue };
            layouts.insert(tokens, path.chunks);
        }
        lengths = layouts.values().flatten().max().into_iter().flat_map(|&chunk| grid(chunk.max(128))).collect();
    }
    layouts
}

/// The length nearest a target that every arm cuts into the same two or more chunks.
pub fn choose_control(arms: &[&Layouts], targets: &[u32]) -> Option<(u32, Vec<u32>)> {
    let (first, others) = arms.split_first()?;
    let shared = first.iter().filter(|(tokens, chunks)| {
        chunks.len() > 1 && !targets.contains(tokens) && others.iter().all(|arm| arm.get(tokens) == Some(chunks))
    });
    let nearest = shared.min_by_key(|(tokens, _)| targets.iter().map(|target| target.abs_diff(**tokens)).min())?;
    Some((*nearest.0, nearest.1.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_control_is_the_nearest_shared_layout_of_several_chunks() {
        let plain = Layouts::from([(20, vec![20]), (22, vec![20, 2]), (40, vec![20, 20]), (60, vec![20, 20, 20])]);
        let equal = Layouts::from([(20, vec![20]), (22, vec![11, 11]), (40, vec![20, 20]), (60, vec![20, 20, 20])]);
        assert_eq!(choose_control(&[&plain, &equal], &[22, 26]), Some((40, vec![20, 20])));
        assert_eq!(choose_control(&[&plain, &equal], &[40]), Some((60, vec![20, 20, 20])));
        assert_eq!(choose_control(&[&plain, &Layouts::new()], &[22]), None);
    }
}
