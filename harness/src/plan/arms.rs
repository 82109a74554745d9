//! The ways of naming arms.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{Options, refuse};
use crate::record::file_stem;
use crate::scrub::Scrubber;

const MAX_ARMS: usize = 64;
const MAX_NAME_CHARACTERS: usize = 64;

/// What sets an arm apart, whatever server it runs.
#[derive(Clone, Debug, Default)]
pub struct Variant {
    pub name: String,
    pub swept_value: Option<String>,
    pub env: BTreeMap<String, String>,
    pub flags: Vec<String>,
}

impl Variant {
    pub fn plain(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

/// The arms of `--arms`, then those of `--arm`.
pub fn named(options: &Options) -> Result<Vec<Variant>> {
    let known = strata_suites::named_arms();
    let mut variants = Vec::new();
    for name in options.arms.iter().map(|name| name.trim()).filter(|name| !name.is_empty()) {
        let Some((name, arm)) = known.get_key_value(&name.to_ascii_lowercase()) else {
            let names = known.keys().cloned().collect::<Vec<_>>().join(", ");
            refuse!("unknown arm `{name}`: the named arms are {names}; --arm 'NAME=WORDS' makes one of your own");
        };
        variants.push(Variant { env: arm.env.clone(), ..Variant::plain(name) });
    }
    for text in &options.arm {
        variants.push(own(text)?);
    }
    if variants.is_empty() {
        variants.push(Variant::plain("default"));
    }
    Ok(variants)
}

/// One value of `--arm`.
fn own(text: &str) -> Result<Variant> {
    let Some((name, words)) = text.split_once('=') else {
        refuse!("--arm `{text}` has no name: write it as 'NAME=WORDS', such as 'int8=--kv int8'");
    };
    let (env, flags) = environment_and_words(words)?;
    Ok(Variant { env, flags, ..Variant::plain(name.trim()) })
}

/// The arms of a job that has named them already, each with what the values of `--arm` give to it alone.
pub fn sides(names: &[&str], texts: &[String]) -> Result<Vec<Variant>> {
    let mut sides: Vec<Variant> = names.iter().map(|name| Variant::plain(name)).collect();
    for text in texts {
        let Variant { name, env, flags, .. } = own(text)?;
        let Some(side) = sides.iter_mut().find(|side| side.name == name) else {
            refuse!("--arm `{name}`: here it gives flags to one of the arms {}", names.join(", "));
        };
        side.env.extend(env);
        side.flags.extend(flags);
    }
    Ok(sides)
}

/// The flag without its dashes, and an arm for each value with the baseline first.
pub fn swept(set: &str, baseline: Option<&str>) -> Result<(String, Vec<Variant>)> {
    let (flag, values) = set.split_once('=').unwrap_or((set, ""));
    let flag = flag.trim().trim_start_matches('-');
    let mut values: Vec<&str> = values.split(',').map(str::trim).filter(|value| !value.is_empty()).collect();
    if flag.is_empty() || values.len() < 2 {
        refuse!("--set `{set}` needs a flag and two or more values, such as prefill=4096,8192");
    }
    if let Some(baseline) = baseline.map(str::trim) {
        let Some(place) = values.iter().position(|value| *value == baseline) else {
            refuse!("--baseline {baseline} is not among the values of --set: {}", values.join(", "));
        };
        values[..=place].rotate_right(1);
    }
    let variant = |value: &str| {
        // A swept model is named by its file, since a path would be scrubbed.
        let name = std::path::Path::new(value).file_name().and_then(|name| name.to_str()).unwrap_or(value);
        let mut variant = Variant { swept_value: Some(value.into()), ..Variant::plain(name) };
        if is_variable(flag) && !flag.contains(char::is_lowercase) {
            variant.env.insert(flag.into(), value.into());
        } else {
            variant.flags = vec![format!("--{flag}"), value.into()];
        }
        variant
    };
    Ok((flag.into(), values.into_iter().map(variant).collect()))
}

/// Splits as a shell would, and takes leading `VAR=value` words as environment.
pub fn environment_and_words(text: &str) -> Result<(BTreeMap<String, String>, Vec<String>)> {
    // On Windows a backslash separates folders.
    let escaped = if cfg!(windows) { text.replace('\\', r"\\") } else { text.into() };
    let Some(mut words) = shlex::split(&escaped) else { refuse!("`{text}` has an unclosed quote") };
    let assignment = |word: &String| {
        word.split_once('=').filter(|(name, _)| is_variable(name)).map(|(name, value)| (name.into(), value.into()))
    };
    let assignments: Vec<_> = words.iter().map_while(assignment).collect();
    words.drain(..assignments.len());
    Ok((assignments.into_iter().collect(), words))
}

fn is_variable(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Each name must give files of its own, and come through scrubbing unchanged.
pub fn check_names<'a>(names: impl Iterator<Item = &'a str>) -> Result<()> {
    let scrubber = Scrubber::for_this_machine();
    let mut stems = BTreeMap::new();
    for name in names {
        if name.is_empty() || name.chars().count() > MAX_NAME_CHARACTERS || name.contains(char::is_control) {
            refuse!("the arm's name {name:?} must be 1 to {MAX_NAME_CHARACTERS} characters on one line");
        }
        if scrubber.text(name) != name {
            refuse!("the arm's name `{name}` holds a path, a user or something else that is scrubbed: choose another");
        }
        match stems.insert(file_stem(name).to_ascii_lowercase(), name) {
            Some(other) if other == name => refuse!("the arm `{name}` is named twice"),
            Some(other) => refuse!("the arms `{other}` and `{name}` would share their files: rename one"),
            None if stems.len() > MAX_ARMS => refuse!("more than {MAX_ARMS} arms"),
            None => {}
        }
    }
    Ok(())
}
