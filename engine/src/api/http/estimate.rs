//! Estimates from above what preparing a request will take, in one pass over its JSON that builds nothing.
//!
//! The parsed form of small objects is 60 times their text, and a chat's parts are copied on their way to the template.

use std::fmt;
use std::sync::Arc;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::grammar_size::{GrammarSize, Schemas};
use crate::api::shedding::has_images;

/// What a `serde_json::Value` takes in a list that has just doubled.
const VALUE_BYTES: usize = 160;
/// What a key takes beside its value: its text's allocation, its hash and its index.
const KEY_BYTES: usize = 130;
/// What the first allocation of a list or an object takes.
const CONTAINER_BYTES: usize = 300;
/// The bytes by which a template may indent a value, for each level of nesting.
const INDENT_BYTES: usize = 8;
/// The most copies of a value at once. Token ids and positions have only one.
const VALUE_COPIES: usize = 6;
/// The copies of the tools that stay with a job, to parse its calls.
const KEPT_TOOL_COPIES: usize = 2;
/// The most copies of a text at once, from the body to the rendered prompt.
const TEXT_COPIES: usize = 12;
/// The tokenizer's tables for each byte of a run with no word break, and the longest such run.
const MERGE_BYTES: usize = 96;
const LONGEST_RUN_BYTES: usize = 256 << 10;
/// What stop strings, biases, the names of ignored fields and the job itself take.
const JOB_BYTES: usize = 64 << 10;
/// No request may take in this much stored JSON, so the count ends here.
const MOST_STORED_BYTES: usize = 32 << 20;

/// Where a protocol's bodies hold the parts that take the most memory. The names are those of top-level fields.
pub struct BodyShape {
    /// Lists of token ids or positions.
    pub numbers: &'static [&'static str],
    pub messages: &'static str,
    pub tools: &'static str,
    /// The protocol's own field for the format of the reply, and all that may hold one.
    pub format: &'static str,
    pub formats: &'static [&'static str],
    /// The JSON that the server has stored under an id, which a body may name in its place.
    pub stored: fn(&str) -> Option<Arc<str>>,
    /// The schemas in a body that has not been checked, or `None` if it needs no grammar.
    pub schemas: fn(&Value) -> Option<Schemas<'_>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    /// The most bytes in use while the request is prepared.
    pub peak: usize,
    /// What stays of `peak` until its job has ended, but for the prompt's tokens.
    pub kept: usize,
    /// Whether the request has tools or a format for the reply, and so may need a grammar, which is not counted at first.
    pub has_schemas: bool,
    /// Whether the request does need a grammar.
    pub guided: bool,
    /// Whether it may take seconds to decode images.
    pub has_images: bool,
}

impl Estimate {
    /// What it takes to make an estimate: the body in one piece, and the parser's copies of a string and of a string within it.
    pub fn of_estimating(body_bytes: usize) -> Self {
        Self::of_bytes(5 * body_bytes)
    }

    pub fn of_bytes(peak: usize) -> Self {
        Self { peak, kept: 0, has_schemas: false, guided: false, has_images: false }
    }

    /// Broken JSON counts as far as the parser will get, which then reports it.
    pub fn of(json: &[u8], shape: &BodyShape) -> Self {
        let mut tally = Tally::default();
        Walk { tally: &mut tally, shape, part: Part::Top, depth: 0 }.over(json);
        let Tally { values, schemas, stored } = tally;
        let length = json.len() + stored;
        let text = TEXT_COPIES * length + MERGE_BYTES * length.min(LONGEST_RUN_BYTES);
        let (peak, kept) = (JOB_BYTES + values + text, JOB_BYTES + KEPT_TOOL_COPIES * schemas);
        Self { peak, kept, has_schemas: schemas > 0, guided: false, has_images: has_images(json) }
    }

    pub fn with_grammar(self, grammar: &GrammarSize) -> Self {
        Self { peak: self.peak.saturating_add(grammar.peak), kept: self.kept + grammar.kept, guided: true, ..self }
    }
}

#[derive(Default)]
struct Tally {
    /// Bytes of all copies of all values, without their texts.
    values: usize,
    /// Bytes of one copy of the tools and the reply's format, with their texts.
    schemas: usize,
    /// Bytes of the stored JSON that the body names.
    stored: usize,
}

/// Where in the request a value lies.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Top,
    /// Token ids or positions.
    Numbers,
    /// Tools, or the reply's format.
    Schemas,
    Messages,
    /// An earlier call's arguments, which may be a string that is parsed in its turn.
    Arguments,
    /// An id, under which JSON may be stored.
    Id,
    /// Messages in stored JSON, whose ids stand for nothing more.
    Stored,
    Other,
}

struct Walk<'a> {
    tally: &'a mut Tally,
    shape: &'a BodyShape,
    part: Part,
    depth: usize,
}

impl Walk<'_> {
    fn over(self, json: &[u8]) {
        let _ = self.deserialize(&mut serde_json::Deserializer::from_slice(json));
    }

    fn add(&mut self, bytes: usize, text_bytes: usize) {
        self.tally.values += bytes * if self.part == Part::Numbers { 1 } else { VALUE_COPIES };
        if self.part == Part::Schemas {
            self.tally.schemas += bytes + text_bytes;
        }
    }

    fn child(&mut self, part: Part) -> Walk<'_> {
        Walk { tally: self.tally, shape: self.shape, part, depth: self.depth + 1 }
    }
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(mut self, parser: D) -> Result<(), D::Error> {
        self.add(VALUE_BYTES + INDENT_BYTES * self.depth, 0);
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E: Error>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E: Error>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: Error>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E: Error>(mut self, text: &str) -> Result<(), E> {
        self.add(0, text.len());
        if self.part == Part::Arguments {
            self.child(Part::Other).over(text.as_bytes());
        }
        if self.part == Part::Id
            && self.tally.stored < MOST_STORED_BYTES
            && let Some(json) = (self.shape.stored)(text)
        {
            self.tally.stored += json.len();
            self.child(Part::Stored).over(json.as_bytes());
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        self.add(CONTAINER_BYTES, 0);
        while items.next_element_seed(self.child(self.part))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<(), A::Error> {
        self.add(CONTAINER_BYTES, 0);
        while let Some(name) = entries.next_key::<String>()? {
            self.add(KEY_BYTES, name.len());
            let part = match (self.part, name.as_str()) {
                (Part::Top, name) if self.shape.numbers.contains(&name) => Part::Numbers,
                (Part::Top, name) if name == self.shape.tools || self.shape.formats.contains(&name) => Part::Schemas,
                (Part::Top, name) if name == self.shape.messages => Part::Messages,
                (Part::Messages | Part::Stored, "arguments") => Part::Arguments,
                (Part::Top, "previous_response_id") | (Part::Messages, "id") => Part::Id,
                (Part::Top | Part::Arguments, _) => Part::Other,
                (part, _) => part,
            };
            entries.next_value_seed(self.child(part))?;
        }
        Ok(())
    }
}
