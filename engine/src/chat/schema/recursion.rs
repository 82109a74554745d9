//! Refuses a schema with a part that only an endlessly nested value fits. A reply that entered it could never end.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use regex::Regex;
use serde_json::{Map, Value, json};

use super::cases::{Analysis, Case, NUMBER_LIMITS, STRING_LIMITS};

/// One way to fill a place in a value: the indexes of the inner places that must then be filled.
type Way = Vec<usize>;

/// `schema` is normalised.
pub fn check_recursion(schema: &Value) -> Result<()> {
    // Only references can form a cycle, and in a normalised schema they all lead into `$defs`.
    if schema["$defs"].as_object().is_none_or(Map::is_empty) {
        return Ok(());
    }
    let mut places = Places {
        analysis: Analysis::new(schema),
        schemas: Vec::new(),
        indexes: HashMap::new(),
        patterns: HashMap::new(),
    };
    places.index(vec![schema]);
    let mut ways = Vec::new();
    while let Some(schemas) = places.schemas.get(ways.len()).cloned() {
        ways.push(places.ways(&schemas)?);
    }
    // The grammar leaves out the places that nothing fits, but offers those that only an endless value does.
    ensure!(
        fillable(&ways, false, &places.analysis)? == fillable(&ways, true, &places.analysis)?,
        "it requires endless recursion: let a property be left out or null, or a list be empty"
    );
    Ok(())
}

/// Whether each place can be filled: by a finite value or, if `endlessly`, by an infinite one too.
fn fillable(ways: &[Vec<Way>], endlessly: bool, analysis: &Analysis) -> Result<Vec<bool>> {
    let (mut fillable, mut has_changed) = (vec![endlessly; ways.len()], true);
    while std::mem::take(&mut has_changed) {
        analysis.spend(ways.len())?;
        // Inner places mostly come later, so going backwards settles most of them in one round.
        for (place, ways) in ways.iter().enumerate().rev() {
            let now = ways.iter().any(|way| way.iter().all(|&inner| fillable[inner]));
            has_changed |= std::mem::replace(&mut fillable[place], now) != now;
        }
    }
    Ok(fillable)
}

/// The places that a value can have, each known by the schemas that must all hold there.
struct Places<'a> {
    analysis: Analysis<'a>,
    schemas: Vec<Vec<&'a Value>>,
    /// The index of each place, by the addresses of its schemas.
    indexes: HashMap<Vec<*const Value>, usize>,
    /// The keys of `patternProperties` that have been compiled.
    patterns: HashMap<&'a str, Option<Regex>>,
}

impl<'a> Places<'a> {
    fn index(&mut self, mut schemas: Vec<&'a Value>) -> usize {
        schemas.sort_by_key(|&schema| std::ptr::from_ref(schema));
        schemas.dedup_by_key(|schema| std::ptr::from_ref(*schema));
        let addresses = schemas.iter().map(|&schema| std::ptr::from_ref(schema)).collect();
        *self.indexes.entry(addresses).or_insert_with(|| {
            self.schemas.push(schemas);
            self.schemas.len() - 1
        })
    }

    /// The ways to fill the place of `schemas`. Its inner places get their indexes, the optional ones too.
    fn ways(&mut self, schemas: &[&'a Value]) -> Result<Vec<Way>> {
        let (mut ways, mut scalars) = (Vec::new(), Vec::new());
        for case in self.analysis.cases(schemas)? {
            if let Some(values) = self.analysis.values(&case)? {
                ways.extend(values.first().map(|_| Way::new()));
                continue;
            }
            for kind in case.types() {
                match kind {
                    "array" => ways.push(self.array_way(&case)),
                    "object" => ways.extend(self.object_ways(&case)),
                    scalar => scalars.push((case.clone(), scalar)),
                }
            }
        }
        // Asking whether a scalar's limits leave any value is costly, and matters only beside a way that nests.
        let nests = ways.iter().any(|way| !way.is_empty());
        for (case, kind) in scalars {
            let is_limited = case.has_any(&NUMBER_LIMITS) || case.has_any(&STRING_LIMITS);
            if !(nests && is_limited) || self.analysis.has_scalar(&case, json!({"type": kind}))? {
                ways.push(Way::new());
                break;
            }
        }
        Ok(ways)
    }

    fn array_way(&mut self, case: &Case<'a>) -> Way {
        let (least, most) = case.counts("Items");
        let possible = (0..=case.prefix_length()).take(most.map_or(usize::MAX, |most| most as usize));
        let mut items = Way::from_iter(possible.map(|index| self.index(case.item(index))));
        items.truncate(least as usize);
        items
    }

    fn object_ways(&mut self, case: &Case<'a>) -> Vec<Way> {
        let members = |keyword| case.all(keyword).filter_map(Value::as_object).flatten();
        let keys = case.strings("required");
        let required = Way::from_iter(keys.iter().map(|key| {
            let schemas = self.property(case, key);
            self.index(schemas)
        }));
        let declared = members("properties").filter(|(key, _)| !keys.contains(&key.as_str()));
        let others = members("patternProperties").map(|(_, schema)| vec![schema]);
        let optional = Vec::from_iter(declared.map(|(key, _)| self.property(case, key))).into_iter().chain(others);
        let optional = optional.chain([case.all("additionalProperties").collect()]);
        let optional = Vec::from_iter(optional.map(|schemas| self.index(schemas)));
        if case.counts("Properties").0 <= required.len() as u64 {
            return vec![required];
        }
        optional.into_iter().map(|more| [&required[..], &[more]].concat()).collect()
    }

    /// All schemas that the property `key` must fit, those of `patternProperties` too.
    fn property(&mut self, case: &Case<'a>, key: &str) -> Vec<&'a Value> {
        let mut schemas = Vec::new();
        for &schema in &case.0 {
            let patterns = schema["patternProperties"].as_object().into_iter().flatten();
            let matching = patterns.filter(|(pattern, _)| {
                let regex = self.patterns.entry(pattern).or_insert_with(|| Regex::new(pattern).ok());
                regex.as_ref().is_some_and(|regex| regex.is_match(key))
            });
            let named = Vec::from_iter(matching.map(|(_, inner)| inner).chain(schema["properties"].get(key)));
            schemas.extend(schema.get("additionalProperties").filter(|_| named.is_empty()));
            schemas.extend(named);
        }
        schemas
    }
}
