//! Writes the grammar of a reply whose calls or content must fit a schema, in llguidance's dialect of Lark.
//!
//! It accepts only text that [`ReplyParser`](super::ReplyParser) reads in the same way.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::conversation::Tool;
use super::markup::{CALL_CLOSE, CALL_OPENERS, CallForm, THINK_CLOSE, THINK_OPEN};
use super::reply::Place;
use super::unquoted::{self, Unquoted};

const MOST_SCHEMA_BYTES: usize = 128 << 10;
const MOST_GRAMMAR_BYTES: usize = 2 << 20;

/// Bounded, or a model that may not write what it wants could write white space for ever.
const SPACE: &str = r"[ \t\r\n]{1,64}";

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
    pub fn lark(&self) -> Result<String> {
        let mut rules = Rules::default();
        rules.add(format!("SPACE: /{SPACE}/\nTEXT: /(?s:.*)/"))?;
        rules.add(format!("OPENER: {}", CALL_OPENERS.map(literal).join(" | ")))?;
        rules.add(format!("thought[lazy]: TEXT {}", literal(THINK_CLOSE)))?;
        rules.add(format!("THINKING: SPACE? {} TEXT", literal(THINK_OPEN)))?;
        rules.add(format!("whole_thought[lazy]: THINKING {}", literal(THINK_CLOSE)))?;
        let start = match (self.place, self.format) {
            (Place::BeforeReasoning, _) => "thought answer",
            (Place::Start, Some(_)) => "whole_thought? answer",
            (Place::Start, None) => "whole_thought answer | UNTHINKING? | unthinking_lead calls answer",
            _ => "answer",
        };
        rules.add(format!("start: {start}"))?;
        match self.format {
            None => {
                rules.add("answer: (lead calls)* TEXT?\nlead[lazy]: TEXT OPENER".into())?;
                rules.add("UNTHINKING: TEXT & ~THINKING\nunthinking_lead[lazy]: (TEXT OPENER) & ~THINKING".into())?;
            }
            Some(schema) => {
                let or_calls = format!(" | SPACE? (OPENER calls SPACE? ({} SPACE?)?)+", literal(CALL_CLOSE));
                rules.add(format!("answer: SPACE? content{}", if self.tools.is_empty() { "" } else { &or_calls }))?;
                rules.add(format!("content: {}", json_rule(schema)?))?;
            }
        }
        if !self.tools.is_empty() {
            self.add_calls(&mut rules)?;
        }
        Ok(rules.0)
    }

    fn add_calls(&self, rules: &mut Rules) -> Result<()> {
        let mut choices = Vec::new();
        for (index, tool) in self.tools.iter().enumerate() {
            let rule = format!("arguments_{index}");
            let parameters = tool.strict_parameters();
            let (end_of_name, arguments) = match (self.form, &parameters) {
                (CallForm::Xml, Some(parameters)) => (">\n", xml_arguments(&rule, parameters, rules)?),
                (CallForm::Xml, None) => (">\n", "(KEY any_value SPACE?)*".into()),
                (_, Some(parameters)) => ("\"", json_rule(parameters)?),
                (_, None) => ("\"", "any_object".into()),
            };
            rules.add(format!("{rule}: {arguments}"))?;
            let key = if self.form == CallForm::Xml { "" } else { "ARGUMENTS" };
            choices.push(format!("{} {key} {rule}", literal(&format!("{}{end_of_name}", tool.name))));
        }
        rules.add(format!("named: {}", choices.join(" | ")))?;
        if self.form == CallForm::Xml {
            rules.add(r#"KEY: /<parameter=[^<>\s]+>/"#.into())?;
            rules.add(r#"any_value[lazy]: TEXT "</parameter>""#.into())?;
            rules.add(r#"UNCLOSED: ~(TEXT "</parameter>" TEXT)"#.into())?;
            return rules.add(r#"calls: SPACE? "<function=" named "</function>""#.into());
        }
        rules.add(format!("any_object: {}", json_rule(&json!({"type": "object"}))?))?;
        rules.add(r#"ARGUMENTS: "," SPACE? "\"arguments\":" " "?"#.into())?;
        rules.add(r#"call: SPACE? "{" SPACE? "\"name\":" SPACE? "\"" named SPACE? "}""#.into())?;
        rules.add(r#"calls: call | SPACE? "[" call ("," call)* SPACE? "]""#.into())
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

fn check_size(schema: &Value) -> Result<()> {
    ensure!(schema.to_string().len() <= MOST_SCHEMA_BYTES, "the schema is over {} KiB", MOST_SCHEMA_BYTES >> 10);
    Ok(())
}

fn json_rule(schema: &Value) -> Result<String> {
    check_size(schema)?;
    let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
    schema["x-guidance"] = json!({"whitespace_pattern": SPACE, "json_allow_general_unicode_escapes": true});
    Ok(format!("%json {schema}"))
}

/// The declared parameters in their order, each as a rule whose name starts with `rule`.
fn xml_arguments(rule: &str, parameters: &Value, rules: &mut Rules) -> Result<String> {
    check_size(parameters)?;
    let mut elements = Vec::new();
    for (index, (key, schema, is_required)) in unquoted::parameters(parameters)?.into_iter().enumerate() {
        let (rule, close) = (format!("{rule}_{index}"), literal("\n</parameter>"));
        let value = match Unquoted::of(schema, parameters) {
            Unquoted::Text { least, most, nullable } => {
                let (terminal, most) = (rule.to_uppercase(), most.map(|most| most.to_string()).unwrap_or_default());
                let or_null = if nullable { r#"| "None" | "null""# } else { "" };
                rules.add(format!("{terminal}: (/(?s:.{{{least},{most}}})/ & UNCLOSED {or_null}) {close}"))?;
                terminal
            }
            Unquoted::Words(words) => {
                rules.add(format!("{rule}_json: {}", json_rule(&apart_from(parameters, schema)?)?))?;
                words.iter().fold(format!("{rule}_json {close}"), |others, word| {
                    format!("{others} | {}", literal(&format!("{word}\n</parameter>")))
                })
            }
        };
        rules.add(format!(r#"{rule}: {} ({value}) "\n""#, literal(&format!("<parameter={key}>\n"))))?;
        elements.push(if is_required { rule } else { format!("{rule}?") });
    }
    Ok(if elements.is_empty() { r#""\n"?"#.into() } else { elements.join(" ") })
}

/// A part of `root` as a schema of its own, whose references still lead where they did.
fn apart_from(root: &Value, part: &Value) -> Result<Value> {
    const REFERENCE: &str = r##""$ref":"#"##;
    if !part.to_string().contains(REFERENCE) {
        return Ok(part.clone());
    }
    let text = json!({"$defs": {"root": root}, "allOf": [part]}).to_string();
    Ok(serde_json::from_str(&text.replace(REFERENCE, &format!("{REFERENCE}/$defs/root")))?)
}

#[cfg(test)]
mod tests;
