//! A request that asks for its stage times.

use serde_json::{Value, json};

use super::rig::{CHAT, Server, TEXT, question, with};

#[test]
fn stage_times_come_only_when_asked_for_and_change_no_reply() {
    let server = Server::start(&[]);
    let text = json!({"prompt": "Hello there", "seed": 1, "ignore_eos": true});
    for (route, body) in [(CHAT, question("Hello")), (TEXT, text)] {
        let plain = with(&body, json!({"max_tokens": 5, "cache_prompt": false}));
        let asking = with(&plain, json!({"profile": true}));
        let (reply, unprofiled) = (server.ask(route, &asking), server.ask(route, &plain));
        assert_eq!(reply["choices"], unprofiled["choices"]);
        assert_eq!(unprofiled["strata"].get("stages"), None);
        for reply in [reply, server.stream(route, &asking).pop().unwrap()] {
            for phase in ["prompt", "decode"] {
                let stages = reply["strata"]["stages"].as_array().unwrap();
                let rows: Vec<&Value> = stages.iter().filter(|row| row["phase"] == phase).collect();
                for stage in ["attention", "head", "idle"] {
                    assert!(rows.iter().any(|row| row["stage"] == stage), "no {stage} in {phase}: {reply}");
                }
                assert!((rows.iter().map(|row| row["share"].as_f64().unwrap()).sum::<f64>() - 1.0).abs() < 1e-9);
            }
        }
        assert_eq!(server.post(route, &with(&plain, json!({"profile": "yes"}))).status(), 400);
    }
}
