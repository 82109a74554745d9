use serde_json::{Value, json};

use super::scripted::Scripted;
use crate::serving::rig::{CHAT, Server, TEXT, joined, with};

/// The reply's reasoning, content, first call's arguments and finish reason, which must be the same in a stream.
#[track_caller]
fn reply(server: &Server, more: Value) -> [String; 4] {
    let request =
        with(&json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "temperature": 0}), more);
    let pointers = |message: &str| {
        ["/reasoning_content", "/content", "/tool_calls/0/function/arguments"]
            .map(|field| format!("/choices/0/{message}{field}"))
            .into_iter()
            .chain(["/choices/0/finish_reason".into()])
    };
    let (whole, chunks) = ([server.ask(CHAT, &request)], server.stream(CHAT, &request));
    let fields = Vec::from_iter(pointers("message").map(|pointer| joined(&whole, &pointer)));
    assert_eq!(Vec::from_iter(pointers("delta").map(|pointer| joined(&chunks, &pointer))), fields);
    fields.try_into().unwrap()
}

fn tools(strict: bool) -> Value {
    let parameters = json!({"type": "object", "properties": {"old": {"type": "string"}}, "required": ["old"]});
    json!({"tools": [{"type": "function", "function": {"name": "edit", "strict": strict, "parameters": parameters}}]})
}

const CALL: &str = "\n<function=edit>\n<parameter=old>\nx = 1\n</parameter>\n</function>\n";

#[test]
fn a_spelled_think_tag_does_not_end_the_reasoning() {
    let model = Scripted::new(&["Cut at ", "</", "think>", " first.\n", "</think>", "\n\n", "[1]"]);
    let server = model.serve();
    let format = json!({"response_format": {"type": "json_object", "schema": {"type": "array"}}});
    for more in [json!({}), format, tools(true)] {
        assert_eq!(reply(&server, more), ["Cut at </think> first.", "[1]", "", "stop"]);
    }
}

#[test]
fn a_stop_string_bounds_the_answer_and_not_the_reasoning() {
    let model = Scripted::new(&["It says ", "Q:", " add.\n\n", "</think>", "\n\nFour.\n", "Q", ": more", " and more"]);
    let server = model.serve();
    for more in [json!({}), tools(false)] {
        let stops = with(&more, json!({"stop": ["Q:", "\n\n"]}));
        assert_eq!(reply(&server, stops), ["It says Q: add.", "Four.\n", "", "stop"]);
    }
    let cut = json!({"stop": "Q:", "max_tokens": 6});
    assert_eq!(reply(&server, cut), ["It says Q: add.", "Four.\nQ", "", "length"]);
    let text = server.ask(TEXT, &json!({"prompt": "Hi", "stop": "Q:", "temperature": 0}));
    assert_eq!((&text["choices"][0]["text"], &text["usage"]["completion_tokens"]), (&json!("It says "), &json!(2)));
}

#[test]
fn a_call_in_plain_tokens_is_a_quotation() {
    let model = Scripted::new(&["</think>", "So:\n", "<", "tool_call>", CALL, "</", "tool_call>", "\nThat is all."]);
    let (server, quotation) = (model.serve(), format!("So:\n<tool_call>{CALL}</tool_call>\nThat is all."));
    for more in [tools(false), tools(true), with(&tools(false), json!({"parallel_tool_calls": false}))] {
        assert_eq!(reply(&server, more), ["", &quotation, "", "stop"]);
    }
}

#[test]
fn a_call_between_its_tokens_is_made_whatever_stop_string_it_holds() {
    let model = Scripted::new(&["Hm.", "</think>", "\n\n", "<tool_call>", CALL, "</tool_call>"]);
    let server = model.serve();
    for more in [tools(false), tools(true), with(&tools(true), json!({"response_format": {"type": "json_object"}}))] {
        assert_eq!(reply(&server, with(&more, json!({"stop": "="}))), ["Hm.", "", r#"{"old":"x = 1"}"#, "tool_calls"]);
    }
}
