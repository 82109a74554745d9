//! Text to tokens and back, from GGUF metadata alone: byte-level BPE and SentencePiece.

mod byte_pairs;
mod merge;
mod sentence_piece;
mod split;

use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::{Context, Result, bail, ensure};
use icu_normalizer::ComposingNormalizerBorrowed;

use super::markers::Markers;
use crate::weights::{Metadata, Weights, token_type};
use byte_pairs::BytePairs;
use sentence_piece::SentencePiece;

/// The type of the token for text that a vocabulary cannot spell.
const UNKNOWN: i32 = 2;

/// Control tokens that end a reply, though a file may name only one of them.
const END_NAMES: [&str; 7] =
    ["<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"];

enum Scheme {
    BytePairs(BytePairs),
    SentencePiece(SentencePiece),
}

pub struct Tokenizer {
    scheme: Scheme,
    /// Whether the text between special tokens is normalized to NFC.
    pub(super) composes: bool,
    /// The bytes that each token stands for; a control token's are its name.
    spellings: Vec<Box<[u8]>>,
    /// Tokens that leave no text in a reply.
    silent: Vec<bool>,
    /// Finds the names of `special_tokens`, which are never cut or merged.
    special_names: AhoCorasick,
    special_tokens: Vec<u32>,
    /// Tokens that give a prompt its structure. The other special tokens are words that were added to the vocabulary.
    controls: Vec<bool>,
    markers: Markers,
    bos: Option<u32>,
    eos: Option<u32>,
    adds_bos: bool,
    end_tokens: Vec<u32>,
}

impl Tokenizer {
    pub fn new(weights: &Weights) -> Result<Self> {
        Self::from_metadata(weights.metadata()).with_context(|| weights.path().display().to_string())
    }

    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        let model = metadata.get::<&str>("tokenizer.ggml.model")?.filter(|&model| model != "none");
        let model = model.context("the file has no tokenizer, so only `strata bench` can run it")?;
        let names: &[String] = metadata.require("tokenizer.ggml.tokens")?;
        let kinds: Vec<i32> =
            metadata.get("tokenizer.ggml.token_type")?.unwrap_or(vec![token_type::NORMAL; names.len()]);
        ensure!(kinds.len() == names.len(), "the tokenizer has {} tokens but {} token types", names.len(), kinds.len());
        let named = |role: &str| -> Result<Option<u32>> {
            let key = format!("tokenizer.ggml.{role}_token_id");
            let token = metadata.get::<u32>(&key)?;
            ensure!(token.is_none_or(|token| (token as usize) < names.len()), "{key} is beyond the vocabulary");
            Ok(token)
        };

        let is_special = |kind| matches!(kind, UNKNOWN | token_type::CONTROL | token_type::USER_DEFINED);
        let spell: fn(&str, i32) -> Vec<u8> = match model {
            "gpt2" => |name, _| byte_pairs::spelling(name),
            "llama" => sentence_piece::spelling,
            _ => bail!("unknown tokenizer `{model}`: Strata reads `gpt2` and `llama`"),
        };
        let spellings: Vec<Box<[u8]>> = std::iter::zip(names, &kinds)
            .map(|(name, &kind)| if is_special(kind) { name.as_bytes().into() } else { spell(name, kind).into() })
            .collect();
        let roles = [named("bos")?, named("eos")?, named("eot")?, named("eom")?];
        let is_control = |(token, name): (u32, &String)| match kinds[token as usize] {
            // Files flag the tags of reasoning, calls and results as they flag any added word.
            token_type::USER_DEFINED => {
                name.starts_with(['<', '[']) && name.ends_with(['>', ']']) || roles.contains(&Some(token))
            }
            kind => is_special(kind),
        };
        let controls: Vec<bool> = (0..).zip(names).map(is_control).collect();
        // The schemes do not know the control tokens, so that no merge of plain text can end in one.
        let plain_names = Vec::from_iter(names.iter().zip(&controls).map(|(name, &is)| if is { "" } else { name }));
        let (scheme, usually_adds_bos) = if model == "gpt2" {
            let pairs = BytePairs::new(metadata, &plain_names)?;
            let adds_bos = pairs.is_llama3();
            (Scheme::BytePairs(pairs), adds_bos)
        } else {
            (Scheme::SentencePiece(SentencePiece::new(metadata, &plain_names)?), true)
        };

