//! Keeps private facts out of result folders, and finds those that got in.
//!
//! The same rules serve both jobs, so whatever a run writes passes `check`.

mod rules;
#[cfg(test)]
mod tests;

use regex::{Captures, Regex};
use serde_json::Value;

pub use rules::Private;

/// Names that identify nobody, and whose removal would damage ordinary text ("Ubuntu 24.04").
const COMMON_NAMES: &str = "admin administrator agent amd arch archlinux bench chat clients cpu cuda debian default desktop \
    dev engine fedora gpu granite home host intel linux llama local localhost main model nixos nvidia parity qwen root runner \
    server slower strata test ubuntu user windows";

/// Keys whose values come from a fixed vocabulary: a user called `ready` must not make a record unreadable.
const TAG_KEYS: [&str; 9] = ["event", "kind", "job", "order", "primary", "phase", "excluded", "outcome", "cell"];

/// Replaces private text with placeholders such as `<user>`. The default one knows only the shapes of private
/// text; [`Scrubber::for_this_machine`] knows this machine's names too.
#[derive(Clone, Debug, Default)]
pub struct Scrubber {
    secrets: Vec<String>,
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

    /// Also removes this exact text, such as an API key. A very short one is removed only where it is named as a key,
    /// since it would match inside ordinary words and numbers.
    pub fn with_secret(mut self, secret: &str) -> Self {
        if secret.len() >= 6 {
            self.secrets.push(secret.to_owned());
        }
        self
    }

    /// Also removes this host name, with and without its domain.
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
        let mut text = self.without_shapes(text);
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

    fn without_shapes(&self, text: &str) -> String {
        let mut text = self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "<key>"));
        if let Some(home) = &self.home {
            text = text.replace(&format!("{home}{}", std::path::MAIN_SEPARATOR), "/home/user/");
        }
        rules::apply(&text, &mut Vec::new())
    }

    /// Scrubs every string and key, and the values that a key or a preceding flag marks as private.
    pub fn json(&self, value: &mut Value) {
        walk(value, &mut |place, text| match place {
            Place::Marked(private) => private.placeholder().to_owned(),
            Place::Fixed => self.without_shapes(text),
            Place::Free => self.text(text),
        });
    }
}

/// What kinds of private text `text` holds, by shape alone.
pub fn leaks(text: &str) -> Vec<Private> {
    let mut found = Vec::new();
    rules::apply(text, &mut found);
    found
}

/// What kinds of private text a JSON value holds, whatever escapes its file used.
pub fn leaks_in_json(mut value: Value) -> Vec<Private> {
    let mut found = Vec::new();
    let mut seen = std::collections::HashSet::new();
    walk(&mut value, &mut |place, text| {
        match place {
            Place::Marked(private) => found.push(private),
            _ if seen.insert(text.to_owned()) => found.extend(leaks(text)),
            _ => {}
        }
        text.to_owned()
    });
    found
}

enum Place {
    /// Private because of where it stands.
    Marked(Private),
    /// A key or a tag.
    Fixed,
    Free,
}

fn walk(value: &mut Value, visit: &mut impl FnMut(Place, &str) -> String) {
    fn labelled(label: &str, value: &mut Value, visit: &mut impl FnMut(Place, &str) -> String) {
        let Value::String(text) = value else { return walk(value, visit) };
        // Only its key tells a version such as 31.0.21.5 from an address.
        let names_version = ["version", "driver", "cuda", "compiler"].iter().any(|word| label.contains(word));
        if names_version && text.chars().all(|c| c.is_ascii_digit() || c == '.') {
            return;
        }
        let place = match rules::marked_by(label) {
            Some(private) if rules::is_a_value(text) => Place::Marked(private),
            _ if ["token", "key"].contains(&label) && rules::looks_random(text) => Place::Marked(Private::Key),
            _ if TAG_KEYS.contains(&label) => Place::Fixed,
            _ => Place::Free,
        };
        *text = visit(place, text);
    }
    match value {
        Value::String(text) => *text = visit(Place::Free, text),
        Value::Array(items) => {
            let mut flag = String::new();
            for item in items {
                labelled(&flag, item, visit);
                let labels_next = |word: &&str| word.starts_with('-') || !word.contains(char::is_lowercase);
                flag = item.as_str().filter(labels_next).unwrap_or_default().to_owned();
            }
        }
        Value::Object(map) => {
            for (key, mut item) in std::mem::take(map) {
                labelled(&key, &mut item, visit);
                map.insert(visit(Place::Fixed, &key), item);
            }
        }
        _ => {}
    }
}
