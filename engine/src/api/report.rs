//! What a reply tells of its request: its counts of tokens, and in Strata's own fields its times, chunks and ignored fields.

use serde_json::{Value, json};
use strata_kernels::backend::{PrefillPath, Traffic};

use crate::session::{Progress, Summary};
use crate::settings::PromptGemm;

#[derive(Default)]
pub struct Report {
    pub usage: Usage,
    /// That of the first choice.
    pub summary: Summary,
    pub ignored: Vec<String>,
}

/// Tokens of all choices. A prompt counts once, however many choices it has.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    /// Those of `prompt` that the conversation cache held.
    pub cached: usize,
    pub generated: usize,
    /// Those of `generated` that were reasoning.
    pub reasoning: usize,
}

impl Report {
    /// Adds the fields `timings` and `strata` to the JSON object of a reply.
    pub fn add_to(&self, reply: &mut Value) {
        let summary = &self.summary;
        reply["timings"] = timings(summary);
        reply["strata"] = layout(&summary.chunks, summary.prefill_path);
        reply["strata"]["checkpoint_tail"] = summary.checkpoint_tail.into();
        if summary.images > 0 {
            let (encoded, encode_ms) = (summary.encoded.images, 1e3 * summary.encoded.time.as_secs_f64());
            reply["strata"]["images"] = json!({"count": summary.images, "encoded": encoded, "encode_ms": encode_ms});
        }
        if let Some(experts) = &summary.experts {
            reply["strata"]["expert_cache"] = expert_cache(experts);
        }
        if let Some(profile) = &summary.profile {
            reply["strata"]["stages"] = json!(profile.stages());
        }
        add_ignored(reply, &self.ignored);
    }
}

/// Adds `strata.ignored` to the JSON object of a reply, if there is anything to name.
pub fn add_ignored(reply: &mut Value, names: &[String]) {
    if !names.is_empty() {
        reply["strata"]["ignored"] = names.into();
    }
}

/// Adds llama.cpp's `prompt_progress` to an event.
pub fn add_progress(event: &mut Value, progress: Option<&Progress>) {
    if let Some(&Progress { ahead, total, cached, processed, elapsed }) = progress {
        let time_ms = elapsed.as_millis() as u64;
        event["prompt_progress"] =
            json!({"total": total, "cache": cached, "processed": processed, "time_ms": time_ms, "ahead": ahead});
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
        "disk_bytes_read": traffic.disk_bytes,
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
