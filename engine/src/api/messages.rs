//! The parameters of a chat: messages, tools, reasoning and the reply's format.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::error::ApiError;
use super::fields::{Fields, Result};
use crate::chat::{Call, Chat, Conversation, Message, Prompt, Role, Tool, ToolChoice, Unenforceable};

/// Some templates take time that grows with the square of the count.
const MOST_MESSAGES: usize = 16_384;
const MOST_TOOLS: usize = 512;
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// The fields of a message that the server reads. The template gets the others as they are.
const MESSAGE_FIELDS: [&str; 10] = [
    "role",
    "content",
    "name",
    "refusal",
    "reasoning_content",
    "tool_calls",
    "tool_call_id",
    "function_call",
    "audio",
    "images",
];
const SCHEMA_TYPES: [&str; 7] = ["object", "array", "string", "number", "integer", "boolean", "null"];

pub fn prompt(fields: &mut Fields, chat: &Chat) -> Result<Prompt> {
    let tools = tools(fields)?;
    let conversation = Conversation {
        messages: messages(fields, chat)?,
        tool_choice: tool_choice(fields, &tools)?,
        tools,
        single_call: fields.take("parallel_tool_calls")? == Some(false),
        format: format(fields)?,
        variables: variables(fields, chat)?,
    };
    let prompt = chat.prompt(&conversation, &jiff::ZonedDateTime::now());
    prompt.map_err(|error| match error.downcast_ref::<Unenforceable>() {
        Some(schema) => ApiError::invalid(&schema.field, schema),
        None => fields.invalid("messages", format_args!("cannot be rendered: {error:#}")),
    })
}

/// The schema of `response_format`.
fn format(fields: &mut Fields) -> Result<Option<Value>> {
    if !fields.has("response_format") {
        return Ok(None);
    }
    let mut format = fields.object("response_format")?;
    let schema = match format.require::<String>("type")?.as_str() {
        "text" => None,
        // llama.cpp's clients put a schema here.
        "json_object" => Some(format.value("schema").unwrap_or(json!({"type": "object"}))),
        "json_schema" => {
            let mut described = format.object("json_schema")?;
            let schema = described.require("schema")?;
            described.finish(|name, _| ["name", "description", "strict"].contains(&name))?;
            Some(schema)
        }
        _ => return Err(format.invalid("type", "must be text, json_object or json_schema")),
    };
    format.finish(|_, _| false)?;
    Ok(schema)
}

fn messages(fields: &mut Fields, chat: &Chat) -> Result<Vec<Message>> {
    let entries = fields.list("messages")?;
    if !(1..=MOST_MESSAGES).contains(&entries.len()) {
        return Err(fields.invalid("messages", format_args!("must be a list of 1 to {MOST_MESSAGES} messages")));
    }
    // Each tool result goes with the place of its call in that call's message.
    let (mut messages, mut call_places) = (Vec::new(), HashMap::new());
    for (index, entry) in entries.into_iter().enumerate() {
        let path = format!("messages[{index}]");
        let (message, mut place) = (message(entry, &path)?, 0);
        call_places.extend(message.calls.iter().map(|call| call.id.clone()).zip(0..));
        if message.role == Role::Tool {
            let id = message.details.get("tool_call_id").and_then(Value::as_str).map(String::from);
            let unmatched = || ApiError::invalid(&format!("{path}.tool_call_id"), "matches no earlier tool call");
            place = *call_places.get(&id).ok_or_else(unmatched)?;
        }
        match messages.as_mut_slice() {
            // A system message and a developer message open many requests, and templates take only one.
            [(first @ Message { role: Role::System, .. }, _)]
                if message.role == Role::System
                    && (!chat.writes_system_names() || first.details.get("name") == message.details.get("name")) =>
            {
                first.content.extend(["\n\n", &message.content]);
                first.details.extend(message.details);
            }
            _ => messages.push((message, place)),
        }
    }
    // Most templates drop the ids, so only their order pairs results with calls.
    for results in messages.chunk_by_mut(|(one, _), (next, _)| one.role == Role::Tool && next.role == Role::Tool) {
        results.sort_by_key(|&(_, place)| place);
    }
    Ok(messages.into_iter().map(|(message, _)| message).collect())
}

