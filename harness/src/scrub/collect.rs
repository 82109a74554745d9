//! Finds the secrets and the folders that a run is given, by parsing its words, variables and configuration files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::Result;
use percent_encoding::percent_decode_str;
use regex::Regex;
use serde_json::Value;

use super::labels::{self, Secrecy, is_distinctive, names_secret, secrecy};
use super::paths::Paths;
use super::rules::compile;
use super::values::{Labelled, Values};

/// How far words are followed into words, as in `--arm 'a=--header="Key: value"'`, and files into files.
const MOST_DEPTH: usize = 12;
/// A larger file is no configuration.
const MOST_FILE_BYTES: u64 = 1 << 20;
const CONFIG_ENDINGS: &str =
    ".json .jsonc .json5 .toml .yaml .yml .env .ini .conf .cfg .properties .xml .sh .bat .cmd .ps1";
/// Words of a label that names a configuration, whatever the file's ending.
const CONFIG_WORDS: [&str; 9] = ["config", "conf", "cfg", "settings", "options", "args", "flags", "env", "preset"];
/// Flags that take `user:password`.
const LOGIN_FLAGS: [&str; 4] = ["-u", "--user", "--proxy-user", "--login"];

#[derive(Default)]
pub struct Collector {
    keys: Labelled,
    paths: Paths,
    public: BTreeSet<String>,
    /// Every variable that has been seen, for `--api-key $NAME`.
    variables: BTreeMap<String, BTreeSet<String>>,
    /// The variables whose values are used as secrets, and the words that use them.
    references: BTreeSet<(String, String)>,
    /// The files that have been read.
    read: BTreeSet<PathBuf>,
    depth: usize,
}

impl Collector {
    /// From here on, relative paths start in this folder, and configuration files that are named are read.
    pub fn work_in(&mut self, folder: &Path) {
        self.paths.base = Some(folder.into());
        self.paths.note("", &folder.to_string_lossy());
    }

    /// Keeps a name that the records need, even if a short key or a folder happens to be called the same.
    pub fn keep(&mut self, name: &str) {
        let name = name.to_lowercase();
        self.public.extend(name.split(|c: char| !c.is_alphanumeric()).map(String::from));
        self.public.extend(name.split('/').map(String::from));
    }

    /// A secret, and each item if it is a list.
    pub fn key(&mut self, value: &str) {
        let items = value.lines().chain(value.split(|c: char| c.is_whitespace() || ",;".contains(c)));
        let items = items.flat_map(|item| [item.trim(), item.trim_matches(|c| " \"'[]".contains(c))]);
        let parts =
            value.split(|c: char| c.is_whitespace() || ",;:=/&".contains(c)).filter(|part| is_distinctive(part));
        let is_usable = |item: &&str| item.contains(|c: char| !c.is_whitespace() && !"\"'\\".contains(c));
        self.keys.values.extend(items.chain(parts).filter(is_usable).map(String::from));
    }

    pub fn variable(&mut self, name: &str, value: &str) {
        self.variables.entry(name.into()).or_default().insert(value.into());
        self.labelled(name, value);
    }

    /// A command line, already split.
    pub fn words(&mut self, words: &[String]) {
        let (mut flag, mut values) = ("", 0);
        for word in words {
            if is_flag(word) && !(secrecy(flag) == Some(Secrecy::Certain) && is_odd_flag(word)) {
                let is_switch = ["--no-", "--use-", "--require-", "--enable-", "--disable-"]
                    .iter()
                    .any(|start| word.starts_with(start));
                (flag, values) = if is_switch {
                    ("", 0)
                } else {
                    word.split_once('=').map_or((word.as_str(), 0), |(name, _)| (name, 1))
                };
                self.labelled("", word);
                continue;
            }
            // Some servers take several keys after one flag.
            let is_next_key =
                || labels::words(flag).trim_end_matches('s').ends_with("api key") && self.could_be_key(word);
            if values > 0 && !is_next_key() {
                flag = "";
            }
            self.labelled(flag, word);
            values += 1;
        }
    }

