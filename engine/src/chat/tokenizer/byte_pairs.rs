//! Byte-level BPE, as GPT-2 introduced it.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;

use super::merge::{Join, Symbol, bounded_runs, merge};
use super::split::Splitter;
use crate::weights::Metadata;

pub struct BytePairs {
    splitter: Splitter,
    /// Some vocabularies lack bytes that their training text never had; such bytes are dropped.
    byte_tokens: Vec<Option<u32>>,
    joins: HashMap<(u32, u32), Join>,
    /// Words that skip merging. Only Llama 3 has them.
    whole_words: HashMap<Vec<u8>, u32>,
}

impl BytePairs {
    pub fn new(metadata: &Metadata, names: &[&str]) -> Result<Self> {
        let splitter = Splitter::named(metadata.require("tokenizer.ggml.pre")?)?;
        let tokens: HashMap<&str, u32> = names.iter().copied().zip(0..).collect();
        let token = |name: &str| tokens.get(name).copied();
        let merges: &[String] = metadata.get("tokenizer.ggml.merges")?.unwrap_or_default();
        let mut joins = HashMap::with_capacity(merges.len());
        for (rule, rank) in merges.iter().zip(0..) {
            let Some((left, right)) = rule.split_once(' ') else { continue };
            let joined = [left, right].concat();
            if let [Some(left), Some(right), Some(token)] = [left, right, &joined].map(token) {
                joins.entry((left, right)).or_insert(Join { rank, token });
            }
        }
        let whole_words = if splitter.is_llama3 { names } else { &[] };
        Ok(Self {
            splitter,
            byte_tokens: (0..=255).map(|byte| token(&letter(byte).to_string())).collect(),
            joins,
            whole_words: whole_words.iter().map(|name| spelling(name)).zip(0..).collect(),
        })
    }

    pub fn is_llama3(&self) -> bool {
        self.splitter.is_llama3
    }

    /// See [`Splitter::composes`].
    pub fn composes(&self) -> bool {
        self.splitter.composes
    }

    pub fn encode(&self, text: &str, most: usize, tokens: &mut Vec<u32>) {
        // Most words of a long text have been seen before: this is where their tokens are.
        let mut seen: HashMap<&str, Range<usize>> = HashMap::new();
        let mut symbols = Vec::new();
        for word in self.splitter.words(text).flat_map(bounded_runs) {
            if tokens.len() > most {
                return;
            }
            if let Some(earlier) = seen.get(word) {
                tokens.extend_from_within(earlier.clone());
            } else if let Some(&token) = self.whole_words.get(word.as_bytes()) {
                tokens.push(token);
            } else {
                let symbol =
                    |(start, byte)| Symbol { start, end: start + 1, token: self.byte_tokens[usize::from(byte)] };
                symbols.extend(word.bytes().enumerate().map(symbol));
                merge(&mut symbols, |left, right| self.joins.get(&(left.token?, right.token?)).copied());
                let first = tokens.len();
                tokens.extend(symbols.drain(..).filter_map(|symbol| symbol.token));
                seen.insert(word, first..tokens.len());
            }
        }
    }
}

/// The printable character that stands for a byte in token names.
fn letter(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ 0..=0x20 => code + 0x100,
        code @ 0x7F..=0xA0 => code + 0xA2,
        0xAD => 0x143,
        code => code,
    };
    char::from_u32(code).expect("far below the surrogates")
}

/// The bytes of a token's name.
pub fn spelling(name: &str) -> Vec<u8> {
    let byte = |letter| match u32::from(letter) {
        code @ 0..=0xFF => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0xA2) as u8),
        0x143 => Some(0xAD),
        _ => None,
    };
    name.chars().map(byte).collect::<Option<_>>().unwrap_or_else(|| name.into())
}
