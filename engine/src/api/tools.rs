//! Checks the tools of a request, in any protocol.

use serde_json::Value;

use super::fields::{Fields, Result};
use crate::chat::Tool;

const MOST_TOOLS: usize = 512;
const SCHEMA_TYPES: [&str; 7] = ["object", "array", "string", "number", "integer", "boolean", "null"];

/// Takes the request's list `tools`.
pub fn take_list(request: &mut Fields) -> Result<Vec<Value>> {
    let definitions = request.list("tools")?;
    if definitions.len() > MOST_TOOLS {
        return Err(request.invalid("tools", format_args!("may have at most {MOST_TOOLS} tools")));
    }
    Ok(definitions)
}

/// Checks a function's `name`, `description` and `strict`, and its schema in `schema_field`. Returns its name.
pub fn check(mut function: Fields, schema_field: &str, earlier: &[Tool]) -> Result<String> {
    let name: String = function.require("name")?;
    if name.is_empty() || !name.chars().all(|letter| letter.is_alphanumeric() || "_-.:/".contains(letter)) {
        return Err(function.invalid("name", "must be made of letters, digits and _-.:/"));
    }
    if earlier.iter().any(|tool| tool.name == name) {
        return Err(function.invalid("name", format_args!("repeats `{name}`")));
    }
    function.take::<String>("description")?;
    function.take::<bool>("strict")?;
    if let Some(schema) = function.value(schema_field) {
        if !schema.is_object() || schema.get("type").is_some_and(|kind| kind != "object") {
            return Err(function.invalid(schema_field, "must be the JSON Schema of an object"));
        }
        check_schema(schema.clone(), &function.path(schema_field), &schema)?;
    }
    Ok(name)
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
