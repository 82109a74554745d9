//! `experiment.json`: what was decided before the first boot.

use std::collections::BTreeMap;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use strata_suites::Sampling;

use super::{Machine, Quality};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Experiment {
    pub format: u32,
    /// Random; names the private state that `resume` needs.
    pub id: String,
    /// RFC 3339 with the local offset, so its first ten characters are the folder's date.
    pub started: String,
    pub tool: Tool,
    /// The words of the command line, from `strata-bench` on.
    pub command: Vec<String>,
    pub machine: Machine,
    pub plan: Plan,
}

/// The harness that wrote the records.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tool {
    pub version: String,
    pub commit: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    pub job: Job,
    /// `default`, `long`, `quick` or the name in a suite file.
    pub suite: String,
    /// The model as the user named it. `None` where the server chooses, and for `kernel`.
    pub model: Option<String>,
    /// The first arm is the baseline.
    pub arms: Vec<Arm>,
    /// The flag or variable that a sweep varies. A flag of two dashes is written without them.
    pub swept_flag: Option<String>,
    /// In the order in which each boot runs them. A layout control joins them by [`super::Event::ControlChosen`].
    pub cells: Vec<Cell>,
    pub order: Order,
    /// Every boot that may run, in order. A boot's number is its index here. [`super::Records`] adds those that later
    /// events plan.
    pub schedule: Vec<Slot>,
    /// The boots of a round are one process, which switches between the arms from request to request.
    pub paired: bool,
    /// With `--until-decided`, the numbers of boots after which the result is looked at; the last is the schedule's
    /// length. Otherwise empty.
    pub looks: Vec<usize>,
    /// Metrics beside [`Plan::primary`] that a look must find decided.
    pub also_decide: Vec<Metric>,
    /// Repeats of each cell in a boot.
    pub runs: u32,
    pub think: bool,
    /// `None` for greedy replies.
    pub sampling: Option<Sampling>,
    /// See [`strata_suites::TEXT_VERSION`]. `None` stands for version 1.
    pub text_version: Option<u32>,
    /// By cell, the [hash](super::short_hash) of a suite's own prompts or of the requests that are replayed.
    pub own_texts: BTreeMap<String, String>,
    /// What a request of a load cell must meet to count as goodput.
    pub slo: Slo,
    /// Whether each arm's cells are profiled once, untimed.
    pub profile: bool,
    pub seed: u64,
    /// The context that the harness gave to every arm, if it set one.
    pub max_context: Option<u32>,
    pub control: Option<Control>,
    pub primary: Metric,
    /// The equivalence margin, in percent.
    pub margin_pct: f64,
    /// `None` when no probes were asked for.
    pub parity: Option<Parity>,
    pub quality: Option<Quality>,
    /// The shortest and the longest prompt between which a step in speed is searched for.
    pub range: Option<(u32, u32)>,
    /// For `tune`: the metrics that make an arm's score, and the boots of each arm that confirm the winner.
    pub objective: Vec<Metric>,
    pub confirming_boots: u32,
    pub fail_on: Vec<Finding>,
}

impl Plan {
    /// What the pages call a boot of the schedule. They count processes, from 1.
    pub fn shown_number(&self, boot: usize) -> usize {
        1 + if self.paired { self.schedule[boot].round as usize } else { boot }
    }

    /// The processes that the schedule starts.
    pub fn boot_count(&self) -> usize {
        self.schedule.len().checked_sub(1).map_or(0, |last| self.shown_number(last))
    }

    /// How often a boot runs the cell. A second replay would find the first in the server's cache, and arrivals are
    /// many requests already. Paired arms run every cell alike, so that each has its turn to be first.
    pub fn runs_of(&self, cell: &Cell) -> u32 {
        let is_once = matches!(cell.kind, CellKind::Replay { .. } | CellKind::Rate { .. });
        if is_once && !self.paired { 1 } else { self.runs }
    }
}

/// A service-level objective: the longest times, in seconds, that still count as a good answer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slo {
    pub ttft_s: Option<f64>,
    /// The mean time for each token after the first.
    pub tpot_s: Option<f64>,
    pub total_s: Option<f64>,
}

