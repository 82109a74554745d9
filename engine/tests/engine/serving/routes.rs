use serde_json::{Value, json};

use super::rig::{CHAT, Server, TEXT, joined, question, strata, with};

#[test]
fn the_log_and_props_show_the_settings_in_force() {
    let environment = [
        ("STRATA_HIP_PROMPT_F16", "1"),
        ("STRATA_PF_FUSED", "0"),
        ("STRATA_PF_SWITCH_MIN_T", "7"),
        ("STRATA_PREFILL_EQUAL", ""),
    ];
    let server = Server::of(strata("serve").envs(environment).args(["--prefill=64", "--switch-min-tokens=100"]));
    assert!(server.log.contains("device: reference"), "{}", server.log);
    assert!(server.log.contains("prompt-gemm f16, fused-experts off for prompts of 100 tokens"), "{}", server.log);

    let props: Value = server.get("/props").json().unwrap();
    let expected = json!({"max_context": 512, "chunk_tokens": 64, "prefill_equal": false, "prompt_gemm": "f16",
        "fused_experts": false, "switch_min_tokens": 100});
    assert_eq!(with(&props["settings"], expected), props["settings"]);
    assert_eq!(props["model"]["synthetic"], true);
    assert_eq!(server.get("/v1/models").json::<Value>().unwrap()["data"][0]["id"], props["model"]["name"]);
    assert_eq!(
        server.get("/health").json::<Value>().unwrap(),
        json!({"status": "ok", "service": "strata", "loaded": true})
    );

    for (tokens, gemm) in [(99, "f32"), (100, "f16")] {
        let plan = server.ask("/plan", &json!({"tokens": tokens}));
        assert_eq!(plan, json!({"chunks": [64, tokens - 64], "prompt_gemm": gemm, "fused_experts": false}));
        let reply = server.ask(TEXT, &json!({"prompt": vec![5; tokens], "max_tokens": 1, "cache_prompt": false}));
        assert_eq!(reply["strata"], with(&plan, json!({"checkpoint_tail": 0})));
    }
}

#[test]
fn a_stream_says_what_a_whole_reply_says() {
    let server = Server::start(&[]);
    let request = with(&question("Hello"), json!({"cache_prompt": false, "stream_options": {"include_usage": true}}));
    let (whole, chunks) = (server.ask(CHAT, &request), server.stream(CHAT, &request));
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), whole["choices"][0]["message"]["content"]);
    assert_eq!(joined(&chunks, "/choices/0/delta/role"), "assistant");
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "length");
    let last = chunks.last().unwrap();
    assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &whole["usage"]));
    assert_eq!((&whole["usage"]["completion_tokens"], &last["timings"]["predicted_n"]), (&json!(12), &json!(12)));
    assert_eq!(chunks.iter().filter(|chunk| chunk.get("usage").is_some()).count(), 1);
    assert_ne!(server.ask(CHAT, &with(&request, json!({"seed": 2})))["choices"], whole["choices"]);
    assert_eq!(server.metric("generated_tokens_total"), 36.0);
}

#[test]
fn tokenize_gives_the_very_tokens_that_a_chat_reads() {
    let server = Server::start(&[]);
    let request = with(&question("Hello"), json!({"return_token_ids": true}));
    let tokenized = server.ask("/tokenize", &request);
    assert_eq!(server.ask("/tokenize", &json!({"content": tokenized["prompt"]}))["tokens"], tokenized["tokens"]);

    let chat = server.ask(CHAT, &request);
    let text = server.ask(TEXT, &with(&request, json!({"messages": null, "prompt": tokenized["tokens"]})));
    assert_eq!(chat["choices"][0]["token_ids"], text["choices"][0]["token_ids"]);
    assert_eq!(chat["usage"]["prompt_tokens"], tokenized["count"]);
    let cached = tokenized["count"].as_u64().unwrap() - 1;
    assert_eq!(text["usage"]["prompt_tokens_details"]["cached_tokens"], cached);
    assert_eq!((&text["timings"]["cache_n"], &text["timings"]["prompt_n"]), (&json!(cached), &json!(1)));
}

