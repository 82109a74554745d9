//! What a user can ask of a run.

use std::path::PathBuf;

use clap::{Args, value_parser};
use strata_suites::Length;

use crate::record::{Finding, Metric, Needles, Order, Slo};

/// Names the model where no flag does.
pub const MODEL_VARIABLE: &str = "STRATA_MODEL";

/// The ways of naming arms, which every subcommand that runs arms has.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct Naming {
    /// Named arms (default, f16, equal, unequal, fused, unfused); the first is the baseline
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Arms and servers")]
    pub arms: Vec<String>,
    /// An arm of your own: leading VAR=value words are its environment, the rest its engine flags. With a build's NAME, they are that build's
    #[arg(long, value_name = "NAME=WORDS", help_heading = "Arms and servers")]
    pub arm: Vec<String>,
    /// An arm for this `strata` build; the first is the baseline. Each build runs with each of the other arms
    #[arg(long, value_name = "NAME=PATH", help_heading = "Arms and servers")]
    pub binary: Vec<String>,
}

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// The default suite (chat, 4K, 16K, agent) and 32K
    #[arg(long, conflicts_with_all = ["quick", "suite"], help_heading = "What to measure")]
    pub long: bool,
    /// A few minutes on a laptop's CPU: a short chat, 256 and 1,024 tokens, two short agent turns
    #[arg(long, conflicts_with = "suite", help_heading = "What to measure")]
    pub quick: bool,
    /// A suite of your own, in TOML; or `real`: sampled replies of 512 tokens with thinking, in prose, code and at depth
    #[arg(long, value_name = "FILE", help_heading = "What to measure")]
    pub suite: Option<PathBuf>,
    /// These cells instead: chat, agent, image, a length such as 4K (K = 1,024) or 22588, 2K@16K for a prompt on a cached depth, 2K..8K to search for a step in speed, or none
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "What to measure")]
    pub cells: Vec<String>,
    /// Add a cell of N requests at once, for each N
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = value_parser!(u32).range(..=256), help_heading = "What to measure")]
    pub clients: Vec<u32>,
    /// Add a cell of Poisson arrivals at R requests a second, for each R
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = rate, help_heading = "What to measure")]
    pub rate: Vec<f64>,
    /// How long each rate is offered, within 30 to 800 requests
    #[arg(long, value_name = "S", default_value_t = 30.0, value_parser = seconds, help_heading = "What to measure")]
    pub rate_seconds: f64,
    /// Goodput counts the requests within these seconds: ttft, tpot (for each token) and total [default: ttft=2,tpot=0.1]
    #[arg(long, value_name = "NAME=S,...", value_parser = slo, help_heading = "What to measure")]
    pub slo: Option<Slo>,
    /// Send these chat requests, one on each line. They stay out of the folder
    #[arg(long, value_name = "FILE", help_heading = "What to measure")]
    pub replay: Option<PathBuf>,
    /// Take no stage times, which explain differences and cost one more run of each cell in each arm
    #[arg(long, help_heading = "What to measure")]
    pub no_profile: bool,
    /// Leave thinking on
    #[arg(long, help_heading = "What to measure")]
    pub think: bool,
    /// GGUF file, model folder or Hugging Face id; with --url, one of the server's models [env: STRATA_MODEL] [default: ibm-granite/granite-3.1-1b-a400m-instruct]
    #[arg(long, value_name = "M", help_heading = "What to measure")]
    pub model: Option<String>,
    /// Judge the answers by perplexity and scored tasks: the built-in ones, or your own in JSON Lines
    #[arg(long, value_name = "FILE", help_heading = "What to measure")]
    pub quality: Option<Option<PathBuf>>,
    /// The text whose perplexity is measured [default: the built-in passages]
    #[arg(long, value_name = "FILE", requires = "quality", help_heading = "What to measure")]
    pub quality_text: Option<PathBuf>,

    #[command(flatten)]
    pub naming: Naming,
    /// Measure a running OpenAI-compatible server, and start nothing
    #[arg(long, conflicts_with_all = ["server_command", "config", "port"], help_heading = "Arms and servers")]
    pub url: Option<String>,
    /// Start this as the server; {port}, {model} and {context} in it are replaced
    #[arg(long = "command", value_name = "CMD", conflicts_with = "config", help_heading = "Arms and servers")]
    pub server_command: Option<String>,
    /// Start the original Strata's server with this configuration, from the file's folder
    #[arg(long, value_name = "FILE", help_heading = "Arms and servers")]
    pub config: Option<PathBuf>,
    /// The key that the server asks for
    #[arg(long, value_name = "K", help_heading = "Arms and servers")]
    pub api_key: Option<String>,
    /// The port of the servers that are started [default: a free one]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..), help_heading = "Arms and servers")]
    pub port: Option<u16>,
    /// The cards to use and to watch, counted from 0 [default: those that the server chooses]
    #[arg(long, value_name = "N,N", value_delimiter = ',', action = clap::ArgAction::Set, help_heading = "Arms and servers")]
    pub gpu: Vec<usize>,
    /// Seconds that a server may take to load; a download is not counted
    #[arg(long, value_name = "S", default_value_t = 900.0, value_parser = seconds, help_heading = "Arms and servers")]
    pub ready_timeout: f64,
    /// Seconds that a request may take [default: 60, and 1 for each 5 tokens read or 1 written]
    #[arg(long, value_name = "S", value_parser = seconds, help_heading = "Arms and servers")]
    pub request_timeout: Option<f64>,

    /// Fresh servers per arm [default: 1 for a lone arm, 2 with --quick or sweep, 4 with --paired, a range or tune, 12 with --until-decided or bisect, else 3]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=500), help_heading = "Method")]
    pub boots: Option<u32>,
    /// The order of boots
    #[arg(long, value_enum, default_value_t, help_heading = "Method")]
    pub order: Order,
    /// Measure all arms in every boot, request by request. For settings that the engine can switch between requests
    #[arg(long, conflicts_with = "order", help_heading = "Method")]
    pub paired: bool,
    /// Repeats per boot [default: 2 with --paired or a range, 3 in a lone boot, else 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000), help_heading = "Method")]
    pub runs: Option<u32>,
    /// A cell that the change cannot affect, or `layout` for a length that all arms cut into the same chunks
    #[arg(long, value_name = "CELL|layout", help_heading = "Method")]
    pub control: Option<String>,
    /// The metric of the headline, and all that tune seeks [default: prompt_tps; tune seeks every rate]
    #[arg(long, value_name = "METRIC", value_enum, help_heading = "Method")]
    pub primary: Option<Metric>,
    /// Changes within this percentage are `equivalent`
    #[arg(long, value_name = "PCT", default_value_t = 2.0, value_parser = percentage, help_heading = "Method")]
    pub margin: f64,
    /// Look at the result after a third and two thirds of the boots, and stop if it is decided
    #[arg(long, help_heading = "Method")]
    pub until_decided: bool,
    /// Repeat an earlier run's prompts [default: a new seed]
    #[arg(long, value_name = "N", help_heading = "Method")]
    pub seed: Option<u64>,
    /// Exit with 3 on these findings
    #[arg(long, value_name = "LIST", value_enum, value_delimiter = ',', help_heading = "Method")]
    pub fail_on: Vec<Finding>,

    /// Run the KL and needle probes [default: wherever arms are compared, except with --quick]
    #[arg(long, help_heading = "Parity")]
    pub parity: bool,
    /// Run no probes
    #[arg(long, conflicts_with_all = ["parity", "parity_full", "needles"], help_heading = "Parity")]
    pub no_parity: bool,
    /// Probe with prompts of up to 24K, and with more needles
    #[arg(long, help_heading = "Parity")]
    pub parity_full: bool,
    /// Probe with up to 12 windows of 512 tokens from this text, which are scored as llama-perplexity scores them
    #[arg(long, value_name = "FILE", conflicts_with = "no_parity", help_heading = "Parity")]
    pub parity_text: Option<PathBuf>,
    /// Bury codes in prompts of this length at these depths in percent, or `none` [default: 12K:60]
    #[arg(long, value_name = "12K:10,60,90", value_parser = needles, help_heading = "Parity")]
    pub needles: Vec<Option<Needles>>,
    /// The largest mean first-token KL that is `close`
    #[arg(long, value_name = "NATS", default_value_t = 0.01, value_parser = nats, help_heading = "Parity")]
    pub first_token_limit: f64,
    /// The largest mean teacher-forced KL that is `close`
    #[arg(long, value_name = "NATS", default_value_t = 0.03, value_parser = nats, help_heading = "Parity")]
    pub forced_limit: f64,

    /// Where the new folder goes
    #[arg(long, value_name = "DIR", default_value = "bench/results", help_heading = "Output")]
    pub out: PathBuf,
    /// The end of the folder's name
    #[arg(long, value_name = "TEXT", help_heading = "Output")]
    pub name: Option<String>,
    /// Print no progress
    #[arg(long, help_heading = "Output")]
    pub quiet: bool,
    /// Afterwards, compare the run with this folder or result file
    #[arg(long, value_name = "OLD", help_heading = "Output")]
    pub compare: Option<PathBuf>,
    /// Run nothing, and compare this folder or result file with that of --compare
    #[arg(long, value_name = "NEW", requires = "compare", help_heading = "Output")]
    pub compare_only: Option<PathBuf>,

    /// Flags for every arm's engine
    #[arg(last = true, value_name = "ENGINE FLAGS")]
    pub engine_flags: Vec<String>,
}

