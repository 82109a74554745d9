//! Whole experiments on servers whose true speeds are known.

use std::collections::BTreeSet;

use serde_json::json;
use strata_bench::record::{Event, Phase};

use crate::bench::{Bench, SEED, assert_near};

#[test]
fn boots_run_in_abba_order_on_the_same_prompts_and_find_the_true_gain() {
    let bench = Bench::new();
    let ended = bench.abba(json!({}), json!({"gain_pct": 10}), "--long --boots 4 --clients 3").exits(0).passes_check();
    assert_eq!(bench.starts(), "ab".to_owned() + "abbabaab");
    for (cell, metric) in [("4K", "prompt_tps"), ("32K", "prompt_tps"), ("chat", "decode_tps")] {
        let row = ended.row("b", cell, metric);
        assert_near(&row["ratio"], 1.1);
        assert_eq!(row["verdict"], "faster");
    }

    let records = ended.records();
    let boots = records.boots();
    let prompts = |arm| -> Vec<_> {
        boots.iter().filter(|boot| boot.arm == arm).flat_map(|boot| boot.requests()).map(|r| &r.prompt_hash).collect()
    };
    assert_eq!(prompts(0), prompts(1));
    assert_eq!(prompts(0).iter().collect::<BTreeSet<_>>().len(), prompts(0).len());
    for boot in &boots {
        let warm_ups = boot.requests().take_while(|request| request.phase == Phase::WarmUp);
        assert_eq!(warm_ups.filter_map(|request| request.target_tokens).collect::<Vec<_>>(), [4096, 8192]);
        assert!(boot.requests().all(|request| request.target_tokens.is_none_or(|n| request.prompt_tokens == Some(n))));
        assert!(boot.events().any(|event| matches!(event, Event::Sample(sample) if sample.ram_mib.is_some())));
    }
    let results = &ended.json("results-a.json")["results"];
    let session = &results["agent"]["sessions"][0];
    let added = session[5]["prompt_tokens"].as_f64().unwrap() - session[0]["prompt_tokens"].as_f64().unwrap();
    assert!((added - 5.0 * (2700.0 + 64.0)).abs() <= 5.0, "five turns and their replies added {added} tokens");
    assert_eq!(results["clients"]["clients"], 3);
    assert!(ended.row("b", "clients", "total_tps")["low"].is_f64());
    assert_eq!(ended.json("parity.json")["rows"][0]["needles"][0]["found"], 1);
    assert!(!ended.folder().join(".resume").exists());
}

#[test]
fn a_layout_control_takes_out_what_the_builds_differ_by_everywhere() {
    let patched = json!({"chunk": 2000, "equal_chunks": true, "gain_pct": 1.1, "layout_gain_pct": 3.1});
    let flags = "--cells 2300,2700 --control layout --boots 2 --no-parity";
    let ended = Bench::new().abba(json!({"chunk": 2000}), patched, flags).exits(0).passes_check();
    assert_eq!(ended.records().control(), Some("4000"));
    let row = ended.row("b", "2300", "prompt_tps");
    assert_near(&row["ratio"], 1.011 * 1.031);
    assert_near(&row["corrected"]["ratio"], 1.031);
}

#[test]
fn a_layout_control_corrects_no_cell_that_the_arms_cut_alike() {
    let run = |cells: &str| {
        let patched = json!({"chunk": 2000, "equal_chunks": true, "gain_pct": 5});
        Bench::new().abba(
            json!({"chunk": 2000}),
            patched,
            &format!("--cells {cells} --control layout --boots 2 --no-parity"),
        )
    };
    assert!(run("1000,4000").exits(2).says("cannot act").folder.is_none());
    let ended = run("1000,2300").exits(0).says("faster at 1000 (uncorrected)");
    assert!(ended.row("b", "1000", "prompt_tps")["corrected"].is_null());
    assert_eq!(ended.row("b", "2300", "prompt_tps")["corrected"]["verdict"], "equivalent");
}

