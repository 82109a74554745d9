use serde_json::{Value, json};
use strata_engine::synth::Synthesis;

use super::rig::{Server, TEXT, with};

#[test]
#[ignore = "needs an NVIDIA card"]
fn on_a_card_conversations_that_take_turns_in_vram_get_the_same_replies() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("tiny.gguf");
    Synthesis::new("tiny-qwen4exp").write(&model).unwrap();
    let [resident, spilling] = ["--kv-resident=1000000", "--kv-resident=512"].map(|flag| {
        let flags = ["--backend=cuda", "--model", model.to_str().unwrap(), "--max-context=1024", "--spec=1", flag];
        let server = Server::start(&flags);
        let turn = |(chat, tokens): (u32, u32)| {
            let prompt = Vec::from_iter((0..tokens).map(|at| (at * at / 7 + chat) % 256));
            let reply = server.ask(TEXT, &json!({"prompt": prompt, "max_tokens": 20, "seed": 1, "logprobs": 1}));
            (reply["choices"].clone(), reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap())
        };
        [(0, 700), (1, 500), (2, 100), (0, 800), (1, 600)].map(turn)
    });
    assert_eq!(spilling, resident);
    // A text prompt's checkpoint is from before its last tokens.
    assert_eq!(spilling.map(|(_, cached)| cached), [0, 0, 0, 700 - 8, 500 - 8]);
}

#[test]
#[ignore = "needs an NVIDIA card to itself"]
fn on_a_card_too_small_for_the_model_replies_and_metrics_report_the_cache() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("granite.gguf");
    Synthesis::new("granite").write(&model).unwrap();
    let serve =
        |flags: &[&str]| Server::start(&[&["--backend=cuda", "--model", model.to_str().unwrap()], flags].concat());
    let request = json!({"prompt": (1000..1040).collect::<Vec<_>>(), "max_tokens": 32, "seed": 1, "ignore_eos": true});
    let request = with(&request, json!({"logprobs": 1}));
    let probe = json!({"prompt": request["prompt"], "positions": [30, 38, 39], "decode": 2});
    let logprobs = |server: &Server| server.post("/logprobs", &probe).error_for_status().unwrap().bytes().unwrap();
    let server = serve(&["--spec=1"]);
    let (resident, resident_logprobs) = (server.ask(TEXT, &request), logprobs(&server));
    let resident_cold = server.ask(TEXT, &with(&request, json!({"cache_prompt": false})));
    assert_eq!(server.ask(TEXT, &request)["choices"], resident["choices"]);
    drop(server);
    assert_eq!(resident["strata"]["expert_cache"], Value::Null);

    for (run_ahead, share) in [("on", "0"), ("off", "0"), ("on", "0.5")] {
        let shares = ["--cpu-share", share, "--prompt-cpu-share", share];
        let server = serve(&[&["--spec=1", "--vram-budget-mib=1300", "--run-ahead", run_ahead], &shares[..]].concat());
        let props: Value = server.get("/props").json().unwrap();
        assert_eq!(props["settings"]["run_ahead"], run_ahead == "on");
        let reply = server.ask(TEXT, &request);
        if share == "0" {
            assert_eq!(reply["choices"], resident["choices"]);
        }
        let [hits, misses, on_cpu, prompt_bytes, decode_bytes] =
            ["hits", "misses", "cpu_misses", "prompt_bytes", "decode_bytes"]
                .map(|name| server.metric(&format!("expert_{name}_total")));
        // With a seed, the first token takes a decode pass too: through 24 layers, with 8 experts in each.
        assert_eq!(hits + misses, f64::from(32 * 24 * 8));
        assert!(hits > 0.0 && misses > 0.0 && (on_cpu > 0.0) == (share != "0"), "{hits} {misses} {on_cpu}");
        let reported = |field: &str| reply["strata"]["expert_cache"][field].as_f64().unwrap();
        assert!((reported("hit_rate") - hits / (hits + misses)).abs() < 1e-9);
        assert!((reported("cpu_share") - on_cpu / misses).abs() < 1e-9);
        assert_eq!([reported("prompt_bytes_moved"), reported("decode_bytes_moved")], [prompt_bytes, decode_bytes]);
        assert_eq!(reported("prompt_cpu_experts"), server.metric("expert_prompt_cpu_total"));
        assert_eq!(reported("prompt_cpu_experts") > 0.0, share != "0");

        let on_card = server.ask(TEXT, &with(&request, json!({"all_on_card": true, "cache_prompt": false})));
        assert_eq!(on_card["choices"], resident_cold["choices"]);
        assert_eq!(logprobs(&server), resident_logprobs);
        assert_eq!(server.metric("expert_cpu_misses_total"), on_cpu);
    }
}

#[test]
#[ignore = "needs an NVIDIA card to itself"]
fn on_a_card_little_ram_and_a_split_give_the_resident_models_replies() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("granite.gguf");
    Synthesis::new("granite").write(&model).unwrap();
    let common = ["--backend=cuda", "--model", model.to_str().unwrap(), "--spec=1", "--cpu-share=0", "--prefill=256"];
    let serve = |flags: &[&str]| Server::start(&[&common, &["--max-context=2048"][..], flags].concat());
    let request =
        json!({"prompt": Vec::from_iter(1000..2000), "max_tokens": 32, "seed": 1, "ignore_eos": true, "logprobs": 1});
    let expected = serve(&[]).ask(TEXT, &request)["choices"].clone();
    let little_ram = ["--vram-budget-mib=1300", "--ram-budget-mib=1400"];
    for (flags, cards) in [
        (&little_ram[..], json!([0])),
        (&["--gpu=0,0,0"], json!([0, 0, 0])),
        (&["--gpu=0,0", "--vram-budget-mib=1100"], json!([0, 0])),
    ] {
        let server = serve(flags);
        let reply = server.ask(TEXT, &request);
        assert_eq!(reply["choices"], expected, "{flags:?}");
        assert_eq!(reply["strata"]["expert_cache"]["disk_bytes_read"].as_u64() > Some(0), flags == little_ram);
        assert_eq!(server.get("/props").json::<Value>().unwrap()["settings"]["gpus"], cards);
    }
}
