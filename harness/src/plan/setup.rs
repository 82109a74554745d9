//! A plan with all that carrying it out takes. It holds paths and keys, so it never enters the records.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Launcher, PROBE_REPLY_TOKENS, cells, launcher};
use crate::record::{Control, Plan};

/// The most that an engine's `--max-context` takes.
const MAX_CONTEXT: u32 = 262_144;

/// Room for an agent's system prompt and tools, before any tokenizer has counted them.
const AGENT_OPENING_TOKENS: u32 = 3072;

/// What `--prefill auto` is taken to reach.
const USUAL_CHUNK_TOKENS: u32 = 8192;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup {
    pub plan: Plan,
    /// One for each arm.
    pub launchers: Vec<Launcher>,
    /// Where the model lies, if that is known.
    pub model_file: Option<PathBuf>,
    pub parity_text: Option<String>,
    /// The user named no model.
    pub default_model: bool,
    /// Cells and needles that the user named: one that cannot run is an error, not a skip.
    pub required: Vec<String>,
    pub api_key: Option<String>,
    pub port: Option<u16>,
    pub gpu: Option<usize>,
    pub ready_timeout_s: f64,
    pub request_timeout_s: Option<f64>,
    pub out: PathBuf,
    pub compare: Option<PathBuf>,
    pub quiet: bool,
}

impl Setup {
    /// Replaces `{model}` and `{context}`. `file` is where the model lies, and `limit` the context that it allows.
    pub fn settle(&mut self, file: Option<&str>, limit: Option<u32>) {
        let limit = limit.unwrap_or(MAX_CONTEXT).min(MAX_CONTEXT);
        let context = self.context_wanted().next_multiple_of(256).min(limit);
        self.model_file = file.map(PathBuf::from);
        let named = self.plan.model.clone().unwrap_or_default();
        for (arm, launcher) in self.plan.arms.iter_mut().zip(&mut self.launchers) {
            let model = file.filter(|_| !launcher.kind.is_engine()).unwrap_or(&named);
            if launcher.words.iter().any(|word| word.contains("{context}")) {
                self.plan.max_context = Some(context);
            }
            for word in launcher.words.iter_mut().chain(&mut arm.command) {
                *word = word.replace("{context}", &context.to_string()).replace("{model}", model);
            }
        }
    }

    /// Enough for the largest cell or probe.
    fn context_wanted(&self) -> u32 {
        let plan = &self.plan;
        let cells = || plan.cells.iter().map(|cell| cells::context_needed(cell, AGENT_OPENING_TOKENS));
        let probes = plan.parity.iter().flat_map(|parity| {
            let needles = parity.needles.iter().map(|needles| needles.tokens);
            parity
                .prompt_tokens
                .iter()
                .chain(&parity.cell_tokens)
                .copied()
                .chain(needles)
                .chain(cells())
                .map(|tokens| tokens + PROBE_REPLY_TOKENS)
        });
        // Two whole chunks are cut in the same way by any planner.
        let control = (plan.control == Some(Control::Layout)).then(|| {
            let prefill = |launcher: &Launcher| {
                launcher::flag_value(&launcher.words, "--prefill")?.trim_start_matches("auto:").parse().ok()
            };
            let chunks = self.launchers.iter().map(|launcher| prefill(launcher).unwrap_or(USUAL_CHUNK_TOKENS));
            cells().chain(chunks).max().unwrap_or(0).min(MAX_CONTEXT) * 2 + 256
        });
        cells().chain(probes).chain(control).max().unwrap_or(0).max(1024)
    }
}
