//! The grammar of calls in the XML form.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Rules, literal};
use crate::chat::schema::apart_from;
use crate::chat::unquoted::{self, Parameter, Text};

/// A rule remembers which parameters it has seen in 64 bits.
const MOST_PARAMETERS: usize = 64;

/// All but the rule `named`.
pub const CALLS: &str = concat!(
    r#"
calls: SPACE? "<function=" named "</function>"
any_arguments: (/<parameter=[^<>\n]+>/ any_value SPACE?)*
any_value[lazy]: TEXT "</parameter>"
UNCLOSED: ~(TEXT "</parameter>" TEXT)
"#,
    include_str!("formats.lark")
);

/// Each declared parameter at most once, in any order. The required ones have the lowest bits.
pub fn add_arguments(rule: &str, root: &Value, rules: &mut Rules) -> Result<()> {
    let mut parameters = unquoted::parameters(root)?;
    ensure!(parameters.len() <= MOST_PARAMETERS, "this model's XML calls allow {MOST_PARAMETERS} parameters");
    parameters.sort_by_key(|parameter| !parameter.is_required);
    let mut steps = vec![match parameters.iter().filter(|parameter| parameter.is_required).count() {
        0 => r#""""#.into(),
        count => format!(r#""" %if is_ones([0:{count}])"#),
    }];
    for (bit, parameter @ Parameter { key, .. }) in parameters.iter().enumerate() {
        let values = spellings(&format!("{rule}_{bit}"), parameter, root, rules)?;
        ensure!(!values.is_empty(), "no value fits `{key}`");
        let tag = literal(&format!("<parameter={key}>\n"));
        rules.add(format!("{rule}_{bit}: {tag} ({}) SPACE?", values.join(" | ")))?;
        steps.push(format!("{rule}_{bit} {rule}_rest::set_bit({bit}) %if bit_clear({bit})"));
    }
    if parameters.is_empty() {
        return rules.add(format!("{rule}: SPACE?"));
    }
    rules.add(format!("{rule}: SPACE? {rule}_rest::0x0\n{rule}_rest::_: {}", steps.join("\n| ")))
}

/// The ways to write a parameter's value and its closing tag. The rules that they need start with `name`.
fn spellings(name: &str, parameter: &Parameter, root: &Value, rules: &mut Rules) -> Result<Vec<String>> {
    let (unquoted, mut values) = (&parameter.spellings, Vec::new());
    let not_json = String::from_iter(unquoted.openers().map(|sign| format!(r#" & ~(/\s*/ "{sign}" TEXT)"#)));
    let mut bare = Vec::from_iter(unquoted.words.iter().map(|(spelling, _)| literal(spelling)));
    bare.extend(unquoted.texts.iter().map(|text| text_expression(text) + &not_json));
    let mut kinds = unquoted.kinds.clone();
    if !unquoted.texts.is_empty() {
        // The lexer does not go back, so it could not leave a text that starts like a number for a rule.
        bare.extend(kinds.extract_if(.., |kind| ["integer", "number"].contains(kind)).map(str::to_uppercase));
    }
    if !bare.is_empty() {
        let name = name.to_uppercase();
        rules.add(format!("{name}_BARE: ({}) & UNCLOSED", bare.join(" | ")))?;
        // A line break before the tag is no part of the value.
        rules.add(format!(r#"{name}: ({name}_BARE "\n" | {name}_BARE & ~(TEXT "\n")) "</parameter>""#))?;
        values.push(name);
    }
    if !kinds.is_empty() {
        rules.add_json(
            &format!("{name}_json"),
            apart_from(root, &json!({"allOf": parameter.schemas, "type": kinds}))?,
        )?;
        values.push(format!(r"{name}_json /\n?<\/parameter>/"));
    }
    Ok(values)
}

fn text_expression(Text { least, most, formats, patterns }: &Text) -> String {
    let mut text = format!("/(?s:.{{{least},{}}})/", most.map(|most| most.to_string()).unwrap_or_default());
    text.extend(formats.iter().map(|format| format!(" & FORMAT_{}", format.to_uppercase().replace('-', "_"))));
    text.extend(patterns.iter().map(|pattern| format!(" & /{}/", llguidance::regex_to_lark(pattern, "dw"))));
    text
}
