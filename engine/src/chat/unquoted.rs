//! How a strict tool's arguments are spelled in the XML form, which has no quotes to tell text from other values.

use anyhow::{Result, bail, ensure};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::markup::{PARAMETER_CLOSE, PYTHON_WORDS};
use super::schema::{Analysis, Case, NUMBER_LIMITS, type_of};

/// Keywords that tie an object's properties to each other.
const TIES: [&str; 5] = ["enum", "const", "minProperties", "maxProperties", "patternProperties"];

/// One of a strict tool's parameters.
pub struct Parameter<'a> {
    pub key: &'a str,
    /// Its value must fit them all.
    pub schemas: Vec<&'a Value>,
    pub is_required: bool,
    pub spellings: Unquoted<'a>,
}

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
    pub formats: Vec<&'a str>,
    /// Each must match the whole text.
    pub patterns: Vec<String>,
}

impl<'a> Text<'a> {
    /// `None` if no string fits `case`.
    fn of(case: &Case<'a>, analysis: &Analysis) -> Result<Option<Self>> {
        let (mut patterns, mut conditions) = (Vec::new(), vec![json!({"type": "string"})]);
        for (pattern, is_narrower) in case.strings("pattern").into_iter().map(whole_text_pattern) {
            conditions.extend(is_narrower.then(|| json!({"pattern": format!("^(?:{pattern})$")})));
            patterns.push(pattern);
        }
        let ((least, most), formats) = (case.counts("Length"), case.strings("format"));
        Ok(analysis.has_scalar(case, json!({"allOf": conditions}))?.then_some(Self { least, most, formats, patterns }))
    }
}

/// A schema's pattern may match anywhere, while a grammar's matches the whole text and ignores anchors. So each branch
/// gets any text on a side where it has no anchor. Also says whether that may admit less: an anchor inside a group
/// then holds for the whole branch.
fn whole_text_pattern(pattern: &str) -> (String, bool) {
    let (mut branches, mut is_narrower) = (vec![(String::new(), [false; 2])], false);
    let (mut depth, mut in_class, mut letters) = (0, false, pattern.chars());
    while let Some((letter, (branch, anchors))) = letters.next().zip(branches.last_mut()) {
        let escaped = if letter == '\\' { letters.next() } else { None };
        match (letter, escaped) {
            ('[' | ']', _) => in_class = letter == '[',
            _ if in_class => {}
            ('(', _) => depth += 1,
            (')', _) => depth -= 1,
            ('|', _) if depth == 0 => {
                branches.push(Default::default());
                continue;
            }
            ('^' | '$', _) | (_, Some('A' | 'z')) => {
                anchors[usize::from(letter == '$' || escaped == Some('z'))] = true;
                is_narrower |= depth > 0;
            }
            _ => {}
        }
        branch.extend([letter].into_iter().chain(escaped));
    }
    let padded = branches.into_iter().map(|(branch, anchors)| {
        let [before, after] = anchors.map(|is_anchored| if is_anchored { "" } else { "(?s:.*)" });
        format!("{before}{branch}{after}")
    });
    (Vec::from_iter(padded).join("|"), is_narrower)
}

impl<'a> Unquoted<'a> {
    fn of(schemas: &[&'a Value], analysis: &Analysis<'a>) -> Result<Self> {
        let (mut unquoted, mut free_numbers) = (Self::default(), Vec::new());
        for case in analysis.cases(schemas)? {
            let kinds = unquoted.add(&case, analysis)?;
            free_numbers.extend(kinds.iter().copied().filter(|_| !case.has_any(&NUMBER_LIMITS)));
            unquoted.kinds.extend(kinds);
        }
        if !unquoted.texts.is_empty() {
            unquoted.kinds.retain(|kind| ["array", "object"].contains(kind) || free_numbers.contains(kind));
        }
        unquoted.kinds.sort_unstable();
        unquoted.kinds.dedup();
        unquoted.words.retain(|(spelling, _)| !spelling.contains(PARAMETER_CLOSE));
        unquoted.words.sort_by_key(|(_, value)| !value.is_string());
        Ok(unquoted)
    }

    /// Adds the words and texts of `case`, and returns its other types.
    fn add(&mut self, case: &Case<'a>, analysis: &Analysis<'a>) -> Result<Vec<&'a str>> {
        if let Some(values) = analysis.values(case)? {
            let (structures, scalars): (Vec<_>, Vec<_>) =
                values.into_iter().partition(|value| value.is_array() || value.is_object());
            scalars.into_iter().for_each(|value| self.add_word(value));
            return Ok(structures.into_iter().map(type_of).collect());
        }
        let mut others = Vec::new();
        for kind in if case.has_any(&["type"]) { case.types() } else { vec!["string", "array", "object"] } {
            match kind {
                "string" => self.texts.extend(Text::of(case, analysis)?),
                "null" => self.add_word(&Value::Null),
                "boolean" => [true, false].into_iter().for_each(|truth| self.add_word(&truth.into())),
                _ => others.push(kind),
            }
        }
        Ok(others)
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

    /// Whether a spelling that the grammar admitted is an array or an object.
    pub fn is_structure(&self, text: &str) -> bool {
        self.openers().any(|sign| text.trim_start().starts_with(sign))
    }

    /// The JSON of a spelling that the grammar admitted.
    pub fn read(&self, text: &str) -> Option<String> {
        if let Some((_, value)) = self.words.iter().find(|(spelling, _)| spelling == text) {
            return Some(value.to_string());
        }
        let json = serde_json::from_str::<&RawValue>(text).ok().map(RawValue::get);
        let is_number = json.is_some_and(|json| {
            let kind = if json.contains(['.', 'e', 'E']) { "number" } else { "integer" };
            json.starts_with(|first: char| first == '-' || first.is_ascii_digit()) && self.kinds.contains(&kind)
        });
        let is_json = self.texts.is_empty() || self.is_structure(text) || is_number;
        if is_json { json.map(String::from) } else { Some(Value::from(text).to_string()) }
    }
}

/// `root` is the tool's normalised schema.
pub fn parameters(root: &Value) -> Result<Vec<Parameter<'_>>> {
    let analysis = Analysis::new(root);
    let [top] = &analysis.cases(&[root])?[..] else {
        bail!("this model's XML calls allow no `anyOf` or `oneOf` at the top of the schema");
    };
    if let Some(keyword) = TIES.into_iter().find(|keyword| top.has_any(&[keyword])) {
        bail!("this model's XML calls allow no `{keyword}` at the top of the schema");
    }
    ensure!(top.types().contains(&"object"), "no object fits it");
    ensure!(
        top.has_any(&["properties"]) || !top.all("additionalProperties").any(Value::is_object),
        "this model's XML calls need their parameters declared in `properties`"
    );
    let (required, mut parameters) = (top.strings("required"), Vec::<Parameter>::new());
    for key in top.all("properties").filter_map(Value::as_object).flat_map(|declared| declared.keys()) {
        ensure!(!key.contains('>') && key.trim() == key, "`{key}` cannot name a parameter in this model's XML calls");
        analysis.spend(parameters.len())?;
        if parameters.iter().all(|known| known.key != key) {
            let (schemas, is_required) = (top.property(key), required.contains(&key.as_str()));
            parameters.push(Parameter { key, spellings: Unquoted::of(&schemas, &analysis)?, schemas, is_required });
        }
    }
    if let Some(key) = required.iter().find(|&&key| parameters.iter().all(|parameter| parameter.key != key)) {
        bail!("`{key}` is required, but is not among the properties");
    }
    Ok(parameters)
}
