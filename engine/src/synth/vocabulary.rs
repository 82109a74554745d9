//! A byte-level BPE vocabulary made from a list of common words, so that English and code take about as many tokens as
//! they do with a trained one. Plain made-up words, which no merge produces, fill it up to the shape's size.

use std::collections::{HashMap, HashSet};

use crate::weights::{Metadata, token_type};

const WORDS: &str = include_str!("words.txt");
const TEMPLATE: &str = include_str!("template.jinja");

/// The tokens that follow those of the 256 bytes.
const CONTROL_TOKENS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
pub const END_OF_TEXT: u32 = 256;
const END_OF_TURN: u32 = 258;

/// How byte-level BPE spells a space and a line break.
const SPACE: &str = "Ġ";
const NEWLINE: &str = "Ċ";

/// Sets the tokenizer's keys for a vocabulary of `size` tokens, which ends with the control tokens `last`.
pub fn describe(size: usize, last: &[&str], pre_tokenizer: &str, metadata: &mut Metadata) {
    let mut vocabulary = Vocabulary { size: size - last.len(), ..Vocabulary::default() };
    vocabulary.add_bytes_and_symbols();
    vocabulary.add_words();
    vocabulary.fill();
    let mut types = vec![token_type::NORMAL; vocabulary.size];
    types[END_OF_TEXT as usize..][..CONTROL_TOKENS.len()].fill(token_type::CONTROL);
    types.resize(size, token_type::CONTROL);
    vocabulary.tokens.extend(last.iter().map(|&name| name.into()));
    vocabulary.word_merges.append(&mut vocabulary.piece_merges);

    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", pre_tokenizer);
    metadata.set("tokenizer.ggml.tokens", vocabulary.tokens);
    metadata.set("tokenizer.ggml.token_type", types);
    metadata.set("tokenizer.ggml.merges", vocabulary.word_merges);
    metadata.set("tokenizer.ggml.bos_token_id", END_OF_TEXT);
    metadata.set("tokenizer.ggml.padding_token_id", END_OF_TEXT);
    metadata.set("tokenizer.ggml.eos_token_id", END_OF_TURN);
    metadata.set("tokenizer.ggml.add_bos_token", false);
    metadata.set("tokenizer.chat_template", TEMPLATE);
}

#[derive(Default)]
struct Vocabulary {
    size: usize,
    tokens: Vec<String>,
    known: HashSet<String>,
    /// Merges that grow a word from its leading space, letter by letter. They rank first, so the longest start wins.
    word_merges: Vec<String>,
    /// Merges that join the letters which no word's merges took.
    piece_merges: Vec<String>,
}

impl Vocabulary {
    /// Adds a token. Returns false if it is there already, or there is no room.
    fn add(&mut self, token: &str) -> bool {
        let new = self.tokens.len() < self.size && !self.known.contains(token);
        if new {
            self.known.insert(token.into());
            self.tokens.push(token.into());
        }
        new
    }

    /// Adds a token that any two known halves merge into.
    fn add_piece(&mut self, piece: &str) {
        if self.add(piece) {
            let halves = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
            let known = halves.filter(|(left, right)| self.known.contains(*left) && self.known.contains(*right));
            self.piece_merges.extend(known.map(|(left, right)| format!("{left} {right}")));
        }
    }

    /// Adds an ASCII word after a space, with all of its beginnings.
    fn add_word(&mut self, word: &str) {
        let spaced = format!("{SPACE}{word}");
        for last in SPACE.len()..spaced.len() {
            if self.add(&spaced[..=last]) {
                self.word_merges.push(format!("{} {}", &spaced[..last], &spaced[last..=last]));
            }
        }
    }

