//! The cell `image`, and the parity probes with a picture.

use std::collections::BTreeSet;

use serde_json::json;

use crate::bench::{Bench, SEED, assert_near};

/// How every PNG file starts, in base64.
const PNG: &str = "iVBORw0KGgo";

const ENGINE: &str = "-- --backend cpu --threads 1 --max-context 1100";

/// A tiny model with its encoder beside it, a suite of two pictures of 80 tokens, and a text for one short probe.
fn seeing() -> Bench {
    let bench = Bench::new();
    bench.run("__engine synth --model tiny-qwen4exp --mmproj -o model.gguf").exits(0);
    bench.write("suite.toml", "[image]\npictures = 2\nwidth = 320\nheight = 256\nmax_tokens = 4");
    bench.write("text.txt", &strata_suites::notes(1, 2000)[..2000]);
    bench
}

#[test]
fn the_engine_encodes_every_timed_picture_and_parity_notices_an_arm_that_scales_them_down() {
    let arms = "--arms default --arm 'small=--image-max-tokens 20' --boots 2 --parity-text text.txt --needles none";
    let ended = seeing().run(&format!("--suite suite.toml {arms} {SEED} {ENGINE}")).exits(0).passes_check();
    let (requests, readme) = (ended.requests(), ended.text("README.md"));
    for request in &requests {
        let images = request.images.unwrap();
        assert!(request.counts() && (images.count, images.encoded) == (1, 1), "{request:?}");
        assert!(images.encode_ms > Some(0.0) && images.encode_ms < request.timings.unwrap().prompt_ms, "{request:?}");
    }
    // The boots are default, small, small and default.
    let hashes: Vec<_> = requests.iter().map(|request| &request.prompt_hash).collect();
    assert!(hashes[..2] == hashes[2..4] && hashes[4..6] == hashes[6..] && BTreeSet::from_iter(&hashes).len() == 4);
    assert_eq!(requests[0].prompt_tokens.unwrap() - requests[2].prompt_tokens.unwrap(), 80 - 20);
    assert!(ended.row("small", "image", "ttft_s")["ratio"].is_f64());
    assert!(readme.contains("Encoding (ms)") && readme.contains("of unlike work") && !ended.publishes(PNG));

    let row = &ended.json("parity.json")["rows"][0];
    let (picture, floor) = (&row["with_picture"], &row["floor_with_picture"]);
    assert!(row["forced_kl"] == 0.0 && row["verdict"] != "identical" && picture["prompts"] == 3, "{row}");
    for kl in ["first_token_kl", "forced_kl", "decode_kl"] {
        assert!(picture[kl].as_f64() > Some(0.0) && floor[kl] == 0.0, "{row}");
    }
}

#[test]
fn paired_arms_never_find_each_others_picture_in_the_cache() {
    let flags = "--suite suite.toml --paired --arms default,f16 --boots 2 --runs 1 --no-parity";
    let requests = seeing().run(&format!("{flags} {SEED} {ENGINE}")).exits(0).passes_check().requests();
    assert_eq!(requests.iter().map(|request| request.images.unwrap().encoded).collect::<Vec<_>>(), [1; 8]);
}

#[test]
fn an_encoder_that_the_engine_found_by_itself_may_not_change() {
    let bench = seeing();
    let run = |flags: &str| {
        let line = format!("--suite suite.toml --binary a=./wrapper --runs 1 {SEED} {ENGINE} {flags}");
        bench.run(&line)
    };
    let engine = format!("exec '{}' __engine \"$@\"", env!("CARGO_BIN_EXE_strata-bench"));
    bench.program("wrapper", &format!("[ $1 = doctor ] && printf x >> mmproj-model.gguf\n{engine}"));
    run("--mmproj none").exits(2).says("does not say that it reads images");
    run("").exits(1).says("mmproj-model.gguf has another size");
}

#[test]
fn where_an_arm_cannot_see_pictures_are_skipped_or_refused_if_they_were_named() {
    let (bench, seeing) = (Bench::new(), json!({"vision": "silently"}));
    bench.write("suite.toml", "[chat]\n[image]");
    let ended = bench.abba(seeing.clone(), json!({}), "--suite suite.toml --boots 1").exits(0).passes_check();
    let skipped = &ended.json("results-a.json")["results"]["skipped"];
    for name in ["image", "parity with a picture"] {
        assert!(skipped[name].as_str().unwrap().starts_with("the server of b does not say"), "{skipped}");
    }
    assert!(ended.requests().iter().all(|request| request.cell == "chat"));
    assert!(bench.abba(seeing, json!({}), "--cells image").exits(2).says("image cannot run").folder.is_none());
    bench.lone(json!({"vision": "silently", "context": 400}), "--cells image --runs 1").exits(0);
    bench.lone(json!({"vision": "silently", "context": 64}), "--cells image").exits(2).says("the context is 64");

    let of_text = bench.abba(json!({}), json!({}), "--cells chat --boots 1").exits(0);
    assert!(!of_text.publishes("picture") && !of_text.publishes("vision"));
}

#[test]
fn another_server_is_timed_with_the_seeds_pictures_and_probed_through_its_chat() {
    let run = || {
        let other = json!({"vision": "silently", "gain_pct": 10, "picture_logprobs": "tilted"});
        Bench::new().abba(json!({"vision": "silently"}), other, "--cells image --boots 2").exits(0).passes_check()
    };
    let (ended, again) = (run(), run());
    assert_near(&ended.row("b", "image", "prompt_tps")["ratio"], 1.1);
    assert_eq!(ended.requests()[0].prompt_hash, again.requests()[0].prompt_hash);
    let row = &ended.json("parity.json")["rows"][0];
    assert!(row["verdict"] == "differs" && row["reason"].as_str().unwrap().contains("with a picture"), "{row}");
}

#[test]
fn a_picture_that_was_not_encoded_is_in_no_speed_and_one_that_is_quoted_in_no_file() {
    for (vision, cause) in [("ignores", "without reading the picture"), ("has seen", "cache"), ("quotes", "<picture>")]
    {
        let ended = Bench::new().lone(json!({"vision": vision}), "--cells image --runs 1").exits(1).says(cause);
        assert!(ended.requests().len() == 3 && ended.requests().iter().all(|request| !request.counts()));
        assert!(ended.text("README.md").contains("No speed was measured") && !ended.publishes(PNG));
    }
}
