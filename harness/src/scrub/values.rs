//! Removes known secrets and folder names from text, in any spelling.
//!
//! How widely a secret is sought depends on what else it could be. A distinctive one goes wherever it stands. A word
//! goes where it stands whole. A very short or a common one goes only after its flag or name, since removing every
//! `1` or `model` would ruin the records, and show what the key was.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use base64::Engine;
use regex::{Regex, RegexBuilder};

use super::labels::is_distinctive;
use super::rules::{PART, Private, SLASH, compile};
use super::spelling::{any_of, is_in_word, starts_word};

/// Words of a benchmark's own records and logs, and the stand-ins that people type when a server wants no key.
const COMMON_WORDS: &str = "address agent auto basic batch bearer bench boot cache cached chat chunk clients completed \
    context cuda decode default device dummy email empty engine error false health host http https int8 kernel layout \
    length listening llama llama.cpp local localhost memory model models none null ollama parity password path port prompt \
    quick ready secret serial serve server settings stop strata strata-bench test threads token tokens true user version vllm";

/// Folders that every machine has, and parts of routes and units such as `/v1/models` and `tok/s`.
const COMMON_FOLDERS: &str = "api bench bin build cache chat completions config data debug engine gguf health home \
    include lib llama.cpp local log logs mnt model models opt props release results scripts serve share src strata suites \
    target tmp tok tokens tools users usr var";

/// Servers' errors and long lines are cut at no fewer bytes than this, perhaps in the middle of a secret.
const SHORTEST_CUT_TEXT: usize = 200;
/// The start of a secret that is left at such a cut is removed from this length on.
const SHORTEST_STUB: usize = 6;

/// Values of one kind, and the flags or names that they were given under.
#[derive(Clone, Debug, Default)]
pub struct Labelled {
    pub values: BTreeSet<String>,
    pub labels: BTreeSet<String>,
}

#[derive(Clone, Debug)]
pub struct Values {
    distinctive: Regex,
    /// The values of `distinctive`, as they are.
    literals: Vec<String>,
    words: Regex,
    folders: Regex,
    in_place: [InPlace; 2],
}

/// Finds values by the label before them.
#[derive(Clone, Debug)]
struct InPlace {
    known: Labelled,
    private: Private,
    /// The label and what separates it from its values.
    label: Regex,
    /// One value at the start of a text, with any separator before it.
    value: Regex,
}

fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed.eq_ignore_ascii_case(word))
}

fn build(pattern: &str) -> Result<Regex> {
    let built = RegexBuilder::new(pattern).size_limit(256 << 20).build();
    // The library's error would quote the pattern, and with it the secrets.
    built.ok().context("the command, its variables and its configuration hold too many secrets and paths to search for")
}

impl Values {
    /// `public` holds, in lower case, the names that the records must keep, such as those of the arms.
    pub fn new(keys: Labelled, folders: Labelled, public: &BTreeSet<String>) -> Result<Self> {
        let is_public = |word: &str| public.contains(&word.to_lowercase());
        let (mut literals, mut words): (Vec<String>, Vec<String>) =
            keys.values.iter().cloned().partition(|key| is_distinctive(key));
        let short_keys = Labelled { values: words.iter().cloned().collect(), ..keys };
        // HTTP's basic authentication sends `user:password` in base64.
        let encoded = keys.values.iter().map(|key| base64::engine::general_purpose::STANDARD_NO_PAD.encode(key));
        literals.extend(encoded.filter(|encoded| encoded.len() >= 12));
        words.retain(|word| match word.parse::<u64>() {
            Ok(number) => word.len() >= 6 && number % 1000 != 0 && number % 1024 != 0,
            Err(_) => word.chars().count() >= 4 && !is_among(COMMON_WORDS, word) && !is_public(word),
        });
        let is_private = |name: &&String| {
            let is_telling = name.chars().count() >= 3 && name.contains(char::is_alphabetic);
            is_telling && !is_among(COMMON_FOLDERS, name) && !is_public(name)
        };
        let names: Vec<String> = folders.values.iter().filter(is_private).cloned().collect();
        let folders = Labelled { values: names.iter().cloned().collect(), ..folders };
        Ok(Self {
            distinctive: build(&any_of(&literals))?,
            words: build(&any_of(&words))?,
            folders: build(&any_of(&names))?,
            in_place: [InPlace::new(short_keys, Private::Key)?, InPlace::new(folders, Private::Path)?],
            literals,
        })
    }

    /// What `text` is, if it is a whole value that was given under this label.
    pub fn marked_by(&self, label: &str, text: &str) -> Option<Private> {
        let is_known = |kind: &&InPlace| kind.known.labels.contains(label) && kind.known.values.contains(text);
        self.in_place.iter().find(is_known).map(|kind| kind.private)
    }

    /// Removes only what cannot be a word of the records' own.
    pub fn without_distinctive(&self, text: &str) -> String {
        let kept = self.stub_start(text).unwrap_or(text.len());
        let key = Private::Key.placeholder();
        let whole = self.distinctive.find_iter(text).map(|found| found.range());
        let mut places: Vec<Range<usize>> = whole.take_while(|place| place.start < kept).collect();
        let stub = places.last().map_or(kept, |last| last.end.max(kept))..text.len();
        places.extend((!stub.is_empty()).then_some(stub));
        replaced(text, places, key)
    }

