//! Finds how much text makes a prompt of an exact number of tokens.

use super::Fault;

/// No tokenizer makes fewer tokens of our text than one for this many bytes.
pub const MAX_BYTES_PER_TOKEN: usize = 12;

/// A search ends as soon as it is exact, so these bound only the rare slow one, and one whose length cannot be reached.
pub const FREE_TRIES: usize = 64;
/// The most tries of a search in which each count runs the prompt.
pub const COSTLY_TRIES: usize = 24;

/// Each is one more token in most vocabularies, for when one more character gives two.
const FILLERS: [&str; 4] = [" a", ".", "7", "\n"];

/// The start of a text, and something to put after it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cut {
    pub bytes: usize,
    pub filler: String,
}

impl Cut {
    pub fn at(bytes: usize) -> Self {
        Self { bytes, filler: String::new() }
    }

    pub fn of(&self, text: &str) -> String {
        text[..text.floor_char_boundary(self.bytes)].to_owned() + &self.filler
    }
}

/// Interpolates between a cut that is too short and one that is too long, in at most `tries` counts. Returns the nearest
/// cut with its count. It depends on nothing but the counts, so arms with one tokenizer get one text.
pub async fn fit(
    target: u32,
    tries: usize,
    mut count: impl AsyncFnMut(&Cut) -> Result<u32, Fault>,
) -> Result<(Cut, u32), Fault> {
    let mut short = (Cut::at(0), count(&Cut::at(0)).await?);
    let mut long: Option<(Cut, u32)> = None;
    let (frame, most_bytes) = (short.1, target as usize * MAX_BYTES_PER_TOKEN);
    let mut fillers = FILLERS.iter().cycle().take(2 * FILLERS.len());
    for attempt in 0..tries {
        if short.1 >= target {
            break;
        }
        let (from, missing) = (short.0.bytes, (target - short.1) as usize);
        let cut = match &long {
            None if from == most_bytes => break,
            // The first guess is short under any tokenizer, so that it cannot overflow a context.
            None if short.1 <= frame => Cut::at((from * 2).max(missing).min(most_bytes)),
            None => Cut::at((from + (missing * from).div_ceil((short.1 - frame) as usize)).min(most_bytes)),
            Some((end, _)) if end.bytes - from <= 1 => match fillers.next() {
                Some(filler) => Cut { bytes: from, filler: short.0.filler.clone() + filler },
                None => break,
            },
            // Halving now and then keeps one end from standing still.
            Some((end, _)) if attempt >= 6 && attempt % 2 == 0 => Cut::at(from.midpoint(end.bytes)),
            Some((end, tokens)) => {
                let span = end.bytes - from;
                Cut::at(from + (span * missing / (tokens - short.1) as usize).clamp(1, span - 1))
            }
        };
        let tokens = count(&cut).await?;
        match (tokens <= target, cut.filler.is_empty()) {
            (true, plain) if plain || tokens > short.1 => short = (cut, tokens),
            (false, true) => long = Some((cut, tokens)),
            _ => {}
        }
    }
    Ok(long.filter(|long| long.1 - target < target.abs_diff(short.1)).unwrap_or(short))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn fitted(target: u32, tries: usize, tokenizer: impl Fn(&str) -> usize) -> u32 {
        fitted_with(target.into(), target, tries, tokenizer)
    }

    fn fitted_with(seed: u64, target: u32, tries: usize, tokenizer: impl Fn(&str) -> usize) -> u32 {
        let text = strata_suites::notes(seed, target as usize * MAX_BYTES_PER_TOKEN);
        let count = async |cut: &Cut| Ok(40 + tokenizer(&cut.of(&text)) as u32);
        let (cut, tokens) = fit(target, tries, count).now_or_never().unwrap().unwrap();
        assert_eq!(tokens, 40 + tokenizer(&cut.of(&text)) as u32);
        tokens
    }

    fn words(text: &str) -> usize {
        text.split_whitespace().count()
    }

    fn pieces(text: &str) -> usize {
        text.split(' ').map(|word| word.len().div_ceil(5)).sum()
    }

    #[test]
    fn lengths_are_exact_under_unlike_tokenizers() {
        let two_for_a_long_word = |text: &str| words(text) + 2 * text.split(' ').filter(|word| word.len() > 6).count();
        for target in (41..3000).step_by(97).chain([4095, 4096, 4097]) {
            for tokenizer in [&str::len as &dyn Fn(&str) -> usize, &words, &pieces, &two_for_a_long_word] {
                assert_eq!(fitted(target, FREE_TRIES, tokenizer), target);
            }
        }
    }

    #[test]
    fn texts_that_take_many_counts_are_exact_too() {
        let missed = |tries| (0..200).filter(|&seed| fitted_with(seed, 4096, tries, words) != 4096).count();
        assert!(missed(10) > 0);
        assert_eq!(missed(COSTLY_TRIES), 0);
    }

    #[test]
    fn a_few_counts_come_close() {
        assert!(fitted(16_384, 6, pieces).abs_diff(16_384) <= 16);
    }

    #[test]
    fn a_server_that_cuts_prompts_or_a_length_below_the_template_ends_the_search() {
        assert_eq!(fitted(16_384, FREE_TRIES, |text| pieces(text).min(2008)), 2048);
        assert_eq!(fitted(8, FREE_TRIES, pieces), 40);
    }
}