impl Options {
    /// The value of `--model`, or else of `STRATA_MODEL`.
    pub fn named_model(&self) -> Option<String> {
        self.model.clone().or_else(|| std::env::var(MODEL_VARIABLE).ok()).filter(|model| !model.is_empty())
    }
}

#[derive(Args, Clone, Debug)]
pub struct AbbaOptions {
    /// The baseline: a `strata` build
    #[arg(long, value_name = "A")]
    pub binary_a: Option<String>,
    /// The build to compare with it
    #[arg(long, value_name = "B")]
    pub binary_b: Option<String>,
    /// The baseline: any server, as with --command
    #[arg(long, value_name = "CMD", conflicts_with = "binary_a")]
    pub command_a: Option<String>,
    /// The server to compare with it
    #[arg(long, value_name = "CMD", conflicts_with = "binary_b")]
    pub command_b: Option<String>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args, Clone, Debug)]
pub struct SweepOptions {
    /// An engine flag, or a variable in capitals, and its values
    #[arg(long, value_name = "FLAG=V1,V2", allow_hyphen_values = true)]
    pub set: String,
    /// The value that the others are compared with [default: the first]
    #[arg(long, value_name = "V")]
    pub baseline: Option<String>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args, Clone, Debug)]
pub struct TuneOptions {
    /// An engine flag, or a variable in capitals, and its values. Every combination is tried [default: --prefill, --prompt-gemm and --spec]
    #[arg(long, value_name = "FLAG=V1,V2", allow_hyphen_values = true)]
    pub set: Vec<String>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args, Clone, Debug)]
