//! Streams with known times, on a clock that only the script moves.

use std::cell::Cell;

use futures_util::FutureExt;
use serde_json::json;

use super::*;
use crate::record::{Clock, Metric};

/// Each item is bytes and the millisecond at which they arrive.
fn play(script: Vec<(u32, Vec<u8>)>) -> (Request, Result<(), Fault>) {
    let clock = Cell::new(0.0);
    let bytes = futures_util::stream::iter(script).map(|(ms, bytes)| {
        clock.set(f64::from(ms) / 1e3);
        Ok(bytes)
    });
    let mut reply = Reply::new(Request { max_tokens: 16, ..Request::default() }, false);
    let outcome = read(bytes, || clock.get(), &mut reply).now_or_never().unwrap();
    (reply.request, outcome)
}

fn event(ms: u32, data: Value) -> (u32, Vec<u8>) {
    (ms, format!("data: {data}\r\n\r\n").into_bytes())
}

fn delta(ms: u32, delta: Value) -> (u32, Vec<u8>) {
    event(ms, json!({"choices": [{"delta": delta, "finish_reason": null}]}))
}

fn text(ms: u32, text: &str) -> (u32, Vec<u8>) {
    delta(ms, json!({"content": text}))
}

fn finish(ms: u32, mut extra: Value) -> (u32, Vec<u8>) {
    extra["choices"] = json!([{"delta": {}, "finish_reason": "length"}]);
    event(ms, extra)
}

fn succeeds(script: Vec<(u32, Vec<u8>)>) -> Request {
    let (request, outcome) = play(script);
    outcome.unwrap();
    request
}

fn decode_rate(request: &Request) -> Option<f64> {
    request.value(Metric::DecodeTps, Clock::Harness).map(|rate| (rate * 1e6).round() / 1e6)
}

#[test]
fn a_role_chunk_and_comments_are_not_the_first_token() {
    let role = delta(2, json!({"role": "assistant", "content": ""}));
    let request = succeeds(vec![role, (90, b": ping\n\n".into()), text(500, "a"), finish(510, json!({}))]);
    assert_eq!((request.ttft_s, request.pieces), (Some(0.5), 1));
}

#[test]
fn late_usage_gives_counts_but_does_not_lengthen_the_decode() {
    let usage = json!({"prompt_tokens": 50, "completion_tokens": 2});
    for last in [json!({"choices": [], "usage": usage}), json!({"usage": usage})] {
        let request = succeeds(vec![text(100, "a"), text(200, "b"), finish(250, json!({})), event(900, last)]);
        assert_eq!((request.prompt_tokens, decode_rate(&request)), (Some(50), Some(10.0)));
    }
}

#[test]
fn reasoning_or_a_tool_call_alone_is_a_success() {
    let call = json!({"tool_calls": [{"index": 0, "function": {"name": "search"}}]});
    for piece in [json!({"reasoning_content": "hm"}), json!({"reasoning": "hm", "content": null}), call] {
        assert_eq!(succeeds(vec![delta(300, piece), finish(400, json!({}))]).ttft_s, Some(0.3));
    }
}

#[test]
fn several_tokens_in_a_chunk_are_counted_from_usage() {
    let end = finish(300, json!({"usage": {"completion_tokens": 9}}));
    assert_eq!(decode_rate(&succeeds(vec![text(100, "a"), text(200, "bcde"), text(300, "fghi"), end])), Some(40.0));
}

#[test]
fn everything_in_one_chunk_has_no_decode_rate() {
    let request = succeeds(vec![text(100, "abcdefghij"), finish(180, json!({"usage": {"completion_tokens": 10}}))]);
    assert_eq!((request.generated_tokens, decode_rate(&request)), (Some(10), None));
}

#[test]
fn any_cut_of_the_bytes_gives_the_same_record() {
    let events = [text(0, "né"), text(0, "日本🙂"), finish(0, json!({"usage": {"completion_tokens": 4}}))];
    let bytes: Vec<u8> = events.into_iter().flat_map(|(_, bytes)| bytes).collect();
    let whole = succeeds(vec![(0, bytes.clone())]);
    assert_eq!(whole.text_hash, Some(short_hash("né日本🙂")));
    for cut in 0..bytes.len() {
        assert_eq!(succeeds(vec![(0, bytes[..cut].into()), (0, bytes[cut..].into())]), whole, "cut at {cut}");
    }
    assert_eq!(succeeds(bytes.iter().map(|&byte| (0, vec![byte])).collect()), whole);
    assert_eq!(succeeds(vec![(0, bytes.trim_ascii_end().into())]), whole);
}

#[test]
fn an_error_inside_the_stream_is_a_failure_with_its_message() {
    let named = (30, b"event: error\ndata: {\"message\": \"out of memory\"}\n\n".to_vec());
    let (object, bare) = (json!({"error": {"message": "out of memory"}}), json!({"error": "out of memory"}));
    for error in [named, event(30, object), event(30, bare)] {
        let (_, outcome) = play(vec![text(10, "a"), text(20, "b"), error, finish(40, json!({}))]);
        assert!(outcome.unwrap_err().message.contains("out of memory"));
    }
}

#[test]
fn a_stream_without_a_finish_reason_is_a_failure() {
    for end in ["", "data: [DONE]\n\n"] {
        assert!(play(vec![text(10, "a"), (20, end.into())]).1.unwrap_err().message.contains("finish reason"));
    }
}

#[test]
fn missing_counts_are_unknown() {
    for extra in [json!({}), json!({"usage": {"prompt_tokens": 0, "completion_tokens": 0}, "timings": {}})] {
        let request = succeeds(vec![text(10, "a"), text(20, "b"), finish(20, extra)]);
        assert_eq!((request.prompt_tokens, request.generated_tokens, request.timings), (None, None, None));
        assert_eq!(request.value(Metric::PromptTps, Clock::Harness), None);
    }
}

#[test]
fn both_ways_of_counting_the_cache_agree() {
    let timings = json!({"timings": {"prompt_n": 100, "cache_n": 900}});
    let usage = json!({"usage": {"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 900}}});
    for extra in [timings, usage] {
        let request = succeeds(vec![text(10, "a"), finish(10, extra)]);
        assert_eq!((request.prompt_tokens, request.reused_tokens), (Some(1000), Some(900)));
        assert_eq!(request.read_tokens(), Some(100));
    }
}
