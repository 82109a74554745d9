//! Takes a schema's references and choices apart, into cases that each have plain keywords only.

use std::cell::Cell;
use std::slice;

use anyhow::{Context, Result};
use llguidance::api::ParserLimits;
use llguidance::{GrammarBuilder, JsonCompileOptions};
use serde_json::{Map, Value, json};

use super::numbers::narrow_bounds;
use super::{is_among, listed, target};

/// Bounds the work that one schema's alternatives can cause. A step is about one comparison.
const MOST_STEPS: usize = 4 << 20;
/// What it costs to have llguidance compile a scalar's schema.
const COMPILE_STEPS: usize = 512;

const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
const COMBINERS: [&str; 5] = ["$ref", "$defs", "allOf", "anyOf", "oneOf"];
pub const NUMBER_LIMITS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
pub const STRING_LIMITS: [&str; 4] = ["minLength", "maxLength", "pattern", "format"];

/// Schemas that a value must all fit. What they refer to or choose among is already here, so only their other keywords count.
#[derive(Clone, Default)]
pub struct Case<'a>(pub Vec<&'a Value>);

/// Answers questions about the parts of one schema, and fails once they have taken too long.
pub struct Analysis<'a> {
    root: &'a Value,
    steps_left: Cell<usize>,
}

impl<'a> Analysis<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, steps_left: Cell::new(MOST_STEPS) }
    }

    pub fn spend(&self, steps: usize) -> Result<()> {
        let left = self.steps_left.get().checked_sub(steps);
        self.steps_left.set(left.context("it has too many alternatives, or is defined by nothing but itself")?);
        Ok(())
    }

    /// The ways to fit all of `schemas`. `oneOf` counts as `anyOf` here.
    pub fn cases(&self, schemas: &[&'a Value]) -> Result<Vec<Case<'a>>> {
        // A case so far, and the lists from each of which it must still take one schema.
        let mut open = vec![(Case::default(), Vec::from_iter(schemas.iter().copied().map(slice::from_ref)))];
        let mut cases = Vec::new();
        while let Some((case, mut choices)) = open.pop() {
            let Some(options) = choices.pop() else {
                cases.push(case);
                continue;
            };
            for option in options.iter().rev().filter(|&option| option != false) {
                self.spend(8 + case.0.len() + choices.len())?;
                let (mut case, mut choices) = (case.clone(), choices.clone());
                let mut keywords = option.as_object().into_iter().flat_map(Map::keys);
                case.0.extend(keywords.any(|keyword| !COMBINERS.contains(&keyword.as_str())).then_some(option));
                let all = option["allOf"].as_array().into_iter().flatten().chain(target(option, self.root));
                choices.extend(all.map(slice::from_ref));
                choices.extend(["anyOf", "oneOf"].iter().filter_map(|&keyword| Some(&option[keyword].as_array()?[..])));
                open.push((case, choices));
            }
        }
        Ok(cases)
    }

    /// The values that fit `case`, if it lists them. Of a listed array or object, only the type is checked.
    pub fn values(&self, case: &Case<'a>) -> Result<Option<Vec<&'a Value>>> {
        let mut lists = case.all("const").map(slice::from_ref).chain(case.all("enum").map(listed));
        let Some(first) = lists.next() else { return Ok(None) };
        let (others, types, mut values) = (Vec::from_iter(lists), case.types(), Vec::new());
        for value in first {
            self.spend(1 + others.iter().map(|list| list.len()).sum::<usize>())?;
            let is_listed = is_among(value, &types) && others.iter().all(|list| list.contains(value));
            let is_limited =
                value.is_string() && case.has_any(&STRING_LIMITS) || value.is_number() && case.has_any(&NUMBER_LIMITS);
            if is_listed && (!is_limited || self.has_scalar(case, json!({"const": value}))?) {
                values.push(value);
            }
        }
        Ok(Some(values))
    }

    /// Whether any string or number that fits `kind`, a schema, is within the limits of `case`.
    pub fn has_scalar(&self, case: &Case, kind: Value) -> Result<bool> {
        self.spend(COMPILE_STEPS)?;
        let mut conditions = vec![kind];
        for keyword in NUMBER_LIMITS.into_iter().chain(STRING_LIMITS) {
            for limit in case.all(keyword) {
                let mut condition = Map::from_iter([(keyword.into(), limit.clone())]);
                narrow_bounds(&mut condition)?;
                conditions.push(condition.into());
            }
        }
        let schema = json!({"allOf": conditions});
        match JsonCompileOptions::default().json_to_llg(GrammarBuilder::new(None, ParserLimits::default()), schema) {
            Err(error) if error.to_string().starts_with("Unsatisfiable") => Ok(false),
            compiled => compiled.map(|_| true),
        }
    }
}

impl<'a> Case<'a> {
    /// Every value that `keyword` has.
    pub fn all(&self, keyword: &str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter_map(move |schema| schema.get(keyword))
    }

    pub fn strings(&self, keyword: &str) -> Vec<&'a str> {
        self.all(keyword).flat_map(listed).filter_map(Value::as_str).collect()
    }

    pub fn has_any(&self, keywords: &[&str]) -> bool {
        keywords.iter().any(|keyword| self.all(keyword).next().is_some())
    }

    /// `integer` is among them wherever `number` is.
    pub fn types(&self) -> Vec<&'static str> {
        let allows =
            |kinds, kind| listed(kinds).iter().any(|named| named == kind || named == "number" && kind == "integer");
        TYPES.into_iter().filter(|&kind| self.all("type").all(|kinds| allows(kinds, kind))).collect()
    }

    /// The least and the most of `Length`, `Items` or `Properties`.
    pub fn counts(&self, of: &str) -> (u64, Option<u64>) {
        let least = self.all(&format!("min{of}")).filter_map(Value::as_u64).max();
        (least.unwrap_or(0), self.all(&format!("max{of}")).filter_map(Value::as_u64).min())
    }

    /// Schemas that the property `key` must fit. Those of `patternProperties` are left out.
    pub fn property(&self, key: &str) -> Vec<&'a Value> {
        let undeclared =
            |schema: &'a Value| schema.get("additionalProperties").filter(|_| schema["patternProperties"].is_null());
        self.0.iter().filter_map(|schema| schema["properties"].get(key).or(undeclared(schema))).collect()
    }

    /// The schemas that an array's item must fit.
    pub fn item(&self, index: usize) -> Vec<&'a Value> {
        self.0.iter().filter_map(|schema| schema["prefixItems"].get(index).or(schema.get("items"))).collect()
    }

    /// How many of an array's first items have schemas of their own.
    pub fn prefix_length(&self) -> usize {
        self.all("prefixItems").map(|items| listed(items).len()).max().unwrap_or(0)
    }
}
