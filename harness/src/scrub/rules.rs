//! The shapes of private text. Applying the rules to their own output changes nothing.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::labels;

/// A kind of private text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Private {
    Key,
    Email,
    HomePath,
    /// An absolute path outside the homes and the system's own folders.
    Path,
    User,
    Host,
    Address,
    Serial,
}

impl Private {
    pub fn description(self) -> &'static str {
        match self {
            Self::Key => "a key, token or password",
            Self::Email => "an e-mail address",
            Self::HomePath => "a home path",
            Self::Path => "an absolute path",
            Self::User => "a user name",
            Self::Host => "a host name",
            Self::Address => "a network address",
            Self::Serial => "a serial number",
        }
    }

    pub(super) fn placeholder(self) -> &'static str {
        match self {
            Self::Key => "<key>",
            Self::Email => "<email>",
            Self::HomePath | Self::Path => "<path>",
            Self::User => "<user>",
            Self::Host => "<host>",
            Self::Address => "<address>",
            Self::Serial => "<serial>",
        }
    }
}

/// A bare "token" is no label: in a model server's log it is nearly always a piece of text.
const KEY_LABEL: &str = "(?i:[a-z0-9_-]*(?:api[ _-]?keys?|access[_-]?key|private[_-]?key|secret(?:[_-]key)?|password|passwd\
    |passphrase|(?:hf|hub|auth|access|api|github|gh|bearer|refresh)[_-]?tokens?))|[A-Z0-9_]+_(?:TOKEN|KEY|AUTH)|TOKEN|--token|--key|-hft";
const USER_LABEL: &str = "(?i:user[_-]?name|logname)|USER|SUDO_USER";
const HOST_LABEL: &str = "(?i:host[_-]?name|computer[_-]?name|node[_-]?name)|USERDOMAIN|--host|--rpc";
const SERIAL_LABEL: &str = "(?i:(?:gpu[ _-])?(?:serial(?:[ _-]?(?:number|no))?|uuid|unique[ _-]id))";

/// Characters of one component of a path, and what separates two.
pub(super) const PART: &str = r#"[^\s/\\"'`<>|:;,()\[\]{}*?=&]"#;
pub(super) const SLASH: &str = r"(?:[/\\]|%2[Ff]|%5[Cc])+";
const EDGE: &str = r"(?-u:\b)";

/// First components of paths that are the same on every machine, or are HTTP routes.
const PUBLIC_ROOTS: [&str; 13] =
    ["usr", "bin", "sbin", "lib", "lib64", "etc", "dev", "proc", "sys", "v1", "v2", "api", "slots"];

/// Given the text before the group `x`: what follows its placeholder, or `None` if it is not private after all.
type Judge = fn(&str, &Captures) -> Option<String>;

struct Rule {
    private: Private,
    regex: Regex,
    judge: Option<Judge>,
}

