//! How an engine reads one prompt.

use std::collections::BTreeSet;

use serde_json::Value;

use super::lenient::count;

/// A prompt's chunks and routes.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Path {
    pub chunks: Vec<u32>,
    pub routes: Vec<String>,
}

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
