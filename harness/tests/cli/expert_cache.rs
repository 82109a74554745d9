//! Parity behind an expert cache, where the CPU's share makes a server's odds differ from boot to boot.

use serde_json::{Value, json};

use crate::bench::{Bench, Ended, SEED};

const ON_CARD: &str = "ran every expert on the card";
const WITH_SHARE: &str = "own CPU share";

fn cached(share: &str) -> Value {
    json!({"expert_cache": true, "settings": {"cpu_share": share, "prompt_cpu_share": share}})
}

fn parity(scripts: &[Value]) -> Ended {
    let (bench, mut line) = (Bench::new(), format!("parity --command './$WHICH {{port}}' --needles 2K {SEED}"));
    for (name, script) in ["x", "y", "z"].into_iter().zip(scripts) {
        bench.server(name, script.clone());
        line += &format!(" --arm {name}=WHICH={name}");
    }
    bench.run(&line).exits(0).passes_check()
}

#[test]
fn probes_run_on_the_card_so_the_floor_is_zero() {
    let ended = parity(&[cached("auto"), cached("auto")]);
    let parity = ended.json("parity.json");
    assert!(parity["floor"]["first_token_kl"] == 0.0 && parity["rows"][0]["verdict"] == "identical", "{parity}");
    for page in ["README.md", "METHODS.md"].map(|file| ended.text(file)) {
        assert!(page.contains(ON_CARD) && !page.contains(WITH_SHARE), "{page}");
    }
}

#[test]
fn an_arm_with_another_share_is_probed_with_it_and_has_a_floor_of_its_own() {
    let ended = parity(&[cached("auto"), cached("auto"), cached("0.5")]);
    let parity = ended.json("parity.json");
    assert!(parity["floor"]["first_token_kl"] == 0.0 && parity["rows"][0]["verdict"] == "identical", "{parity}");
    assert!(parity["floor_with_cpu_share"]["first_token_kl"].as_f64() > Some(0.01), "{parity}");
    assert!(parity["rows"][1]["all_on_card"] == false && parity["rows"][1]["verdict"] == "not-measurable", "{parity}");
    ended.says(&format!("x and y {ON_CARD}")).says(&format!("x and z ran with each server's {WITH_SHARE}"));
}

#[test]
fn the_noise_of_a_build_that_cannot_be_asked_is_in_the_floor() {
    let mut older = cached("auto");
    older["lacks"] = json!(["all_on_card"]);
    let ended = parity(&[cached("auto"), older]).says(WITH_SHARE);
    assert_eq!(ended.json("parity.json")["rows"][0]["verdict"], "not-measurable");
}
