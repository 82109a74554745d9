//! `strata bench`: raw speed on a [`Workload`]. One run warms up, and the median of the others counts.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Serialize;

use super::bench_images;
use super::workload::{Case, Drafts, Heading, Run, Workload, load_model};
use crate::load::{self, Model};
use crate::models::Blueprint;
use crate::settings::Settings;
use crate::weights::Weights;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    workload: Workload,

    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,

    /// Run nothing, but write each run's tokens as a line of JSON, for another engine to read
    #[arg(long, value_name = "FILE")]
    save_tokens: Option<PathBuf>,

    /// Also time the vision encoder, on images of so many tokens
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    images: Vec<usize>,

    #[command(flatten)]
    kernel: super::kernel::Arguments,

    #[command(flatten)]
    settings: Settings,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    heading: Heading,
    kernels: String,
    load_s: f64,
    file_bytes: u64,
    kv_bytes: usize,
    vram_bytes: Option<usize>,
    peak_ram_bytes: Option<u64>,
    bytes_per_token: u64,
    rows: Vec<Measurement>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    images: Vec<bench_images::Measurement>,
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
    /// The rate at which weights are read. It is given only for passes of one row.
    decode_gb_per_s: Option<f64>,
    warm_up: Rates,
    runs: Vec<Rates>,
}

impl Measurement {
    /// The rows of a pass, or with drafts their mean.
    fn rows_text(&self) -> String {
        let drafts: Option<usize> = self.runs.iter().map(|run| Some(run.drafts?.draft_n)).sum();
        let passes: usize = self.runs.iter().map(|run| run.decode_passes).sum();
        drafts
            .map_or(self.decode_rows.to_string(), |drafts| format!("{:.1}", 1.0 + drafts as f64 / passes.max(1) as f64))
    }
}

#[derive(Clone, Copy, Serialize)]
struct Rates {
    prompt_tps: f64,
    decode_tps: Option<f64>,
    /// The rate of the decode's first 24 tokens.
    opening_tps: Option<f64>,
    decode_passes: usize,
    #[serde(flatten)]
    drafts: Option<Drafts>,
    /// The parts of the prompt's and the decode's time that went to the n-gram table.
    prompt_table_ms: Option<f64>,
    decode_table_ms: Option<f64>,
    /// With an expert cache: its hits in decode, the CPU's share of the misses, and all bytes of experts moved.
    expert_hit_rate: Option<f64>,
    expert_cpu_share: Option<f64>,
    expert_bytes_moved: Option<u64>,
    /// From the model's file.
    expert_bytes_read: Option<u64>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { workload, json, save_tokens, images, kernel, settings } = arguments;
    if kernel.kernel {
        return super::kernel::run(&kernel, json, &settings);
    }
    let (weights, settings) = workload.open(settings)?;
    let settings = if images.is_empty() { settings } else { load::with_encoder_found(&weights, settings)? };
    if let Some(path) = save_tokens {
        let lines = token_lines(&workload, &weights, &settings)?;
        return std::fs::write(&path, lines).with_context(|| format!("cannot save the tokens to {}", path.display()));
    }
    let start = Instant::now();
    let mut model = load_model(&weights, &*load::open_device(&settings)?, &settings)?;
    let load_seconds = start.elapsed().as_secs_f64();

    if !json {
        workload.drafts_notice().iter().for_each(|notice| println!("{notice}"));
        println!("  prompt   prompt tok/s   decode rows   decode tok/s   weight GB/s");
    }
    let mut rows = Vec::new();
    for case in workload.cases(&weights, &model, &settings) {
        let (prompt, decode) = (case.prompt_tokens, case.decode_tokens);
        let row = measure(&mut model, case, workload.runs)?;
        if !json {
            let [prompt_tps, decode_tps, bandwidth] = [row.prompt_tps, row.decode_tps, row.decode_gb_per_s]
                .map(|rate| rate.map_or("-".into(), |rate| format!("{rate:.1}")));
            let pass = row.rows_text();
            println!("{prompt:>8} {prompt_tps:>14} {decode:>8} {pass:>4} {decode_tps:>14} {bandwidth:>13}");
        }
        rows.push(row);
    }