fn message(mut entry: Value, path: &str) -> Result<Message> {
    let mut details = Map::new();
    for (key, value) in entry.as_object_mut().into_iter().flatten() {
        if !MESSAGE_FIELDS.contains(&key.as_str()) && !value.is_null() {
            details.insert(key.clone(), value.take());
        }
    }
    let mut entry = Fields::of(entry, path)?;
    let role = match entry.require::<String>("role")?.as_str() {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        _ => return Err(entry.invalid("role", "must be system, developer, user, assistant or tool")),
    };
    if role != Role::Assistant && !entry.has("content") {
        return Err(entry.invalid("content", "is missing"));
    }
    for name in ["name", "tool_call_id"] {
        details.extend(entry.take::<String>(name)?.map(|text| (name.into(), text.into())));
    }
    let mut message = Message { details, ..Message::new(role, content(&mut entry)?) };
    if role == Role::Assistant {
        message.content.extend(entry.take::<String>("refusal")?);
        let other_spelling = message.details.get("reasoning").and_then(Value::as_str).map(String::from);
        message.reasoning = entry.take("reasoning_content")?.or(other_spelling);
        if entry.has("function_call") {
            return Err(entry.invalid("function_call", "is not supported: use tool_calls"));
        }
        message.calls = entry.objects("tool_calls")?.into_iter().map(earlier_call).collect::<Result<_>>()?;
    }
    entry.finish(|_, value| *value == "" || *value == json!([]))?;
    Ok(message)
}

fn content(message: &mut Fields) -> Result<String> {
    let parts = match message.value("content") {
        None => return Ok(String::new()),
        Some(Value::String(text)) => return Ok(text),
        Some(Value::Array(parts)) => parts,
        Some(_) => return Err(message.invalid("content", "must be a string or a list of parts")),
    };
    let text = |(index, part)| {
        let mut part = Fields::of(part, &format!("{}[{index}]", message.path("content")))?;
        match part.require::<String>("type")?.as_str() {
            kind @ ("text" | "refusal") => part.require::<String>(kind),
            other => Err(part.invalid("type", format_args!("is `{other}`, but this server reads only text"))),
        }
    };
    Ok(parts.into_iter().enumerate().map(text).collect::<Result<Vec<_>>>()?.join("\n"))
}

fn earlier_call(mut call: Fields) -> Result<Call> {
    let (id, mut function) = (call.take("id")?, call.object("function")?);
    let arguments = match function.value("arguments") {
        None => Ok(Map::new()),
        Some(Value::String(text)) if text.trim().is_empty() => Ok(Map::new()),
        Some(Value::String(text)) => serde_json::from_str(&text),
        Some(object) => serde_json::from_value(object),
    };
    let arguments = arguments.map_err(|_| function.invalid("arguments", "must hold a JSON object"))?;
    Ok(Call { id, name: function.require("name")?, arguments })
}

fn tools(fields: &mut Fields) -> Result<Vec<Tool>> {
    let definitions = fields.list("tools")?;
    if definitions.len() > MOST_TOOLS {
        return Err(fields.invalid("tools", format_args!("may have at most {MOST_TOOLS} tools")));
    }
    let mut tools: Vec<Tool> = Vec::new();
    for (index, definition) in definitions.into_iter().enumerate() {
        let mut tool = Fields::of(definition.clone(), &format!("tools[{index}]"))?;
        if tool.require::<String>("type")? != "function" {
            return Err(tool.invalid("type", "must be `function`"));
        }
        let mut function = tool.object("function")?;
        let name: String = function.require("name")?;
        if name.is_empty() || !name.chars().all(|letter| letter.is_alphanumeric() || "_-.:/".contains(letter)) {
            return Err(function.invalid("name", "must be made of letters, digits and _-.:/"));
        }
        if tools.iter().any(|tool| tool.name == name) {
            return Err(function.invalid("name", format_args!("repeats `{name}`")));
        }
        function.take::<String>("description")?;
        function.take::<bool>("strict")?;
        if let Some(schema) = function.value("parameters") {
            if !schema.is_object() || schema.get("type").is_some_and(|kind| kind != "object") {
                return Err(function.invalid("parameters", "must be the JSON Schema of an object"));
            }
            check_schema(schema.clone(), &function.path("parameters"), &schema)?;
        }
        tools.push(Tool { name, definition });
    }
    Ok(tools)
}

