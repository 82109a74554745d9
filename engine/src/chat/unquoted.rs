//! How a strict tool's arguments are spelled in the XML form, which has no quotes to tell text from other values.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::markup::PYTHON_WORDS;
use super::schema::{is_among, known_format, target, type_of};

/// Keywords by which one schema depends on others.
const COMBINERS: [&str; 6] = ["$ref", "anyOf", "oneOf", "allOf", "not", "if"];

/// Keywords that tie an object's properties to each other.
const TIES: [&str; 9] = [
    "enum",
    "const",
    "minProperties",
    "maxProperties",
    "patternProperties",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
];

const NUMBER_LIMITS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];

/// Bounds the work that a schema's alternatives can cause. Those beyond it are not offered.
const MOST_STEPS: usize = 4096;

/// The ways to write a value of one schema.
#[derive(Default)]
pub struct Unquoted<'a> {
    /// Scalars that the schema lists, or of which there are only a few.
    pub words: Vec<(String, Value)>,
    /// The strings, which are bare.
    pub texts: Vec<Text<'a>>,
    /// The types that are written as JSON. Beside a text, they hold a number only if it has no limits.
    pub kinds: Vec<&'a str>,
}

/// Lengths are in characters.
pub struct Text<'a> {
    pub least: u64,
    pub most: Option<u64>,
    pub format: Option<&'a str>,
    pub pattern: Option<&'a str>,
}

impl<'a> Unquoted<'a> {
    pub fn of(schema: &'a Value, root: &'a Value) -> Self {
        let (mut unquoted, mut free_numbers, mut waiting) = (Self::default(), Vec::new(), vec![(schema, None)]);
        for _ in 0..MOST_STEPS {
            let Some((schema, outer_format)) = waiting.pop() else { break };
            let format = known_format(&schema["format"]).or(outer_format);
            if let Some(branches) = branches(schema, root) {
                waiting.extend(branches.into_iter().map(|branch| (branch, format)));
            } else if schema != false {
                let kinds = unquoted.add(schema, format);
                free_numbers.extend(kinds.iter().copied().filter(|_| !has_any(schema, &[&NUMBER_LIMITS, &COMBINERS])));
                unquoted.kinds.extend(kinds);
            }
        }
        if !unquoted.texts.is_empty() {
            unquoted.kinds.retain(|kind| ["array", "object"].contains(kind) || free_numbers.contains(kind));
        }
        unquoted.kinds.sort_unstable();
        unquoted.kinds.dedup();
        unquoted.words.sort_by_key(|(_, value)| !value.is_string());
        unquoted
    }

    /// Adds the words and texts of a schema without branches, and returns its other types.
    fn add(&mut self, schema: &'a Value, format: Option<&'a str>) -> Vec<&'a str> {
        let mut kinds: Vec<&str> = listed(&schema["type"]).filter_map(Value::as_str).collect();
        if has_any(schema, &[&COMBINERS]) {
            return vec!["null", "boolean", "number", "array", "object"];
        }
        if has_any(schema, &[&["enum", "const"]]) {
            let values = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
            let fits = |value: &&Value| kinds.is_empty() || is_among(value, &kinds);
            let (structures, scalars): (Vec<_>, Vec<_>) =
                values.filter(fits).partition(|value| value.is_array() || value.is_object());
            scalars.into_iter().for_each(|value| self.add_word(value));
            return structures.into_iter().map(type_of).collect();
        }
        if kinds.is_empty() {
            kinds = vec!["string", "array", "object"];
        }
        let length = |keyword: &str| schema[keyword].as_f64().map(|count| count as u64);
        let (least, most) = (length("minLength").unwrap_or(0), length("maxLength"));
        kinds.retain(|&kind| {
            match kind {
                "string" if most.is_some_and(|most| most < least) => {}
                "string" => self.texts.push(Text { least, most, format, pattern: schema["pattern"].as_str() }),
                "null" => self.add_word(&Value::Null),
                "boolean" => [true, false].into_iter().for_each(|truth| self.add_word(&truth.into())),
                _ => return true,
            }
            false
        });
        kinds
    }

    fn add_word(&mut self, value: &Value) {
        self.words.push((value.as_str().map_or(value.to_string(), String::from), value.clone()));
        let python = PYTHON_WORDS.into_iter().filter(|(_, meaning)| meaning == value);
        self.words.extend(python.map(|(word, meaning)| (word.into(), meaning)));
    }

    /// The brackets that open a value as JSON, so that no text may start with them.
    pub fn openers(&self) -> impl Iterator<Item = char> {
        [("array", '['), ("object", '{')]
            .into_iter()
            .filter(|(kind, _)| self.kinds.contains(kind))
            .map(|(_, sign)| sign)
    }

    /// The value of a spelling that the grammar admitted.
    pub fn read(&self, text: &str) -> Option<Value> {
        let word = self.words.iter().find(|(spelling, _)| spelling == text).map(|(_, value)| value.clone());
        let parsed = || serde_json::from_str(text).ok().filter(|value| is_among(value, &self.kinds));
        let is_text = !self.texts.is_empty() && !self.openers().any(|sign| text.trim_start().starts_with(sign));
        word.or_else(parsed).or(is_text.then(|| text.into()))
    }
}

fn listed(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter()
}

fn has_any(schema: &Value, lists: &[&[&str]]) -> bool {
    lists.concat().iter().any(|keyword| schema.get(keyword).is_some())
}

/// The schemas that `schema` is just a choice among, or a name for.
fn branches<'a>(schema: &'a Value, root: &'a Value) -> Option<Vec<&'a Value>> {
    let [keyword] = Vec::from_iter(COMBINERS.into_iter().filter(|keyword| schema.get(keyword).is_some()))[..] else {
        return None;
    };
    match (keyword, schema[keyword].as_array()) {
        _ if has_any(schema, &[&NUMBER_LIMITS, &["enum", "const", "minLength", "maxLength", "pattern"]]) => None,
        ("$ref", _) => Some(vec![target(schema, root)?]),
        ("anyOf" | "oneOf", Some(choices)) => Some(choices.iter().collect()),
        ("allOf", Some(only)) if only.len() == 1 => Some(vec![&only[0]]),
        _ => None,
    }
}

/// The schema whose properties are a tool's parameters.
pub fn top(root: &Value) -> &Value {
    target(root, root).filter(|_| root.get("properties").is_none()).unwrap_or(root)
}

/// Each parameter's key and schema, and whether it is required.
pub fn parameters(root: &Value) -> Result<Vec<(&str, &Value, bool)>> {
    let schema = top(root);
    if let Some(keyword) = COMBINERS.into_iter().chain(TIES).find(|keyword| schema.get(keyword).is_some()) {
        bail!("this model's XML calls allow no `{keyword}` at the top of the schema");
    }
    ensure!(
        schema.get("properties").is_some() || !schema["additionalProperties"].is_object(),
        "this model's XML calls need their parameters declared in `properties`"
    );
    let required: Vec<&str> = listed(&schema["required"]).filter_map(Value::as_str).collect();
    for key in &required {
        ensure!(schema["properties"].get(key).is_some(), "`{key}` is required, but is not among the properties");
    }
    let mut parameters = Vec::new();
    for (key, schema) in schema["properties"].as_object().into_iter().flatten() {
        ensure!(!key.contains('>') && key.trim() == key, "`{key}` cannot name a parameter in this model's XML calls");
        parameters.push((key.as_str(), schema, required.contains(&key.as_str())));
    }
    Ok(parameters)
}
