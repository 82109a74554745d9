//! Between text and tokens: the template and tokenizer on the way in, reasoning and tool calls on the way out. Internal.

mod calls;
mod conversation;
#[cfg(test)]
mod fixtures;
mod grammar;
mod guide;
mod markers;
mod markup;
mod reply;
mod schema;
mod template;
mod text;
mod tokenizer;
mod unquoted;

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow};
use serde_json::{Map, Value, json};
use strata_kernels::backend::MAX_DECODE_ROWS;

pub use calls::ParsedCall;
pub use conversation::{Call, Conversation, Message, Role, Tool, ToolChoice};
pub use guide::{Guide, Unenforceable};
pub use reply::{Parts, ReplyParser};
pub use tokenizer::Tokenizer;

use crate::weights::Weights;
use grammar::Grammar;
use guide::Guides;
use markers::{THINK_CLOSE, THINK_OPEN};
use markup::CallForm;
use reply::Place;
use template::Template;

/// A model's way of chatting.
pub struct Chat {
    tokenizer: Arc<Tokenizer>,
    /// A model without a usable template still completes text, so the cause waits for the first chat.
    template: Result<Template, String>,
    call_form: Option<CallForm>,
    writes_calls: bool,
    reasons: bool,
    /// Made for the first reply that needs one.
    guides: OnceLock<Result<Guides>>,
}

/// A rendered conversation.
pub struct Prompt {
    pub text: String,
    /// How many of its last tokens the next turn's prompt will not share, up to a decode pass.
    pub rewritten_tail: usize,
    /// The last message is a user's. At the next such message, Qwen's templates drop the reasoning of every reply since.
    pub answers_user: bool,
    pub parser: ReplyParser,
    /// There if a call is forced, a tool is strict or the content has a format.
    pub guide: Option<Guide>,
}

impl Chat {
    pub fn new(weights: &Weights) -> Result<Self> {
        let source = weights.metadata().get("tokenizer.chat_template");
        let source = source.with_context(|| weights.path().display().to_string())?;
        Ok(Self::with_template(Arc::new(Tokenizer::new(weights)?), source))
    }