static RULES: LazyLock<Vec<Rule>> = LazyLock::new(|| {
    use Private::*;
    let rule = |private, pattern: &str, judge| Rule { private, regex: compile(pattern), judge };
    let value = r#"(?<x>"[^"\n]*"|'[^'\n]*'|[^\s"'`,;&|)]+)"#;
    let assigned = |label: &str| format!(r#"(?:^|[^A-Za-z0-9_-])(?<label>{label})["']?[ \t]*[=:][ \t]*{value}"#);
    let list = r#"(?<x>"[^"\n]*"|'[^'\n]*'|[^\s"'`,;&|)]+(?:,[^\s"'`,;&|)=]+)*)"#;
    let quoted = r#"(?:"[^"\n]*"|'[^'\n]*')"#;
    let known_keys = "hf_[A-Za-z0-9]{16,}|sk-[A-Za-z0-9_-]{16,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_[A-Za-z0-9_]{20,}\
        |glpat-[A-Za-z0-9_-]{16,}|A[KS]IA[A-Z0-9]{16}|AIza[A-Za-z0-9_-]{30,}|xox[a-z]-[A-Za-z0-9-]{10,}\
        |eyJ[A-Za-z0-9_-]{8,}\\.[A-Za-z0-9_-]{8,}\\.[A-Za-z0-9_-]+";
    let key_flag = "(?i:--[a-z-]*(?:api[_-]?keys?|password|secret|(?:hf|auth|access)-token))|--token|--key|-hft";
    // Spaces in a user's folder count only if the path goes on.
    let spaced = format!(r"{PART}+(?: \p{{L}}{PART}*){{1,3}}");
    let step = format!(r"{PART}+(?:(?:(?: [\p{{L}}0-9]{PART}*){{1,3}}\\+|(?: [A-Z][a-z]+){{1,3}}/+){PART}+)*");
    let tail = format!("(?<tail>(?:{SLASH}{step})*)");
    let head = format!(r"(?:{EDGE}[A-Za-z]:)?(?:{SLASH}{PART}+)*?");
    let homes = format!(
        r"{SLASH}(?:Users|Documents and Settings|home|media){SLASH}(?:{spaced}{SLASH}(?<first>{step})|{PART}+)|\\+(?i:users)\\+{PART}+"
    );
    vec![
        rule(Key, r"(?<x>-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?-----END [A-Z ]*PRIVATE KEY-----)?)", None),
        rule(Key, &format!("{EDGE}(?<x>{known_keys})"), None),
        rule(Key, r"(?i:bearer|authorization: *basic) +(?<x>[A-Za-z0-9._~+/=-]{6,})", None),
        rule(
            Key,
            r#"(?i:authorization["']?[:=] *["']?(?:token|api-?key|key|negotiate)) +(?<x>[A-Za-z0-9._~+/=-]{6,})"#,
            None,
        ),
        rule(Key, r"://(?<x>[^\s/@<>]+)@", None),
        rule(Key, r#"[?&](?:token|key|sig|signature)=(?<x>[^\s&"'<>]+)"#, Some(labelled_value)),
        rule(Key, r#"(?i:token|key)["']?[ \t]*[=:][ \t]*["']?(?<x>[A-Za-z0-9_+-]{20,})"#, Some(long_secret)),
        rule(Key, &assigned(KEY_LABEL), Some(labelled_key)),
        rule(Key, &format!(r#"(?i:api[_-]?keys?)["']? *[=:] *\[ *(?<x>{quoted}(?:, *{quoted})*)"#), Some(any_item)),
        rule(Key, &format!(r#"(?:^|[\s"'`])(?:{key_flag})(?:["'], *|[ \t]+){list}"#), Some(any_item)),
        rule(
            Email,
            r"(?<x>[A-Za-z0-9._%+-]+@[A-Za-z][A-Za-z0-9-]*(?:\.[A-Za-z0-9-]+)*\.(?<end>[A-Za-z]{2,}))",
            Some(email),
        ),
        rule(User, r"(?<x>[A-Za-z0-9._-]+@[A-Za-z][A-Za-z0-9-]*)(?::[~/]| ~| MINGW)", None),
        rule(User, r"(?<x>[A-Za-z0-9._-]+)@(?:[0-9]{1,3}\.){3}[0-9]", None),
        rule(User, &assigned(USER_LABEL), Some(labelled_value)),
        rule(Host, r"--host[ =](?<x>[A-Za-z][A-Za-z0-9.-]*)", Some(labelled_host)),
        rule(Host, r#"--rpc(?:[ =]|["'], *["'])(?<x>[A-Za-z][A-Za-z0-9.,:-]*)"#, Some(labelled_host)),
        rule(Host, &assigned(HOST_LABEL), Some(labelled_host)),
        rule(
            Host,
            r"(?i:https?|wss?|ssh|tcp)://(?:<key>@)?(?<x>[A-Za-z][A-Za-z0-9.-]*)(?<port>:[0-9])?",
            Some(url_host),
        ),
        rule(
            Host,
            &format!(
                r"{EDGE}(?<x>[A-Za-z0-9][A-Za-z0-9.-]*\.(?:local|lan|internal|localdomain|ts\.net|home\.arpa))(?:$|[\s:/,)])"
            ),
            None,
        ),
        rule(
            Host,
            r"(?:^|\s)(?:Linux|Darwin) (?<x>[A-Za-z][A-Za-z0-9.-]*) [0-9]+\.[0-9]+\.[0-9]+\S* (?:#[0-9]|Darwin)",
            None,
        ),
        rule(Serial, r"(?<x>(?:GPU|MIG)-[0-9a-fA-F]{8}[0-9a-fA-F-]{8,})", None),
        rule(Serial, &assigned(SERIAL_LABEL), Some(labelled_value)),
        rule(HomePath, &format!("(?<x>{head}(?:{homes}){tail})"), Some(home_path)),
        rule(
            HomePath,
            &format!(r#"(?:^|[\s"'`=:(\[])(?<x>(?:/root{EDGE}|~[a-z][a-z0-9_-]+/(?<first>{PART}+)){tail})"#),
            Some(home_path),
        ),
        rule(
            Path,
            &format!(
                r#"(?:^|[^A-Za-z0-9\\>])(?<x>(?:[A-Za-z]:(?:\\+|/)|\\\\[A-Za-z0-9.$-]+\\+)(?<first>{step}){tail})"#
            ),
            Some(home_path),
        ),
        rule(Path, &format!(r#"(?:^|[\s"'`=:,(\[]|file://)(?<x>/{PART}+(?<tail>(?:/+{step})+))"#), Some(unix_path)),
        rule(
            Address,
            &format!("{EDGE}(?<x>[0-9A-Fa-f]{{2}}(?:[:-][0-9A-Fa-f]{{2}}){{5}})(?:$|[^0-9A-Za-z:-])"),
            Some(hardware_address),
        ),
        rule(Address, r"(?<x>[0-9]+(?:\.[0-9]+){3,})(?<port>:[0-9])?", Some(ipv4)),
        rule(Address, r"(?<x>[0-9A-Za-z_]*(?::[0-9A-Za-z_]*){2,})", Some(ipv6)),
    ]
});

pub(super) fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the scrubber's patterns are valid")
}

/// Replaces all private text, and notes in `found` the kind of each piece.
pub(super) fn apply(text: &str, found: &mut Vec<Private>) -> String {
    let mut text = text.to_owned();
    for rule in RULES.iter() {
        let (mut scrubbed, mut copied) = (String::new(), 0);
        for captures in rule.regex.captures_iter(&text) {
            let Some(piece) = captures.name("x") else { continue };
            let replacement = match rule.judge {
                Some(judge) => judge(&text[..piece.start()], &captures),
                None => Some(String::new()),
            };
            if let Some(kept) = replacement {
                let quote = piece.as_str().get(..1).filter(|first| ["\"", "'"].contains(first)).unwrap_or_default();
                scrubbed.extend([&text[copied..piece.start()], quote, rule.private.placeholder(), &kept, quote]);
                copied = piece.end();
                found.push(rule.private);
            }
        }
        if copied > 0 {
            text = scrubbed + &text[copied..];
        }
    }
    text
}

/// What a JSON key or a flag says that `value` is. Of a dotted key, the last part counts.
pub(super) fn marked_by(label: &str, value: &str) -> Option<Private> {
    static LABELS: LazyLock<[(Regex, Private); 4]> = LazyLock::new(|| {
        [
            (KEY_LABEL, Private::Key),
            (USER_LABEL, Private::User),
            (HOST_LABEL, Private::Host),
            (SERIAL_LABEL, Private::Serial),
        ]
        .map(|(label, private)| (compile(&format!("^(?:{label})$")), private))
    });
    let label = label.rsplit('.').next().unwrap_or(label);
    match LABELS.iter().find(|(regex, _)| regex.is_match(label)) {
        Some((_, Private::Key)) if !labels::names_secret(label, value) => None,
        Some((_, private)) => is_a_value(value).then_some(*private),
        None => (["token", "key"].contains(&label) && looks_random(value)).then_some(Private::Key),
    }
}

/// False for what stands in place of a value: a placeholder, a variable, a mask, a flag, "none".
fn is_a_value(text: &str) -> bool {
    static STAND_IN: LazyLock<Regex> = LazyLock::new(|| {
        let variable =
            r"\$(?:[{(]|(?i:env):|$|(?:[A-Za-z_]+[0-9]?|[A-Z0-9_]+|[@*])(?:$|[^A-Za-z0-9_]))|%[A-Za-z0-9_]+%";
        let format = r"%(?:[(~]|[0-9a-z]?(?:$|[^A-Za-z0-9]))";
        compile(&format!(
            r"^(?:[<{{\[(]|--|\.\.\.|\*(?:.*\*)?$|\*\*\*|os\.environ|os\.getenv|args\.|{variable}|{format})"
        ))
    });
    let text = text.trim_matches([' ', '"', '\'', '\\']);
    let absent = ["", "null", "none", "true", "false", "n/a", "not", "unset", "localhost", "127.0.0.1", "0.0.0.0"];
    !absent.iter().any(|word| word.eq_ignore_ascii_case(text)) && !STAND_IN.is_match(text)
}

fn labelled_value(_: &str, found: &Captures) -> Option<String> {
    is_a_value(&found["x"]).then(String::new)
}

fn labelled_key(before: &str, found: &Captures) -> Option<String> {
    labelled_value(before, found).filter(|_| labels::names_secret(&found["label"], &found["x"]))
}

fn any_item(_: &str, found: &Captures) -> Option<String> {
    found["x"].split(',').any(is_a_value).then(String::new)
}

/// After a bare "token" or "key", only a long mix of letters and digits is a secret.
fn looks_random(text: &str) -> bool {
    let is_one_word = text.chars().all(|c| c.is_ascii_alphanumeric() || "_+-".contains(c));
    text.len() >= 20 && is_one_word && text.contains(char::is_numeric) && text.contains(char::is_alphabetic)
}

fn long_secret(_: &str, found: &Captures) -> Option<String> {
    looks_random(&found["x"]).then(String::new)
}

fn labelled_host(before: &str, found: &Captures) -> Option<String> {
    labelled_value(before, found).filter(|_| found["x"].parse::<Ipv4Addr>().is_err())
}

fn email(_: &str, found: &Captures) -> Option<String> {
    let file = ["gguf", "json", "txt", "svg", "toml", "service"].contains(&&found["end"]);
    (!file && !found["x"].starts_with("git@")).then(String::new)
}

/// Public sites stay; a name without a domain, or with a port, is somebody's machine.
fn url_host(_: &str, found: &Captures) -> Option<String> {
    let host = &found["x"];
    (host != "localhost" && (!host.contains('.') || found.name("port").is_some())).then(String::new)
}

/// Keeps the file's name, which says what was run, and nothing of the folders above it.
fn home_path(before: &str, found: &Captures) -> Option<String> {
    let word = before.rsplit(char::is_whitespace).next().unwrap_or_default();
    if word.ends_with("https:") || word.ends_with("http:") {
        return None;
    }
    let below = [found.name("tail"), found.name("first")].into_iter().flatten().find(|part| !part.is_empty());
    let name = below.and_then(|part| part.as_str().rsplit(['/', '\\']).next());
    Some(name.map(|name| format!("/{name}")).unwrap_or_default())
}

fn unix_path(before: &str, found: &Captures) -> Option<String> {
    home_path(before, found).filter(|_| !is_system_path(&found["x"]))
}

pub(super) fn is_system_path(path: &str) -> bool {
    let root = path.strip_prefix('/').and_then(|path| path.split('/').next());
    // People keep models on the RAM disk /dev/shm.
    root.is_some_and(|root| PUBLIC_ROOTS.contains(&root)) && !path.starts_with("/dev/shm/")
}

/// Six pairs of decimal digits with dashes are more likely a date and a time.
fn hardware_address(_: &str, found: &Captures) -> Option<String> {
    (!found["x"].contains('-') || found["x"].contains(char::is_alphabetic)).then(String::new)
}

/// Words after which four numbers are a version, in a sentence or as a JSON key.
const VERSION_WORDS: &str = "version|ver|driver|release|build|firmware|bios|cuda|cublas|cudnn|nvrtc|rocm|hip|wsl|linux|kernel\
    |compiler|engine|project|strata|llama.cpp|vllm|ollama|python|torch|sdk|toolkit|runtime|adrenalin";

/// Whether `text` is a version such as 31.0.21.5, which only its JSON key tells from an address.
pub(super) fn is_version(label: &str, text: &str) -> bool {
    static LABEL: LazyLock<Regex> =
        LazyLock::new(|| compile(&format!("(?i)version|driver|cuda|compiler|(?:^|[^a-z])(?:{VERSION_WORDS})s?$")));
    let is_dotted = text.contains('.') && text.chars().all(|c| c.is_ascii_digit() || c == '.');
    is_dotted && LABEL.is_match(label) && !text.parse().is_ok_and(is_home_network)
}

/// 10.x.x.x is left out, because versions reach 10.
fn is_home_network(address: Ipv4Addr) -> bool {
    address.is_private() && address.octets()[0] != 10
}

/// Four numbers are a version if the first is 0, as no machine's address is, or if the words before them say so.
fn ipv4(before: &str, found: &Captures) -> Option<String> {
    static VERSION: LazyLock<Regex> = LazyLock::new(|| {
        compile(&format!(r#"(?i)(?:[a-z][.-]?|==|(?:^|[^a-z])(?:{VERSION_WORDS})[a-z]*[ \t"'`*:=|(]*)$"#))
    });
    let address: Ipv4Addr = found["x"].parse().ok()?;
    let near = &before[before.floor_char_boundary(before.len().saturating_sub(32))..];
    let is_version = VERSION.is_match(near) && !is_home_network(address) && found.name("port").is_none();
    (!(address.is_loopback() || address.octets()[0] == 0 || is_version)).then(String::new)
}

/// `add::face` parses as an address, so one needs a group of digits as well.
fn ipv6(_: &str, found: &Captures) -> Option<String> {
    let text = &found["x"];
    let (bare, colon) =
        text.strip_suffix(':').filter(|bare| !bare.ends_with(':')).map_or((text, ""), |bare| (bare, ":"));
    let address: Ipv6Addr = bare.parse().ok()?;
    (address.segments()[0] >= 0x2000 && bare.contains(|c: char| c.is_ascii_digit())).then(|| colon.to_owned())
}
