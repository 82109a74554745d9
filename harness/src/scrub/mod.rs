//! Keeps private facts out of result folders, and finds those that got in.
//!
//! A run's secrets and folders are collected from what it was given, and removed by value. Patterns for the shapes of
//! private text are the second net. They are all that `check` has, and whatever a run writes passes them.

mod collect;
mod json;
mod labels;
mod paths;
mod rules;
mod spelling;
#[cfg(test)]
mod tests;
mod values;

use std::collections::HashSet;
use std::sync::LazyLock;

use anyhow::Result;
use regex::{Captures, Regex};
use serde_json::Value;

pub use collect::Collector;
pub use labels::names_secret;
pub use rules::Private;
use values::Values;

/// Names that identify nobody, and whose removal would damage ordinary text ("Ubuntu 24.04").
const COMMON_NAMES: &str = "admin administrator agent amd arch archlinux bench chat clients cpu cuda debian default desktop \
    dev engine fedora gpu granite home host intel linux llama local localhost main model nixos nvidia parity qwen root runner \
    server slower strata test ubuntu user windows";

/// A server's error or log may quote a picture that it was sent. JSON may have escaped its slashes.
static PNG_IN_BASE64: LazyLock<Regex> = LazyLock::new(|| rules::compile(r"iVBORw0KGgo(?:[A-Za-z0-9+/=]|\\/)*"));

/// Replaces private text with placeholders such as `<user>`. The default one knows only the shapes of private
/// text; [`Scrubber::for_this_machine`] knows this machine's names too.
#[derive(Clone, Debug, Default)]
pub struct Scrubber {
    values: Option<Values>,
    home: Option<String>,
    names: Vec<(Regex, &'static str)>,
}

impl Scrubber {
    pub fn for_this_machine() -> Self {
        let home = dirs::home_dir().filter(|home| home.components().count() > 2);
        let users = ["USER", "LOGNAME", "USERNAME", "SUDO_USER"].iter().filter_map(|key| std::env::var(key).ok());
        let home_name = home.as_ref().and_then(|home| Some(home.file_name()?.to_str()?.to_owned()));
        let mut scrubber = Self { home: home.map(|home| home.display().to_string()), ..Self::default() };
        if let Ok(host) = sysinfo::System::host_name() {
            scrubber = scrubber.with_host(&host);
        }
        users.chain(home_name).fold(scrubber, |scrubber, user| scrubber.with_name(&user, "<user>"))
    }

    /// Makes the scrubber remove the secrets and the folders that were collected.
    pub fn with_values(self, collected: Collector) -> Result<Self> {
        Ok(Self { values: Some(collected.finish()?), ..self })
    }

    /// Makes the scrubber remove this host name, with and without its domain.
    pub fn with_host(self, host: &str) -> Self {
        if host.parse::<std::net::IpAddr>().is_ok() {
            return self;
        }
        self.with_name(host, "<host>").with_name(host.split('.').next().unwrap_or(host), "<host>")
    }

    fn with_name(mut self, name: &str, placeholder: &'static str) -> Self {
        let common = COMMON_NAMES.split(' ').any(|common| common.eq_ignore_ascii_case(name));
        if name.chars().count() >= 3 && !common {
            // Flags and placeholders match first and are kept: a user called Max must not break `--max-context`.
            let pattern = format!(r"(?i)(?:^|\s)--?[a-z][a-z0-9-]*|<[a-z]+>|\b(?<name>{})\b", regex::escape(name));
            self.names.extend(Regex::new(&pattern).ok().map(|regex| (regex, placeholder)));
        }
        self
    }

    pub fn text(&self, text: &str) -> String {
        let text = &*PNG_IN_BASE64.replace_all(text, "<picture>");
        let mut text = self.without_shapes(self.values.as_ref().map_or(text.into(), |values| values.without_any(text)));
        for (name, placeholder) in &self.names {
            let replace = |found: &Captures| found.name("name").map_or(&found[0], |_| *placeholder).to_owned();
            text = name.replace_all(&text, replace).into_owned();
        }
        text
    }

    /// Whether `text` has one of the user and host names that this scrubber was given.
    pub fn knows_a_name_in(&self, text: &str) -> bool {
        self.names.iter().any(|(name, _)| name.captures_iter(text).any(|found| found.name("name").is_some()))
    }

    fn without_shapes(&self, mut text: String) -> String {
        if let Some(home) = &self.home {
            text = text.replace(&format!("{home}{}", std::path::MAIN_SEPARATOR), "/home/user/");
        }
        rules::apply(&text, &mut Vec::new())
    }

    /// Scrubs every string and key, and the values that a key or a preceding flag marks as private.
    pub fn json(&self, value: &mut Value) {
        let values = self.values.as_ref();
        json::walk(value, &mut |place, text| {
            let marked = values.and_then(|values| values.marked_by(place.flag, text));
            match marked.or_else(|| rules::marked_by(place.label, text)) {
                Some(private) => private.placeholder().to_owned(),
                None if rules::is_version(place.label, text) => text.to_owned(),
                None if place.is_fixed => {
                    self.without_shapes(values.map_or(text.into(), |values| values.without_distinctive(text)))
                }
                None => self.text(text),
            }
        });
    }
}

/// What kinds of private text `text` holds, by shape alone.
pub fn leaks(text: &str) -> Vec<Private> {
    let mut found = Vec::new();
    rules::apply(text, &mut found);
    found
}

/// The private text of a JSON value, whatever escapes its file used: the way to each piece, and its kind.
pub fn leaks_in_json(mut value: Value) -> Vec<(String, Private)> {
    let (mut found, mut harmless) = (Vec::new(), HashSet::new());
    json::walk(&mut value, &mut |place, text| {
        let mut kinds = Vec::from_iter(rules::marked_by(place.label, text));
        if !kinds.is_empty() || rules::is_version(place.label, text) || harmless.contains(text) {
            found.extend(kinds.into_iter().map(|private| (place.path.to_owned(), private)));
            return text.to_owned();
        }
        // A key comes back scrubbed, so that the way to its value gives nothing away.
        let scrubbed = rules::apply(text, &mut kinds);
        if kinds.is_empty() {
            harmless.insert(text.to_owned());
        }
        found.extend(kinds.into_iter().map(|private| (place.path.to_owned(), private)));
        scrubbed
    });
    found
}
