//! What a user can choose about how a model runs, parsed once from flags, the environment and a file. Internal.

mod defaults;
pub mod file;
mod values;

use std::env;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use clap::builder::RangedU64ValueParser;
use strata_kernels::backend::{Description, KvType, Limits, MAX_DECODE_ROWS, PrefillPath};
use strata_kernels::gpu;

pub use defaults::Defaults;
pub use values::{BackendChoice, CpuShare, Gpus, HyperConnections, Kernels, Prefill, PromptActivations, PromptGemm};

pub const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

/// The most tokens in one sequence.
pub const MAX_CONTEXT: usize = 262_144;

/// The flags shared by every command that runs a model.
#[derive(clap::Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Engine")]
pub struct Settings {
    /// GGUF file, model folder or Hugging Face id
    #[arg(long, short, env = "STRATA_MODEL", default_value = DEFAULT_MODEL)]
    pub model: String,

    /// Only the commands that write replies have flags for these.
    #[arg(skip)]
    pub defaults: Defaults,

    /// Where the model runs; auto takes a GPU if one works
    #[arg(long, value_enum, default_value_t)]
    pub backend: BackendChoice,

    /// Which card, counted from 0, or several to split the layers over; auto takes the best, and more if that is faster
    #[arg(long, value_name = "auto|N|N,N", default_value = "auto")]
    pub gpu: Gpus,

    /// The GPU's kernels; matrix leaves out what only Hopper has, turing what RTX 20 lacks, and portable all matrix units
    #[arg(long, value_enum, default_value_t)]
    pub kernels: Kernels,

    /// The most SMs of an NVIDIA card to use [default: all]
    #[arg(long, value_name = "N", value_parser = within(1, 65_536))]
    pub sm_budget: Option<usize>,

    /// CPU threads [default: one for each core, but for efficiency cores]
    #[arg(long, value_name = "N", value_parser = within(1, 1024))]
    pub threads: Option<usize>,

    /// The most tokens in a conversation [default: the model's, up to 32768]
    #[arg(long, value_name = "N", value_parser = within(1, MAX_CONTEXT))]
    pub max_context: Option<usize>,

    /// Tokens in a prompt chunk
    #[arg(long, value_name = "N|auto|auto:N", default_value = "auto")]
    pub prefill: Prefill,

    /// Cut a long prompt into equal chunks [default: on, but off with a pinned --prefill]
    #[arg(long, value_name = "on|off", env = "STRATA_PREFILL_EQUAL", value_parser = values::switch)]
    pub prefill_equal: Option<bool>,

    /// The type that a prompt's matmuls write
    #[arg(long, value_enum, env = "STRATA_HIP_PROMPT_F16", default_value_t)]
    pub prompt_gemm: PromptGemm,

    /// What meets quantized weights in a prompt on a card; auto takes what is faster there
    #[arg(long, value_enum, default_value_t)]
    pub prompt_activations: PromptActivations,

    /// How a card holds hyper-connections that their file has unquantized
    #[arg(long, value_enum, default_value_t)]
    pub hyper_connections: HyperConnections,

    /// Fused expert kernels for prompts
    #[arg(long, value_name = "on|off", env = "STRATA_PF_FUSED", default_value = "on")]
    #[arg(value_parser = values::switch, action = clap::ArgAction::Set)]
    pub fused_experts: bool,

    /// Shorter prompts take neither the fused experts nor the f16 prefill path
    #[arg(long, value_name = "N", env = "STRATA_PF_SWITCH_MIN_T", default_value_t = 0)]
    pub switch_min_tokens: usize,

    /// How keys and values are stored
    #[arg(long, value_name = "f16|int8", default_value = "f16", value_parser = values::kv_type)]
    pub kv: KvType,

    /// Tokens of the KV cache to keep in VRAM; the rest live in pinned RAM [default: all]
    #[arg(long, value_name = "N")]
    pub kv_resident: Option<usize>,

    /// VRAM to leave free [default: 512, or 3072 on an AMD card in a desktop session]
    #[arg(long, value_name = "N", value_parser = within(0, MAX_MIB))]
    pub vram_reserve_mib: Option<usize>,

    /// The most VRAM to use, the driver's part included [default: all that is free]
    #[arg(long, value_name = "N", value_parser = within(1, MAX_MIB))]
    pub vram_budget_mib: Option<usize>,

    /// The most RAM to use [default: all that is available, within any container's limit]
    #[arg(long, value_name = "N", value_parser = within(1, MAX_MIB))]
    pub ram_budget_mib: Option<usize>,

    /// The share of the experts missing from VRAM that the CPU takes in decode; with 0, runs repeat bit for bit
    #[arg(long, value_name = "auto|F", default_value = "auto")]
    pub cpu_share: CpuShare,

    /// The share of the missing experts that the CPU takes in a prompt [default: auto, or 0 if --cpu-share is a number]
    #[arg(long, value_name = "auto|F")]
    pub prompt_cpu_share: Option<CpuShare>,

