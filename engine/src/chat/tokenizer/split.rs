//! Pre-tokenizers: they cut text into the words that BPE merges one by one. The patterns are the models' own.

use anyhow::{Result, bail};
use regex::Regex;

pub struct Splitter {
    /// The model's pattern, less its `\s+(?!\S)`, which [`Splitter::word_length`] stands in for.
    pattern: Regex,
    /// Each digit is cut out before the pattern runs.
    digits_first: bool,
    /// The pattern has rules of its own for runs that end a line.
    line_rules: bool,
    pub is_llama3: bool,
    /// Whether the family's `tokenizer.json` brings text to Unicode's composed form (NFC) first. No GGUF key says so.
    pub composes: bool,
}

impl Splitter {
    /// `name` is the value of `tokenizer.ggml.pre`.
    pub fn named(name: &str) -> Result<Self> {
        let gpt2 = || r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+".to_owned();
        let with_lines = |letters: &str, digits: &str| {
            let contraction = "(?i-u:'s|'t|'re|'ve|'m|'ll|'d)";
            let word = format!(r"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+");
            let symbols = format!(r" ?[^\s{letters}\p{{N}}]+[\r\n]*");
            format!(r"{contraction}|{word}|{digits}|{symbols}|\s*[\r\n]+|\s+")
        };
        let is_llama3 = matches!(name, "llama-bpe" | "llama3" | "llama-v3");
        let (pattern, digits_first, line_rules) = match name {
            "gpt-2" => (gpt2(), false, false),
            "refact" | "smollm" | "starcoder" => (gpt2(), true, false),
            "qwen2" | "deepseek-r1-qwen" => (with_lines(r"\p{L}", r"\p{N}"), false, true),
            "qwen35" => (with_lines(r"\p{L}\p{M}", r"\p{N}"), false, true),
            _ if is_llama3 => (with_lines(r"\p{L}", r"\p{N}{1,3}"), false, true),
            _ => bail!(
                "unknown pre-tokenizer `{}`: Strata knows gpt-2, llama-bpe, qwen2, qwen35, refact, smollm and starcoder",
                name.escape_debug()
            ),
        };
        let composes = matches!(name, "qwen2" | "deepseek-r1-qwen" | "qwen35");
        Ok(Self { pattern: Regex::new(&format!("^(?:{pattern})"))?, digits_first, line_rules, is_llama3, composes })
    }

    pub fn words<'a>(&'a self, mut text: &'a str) -> impl Iterator<Item = &'a str> {
        let mut stretch = "";
        std::iter::from_fn(move || {
            if stretch.is_empty() {
                let first = text.chars().next()?;
                let length = match self.digits_first.then(|| text.find(char::is_numeric)).flatten() {
                    Some(0) => first.len_utf8(),
                    Some(digit) => digit,
                    None => text.len(),
                };
                (stretch, text) = text.split_at(length);
            }
            let word;
            (word, stretch) = stretch.split_at(self.word_length(stretch));
            Some(word)
        })
    }

    fn word_length(&self, text: &str) -> usize {
        let length = self.pattern.find(text).map_or(text.len(), |found| found.end());
        // A run of white space leaves its last character to the word that follows.
        match text[..length].char_indices().next_back() {
            Some((_, '\r' | '\n')) if self.line_rules => length,
            Some((start, last)) if last.is_whitespace() && start > 0 && length < text.len() => start,
            _ => length,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_family_cuts_as_its_pattern_says() {
        let text = "I'M  at 12345,\n\n  cafe\u{301}  ";
        let words = |name| Splitter::named(name).unwrap().words(text).collect::<Vec<_>>().join("|");
        assert_eq!(words("gpt-2"), "I|'|M| | at| 12345|,|\n\n | cafe|\u{301}|  ");
        assert_eq!(words("refact"), "I|'|M| | at| |1|2|3|4|5|,|\n\n | cafe|\u{301}|  ");
        assert_eq!(words("llama-bpe"), "I|'M| | at| |123|45|,\n\n| | cafe|\u{301}|  ");
        assert_eq!(words("qwen2"), "I|'M| | at| |1|2|3|4|5|,\n\n| | cafe|\u{301}|  ");
        assert_eq!(words("qwen35"), "I|'M| | at| |1|2|3|4|5|,\n\n| | cafe\u{301}|  ");
    }

    #[test]
    fn an_unknown_name_is_named() {
        assert!(Splitter::named("tekken").is_err_and(|error| error.to_string().contains("`tekken`")));
    }
}
