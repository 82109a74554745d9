//! The spellings in which one value can reach a file.

/// What shells and JSON put between the characters of a value that they quote.
const QUOTING: &str = r#"["'\\]*"#;

/// A pattern for `value` as it is, shell-quoted, URL-encoded, or escaped for JSON, Python, Rust or HTML, in any mix
/// and in either case.
pub fn pattern(value: &str) -> String {
    value.chars().map(character).collect::<Vec<_>>().join(QUOTING)
}

/// A pattern for any of the values, which prefers a longer one. Without values it matches nothing.
pub fn any_of<'a>(values: impl IntoIterator<Item = &'a String>) -> String {
    let mut values: Vec<&String> = values.into_iter().collect();
    values.sort_by_key(|value| std::cmp::Reverse(value.len()));
    let patterns: Vec<String> = values.into_iter().map(|value| pattern(value)).collect();
    if patterns.is_empty() { r"[^\s\S]".into() } else { format!("(?:{})", patterns.join("|")) }
}

fn character(c: char) -> String {
    if c.is_ascii_alphanumeric() {
        return format!("[{}{}]", c.to_ascii_lowercase(), c.to_ascii_uppercase());
    }
    let (text, code) = (c.to_string(), u32::from(c));
    let bytes = |prefix: &str| text.bytes().map(|byte| format!("{prefix}{byte:02x}")).collect::<String>();
    let utf16: String = text.encode_utf16().map(|unit| format!(r"\\+u{unit:04x}")).collect();
    let escapes = [bytes("%(?:25)*"), bytes(r"\\+x"), utf16, format!(r"\\+u\{{{code:x}\}}|&\#(?:0*{code}|x{code:x});")];
    let by_name = match c {
        ' ' => r"|\s+|\+",
        '\t' => r"| |\\+t",
        '&' => "|&amp;",
        '<' => "|&lt;",
        '>' => "|&gt;",
        '"' => "|&quot;",
        '\'' => "|&apos;",
        _ => "",
    };
    format!("(?:(?i-u:{}){by_name}|{})", escapes.join("|"), regex::escape(&text))
}

/// Whether text that follows `before` starts a word. An escape such as `%20` or `\n` ends in a letter or a digit, but
/// stands for something else.
pub fn starts_word(before: &str) -> bool {
    match before.as_bytes() {
        [.., b'%', _, _] | [.., b'\\', b'n' | b'r' | b't'] | [.., b'\\', b'u', _, _, _, _] => true,
        _ => !before.ends_with(is_in_word),
    }
}

pub fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}