    /// The most tasks that a phase of the CPU's share in decode is cut into [default: three for each thread but one]
    #[arg(long, value_name = "N", value_parser = within(1, 65_536))]
    pub pool_tasks: Option<usize>,

    /// With an expert cache, queue each decode step whole [default: on with CUDA on Linux, but not in WSL]
    #[arg(long, value_name = "on|off", value_parser = values::switch)]
    pub run_ahead: Option<bool>,

    /// With an expert cache, fetch the experts that each next layer is likely to choose in decode
    #[arg(long, value_name = "on|off", default_value = "on")]
    #[arg(value_parser = values::switch, action = clap::ArgAction::Set)]
    pub guess_experts: bool,

    /// Conversations served at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1, MAX_DECODE_ROWS))]
    pub batch: usize,

    /// The most rows of a conversation in a decode pass; 1 turns drafts off
    #[arg(long, value_name = "N", default_value_t = MAX_DECODE_ROWS, value_parser = within(1, MAX_DECODE_ROWS))]
    pub spec: usize,

    /// A GGUF file or hub id with Flash-Next's draft block [default: the model's own, if it is found and fits]
    #[arg(long, value_name = "FILE|ID|none")]
    pub mtp: Option<PathBuf>,

    /// No flag named `mtp`, so the model runs without it if it is large for the device.
    #[arg(skip)]
    pub mtp_is_optional: bool,

    /// An mmproj file, a checkpoint or a hub id with the vision encoder [default: the model's own, if it is found]
    #[arg(long, value_name = "FILE|ID|none")]
    pub mmproj: Option<PathBuf>,

    /// A larger image is scaled down to this many tokens, each of 32 by 32 pixels
    #[arg(long, value_name = "N", default_value_t = 1024)]
    #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(16..=16_384))]
    pub image_max_tokens: usize,

    /// Memory for idle conversations, beyond what the running ones need [default: 1024, plus a context's checkpoints]
    #[arg(long, value_name = "N", value_parser = within(0, MAX_MIB))]
    pub cache_mib: Option<usize>,

    /// Disk space for conversations, which then outlast a restart; 0 keeps none
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = within(0, MAX_MIB))]
    pub disk_cache_mib: usize,

    /// Where conversations are kept on disk [default: `conversations` in Strata's cache folder]
    #[arg(long, value_name = "DIR")]
    pub disk_cache_dir: Option<PathBuf>,

    /// Free the model's memory after so long without a request, and load it again for the next; 0 never does
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub idle_unload_seconds: u32,
}

/// 16 TiB, so that a size in bytes cannot overflow.
const MAX_MIB: usize = 1 << 24;

fn within(least: usize, most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least as u64..=most as u64)
}

