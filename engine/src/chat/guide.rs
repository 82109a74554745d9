//! Follows a reply through its grammar, and says which tokens may come next.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::Tokenizer;
use super::grammar::Grammar;

/// Compiling recurses along a schema's references and properties.
const COMPILER_STACK_BYTES: usize = 256 << 20;

/// A schema that no grammar can hold a reply to.
#[derive(Debug, thiserror::Error)]
#[error("cannot be enforced: {cause}")]
pub struct Unenforceable {
    /// The request's field.
    pub field: String,
    cause: String,
}

/// Makes guides over one vocabulary.
pub struct Guides {
    factory: ParserFactory,
    tokenizer: Arc<Tokenizer>,
}

#[derive(Clone)]
pub struct Guide {
    matcher: Matcher,
    vocabulary: TokEnv,
    tokenizer: Arc<Tokenizer>,
}

impl Guides {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Result<Self> {
        // No text holds the byte 0xFF, by which llguidance marks the tokens that a grammar names by id.
        let count = tokenizer.token_count() as u32;
        let is_text = |token| !tokenizer.end_tokens().contains(&token) && !tokenizer.spelling(token).contains(&0xFF);
        let spell = |token| match tokenizer.markers().of_token(token) {
            Some(marker) => [b"\xFF", marker.name.as_bytes()].concat(),
            None if is_text(token) => tokenizer.reply_bytes(token).to_vec(),
            None => Vec::new(),
        };
        // Beyond the model's tokens come llguidance's end token, and single bytes, which can spell any opening.
        let added = [b"\xFFend".to_vec()].into_iter().chain((0..0xFF).map(|byte| vec![byte]));
        let spellings: Vec<_> = (0..count).map(spell).chain(added).collect();
        let trie = TokTrie::from(&TokRxInfo::new(spellings.len() as u32, count), &spellings);
        let mut factory = ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, tokenizer })
    }

    /// `opening` is the start of the reply that the prompt already holds.
    pub fn start(&self, grammar: Grammar, opening: &str) -> Result<Guide> {
        let mut matcher = self.compile(grammar).map_err(|error| self.blame(grammar, &error))?;
        let vocabulary = self.factory.tok_env().clone();
        let opener = self.tokenizer.markers().call_openers[0];
        let tokens = match opener.token.zip(opening.strip_prefix(opener.name)) {
            Some((token, rest)) => [vec![token], vocabulary.tokenize(rest)].concat(),
            None => vocabulary.tokenize(opening),
        };
        matcher.consume_tokens(&tokens).map_err(|error| self.blame(grammar, &error))?;
        Ok(Guide { matcher, vocabulary, tokenizer: self.tokenizer.clone() })
    }

    fn compile(&self, grammar: Grammar) -> Result<Matcher> {
        let compile = || {
            let lark = TopLevelGrammar::from_lark(grammar.lark(self.tokenizer.markers())?);
            Ok(Matcher::new(Ok(self.factory.create_parser(lark)?)))
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile)?;
            thread.join().unwrap_or_else(|_| Err(anyhow!("compiling it crashed")))
        })
    }

    /// Finds the schema that fails by itself.
    fn blame(&self, grammar: Grammar, error: &anyhow::Error) -> Unenforceable {
        let format = grammar.format.map(|_| ("response_format".into(), Grammar { tools: &[], ..grammar }));
        let tools = grammar.tools.chunks(1).enumerate().map(|(index, tools)| {
            (format!("tools[{index}].function.parameters"), Grammar { tools, format: None, ..grammar })
        });
        let mut parts = format.into_iter().chain(tools);
        let failing = parts.find_map(|(field, part)| Some((field, cause(&self.compile(part).err()?))));
        let (field, cause) = failing.unwrap_or_else(|| ("tools".into(), cause(error)));
        Unenforceable { field, cause }
    }
}

/// Without the place in our grammar and the excerpt of it, which mean nothing to the client.
fn cause(error: &anyhow::Error) -> String {
    let text = error.to_string();
    let line = text.lines().next().unwrap_or_default();
    let cause = line.strip_prefix("at ").and_then(|placed| placed.split_once("): ")).map_or(line, |(_, cause)| cause);
    // What is wrong with a regular expression comes on a later line.
    let details = text.lines().skip(1).filter_map(|line| line.strip_prefix("error:"));
    [cause].into_iter().chain(details.take(1)).collect()
}

impl Guide {
    /// Moves past `token` if it may come next, and says whether it may.
    pub fn accept(&mut self, token: u32) -> Result<bool> {
        let accepted = if self.tokenizer.end_tokens().contains(&token) {
            self.matcher.is_accepting()
        } else if self.is_spelled(token) {
            self.matcher.try_consume_tokens(&[token]).map(|count| count == 1)
        } else {
            Ok(false)
        };
        accepted.map_err(|error| anyhow!(cause(&error)))
    }

    /// Whether `token` is text or a marker.
    fn is_spelled(&self, token: u32) -> bool {
        (token as usize) < self.tokenizer.token_count() && !self.vocabulary.tok_trie().token(token).is_empty()
    }

    /// Bans every token that may not come next.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let (allowed, may_end) = match (self.matcher.compute_mask_or_eos(), self.matcher.is_accepting()) {
            (Ok(allowed), Ok(may_end)) => (allowed, may_end),
            (Err(error), _) | (_, Err(error)) => bail!(cause(&error)),
        };
        for (token, logit) in (0..).zip(logits) {
            let ends = may_end && self.tokenizer.end_tokens().contains(&token);
            if !(ends || self.is_spelled(token) && allowed.is_allowed(token)) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }
}
