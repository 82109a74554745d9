//! llguidance's parser, within a bound on its memory.
//!
//! Its lexer keeps every state that any token was ever tried in, and most of them lie off the reply's path. So when it
//! has grown too large, it is built anew from the reply's tokens alone.

use std::panic::AssertUnwindSafe;

use anyhow::{Result, ensure};
use llguidance::TokenParser;
use llguidance::api::StopReason;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::SimpleVob;

/// The growth at which a parser is built anew. The reply fails if half as much is still needed after that.
const MOST_GROWTH_BYTES: usize = 128 << 20;
/// What the parser keeps for each Earley item, and for each row of them.
const ITEM_BYTES: usize = 16;
const ROW_BYTES: usize = 96;

/// It must not be used again after an error.
#[derive(Clone)]
pub struct Matcher {
    parser: TokenParser,
    /// The parser as it was before the reply. It is copied at first use, so that a job in the queue has no copy.
    origin: Option<Box<TokenParser>>,
    /// The tokens that `parser` has consumed since `origin`.
    tokens: Vec<u32>,
    /// What the Earley items of `tokens` take.
    item_bytes: usize,
    /// The bound on [`Self::growth`], at first [`MOST_GROWTH_BYTES`].
    pub most_growth: usize,
}

impl Matcher {
    pub fn new(mut parser: TokenParser) -> Self {
        parser.start_without_prompt();
        Self { parser, origin: None, tokens: Vec::new(), item_bytes: 0, most_growth: MOST_GROWTH_BYTES }
    }

    /// Moves past the start of the reply that the prompt holds. It comes before any other call.
    pub fn consume_opening(&mut self, tokens: &[u32]) -> Result<()> {
        catch_unwind(AssertUnwindSafe(|| {
            tokens.iter().try_for_each(|&token| consume(&mut self.parser, token))?;
            // Until its first mask the lexer has only the fuel that compiling left, which a long reply would use up.
            mask(&mut self.parser).map(drop)
        }))
    }

    /// Moves past `token` if it may come next, and says whether it may.
    pub fn try_consume(&mut self, token: u32) -> Result<bool> {
        self.bounded(|this| {
            if !this.parser.validate_token(token)? {
                return Ok(false);
            }
            let before = chart_bytes(&this.parser);
            consume(&mut this.parser, token)?;
            this.item_bytes += chart_bytes(&this.parser) - before;
            this.tokens.push(token);
            Ok(true)
        })
    }

    /// Whether `tokens` may come next.
    pub fn admits(&mut self, tokens: &[u32]) -> Result<bool> {
        self.bounded(|this| Ok(this.parser.validate_tokens_raw(tokens)? == tokens.len()))
    }

    /// Whether the reply may end here.
    pub fn is_accepting(&mut self) -> Result<bool> {
        self.bounded(|this| Ok(this.parser.is_accepting()))
    }

    /// The tokens that may come next.
    pub fn mask(&mut self) -> Result<SimpleVob> {
        self.bounded(|this| mask(&mut this.parser))
    }

    /// The bytes that the parser has gained over the reply, by llguidance's count of its lexer and ours of its items.
    pub fn growth(&self) -> usize {
        let lexer_bytes = |parser: &TokenParser| parser.parser.lexer_stats().num_bytes;
        self.origin.as_ref().map_or(0, |origin| lexer_bytes(&self.parser).saturating_sub(lexer_bytes(origin)))
            + self.item_bytes
    }

    /// Runs `step`, with a panic of llguidance's as its error, and then holds the parser to its bound.
    fn bounded<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(|| {
            self.origin.get_or_insert_with(|| Box::new(self.parser.deep_clone()));
            let outcome = step(self)?;
            if self.growth() > self.most_growth {
                self.rebuild()?;
            }
            Ok(outcome)
        }))
    }

    /// Half of the bound must come free, or rebuilding would soon take all the time.
    fn rebuild(&mut self) -> Result<()> {
        self.parser = self.origin.as_ref().expect("a parser that has grown has an origin").deep_clone();
        let most = self.most_growth / 2;
        for &token in &self.tokens {
            consume(&mut self.parser, token)?;
            ensure!(self.growth() <= most, "following it takes over {} MiB of memory", most >> 20);
        }
        Ok(())
    }
}

fn mask(parser: &mut TokenParser) -> Result<SimpleVob> {
    match parser.stop_reason() {
        StopReason::NotStopped => parser.compute_mask(),
        _ => Ok(parser.token_env.tok_trie().eos_token_set()),
    }
}

fn consume(parser: &mut TokenParser, token: u32) -> Result<()> {
    parser.consume_token(token)?;
    parser.check_stop().map(drop)
}

/// The size of all rows of items that `parser` has made, those that it only tried included.
fn chart_bytes(parser: &TokenParser) -> usize {
    ITEM_BYTES * parser.parser_stats().all_items + ROW_BYTES * parser.parser_stats().rows
}
