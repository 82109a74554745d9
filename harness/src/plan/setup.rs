//! A plan with all that carrying it out takes. It holds paths and keys, so it never enters the records.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Kind, Launcher, PROBE_REPLY_TOKENS, Replay, Task, WINDOW_TOKENS, cells, launcher};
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
    /// A suite's own prompts, by cell.
    #[serde(default)]
    pub own_prompts: BTreeMap<String, Vec<String>>,
    #[serde(default)]
    pub replay: Option<Replay>,
    /// Those of `--quality`, and the text for its perplexity.
    #[serde(default)]
    pub tasks: Vec<Task>,
    #[serde(default)]
    pub quality_text: String,
    /// The end of the folder's name.
    #[serde(default)]
    pub name: Option<String>,
    /// The user named no model.
    pub default_model: bool,
    /// The value of `--model` or `STRATA_MODEL`.
    #[serde(default)]
    pub named_model: Option<String>,
    /// It came from `--model`. The variable is only a default, which may be meant for other servers.
    #[serde(default)]
    pub requires_model: bool,
    /// For each arm, the files of its models as they were when the run began.
    #[serde(default)]
    pub model_files: Vec<Vec<NotedFile>>,
    /// Cells and needles that the user named: one that cannot run is an error, not a skip.
    pub required: Vec<String>,
    pub api_key: Option<String>,
    pub port: Option<u16>,
    /// The first card of `--gpu`, and the others.
    pub gpu: Option<usize>,
    #[serde(default)]
    pub further_gpus: Vec<usize>,
    pub ready_timeout_s: f64,
    pub request_timeout_s: Option<f64>,
    pub out: PathBuf,
    pub compare: Option<PathBuf>,
    pub quiet: bool,
}

/// What tells whether a file has changed, without reading gigabytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NotedFile {
    pub path: PathBuf,
    pub bytes: u64,
    /// See [`crate::record::Model::fingerprint`].
    pub fingerprint: String,
    /// When it was last written. `None` for a file that the fingerprint covers whole.
    pub written: Option<SystemTime>,
}

/// What picks a model from a server's list.
pub struct WantedModel {
    /// The first that is listed counts.
    pub names: Vec<String>,
    /// A server that lists none of them is refused, even if it has only one model.
    pub is_required: bool,
}

impl Setup {
    /// A server that the harness starts was given its model, and may list it under any name.
    pub fn wanted_model(&self, arm: usize) -> WantedModel {
        let launcher = &self.launchers[arm];
        let names = launcher.own_model().map(String::from).into_iter().chain(self.named_model.clone()).collect();
        WantedModel { names, is_required: self.requires_model && matches!(launcher.kind, Kind::Url(_)) }
    }

    /// The flags that both sides of `abba` get though they are different programs, which may read them differently.
    pub fn flags_of_unlike_programs(&self) -> Option<String> {
        let ([a, b], [first, second]) = (&self.launchers[..], &self.plan.arms[..]) else { return None };
        let are_alike = a.program == b.program || (a.kind.is_engine() && b.kind.is_engine());
        let shared: Vec<&str> =
            first.flags.iter().zip(&second.flags).take_while(|(a, b)| a == b).map(|(flag, _)| &**flag).collect();
        (!are_alike && !shared.is_empty()).then(|| shared.join(" "))
    }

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
        let cells = || plan.cells.iter().map(|cell| cells::context_wanted(cell, AGENT_OPENING_TOKENS));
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
        let tasks = self
            .tasks
            .iter()
            .map(|task| WINDOW_TOKENS + task.conversation.to_string().len() as u32 / 2 + task.max_tokens);
        cells().chain(probes).chain(tasks).chain(control).max().unwrap_or(0).max(1024)
    }
}