impl Default for Slo {
    fn default() -> Self {
        Self { ttft_s: Some(2.0), tpot_s: Some(0.1), total_s: None }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Job {
    #[default]
    Suite,
    Abba,
    Sweep,
    Parity,
    /// A boot is one run of `strata bench --kernel`.
    Kernel,
    /// The schedule starts with one round, and grows by [`super::Event::Advanced`].
    Tune,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Arm {
    /// Users' text: see [`super::file_stem`].
    pub name: String,
    /// The arm's value of [`Plan::swept_flag`].
    pub swept_value: Option<String>,
    /// Variables set for the arm, with inherited ones that are known to change an engine's speed.
    pub env: BTreeMap<String, String>,
    /// The arm's engine flags, after those that all arms share.
    pub flags: Vec<String>,
    /// The whole command that starts the server, with `{port}`. Empty with `--url`.
    pub command: Vec<String>,
    /// The address of a server that was already running.
    pub url: Option<String>,
    /// The file given to `--config`.
    pub config: Option<serde_json::Value>,
    pub build: Option<Build>,
}

/// The program that an arm starts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Build {
    pub file_name: String,
    pub sha256: Option<String>,
    pub version: Option<String>,
    pub commit: Option<String>,
    /// Such as `rustc 1.95.0`. The kernel compiler is known only once a server runs: see [`super::Server`].
    pub compilers: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cell {
    /// Such as `chat` or `rate-2`, or a length: `4K` for multiples of 1,024, else the number.
    pub name: String,
    #[serde(flatten)]
    pub kind: CellKind,
    /// Tokens asked for in each reply.
    pub max_tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum CellKind {
    Chat {
        questions: u32,
    },
    /// One cold prompt of exactly this many tokens, the template's included.
    Prompt {
        tokens: u32,
    },
    /// An opening turn 0, then `turns` more that each add about `words` words.
    Agent {
        turns: u32,
        words: u32,
        tools: u32,
    },
    /// This many requests at once.
    Burst {
        clients: u32,
    },
    /// Requests that arrive at random, `per_second` on average, whether or not earlier ones have been answered.
    Rate {
        per_second: f64,
        requests: u32,
    },
    /// A suite's own prompts, each from a cold cache.
    Own {
        prompts: u32,
        longest_bytes: u32,
    },
    /// A request 0 that fills the cache with `cached` tokens, then one that adds `tokens` to that conversation.
    Depth {
        cached: u32,
        tokens: u32,
    },
    /// So many requests, each with a drawn picture that the server has not seen, of a size in pixels.
    Image {
        pictures: u32,
        width: u32,
        height: u32,
    },
    /// The user's own requests, in their order.
    Replay {
        requests: u32,
        longest_bytes: u32,
    },
}

impl CellKind {
    /// Whether its requests overlap.
    pub fn is_load(self) -> bool {
        matches!(self, Self::Burst { .. } | Self::Rate { .. })
    }

    /// Whether it is one conversation, whose request 0 only opens it and is in no speed.
    pub fn is_conversation(self) -> bool {
        matches!(self, Self::Agent { .. } | Self::Depth { .. })
    }

    /// The requests in one run of the cell.
    pub fn requests(self) -> u32 {
        match self {
            Self::Prompt { .. } => 1,
            Self::Depth { .. } => 2,
            Self::Image { pictures, .. } => pictures,
            Self::Agent { turns, .. } => turns.saturating_add(1),
            Self::Chat { questions: count } | Self::Burst { clients: count } | Self::Own { prompts: count, .. } => {
                count
            }
            Self::Rate { requests, .. } | Self::Replay { requests, .. } => requests,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// ABBA BAAB ...; with more arms, ABC CBA ...
    #[default]
    Abba,
    /// Rounds of one boot per arm
    Interleaved,
}

/// One planned boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    /// An index into [`Plan::arms`].
    pub arm: usize,
    /// Counts this arm's boots from 0. All boots of a round get the same prompts.
    pub round: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Control {
    /// The user named one of [`Plan::cells`].
    Cell { cell: String },
    /// The harness looks for a length that all arms cut into the same chunks.
    Layout,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Metric {
    #[default]
    PromptTps,
    DecodeTps,
    TotalTps,
    TtftS,
    #[serde(rename = "gap_p99_s")]
    #[value(name = "gap_p99_s")]
    GapP99S,
}

impl Metric {
    /// Whether cells of this kind are judged by it. Among several clients, one request's rates only show how the
    /// server divides its time: serving them in turn gives each the best rate, and all of them the longest wait.
    pub fn judges(self, kind: CellKind) -> bool {
        match self {
            Self::PromptTps | Self::DecodeTps => !kind.is_load(),
            Self::TotalTps => kind.is_load(),
            Self::TtftS | Self::GapP99S => true,
        }
    }

    /// Whether it is a time, of which less is faster, and not a rate.
    pub fn is_time(self) -> bool {
        matches!(self, Self::TtftS | Self::GapP99S)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Parity {
    pub full: bool,
    /// Lengths of the first-token prompts. Cells' own lengths join them: see [`super::Probe::cell`].
    pub prompt_tokens: Vec<u32>,
    /// Teacher-forced positions, over all prompts.
    pub forced_positions: u32,
    /// The most tokens after each prompt that are scored in decode steps.
    pub decode_tokens: u32,
    /// The lengths that a `parity` job's `--cells` adds.
    pub cell_tokens: Vec<u32>,
    /// Set if the prompts are consecutive windows of a user's text: see [`super::short_hash`].
    pub text_hash: Option<String>,
    pub needles: Vec<Needles>,
    /// The largest mean KLs, in nats, that are still `close`.
    pub first_token_limit: f64,
    pub forced_limit: f64,
}

/// Prompts of one length, each with a code buried at one of the depths.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Needles {
    pub tokens: u32,
    pub depths_pct: Vec<u32>,
}

/// What `--fail-on` turns into exit code 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    /// Some row is slower than the baseline
    Slower,
    /// Some arm's answers differ from the baseline's
    Parity,
    /// Some arm's answers are worse than the baseline's
    Quality,
}
