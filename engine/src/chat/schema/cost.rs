//! Refuses, before the first token, a schema that a reply could not follow to its end in good time.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::{Result, ensure};
use llguidance::derivre::RegexBuilder;
use serde_json::{Map, Value};

use super::cases::{Analysis, Case};
use super::numbers::check_divisors;
use super::recursion::check_recursion;

/// The parser weighs every property that may come next, at a cost that grows with their square.
const MOST_OPTIONAL_PROPERTIES: usize = 256;
/// The most properties that may come next, over all alternatives at one place in a value.
const MOST_CHOICES: usize = 1024;

/// In llguidance's units of fuel, of about 100 ns: what building the automata of all a request's patterns may take.
const MOST_PATTERN_FUEL: u64 = 2_000_000;
/// The worst case of the searches for a string that fits several patterns, or a pattern and a length.
const MOST_SEARCH_FUEL: u64 = 200_000_000;

/// Checks the schemas of one request.
#[derive(Default)]
pub struct CostCheck {
    automata: HashMap<String, Automaton>,
    pattern_fuel: u64,
}

/// The size of a pattern's whole automaton.
#[derive(Clone, Copy)]
struct Automaton {
    states: u64,
    fuel: u64,
}

impl CostCheck {
    /// Goes through every place in a value of `schema`, which is normalised, with the cases that may stand there.
    pub fn check(&mut self, schema: &Value) -> Result<()> {
        let analysis = Analysis::new(schema);
        let (mut places, mut seen) = (vec![vec![vec![schema]]], HashSet::new());
        while let Some(alternatives) = places.pop() {
            // Cases that come from the same schemas are one rule of the grammar.
            let mut cases = BTreeMap::new();
            for schemas in alternatives {
                let address = |case: &Case| Vec::from_iter(case.0.iter().map(|&schema| std::ptr::from_ref(schema)));
                cases.extend(analysis.cases(&schemas)?.into_iter().map(|case| (address(&case), case)));
            }
            if !seen.insert(Vec::from_iter(cases.keys().cloned())) {
                continue;
            }
            let (mut choices, mut by_key, mut unnamed) = (0, BTreeMap::<_, Vec<_>>::new(), Vec::new());
            for case in cases.values() {
                if case.has_any(&["enum", "const"]) {
                    let values = analysis.values(case)?.unwrap_or_default();
                    choices += values.iter().filter(|value| value.is_array() || value.is_object()).count();
                    continue;
                }
                let types = case.types();
                if types.contains(&"string") {
                    self.check_string(&case.strings("pattern"), case.counts("Length"))?;
                }
                if types.contains(&"integer") {
                    check_divisors(
                        &Vec::from_iter(case.all("multipleOf").filter_map(Value::as_f64)),
                        !types.contains(&"number"),
                    )?;
                }
                if types.contains(&"array") {
                    choices += 1;
                    unnamed.extend((0..=case.prefix_length()).map(|index| case.item(index)));
                }
                if types.contains(&"object") {
                    let members = |keyword| case.all(keyword).filter_map(Value::as_object);
                    let keys = BTreeSet::from_iter(members("properties").flat_map(Map::keys).map(String::as_str));
                    choices += first_keys(case, &keys)?;
                    keys.into_iter().for_each(|key| by_key.entry(key).or_default().push(case.property(key)));
                    unnamed.push(case.all("additionalProperties").collect());
                    for (pattern, schema) in members("patternProperties").flatten() {
                        self.check_string(&[pattern], (0, None))?;
                        unnamed.push(vec![schema]);
                    }
                }
            }
            ensure!(
                choices <= MOST_CHOICES,
                "its alternatives offer {choices} properties at one place, and the limit is {MOST_CHOICES}"
            );
            places.extend(by_key.into_values().chain([unnamed]));
        }
        check_recursion(schema)
    }

    fn check_string(&mut self, patterns: &[&str], (least, most): (u64, Option<u64>)) -> Result<()> {
        let (mut states, mut fuel_per_state) = (1u64, 0);
        for pattern in patterns {
            let automaton = self.automaton(pattern)?;
            states = states.saturating_mul(automaton.states);
            fuel_per_state += automaton.fuel.div_ceil(automaton.states);
        }
        // A search counts characters up to the least length, and from where the most could cut a match short.
        let lengths = least.saturating_add(most.unwrap_or(1).min(states));
        ensure!(
            states.saturating_mul(fuel_per_state).saturating_mul(lengths) <= MOST_SEARCH_FUEL,
            "the pattern `{}` is too costly beside the string's other limits",
            patterns.join("` with `")
        );
        Ok(())
    }

    /// Visits every state, by one character of each kind that the pattern tells apart.
    fn automaton(&mut self, pattern: &str) -> Result<Automaton> {
        if let Some(&known) = self.automata.get(pattern) {
            return Ok(known);
        }
        let mut builder = RegexBuilder::new();
        let expression = builder.mk_regex_for_serach(&llguidance::regex_to_lark(pattern, "dw"))?;
        let mut regex = builder.into_regex(expression);
        // ASCII, the pattern's own characters, and a letter, a digit, a space and a sign from beyond ASCII.
        let letters = ('\0'..='\x7F').chain(pattern.chars()).chain("é語٣\u{3000}🦀".chars()).map(String::from);
        let kind = |letter: &str| Vec::from_iter(letter.bytes().map(|byte| regex.alpha().map(byte)));
        let letters = BTreeMap::from_iter(letters.map(|letter| (kind(&letter), letter)));
        let mut waiting = vec![regex.initial_state()];
        let (mut seen, mut transitions) = (HashSet::from([waiting[0].as_u32()]), 0);
        while let Some(state) = waiting.pop() {
            for letter in letters.values() {
                let next = regex.transition_bytes(state, letter.as_bytes());
                waiting.extend(seen.insert(next.as_u32()).then_some(next));
                transitions += 1;
            }
            ensure!(
                self.pattern_fuel + regex.cost() + transitions <= MOST_PATTERN_FUEL,
                "the pattern `{pattern}` is too costly: anchor it, and let no counted repetition match a text in many ways"
            );
        }
        let automaton = Automaton { states: seen.len() as u64, fuel: regex.cost() + transitions };
        self.pattern_fuel += automaton.fuel;
        self.automata.insert(pattern.into(), automaton);
        Ok(automaton)
    }
}

/// How many properties the parser weighs at the start of an object that declares `keys`.
fn first_keys(case: &Case, keys: &BTreeSet<&str>) -> Result<usize> {
    let required = BTreeSet::from_iter(case.strings("required"));
    let optional = keys.difference(&required).count();
    ensure!(
        optional <= MOST_OPTIONAL_PROPERTIES,
        "an object has {optional} optional properties, and the limit is {MOST_OPTIONAL_PROPERTIES}"
    );
    let more = case.counts("Properties").0.saturating_sub(required.len() as u64);
    // A grammar cannot tell whether a key has come before.
    ensure!(more <= 1, "`minProperties` may ask for only one property beyond the required ones");
    // For that one, llguidance writes the object once for each optional property.
    Ok(1 + if more == 1 { optional * (optional + 1) / 2 } else { optional })
}
