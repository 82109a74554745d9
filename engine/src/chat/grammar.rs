//! Writes the grammar of a reply whose calls or content must fit a schema, in llguidance's dialect of Lark.
//!
//! It accepts only tokens that [`ReplyParser`](super::ReplyParser) reads in the same way.

mod xml;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::conversation::Tool;
use super::markers::{Marker, Markers};
use super::markup::CallForm;
use super::reply::Place;
use super::schema::{most_optional_properties, normalised};

const MOST_SCHEMA_BYTES: usize = 128 << 10;
const MOST_GRAMMAR_BYTES: usize = 2 << 20;

/// The parser weighs every property that may come next, at a cost that grows with their square. Near 500 it gives up.
const MOST_OPTIONAL_PROPERTIES: usize = 256;

/// Bounded, or a model that may not write what it wants could write white space for ever.
const SPACE: &str = r"[ \t\r\n]{1,64}";

/// Calls as JSON, but for `named`. llguidance's own JSON lacks the escape `\/`.
const JSON_CALLS: &str = r#"
calls: call | SPACE? "[" call ("," call)* SPACE? "]"
call: SPACE? "{" SPACE? "\"name\":" SPACE? "\"" named SPACE? "}"
ARGUMENTS: "," SPACE? "\"arguments\":" " "?
any_arguments: "{" (member ("," member)* | SPACE?) "}"
member: SPACE? STRING SPACE? ":" value
value: SPACE? (STRING | NUMBER | "true" | "false" | "null" | any_arguments | "[" (value ("," value)* | SPACE?) "]") SPACE?
STRING: /"([^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/"#;

#[derive(Clone, Copy)]
pub struct Grammar<'a> {
    /// Where the reply starts.
    pub place: Place,
    pub form: CallForm,
    pub tools: &'a [Tool],
    /// The JSON Schema of the content.
    pub format: Option<&'a Value>,
}

impl Grammar<'_> {
    pub fn lark(&self, markers: &Markers) -> Result<String> {
        let mut rules = Rules::default();
        rules.add(format!("SPACE: /{SPACE}/\nTEXT: /(?s:.*)/"))?;
        rules.add(r"INTEGER: /-?(0|[1-9][0-9]*)/".into())?;
        rules.add(r"NUMBER: INTEGER /(\.[0-9]+)?([eE][+-]?[0-9]+)?/".into())?;
        let is_text = |marker: &Marker| match markers.call_openers.contains(marker) {
            true => self.tools.is_empty(),
            false => *marker != markers.think_close || self.format.is_none(),
        };
        // TEXT holds no marker token, so free text is `skipped TEXT?`.
        let idle = Vec::from_iter(markers.all().filter(|marker| marker.token.is_some()).filter(is_text));
        rules.add(if idle.is_empty() {
            r#"skipped: """#.into()
        } else {
            format!("skipped: (TEXT? {})*", any_of(&idle))
        })?;
        rules.add(text_until("lead", &markers.call_openers))?;
        match self.format {
            // Reasoning may end with a call, so a call is held to its schema there too.
            None => rules.add("start: (lead calls)* skipped TEXT?".into())?,
            Some(schema) => self.add_formatted(schema, markers, &mut rules)?,
        }
        if !self.tools.is_empty() {
            self.add_calls(&mut rules)?;
        }
        Ok(rules.0)
    }

    fn add_formatted(&self, schema: &Value, markers: &Markers, rules: &mut Rules) -> Result<()> {
        let start = match self.place {
            Place::BeforeReasoning => "reasoned".into(),
            Place::Start => format!("SPACE? {} reasoned | answer", any_of(&[markers.think_open])),
            _ => "answer".into(),
        };
        rules.add(format!("start: {start}\n{}", text_until("thought", &[markers.think_close])))?;
        check_size(schema)?;
        rules.add(format!("content: {}", json_rule(normalised(schema))))?;
        if self.tools.is_empty() {
            return rules.add("reasoned: thought answer\nanswer: SPACE? content".into());
        }
        let (open, close) = (any_of(&markers.call_openers), any_of(&[markers.call_close]));
        // The lexer does not go back, so it could not leave free text for a rule after part of a spelled marker.
        let ending = if markers.call_close.token.is_some() { "ending" } else { "ENDING" };
        rules.add(format!("{ending}: SPACE? {close} SPACE? | SPACE"))?;
        rules.add(format!("reasoned: (lead calls)* thought answer | (lead calls)+ {ending}?"))?;
        rules.add(format!("answer: SPACE? (content | ({open} calls SPACE? ({close} SPACE?)?)+)"))
    }

    fn add_calls(&self, rules: &mut Rules) -> Result<()> {
        let is_xml = self.form == CallForm::Xml;
        let mut choices = Vec::new();
        for (index, tool) in self.tools.iter().enumerate() {
            let mut rule = format!("arguments_{index}");
            match tool.strict_parameters().map(|schema| check_size(&schema).map(|()| schema)).transpose()? {
                Some(schema) if is_xml => xml::add_arguments(&rule, &schema, rules)?,
                Some(schema) => rules.add(format!("{rule}: {}", json_rule(schema)))?,
                None => rule = "any_arguments".into(),
            }
            let (end_of_name, key) = if is_xml { (">\n", "") } else { ("\"", "ARGUMENTS") };
            choices.push(format!("{} {key} {rule}", literal(&format!("{}{end_of_name}", tool.name))));
        }
        rules.add(format!("named: {}{}", choices.join(" | "), if is_xml { xml::CALLS } else { JSON_CALLS }))
    }
}

