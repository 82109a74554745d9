//! `results-<arm>.json`: one arm in schema 1, key for key, with what that schema lacks under `strata_bench`.

use serde_json::{Map, Value, json};

use super::schema::{CHAT_SUMMARIES, PROMPT_SUMMARIES, agent_summaries, request_summaries, summary_json};
use super::{about, text};
use crate::analyse::Analysis;
use crate::analyse::run::{Run, totals};
use crate::analyse::summary::{Summary, quantile};
use crate::record::{Boot, Cell, CellKind, Clock, FORMAT, Metric, Phase, Request, Server, file_stem};

/// What the original's engine says about itself. Another server leaves null those that it has no setting for.
const ENGINE_INFO: &str = "model max_context images version logit_bias context kv kv_resident expert_slots \
    expert_cache_mib expert_slots_primary expert_cache_primary_mib spec mtp_max lookup vram_free_mib cvec arena_mib \
    pool_workers pcie_frac spec_min_p conversation_cache_mib conversation_cache_slots conversation_cache_min_free_mib \
    conversation_cache_min_tokens tail_role_token vram_elastic prefill_cap prefill_stages stream_all_min prefill_pipe engine";

pub fn file_name(arm: &str) -> String {
    format!("results-{}.json", file_stem(arm))
}

pub fn file(analysis: &Analysis, arm: usize) -> Value {
    let run = &analysis.run;
    let (experiment, plan) = (&run.records.experiment, run.plan);
    let clients = plan.cells.iter().find_map(|cell| (cell.name == "clients").then(|| cell.kind.requests()));
    json!({
        "schema": 1,
        "tool": "strata-bench",
        "date": about::date(run),
        "params": {
            "runs": plan.runs,
            "think": plan.think,
            "clients": clients.unwrap_or(0),
            "long": plan.suite == "long",
            "started_server": plan.arms[arm].url.is_none(),
            "command": text::command(&experiment.command),
        },
        "elapsed_s": run.elapsed_s(),
        "machine": machine(run, arm),
        "results": results(analysis, arm),
        "strata_bench": {
            "format": FORMAT,
            "experiment": experiment.id,
            "arm": run.name(arm),
            "baseline": run.name(0),
            "boots": run.loaded_count(arm),
            "backend": run.server(arm).and_then(|server| server.backend.as_ref()),
            "synthetic": run.model(arm).is_some_and(|model| model.synthetic),
            "model_fingerprint": run.server(arm).and_then(|server| server.model.fingerprint.as_ref()),
            "env": plan.arms[arm].env,
            "flags": plan.arms[arm].flags,
            "build": plan.arms[arm].build,
            "paired": plan.paired,
            "sampling": plan.sampling,
            "text_version": plan.text_version.unwrap_or(1),
            "own_texts": plan.own_texts,
        },
    })
}

fn machine(run: &Run, index: usize) -> Value {
    let (experiment, arm) = (&run.records.experiment, &run.plan.arms[index]);
    let (machine, unknown) = (&experiment.machine, Server::default());
    let server = run.server(index).unwrap_or(&unknown);
    let gpu = about::gpu(machine);
    let build = arm.build.clone().unwrap_or_default();
    let version = server.version.clone().or(build.version);
    let loaded = run.model(index).unwrap_or(&unknown.model);
    let model = loaded.name.as_ref().or(run.plan.model.as_ref());

    let mut info: Map<String, Value> = ENGINE_INFO.split(' ').map(|key| (key.to_owned(), Value::Null)).collect();
    info.extend(
        [("model", json!(model)), ("version", json!(version)), ("engine", json!(version))]
            .map(|(key, value)| (key.into(), value)),
    );
    info.extend(["context", "max_context"].map(|key| (key.into(), json!(server.context))));
    info.insert("prefill_cap".into(), json!(server.settings.get("chunk_tokens")));
    info.extend(server.settings.clone().into_iter().filter(|(_, value)| !value.is_null()));
    json!({
        "gpu": machine.gpus.iter().map(|gpu| &gpu.name).collect::<Vec<_>>(),
        "gpu_vram_mib": gpu.and_then(|gpu| gpu.vram_mib).map(|mib| mib as f64),
        "gpu_driver": gpu.and_then(|gpu| gpu.driver.as_ref()),
        "cuda": gpu.and_then(|gpu| gpu.cuda.as_ref()),
        "cpu": machine.cpu,
        "cpu_cores": machine.cpu_cores,
        "cpu_threads": machine.cpu_threads,
        "ram_gib": machine.ram_mib.map(|mib| (mib as f64 / 102.4).round() / 10.0),
        "os": machine.os,
        "python": "not used",
        "strata_version": experiment.tool.version,
        "strata_commit": server.commit.clone().or(build.commit),
        "engine_version": version,
        "model": model,
        "quant": loaded.quant,
        "context": server.context,
        "parallel_slots": server.slots,
        "config": arm.config.clone().unwrap_or(json!({})),
        "launch": (!arm.command.is_empty()).then(|| text::command(&arm.command)),
        "vram_after": {"elastic": info["vram_elastic"].as_u64().is_some_and(|elastic| elastic > 0)},
        "engine_info": info,
    })
}

