//! What Strata tells of a job beyond any protocol's own fields: its times, its chunks and its expert traffic.

use serde_json::{Value, json};
use strata_kernels::backend::{PrefillPath, Traffic};

use crate::session::Summary;
use crate::settings::PromptGemm;

/// Adds the fields `timings` and `strata` to the JSON object of a reply.
pub fn add_to(reply: &mut Value, summary: &Summary) {
    reply["timings"] = timings(summary);
    reply["strata"] = layout(&summary.chunks, summary.prefill_path);
    reply["strata"]["checkpoint_tail"] = summary.checkpoint_tail.into();
    if let Some(experts) = &summary.experts {
        reply["strata"]["expert_cache"] = expert_cache(experts);
    }
    if let Some(profile) = &summary.profile {
        reply["strata"]["stages"] = json!(profile.stages());
    }
}

pub fn layout(chunks: &[usize], prefill_path: PrefillPath) -> Value {
    json!({"chunks": chunks, "prompt_gemm": PromptGemm::of(prefill_path).name(), "fused_experts": prefill_path.fused_experts})
}

fn expert_cache(traffic: &Traffic) -> Value {
    json!({
        "hit_rate": traffic.hit_rate(),
        "cpu_share": traffic.cpu_share(),
        "prompt_cpu_experts": traffic.prompt_cpu_experts,
        "prompt_bytes_moved": traffic.prompt_bytes,
        "decode_bytes_moved": traffic.decode_bytes,
    })
}

fn timings(summary: &Summary) -> Value {
    json!({
        "cache_n": summary.cached_tokens,
        "prompt_n": summary.read_tokens(),
        "prompt_ms": summary.prompt_time.as_nanos() as f64 / 1e6,
        "prompt_per_second": summary.prompt_rate(),
        "predicted_n": summary.generated,
        "predicted_ms": summary.decode_time.as_nanos() as f64 / 1e6,
        "predicted_per_second": summary.decode_rate(),
        "draft_n": summary.drafted,
        "draft_n_accepted": summary.drafts_accepted,
    })
}