    pub fn with_template(tokenizer: Arc<Tokenizer>, source: Option<&str>) -> Self {
        let template = match source {
            Some(source) => Template::new(source).map_err(|error| format!("the model's template is broken: {error}")),
            None => Err("this model has no chat template: it can only complete text".into()),
        };
        let source = source.unwrap_or_default();
        let call_form = CallForm::of_template(source);
        let writes_calls = call_form.is_some() && source.contains("tool_calls");
        let reasons = [THINK_OPEN, THINK_CLOSE, "enable_thinking"].iter().any(|sign| source.contains(sign));
        Self { tokenizer, template, call_form, writes_calls, reasons, guides: OnceLock::new() }
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// Whether the model can think before it answers.
    pub fn reasons(&self) -> bool {
        self.reasons
    }

    /// `now` is the date that a template may print.
    pub fn prompt(&self, conversation: &Conversation, now: &jiff::ZonedDateTime) -> Result<Prompt> {
        let Conversation { tools, tool_choice, .. } = conversation;
        // A call is forced by starting it in the prompt, which leaves no room for reasoning.
        let form = self.call_form.unwrap_or(CallForm::Json);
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
        let mut text = self.render(&conversation.messages, tools, &variables, now)?;

        let thinking = text.trim_end().ends_with(THINK_OPEN);
        // Some templates open the reasoning whatever they are told.
        let unwanted = thinking && variables.get("enable_thinking") == Some(&Value::Bool(false));
        let place = match (opening.is_empty() && !unwanted, thinking) {
            (true, true) => Place::BeforeReasoning,
            (true, false) if self.reasons => Place::Start,
            _ => Place::Content,
        };
        let added = if unwanted { format!("\n{THINK_CLOSE}\n\n{opening}") } else { opening.clone() };
        text += &added;
        let single_call = conversation.single_call || matches!(tool_choice, ToolChoice::Named(_));
        let rewritten = self.rewritten_tail(&variables, now).unwrap_or(0) + self.tokenizer.encode(&added, false).len();
        let answers_user = conversation.messages.last().is_some_and(|message| message.role == Role::User);
        let format = conversation.format.as_ref();
        // Or a model that is refused its prose would flee into reasoning.
        let may_think = variables.get("enable_thinking") != Some(&Value::Bool(false));
        let grammar = Grammar { place: if may_think { place } else { Place::Content }, form, tools, format };
        let is_guided = !opening.is_empty() || format.is_some() || tools.iter().any(Tool::is_strict);
        let guide = is_guided.then(|| self.guides()?.start(grammar, &opening)).transpose()?;
        let mut parser = ReplyParser::new(self.tokenizer.clone(), place, &opening, tools, single_call);
        parser.content_is_json = format.is_some();
        Ok(Prompt { text, rewritten_tail: rewritten.min(MAX_DECODE_ROWS), answers_user, parser, guide })
    }

    fn guides(&self) -> Result<&Guides> {
        self.guides.get_or_init(|| Guides::new(self.tokenizer.clone())).as_ref().map_err(|error| anyhow!("{error}"))
    }

    /// Compares a first turn with the same turn as history. Qwen's templates, for one, drop its `<think>`.
    fn rewritten_tail(&self, variables: &Map<String, Value>, now: &jiff::ZonedDateTime) -> Result<usize> {
        let turns = [Role::User, Role::Assistant, Role::User].map(|role| Message::new(role, "a"));
        let tokens = |turns| self.render(turns, &[], variables, now).map(|text| self.tokenizer.encode(&text, false));
        let (first, later) = (tokens(&turns[..1])?, tokens(&turns)?);
        Ok(first.len() - first.iter().zip(&later).take_while(|(a, b)| a == b).count())
    }

    fn render(
        &self,
        messages: &[Message],
        tools: &[Tool],
        variables: &Map<String, Value>,
        now: &jiff::ZonedDateTime,
    ) -> Result<String> {
        let template = self.template.as_ref().map_err(|cause| anyhow!("{cause}"))?;
        let [bos, eos] = self.tokenizer.boundary_names();
        let mut context = json!({"bos_token": bos, "eos_token": eos, "add_generation_prompt": true});
        for (name, value) in variables {
            context[name] = value.clone();
        }
        let mut entries: Vec<Value> = messages.iter().map(|message| self.entry(message)).collect();
        match (tools, self.call_form, messages.first()) {
            ([], ..) => {}
            (_, Some(_), _) => context["tools"] = tools.iter().map(|tool| tool.definition.clone()).collect(),
            (_, None, Some(Message { role: Role::System, content, .. })) => {
                entries[0]["content"] = format!("{content}\n\n{}", markup::tool_instructions(tools)).into();
            }
            (_, None, _) => entries.insert(0, json!({"role": "system", "content": markup::tool_instructions(tools)})),
        }
        context["messages"] = entries.into();
        let rendered = template.render(&context, now.clone());
        rendered
            .map_err(|error| anyhow!("the model's template refused: {}", error.detail().unwrap_or(&error.to_string())))
    }

    /// A message as templates expect it. What this template would leave out is written into the content.
    fn entry(&self, message: &Message) -> Value {
        let Message { role, content, reasoning, calls } = message;
        if *role == Role::Tool && self.call_form.is_none() {
            return json!({"role": "user", "content": format!("<tool_response>\n{content}\n</tool_response>")});
        }
        let mut entry = json!({"role": role, "content": content});
        if let Some(reasoning) = reasoning {
            entry["reasoning_content"] = reasoning.as_str().into();
        }
        if calls.is_empty() {
            return entry;
        }
        if self.writes_calls {
            let call =
                |call: &Call| json!({"type": "function", "function": {"name": call.name, "arguments": call.arguments}});
            entry["tool_calls"] = calls.iter().map(call).collect();
        } else {
            let calls = self.call_form.unwrap_or(CallForm::Json).write(calls);
            entry["content"] = format!("{content}\n{calls}").trim_start().into();
        }
        entry
    }
}

#[cfg(test)]
mod tests;
