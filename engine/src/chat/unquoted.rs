//! How a strict tool's arguments are spelled in the XML form, which has no quotes to tell text from other values.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

/// Keywords that rule out no value.
const REMARKS: [&str; 9] =
    ["title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$defs", "definitions"];

pub enum Unquoted<'a> {
    /// Any text of so many characters. If it is nullable, `None` and `null` are no text.
    Text { least: u64, most: Option<u64>, nullable: bool },
    /// One of these strings, bare, or else the value's JSON.
    Words(Vec<&'a str>),
}

impl<'a> Unquoted<'a> {
    pub fn of(schema: &'a Value, root: &'a Value) -> Self {
        let (mut lengths, mut words, mut nullable, mut only_text) = (None, Vec::new(), false, true);
        // Two steps reach `anyOf` a reference, and a reference to an `anyOf`.
        for branch in branches(schema, root).into_iter().flat_map(|branch| branches(branch, root)) {
            let kinds = branch["type"].as_array().map_or(std::slice::from_ref(&branch["type"]), Vec::as_slice);
            let allows = |wanted: &str| kinds.iter().any(|kind| kind.is_null() || kind == wanted);
            if has_only(branch, &["type", "minLength", "maxLength"]) {
                let length = |keyword: &str| branch[keyword].as_f64().map(|count| count as u64);
                lengths = lengths.or(allows("string").then(|| (length("minLength").unwrap_or(0), length("maxLength"))));
                nullable |= allows("null");
                only_text &= kinds.iter().all(|kind| kind == "string" || kind == "null");
                continue;
            }
            only_text = false;
            if allows("string") && (has_only(branch, &["type", "enum"]) || has_only(branch, &["type", "const"])) {
                let listed = branch["enum"].as_array().into_iter().flatten().chain([&branch["const"]]);
                words.extend(listed.filter_map(Value::as_str).filter(|word| !word.contains("</parameter>")));
            }
        }
        match lengths {
            Some((least, most)) if only_text && most.is_none_or(|most| least <= most) => {
                Self::Text { least, most, nullable }
            }
            _ => Self::Words(words),
        }
    }
}

/// Schemas whose values are all values of `schema`.
fn branches<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    let target = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
    match (schema["anyOf"].as_array(), target) {
        (Some(branches), _) if has_only(schema, &["anyOf"]) => branches.iter().collect(),
        (_, Some(target)) if has_only(schema, &["$ref"]) => vec![target],
        _ => vec![schema],
    }
}

fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    schema.as_object().map_or(*schema == true, |_| other_keyword(schema, keywords).is_none())
}

fn other_keyword<'a>(schema: &'a Value, keywords: &[&str]) -> Option<&'a str> {
    schema.as_object()?.keys().map(String::as_str).find(|key| !keywords.contains(key) && !REMARKS.contains(key))
}

/// Each parameter's key and schema, and whether it is required.
pub fn parameters(schema: &Value) -> Result<Vec<(&str, &Value, bool)>> {
    if let Some(keyword) = other_keyword(schema, &["type", "properties", "required", "additionalProperties"]) {
        bail!("this model's XML calls allow no `{keyword}` at the top of the schema");
    }
    let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
    for key in required.iter().filter_map(Value::as_str) {
        ensure!(schema["properties"].get(key).is_some(), "`{key}` is required, but is not among the properties");
    }
    let mut parameters = Vec::new();
    for (key, schema) in schema["properties"].as_object().into_iter().flatten() {
        ensure!(!key.contains('>') && key.trim() == key, "`{key}` cannot name a parameter in this model's XML calls");
        parameters.push((key.as_str(), schema, required.iter().any(|name| name == key)));
    }
    Ok(parameters)
}
