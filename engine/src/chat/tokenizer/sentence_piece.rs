//! SentencePiece's BPE with byte fallback, as in Llama 2.

use std::collections::HashMap;

use anyhow::{Result, ensure};

use super::merge::{Join, Symbol, bounded_runs, merge};
use crate::weights::{Metadata, token_type};

/// Stands for a space in token names.
const SPACE: &str = "\u{2581}";

pub struct SentencePiece {
    pieces: HashMap<String, Join>,
    byte_tokens: Vec<Option<u32>>,
    adds_space: bool,
    /// No token crosses the end of a line, so lines can be merged one by one.
    lines_apart: bool,
}

impl SentencePiece {
    pub fn new(metadata: &Metadata, names: &[&str]) -> Result<Self> {
        let scores: Vec<f32> = metadata.require("tokenizer.ggml.scores")?;
        ensure!(scores.len() == names.len(), "the tokenizer has {} tokens but {} scores", names.len(), scores.len());
        let mut best_first = scores.clone();
        best_first.sort_by(|a, b| b.total_cmp(a));
        let join = |(token, score): (u32, &f32)| Join { rank: best_first.partition_point(|s| s > score) as u32, token };
        let pieces: HashMap<String, _> =
            names.iter().map(|&name| name.into()).zip((0..).zip(&scores).map(join)).collect();
        Ok(Self {
            byte_tokens: (0..256).map(|byte| pieces.get(&format!("<0x{byte:02X}>")).map(|join| join.token)).collect(),
            pieces,
            adds_space: metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
            lines_apart: !names.iter().any(|name| name.contains('\n')),
        })
    }

    pub fn encode(&self, text: &str, most: usize, tokens: &mut Vec<u32>) {
        let mut text = text.replace(' ', SPACE);
        if self.adds_space && !text.is_empty() {
            text.insert_str(0, SPACE);
        }
        for line in text.split_inclusive(|letter| self.lines_apart && letter == '\n').flat_map(bounded_runs) {
            if tokens.len() > most {
                return;
            }
            let symbol = |(start, letter): (usize, char)| {
                let end = start + letter.len_utf8();
                Symbol { start, end, token: self.pieces.get(&line[start..end]).map(|join| join.token) }
            };
            let mut symbols = line.char_indices().map(symbol).collect();
            merge(&mut symbols, |left, right| self.pieces.get(&line[left.start..right.end]).copied());
            for Symbol { start, end, token } in symbols {
                match token {
                    Some(token) => tokens.push(token),
                    None => tokens.extend(line[start..end].bytes().filter_map(|b| self.byte_tokens[usize::from(b)])),
                }
            }
        }
    }
}

/// The bytes of a token's name.
pub fn spelling(name: &str, kind: i32) -> Vec<u8> {
    let digits = name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|_| kind == token_type::BYTE);
    match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
        Some(byte) => vec![byte],
        None => name.replace(SPACE, " ").into_bytes(),
    }
}
