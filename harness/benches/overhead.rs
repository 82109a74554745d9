//! What the harness adds to a first-token time, and how well it reads a fast stream.
//!
//! A server in this process answers 20 ms after it has a request, then sends 5,000 tokens a second, and notes when it
//! really wrote. The harness measures it by its own clock, and the two accounts are compared.

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/cli/http.rs"]
mod http;

use std::io::Result;
use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use http::Exchange;
use serde_json::json;
use strata_bench::record::{Clock, Metric, Records};

const TOKENS: u32 = 2500;
const RUNS: &str = "21";

/// Seconds to the first token, and tokens a second after it.
type Truth = (f64, f64);

fn answer(mut exchange: Exchange, truths: &Sender<Truth>) -> Result<()> {
    let asked = Instant::now();
    let words = exchange.body["messages"][0]["content"].as_str().unwrap_or_default().split_whitespace().count();
    match exchange.path.as_str() {
        "/v1/chat/completions" => {}
        "/tokenize" => return exchange.json(200, json!({"tokens": vec![1; words]})),
        _ => return exchange.json(404, json!({})),
    }
    let tokens = exchange.body["max_tokens"].as_u64().unwrap_or(1) as u32;
    let piece = format!("data: {}\n\n", json!({"choices": [{"delta": {"content": "word "}}]}));
    exchange.begin(200, "text/event-stream")?;
    let mut written = Vec::new();
    for token in 0..tokens {
        let due = asked + Duration::from_millis(20) + token * Duration::from_micros(200);
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        written.push(asked.elapsed().as_secs_f64());
        exchange.send(&piece)?;
    }
    if tokens == TOKENS {
        let _ = truths.send((written[0], f64::from(tokens - 1) / (written[written.len() - 1] - written[0])));
    }
    let usage = json!({"prompt_tokens": words, "completion_tokens": tokens});
    exchange.event(json!({"choices": [{"delta": {}, "finish_reason": "length"}], "usage": usage}))
}

fn main() -> anyhow::Result<()> {
    let (listener, folder) = (TcpListener::bind("127.0.0.1:0")?, tempfile::tempdir()?);
    let url = format!("http://{}", listener.local_addr()?);
    let (sender, truths) = mpsc::channel();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let _ = Exchange::read(stream).and_then(|exchange| answer(exchange, &sender));
        }
    });

    std::fs::write(folder.path().join("suite.toml"), format!("[prompts]\nlengths = ['4K']\nmax_tokens = {TOKENS}"))?;
    let mut harness = Command::new(env!("CARGO_BIN_EXE_strata-bench"));
    harness.args(["--url", &url, "--suite", "suite.toml", "--runs", RUNS, "--out", "results"]);
    let output = harness.current_dir(&folder).output()?;
    anyhow::ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let result = folder.path().join("results").read_dir()?.next().ok_or(anyhow::anyhow!("no result folder"))??;
    let records = Records::read(&result.path())?;

    let boots = records.boots();
    let errors = boots[0].requests().filter(|request| request.counts()).zip(truths.try_iter());
    let errors = errors.filter_map(|(request, (first_s, rate))| {
        let measured = request.value(Metric::DecodeTps, Clock::Harness)?;
        Some((1e3 * (request.ttft_s? - first_s), 100.0 * (measured / rate - 1.0).abs()))
    });
    let (added_ms, rate_pct): (Vec<f64>, Vec<f64>) = errors.unzip();
    for (name, mut values) in [("ms added to the first token", added_ms), ("% error at 5,000 tokens/s", rate_pct)] {
        values.sort_by(f64::total_cmp);
        println!(
            "{name}: median {:.3}, worst {:.3}, of {}",
            values[values.len() / 2],
            values[values.len() - 1],
            values.len()
        );
    }
    Ok(())
}