    fn add_bytes_and_symbols(&mut self) {
        // GPT-2's alphabet: a printable byte stands for itself, and the others follow from U+0100.
        let mut stand_ins = '\u{100}'..;
        for byte in 0..=u8::MAX {
            let printable = matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..);
            self.add(&if printable { Some(byte.into()) } else { stand_ins.next() }.into_iter().collect::<String>());
        }
        for token in CONTROL_TOKENS {
            self.add(token);
        }
        (2..=16).for_each(|spaces| self.add_piece(&SPACE.repeat(spaces)));
        let symbols = || ('!'..='~').filter(char::is_ascii_punctuation).map(String::from);
        self.add_piece(&NEWLINE.repeat(2));
        for first in symbols() {
            self.add_word(&first);
            let seconds = symbols().chain([NEWLINE.into(), NEWLINE.repeat(2)]);
            seconds.for_each(|second| self.add_piece(&format!("{first}{second}")));
        }
        "== != <= >= += -= -> => && || // /// := ** {} [] () (\" [\" {\""
            .split(' ')
            .for_each(|operator| self.add_word(operator));
        for end in ["{", "}", "},", "):", ");", "),", "()", "();", "))", "));", "\",", "\")", "\");"] {
            self.add_piece(end);
            self.add_piece(&format!("{end}{NEWLINE}"));
            self.add_piece(&format!("{SPACE}{end}{NEWLINE}"));
        }
    }

    /// Adds the most useful words first, since a small vocabulary has no room for all.
    fn add_words(&mut self) {
        let words: Vec<&str> = WORDS.split_whitespace().collect();
        let forms: Vec<String> = words.iter().flat_map(|word| inflections(word)).collect();
        for first in ('a'..='z').chain('A'..='Z') {
            self.add_word(&first.to_string());
        }
        self.add_parts(&words, &forms, 2..=3, 1);
        words.iter().for_each(|word| self.add_word(word));
        self.add_parts(&words, &forms, 4..=5, 6);
        words.iter().take(200).for_each(|word| self.add_word(&capitalised(word)));
        forms.iter().for_each(|form| self.add_word(form));
        self.add_parts(&words, &[], 4..=10, 1);
        words.iter().for_each(|word| self.add_word(&capitalised(word)));
        for lead in ["_", ".", "("] {
            let starts = words.iter().flat_map(|word| (1..=word.len()).map(|length| &word[..length]));
            starts.for_each(|start| self.add_piece(&format!("{lead}{start}")));
        }
    }

    /// Adds the runs of letters that occur at least `least` times, short and common ones first.
    fn add_parts(&mut self, words: &[&str], forms: &[String], lengths: std::ops::RangeInclusive<usize>, least: usize) {
        for length in lengths {
            let mut counts: HashMap<&str, usize> = HashMap::new();
            for word in words.iter().copied().chain(forms.iter().map(String::as_str)) {
                (length..=word.len()).for_each(|end| *counts.entry(&word[end - length..end]).or_default() += 1);
            }
            let mut parts: Vec<_> = counts.into_iter().filter(|(_, count)| *count >= least).collect();
            parts.sort_unstable_by_key(|(part, count)| (std::cmp::Reverse(*count), *part));
            parts.into_iter().for_each(|(part, _)| self.add_piece(part));
        }
    }

    fn fill(&mut self) {
        let syllables: Vec<String> = "bdfgklmnprstvz"
            .chars()
            .flat_map(|first| "aeiou".chars().map(move |vowel| format!("{first}{vowel}")))
            .collect();
        let count = syllables.len();
        for number in 0..count.pow(3) {
            if self.tokens.len() == self.size {
                return;
            }
            let [first, second, third] = [1, count, count * count].map(|place| &syllables[number / place % count]);
            self.add(&format!("{SPACE}{first}{second}{third}"));
        }
    }
}

fn capitalised(word: &str) -> String {
    word[..1].to_ascii_uppercase() + &word[1..]
}

fn inflections(word: &str) -> [String; 3] {
    let stem = word.strip_suffix('e').unwrap_or(word);
    [format!("{word}s"), format!("{stem}ed"), format!("{stem}ing")]
}