    let images = images.into_iter().map(|tokens| bench_images::measure(&mut model, tokens, workload.runs.into()));
    let images = images.collect::<Result<Vec<_>>>()?;

    let (peak, footprint) = (peak_ram_bytes(), model.footprint());
    if !json {
        images.iter().for_each(|image| println!("{image}"));
        let (peak, file) =
            (peak.map_or("unknown".into(), |bytes| format!("{} MiB", bytes >> 20)), weights.file_bytes() >> 20);
        println!(
            "peak RAM {peak}; file {file} MiB; KV cache {} MiB; loaded in {load_seconds:.1} s",
            footprint.kv >> 20
        );
        return Ok(());
    }
    let report = Report {
        heading: workload.heading(&weights, &model),
        kernels: model.device().kernels.clone(),
        load_s: load_seconds,
        file_bytes: weights.file_bytes(),
        kv_bytes: footprint.kv,
        vram_bytes: model.device().free_vram.map(|_| footprint.total()),
        peak_ram_bytes: peak,
        bytes_per_token: model.facts().bytes_per_token,
        rows,
        images,
    };
    println!("{}", serde_json::to_string(&report)?);
    Ok(())
}

/// A line of JSON for each run of each case, the warm-up first.
fn token_lines(workload: &Workload, weights: &Weights, settings: &Settings) -> Result<String> {
    let (vocabulary, mut lines) = (Blueprint::new(weights)?.facts.vocabulary, String::new());
    for (_, mut documents) in workload.documents(weights, vocabulary, settings) {
        for _ in 0..=workload.runs {
            let (tokens, _) = documents.take();
            let (prompt, decode) = tokens.split_at(documents.prompt_tokens);
            lines += &format!("{}\n", serde_json::json!({"prompt": prompt, "decode": decode}));
        }
    }
    Ok(lines)
}

fn measure(model: &mut Model, mut case: Case, runs: u16) -> Result<Measurement> {
    let Case { prompt_tokens, decode_tokens, decode_rows, prefill_path, .. } = case;
    let mut run = || -> Result<Rates> {
        let Run { prompt, decode, traffic, passes, drafts, opening_tps } = case.run(model, None)?;
        let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
        Ok(Rates {
            prompt_tps: prompt_tokens as f64 / prompt.wall.as_secs_f64(),
            decode_tps: (decode_tokens > 0).then(|| decode_tokens as f64 / decode.wall.as_secs_f64()),
            opening_tps,
            decode_passes: passes,
            drafts,
            prompt_table_ms: prompt.ngram_table.map(milliseconds),
            decode_table_ms: decode.ngram_table.map(milliseconds),
            expert_hit_rate: traffic.and_then(|traffic| traffic.hit_rate()),
            expert_cpu_share: traffic.and_then(|traffic| traffic.cpu_share()),
            expert_bytes_moved: traffic.map(|traffic| traffic.prompt_bytes + traffic.decode_bytes),
            expert_bytes_read: traffic.map(|traffic| traffic.disk_bytes),
        })
    };
    let warm_up = run()?;
    let runs = (0..runs).map(|_| run()).collect::<Result<Vec<_>>>()?;
    let decode_tps = median(runs.iter().filter_map(|run| run.decode_tps).collect());
    Ok(Measurement {
        prompt_tokens,
        decode_tokens,
        decode_rows,
        chunks: case.chunks,
        f16_products: prefill_path.f16_products,
        fused_experts: prefill_path.fused_experts && model.facts().has_experts,
        prompt_tps: median(runs.iter().map(|run| run.prompt_tps).collect()),
        decode_tps,
        decode_gb_per_s: decode_tps
            .filter(|_| decode_rows == 1)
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
