//! These download their model once.

use serde_json::{Value, json};

use super::rig::{CHAT, Server, fixture, joined, with};

fn serve(model: &str) -> Server {
    Server::start(&["--backend=cpu", "--threads=1", "--max-context=2048", "--model", model])
}

fn assert_token_ids_equal_transformers(server: &Server, name: &str) {
    let fixture = fixture(&format!("vocabulary-{name}"));
    let tokenize = |text| server.ask("/tokenize", &json!({"content": text}))["tokens"].take();
    assert_eq!(fixture["texts"].as_array().unwrap().iter().map(tokenize).collect::<Value>(), fixture["expected"]);
}

fn weather_request() -> Value {
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]});
    let function =
        json!({"name": "get_weather", "description": "Get the current weather in a city", "parameters": parameters});
    let question = json!({"role": "user", "content": "What is the weather in Oslo?"});
    let tools = json!([{"type": "function", "function": function}]);
    json!({"messages": [question], "tools": tools, "temperature": 0, "max_tokens": 40})
}

#[test]
fn smollm2_answers_and_its_next_turn_reads_only_what_is_new() {
    let server = serve("HuggingFaceTB/SmolLM2-135M-Instruct");
    assert_token_ids_equal_transformers(&server, "smollm2");
    let question = json!({"role": "user", "content": "What is the capital of France?"});
    let first = server.ask(CHAT, &json!({"messages": [question], "temperature": 0, "max_tokens": 200}));
    let answer = &first["choices"][0]["message"];
    assert!(answer["content"].as_str().unwrap().contains("Paris"), "{answer}");
    assert_eq!(first["choices"][0]["finish_reason"], "stop");
    let second = server.ask(CHAT, &json!({"messages": [question, answer, question], "max_tokens": 1}));
    assert_eq!(second["timings"]["cache_n"], first["usage"]["total_tokens"].as_u64().unwrap() - 1);
}

/// With its log-probabilities, so that any difference in rounding shows.
fn assert_a_reply_repeats_from_the_cache(server: &Server, seeds: std::ops::Range<u32>) {
    for seed in seeds {
        let question =
            json!({"role": "user", "content": format!("{seed} is my lucky number. Tell me a story about it.")});
        let sampling = if seed == 0 { json!({"temperature": 0}) } else { json!({"temperature": 1, "seed": seed}) };
        let request = with(&json!({"messages": [question], "max_tokens": 24, "logprobs": true}), sampling);
        let [first, again] = [(); 2].map(|()| server.ask(CHAT, &request));
        assert_eq!(first["choices"], again["choices"]);
        assert_eq!(again["timings"]["prompt_n"], 1);
    }
}

#[test]
fn smollm2_gives_the_same_reply_when_a_seeded_or_greedy_request_is_sent_again() {
    assert_a_reply_repeats_from_the_cache(&serve("HuggingFaceTB/SmolLM2-135M-Instruct"), 0..3);
}

#[test]
fn a_model_whose_template_has_no_tools_can_be_made_to_call_one() {
    let server = serve("HuggingFaceTB/SmolLM2-135M-Instruct");
    let request = with(&weather_request(), json!({"tool_choice": "required", "parallel_tool_calls": false}));
    let whole = &server.ask(CHAT, &request)["choices"][0];
    let call = &whole["message"]["tool_calls"][0];
    assert_eq!(
        (&whole["finish_reason"], &call["function"]["name"]),
        (&json!("tool_calls"), &json!("get_weather")),
        "{whole}"
    );
    let chunks = server.stream(CHAT, &request);
    assert_eq!(joined(&chunks, "/choices/0/delta/tool_calls/0/function/name"), "get_weather");
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "tool_calls");
}

#[test]
#[ignore = "downloads 2.7 GB"]
fn granite_completes_a_tool_round_trip() {
    let server = serve("ibm-granite/granite-3.1-1b-a400m-instruct");
    assert_token_ids_equal_transformers(&server, "granite");
    assert_a_reply_repeats_from_the_cache(&server, 0..8);
    let request = weather_request();
    let question = &request["messages"][0];

    let asking = &server.ask(CHAT, &request)["choices"][0];
    let call = &asking["message"]["tool_calls"][0];
    assert_eq!(asking["finish_reason"], "tool_calls");
    assert_eq!(call["function"], json!({"name": "get_weather", "arguments": r#"{"city":"Oslo"}"#}));
    let chunks = server.stream(CHAT, &request);
    assert_eq!(joined(&chunks, "/choices/0/delta/tool_calls/0/function/arguments"), call["function"]["arguments"]);

    let result = json!({"role": "tool", "tool_call_id": call["id"], "content": r#"{"celsius": 17}"#});
    let answer = server.ask(CHAT, &with(&request, json!({"messages": [question, asking["message"], result]})));
    assert!(answer["choices"][0]["message"]["content"].as_str().unwrap().contains("17"), "{answer}");
}
