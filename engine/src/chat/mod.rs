//! Between text and tokens: the template and tokenizer on the way in, reasoning and tool calls on the way out. Internal.

mod calls;
mod conversation;
mod defaults;
#[cfg(test)]
mod fixtures;
mod grammar;
mod guide;
mod markers;
mod markup;
mod provenance;
mod reasoning;
mod render;
mod repair;
mod reply;
mod schema;
mod start;
mod template;
mod text;
mod tokenizer;
mod turns;
mod unquoted;

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow};
use serde_json::{Map, Value};
use strata_kernels::backend::MAX_DECODE_ROWS;

pub use calls::{CallFragment, ParsedCall};
pub use conversation::{Call, Conversation, ImagePart, Message, Role, Tool, ToolChoice};
pub use defaults::{Defaults, check_variables, checked_template};
pub use grammar::{SchemaSource, Unenforceable};
pub use guide::Guide;
pub use provenance::PromptText;
pub use reasoning::Effort;
pub use reply::{Parts, ReplyParser};
pub use tokenizer::Tokenizer;
pub use turns::Turns;

use crate::weights::Weights;
use grammar::Grammar;
use guide::{Budget, Grammars};
use markers::{THINK_CLOSE, THINK_OPEN};
use markup::CallForm;
use reasoning::THINKS;
use render::Renderer;
use reply::Place;
use start::Start;

/// A model's way of chatting.
pub struct Chat {
    tokenizer: Arc<Tokenizer>,
    renderer: Renderer,
    source: Option<String>,
    reasons: bool,
    /// Whether the model has a vision encoder.
    pub sees_images: bool,
    defaults: Defaults,
    /// Built when the first reply needs a grammar.
    grammars: OnceLock<Result<Grammars>>,
}

/// A rendered conversation.
pub struct Prompt {
    pub rendered: PromptText,
    /// How many of its last tokens the next turn's prompt will not share, up to a decode pass.
    pub rewritten_tail: usize,
    /// The last message is a user's. At the next such message, Qwen's templates drop the reasoning of every reply since.
    pub answers_user: bool,
    pub parser: ReplyParser,
    /// Steers the reply, if a call is forced, a tool is strict, the content has a format or the reasoning a budget.
    pub guide: Option<Guide>,
}

impl Chat {
    pub fn new(weights: &Weights) -> Result<Self> {
        Self::with_defaults(weights, Defaults::default())
    }

    pub fn with_defaults(weights: &Weights, defaults: Defaults) -> Result<Self> {
        let own = weights.metadata().get("tokenizer.chat_template");
        let source = defaults.template.as_deref().or(own.with_context(|| weights.path().display().to_string())?);
        let chat = Self::with_template(Arc::new(Tokenizer::new(weights)?), source);
        Ok(Self { defaults, ..chat })
    }

    pub fn with_template(tokenizer: Arc<Tokenizer>, source: Option<&str>) -> Self {
        let signs = [THINK_OPEN, THINK_CLOSE, THINKS];
        let reasons = source.is_some_and(|source| signs.iter().any(|sign| source.contains(sign)));
        let renderer = Renderer::new(tokenizer.clone(), source);
        let (defaults, grammars) = Default::default();
        Self { tokenizer, renderer, source: source.map(String::from), reasons, sees_images: false, defaults, grammars }
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// Whether the model can think before it answers.
    pub fn reasons(&self) -> bool {
        self.reasons
    }

    /// What goes between the text parts of a message: what the template puts there, or a line break if it takes no parts.
    pub fn part_separator(&self) -> &str {
        self.renderer.rules.part_separator.as_deref().unwrap_or("\n")
    }

    pub fn template_source(&self) -> Option<&str> {
        self.source.as_deref()
    }

    /// `conversation` has been [repaired](Conversation::repair). `now` is the date that a template may print.
    pub fn prompt(&self, conversation: &Conversation, now: &jiff::ZonedDateTime) -> Result<Prompt> {
        let Conversation { tools, tool_choice, .. } = conversation;
        // A call is forced by starting it in the prompt, which leaves no room for reasoning.
        let form = self.renderer.call_form.unwrap_or(CallForm::Json);
        let opening = match (tool_choice, tools.as_slice()) {
            (ToolChoice::Named(name), _) | (ToolChoice::Required, [Tool { name, .. }]) => form.opening(Some(name)),
            (ToolChoice::Required, _) => form.opening(None),
            (ToolChoice::Auto | ToolChoice::None, _) => String::new(),
        };
        let variables = self.defaults.variables_of(conversation, &self.renderer.rules.efforts);
        let tools = if *tool_choice == ToolChoice::None { &[] } else { tools.as_slice() };
        let provenance = &self.renderer.provenance;
        let Start { mut text, added, place, content } =
            self.start(conversation, tools, &variables, !opening.is_empty(), now)?;
        let written = text.len() - added;
        text += &provenance.trusted(&opening);
        let added = provenance.resolve(&text[written..]).text;
        let rendered = provenance.resolve(&text);
        let single_call = conversation.single_call || matches!(tool_choice, ToolChoice::Named(_));
        let rewritten = self.rewritten_tail(&variables, now).unwrap_or(0) + self.tokenizer.encode(&added, false).len();
        let answers_user = conversation.messages.last().is_some_and(|message| message.role == Role::User);
        let format = conversation.format.as_ref();
        // With thinking off the grammar allows none, or a model that is refused its prose would flee into reasoning.
        let may_think = variables.get(THINKS) != Some(&Value::Bool(false));
        let grammar = Grammar { place: if may_think { place } else { Place::Content }, form, tools, format };
        let is_guided = !opening.is_empty() || format.is_some() || tools.iter().any(Tool::is_strict);
        // Formatted content that has begun goes on in its format, and no call can follow it. What does not fit is
        // an earlier turn.
        let begun = content
            .rsplit(THINK_CLOSE)
            .next()
            .filter(|begun| format.is_some() && opening.is_empty() && !begun.trim().is_empty());
        let grammar = is_guided.then(|| self.grammars()?.start(grammar, begun.unwrap_or(&opening))).transpose();
        if begun.is_some() && grammar.is_err() {
            return self.prompt(&Conversation { new_turn: true, ..conversation.clone() }, now);
        }
        let tools = if begun.is_some() { &[] } else { tools };
        let mut parser = ReplyParser::new(self.tokenizer.clone(), place, &opening, tools, single_call);
        parser.content_is_json = format.is_some();
        let budget = conversation
            .reasoning_budget
            .or(self.defaults.reasoning_budget)
            .filter(|&tokens| tokens < usize::MAX && parser.may_reason());
        let guide =
            Guide::new(grammar?, budget.map(|tokens| Budget::new(self.tokenizer.clone(), parser.clone(), tokens)));
        Ok(Prompt { rendered, rewritten_tail: rewritten.min(MAX_DECODE_ROWS), answers_user, parser, guide })
    }

    /// Holds a text completion to the JSON Schema `format`.
    pub fn text_guide(&self, format: &Value) -> Result<Option<Guide>> {
        let grammar = Grammar { place: Place::Content, form: CallForm::Json, tools: &[], format: Some(format) };
        Ok(Guide::new(Some(self.grammars()?.start(grammar, "")?), None))
    }

    fn grammars(&self) -> Result<&Grammars> {
        self.grammars.get_or_init(|| Grammars::new(self.tokenizer.clone())).as_ref().map_err(|error| anyhow!("{error}"))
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
