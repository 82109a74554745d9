//! Parses the `messages` of a chat completion.

use serde_json::Value;

use crate::api::fields::{Fields, Result, is_blank};
use crate::api::{content, image_parts};
use crate::chat::{Call, Chat, Message, Role};

pub fn read(fields: &mut Fields, chat: &Chat) -> Result<Vec<Message>> {
    fields.objects("messages")?.into_iter().map(|entry| message(entry, chat)).collect()
}

fn message(mut entry: Fields, chat: &Chat) -> Result<Message> {
    let mut message = Message::new(content::role(&mut entry)?, "");
    match message.role {
        Role::Assistant => read_assistant(&mut entry, &mut message, chat)?,
        role => message = content::message(role, &mut entry, "content", chat)?,
    }
    // Ollama's clients put images here, and mean them to come before the text.
    if content::sees_images(message.role, chat) && entry.peek("images").is_some_and(Value::is_array) {
        let listed = entry.list("images")?.into_iter().enumerate();
        let images =
            listed.map(|(index, data)| image_parts::from_text(entry.path(&format!("images[{index}]")), data.as_str()));
        message.images.splice(..0, images);
    }
    if entry.peek("images").is_some_and(|images| !is_blank(images)) {
        message.content.extend(content::note("image").into_iter().flat_map(|note| ["\n", note]));
    }
    for name in ["images", "audio", "refusal", "reasoning_content", "tool_calls", "function_call"] {
        if entry.value(name).is_some_and(|value| !is_blank(&value)) {
            entry.pass_over(name);
        }
    }
    let labels = ["name", "tool_call_id"].map(|name| entry.label(name).map(|text| (name.into(), text.into())));
    // The template gets any other field as it is.
    message.details = entry.into_rest();
    message.details.extend(labels.into_iter().flatten());
    Ok(message)
}

fn read_assistant(entry: &mut Fields, message: &mut Message, chat: &Chat) -> Result<()> {
    let other_spelling = ["reasoning", "thinking"].iter().find_map(|name| entry.peek(name)?.as_str()).map(String::from);
    message.reasoning = entry.label("reasoning_content").or(other_spelling);
    content::read_assistant(content::parts(entry, "content")?, message, chat)?;
    message.content.extend(entry.label("refusal"));
    let listed =
        if entry.peek("tool_calls").is_some_and(Value::is_array) { entry.list("tool_calls")? } else { Vec::new() };
    message.calls.extend(listed.into_iter().chain(entry.value("function_call")).filter(Value::is_object).map(call));
    Ok(())
}

fn call(mut call: Value) -> Call {
    let id = call["id"].take();
    let mut function = ["function", "custom"]
        .iter()
        .find_map(|key| call.get_mut(key).filter(|it| it.is_object()).map(Value::take))
        .unwrap_or(call);
    let arguments = ["arguments", "input"].iter().find_map(|key| function.get_mut(key).map(Value::take));
    content::call(id, function["name"].take(), arguments.unwrap_or_default())
}
