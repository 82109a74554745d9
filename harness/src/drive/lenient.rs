//! Reads the numbers and errors that servers write in more than one way.

use serde_json::Value;

use super::Fault;

/// A whole number, which some servers write as a float.
pub fn count(value: &Value) -> Option<u32> {
    value.as_f64().filter(|number| (0.0..=f64::from(u32::MAX)).contains(number)).map(|number| number as u32)
}

pub fn error_in(body: &Value) -> Option<Fault> {
    let error = body.get("error").filter(|error| !error.is_null()).or((body["object"] == "error").then_some(body))?;
    let message = error["message"].as_str().or(error.as_str());
    Some(Fault::other(message.map_or_else(|| one_line(&error.to_string()), one_line)))
}

/// A server's words, short enough for an error line.
pub fn one_line(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    words.take(300).collect::<Vec<_>>().join(" ").chars().take(300).collect()
}
