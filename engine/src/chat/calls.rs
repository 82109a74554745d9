//! Parses the text after a call's opening marker, in any of the forms, and types its arguments by the tool's schema.

use std::collections::HashMap;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::conversation::Tool;
use super::markers::{CALL_CLOSE, CALL_OPEN};
use super::markup::{PARAMETER_CLOSE, PYTHON_WORDS};
use super::schema::{is_among, target, type_of};
use super::unquoted;

/// A call that a reply makes.
#[derive(Clone, Debug, PartialEq)]
pub struct ParsedCall {
    pub name: String,
    /// A JSON object. A strict tool's numbers keep the digits that its grammar checked, however many they are.
    pub arguments: String,
}

/// Why text is not a call. More text can only change `Incomplete`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    Incomplete,
    Invalid,
}

/// Bounds the work that a schema's alternatives can cause.
const MOST_BRANCHES: usize = 32;

const PARAMETER: &str = "<parameter=";
const FUNCTION_CLOSE: &str = "</function>";

/// The calls at the start of `text`, and the text after them. With `may_quote`, an XML value may hold a whole call,
/// whose tags do not end it.
pub fn parse<'a>(text: &'a str, tools: &[Tool], may_quote: bool) -> Result<(Vec<ParsedCall>, &'a str), Miss> {
    let text = text.trim_start();
    if text.starts_with(['{', '[']) {
        return json_calls(text, tools);
    }
    let (name, texts, rest) = xml_elements(text, tools, may_quote)?;
    Ok((vec![xml_call(name, texts, tools).ok_or(Miss::Invalid)?], rest))
}

fn json_calls<'a>(text: &'a str, tools: &[Tool]) -> Result<(Vec<ParsedCall>, &'a str), Miss> {
    // serde_json would call a number that is cut after one of these signs wrong, and not unfinished.
    let mut values = serde_json::Deserializer::from_str(text.trim_end_matches(['-', '+', '.', 'e', 'E'])).into_iter();
    let value: &RawValue = match values.next().ok_or(Miss::Incomplete)? {
        Ok(value) => value,
        Err(error) if error.is_eof() => return Err(Miss::Incomplete),
        Err(_) => return Err(Miss::Invalid),
    };
    let objects: Vec<&RawValue> = serde_json::from_str(value.get()).unwrap_or(vec![value]);
    let calls = objects.into_iter().map(|object| json_call(object, tools)).collect::<Option<Vec<_>>>();
    Ok((calls.filter(|calls| !calls.is_empty()).ok_or(Miss::Invalid)?, &text[values.byte_offset()..]))
}

fn json_call(object: &RawValue, tools: &[Tool]) -> Option<ParsedCall> {
    let members: HashMap<String, &RawValue> = serde_json::from_str(object.get()).ok()?;
    let tool = match (members.get("name"), tools) {
        // Granite at times leaves out the name of the only tool.
        (None, [only]) if members.contains_key("arguments") => only,
        (name, _) => {
            let name: String = serde_json::from_str(name?.get()).ok()?;
            tools.iter().find(|tool| tool.name == name)?
        }
    };
    let arguments = match members.get("arguments").or(members.get("parameters")) {
        // A grammar has held them to the tool's schema.
        Some(text) if tool.is_strict() => {
            return Some(ParsedCall { name: tool.name.clone(), arguments: text.get().into() });
        }
        Some(text) => match serde_json::from_str(text.get()).ok()? {
            Value::Null => Map::new(),
            Value::String(quoted) => serde_json::from_str(&quoted).ok()?,
            Value::Object(arguments) => arguments,
            _ => return None,
        },
        // Any other key is an argument that stands in the wrong place.
        None if members.keys().any(|key| !["name", "type", "id"].contains(&key.as_str())) => return None,
        None => Map::new(),
    };
    Some(typed(tool, arguments, retype))
}

fn xml_call(name: &str, texts: Map<String, Value>, tools: &[Tool]) -> Option<ParsedCall> {
    let tool = tools.iter().find(|tool| tool.name == name)?;
    if tool.is_strict() {
        // A grammar has held the call to this schema.
        let root = tool.strict_parameters().ok()?;
        let parameters = unquoted::parameters(&root).ok()?;
        let member = |(key, text): (&String, &Value)| {
            let value = parameters.iter().find(|parameter| parameter.key == key)?.spellings.read(text.as_str()?)?;
            Some(format!("{}:{value}", Value::from(key.as_str())))
        };
        let members = texts.iter().map(member).collect::<Option<Vec<_>>>()?;
        return Some(ParsedCall { name: name.into(), arguments: format!("{{{}}}", members.join(",")) });
    }
    let is_whole = !lacks_a_closing_tag(&texts, &tool.definition["function"]["parameters"]["properties"]);
    is_whole.then(|| typed(tool, texts, read_unquoted))
}

/// The call of a tool that is not strict. `convert` gets each argument, and the types that its schema allows.
fn typed(tool: &Tool, mut arguments: Map<String, Value>, convert: fn(&mut Value, &[&str])) -> ParsedCall {
    let parameters = &tool.definition["function"]["parameters"];
    for (key, value) in &mut arguments {
        convert(value, &allowed_types(&parameters["properties"][key], parameters, 0));
    }
    ParsedCall { name: tool.name.clone(), arguments: Value::from(arguments).to_string() }
}

/// The function's name, each parameter's text, and what follows the call.
fn xml_elements<'a>(
    text: &'a str,
    tools: &[Tool],
    may_quote: bool,
) -> Result<(&'a str, Map<String, Value>, &'a str), Miss> {
    let (name, mut rest) = after(text, "<function=")?.split_once('>').ok_or(Miss::Incomplete)?;
    let is_unfinished = |key, value: &str| match tools.iter().find(|tool| tool.name == name && tool.is_strict()) {
        Some(tool) => is_open_structure(tool, key, value),
        None => may_quote && value.rfind(CALL_OPEN) > value.rfind(CALL_CLOSE),
    };
    let mut arguments = Map::new();
    loop {
        match after(rest, FUNCTION_CLOSE) {
            Ok(rest) => return Ok((name.trim(), arguments, rest)),
            Err(Miss::Incomplete) => return Err(Miss::Incomplete),
            Err(Miss::Invalid) => {}
        }
        let (key, body) = after(rest, PARAMETER)?.split_once('>').ok_or(Miss::Incomplete)?;
        // A value may hold the closing tag itself; the real one is followed by another tag.
        let (value, next) = body
            .match_indices(PARAMETER_CLOSE)
            .map(|(end, _)| (&body[..end], &body[end + PARAMETER_CLOSE.len()..]))
            .filter(|(_, next)| after(next, PARAMETER).or(after(next, FUNCTION_CLOSE)).is_ok())
            .find(|(value, _)| !is_unfinished(key, value))
            .ok_or(Miss::Incomplete)?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        arguments.insert(key.trim().into(), value.strip_suffix('\n').unwrap_or(value).into());
        rest = next;
    }
}

/// Whether `text` is JSON that a strict tool's grammar has not let end yet, so that a tag after it lies in a string.
fn is_open_structure(tool: &Tool, key: &str, text: &str) -> bool {
    let is_open = text.trim_start().starts_with(['[', '{'])
        && serde_json::from_str::<&RawValue>(text).is_err_and(|error| error.is_eof());
    let is_structure = |root: Value| {
        let parameters = unquoted::parameters(&root).unwrap_or_default();
        parameters.iter().any(|parameter| parameter.key == key && parameter.spellings.is_structure(text))
    };
    is_open && tool.strict_parameters().is_ok_and(is_structure)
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
    retype(value, allowed);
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
