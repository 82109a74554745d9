//! A client's JSON Schema: its types and references, and the form that llguidance takes.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

/// Those that llguidance knows. Any other is a remark, as JSON Schema has it.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

/// Wider bounds, such as those of a 64-bit type, are narrowed to this, where every whole number is exact.
const WIDEST_BOUND: f64 = 1e15;

/// No reply can reach a longer limit.
const LONGEST: f64 = 1e9;

/// Rewrites what schema generators commonly emit and llguidance refuses.
pub fn normalised(schema: &Value) -> Value {
    let mut schema = schema.clone();
    visit(&mut schema, &mut |keywords| {
        keywords.retain(|keyword, value| match keyword.as_str() {
            "format" => known_format(value).is_some(),
            "propertyNames" => *value != json!({"type": "string"}),
            "maxLength" | "maxItems" => value.as_f64().is_none_or(|most| most <= LONGEST),
            _ => true,
        });
        let bounds = [("minimum", -1.0), ("exclusiveMinimum", -1.0), ("maximum", 1.0), ("exclusiveMaximum", 1.0)];
        for (keyword, sign) in bounds {
            if keywords.get(keyword).and_then(Value::as_f64).is_some_and(|bound| sign * bound > WIDEST_BOUND) {
                keywords[keyword] = ((sign * WIDEST_BOUND) as i64).into();
            }
        }
        // Zod's word for "undefined".
        if let Some(Value::Array(branches)) = keywords.get_mut("anyOf") {
            branches.retain(|branch| *branch != json!({"not": {}}));
        }
        // OpenAPI's.
        if keywords.get("nullable") == Some(&Value::Bool(true))
            && let Some(kind) = keywords.get_mut("type").filter(|kind| kind.is_string())
        {
            *kind = json!([kind, "null"]);
        }
    });
    schema
}

/// Among all the objects that `schema` describes.
pub fn most_optional_properties(schema: &Value) -> usize {
    let mut most = 0;
    visit(&mut schema.clone(), &mut |keywords| {
        let Some(Value::Object(properties)) = keywords.get("properties") else { return };
        let listed = keywords.get("required").and_then(Value::as_array).into_iter().flatten();
        let required: HashSet<&str> = listed.filter_map(Value::as_str).collect();
        most = most.max(properties.keys().filter(|key| !required.contains(key.as_str())).count());
    });
    most
}

pub fn known_format(name: &Value) -> Option<&str> {
    name.as_str().filter(|name| FORMATS.contains(name))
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

/// A part of `root` as a schema of its own, with a copy of all that it refers to.
pub fn apart_from(root: &Value, part: &Value) -> Value {
    let (mut targets, mut copies) = (vec![part], Map::new());
    while let Some(&next) = targets.get(copies.len()) {
        let mut copy = next.clone();
        visit(&mut copy, &mut |keywords| {
            let Some(target) = target(&json!({"$ref": keywords.get("$ref")}), root) else { return };
            let index = targets.iter().position(|&known| std::ptr::eq(known, target)).unwrap_or(targets.len());
            targets.extend((index == targets.len()).then_some(target));
            keywords["$ref"] = format!("#/$defs/{index}").into();
        });
        copies.insert(copies.len().to_string(), copy);
    }
    json!({"$defs": copies, "$ref": "#/$defs/0"})
}

/// Calls `change` on the keywords of `schema`, then on those of every schema inside it.
fn visit(schema: &mut Value, change: &mut impl FnMut(&mut Map<String, Value>)) {
    let Value::Object(keywords) = schema else { return };
    change(keywords);
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().for_each(|inner| visit(inner, change));
            }
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(listed)) => {
                listed.iter_mut().for_each(|inner| visit(inner, change));
            }
            ("items" | "additionalItems" | "additionalProperties", inner) => visit(inner, change),
            _ => {}
        }
    }
}