    pub fn without_any(&self, text: &str) -> String {
        let [keys, folders] = &self.in_place;
        let text = keys.apply(&self.without_distinctive(text));
        let text = replaced(&text, places(&self.words, &text, is_whole_word), Private::Key.placeholder());
        let in_paths = places(&self.folders, &text, is_in_path);
        folders.apply(&if in_paths.is_empty() {
            text
        } else {
            without_other_folders(&replaced(&text, in_paths, Private::Path.placeholder()))
        })
    }

    /// Where the start of a secret begins, if a long text was cut off inside one.
    fn stub_start(&self, text: &str) -> Option<usize> {
        let secrets = self.literals.iter().filter(|_| text.len() >= SHORTEST_CUT_TEXT);
        let stubs = secrets.flat_map(|secret| (SHORTEST_STUB..secret.len()).filter_map(|length| secret.get(..length)));
        stubs.filter_map(|stub| text.strip_suffix(stub)).map(str::len).min()
    }
}

impl InPlace {
    fn new(known: Labelled, private: Private) -> Result<Self> {
        const SEPARATOR: &str = r#"(?:[\s"'\\=:,;\[]|%3[DdAa]|%2[0Cc])"#;
        let label = build(&format!("{}{SEPARATOR}+", any_of(&known.labels)))?;
        let values = known.values.iter().filter(|_| !known.labels.is_empty());
        let value = build(&format!("^{SEPARATOR}*?(?<x>{}|{})", private.placeholder(), any_of(values)))?;
        Ok(Self { known, private, label, value })
    }

    fn apply(&self, text: &str) -> String {
        let mut places: Vec<Range<usize>> = Vec::new();
        for label in self.label.find_iter(text) {
            // A value may itself begin with a separator, so the search starts after the first one.
            let separators = label.as_str().len() - label.as_str().trim_end_matches(|c| !is_in_word(c)).len();
            let mut at = label.end() - separators.saturating_sub(1);
            while let Some(value) = self.value.captures(&text[at..]).and_then(|found| found.name("x")) {
                let place = at + value.start()..at + value.end();
                if text[place.end..].starts_with(is_in_word) || places.last().is_some_and(|last| last.end > place.start)
                {
                    break;
                }
                at = place.end;
                places.push(place);
            }
        }
        replaced(text, places, self.private.placeholder())
    }
}

/// The matches that `is_real` accepts, given the text before each, the match, and the text after it.
fn places(regex: &Regex, text: &str, is_real: fn(&str, &str, &str) -> bool) -> Vec<Range<usize>> {
    let (mut places, mut at) = (Vec::new(), 0);
    while let Some(found) = regex.find_at(text, at) {
        at = text.ceil_char_boundary(found.start() + 1);
        if is_real(&text[..found.start()], found.as_str(), &text[found.end()..]) {
            at = found.end();
            places.push(found.range());
        }
    }
    places
}

fn replaced(text: &str, places: Vec<Range<usize>>, placeholder: &str) -> String {
    let (mut result, mut copied) = (String::new(), 0);
    for place in places {
        result.extend([&text[copied..place.start], placeholder]);
        copied = place.end;
    }
    result + &text[copied..]
}

/// Not a part of a longer word, of a flag's name or of a decimal number.
fn is_whole_word(before: &str, _: &str, after: &str) -> bool {
    let near = &before[before.floor_char_boundary(before.len().saturating_sub(64))..];
    let is_in_flag =
        near.rsplit(|c: char| !c.is_ascii_lowercase() && c != '-').next().is_some_and(|w| w.starts_with("--"));
    let is_fraction = matches!(before.as_bytes(), [.., b'0'..=b'9', b'.']);
    starts_word(before) && !after.starts_with(is_in_word) && !is_in_flag && !is_fraction
}

/// A whole name. One of a single word needs a slash on one side, since it may also be just that word.
fn is_in_path(before: &str, name: &str, after: &str) -> bool {
    const SLASHES: [&str; 6] = ["/", "\\", "%2F", "%2f", "%5C", "%5c"];
    let (left, right) = (before.trim_end_matches(['"', '\'']), after.trim_start_matches(['"', '\'']));
    let has_slash = SLASHES.iter().any(|slash| left.ends_with(slash) || right.starts_with(slash));
    let goes_on = after.strip_prefix(['.', '-']).unwrap_or(after).starts_with(is_in_word);
    (has_slash || name.contains(' ')) && starts_word(before) && !goes_on
}

/// Of each path that holds a `<path>`, keeps only the file's name.
fn without_other_folders(text: &str) -> String {
    static PATH: LazyLock<Regex> = LazyLock::new(|| {
        let head = format!(r"(?:(?-u:\b)[A-Za-z]:{SLASH})?(?:{PART}*{SLASH})*");
        compile(&format!(r#"{head}<path>(?:["']?{SLASH}["']?(?:<path>|(?<name>{PART}+)))*"#))
    });
    static SEPARATOR: LazyLock<Regex> = LazyLock::new(|| compile(SLASH));
    let shorten = |found: &regex::Captures| {
        let name = found.name("name").filter(|name| found.get(0).is_some_and(|whole| whole.end() == name.end()));
        let name = name.and_then(|name| SEPARATOR.split(name.as_str()).last());
        name.map_or("<path>".into(), |name| format!("<path>/{name}"))
    };
    PATH.replace_all(text, shorten).into_owned()
}
