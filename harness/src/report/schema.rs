//! The `results` of schema 1, the format of the original Strata's benchmark script: rows, and summaries of them.
//!
//! Writing our files and checking the original's use the same sums.

use serde_json::{Map, Value, json};

use crate::analyse::summary::Summary;

pub const CHAT_SUMMARIES: [&str; 5] = ["decode_tps", "ttft_s", "generated_tokens", "prompt_tokens", "prompt_tps"];
pub const PROMPT_SUMMARIES: [&str; 5] = ["prompt_tps", "ttft_s", "prompt_tokens", "reused_tokens", "decode_tps"];

fn is_ok(row: &&Value) -> bool {
    row["ok"] == true
}

pub fn summarise<'a>(rows: impl IntoIterator<Item = &'a Value>, key: &str) -> Option<Summary> {
    Summary::of(rows.into_iter().filter(is_ok).filter_map(|row| row[key].as_f64()))
}

/// Counts of tokens are written as integers.
pub fn summary_json(key: &str, summary: Option<Summary>) -> Value {
    let number =
        |value: f64| if key.ends_with("_tokens") && value.fract() == 0.0 { json!(value as i64) } else { json!(value) };
    summary.map_or(Value::Null, |Summary { median, min, max, n }| {
        json!({"median": number(median), "min": number(min), "max": number(max), "n": n as u64})
    })
}

pub fn request_summaries(rows: &[Value], keys: &[&str]) -> Map<String, Value> {
    keys.iter().map(|&key| (key.to_owned(), summary_json(key, summarise(rows, key)))).collect()
}

/// A session is its turns from 0. Sums over a session count only those without a failed turn.
pub fn agent_summaries(sessions: &[Vec<Value>]) -> Vec<(&'static str, Option<Summary>)> {
    let whole = || sessions.iter().filter(|turns| turns.len() > 1 && turns.iter().all(|turn| is_ok(&turn)));
    let later = || sessions.iter().flat_map(|turns| turns.iter().skip(1));
    let each = |figure: fn(&[Value]) -> Option<f64>| Summary::of(whole().filter_map(|turns| figure(turns)));
    vec![
        ("hit_pct", each(hit_pct)),
        (
            "reread_tokens",
            each(|turns| over_turns(turns, |before, turn| Some((before - turn["reused_tokens"].as_f64()?).max(0.0)))),
        ),
        ("new_tokens", each(|turns| over_turns(turns, new_tokens))),
        ("turn_ttft_s", summarise(later(), "ttft_s")),
        ("last_turn_prompt_tokens", each(|turns| turns.last()?["prompt_tokens"].as_f64())),
        ("turn_decode_tps", summarise(later(), "decode_tps")),
        ("first_turn_ttft_s", summarise(sessions.iter().filter_map(|turns| turns.first()), "ttft_s")),
        ("turn_prompt_tps", summarise(later(), "prompt_tps")),
    ]
}

/// What a turn adds and the cache does not hold. An engine may hold a little more than was written, such as drafts.
fn new_tokens(before: f64, turn: &Value) -> Option<f64> {
    let known = before.max(turn["reused_tokens"].as_f64().unwrap_or(0.0));
    Some((turn["prompt_tokens"].as_f64()? - known).max(0.0))
}

fn hit_pct(turns: &[Value]) -> Option<f64> {
    let total = |key: &str| over_turns(turns, |_, turn| turn[key].as_f64());
    Some(100.0 * total("reused_tokens")? / total("prompt_tokens")?)
}

/// Sums `term` over the turns after the first. Its first argument is the conversation's length before the turn.
fn over_turns(turns: &[Value], term: impl Fn(f64, &Value) -> Option<f64>) -> Option<f64> {
    let length = |turn: &Value| Some(turn["prompt_tokens"].as_f64()? + turn["generated_tokens"].as_f64()?);
    turns.windows(2).map(|pair| term(length(&pair[0])?, &pair[1])).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_that_the_cache_holds_beyond_the_reply_are_not_new() {
        let turn = |prompt, reused| json!({"ok": true, "prompt_tokens": prompt, "reused_tokens": reused, "generated_tokens": 10});
        let summaries = agent_summaries(&[vec![turn(100, 0), turn(200, 112), turn(300, 205)]]);
        let median = |wanted| summaries.iter().find(|(key, _)| *key == wanted).unwrap().1.unwrap().median;
        assert_eq!((median("new_tokens"), median("reread_tokens")), (88.0 + 90.0, 5.0));
    }
}