#[test]
fn parts_and_the_developer_role_mean_what_strings_and_system_do() {
    let server = Server::start(&[]);
    let tokenize = |messages: Value| server.ask("/tokenize", &json!({"messages": messages}));
    let parts = json!([{"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]);
    let strings = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a\nb"}]);
    assert_eq!(tokenize(parts), tokenize(strings));
}

#[test]
fn tool_results_follow_the_order_of_their_calls() {
    let server = Server::start(&[]);
    let prompt = |order: [&str; 2]| {
        let calls = ["a", "b"].map(|id| json!({"id": id, "function": {"name": "f"}}));
        let [one, two] = order.map(|id| json!({"role": "tool", "tool_call_id": id, "content": format!("result {id}")}));
        let messages = json!([{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": calls}, one, two]);
        server.ask("/tokenize", &json!({"messages": messages}))["prompt"].as_str().unwrap().to_owned()
    };
    let swapped = prompt(["b", "a"]);
    assert!(swapped.find("result a").unwrap() < swapped.find("result b").unwrap() && swapped == prompt(["a", "b"]));
}

#[test]
fn tool_choice_hides_the_tools_or_opens_the_call() {
    let server = Server::start(&[]);
    let prompt = |choice: Value| {
        let tools = ["first_tool", "second_tool"].map(|name| json!({"type": "function", "function": {"name": name}}));
        let request = with(&question("Hi"), json!({"tools": tools, "tool_choice": choice}));
        server.ask("/tokenize", &request)["prompt"].as_str().unwrap().to_owned()
    };
    let auto = prompt(json!("auto"));
    assert!(auto.contains("first_tool") && !prompt(json!("none")).contains("first_tool"));
    let named = prompt(json!({"type": "function", "function": {"name": "second_tool"}}));
    assert!(named.rsplit("<tool_call>").next().unwrap().contains("second_tool") && named.len() > auto.len(), "{named}");
}

#[test]
fn timings_and_metrics_count_drafts() {
    let server = Server::start(&[]);
    let timings =
        server.ask(TEXT, &json!({"prompt": vec![7; 20], "max_tokens": 30, "logit_bias": {"7": 100}}))["timings"].take();
    assert!(
        timings["draft_n"].as_u64().unwrap() > 10 && timings["draft_n_accepted"] == timings["draft_n"],
        "{timings}"
    );
    assert_eq!(timings["draft_n"].as_f64(), Some(server.metric("draft_tokens_accepted_total")));
}

#[test]
fn whole_vocabulary_logprobs_agree_with_a_reply() {
    let server = Server::start(&["--prefill=4"]);
    let response = server.post("/logprobs", &json!({"prompt": [3, 1, 4, 1, 5, 9, 2], "positions": [0, 4, 6]}));
    let vocabulary: usize = response.headers()["strata-vocabulary"].to_str().unwrap().parse().unwrap();
    let values: Vec<f32> =
        response.bytes().unwrap().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
    let rows: Vec<&[f32]> = values.chunks(vocabulary).collect();
    assert_eq!(rows.len(), 3);
    assert!(rows.iter().all(|row| (row.iter().map(|value| value.exp()).sum::<f32>() - 1.0).abs() < 1e-4));

    let reply = server.ask(TEXT, &json!({"prompt": [3, 1, 4, 1, 5], "max_tokens": 1, "temperature": 0, "logprobs": 3}));
    let mut best = rows[1].to_vec();
    best.sort_by(|a, b| b.total_cmp(a));
    let logprobs = &reply["choices"][0]["logprobs"];
    assert_eq!(logprobs["token_logprobs"], json!([best[0]]));
    assert_eq!(logprobs["top_logprobs"][0].as_object().unwrap().values().cloned().collect::<Value>(), json!(best[..3]));

    let chat = server.ask(CHAT, &with(&question("Hi"), json!({"temperature": 0, "logprobs": true, "top_logprobs": 2})));
    let entries = chat["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert_eq!(entries.len(), 12);
    assert!(entries.iter().all(|entry| entry["top_logprobs"][0]["logprob"].as_f64() >= entry["logprob"].as_f64()));
}
