//! The routes that describe the server: `/health`, `/v1/models`, `/props` and `/metrics`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde_json::{Value, json};

use super::http::{EngineCell, Intake, Loaded};
use crate::session::Engine;

pub async fn health(State(cell): State<EngineCell>) -> (StatusCode, Json<Value>) {
    let loaded = cell.get().is_some();
    let (code, status) = if loaded { (StatusCode::OK, "ok") } else { (StatusCode::SERVICE_UNAVAILABLE, "loading") };
    (code, Json(json!({"status": status, "service": "strata", "loaded": loaded})))
}

pub async fn models(Loaded(engine): Loaded) -> Json<Value> {
    let name = &engine.file.name;
    Json(json!({"object": "list", "data": [described(&engine)], "has_more": false, "first_id": name, "last_id": name}))
}

/// Any id finds the one model, as it does in a request.
pub async fn model(Loaded(engine): Loaded) -> Json<Value> {
    Json(described(&engine))
}

/// With the fields of both OpenAI's form and Anthropic's.
fn described(engine: &Engine) -> Value {
    let (name, context) = (&engine.file.name, engine.limits.context);
    json!({
        "id": name, "object": "model", "created": 0, "owned_by": "strata", "max_model_len": context,
        "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active",
        "max_input_tokens": context,
    })
}

pub async fn props(Loaded(engine): Loaded) -> Json<Value> {
    let Engine { device, file, facts, footprint, .. } = &*engine;
    Json(json!({
        "service": "strata",
        "build": {
            "version": env!("CARGO_PKG_VERSION"),
            "commit": Some(env!("STRATA_COMMIT")).filter(|&commit| commit != "unknown"),
            "rustc": env!("STRATA_RUSTC"),
            "profile": env!("STRATA_PROFILE"),
        },
        "device": {"backend": device.backend, "name": device.name, "kernels": device.kernels, "compiler": device.compiler},
        "model": {
            "name": file.name,
            "architecture": facts.architecture,
            "quantization": file.quantization,
            "synthetic": file.synthetic,
            "reasons": engine.chat.reasons(),
            "file_bytes": file.bytes,
            "parameters": facts.parameters,
            "layers": facts.layers,
            "vocabulary": facts.vocabulary,
            "trained_context": facts.trained_context,
        },
        "chat_template": engine.chat.template_source(),
        "default_generation_settings": {"n_ctx": engine.limits.context},
        "modalities": {"vision": engine.images.is_some(), "audio": false},
        "total_slots": engine.settings.batch,
        "features": ["all_on_card", "profile", "settings"],
        "switchable": super::switches::listed(),
        "settings": engine.resolved_settings(),
        "memory": {
            "weights_bytes": footprint.weights,
            "kv_bytes": footprint.kv,
            "kv_host_bytes": footprint.spilled_kv,
            "state_bytes": footprint.state,
            "state_host_bytes": footprint.spilled_state,
            "scratch_bytes": footprint.scratch,
            "expert_cache": footprint.cache.map(|cache| json!({
                "vram_bytes": cache.pool_bytes,
                "host_bytes": cache.host_bytes,
                "pinned": cache.homes > 0,
                "experts_per_layer": cache.experts,
                "slots_per_layer": cache.slots,
                "in_ram_per_layer": cache.homes,
                "on_disk_per_layer": cache.on_disk(),
            })),
        },
    }))
}

pub async fn metrics(Loaded(engine): Loaded, Extension(intake): Extension<Arc<Intake>>) -> impl IntoResponse {
    let (totals, (running, waiting)) = (engine.totals(), engine.occupancy());
    let experts = totals.experts;
    let metrics = [
        ("requests_running", "Requests in the batch.", running as f64),
        ("requests_waiting", "Requests in the queue.", waiting as f64),
        ("requests_memory_bytes", "Memory set aside for open requests and unread replies.", intake.lent() as f64),
        ("requests_total", "Requests that ran and have ended.", totals.requests as f64),
        ("requests_cancelled_total", "Those of them whose client hung up.", totals.cancelled as f64),
        ("prompt_tokens_total", "Prompt tokens that were read.", totals.read_tokens as f64),
        ("prompt_tokens_cached_total", "Prompt tokens that the conversation cache held.", totals.cached_tokens as f64),
        ("prompt_seconds_total", "Time from leaving the queue to the first token.", totals.prompt_time.as_secs_f64()),
        ("generated_tokens_total", "Tokens of replies.", totals.generated as f64),
        ("generation_seconds_total", "Time from the first token to the last.", totals.decode_time.as_secs_f64()),
        ("draft_tokens_total", "Tokens that were drafted.", totals.drafted as f64),
        ("draft_tokens_accepted_total", "Those of them that were right.", totals.drafts_accepted as f64),
        ("expert_hits_total", "Experts that decode found in the expert cache.", experts.hits as f64),
        ("expert_misses_total", "Experts that it did not find.", experts.misses() as f64),
        ("expert_cpu_misses_total", "Those of them that the CPU took.", experts.cpu_misses as f64),
        ("expert_prompt_cpu_total", "Experts that the CPU multiplied for prompts.", experts.prompt_cpu_experts as f64),
        ("expert_prompt_bytes_total", "Bytes of experts moved to the card for prompts.", experts.prompt_bytes as f64),
        ("expert_decode_bytes_total", "Bytes of experts moved to the card in decode.", experts.decode_bytes as f64),
        ("expert_disk_bytes_total", "Bytes of experts read from the model's file.", experts.disk_bytes as f64),
    ];
    let lines = metrics.map(|(name, help, value)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP strata_{name} {help}\n# TYPE strata_{name} {kind}\nstrata_{name} {value}\n")
    });
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], lines.concat())
}