fn results(analysis: &Analysis, arm: usize) -> Value {
    let run = &analysis.run;
    let failures = analysis.failures.iter().filter(|failure| failure.arm.is_none_or(|own| own == arm));
    let mut results = json!({
        "chat": {}, "prompts": {}, "agent": {}, "clients": {}, "cells": {},
        "skipped": run.skipped().into_iter().map(|(cell, reason)| (cell.to_owned(), json!(reason))).collect::<Map<_, _>>(),
        "failures": failures.map(|failure| json!({"where": failure.place, "error": failure.error})).collect::<Vec<_>>(),
    });
    for &cell in &run.cells {
        let rows = rows(run, arm, cell);
        let with_summaries = |mut section: Map<String, Value>, keys: &[&str]| {
            section.insert("requests".into(), json!(rows));
            section.extend(request_summaries(&rows, keys));
            Value::Object(section)
        };
        match cell.kind {
            _ if rows.is_empty() => {}
            CellKind::Chat { .. } => results["chat"] = with_summaries(Map::new(), &CHAT_SUMMARIES),
            CellKind::Prompt { tokens } => {
                let section = Map::from_iter([("target_tokens".into(), json!(tokens))]);
                results["prompts"][&cell.name] = with_summaries(section, &PROMPT_SUMMARIES);
            }
            CellKind::Agent { .. } => {
                let sessions = sessions(&rows);
                results["agent"]["sessions"] = json!(sessions);
                for (key, summary) in agent_summaries(&sessions) {
                    results["agent"][key] = summary_json(key, summary);
                }
            }
            _ if cell.name == "clients" => results["clients"] = burst(run, arm, cell),
            CellKind::Burst { .. } | CellKind::Rate { .. } => results["cells"][&cell.name] = burst(run, arm, cell),
            CellKind::Own { .. } | CellKind::Replay { .. } | CellKind::Depth { .. } | CellKind::Image { .. } => {
                results["cells"][&cell.name] = with_summaries(Map::new(), &CHAT_SUMMARIES);
            }
        }
    }
    results
}

fn measured<'a>(boot: &Boot<'a>, cell: &'a Cell) -> impl Iterator<Item = &'a Request> {
    boot.requests().filter(|request| request.cell == cell.name && request.phase == Phase::Measured)
}

pub fn rows<'a>(run: &Run<'a>, arm: usize, cell: &'a Cell) -> Vec<Value> {
    // A depth's opening only fills the cache. An agent's has a summary of its own.
    let is_listed = |request: &&Request| request.item > 0 || !matches!(cell.kind, CellKind::Depth { .. });
    let of_boot = |boot| measured(boot, cell).filter(is_listed).map(move |request| row(run, boot, cell, request));
    run.boots_of(arm).flat_map(of_boot).collect()
}

pub fn sessions(rows: &[Value]) -> Vec<Vec<Value>> {
    rows.chunk_by(|a, b| a["run"] == b["run"]).map(<[Value]>::to_vec).collect()
}

fn row(run: &Run, boot: &Boot, cell: &Cell, request: &Request) -> Value {
    let left_out = request.excluded.map(|why| format!("left out: the server {}", why.cause()));
    let source = if run.clock == Clock::Server { "engine" } else { "client" };
    let [prompt_tps, decode_tps] =
        [Metric::PromptTps, Metric::DecodeTps].map(|metric| request.value(metric, run.clock));
    // A server that gives timings leaves the counts of drafts out when it made none.
    let drafts = |count: Option<u32>| count.or(request.timings.map(|_| 0));
    let mut row = json!({
        "ok": request.counts(),
        "err": request.error.clone().or(left_out),
        "ttft_s": request.ttft_s,
        "total_s": request.total_s,
        "prompt_tokens": request.prompt_tokens,
        "reused_tokens": request.reused_tokens,
        "read_tokens": request.read_tokens(),
        "generated_tokens": request.generated_tokens,
        "prompt_tps": prompt_tps,
        "prompt_tps_source": prompt_tps.map(|_| source),
        "decode_tps": decode_tps,
        "decode_tps_source": decode_tps.map(|_| source),
        "prompt_ms": request.timings.and_then(|timings| timings.prompt_ms),
        "decode_ms": request.timings.and_then(|timings| timings.predicted_ms),
        "drafts_offered": drafts(request.drafts_offered),
        "drafts_accepted": drafts(request.drafts_accepted),
        "expert_cache": request.expert_cache,
        "run": u64::from(boot.round) * u64::from(run.plan.runs) + u64::from(request.repeat),
        "boot": boot.number,
    });
    match cell.kind {
        CellKind::Chat { .. } | CellKind::Own { .. } | CellKind::Replay { .. } => row["prompt"] = json!(request.item),
        CellKind::Agent { .. } => row["turn"] = json!(request.item),
        CellKind::Image { .. } => (row["prompt"], row["images"]) = (json!(request.item), json!(request.images)),
        _ => {}
    }
    row
}

/// `total_tps` is the median over the rounds of all clients' tokens per second of wall time.
fn burst<'a>(run: &Run<'a>, arm: usize, cell: &'a Cell) -> Value {
    let totals: Vec<_> = run.boots_of(arm).flat_map(|boot| totals(boot, cell)).collect();
    let at = |time: fn(&Request) -> Option<f64>, fraction| quantile(run.counted(arm, cell).filter_map(time), fraction);
    json!({
        "clients": cell.kind.requests(),
        "rounds": totals.len(),
        "total_tps": summary_json("total_tps", Summary::of(totals.into_iter().flatten())),
        "ttft_p50_s": at(|request| request.ttft_s, 0.5),
        "ttft_p95_s": at(|request| request.ttft_s, 0.95),
        "latency_p50_s": at(|request| request.total_s, 0.5),
        "latency_p95_s": at(|request| request.total_s, 0.95),
        "errors": run.boots_of(arm).flat_map(|boot| measured(boot, cell)).filter(|request| request.error.is_some()).count(),
    })
}
