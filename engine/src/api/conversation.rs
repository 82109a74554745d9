//! What a chat asks beside its messages, in any protocol's spelling: the choice of tools, the reply's format and reasoning.

use serde_json::Value;

use super::fields::{Fields, Result};
use super::ignored::Ignored;
use super::refusal::Origins;
use super::rejection::Rejection;
use super::request::{Input, Prepared, Request};
use super::tools::Toolbox;
use super::{format, options};
use crate::chat::{Chat, Conversation, Effort, Message, Role, check_variables};
use crate::session::Engine;

/// Some templates take time that grows with the square of the count of messages.
const MOST_MESSAGES: usize = 16_384;

const EFFORTS: [&str; 3] = ["reasoning_effort", "reasoning.effort", "output_config.effort"];
const THINKING_SWITCHES: [&str; 3] = ["enable_thinking", "reasoning.enabled", "thinking.type"];
const BUDGETS: [&str; 8] = [
    "thinking_budget_tokens",
    "thinking.budget_tokens",
    "thinking_budget",
    "thinking_token_budget",
    "reasoning_budget",
    "reasoning_budget_tokens",
    "reasoning.max_tokens",
    "max_thinking_tokens",
];

type Preparation = fn(Request, &Engine) -> std::result::Result<Prepared, Rejection>;

/// A chat's request, and the fields that it came from.
pub struct ChatRequest {
    pub request: Request,
    origins: Origins,
    ignored: Ignored,
}

impl ChatRequest {
    /// Reads all that protocols share. `messages` came from the field `field`.
    pub fn read(
        fields: &mut Fields,
        field: &'static str,
        messages: Vec<Message>,
        mut toolbox: Toolbox,
        engine: &Engine,
    ) -> Result<Self> {
        if !(1..=MOST_MESSAGES).contains(&messages.len()) {
            return Err(fields.invalid(field, format_args!("must be a list of 1 to {MOST_MESSAGES} messages")));
        }
        let single_call = fields.take("parallel_tool_calls")? == Some(false)
            || fields.take("tool_choice.disable_parallel_tool_use")? == Some(true);
        let tool_choice = toolbox.choose(fields)?;
        let ((tools, tool_fields), (format_field, format)) = (toolbox.into_lists(), format::read(fields)?);
        let mut conversation =
            Conversation { messages, tools, tool_choice, single_call, format, ..Conversation::default() };
        conversation.variables = fields.entries("chat_template_kwargs")?;
        check_variables(&conversation.variables).map_err(|cause| fields.invalid("chat_template_kwargs", cause))?;
        read_ending(fields, &mut conversation)?;
        read_reasoning(fields, &mut conversation, &engine.chat)?;
        fields.finish_objects(&["reasoning", "thinking", "text", "output_config"]);
        let request = options::read(fields, Input::Chat(conversation), false, engine)?;
        let origins = Origins { prompt: field, format: format_field, tools: tool_fields };
        Ok(Self { request, origins, ignored: fields.ignored() })
    }

    pub fn prepare(self, engine: &Engine) -> Result<Prepared> {
        self.prepare_by(Request::prepare, engine)
    }

    /// For a prompt that is only looked at, and need not fit the model.
    pub fn prepare_unchecked(self, engine: &Engine) -> Result<Prepared> {
        self.prepare_by(Request::prepare_unchecked, engine)
    }

    fn prepare_by(self, prepare: Preparation, engine: &Engine) -> Result<Prepared> {
        let prepared = prepare(self.request, engine).map_err(|rejection| self.origins.refusal(rejection, engine))?;
        prepared.unseen.iter().for_each(|field| self.ignored.add(field, ""));
        Ok(prepared)
    }
}

/// Whether the reply continues a final assistant message, in the two switches of `transformers`.
fn read_ending(fields: &mut Fields, conversation: &mut Conversation) -> Result<()> {
    let (continues, opens_turn) =
        (fields.take::<bool>("continue_final_message")?, fields.take("add_generation_prompt")?);
    conversation.new_turn = continues.map_or(opens_turn == Some(true), |continues| !continues);
    let can_continue = conversation.messages.last().is_some_and(|last| last.role == Role::Assistant);
    if continues == Some(true) && !can_continue {
        fields.pass_over("continue_final_message");
    } else if opens_turn == Some(false) && (conversation.new_turn || !can_continue) {
        conversation.variables.insert("add_generation_prompt".into(), false.into());
    }
    Ok(())
}

/// A model that does not reason passes over what asks it to.
fn read_reasoning(fields: &mut Fields, conversation: &mut Conversation, chat: &Chat) -> Result<()> {
    // Ollama's `think`, and some clients' `thinking` and `reasoning`, are a switch or an effort by their type.
    let plain = |fits: fn(&Value) -> bool| {
        ["think", "thinking", "reasoning"].into_iter().find(|name| fields.peek(name).is_some_and(fits))
    };
    let (plain_effort, plain_switch) = (plain(Value::is_string), plain(Value::is_boolean));
    let effort_field = fields.spelling(&Vec::from_iter(EFFORTS.into_iter().chain(plain_effort)));
    let effort = fields.take::<String>(effort_field)?.filter(|name| !["", "auto", "default"].contains(&name.as_str()));
    conversation.effort =
        effort.map(|name| name.parse()).transpose().map_err(|cause| fields.invalid(effort_field, cause))?;

    let switch_field = fields.spelling(&Vec::from_iter(THINKING_SWITCHES.into_iter().chain(plain_switch)));
    let thinks = match switch_field {
        "thinking.type" => fields.take::<String>(switch_field)?.map(|kind| kind != "disabled"),
        _ => fields.take(switch_field)?,
    };
    let in_variables = conversation.variables.get("enable_thinking") == Some(&Value::Bool(true));
    if let Some(thinks) = thinks {
        conversation.variables.entry("enable_thinking").or_insert(thinks.into());
    }

    let budget_field = fields.spelling(&BUDGETS);
    let budget = fields.whole(budget_field, -1..=i64::MAX)?;
    conversation.reasoning_budget = budget.map(|tokens| tokens.try_into().unwrap_or(usize::MAX));

    if !chat.reasons() {
        let asked = [
            (effort_field, conversation.effort.is_some_and(|effort| effort != Effort::None)),
            (switch_field, thinks == Some(true)),
            ("chat_template_kwargs.enable_thinking", in_variables),
            (budget_field, budget.is_some()),
        ];
        asked.into_iter().filter(|&(_, is_asked)| is_asked).for_each(|(name, _)| fields.pass_over(name));
    }
    Ok(())
}
