//! Parses `instructions` and `input`. One turn of the assistant is several items there: reasoning, a message and calls.

use serde_json::{Value, json};

use super::output::SEAL;
use super::store;
use super::tools::FREE_INPUT;
use crate::api::content;
use crate::api::fields::{Fields, Result};
use crate::api::tools::prefix_of;
use crate::chat::{Chat, Message, Role};

/// The items of any previous response, then those of `input`, each reference replaced by its item; and how many the
/// first are.
pub fn items(fields: &mut Fields) -> Result<(Vec<Value>, usize)> {
    let mut items = Vec::new();
    if let Some(id) = fields.take::<String>("previous_response_id")? {
        let complaint = "is not among the recent responses that this server keeps: send the items in `input`";
        let missing = || fields.invalid("previous_response_id", complaint).with_code("previous_response_not_found");
        items = store::find(&id).and_then(|json| serde_json::from_str(&json).ok()).ok_or_else(missing)?;
    }
    let given = match fields.value("input") {
        None => Vec::new(),
        Some(Value::String(text)) => vec![json!({"role": "user", "content": text})],
        Some(Value::Array(items)) => items,
        Some(_) => return Err(fields.invalid("input", "must be a string or a list of items")),
    };
    let earlier = items.len();
    for item in given {
        let is_reference = item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
        let stored = item["id"].as_str().filter(|_| is_reference).and_then(store::find);
        items.push(stored.and_then(|json| serde_json::from_str(&json).ok()).filter(Value::is_object).unwrap_or(item));
    }
    Ok((items, earlier))
}

pub fn messages(fields: &mut Fields, items: Vec<Value>, earlier: usize, chat: &Chat) -> Result<Vec<Message>> {
    let instructions = content::text(fields, "instructions", chat)?;
    let mut messages = Vec::from_iter((!instructions.is_empty()).then(|| Message::new(Role::System, instructions)));
    for (index, item) in items.into_iter().enumerate() {
        let name =
            index.checked_sub(earlier).map_or(format!("previous_response_id[{index}]"), |own| format!("input[{own}]"));
        let mut item = fields.child(item, &name)?;
        let usual = if item.has("id") && !item.has("role") { "item_reference" } else { "message" };
        match item.label("type").as_deref().unwrap_or(usual) {
            "message" => add_message(&mut item, &mut messages, chat)?,
            "reasoning" => add_reasoning(&mut item, &mut messages, chat)?,
            "function_call" | "custom_tool_call" => add_call(&mut item, &mut messages),
            "function_call_output" | "custom_tool_call_output" => {
                messages.push(content::result(item.label("call_id"), &mut item, "output", chat)?);
            }
            other => {
                item.pass_over(other);
                continue;
            }
        }
        item.skip(&["id", "status", "parsed_arguments"]);
        item.finish();
    }
    Ok(messages)
}

/// The assistant's last message if that is the last of all and `goes_on` with it, or else a new one.
fn turn(messages: &mut Vec<Message>, goes_on: fn(&Message) -> bool) -> &mut Message {
    if !messages.last().is_some_and(|last| last.role == Role::Assistant && goes_on(last)) {
        messages.push(Message::new(Role::Assistant, ""));
    }
    messages.last_mut().expect("one was pushed")
}

fn add_message(item: &mut Fields, messages: &mut Vec<Message>, chat: &Chat) -> Result<()> {
    let mut message = Message::new(content::role(item)?, "");
    if message.role != Role::Assistant {
        messages.push(content::message(message.role, item, "content", chat)?);
        return Ok(());
    }
    content::read_assistant(content::parts(item, "content")?, &mut message, chat)?;
    // Text after a call joins its turn, so that the results still follow their calls.
    let turn = turn(messages, |last| last.content.is_empty() || !last.calls.is_empty());
    turn.content += &message.content;
    turn.calls.extend(message.calls);
    turn.reasoning = turn.reasoning.take().or(message.reasoning);
    Ok(())
}

fn add_reasoning(item: &mut Fields, messages: &mut Vec<Message>, chat: &Chat) -> Result<()> {
    let sealed = item.label("encrypted_content").and_then(|text| text.strip_prefix(SEAL).map(String::from));
    let texts =
        [content::text(item, "content", chat)?, sealed.unwrap_or_default(), content::text(item, "summary", chat)?];
    if let Some(text) = texts.into_iter().find(|text| !text.is_empty()) {
        turn(messages, |last| last.content.is_empty() && last.calls.is_empty())
            .reasoning
            .get_or_insert_default()
            .push_str(&text);
    }
    Ok(())
}

fn add_call(item: &mut Fields, messages: &mut Vec<Message>) {
    let prefix = item.label("namespace").as_deref().map(prefix_of).unwrap_or_default();
    let name = item.label("name").map(|name| prefix + &name);
    let arguments = item.value("arguments").or_else(|| Some(json!({FREE_INPUT: item.value("input")?})));
    let call = content::call(item.value("call_id").unwrap_or_default(), name.into(), arguments.unwrap_or_default());
    turn(messages, |_| true).calls.push(call);
}
