//! `requests.jsonl`: one line per event.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Answer, Cell, KernelTiming, Link, MatmulTiming, Needle, Probe, Question, Request, Slot, StageTime, Window,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub format: u32,
    /// Seconds of running since the experiment began. The pause before a `resume` is not counted.
    pub at_s: f64,
    /// An index into [`super::Plan::schedule`]; `None` for what belongs to no measured boot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot: Option<usize>,
    #[serde(flatten)]
    pub event: Event,
}

/// Each `arm` is an index into [`super::Plan::arms`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// An unmeasured start before the first boot, which fills the page cache and the kernel cache.
    Primed {
        arm: usize,
        load_s: Option<f64>,
        error: Option<String>,
    },
    /// The arm cannot load. Its remaining boots do not run.
    ArmDropped {
        arm: usize,
        reason: String,
    },
    /// No boot runs this cell, or this probe (`parity`, `needle 12K`).
    Skipped {
        cell: String,
        reason: String,
    },
    /// An arm's answer to `POST /plan`; inside a boot, its answer in that boot.
    Layout {
        arm: usize,
        tokens: u32,
        chunks: Vec<u32>,
    },
    /// The cell that `--control layout` settled on. Every boot runs it after the plan's cells.
    ControlChosen {
        cell: Cell,
        chunks: Vec<u32>,
    },
    /// The best speed at one length that the search for a step saw. It is in no verdict.
    Scanned {
        arm: usize,
        tokens: u32,
        prompt_tps: f64,
    },
    /// Two lengths a token apart, between which the search suspects a step. Every boot runs both, to confirm it.
    StepChosen {
        below: Cell,
        above: Cell,
    },
    /// A commit that `bisect` looked at before this run, which confirms its result.
    Bisected(Bisected),
    Question(Question),
    Answer(Answer),
    Window(Window),
    /// `tune` planned these boots to follow the first `after`: another round of screening, or the confirmation.
    Advanced {
        after: usize,
        slots: Vec<Slot>,
        confirms: bool,
    },
    /// The raw matmuls that `strata doctor` timed.
    #[serde(rename = "products")]
    Matmuls {
        device: String,
        rows: Vec<MatmulTiming>,
    },
    /// Opens a boot. A second one for the same boot voids the first attempt, which was interrupted.
    BootStarted,
    Ready {
        load_s: Option<f64>,
        server: Box<Server>,
    },
    Sample(Sample),
    Request(Box<Request>),
    /// One round of a load cell, from its start to the last request's end.
    Burst {
        #[serde(default = "clients")]
        cell: String,
        repeat: u32,
        wall_s: f64,
    },
    /// The boot has run its last cell. Later samples show what the probes take.
    CellsEnded,
    /// Where the time of one untimed request of the cell went. Empty if the server could not say, for this `reason`.
    Profile {
        cell: String,
        stages: Vec<StageTime>,
        reason: Option<String>,
    },
    Probe(Probe),
    Needle(Needle),
    Kernel(KernelTiming),
    BootEnded {
        outcome: Outcome,
        error: Option<String>,
        log_tail: Option<String>,
    },
    /// Something outside a request went wrong; `place` is a cell or a step.
    Failure {
        place: String,
        error: String,
    },
    /// `--until-decided` looked after this many planned boots.
    Looked {
        boots: usize,
        decided: bool,
    },
    Resumed {
        time: String,
    },
    /// `extend` planned these boots to follow the first `after` of the schedule, which are those that had run.
    Extended {
        time: String,
        after: usize,
        slots: Vec<Slot>,
    },
    /// The last line of a complete experiment.
    Finished,
    /// An event of a later release.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bisected {
    pub commit: String,
    /// `None` if it was skipped, for this `reason`.
    pub is_slower: Option<bool>,
    pub reason: Option<String>,
    /// Over the good commit, with its 95% interval and the boots of each.
    pub ratio: Option<f64>,
    pub interval: Option<(f64, f64)>,
    pub boots: usize,
}

/// The only load cell of the releases that did not name it.
fn clients() -> String {
    "clients".into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// Every cell was tried, though requests may have failed.
    Completed,
    /// The server died after it was ready. What it answered before that stands.
    Crashed,
    /// The server died while loading, or was not ready in time.
    FailedToLoad,
}

/// What a server says about itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Server {
    /// `strata`, `llama.cpp`, or what else it calls itself.
    pub software: Option<String>,
    pub version: Option<String>,
    pub commit: Option<String>,
    /// `cpu`, `cuda` or `hip`.
    pub backend: Option<String>,
    pub device: Option<String>,
    /// The cards that it uses, as its `--gpu` counts them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<usize>,
    pub kernel_compiler: Option<String>,
    pub model: Model,
    /// It says that it reads images.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub vision: bool,
    /// The most tokens in one conversation.
    pub context: Option<u32>,
    /// Conversations served at once.
    pub slots: Option<u32>,
    /// The resolved settings, with dotted keys for nested ones. Empty if the server shows none.
    pub settings: BTreeMap<String, Value>,
    /// Bytes by use, as the server accounts for them.
    pub memory: BTreeMap<String, Value>,
}

impl Event {
    /// The place of the [`Event::Failure`] of a boot whose model gives odds that are not finite. It runs no cell.
    pub const NOT_FINITE_PLACE: &str = "first answer";
    /// How the place of a failed search for steps begins.
    pub const SEARCH_PLACE: &str = "the search";
}

impl Server {
    /// The settings for the CPU's share of absent experts, in decode and in prompts: `auto` or a fraction.
    pub fn cpu_shares(&self) -> [Option<&Value>; 2] {
        ["cpu_share", "prompt_cpu_share"].map(|name| self.settings.get(name))
    }

    pub fn has_expert_cache(&self) -> bool {
        self.memory.keys().any(|name| name.starts_with("expert_cache."))
    }

    /// Whether the CPU may multiply some of a card's experts.
    pub fn uses_cpu_share(&self) -> bool {
        let fraction = |share: &Value| share.as_f64().or_else(|| share.as_str()?.parse().ok());
        self.has_expert_cache() && self.cpu_shares().into_iter().flatten().any(|share| fraction(share) != Some(0.0))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Model {
    pub name: Option<String>,
    pub architecture: Option<String>,
    pub quant: Option<String>,
    pub file_bytes: Option<u64>,
    /// SHA-256 of the file's first and last 16 MiB: enough to tell files apart without reading 50 GB.
    pub fingerprint: Option<String>,
    /// Random weights, whose text and routing mean nothing.
    pub synthetic: bool,
}

/// The machine's state, every few seconds of a boot from its start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    /// Memory resident in the server and its children.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ram_mib: Option<u64>,
    /// Memory promised to all processes by the system.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit_mib: Option<u64>,
    /// Memory in use on the whole card.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vram_mib: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_clock_mhz: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vram_clock_mhz: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_temperature_c: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_power_w: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<Link>,
    /// With several cards, each one's own. Above are then their VRAM and power together, the highest temperature, and the
    /// first one's clocks and link.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cards: Vec<Sample>,
    /// Cores kept busy by anything but the server and the harness, since the last sample.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub other_load_cores: Option<f64>,
}
