//! `strata bench`: raw speed, without a server or a tokenizer.
//!
//! Prompts are random tokens, and decode is fed random tokens too, so that no model can loop on a few experts. Each
//! decode step waits for its token. One run warms up, and the median of the others counts.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use strata_kernels::backend::{Chunk, MAX_DECODE_ROWS, Row, Sampling};

use crate::load::Model;
use crate::session::Planner;
use crate::settings::{MAX_CONTEXT, Settings};
use crate::{load, models};

#[derive(clap::Args)]
pub struct Arguments {
    /// Prompt lengths in tokens; K is 1,024
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1K", value_parser = token_count)]
    prompts: Vec<usize>,

    /// Tokens to decode after each prompt
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u16))]
    decode: u16,

    /// Tokens in each decode pass, as when drafts are verified and all of them stand
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=MAX_DECODE_ROWS as i64))]
    rows: Vec<u8>,

    /// Timed runs of each length, after one that warms up
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,

    /// Drop the n-gram table from RAM before every run
    #[arg(long)]
    cold_table: bool,

    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    kernel: super::kernel::Arguments,

    #[command(flatten)]
    settings: Settings,
}

pub(super) fn token_count(text: &str) -> Result<usize, String> {
    let (digits, unit) = text.trim().strip_suffix(['K', 'k']).map_or((text.trim(), 1), |digits| (digits, 1024));
    let count = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(unit));
    count
        .filter(|count| (1..=MAX_CONTEXT).contains(count))
        .ok_or_else(|| format!("expected 1 to {MAX_CONTEXT} tokens, such as 500 or 4K"))
}

#[derive(Serialize)]
struct Measurement {
    prompt_tokens: usize,
    decode_tokens: usize,
    decode_rows: usize,
    chunks: Vec<usize>,
    f16_products: bool,
    fused_experts: bool,
    prompt_tps: Option<f64>,
    decode_tps: Option<f64>,
    /// Of weights alone, and only for passes of one row.
    decode_gb_per_s: Option<f64>,
    warm_up: Rates,
    runs: Vec<Rates>,
}

#[derive(Clone, Copy, Serialize)]
struct Rates {
    prompt_tps: f64,
    decode_tps: Option<f64>,
    /// The parts of the prompt's and the decode's time that went to the n-gram table.
    prompt_table_ms: Option<f64>,
    decode_table_ms: Option<f64>,
    /// With an expert cache: its hits in decode, the CPU's share of the misses, and all bytes of experts moved.
    expert_hit_rate: Option<f64>,
    expert_cpu_share: Option<f64>,
    expert_bytes_moved: Option<u64>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { prompts, decode, rows: pass_rows, runs, cold_table, json, kernel, settings } = arguments;
    if kernel.kernel {
        return super::kernel::run(&kernel, json, &settings);
    }
    let needed = prompts.iter().max().unwrap_or(&0) + usize::from(decode);
    let settings =
        Settings { max_context: settings.max_context.or(Some(needed.min(MAX_CONTEXT))), cache_mib: 0, ..settings };
    let weights = load::open_weights(&settings.model)?;
    let context = models::config_of(&weights)?.trained_context.min(settings.max_context.unwrap_or(needed));
    ensure!(needed <= context, "the longest prompt and its decode take {needed} tokens, but the context is {context}");

    let start = Instant::now();
    let mut model = Model::load(&weights, &*load::open_device(&settings)?, &settings, 0)?;
    let load_seconds = start.elapsed().as_secs_f64();
    model.map_all_pages()?;
    let (device, synthetic) = (model.device().clone(), if weights.is_synthetic() { ", random weights" } else { "" });
    tracing::info!("model: {} ({}, {}{synthetic})", weights.name(), weights.architecture(), weights.quantization());
    tracing::info!("device: {} ({}, {})", device.name, device.backend, device.kernels);

    if !json {
        println!("  prompt   prompt tok/s   decode rows   decode tok/s   weight GB/s");
    }
    let mut rows = Vec::new();
    for (prompt, pass) in prompts.iter().flat_map(|&prompt| pass_rows.iter().map(move |&pass| (prompt, pass))) {
        let row = measure(&mut model, &settings, prompt, (decode.into(), pass.into()), runs, cold_table)?;
        if !json {
            let [prompt_tps, decode_tps, bandwidth] = [row.prompt_tps, row.decode_tps, row.decode_gb_per_s]
                .map(|rate| rate.map_or("-".into(), |rate| format!("{rate:.1}")));
            println!("{prompt:>8} {prompt_tps:>14} {decode:>8} {pass:>4} {decode_tps:>14} {bandwidth:>13}");
        }
        rows.push(row);
    }

