//! A grammar can only offer choices, so it holds a value to `oneOf` only where no value fits two of the branches.

use anyhow::{Result, bail};
use serde_json::{Map, Value, json};

use super::cases::{Analysis, Case};
use super::{add_condition, listed};

/// How many levels of objects and arrays are searched for what tells two branches apart.
const MOST_DEPTH: usize = 8;

/// Rewrites the `oneOf` among `keywords` as `anyOf`. They belong to a part of `analysis`'s schema.
pub fn rewrite(keywords: &mut Map<String, Value>, analysis: &Analysis) -> Result<()> {
    let discriminator = keywords.shift_remove("discriminator");
    let Some(branches) = keywords.shift_remove("oneOf") else { return Ok(()) };
    let mut overlapping = overlap(keywords, listed(&branches), analysis)?;
    // OpenAPI's discriminator names the key that tells branches apart. Pydantic does not list that key as
    // required where it has a default.
    if let Some(key) = overlapping.and(discriminator.as_ref()).and_then(|named| named["propertyName"].as_str()) {
        add_condition(keywords, json!({"required": [key]}));
        overlapping = overlap(keywords, listed(&branches), analysis)?;
    }
    if let Some([one, other]) = overlapping {
        bail!("a value may fit both branch {one} and branch {other} of a `oneOf`: tell them apart, or use `anyOf`");
    }
    add_condition(keywords, json!({"anyOf": branches}));
    Ok(())
}

/// Two branches that are not shown to exclude each other, for values that fit the `common` keywords.
fn overlap(common: &Map<String, Value>, branches: &[Value], analysis: &Analysis) -> Result<Option<[usize; 2]>> {
    let common = Value::from(common.clone());
    let cases = branches.iter().map(|branch| analysis.cases(&[&common, branch])).collect::<Result<Vec<_>>>()?;
    for (other, others) in cases.iter().enumerate() {
        for (one, ones) in cases[..other].iter().enumerate() {
            for (first, second) in ones.iter().flat_map(|first| others.iter().map(move |second| (first, second))) {
                if !is_empty(&Case([&first.0[..], &second.0].concat()), analysis, MOST_DEPTH)? {
                    return Ok(Some([one, other]));
                }
            }
        }
    }
    Ok(None)
}

/// True only if no value fits `case`.
fn is_empty<'a>(case: &Case<'a>, analysis: &Analysis<'a>, depth: usize) -> Result<bool> {
    analysis.spend(1)?;
    if let Some(values) = analysis.values(case)? {
        return Ok(values.is_empty());
    }
    let any_is_empty = |parts: &mut dyn Iterator<Item = Vec<&'a Value>>| -> Result<bool> {
        'parts: for schemas in parts.filter(|_| depth > 0) {
            for case in analysis.cases(&schemas)? {
                if !is_empty(&case, analysis, depth - 1)? {
                    continue 'parts;
                }
            }
            return Ok(true);
        }
        Ok(false)
    };
    for kind in case.types() {
        let has_none = match kind {
            "null" | "boolean" => false,
            "object" => any_is_empty(&mut case.strings("required").into_iter().map(|key| case.property(key)))?,
            "array" => {
                let (least, most) = case.counts("Items");
                let mut items = (0..=case.prefix_length()).take(least as usize).map(|index| case.item(index));
                most.is_some_and(|most| most < least) || any_is_empty(&mut items)?
            }
            scalar => !analysis.has_scalar(case, json!({"type": scalar}))?,
        };
        if !has_none {
            return Ok(false);
        }
    }
    Ok(true)
}
