//! A client's JSON Schema: its types and references, and the form that llguidance takes.

mod cases;
mod cost;
mod normal;
mod numbers;
mod one_of;
mod recursion;

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

pub use cases::{Analysis, Case, NUMBER_LIMITS};
pub use cost::CostCheck;
pub use normal::normalised;

/// Parts that lie inside each other are each copied whole, so a schema can grow far beyond its own size.
const MOST_COPIED_BYTES: usize = 1 << 20;

/// The items of a list, or else the value itself.
pub fn listed(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

pub fn type_of(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

pub fn is_among(value: &Value, types: &[&str]) -> bool {
    types.contains(&type_of(value)) || value.is_number() && types.contains(&"number")
}

/// What the `$ref` of `schema` points to.
pub fn target<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// `part`, an object, as a schema of its own: its `$defs` are copies of all that it refers to in `root`.
pub fn apart_from(root: &Value, part: &Value) -> Result<Value> {
    let (mut originals, mut indexes, mut copies, mut bytes) = (vec![part], HashMap::new(), Vec::new(), 0);
    while let Some(&original) = originals.get(copies.len()) {
        let (mut copy, mut is_top) = (original.clone(), copies.is_empty() || std::ptr::eq(original, root));
        visit(&mut copy, &mut |keywords| {
            let has_definitions = ["$defs", "definitions"].map(|keyword| keywords.shift_remove(keyword).is_some());
            let is_document = keywords.contains_key("$id") && has_definitions.contains(&true);
            ensure!(std::mem::take(&mut is_top) || !is_document, "a part has an `$id` and definitions of its own");
            let Some(reference) = keywords.get_mut("$ref") else { return Ok(()) };
            let target = target(&json!({"$ref": reference}), root);
            let target = target.with_context(|| format!("the `$ref` {reference} points to nothing in the schema"))?;
            let index = indexes.entry(std::ptr::from_ref(target)).or_insert_with(|| {
                originals.push(target);
                originals.len() - 1
            });
            *reference = format!("#/$defs/{index}").into();
            Ok(())
        })?;
        bytes += copy.to_string().len();
        ensure!(bytes <= MOST_COPIED_BYTES, "with all that it refers to, it is over {} MiB", MOST_COPIED_BYTES >> 20);
        copies.push(copy);
    }
    let mut schema = copies[0].take();
    schema["$defs"] = copies.into_iter().enumerate().skip(1).map(|(index, copy)| (index.to_string(), copy)).collect();
    Ok(schema)
}

/// Whether any object in `schema` treats some keys differently from others.
pub fn names_keys(schema: &Value) -> bool {
    let is_named = |keyword: &str| ["properties", "patternProperties", "required"].contains(&keyword);
    match schema {
        Value::Object(members) => members.iter().any(|(keyword, inner)| is_named(keyword) || names_keys(inner)),
        Value::Array(items) => items.iter().any(names_keys),
        _ => false,
    }
}

/// Makes a value fit `condition` as well as `keywords`, whose `allOf` is a list if it is there.
fn add_condition(keywords: &mut Map<String, Value>, condition: Value) {
    if let Value::Array(conditions) = keywords.entry("allOf").or_insert(json!([])) {
        conditions.push(condition);
    }
}

/// Calls `change` on the keywords of `schema`, then on those of every schema inside it.
fn visit(schema: &mut Value, change: &mut impl FnMut(&mut Map<String, Value>) -> Result<()>) -> Result<()> {
    let Value::Object(keywords) = schema else {
        ensure!(schema.is_boolean(), "a schema must be an object or a boolean");
        return Ok(());
    };
    change(keywords)?;
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs", Value::Object(named)) => {
                named.values_mut().try_for_each(|inner| visit(inner, change))?;
            }
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(listed)) => {
                listed.iter_mut().try_for_each(|inner| visit(inner, change))?;
            }
            ("items" | "additionalItems" | "additionalProperties", inner) => visit(inner, change)?,
            _ => {}
        }
    }
    Ok(())
}
