//! Reads the parts of a message, in any protocol. A user cannot edit the history, so what the model cannot read becomes a note.

use serde_json::Value;

use super::fields::{Fields, Result, is_blank, text_of};
use super::image_parts;
use crate::chat::{Call, Chat, Message, Role};

/// The content in the field `name`, as a list of parts. A string is one part of the type `text`.
pub fn parts(message: &mut Fields, name: &str) -> Result<Vec<Fields>> {
    let values = match message.value(name) {
        None => Vec::new(),
        Some(Value::Array(parts)) => parts,
        Some(part @ (Value::String(_) | Value::Object(_))) => vec![part],
        Some(_) => return Err(message.invalid(name, "must be a string or a list of parts")),
    };
    let part = |(index, value): (usize, Value)| {
        let is_part = value["type"].is_string() || value["text"].is_string();
        let value = if is_part { value } else { Value::from_iter([("text", text_of(value))]) };
        message.child(value, &format!("{name}[{index}]"))
    };
    values.into_iter().enumerate().filter(|(_, value)| !value.is_null()).map(part).collect()
}

/// A message with the content in the field `name`. A tool's result may also be any JSON.
pub fn message(role: Role, fields: &mut Fields, name: &str, chat: &Chat) -> Result<Message> {
    let is_part = |value: &Value| {
        let is_known = |kind: &str| kind.ends_with("text") || kind == "search_result" || note(kind).is_some();
        let is_data = |kind: &str| image_parts::is_image(kind) && !image_parts::is_part(value);
        value["type"].as_str().is_some_and(|kind| is_known(kind) && !is_data(kind))
    };
    let has_parts = match fields.peek(name) {
        Some(Value::String(_)) => false,
        Some(Value::Array(values)) if role == Role::Tool => values.is_empty() || values.iter().any(is_part),
        Some(value) if role == Role::Tool => is_part(value),
        _ => true,
    };
    if has_parts {
        join(role, parts(fields, name)?, chat)
    } else {
        Ok(Message::new(role, fields.label(name).unwrap_or_default()))
    }
}

/// The content in the field `name`, with a note for each image.
pub fn text(fields: &mut Fields, name: &str, chat: &Chat) -> Result<String> {
    Ok(message(Role::System, fields, name, chat)?.content)
}

/// Templates take images only from users and tools.
pub fn sees_images(role: Role, chat: &Chat) -> bool {
    chat.sees_images && matches!(role, Role::User | Role::Tool)
}

pub fn join(role: Role, parts: Vec<Fields>, chat: &Chat) -> Result<Message> {
    let mut message = Message::new(role, "");
    for (index, part) in parts.into_iter().enumerate() {
        message.append(if index == 0 { "" } else { chat.part_separator() }, of_part(role, part, chat)?);
    }
    Ok(message)
}

pub fn kind_of(part: &Fields) -> &str {
    part.peek("type").and_then(Value::as_str).unwrap_or("text")
}

fn of_part(role: Role, mut part: Fields, chat: &Chat) -> Result<Message> {
    let kind = kind_of(&part).to_owned();
    part.skip(&["type", "annotations", "logprobs", "citations", "parsed", "parsed_output"]);
    let has_text = part.peek("text").is_some_and(|text| text != "" || !image_parts::is_image(&kind));
    let message = match kind.as_str() {
        "refusal" => Message::new(role, part.label("refusal").unwrap_or_default()),
        _ if has_text || ["text", "input_text", "output_text"].contains(&kind.as_str()) => {
            Message::new(role, part.label("text").unwrap_or_default())
        }
        _ if image_parts::is_image(&kind) && sees_images(role, chat) => {
            part.skip(&["text"]);
            return Ok(Message { images: vec![image_parts::read(part)], ..Message::new(role, "") });
        }
        "document" if part.peek("source.type").is_some_and(|kind| kind == "text" || kind == "content") => {
            let mut source = part.object("source")?;
            let name = source.spelling(&["data", "content"]);
            headed(["title", "context"].map(|name| part.label(name)), join(role, parts(&mut source, name)?, chat)?)
        }
        "search_result" => {
            let body = join(role, parts(&mut part, "content")?, chat)?;
            headed(["title", "source"].map(|name| part.label(name)), body)
        }
        _ => {
            part.pass_over(&kind);
            return Ok(Message::new(role, note(&kind).unwrap_or("[Something was here that this model cannot read.]")));
        }
    };
    part.finish();
    Ok(message)
}

/// `body`, after a line for each heading.
fn headed(headings: [Option<String>; 2], body: Message) -> Message {
    let mut message =
        Message::new(body.role, String::from_iter(headings.into_iter().flatten().map(|line| line + "\n")));
    message.append("", body);
    message
}

/// What stands in the place of a part of this type, if that is a kind of media.
pub fn note(kind: &str) -> Option<&'static str> {
    let is = |words: &[&str]| words.iter().any(|word| kind.contains(word));
    Some(match () {
        () if image_parts::is_image(kind) => "[An image was here, which this model cannot see.]",
        () if is(&["audio"]) => "[A recording was here, which this model cannot hear.]",
        () if is(&["video"]) => "[A video was here, which this model cannot see.]",
        () if is(&["file", "document", "encrypted"]) => "[A file was here, which this model cannot read.]",
        () => return None,
    })
}

pub fn role(message: &mut Fields) -> Result<Role> {
    match message.require::<String>("role")?.as_str() {
        "system" | "developer" => Ok(Role::System),
        "user" | "human" => Ok(Role::User),
        "assistant" | "model" => Ok(Role::Assistant),
        "tool" | "function" | "ipython" => Ok(Role::Tool),
        _ => Err(message.invalid("role", "must be system, developer, user, assistant or tool")),
    }
}

/// Sorts the parts of an assistant's content into the reasoning, the calls and the text of `message`.
pub fn read_assistant(parts: Vec<Fields>, message: &mut Message, chat: &Chat) -> Result<()> {
    let mut texts = Vec::new();
    for mut part in parts {
        match kind_of(&part) {
            "thinking" | "reasoning" => {
                let name = part.spelling(&["thinking", "reasoning", "text"]);
                let mut reasoning = self::message(Role::Tool, &mut part, name, chat)?;
                reasoning.replace_images(|| note("image"));
                message.reasoning.get_or_insert_default().push_str(&reasoning.content);
            }
            "tool_use" => {
                let [id, name, input] = ["id", "name", "input"].map(|name| part.value(name).unwrap_or_default());
                message.calls.push(call(id, name, input));
            }
            kind if kind.ends_with("text") || kind == "refusal" => texts.push(part),
            // A note here would teach the model to write notes.
            kind => part.pass_over(kind),
        }
    }
    message.content = join(Role::Assistant, texts, chat)?.content;
    Ok(())
}

/// An earlier call, of which any part may be missing.
pub fn call(id: Value, name: Value, arguments: Value) -> Call {
    let [id, name] = [id, name].map(|label| (!is_blank(&label)).then(|| text_of(label)));
    Call::new(id, name.unwrap_or_else(|| "unknown".into()), arguments)
}

/// The message of a tool's result, which is in the field `name`.
pub fn result(call_id: Option<String>, fields: &mut Fields, name: &str, chat: &Chat) -> Result<Message> {
    let mut message = message(Role::Tool, fields, name, chat)?;
    message.details.extend(call_id.map(|id| ("tool_call_id".into(), id.into())));
    Ok(message)
}