    pub fn config(&mut self, label: &str, config: &Value) {
        let is_secret = secrecy(label).is_some_and(|secrecy| secrecy != Secrecy::Possible);
        match config {
            Value::String(text) => self.labelled(label, text),
            Value::Number(number) if is_secret => self.labelled(label, &number.to_string()),
            Value::Array(items) => {
                items.iter().for_each(|item| self.config(label, item));
                let words = items.iter().map(|item| item.as_str().map_or_else(|| item.to_string(), String::from));
                if items.iter().any(|item| item.as_str().is_some_and(is_flag)) {
                    self.words(&words.collect::<Vec<_>>());
                }
            }
            Value::Object(fields) => {
                for (key, field) in fields {
                    // A table of secrets may go from each owner to a key, or from each key to its owner.
                    let is_entry = is_secret && secrecy(key).is_none() && !field.is_number();
                    self.config(if is_entry { label } else { key }, field);
                    if is_entry {
                        self.keys.labels.insert(key.clone());
                    }
                    if is_secret && is_distinctive(key) {
                        self.key(key);
                    }
                }
            }
            _ => {}
        }
    }

    pub(super) fn finish(mut self) -> Result<Values> {
        for (name, word) in std::mem::take(&mut self.references) {
            // A word that only looks like a variable is itself the secret.
            self.variables.get(&name).cloned().unwrap_or([word].into()).iter().for_each(|value| self.key(value));
        }
        Values::new(self.keys, self.paths.folders, &self.public)
    }

    /// `value` stands after the flag or the name `label`, which is empty if there is none.
    fn labelled(&mut self, label: &str, value: &str) {
        if self.depth == MOST_DEPTH || value.is_empty() || ["{port}", "{model}", "{context}"].contains(&value) {
            return;
        }
        self.depth += 1;
        self.paths.note(label, value);
        // Many programs read further arguments from `@file`.
        let arguments = value.strip_prefix('@');
        let file = [value]
            .into_iter()
            .chain(arguments)
            .find_map(|name| self.paths.resolved(name).filter(|file| file.is_file()));
        let is_key_file = secrecy(label).is_some() && file.is_some();
        if let Some(file) = file {
            self.paths.note("", &file.to_string_lossy());
            let is_config =
                arguments.is_some() || labels::words(label).split(' ').any(|word| CONFIG_WORDS.contains(&word));
            self.file(&file, if is_key_file { label } else { "" }, is_config);
        }
        // Docker's `-u 1000:1000` names a user and a group.
        let login = value
            .split_once(':')
            .filter(|(user, _)| LOGIN_FLAGS.contains(&label) && user.starts_with(char::is_alphabetic));
        if let Some((user, password)) = login.filter(|(user, rest)| user != rest && !rest.starts_with("//")) {
            self.secret(user, password);
        }
        // A key in base64 may begin with a slash.
        let is_place = || {
            value.contains("://")
                || Path::new(value).ancestors().any(|up| up.has_root() && up.parent().is_some() && up.exists())
        };
        let is_other = match secrecy(label) {
            Some(Secrecy::Likely) => is_key_file,
            Some(Secrecy::Possible) => is_key_file || is_place(),
            _ => false,
        };
        if names_secret(label, value) && !is_other {
            self.secret(label, value);
        }
        self.inside(value);
        self.depth -= 1;
    }

    fn secret(&mut self, label: &str, value: &str) {
        static VARIABLE: LazyLock<Regex> = LazyLock::new(|| compile(r"\$\{?([A-Za-z_][A-Za-z0-9_]*)\}?"));
        static SUBSTITUTED_FILE: LazyLock<Regex> = LazyLock::new(|| compile(r"^(?:\$\(|`) *(?:cat +|< *)(.+?) *[)`]$"));
        self.keys.labels.insert(label.into());
        if let Some(file) = SUBSTITUTED_FILE.captures(value).and_then(|found| self.paths.resolved(&found[1])) {
            return self.file(&file, label, false);
        }
        let variables = VARIABLE.captures_iter(value).map(|found| (found[1].to_owned(), found[0].to_owned()));
        self.references.extend(variables);
        if VARIABLE.find(value).is_none_or(|found| found.len() < value.len()) {
            self.key(value);
        }
        // In a file, the value still has its quotes and escapes.
        if value.starts_with(['"', '\'']) {
            let unquoted = serde_json::from_str(value).map_or_else(|_| split(value), |text: String| vec![text]);
            unquoted.iter().filter(|text| !text.starts_with('$')).for_each(|text| self.key(text));
        }
    }

