//! Parses the text after a call's opening marker, in any of the forms, and types its arguments by the tool's schema.

use serde_json::{Map, Value};

use super::conversation::{Call, Tool};
use super::markup::{CALL_CLOSE, PYTHON_WORDS};
use super::schema::{is_among, target, type_of};
use super::unquoted::{self, Unquoted};

/// Why text is not a call. More text can only change `Incomplete`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    Incomplete,
    Invalid,
}

/// Bounds the work that a schema's alternatives can cause.
const MOST_BRANCHES: usize = 32;

const PARAMETER: &str = "<parameter=";
const PARAMETER_CLOSE: &str = "</parameter>";
const FUNCTION_CLOSE: &str = "</function>";

/// The calls at the start of `text`, and the text after them.
pub fn parse<'a>(text: &'a str, tools: &[Tool]) -> Result<(Vec<Call>, &'a str), Miss> {
    let text = text.trim_start();
    let is_json = text.starts_with(['{', '[']);
    let (mut calls, rest) = if is_json { json_calls(text, tools)? } else { xml_call(text)? };
    for call in &mut calls {
        let tool = tools.iter().find(|tool| tool.name == call.name).ok_or(Miss::Invalid)?;
        if let Some(root) = tool.strict_parameters() {
            // A grammar has held the call to this schema.
            for (key, value) in call.arguments.iter_mut().filter(|_| !is_json) {
                let unquoted = Unquoted::of(&unquoted::top(&root)["properties"][key], &root);
                *value = value.as_str().and_then(|text| unquoted.read(text)).ok_or(Miss::Invalid)?;
            }
            continue;
        }
        let parameters = &tool.definition["function"]["parameters"];
        if !is_json && lacks_a_closing_tag(&call.arguments, &parameters["properties"]) {
            return Err(Miss::Invalid);
        }
        for (key, value) in &mut call.arguments {
            let allowed = allowed_types(&parameters["properties"][key], parameters, 0);
            if !is_json {
                read_unquoted(value, &allowed);
            }
            retype(value, &allowed);
        }
    }
    Ok((calls, rest))
}

fn json_calls<'a>(text: &'a str, tools: &[Tool]) -> Result<(Vec<Call>, &'a str), Miss> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let objects = match values.next().ok_or(Miss::Incomplete)? {
        Ok(Value::Array(objects)) => objects,
        Ok(object) => vec![object],
        Err(error) if error.is_eof() => return Err(Miss::Incomplete),
        Err(_) => return Err(Miss::Invalid),
    };
    let call = |object: &Value| {
        let arguments = match object.get("arguments").or(object.get("parameters")) {
            // Any other key is an argument that stands in the wrong place.
            None if object.as_object()?.keys().any(|key| !["name", "type", "id"].contains(&key.as_str())) => {
                return None;
            }
            None | Some(Value::Null) => Map::new(),
            Some(Value::String(quoted)) => serde_json::from_str(quoted).ok()?,
            Some(arguments) => arguments.as_object()?.clone(),
        };
        let name = match (object.get("name"), tools) {
            // Granite at times leaves out the name of the only tool.
            (None, [only]) if object.get("arguments").is_some() => &only.name,
            (name, _) => name?.as_str()?,
        };
        Some(Call { name: name.into(), arguments })
    };
    let calls = objects.iter().map(call).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty());
    Ok((calls.ok_or(Miss::Invalid)?, &text[values.byte_offset()..]))
}

fn xml_call(text: &str) -> Result<(Vec<Call>, &str), Miss> {
    let (name, mut rest) = after(text, "<function=")?.split_once('>').ok_or(Miss::Incomplete)?;
    let mut arguments = Map::new();
    loop {
        match after(rest, FUNCTION_CLOSE) {
            Ok(rest) => return Ok((vec![Call { name: name.trim().into(), arguments }], rest)),
            Err(Miss::Incomplete) => return Err(Miss::Incomplete),
            Err(Miss::Invalid) => {}
        }
        let (key, body) = after(rest, PARAMETER)?.split_once('>').ok_or(Miss::Incomplete)?;
        // A value may hold the closing tag itself; the real one is followed by another tag.
        let (value, next) = body
            .match_indices(PARAMETER_CLOSE)
            .map(|(end, _)| (&body[..end], &body[end + PARAMETER_CLOSE.len()..]))
            .find(|(_, next)| after(next, PARAMETER).or(after(next, FUNCTION_CLOSE)).is_ok())
            .ok_or(Miss::Incomplete)?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        arguments.insert(key.trim().into(), value.strip_suffix('\n').unwrap_or(value).into());
        rest = next;
    }
}

/// Whether a value has swallowed the end of its call, or a parameter that the call then lacks.
fn lacks_a_closing_tag(arguments: &Map<String, Value>, declared: &Value) -> bool {
    let is_lost = |key: &str| declared.get(key).is_some() && !arguments.contains_key(key);
    arguments.values().filter_map(Value::as_str).any(|value| {
        value.split(PARAMETER_CLOSE).skip(1).any(|next| after(next, CALL_CLOSE).is_ok())
            || value
                .lines()
                .any(|line| line.strip_prefix(PARAMETER).and_then(|tag| tag.split('>').next()).is_some_and(is_lost))
    })
}

/// The text after white space and `tag`.
pub fn after<'a>(text: &'a str, tag: &str) -> Result<&'a str, Miss> {
    let text = text.trim_start();
    text.strip_prefix(tag).ok_or(if tag.starts_with(text) { Miss::Incomplete } else { Miss::Invalid })
}

/// The JSON Schema types that `schema` allows; none if it does not say.
fn allowed_types<'a>(schema: &'a Value, root: &'a Value, depth: usize) -> Vec<&'a str> {
    let list = |key| schema[key].as_array().into_iter().flatten();
    let mut types: Vec<&str> = list("type").chain([&schema["type"]]).filter_map(Value::as_str).collect();
    types.extend(list("enum").chain(schema.get("const")).map(type_of));
    // References may form cycles, so only the first steps follow them.
    let target = target(schema, root).filter(|_| depth < 2);
    for branch in list("anyOf").chain(list("oneOf")).chain(list("allOf")).take(MOST_BRANCHES).chain(target) {
        types.extend(allowed_types(branch, root, depth + 1));
    }
    types
}

/// XML has no quotes, so its text is not taken for a string where it spells an allowed null, or a structure of no declared type.
fn read_unquoted(value: &mut Value, allowed: &[&str]) {
    match allowed {
        [] => retype(value, &["object", "array"]),
        _ if allowed.contains(&"null") => retype(value, &["null"]),
        _ => {}
    }
}

/// Changes a value to an allowed type where its text permits, and otherwise leaves it as the model wrote it.
fn retype(value: &mut Value, allowed: &[&str]) {
    let fits = |value: &Value| is_among(value, allowed);
    if fits(value) {
        return;
    }
    let other = match &*value {
        Value::String(text) => {
            let python = PYTHON_WORDS.into_iter().find(|(word, _)| *word == text.trim());
            python.map(|(_, value)| value).or_else(|| serde_json::from_str(text.trim()).ok())
        }
        Value::Number(_) | Value::Bool(_) => Some(value.to_string().into()),
        _ => None,
    };
    if let Some(other) = other.filter(fits) {
        *value = other;
    }
}