/// Checks the keywords by which arguments are typed.
fn check_schema(schema: Value, path: &str, root: &Value) -> Result<()> {
    if schema.is_boolean() {
        return Ok(());
    }
    let mut schema = Fields::of(schema, path)?;
    let known = |kind: &Value| kind.as_str().is_some_and(|kind| SCHEMA_TYPES.contains(&kind));
    if schema.value("type").is_some_and(|kind| !kind.as_array().map_or(known(&kind), |kinds| kinds.iter().all(known))) {
        return Err(schema.invalid("type", format_args!("must be among {}", SCHEMA_TYPES.join(", "))));
    }
    schema.take::<Vec<String>>("required")?;
    schema.list("enum")?;
    // An escaped pointer or a reference to another document is not followed, and leaves its argument untyped.
    let reference = schema.take::<String>("$ref")?.unwrap_or_default();
    if reference.starts_with("#/") && !reference.contains('%') && root.pointer(&reference[1..]).is_none() {
        return Err(schema.invalid("$ref", "points to nothing in the schema"));
    }
    for keyword in ["properties", "$defs", "definitions"] {
        for (name, entry) in schema.entries(keyword)? {
            check_schema(entry, &format!("{path}.{keyword}.{}", &name[..name.floor_char_boundary(64)]), root)?;
        }
    }
    for keyword in ["anyOf", "oneOf", "allOf"] {
        for (index, branch) in schema.list(keyword)?.into_iter().enumerate() {
            check_schema(branch, &format!("{path}.{keyword}[{index}]"), root)?;
        }
    }
    let items = schema.value("items").filter(|items| !items.is_array());
    items.map_or(Ok(()), |items| check_schema(items, &schema.path("items"), root))
}

fn tool_choice(fields: &mut Fields, tools: &[Tool]) -> Result<ToolChoice> {
    let Some(choice) = fields.value("tool_choice") else { return Ok(ToolChoice::Auto) };
    let complaint = match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) => return Ok(ToolChoice::Auto),
        (Some("none"), _) => return Ok(ToolChoice::None),
        (Some("required"), _) if tools.is_empty() => "is `required`, but there are no tools",
        (Some("required"), _) => return Ok(ToolChoice::Required),
        (_, Some(name)) if tools.iter().any(|tool| tool.name == name) => return Ok(ToolChoice::Named(name.into())),
        (_, Some(_)) => "names a function that is not among the tools",
        _ => "must be auto, none, required or a function",
    };
    Err(ApiError::invalid("tool_choice", complaint))
}

fn variables(fields: &mut Fields, chat: &Chat) -> Result<Map<String, Value>> {
    let mut variables = fields.entries("chat_template_kwargs")?;
    if let Some(name) = ["messages", "tools"].into_iter().find(|&name| variables.contains_key(name)) {
        return Err(fields.invalid("chat_template_kwargs", format_args!("may not set `{name}`")));
    }
    if variables.get("enable_thinking").is_some_and(|value| !value.is_boolean()) {
        return Err(fields.invalid("chat_template_kwargs.enable_thinking", "must be true or false"));
    }
    if variables.get("enable_thinking") == Some(&Value::Bool(true)) && !chat.reasons() {
        return Err(fields
            .invalid("chat_template_kwargs.enable_thinking", "can only be false, since this model does not reason"));
    }
    let Some(effort) = fields.take::<String>("reasoning_effort")? else { return Ok(variables) };
    if !EFFORTS.contains(&effort.as_str()) {
        return Err(fields.invalid("reasoning_effort", format_args!("must be one of {}", EFFORTS.join(", "))));
    }
    let thinks = effort != "none";
    if thinks && !chat.reasons() {
        return Err(fields.invalid("reasoning_effort", "can only be `none`, since this model does not reason"));
    }
    variables.entry("enable_thinking").or_insert(thinks.into());
    if thinks {
        variables.entry("reasoning_effort").or_insert(effort.into());
    }
    Ok(variables)
}
