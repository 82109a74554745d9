//! Random weights know no JSON, so whatever fits a schema here was held to it.

use serde_json::{Value, json};

use super::rig::{CHAT, Server, TEXT, joined, question, with};

fn schema() -> Value {
    let properties =
        json!({"size": {"enum": ["small", "large"]}, "count": {"type": "integer", "minimum": 1, "maximum": 3}});
    json!({"type": "object", "properties": properties, "required": ["size", "count"], "additionalProperties": false})
}

#[track_caller]
fn assert_fits(text: &Value) {
    let order: Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
    let fitting = ["small", "large"].map(|size| [1, 2, 3].map(|count| json!({"size": size, "count": count})));
    assert!(fitting.as_flattened().contains(&order), "{order}");
}

#[test]
fn content_and_strict_calls_fit_their_schemas_streamed_or_not() {
    let server = Server::start(&["--max-context=2048"]);
    let format = json!({"type": "json_schema", "json_schema": {"name": "order", "strict": true, "schema": schema()}});
    let tool = |name| json!({"type": "function", "function": {"name": name, "strict": true, "parameters": schema()}});
    let forced = json!({"tools": [tool("buy"), tool("sell")], "tool_choice": "required", "parallel_tool_calls": false});
    for seed in 0..3 {
        let request = with(&question("Hello"), json!({"seed": seed, "max_tokens": 900}));
        let formatted = with(&request, json!({"response_format": format}));
        let answer = &server.ask(CHAT, &formatted)["choices"][0];
        assert_eq!(answer["finish_reason"], "stop");
        assert_fits(&answer["message"]["content"]);
        assert_eq!(joined(&server.stream(CHAT, &formatted), "/choices/0/delta/content"), answer["message"]["content"]);

        let answer = &server.ask(CHAT, &with(&request, forced.clone()))["choices"][0];
        assert_eq!(answer["finish_reason"], "tool_calls");
        assert_fits(&answer["message"]["tool_calls"][0]["function"]["arguments"]);
    }
}

#[test]
fn a_strict_tool_changes_no_reply_that_does_not_call_it() {
    let server = Server::start(&["--max-context=2048"]);
    let function = json!({"name": "buy", "strict": true, "parameters": schema()});
    // Bytes that are no text are all that the grammar forbids here.
    let bans: Value = (128..256).map(|byte| (byte.to_string(), -100)).collect();
    let request = with(&question("Hello"), json!({"logit_bias": bans, "return_token_ids": true}));
    let chat = with(&request, json!({"tools": [{"type": "function", "function": function}]}));
    let mut text = with(&request, json!({"prompt": server.ask("/tokenize", &chat)["tokens"]}));
    text["messages"].take();
    let [guided, free] =
        [(CHAT, chat), (TEXT, text)].map(|(route, body)| server.ask(route, &body)["choices"][0]["token_ids"].take());
    assert!(guided == free && free.as_array().unwrap().len() == 12, "{guided} {free}");
}

#[test]
fn a_schema_is_enforced_or_refused_before_the_first_token() {
    let server = Server::start(&[]);
    let request = |schema: Value| {
        with(
            &question("Hello"),
            json!({"max_tokens": 200, "response_format": {"type": "json_object", "schema": schema}}),
        )
    };
    let range = 10u64.pow(16)..=10u64.pow(17);
    let reply =
        server.ask(CHAT, &request(json!({"type": "integer", "minimum": range.start(), "maximum": range.end()})));
    let content = reply["choices"][0]["message"]["content"].as_str().unwrap();
    assert!(range.contains(&content.trim().parse().unwrap()), "{content}");

    let overlapping = json!({"oneOf": [{"type": "integer"}, {"type": "number"}]});
    let endless = json!({"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]});
    for schema in [overlapping, endless, json!({"type": "string", "pattern": r"^(\w+\s?){1,500}$", "minLength": 50})] {
        let refused = server.post(CHAT, &with(&request(schema), json!({"stream": true})));
        assert_eq!(refused.status(), 400);
        assert_eq!(refused.json::<Value>().unwrap()["error"]["param"], "response_format");
    }
}