#[command(mut_arg("binary", |binary| binary.value_name("PATH").required(true).help("Where the build leaves its program, from the repository's root")))]
pub struct BisectOptions {
    /// A commit that is fast, of the repository that holds the working directory
    #[arg(long, value_name = "REV")]
    pub good: String,
    /// A later commit that is slower
    #[arg(long, value_name = "REV")]
    pub bad: String,
    /// The shell command that builds a commit, in the root of a clone
    #[arg(long, value_name = "CMD")]
    pub build: String,
    /// Seconds that a build may take
    #[arg(long, value_name = "S", default_value_t = 3600.0, value_parser = seconds)]
    pub build_timeout: f64,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args, Clone, Debug)]
pub struct KernelOptions {
    /// The baseline: a `strata` build [default: this program's own engine]
    #[arg(long, value_name = "A")]
    pub binary_a: Option<String>,
    /// The build to compare with it
    #[arg(long, value_name = "B")]
    pub binary_b: Option<String>,
    #[command(flatten)]
    pub naming: Naming,
    /// Tokens in a chunk
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "2048,3584,8192")]
    pub chunks: Vec<Length>,
    /// These formats of gate and up over down [default: six published pairs]
    #[arg(long, value_name = "IQ3_S/IQ4_NL", value_delimiter = ',')]
    pub only: Vec<String>,
    /// Runs of each arm [default: 3, or 1 for a lone arm]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=500))]
    pub boots: Option<u32>,
    /// The order of runs
    #[arg(long, value_enum, default_value_t)]
    pub order: Order,
    /// Changes within this percentage are `equivalent`
    #[arg(long, value_name = "PCT", default_value_t = 2.0, value_parser = percentage)]
    pub margin: f64,
    /// Exit with 3 on these findings
    #[arg(long, value_name = "LIST", value_enum, value_delimiter = ',')]
    pub fail_on: Vec<Finding>,
    /// The card to use and to watch, counted from 0
    #[arg(long, value_name = "N")]
    pub gpu: Option<usize>,
    /// Seconds that a build may take over one timing
    #[arg(long, value_name = "S", default_value_t = 900.0, value_parser = seconds)]
    pub ready_timeout: f64,
    /// Where the new folder goes
    #[arg(long, value_name = "DIR", default_value = "bench/results")]
    pub out: PathBuf,
    /// The end of the folder's name
    #[arg(long, value_name = "TEXT")]
    pub name: Option<String>,
    /// Print no progress
    #[arg(long)]
    pub quiet: bool,
    /// Flags for every build
    #[arg(last = true, value_name = "ENGINE FLAGS")]
    pub engine_flags: Vec<String>,
}