        let special =
            || (0u32..).zip(names).filter(|&(token, name)| is_special(kinds[token as usize]) && !name.is_empty());
        let mut end_tokens = Vec::from_iter(roles[1..].iter().flatten().copied());
        end_tokens.extend(special().filter(|(_, name)| END_NAMES.contains(&name.as_str())).map(|(token, _)| token));
        let markers = Markers::new(|marker| special().find(|(_, name)| *name == marker).map(|(token, _)| token));
        let is_silent = |(token, &kind): (u32, &i32)| {
            matches!(kind, UNKNOWN | token_type::CONTROL | token_type::UNUSED) && markers.of_token(token).is_none()
        };
        Ok(Self {
            composes: matches!(&scheme, Scheme::BytePairs(pairs) if pairs.composes()),
            scheme,
            spellings,
            silent: (0..).zip(&kinds).map(is_silent).collect(),
            special_names: AhoCorasick::builder()
                .match_kind(MatchKind::LeftmostLongest)
                .build(special().map(|(_, name)| name))?,
            special_tokens: special().map(|(token, _)| token).collect(),
            controls,
            markers,
            bos: named("bos")?,
            eos: named("eos")?,
            adds_bos: metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(usually_adds_bos),
            end_tokens,
        })
    }

    /// Every special token's name is that token. With `add_special`, the tokens start with BOS if the model wants one and the text has none.
    pub fn encode(&self, text: &str, add_special: bool) -> Vec<u32> {
        self.encode_until(text, add_special, usize::MAX)
    }

    /// As [`Self::encode`], but gives up soon after `most` tokens.
    pub fn encode_until(&self, text: &str, add_special: bool, most: usize) -> Vec<u32> {
        self.encode_where(text, |_| true, add_special, most)
    }

    /// As [`Self::encode_until`], but a control token's name is plain text unless `counts` its first byte's offset.
    pub(super) fn encode_where(
        &self,
        text: &str,
        counts: impl Fn(usize) -> bool,
        add_special: bool,
        most: usize,
    ) -> Vec<u32> {
        let mut tokens = Vec::new();
        let encode_plain = |plain: &str, tokens: &mut Vec<u32>| match &self.scheme {
            Scheme::BytePairs(pairs) if self.composes => {
                pairs.encode(&ComposingNormalizerBorrowed::new_nfc().normalize(plain), most, tokens)
            }
            Scheme::BytePairs(pairs) => pairs.encode(plain, most, tokens),
            Scheme::SentencePiece(pieces) => pieces.encode(plain, most, tokens),
        };
        let mut done = 0;
        for (name, token) in
            self.specials_in(text).filter(|(name, token)| !self.is_control(*token) || counts(name.start))
        {
            encode_plain(&text[done..name.start], &mut tokens);
            if tokens.len() > most {
                return tokens;
            }
            tokens.push(token);
            done = name.end;
        }
        encode_plain(&text[done..], &mut tokens);
        if let Some(bos) = self.bos.filter(|bos| add_special && self.adds_bos && tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokens
    }

    fn specials_in(&self, text: &str) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.special_names.find_iter(text).map(|found| (found.range(), self.special_tokens[found.pattern().as_usize()]))
    }

    /// Where `text` holds the name of a control token, and which.
    pub(super) fn controls_in(&self, text: &str) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.specials_in(text).filter(|&(_, token)| self.is_control(token))
    }

    pub(super) fn is_control(&self, token: u32) -> bool {
        self.controls[token as usize]
    }

    /// The bytes that a token stands for, which may be part of a character. Rows that pad the head have none.
    pub fn spelling(&self, token: u32) -> &[u8] {
        self.spellings.get(token as usize).map_or(&[], |bytes| bytes)
    }

    /// What a token adds to a reply's text.
    pub fn reply_bytes(&self, token: u32) -> &[u8] {
        if self.silent.get(token as usize) == Some(&false) { self.spelling(token) } else { &[] }
    }

    pub fn token_count(&self) -> usize {
        self.spellings.len()
    }

    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    pub(super) fn markers(&self) -> &Markers {
        &self.markers
    }

    /// The names of BOS and EOS, for templates.
    pub(super) fn boundary_names(&self) -> [String; 2] {
        [self.bos, self.eos]
            .map(|token| String::from_utf8_lossy(token.map_or(&[], |token| self.spelling(token))).into())
    }
}
