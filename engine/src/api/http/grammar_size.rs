//! Estimates from above what compiling a request's schemas will take.
//!
//! That follows not their text but what they expand to: ten choices of two that must all hold are 1,024 alternatives.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

// Peaks of llguidance's compiler, as measured, with a third to spare.
/// What any grammar takes.
const BASE_BYTES: f64 = 2e6;
/// What each schema within a schema takes.
const NODE_BYTES: f64 = 6e3;
/// What is added by a property that may be left out, a pattern, a bound on a number, or a bit of a list's length bound.
const CHOICE_BYTES: f64 = 14e3;
/// What each value of an `enum` takes.
const ENTRY_BYTES: f64 = 1e3;
/// What it takes to spell each byte of a name or a value.
const LETTER_BYTES: f64 = 32.0;
/// What the trial of a pattern's automaton takes. It is built and dropped for one pattern at a time.
const TRIAL_BYTES: usize = 20 << 20;

/// References are followed no deeper, so that a long chain of them cannot overflow the stack.
const MOST_DEPTH: usize = 128;

pub struct GrammarSize {
    /// The most bytes in use while it is compiled.
    pub peak: usize,
    /// What stays of `peak` with the job.
    pub kept: usize,
    /// Whether the tools have a larger part in it than the reply's format.
    pub is_mostly_tools: bool,
}

/// What a request's grammar is made from.
pub struct Schemas<'a> {
    /// Each place where the schema of the reply's content may stand.
    pub formats: Vec<&'a Value>,
    /// The parameters of each strict tool.
    pub strict_parameters: Vec<&'a Value>,
    /// How many tools there are, strict or not.
    pub tools: usize,
}

pub fn of(Schemas { formats, strict_parameters, tools }: Schemas) -> GrammarSize {
    let mut has_pattern = false;
    let mut bytes = |root| {
        let mut sizer = Sizer { root, referred: HashMap::new(), has_pattern: false };
        let size = sizer.size(root, false, 0);
        has_pattern |= sizer.has_pattern;
        size.bytes
    };
    let in_format: f64 = formats.into_iter().map(&mut bytes).sum();
    let in_tools = strict_parameters.into_iter().map(bytes).sum::<f64>() + NODE_BYTES * tools as f64;
    let bytes = (BASE_BYTES + in_format + in_tools) as usize;
    GrammarSize {
        peak: bytes.saturating_add(if has_pattern { TRIAL_BYTES } else { 0 }),
        kept: bytes / 2,
        is_mostly_tools: in_tools > in_format,
    }
}

/// The size of a schema's grammar. It is in floats, since products of choices outgrow any integer.
#[derive(Clone, Copy)]
struct Size {
    bytes: f64,
    /// The most alternatives for any one value within it.
    width: f64,
}

impl Size {
    const LEAF: Self = Self { bytes: NODE_BYTES, width: 1.0 };

    fn or(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, width: self.width + other.width }
    }

    /// Each alternative of one is joined with each of the other.
    fn and(self, other: Self) -> Self {
        Self { bytes: self.bytes * other.width + other.bytes * self.width, width: self.width * other.width }
    }
}

struct Sizer<'a> {
    root: &'a Value,
    /// What each reference stands for when it is written out.
    referred: HashMap<&'a str, Size>,
    has_pattern: bool,
}

impl<'a> Sizer<'a> {
    /// A reference is a single rule, unless it is `joined` with something, and so written out.
    fn size(&mut self, schema: &'a Value, joined: bool, depth: usize) -> Size {
        let Some(keywords) = schema.as_object().filter(|_| depth < MOST_DEPTH) else { return Size::LEAF };
        let list = |name| keywords.get(name).and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        let members = |name| keywords.get(name).and_then(Value::as_object).into_iter().flatten();

        self.has_pattern |= keywords.contains_key("pattern") || keywords.contains_key("patternProperties");
        let required: HashSet<_> = list("required").iter().filter_map(Value::as_str).collect();
        let mut own = Size { bytes: 0.0, width: 1.0 };
        for (name, _) in members("properties").chain(members("patternProperties")) {
            own.bytes += LETTER_BYTES * name.len() as f64 + if required.contains(&**name) { 0.0 } else { CHOICE_BYTES };
        }
        for value in list("enum").iter().chain(keywords.get("const")) {
            own.bytes += ENTRY_BYTES + LETTER_BYTES * value.to_string().len() as f64;
        }
        let bounds = ["pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
        own.bytes += CHOICE_BYTES * bounds.into_iter().filter(|&name| keywords.contains_key(name)).count() as f64;
        let lengths = ["minItems", "maxItems"].into_iter().filter_map(|name| keywords.get(name)?.as_f64());
        own.bytes += CHOICE_BYTES * lengths.map(|length| length.max(1.0).log2()).sum::<f64>();
        let properties = members("properties").chain(members("patternProperties")).map(|(_, child)| child);
        let others = ["items", "additionalProperties"].into_iter().filter_map(|name| keywords.get(name));
        for child in properties.chain(others.filter(|child| child.is_object())).chain(list("prefixItems")) {
            let child = self.size(child, false, depth + 1);
            own = Size { bytes: own.bytes + child.bytes, width: own.width.max(child.width) };
        }

        let choices = ["anyOf", "oneOf"].map(list).into_iter().filter(|branches| !branches.is_empty());
        let reference = keywords.get("$ref").and_then(Value::as_str);
        let parts =
            usize::from(own.bytes > 0.0) + list("allOf").len() + choices.clone().count() + reference.iter().len();
        let joined = joined || parts > 1;
        let mut all = own;
        for part in list("allOf") {
            all = all.and(self.size(part, joined, depth + 1));
        }
        for branches in choices {
            let sizes = branches.iter().map(|branch| self.size(branch, joined, depth + 1));
            all = all.and(sizes.reduce(Size::or).unwrap_or(Size::LEAF));
        }
        if let Some(reference) = reference.filter(|_| joined) {
            all = all.and(self.written_out(reference, depth + 1));
        }
        let definitions = members("$defs").chain(members("definitions"));
        let defined: f64 = definitions.map(|(_, definition)| self.size(definition, false, depth + 1).bytes).sum();
        // Capped, since infinity times the zero of an empty part is no number.
        Size { bytes: (all.bytes + NODE_BYTES + defined).min(1e18), width: all.width.min(1e18) }
    }

    fn written_out(&mut self, reference: &'a str, depth: usize) -> Size {
        if let Some(&size) = self.referred.get(reference) {
            return size;
        }
        // This stands while the target is being measured, which ends a cycle.
        self.referred.insert(reference, Size::LEAF);
        let target = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
        let size = target.map_or(Size::LEAF, |target| self.size(target, true, depth));
        self.referred.insert(reference, size);
        size
    }
}