/// The text of a config or a template, without a byte-order mark and with Unix line ends.
fn read_text(path: &Path) -> anyhow::Result<String> {
    const MOST_BYTES: u64 = 1 << 20;
    let mut text = String::new();
    let bytes = std::fs::File::open(path)?.take(MOST_BYTES + 1).read_to_string(&mut text)?;
    ensure!(bytes as u64 <= MOST_BYTES, "it is over 1 MiB");
    Ok(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n"))
}

impl Settings {
    /// Parses engine flags alone, as tests give them.
    pub fn parse(flags: &[&str]) -> Result<Self, clap::Error> {
        let command = <Self as clap::Args>::augment_args(clap::Command::new("strata").no_binary_name(true));
        clap::FromArgMatches::from_arg_matches(&command.args_override_self(true).try_get_matches_from(flags)?)
    }

    /// For a card that has come so many times before in `--gpu`.
    pub fn gpu_options(&self, part: usize) -> gpu::Options {
        gpu::Options {
            tiers: self.kernels.tiers(),
            sm_budget: self.sm_budget.map(|sms| gpu::SmBudget { sms, part }),
            activations: self.prompt_activations.chosen(),
            quantizes_hyper_connections: self.hyper_connections == HyperConnections::Int8,
        }
    }

    pub fn equal_chunks(&self) -> bool {
        self.prefill_equal.unwrap_or(matches!(self.prefill, Prefill::Auto { .. }))
    }

    pub fn prompt_cpu_share(&self) -> CpuShare {
        self.prompt_cpu_share.unwrap_or(self.cpu_share.fixed().map_or(CpuShare::Auto, |_| CpuShare::Fixed(0.0)))
    }

    /// Whether each decode step is queued whole. A driver that holds work back, or waits for a kernel, would stall
    /// such a step; CUDA on Linux does neither, unless that Linux is WSL.
    pub fn runs_ahead(&self, device: &Description) -> bool {
        self.run_ahead.unwrap_or(device.backend == "cuda" && !gpu::has_windows_driver())
    }

    /// HIP's count of free memory may leave out what a desktop takes.
    pub fn vram_reserve_mib(&self, device: &Description) -> usize {
        let has_desktop =
            cfg!(windows) || ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| env::var_os(name).is_some());
        let shows_desktop = device.backend == "hip" && !device.unified_memory && has_desktop;
        self.vram_reserve_mib.unwrap_or(if shows_desktop { 3072 } else { 512 })
    }

    /// The prefill path of every chunk of a prompt. The whole prompt's length decides, never a chunk's or what a cache left.
    pub fn prefill_path(&self, prompt_tokens: usize) -> PrefillPath {
        let fast = prompt_tokens >= self.switch_min_tokens;
        PrefillPath {
            f16_products: fast && self.prompt_gemm == PromptGemm::F16,
            fused_experts: fast && self.fused_experts,
        }
    }

    /// What is in force on a loaded model, as the log and `/props` show it.
    pub fn resolved(&self, device: &Description, limits: &Limits) -> serde_json::Value {
        serde_json::json!({
            "backend": device.backend,
            "gpu": device.cards.first().unwrap_or(&0),
            "gpus": device.cards,
            "kernels": device.kernels,
            "sm_budget": self.sm_budget.and(device.sm_count),
            "threads": self.threads,
            "max_context": limits.context,
            "prefill": self.prefill.to_string(),
            "chunk_tokens": limits.chunk,
            "prefill_equal": self.equal_chunks(),
            "prompt_gemm": self.prompt_gemm.name(),
            "prompt_activations": device.prompt_activations,
            "hyper_connections": if device.sm_count.is_some() && self.hyper_connections == HyperConnections::Int8 { "int8" } else { "file" },
            "fused_experts": self.fused_experts,
            "switch_min_tokens": self.switch_min_tokens,
            "kv": if limits.kv == KvType::Int8 { "int8" } else { "f16" },
            "kv_resident": self.kv_resident.filter(|_| limits.resident_pages.is_some()),
            "vram_reserve_mib": self.vram_reserve_mib(device),
            "vram_budget_mib": self.vram_budget_mib,
            "ram_budget_mib": self.ram_budget_mib,
            "cpu_share": self.cpu_share.to_string(),
            "prompt_cpu_share": self.prompt_cpu_share().to_string(),
            "pool_tasks": self.pool_tasks,
            "run_ahead": limits.offload.is_some_and(|offload| offload.run_ahead.is_some()),
            "guess_experts": limits.offload.is_some_and(|offload| offload.guesses),
            "batch": limits.sequences,
            "spec": self.spec,
            "mtp": self.mtp.as_ref().filter(|_| self.spec > 1).and_then(|path| path.file_name()).map(|name| name.to_string_lossy()),
            "mmproj": self.mmproj.as_ref().and_then(|path| path.file_name()).map(|name| name.to_string_lossy()),
            "image_max_tokens": self.image_max_tokens,
            "cache_mib": self.cache_mib,
            "disk_cache_mib": self.disk_cache_mib,
            "idle_unload_seconds": self.idle_unload_seconds,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_threshold_itself_takes_the_fast_prefill_paths() {
        let settings = Settings::parse(&["--switch-min-tokens", "4096", "--prompt-gemm", "f16"]).unwrap();
        let fast = PrefillPath { f16_products: true, fused_experts: true };
        assert_eq!(
            [4095, 4096, 4097].map(|tokens| settings.prefill_path(tokens)),
            [PrefillPath::default(), fast, fast]
        );
    }

    #[test]
    fn equal_chunks_follow_the_prefill_unless_chosen() {
        let equal = |flags: &[&str]| Settings::parse(flags).unwrap().equal_chunks();
        assert!(equal(&["--prefill", "auto:4096"]));
        assert!(!equal(&["--prefill", "4096"]));
        assert!(equal(&["--prefill", "4096", "--prefill-equal", "1"]));
        assert!(!equal(&["--prefill-equal", "off"]));
    }

    #[test]
    fn a_fixed_cpu_share_leaves_prompts_to_the_card_unless_they_have_their_own() {
        let share = |flags: &[&str]| Settings::parse(flags).unwrap().prompt_cpu_share().fixed();
        assert_eq!([share(&[]), share(&["--cpu-share=0"]), share(&["--cpu-share=0.5"])], [None, Some(0.0), Some(0.0)]);
        assert_eq!(share(&["--cpu-share=0", "--prompt-cpu-share=auto"]), None);
        assert_eq!(share(&["--prompt-cpu-share=0.25"]), Some(0.25));
    }

    #[test]
    fn impossible_values_are_refused() {
        let flags = ["--prefill=0", "--prefill=auto:", "--max-context=262145", "--batch=9", "--kv=q4", "--threads=0"];
        for flag in flags.into_iter().chain([
            "--cpu-share=1.5",
            "--cpu-share=nan",
            "--prompt-cpu-share=-1",
            "--pool-tasks=0",
            "--gpu=0,",
            "--gpu=-1",
        ]) {
            assert!(Settings::parse(&[flag]).is_err(), "{flag}");
        }
    }
}