fn positive(text: &str, below: f64) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number| *number > 0.0 && *number < below);
    number.ok_or_else(|| format!("expected a number above 0 and below {below}"))
}

fn seconds(text: &str) -> Result<f64, String> {
    positive(text, 1e7)
}

fn rate(text: &str) -> Result<f64, String> {
    positive(text, 10_000.0)
        .ok()
        .filter(|rate| *rate >= 0.001)
        .ok_or("expected a rate from 0.001 to below 10000".into())
}

fn slo(text: &str) -> Result<Slo, String> {
    let mut slo = Slo { ttft_s: None, tpot_s: None, total_s: None };
    for part in text.split(',') {
        let (name, limit) = part.split_once('=').unwrap_or((part, ""));
        let field = match name.trim() {
            "ttft" => &mut slo.ttft_s,
            "tpot" => &mut slo.tpot_s,
            "total" => &mut slo.total_s,
            _ => return Err("expected limits in seconds for ttft, tpot or total, such as ttft=2,tpot=0.1".into()),
        };
        *field = Some(seconds(limit)?);
    }
    Ok(slo)
}

pub fn percentage(text: &str) -> Result<f64, String> {
    positive(text.trim_end_matches('%'), 100.0)
}

fn nats(text: &str) -> Result<f64, String> {
    positive(text, 100.0)
}

fn needles(text: &str) -> Result<Option<Needles>, String> {
    if text == "none" {
        return Ok(None);
    }
    let (length, depths) = text.split_once(':').unwrap_or((text, "60"));
    let depth = |depth: &str| {
        let percent = depth.trim().trim_end_matches('%').parse().ok().filter(|percent| *percent <= 100);
        percent.ok_or_else(|| format!("`{depth}` is not a depth from 0 to 100 percent"))
    };
    let depths_pct = depths.split(',').map(depth).collect::<Result<_, _>>()?;
    Ok(Some(Needles { tokens: length.parse::<Length>()?.0, depths_pct }))
}
