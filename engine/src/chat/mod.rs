//! Between text and tokens: the template and tokenizer on the way in, reasoning and tool calls on the way out. Internal.

mod calls;
mod conversation;
#[cfg(test)]
mod fixtures;
mod grammar;
mod guide;
mod markers;
mod markup;
mod provenance;
mod render;
mod reply;
mod schema;
mod template;
mod text;
mod tokenizer;
mod unquoted;

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow};
use serde_json::{Map, Value};
use strata_kernels::backend::MAX_DECODE_ROWS;

pub use calls::ParsedCall;
pub use conversation::{Call, Conversation, Message, Role, Tool, ToolChoice, UnmatchedResult};
pub use grammar::{SchemaSource, Unenforceable};
pub use guide::Guide;
pub use provenance::PromptText;
pub use reply::{Parts, ReplyParser};
pub use tokenizer::Tokenizer;

use crate::weights::Weights;
use grammar::Grammar;
use guide::Guides;
use markers::{THINK_CLOSE, THINK_OPEN};
use markup::CallForm;
use render::Renderer;
use reply::Place;

/// A model's way of chatting.
pub struct Chat {
    tokenizer: Arc<Tokenizer>,
    renderer: Renderer,
    reasons: bool,
    /// Built when the first reply needs a grammar.
    guides: OnceLock<Result<Guides>>,
}

/// A rendered conversation.
pub struct Prompt {
    pub rendered: PromptText,
    /// How many of its last tokens the next turn's prompt will not share, up to a decode pass.
    pub rewritten_tail: usize,
    /// The last message is a user's. At the next such message, Qwen's templates drop the reasoning of every reply since.
    pub answers_user: bool,
    pub parser: ReplyParser,
    /// The reply's grammar, if a call is forced, a tool is strict or the content has a format.
    pub guide: Option<Guide>,
}

impl Chat {
    pub fn new(weights: &Weights) -> Result<Self> {
        let source = weights.metadata().get("tokenizer.chat_template");
        let source = source.with_context(|| weights.path().display().to_string())?;
        Ok(Self::with_template(Arc::new(Tokenizer::new(weights)?), source))
    }

    pub fn with_template(tokenizer: Arc<Tokenizer>, source: Option<&str>) -> Self {
        let signs = [THINK_OPEN, THINK_CLOSE, "enable_thinking"];
        let reasons = source.is_some_and(|source| signs.iter().any(|sign| source.contains(sign)));
        Self { renderer: Renderer::new(tokenizer.clone(), source), tokenizer, reasons, guides: OnceLock::new() }
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// Whether the model can think before it answers.
    pub fn reasons(&self) -> bool {
        self.reasons
    }

    /// Whether the template tells system messages apart by their `name`.
    pub fn writes_system_names(&self) -> bool {
        self.renderer.writes_system_names
    }

    /// `now` is the date that a template may print.
    pub fn prompt(&self, conversation: &Conversation, now: &jiff::ZonedDateTime) -> Result<Prompt> {
        let Conversation { tools, tool_choice, .. } = conversation;
        // A call is forced by starting it in the prompt, which leaves no room for reasoning.
        let form = self.renderer.call_form.unwrap_or(CallForm::Json);
        let opening = match (tool_choice, tools.as_slice()) {
            (ToolChoice::Named(name), _) | (ToolChoice::Required, [Tool { name, .. }]) => form.opening(Some(name)),
            (ToolChoice::Required, _) => form.opening(None),
            (ToolChoice::Auto | ToolChoice::None, _) => String::new(),
        };
        let mut variables = conversation.variables.clone();
        if !opening.is_empty() {
            variables.insert("enable_thinking".into(), false.into());
        }
        let tools = if *tool_choice == ToolChoice::None { &[] } else { tools.as_slice() };
        let provenance = &self.renderer.provenance;
        let text = self.renderer.render(&conversation.messages, tools, &variables, now)?;

        let thinking = text.trim_end().ends_with(&provenance.trusted(THINK_OPEN));
        // Some templates open the reasoning whatever they are told.
        let unwanted = thinking && variables.get("enable_thinking") == Some(&Value::Bool(false));
        let place = match (opening.is_empty() && !unwanted, thinking) {
            (true, true) => Place::BeforeReasoning,
            (true, false) if self.reasons => Place::Start,
            _ => Place::Content,
        };
        let added = if unwanted { format!("\n{THINK_CLOSE}\n\n{opening}") } else { opening.clone() };
        let rendered = provenance.resolve(&(text + &provenance.trusted(&added)));
        let single_call = conversation.single_call || matches!(tool_choice, ToolChoice::Named(_));
        let rewritten = self.rewritten_tail(&variables, now).unwrap_or(0) + self.tokenizer.encode(&added, false).len();
        let answers_user = conversation.messages.last().is_some_and(|message| message.role == Role::User);
        let format = conversation.format.as_ref();
        // With thinking off the grammar allows none, or a model that is refused its prose would flee into reasoning.
        let may_think = variables.get("enable_thinking") != Some(&Value::Bool(false));
        let grammar = Grammar { place: if may_think { place } else { Place::Content }, form, tools, format };
        let is_guided = !opening.is_empty() || format.is_some() || tools.iter().any(Tool::is_strict);
        let guide = is_guided.then(|| self.guides()?.start(grammar, &opening)).transpose()?;
        let mut parser = ReplyParser::new(self.tokenizer.clone(), place, &opening, tools, single_call);
        parser.content_is_json = format.is_some();
        Ok(Prompt { rendered, rewritten_tail: rewritten.min(MAX_DECODE_ROWS), answers_user, parser, guide })
    }

    fn guides(&self) -> Result<&Guides> {
        self.guides.get_or_init(|| Guides::new(self.tokenizer.clone())).as_ref().map_err(|error| anyhow!("{error}"))
    }

    /// Compares a first turn with the same turn as history. Qwen's templates, for one, drop its `<think>`.
    fn rewritten_tail(&self, variables: &Map<String, Value>, now: &jiff::ZonedDateTime) -> Result<usize> {
        let turns = [Role::User, Role::Assistant, Role::User].map(|role| Message::new(role, "a"));
        let tokens = |turns| {
            let text = self.renderer.render(turns, &[], variables, now);
            text.map(|text| self.renderer.provenance.resolve(&text).tokens(usize::MAX))
        };
        let (first, later) = (tokens(&turns[..1])?, tokens(&turns)?);
        Ok(first.len() - first.iter().zip(&later).take_while(|(a, b)| a == b).count())
    }
}

#[cfg(test)]
mod tests;
