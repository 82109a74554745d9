//! What the name of a flag, a variable, a header or a configuration's key says about its value.

use std::sync::LazyLock;

use regex::Regex;

/// Endings of names whose value is a secret, whatever it looks like.
const CERTAIN: &str = "(?:(?:api|access|private|secret) ?keys?|secrets?|passwords?|passwd|passphrase|credentials?\
    |authorization|cookies?|(?:^| )(?:hf|hub|auth|access|api|github|gh|bearer|refresh|session) ?token|^token|^key|^hft)$";
/// Last words that name settings too, as in `STRATA_AUTH=1`.
const LIKELY: &str = "(?:^| )(?:keys?|token|(?:hf|auth|access|api|bearer) tokens|auth|pass|pat|jwt|bearer|sig|signature|webhook(?: url)?)$";
/// Words anywhere in a name, as in `API_KEY_2` or `--auth-header`.
const POSSIBLE: &str =
    "(?:^| )(?:keys?|apikey|[a-z]*token|auth|(?:ssh)?pass|pwd?|secrets?|password|credentials?|creds|licen[cs]e)(?: |$)";
/// In a model server, a token is more often a piece of text, and a key half of the KV cache.
const OF_THE_MODEL: &str = "(?:^| )(?:bos|eos|eot|eog|pad|unk|sep|cls|mask|first|last|next|max|min|per|stop|start|end|role\
    |think|image|special) token(?: |$)|(?:^| )(?:kv|type) key(?: |$)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Secrecy {
    /// Any value is a secret.
    Certain,
    /// Any but a small number or a switch is.
    Likely,
    /// One that is [distinctive](is_distinctive) is.
    Possible,
}

/// A name's words in lower case, with spaces between them: `--apiKey2` gives `api key`.
pub fn words(label: &str) -> String {
    static WORD: LazyLock<Regex> = LazyLock::new(|| Regex::new("[A-Z]*[a-z]+|[A-Z]+").expect("a valid pattern"));
    WORD.find_iter(label).map(|word| word.as_str().to_ascii_lowercase()).collect::<Vec<_>>().join(" ")
}

pub fn secrecy(label: &str) -> Option<Secrecy> {
    static KINDS: LazyLock<[(Regex, Option<Secrecy>); 4]> = LazyLock::new(|| {
        [
            (CERTAIN, Some(Secrecy::Certain)),
            (OF_THE_MODEL, None),
            (LIKELY, Some(Secrecy::Likely)),
            (POSSIBLE, Some(Secrecy::Possible)),
        ]
        .map(|(pattern, secrecy)| (Regex::new(pattern).expect("a valid pattern"), secrecy))
    });
    let words = words(label);
    KINDS.iter().find(|(regex, _)| regex.is_match(&words))?.1
}

/// Whether `value` is a secret when it stands under this name.
pub fn names_secret(label: &str, value: &str) -> bool {
    let value = value.trim_matches([' ', '"', '\'']).to_ascii_lowercase();
    let is_setting = || {
        ["on", "off", "yes", "no", "auto"].contains(&value.as_str())
            || (value.len() < 6 && value.parse::<f64>().is_ok())
    };
    match secrecy(label) {
        _ if ["", "none", "null", "true", "false"].contains(&value.as_str()) => false,
        Some(Secrecy::Certain) => true,
        Some(Secrecy::Likely) => !is_setting(),
        Some(Secrecy::Possible) => is_distinctive(&value),
        None => false,
    }
}

/// Whether text can hold this value only by holding the secret. A word, a number or a name such as `prompt_tps` can
/// also stand there for itself.
pub fn is_distinctive(value: &str) -> bool {
    let only = |is_allowed: fn(char) -> bool| value.chars().all(is_allowed);
    match value.chars().count() {
        ..8 => false,
        8..13 if only(|c| c.is_ascii_alphabetic() || c == '-') => false,
        8..20 if only(|c| c.is_ascii_digit() || ".-,:".contains(c)) => false,
        8..24 => !(value.contains('_') && only(|c| c.is_ascii_alphabetic() || c == '_')),
        _ => true,
    }
}
