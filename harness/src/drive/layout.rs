//! How an engine would read a prompt, and the search for a length that all arms read alike.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::stream::count;
use super::{Client, Work};

/// A prompt's chunks and routes.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Path {
    pub chunks: Vec<u32>,
    pub routes: Vec<String>,
}

/// One arm's chunks, by the prompt's length.
pub type Layouts = BTreeMap<u32, Vec<u32>>;

impl Path {
    /// Reads the answer of `/plan`, or a reply's `strata` object. Each word or switch beside the chunks is a route.
    pub fn from_json(value: &Value) -> Option<Self> {
        let chunks = value["chunks"].as_array()?.iter().map(count).collect::<Option<_>>()?;
        let route = |(name, value): (&String, &Value)| match value {
            Value::String(word) => Some(format!("{name}={word}")),
            Value::Bool(on) => Some(format!("{name}={}", if *on { "on" } else { "off" })),
            _ => None,
        };
        let routes: BTreeSet<String> = value.as_object()?.iter().filter_map(route).collect();
        Some(Self { chunks, routes: routes.into_iter().collect() })
    }
}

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
