//! Rewrites a client's schema into one that llguidance enforces as it stands, and that admits no value more.

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::cases::Analysis;
use super::{add_condition, apart_from, numbers, one_of, visit};

const MOST_SCHEMA_BYTES: usize = 128 << 10;

/// No reply can reach a longer limit.
const LONGEST: f64 = 1e9;

/// Any keyword that is neither here nor among [`REFUSED`] is a remark. So is `$schema`: a keyword counts in every draft.
#[rustfmt::skip]
const ENFORCED: [&str; 28] = [
    "$ref", "$defs", "allOf", "anyOf", "oneOf", "discriminator", "const", "enum", "type",
    "items", "prefixItems", "minItems", "maxItems",
    "properties", "additionalProperties", "patternProperties", "required", "minProperties", "maxProperties",
    "minLength", "maxLength", "pattern", "format",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
];

#[rustfmt::skip]
const REFUSED: [&str; 12] = [
    "not", "if", "$dynamicRef", "$recursiveRef", "contains", "uniqueItems", "unevaluatedItems",
    "propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
];

/// The start of a date that exists. llguidance's format gives every year a 29 February.
const REAL_DATE: &str = concat!(
    "^([0-9]{4}-(0[13-9]|1|02-([01]|2[0-8]))",
    "|([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)"
);
/// The start of a time, after any date. llguidance's format gives every minute a leap second.
const REAL_TIME: &str = r"^([0-9-]{10}[tT])?([0-9]{2}:[0-9]{2}:[0-5]|23:59:60(\.[0-9]+)?[zZ])";
const JSON_POINTER: &str = "(/([^/~]|~[01])*)*";
/// A URI, or a reference with neither a scheme nor a host.
const RELATIVE_URI: &str = concat!(
    "^(/?([a-zA-Z0-9._~!$&'()*+,;=@-]|%[0-9a-fA-F]{2})+(/([a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})*)*|/)?",
    r"(\?([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*)?(#([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*)?$"
);

/// The result has only the keywords of [`ENFORCED`], less `oneOf` and `discriminator`.
pub fn normalised(schema: &Value) -> Result<Value> {
    ensure!(schema.to_string().len() <= MOST_SCHEMA_BYTES, "the schema is over {} KiB", MOST_SCHEMA_BYTES >> 10);
    let mut schema = apart_from(schema, &if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) })?;
    visit(&mut schema, &mut respell)?;
    // Whether branches overlap is judged before any of them is narrowed.
    let unnarrowed = schema.clone();
    let analysis = Analysis::new(&unnarrowed);
    visit(&mut schema, &mut |keywords| one_of::rewrite(keywords, &analysis))?;
    visit(&mut schema, &mut |keywords| numbers::narrow_bounds(keywords).and_then(|()| narrow_format(keywords)))?;
    Ok(schema)
}

/// Says what older drafts and schema generators write in the words of draft 2020-12, and drops what asks for nothing.
fn respell(keywords: &mut Map<String, Value>) -> Result<()> {
    if keywords.get("items").is_some_and(Value::is_array) {
        let tuple = keywords.shift_remove("items").unwrap_or_default();
        ensure!(keywords.insert("prefixItems".into(), tuple).is_none(), "`items` is a list beside `prefixItems`");
        keywords.extend(keywords.get("additionalItems").cloned().map(|rest| ("items".into(), rest)));
    }
    for (flag, bound) in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")] {
        if let Some(&Value::Bool(is_exclusive)) = keywords.get(flag) {
            keywords.shift_remove(flag);
            keywords.extend(keywords.get(bound).filter(|_| is_exclusive).cloned().map(|bound| (flag.into(), bound)));
        }
    }
    // Zod's word for "undefined".
    if let Some(Value::Array(branches)) = keywords.get_mut("anyOf") {
        branches.retain(|branch| *branch != json!({"not": {}}));
    }
    // OpenAPI's way to allow null.
    if keywords.get("nullable") == Some(&Value::Bool(true))
        && let Some(kind) = keywords.get_mut("type").filter(|kind| kind.is_string())
    {
        *kind = json!([kind, "null"]);
    }
    for (keyword, value) in keywords.iter_mut() {
        match keyword.as_str() {
            "uniqueItems" if *value == false => {}
            "propertyNames" if *value == json!({"type": "string"}) => {}
            refused if REFUSED.contains(&refused) => bail!("a grammar cannot hold a value to `{refused}`"),
            "const" => numbers::make_exact(value)?,
            "enum" | "allOf" | "anyOf" | "oneOf" if !value.is_array() => bail!("`{keyword}` must be a list"),
            "enum" => numbers::make_exact(value)?,
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
                let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
                let Some(count) = count else { bail!("`{keyword}` must be a whole number from 0 up") };
                *value = (count as u64).into();
            }
            "pattern" | "format" if !value.is_string() => bail!("`{keyword}` must be a string"),
            _ => {}
        }
    }
    keywords.retain(|keyword, value| match keyword.as_str() {
        "maxLength" | "maxItems" | "maxProperties" => value.as_f64().is_some_and(|most| most <= LONGEST),
        "format" => value.as_str().is_some_and(|format| FORMATS.contains(&format)),
        other => ENFORCED.contains(&other),
    });
    Ok(())
}

/// The formats that JSON Schema defines. Any other, such as `int32` or `path`, is a remark.
#[rustfmt::skip]
const FORMATS: [&str; 19] = [
    "date-time", "time", "date", "duration", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6", "uuid",
    "uri", "iri", "uri-reference", "iri-reference", "uri-template", "json-pointer", "relative-json-pointer", "regex",
];

/// Leaves only formats that llguidance knows, and adds what its expressions for them lack.
fn narrow_format(keywords: &mut Map<String, Value>) -> Result<()> {
    let Some(format) = keywords.get("format").and_then(Value::as_str) else { return Ok(()) };
    let (known, condition) = match format {
        "date" => (Some(format), json!({"pattern": REAL_DATE})),
        "time" => (Some(format), json!({"pattern": REAL_TIME})),
        "date-time" => (Some(format), json!({"allOf": [{"pattern": REAL_DATE}, {"pattern": REAL_TIME}]})),
        "hostname" | "idn-hostname" => (Some("hostname"), json!({"maxLength": 253})),
        "idn-email" => (Some("email"), json!(true)),
        "iri" => (Some("uri"), json!(true)),
        "uri-reference" | "iri-reference" => (None, json!({"anyOf": [{"format": "uri"}, {"pattern": RELATIVE_URI}]})),
        "json-pointer" => (None, json!({"pattern": format!("^{JSON_POINTER}$")})),
        "relative-json-pointer" => (None, json!({"pattern": format!("^(0|[1-9][0-9]*)(#|{JSON_POINTER})$")})),
        "regex" | "uri-template" => bail!("a grammar cannot hold a string to the format `{format}`"),
        _ => return Ok(()),
    };
    match known.map(Value::from) {
        Some(known) => keywords.insert("format".into(), known),
        None => keywords.shift_remove("format"),
    };
    add_condition(keywords, condition);
    Ok(())
}
