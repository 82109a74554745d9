//! Text of any length, from passages of prose and code. A seed gives the same text on every system.

use std::fmt::Write;
use std::sync::LazyLock;

static PROSE: LazyLock<Vec<String>> = LazyLock::new(|| passages(include_str!("../text/prose.txt")));
static CODE: LazyLock<Vec<String>> = LazyLock::new(|| passages(include_str!("../text/code.txt")));

/// A checkout on Windows may have changed the line ends.
fn passages(file: &str) -> Vec<String> {
    file.replace('\r', "").split("\n%%\n").map(|passage| passage.trim().to_owned()).collect()
}

/// At least `bytes` of passages in a shuffled order, with a table of fresh figures now and then. No passage returns
/// before all have been used, and a longer text of the same seed starts with the shorter one.
pub fn notes(seed: u64, bytes: usize) -> String {
    shuffled(&mut Random(seed), PROSE.iter().chain(CODE.iter()).collect(), bytes)
}

/// At least `bytes` that stop between two words, late in a passage that occurs nowhere else in the text. What comes
/// next is then neither fixed by a template nor a copy. Consecutive values of `ending` stop in different passages.
pub fn running_text(seed: u64, ending: usize, bytes: usize) -> String {
    let mut random = Random(seed);
    let (last, cut) = cut_passage(&mut random, ending);
    let others = PROSE.iter().chain(CODE.iter()).filter(|passage| *passage != last).collect();
    shuffled(&mut random, others, bytes) + &last[..cut]
}

/// What would follow [`running_text`], to the end of its last passage.
pub fn rest_of_running_text(seed: u64, ending: usize) -> &'static str {
    let (last, cut) = cut_passage(&mut Random(seed), ending);
    &last[cut..]
}

/// A passage, and the place of a space late in it.
fn cut_passage(random: &mut Random, ending: usize) -> (&'static String, usize) {
    let passage = &PROSE[ending % PROSE.len()];
    let words: Vec<&str> = passage.split(' ').collect();
    let kept = words.len() / 2 + random.below(words.len() / 3);
    (passage, words[..kept].join(" ").len())
}

fn shuffled(random: &mut Random, passages: Vec<&String>, bytes: usize) -> String {
    let (mut text, mut unused) = (String::new(), Vec::new());
    while text.len() < bytes {
        if unused.is_empty() {
            unused.clone_from(&passages);
        }
        text += unused.swap_remove(random.below(unused.len()));
        text += "\n\n";
        if random.below(12) == 0 {
            text += &table(random);
        }
    }
    text
}

fn table(random: &mut Random) -> String {
    const GOODS: [&str; 8] = ["barley", "copper wire", "timber", "glass", "wool", "cement", "apples", "solar panels"];
    const STATES: [&str; 5] = ["delivered", "held at customs", "in transit", "returned", "awaiting payment"];
    let mut table = String::from("| Order | Goods | Tonnes | State |\n|---|---|---|---|\n");
    for _ in 0..4 + random.below(4) {
        let (order, tenths) = (1000 + random.below(9000), random.below(900));
        let (goods, state) = (GOODS[random.below(GOODS.len())], STATES[random.below(STATES.len())]);
        let _ = writeln!(table, "| {order} | {goods} | {}.{} | {state} |", tenths / 10, tenths % 10);
    }
    table + "\n"
}

/// SplitMix64, spelled out because a library's sequence may change between its releases.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % limit as u64) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_text_continues_a_shorter_one() {
        assert!(notes(7, 100_000).starts_with(&notes(7, 5_000)));
        assert_ne!(notes(7, 5_000), notes(8, 5_000));
    }

    #[test]
    fn a_4k_prompt_repeats_no_passage() {
        let text = notes(3, 20_000);
        assert!(PROSE.iter().chain(CODE.iter()).all(|passage| text.matches(passage.as_str()).count() <= 1));
    }

    #[test]
    fn running_text_ends_in_words_that_it_has_not_used() {
        for ending in 0..PROSE.len() {
            let text = running_text(ending as u64, ending, 100_000);
            let tail = &text[text.floor_char_boundary(text.len() - 200)..];
            assert_eq!(text.matches(tail).count(), 1);
            let rest = rest_of_running_text(ending as u64, ending);
            assert!((text + rest).ends_with(PROSE[ending].as_str()) && rest.split(' ').count() > 14, "{rest}");
        }
    }
}