    /// What one word holds: addresses, JSON, `name=value`, `Name: value`, or a whole command.
    fn inside(&mut self, word: &str) {
        static NAMED: LazyLock<Regex> = LazyLock::new(|| {
            compile(r#"(?s)^\s*["']?(?<name>-*[A-Za-z_][A-Za-z0-9_.-]*)["']?\s*(?<sign>=|:)\s*(?<value>.*)$"#)
        });
        self.urls(word);
        if let Ok(config @ (Value::Object(_) | Value::Array(_))) = serde_json::from_str(word) {
            return self.config("", &config);
        }
        let words = split(word);
        match NAMED.captures(word).filter(|found| !found["value"].starts_with("//")) {
            // `NAME=a b` may be one value with a space, an arm's name and its words, or the start of a command.
            Some(found) if &found["sign"] == "=" && words.len() > 1 => {
                self.words(&split(&found["value"]));
                self.words(&words);
                let is_of_command =
                    |word: &String| word.starts_with("--") || word.contains("{port}") || self.paths.exists(word);
                if !words[1..].iter().any(is_of_command) {
                    self.variable(&found["name"], &found["value"]);
                }
            }
            Some(found) => self.variable(&found["name"], &found["value"]),
            None if words != [word] => self.words(&words),
            None => word.split([',', ';']).filter(|item| *item != word).for_each(|item| self.labelled("", item)),
        }
    }

    fn urls(&mut self, text: &str) {
        static USER_INFO: LazyLock<Regex> = LazyLock::new(|| compile(r"://([^\s/]+|[^\s/:]+:[0-9]*[^\s0-9/]\S*)@"));
        static PARAMETER: LazyLock<Regex> = LazyLock::new(|| compile(r#"[?&]([^\s?&=]+)=([^\s&#"']+)"#));
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        for info in USER_INFO.captures_iter(text).filter_map(|found| found.get(1)) {
            let info = decoded(info.as_str());
            info.splitn(2, ':').chain([info.as_str()]).for_each(|part| self.key(part));
        }
        let queries = text.split_whitespace().filter_map(|word| Some(&word[word.find('?')?..]));
        for (_, [name, value]) in queries.flat_map(|query| PARAMETER.captures_iter(query)).map(|found| found.extract())
        {
            if names_secret(name, value) || is_distinctive(value) {
                self.secret(name, &decoded(value));
            }
        }
    }

    /// Reads a configuration or a shell script, or a file of keys if `key_label` is not empty. Without `is_config`, a
    /// file that is neither JSON nor TOML must show by its name that it is one.
    fn file(&mut self, path: &Path, key_label: &str, is_config: bool) {
        let is_small = path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() <= MOST_FILE_BYTES);
        if self.paths.base.is_none() || !is_small || (!self.read.insert(path.into()) && key_label.is_empty()) {
            return;
        }
        let Ok(text) = std::fs::read_to_string(path) else { return };
        let text = text.trim_start_matches('\u{feff}');
        let name = path.to_string_lossy().to_ascii_lowercase();
        let is_script = text.starts_with("#!") && text.lines().next().is_some_and(|line| line.contains("sh"));
        let has_config_name = name.contains(".env") || CONFIG_ENDINGS.split(' ').any(|ending| name.ends_with(ending));
        // One key alone can pass for TOML, as a comment or as an assignment.
        let is_key_list = !key_label.is_empty() && !name.ends_with(".toml");
        let parsed = serde_json::from_str(text).ok().or_else(|| toml::from_str(text).ok().filter(|_| !is_key_list));
        match parsed {
            Some(config @ (Value::Object(_) | Value::Array(_))) => self.config(key_label, &config),
            _ if is_key_list => text.lines().filter(|line| !line.starts_with("# ")).for_each(|line| self.key(line)),
            _ if is_config || is_script || has_config_name => self.lines(text),
            _ => {}
        }
    }

    /// Reads a configuration in any syntax that puts a value after its name, or indents it below: YAML, INI, XML, JSON
    /// with comments, a file of variables or arguments, a shell script.
    fn lines(&mut self, text: &str) {
        static PAIR: LazyLock<Regex> = LazyLock::new(|| {
            let value = r#""(?:[^"\\]|\\.)*"|'[^']*'|\[[^\[\]{}]*\]|[^\s,;<>{}\[\]]+"#;
            compile(&format!(r#"([A-Za-z_][A-Za-z0-9_.-]*)["']?\s*[:=>]\s*({value})"#))
        });
        static HEADING: LazyLock<Regex> =
            LazyLock::new(|| compile(r#"^["']?([^\s"']+)["']?\s*[:=]\s*(?:[|>][+-]?|[\[{])?$"#));
        // The headings that the line stands below, each with its indentation.
        let mut headings: Vec<(usize, &str)> = Vec::new();
        let (text, mut flag) = (text.replace("\\\n", " "), "");
        for whole in text.lines().filter(|line| !line.trim().is_empty() && !line.trim().starts_with('#')) {
            let (line, indent) = (whole.trim(), whole.len() - whole.trim_start().len());
            let item = line.strip_prefix("- ");
            // YAML lets a list stand at its heading's own indentation.
            headings.retain(|&(at, _)| at < indent || (at == indent && item.is_some()));
            let names = || headings.iter().rev().map(|&(_, name)| name);
            let is_of_secrets = |name: &&str| secrecy(name).is_some_and(|secrecy| secrecy != Secrecy::Possible);
            let heading = names().find(is_of_secrets).or(names().next()).unwrap_or_default();
            let code = item.unwrap_or(line);
            let code = code.split(" #").next().unwrap_or(code).trim_end();
            if let Some(name) = HEADING.captures(code).and_then(|found| found.get(1)) {
                headings.push((indent, name.as_str()));
                continue;
            }
            let pairs: Vec<_> = PAIR.captures_iter(code).map(|found| found.extract().1).collect();
            for &[name, value] in &pairs {
                let is_entry =
                    is_of_secrets(&heading) && secrecy(name).is_none() && value.split([',', ' ']).any(is_distinctive);
                self.labelled(if is_entry { heading } else { name }, value);
            }
            // A file of arguments may have a flag on one line and its value on the next.
            let is_value = item.is_some() || pairs.is_empty();
            let label = if !flag.is_empty() && !is_flag(code) {
                flag
            } else if is_value {
                heading
            } else {
                ""
            };
            self.labelled(label, item.unwrap_or(code));
            flag = if is_flag(code) && !code.contains([' ', '=']) { code } else { "" };
        }
    }

    /// Not a file, a number, a placeholder or a shell's operator.
    fn could_be_key(&self, word: &str) -> bool {
        let is_syntax =
            !word.contains(char::is_alphanumeric) || word.contains(['{', '>', '<']) && !is_distinctive(word);
        let is_number = word.len() < 6 && word.parse::<f64>().is_ok();
        !is_syntax && !is_number && !self.paths.exists(word)
    }
}

fn is_flag(word: &str) -> bool {
    word == "--" || word.starts_with('-') && word.trim_start_matches('-').starts_with(|c: char| c.is_ascii_alphabetic())
}

/// A key may begin with a dash. Flags are short, or words in lower case.
fn is_odd_flag(word: &str) -> bool {
    let name = word.split('=').next().unwrap_or(word);
    name.len() > 6 && (name.contains(char::is_uppercase) || !name.starts_with("--") && name.contains(char::is_numeric))
}

/// As a shell would, but `#` starts no comment, `$(...)` stays one word, and an unclosed quote is no error.
fn split(text: &str) -> Vec<String> {
    static KEPT: LazyLock<Regex> = LazyLock::new(|| compile(r#"(^|\s)(#|\$\([^()"']*\)|`[^`"']*`)"#));
    // Inside quotes the added ones do harm, so they are added only to text that has none.
    let quoted = if text.contains(['"', '\'']) {
        text.replace(" #", r" \#")
    } else {
        KEPT.replace_all(text, "$1'$2'").into_owned()
    };
    // On Windows a backslash separates folders.
    let escaped = if cfg!(windows) { quoted.replace('\\', r"\\") } else { quoted };
    shlex::split(&escaped).unwrap_or_else(|| text.split_whitespace().map(String::from).collect())
}