    let (peak, footprint) = (peak_ram_bytes(), model.footprint());
    if !json {
        let (peak, file) =
            (peak.map_or("unknown".into(), |bytes| format!("{} MiB", bytes >> 20)), weights.file_bytes() >> 20);
        println!(
            "peak RAM {peak}; file {file} MiB; KV cache {} MiB; loaded in {load_seconds:.1} s",
            footprint.kv >> 20
        );
        return Ok(());
    }
    let report = serde_json::json!({
        "schema": 1,
        "model": weights.name(),
        "architecture": weights.architecture(),
        "quantization": weights.quantization(),
        "synthetic": weights.is_synthetic(),
        "backend": device.backend,
        "device": device.name,
        "kernels": device.kernels,
        "cold_table": cold_table,
        "load_s": load_seconds,
        "file_bytes": weights.file_bytes(),
        "kv_bytes": footprint.kv,
        "vram_bytes": device.free_vram.map(|_| footprint.total()),
        "peak_ram_bytes": peak,
        "bytes_per_token": model.facts().bytes_per_token,
        "rows": rows,
    });
    println!("{report}");
    Ok(())
}

fn measure(
    model: &mut Model,
    settings: &Settings,
    prompt: usize,
    (decode, pass_rows): (usize, usize),
    runs: u16,
    cold_table: bool,
) -> Result<Measurement> {
    let (chunks, prefill_path) =
        (Planner::new(settings, model.limits().chunk).chunks(prompt), settings.prefill_path(prompt));
    let (vocabulary, greedy) = (model.facts().vocabulary as u32, vec![Sampling::GREEDY; pass_rows]);
    let mut rng = fastrand::Rng::with_seed(prompt as u64);
    let mut run = || {
        let tokens: Vec<u32> = (0..prompt + decode).map(|_| rng.u32(..vocabulary)).collect();
        if cold_table {
            model.evict_ngram_table().context("--cold-table")?;
        }
        let traffic_before = model.traffic();
        let (begun, table_begun) = (Instant::now(), model.ngram_time());
        let mut start = 0;
        for (index, length) in chunks.iter().enumerate() {
            let (own, later) = tokens[start..].split_at(*length);
            let next = &later[..chunks.get(index + 1).copied().unwrap_or(0)];
            model.prompt_before(&Chunk { prefill_path, ..Chunk::new(start, own) }, next)?;
            start += length;
        }
        model.head(chunks[chunks.len() - 1] - 1, &greedy[..1])?;
        let (read, table_read) = (Instant::now(), model.ngram_time());
        let row = |position| Row { sequence: 0, position, token: tokens[position] };
        for pass in (prompt..tokens.len()).map(row).collect::<Vec<_>>().chunks(pass_rows) {
            model.decode(pass, &greedy[..pass.len()])?;
        }
        let decode_tps = (decode > 0).then(|| decode as f64 / read.elapsed().as_secs_f64());
        ensure!(model.logits(0..1)?.iter().all(|logit| logit.is_finite()), "the logits are not finite");
        let milliseconds = |from: Option<Duration>, to: Option<Duration>| Some((to? - from?).as_secs_f64() * 1e3);
        let traffic = model.traffic().zip(traffic_before).map(|(after, before)| after - before);
        Ok(Rates {
            prompt_tps: prompt as f64 / (read - begun).as_secs_f64(),
            decode_tps,
            prompt_table_ms: milliseconds(table_begun, table_read),
            decode_table_ms: milliseconds(table_read, model.ngram_time()),
            expert_hit_rate: traffic.and_then(|traffic| traffic.hit_rate()),
            expert_cpu_share: traffic.and_then(|traffic| traffic.cpu_share()),
            expert_bytes_moved: traffic.map(|traffic| traffic.prompt_bytes + traffic.decode_bytes),
        })
    };
    let warm_up = run()?;
    let runs = (0..runs).map(|_| run()).collect::<Result<Vec<_>>>()?;
    let decode_tps = median(runs.iter().filter_map(|run| run.decode_tps).collect());
    Ok(Measurement {
        prompt_tokens: prompt,
        decode_tokens: decode,
        decode_rows: pass_rows,
        chunks,
        f16_products: prefill_path.f16_products,
        fused_experts: prefill_path.fused_experts && model.facts().has_experts,
        prompt_tps: median(runs.iter().map(|run| run.prompt_tps).collect()),
        decode_tps,
        decode_gb_per_s: decode_tps
            .filter(|_| pass_rows == 1)
            .map(|rate| rate * model.facts().bytes_per_token as f64 / 1e9),
        warm_up,
        runs,
    })
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}

/// The most that was ever resident, mapped weights included. Only Linux says.
fn peak_ram_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok())?;
    Some(kibibytes << 10)
}