#[test]
fn flags_reach_one_side_or_are_said_to_reach_both() {
    let flags = "--cells 300 --boots 1 --no-parity --arm 'b=--spec 1' -- --threads 2";
    let records =
        Bench::new().abba(json!({}), json!({}), flags).exits(0).says("Both programs get `--threads 2`").records();
    let commands: Vec<String> = records.experiment.plan.arms.iter().map(|arm| arm.command[2..].join(" ")).collect();
    assert_eq!(commands, ["--threads 2", "--threads 2 --spec 1"]);
}

#[test]
fn until_decided_stops_at_the_first_look_that_settles_it() {
    let bench = Bench::new();
    let flags = "--cells 300 --until-decided --no-parity --fail-on slower";
    bench.abba(json!({}), json!({"gain_pct": -20}), flags).exits(3).says("Decided after 8 boots").passes_check();
    assert_eq!(bench.starts().len(), 2 + 8);
}

#[test]
fn a_needle_that_one_arm_misses_fails_parity() {
    let bench = Bench::new();
    bench.server("x", json!({}));
    bench.server("y", json!({"fault": "forgets"}));
    let line = "parity --command './$WHICH {port}' --arm x=WHICH=x --arm y=WHICH=y --needles 2K:10,90 --fail-on parity";
    let ended = bench.run(&format!("{line} {SEED}")).exits(3).passes_check();
    assert_eq!(bench.starts(), "xy".to_owned() + "xyx");
    assert_eq!(
        ended.json("parity.json")["baseline_needles"][1],
        json!({"tokens": 2048, "depth_pct": 90, "found": 1, "asked": 1})
    );
}

#[test]
fn a_suites_cell_beyond_the_context_is_skipped_with_the_reason() {
    let ended = Bench::new().lone(json!({"context": 8192}), "--runs 1").exits(0).passes_check();
    let results = &ended.json("results-default.json")["results"];
    assert!(results["skipped"]["16K"].as_str().unwrap().contains("8192") && results["skipped"]["agent"].is_string());
    assert_near(&results["prompts"]["4K"]["prompt_tps"]["median"], 1000.0);
}

#[test]
fn the_originals_config_gives_folder_port_key_and_environment() {
    let bench = Bench::new();
    bench.server("real", json!({"key": "from-the-file"}));
    std::fs::create_dir_all(bench.path("original/serve")).unwrap();
    std::fs::write(bench.path("original/serve/server.py"), "").unwrap();
    let config = json!({"api_key": "from-the-file", "env": {"HSA_OVERRIDE_GFX_VERSION": "10.3.0", "UNSET": null}});
    std::fs::write(bench.path("original/strata-x.json"), format!("\u{feff}{config}\r\n")).unwrap();
    bench.program("python", r#"echo "$* with $HSA_OVERRIDE_GFX_VERSION,$STRATA_HIP_PROMPT_F16"; exec ../real $7"#);

    let mut command = bench
        .command(&format!("--config original/strata-x.json --arms default,f16 --quick --cells 300 --boots 1 {SEED}"));
    command.env("PATH", format!("{}:{}", bench.path("").display(), std::env::var("PATH").unwrap()));
    let ended = bench.ended(command.output().unwrap()).exits(0).passes_check();
    let log = ended.text("engine-log-f16.txt");
    assert!(
        log.contains("serve/server.py --engine strata --config strata-x.json --port") && log.contains("10.3.0,1"),
        "{log}"
    );
    assert!(!ended.text("experiment.json").contains("from-the-file"));
    assert!(!ended.records().experiment.plan.arms[0].env.contains_key("UNSET"));

    ["original/.venv/bin", "original/configs"]
        .iter()
        .for_each(|folder| std::fs::create_dir_all(bench.path(folder)).unwrap());
    std::fs::rename(bench.path("python"), bench.path("original/.venv/bin/python")).unwrap();
    std::fs::rename(bench.path("original/strata-x.json"), bench.path("original/configs/x.json")).unwrap();
    let mut command =
        bench.command(&format!("--config original/configs/x.json --quick --cells 300 --boots 1 --name own {SEED}"));
    let log = bench.ended(command.output().unwrap()).exits(0).text("engine-log-default.txt");
    assert!(log.contains("/x.json --port"), "{log}");
}