#[derive(Default)]
struct Rules(String);

impl Rules {
    fn add(&mut self, rule: String) -> Result<()> {
        self.0.extend([&rule, "\n"]);
        ensure!(self.0.len() <= MOST_GRAMMAR_BYTES, "the grammar would be over {} MiB", MOST_GRAMMAR_BYTES >> 20);
        Ok(())
    }
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// A choice among markers: by token where there is one, and by name where there is none.
fn any_of(markers: &[Marker]) -> String {
    let symbol = |marker: &Marker| marker.token.map_or(literal(marker.name), |token| format!("<[{token}]>"));
    format!("({})", Vec::from_iter(markers.iter().map(symbol)).join(" | "))
}

/// The rule `name`: free text up to and with the first of `markers`.
fn text_until(name: &str, markers: &[Marker]) -> String {
    let (tokens, spelled): (Vec<Marker>, Vec<Marker>) = markers.iter().partition(|marker| marker.token.is_some());
    let mut endings = Vec::from_iter((!tokens.is_empty()).then(|| format!("TEXT? {}", any_of(&tokens))));
    let mut lazy = String::new();
    if !spelled.is_empty() {
        endings.push(format!("{name}_spelled"));
        lazy = format!("\n{name}_spelled[lazy]: TEXT {}", any_of(&spelled));
    }
    format!("{name}: skipped ({}){lazy}", endings.join(" | "))
}

fn check_size(schema: &Value) -> Result<()> {
    ensure!(schema.to_string().len() <= MOST_SCHEMA_BYTES, "the schema is over {} KiB", MOST_SCHEMA_BYTES >> 10);
    let count = most_optional_properties(schema);
    ensure!(
        count <= MOST_OPTIONAL_PROPERTIES,
        "an object has {count} optional properties, and the limit is {MOST_OPTIONAL_PROPERTIES}"
    );
    Ok(())
}

fn json_rule(schema: Value) -> String {
    let mut schema = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
    schema["x-guidance"] =
        json!({"whitespace_pattern": SPACE, "json_allow_general_unicode_escapes": true, "coerce_one_of": true});
    format!("%json {schema}")
}

#[cfg(test)]
mod tests;
