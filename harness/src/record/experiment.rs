//! `experiment.json`: what was decided before the first boot.

use std::collections::BTreeMap;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::Machine;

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
    /// The flag that a sweep varies, without its dashes.
    pub swept_flag: Option<String>,
    /// In the order in which each boot runs them. A layout control joins them by [`super::Event::ControlChosen`].
    pub cells: Vec<Cell>,
    pub order: Order,
    /// Every boot that may run, in order. A boot's number is its index here.
    pub schedule: Vec<Slot>,
    /// With `--until-decided`, the numbers of boots after which the result is looked at; the last is the schedule's
    /// length. Otherwise empty.
    pub looks: Vec<usize>,
    /// Metrics beside [`Plan::primary`] that a look must find decided.
    pub also_decide: Vec<Metric>,
    /// Repeats of each cell in a boot.
    pub runs: u32,
    pub think: bool,
    pub seed: u64,
    /// The context that the harness gave to every arm, if it set one.
    pub max_context: Option<u32>,
    pub control: Option<Control>,
    pub primary: Metric,
    /// The equivalence margin, in percent.
    pub margin_pct: f64,
    /// `None` when no probes were asked for.
    pub parity: Option<Parity>,
    pub fail_on: Vec<Finding>,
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
    /// `chat`, `agent`, `clients`, or a length: `4K` for multiples of 1,024, else the number.
    pub name: String,
    #[serde(flatten)]
    pub kind: CellKind,
    /// Tokens asked for in each reply.
    pub max_tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
}

impl Metric {
    /// Whether cells of this kind are judged by it. Among several clients, one request's rates only show how the
    /// server divides its time: serving them in turn gives each the best rate, and all of them the longest wait.
    pub fn judges(self, kind: CellKind) -> bool {
        let is_burst = matches!(kind, CellKind::Burst { .. });
        match self {
            Self::PromptTps | Self::DecodeTps => !is_burst,
            Self::TotalTps => is_burst,
            Self::TtftS => true,
        }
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
}
