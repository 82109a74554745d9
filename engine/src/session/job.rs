//! What goes to the scheduler, and what comes back.

use std::fmt;
use std::time::Duration;

use strata_kernels::backend::{PrefillPath, Traffic};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use super::SamplingOptions;
use super::switches::Switches;
use crate::chat::{Guide, ReplyParser};
use crate::images::PlacedImage;
use crate::load::Encoded;
use crate::models::Facts;
use crate::profile::Profile;
use crate::settings::{PromptGemm, Settings};

pub struct Job {
    /// At least one token.
    pub prompt: Vec<u32>,
    /// Those whose tokens the prompt has, in order. At least one token follows the last.
    pub images: Vec<PlacedImage>,
    pub task: Task,
}

pub enum Task {
    /// The prompt must leave room for one token.
    Generate(Box<Generation>),
    Logits(Scoring),
}

/// Logits of a prompt that is read from a cold cache.
pub struct Scoring {
    /// The positions whose logits are wanted, ascending.
    pub positions: Vec<usize>,
    /// How many of the prompt's last tokens take a decode step each. At least one token comes before them.
    pub decoded: usize,
    /// See [`Generation::all_on_card`].
    pub all_on_card: bool,
    pub switches: Switches,
}

#[derive(Clone)]
pub struct Generation {
    /// The most tokens in the reply, at least 1. The context may end the reply sooner.
    pub max_tokens: usize,
    pub sampling: SamplingOptions,
    /// The reply ends where this parser does: at a stop string, or at the only call that is allowed.
    pub until: Option<ReplyParser>,
    pub guide: Option<Guide>,
    /// Report each token's log-probability, with this many alternatives.
    pub logprobs: Option<usize>,
    /// Report the log-probabilities of the prompt's tokens too. It needs `logprobs`, and `reuse_cache` off.
    pub scores_prompt: bool,
    pub reuse_cache: bool,
    /// Sent again, it must give the same reply: it has a seed of the client's, or is greedy.
    pub repeats: bool,
    /// Behind an expert cache, the CPU takes no share of this job's experts, so timing cannot change its rounding.
    pub all_on_card: bool,
    /// Whether to record where the job's time goes, in [`Summary::profile`].
    pub profile: bool,
    /// Whether to send [`Event::Progress`].
    pub reports_progress: bool,
    pub switches: Switches,
    /// See [`crate::chat::Prompt::rewritten_tail`].
    pub rewritten_tail: usize,
    /// See [`crate::chat::Prompt::answers_user`].
    pub answers_user: bool,
}

impl Generation {
    pub fn new(sampling: SamplingOptions) -> Self {
        Self {
            max_tokens: usize::MAX,
            sampling,
            until: None,
            guide: None,
            logprobs: None,
            scores_prompt: false,
            reuse_cache: true,
            repeats: true,
            all_on_card: false,
            profile: false,
            reports_progress: false,
            switches: Switches::default(),
            rewritten_tail: 0,
            answers_user: false,
        }
    }
}

pub(super) struct Ticket {
    pub job: Job,
    pub events: UnboundedSender<Event>,
    /// The job's place in the batch or the queue, held while it waits or runs.
    pub permit: OwnedSemaphorePermit,
    /// The [`Progress::ahead`] that its client last heard.
    pub told_ahead: usize,
}

impl Job {
    /// The prompt if it may be taken from a cache, or else nothing.
    pub(super) fn reusable(&self) -> &[u32] {
        if matches!(&self.task, Task::Generate(generation) if generation.reuse_cache) { &self.prompt } else { &[] }
    }

    pub(super) fn reports_progress(&self) -> bool {
        matches!(&self.task, Task::Generate(generation) if generation.reports_progress)
    }
}

#[derive(Debug)]
pub enum Event {
    /// Only for a job that asked, and only before its first token: when its place in the queue changes, when it starts, and
    /// after each chunk but the last.
    Progress(Progress),
    /// A token of the prompt, for [`Generation::scores_prompt`]. The first has no log-probability.
    Scored(Token),
    Token(Token),
    /// Whole rows of logits, in the order of their positions.
    Logits(Vec<f32>),
    Done(Summary),
    Failed(String),
}

/// How far a prompt has come. The counts are tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// While the job waits, the jobs that run or wait before it. 0 once it has started.
    pub ahead: usize,
    pub total: usize,
    pub cached: usize,
    /// Cached or read.
    pub processed: usize,
    /// The time from leaving the queue to the end of the last chunk.
    pub elapsed: Duration,
}

#[derive(Debug)]
pub struct Token {
    pub id: u32,
    /// The reply ends with this token.
    pub is_last: bool,
    pub logprobs: Option<Logprobs>,
}

#[derive(Debug)]
pub struct Logprobs {
    pub chosen: f32,
    /// The likeliest tokens and their log-probabilities, the likeliest first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    pub(super) fn new(logits: &[f32], chosen: u32, count: usize) -> Self {
        let mut top: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
        for (token, &logit) in (0..).zip(logits) {
            if top.len() < count || top.last().is_some_and(|&(_, least)| logit > least) {
                top.insert(top.partition_point(|&(_, other)| other >= logit), (token, logit));
                top.truncate(count);
            }
        }
        let total = log_sum_exp(logits);
        let logprob = |logit: f32| (f64::from(logit) - total) as f32;
        let top = top.into_iter().map(|(token, logit)| (token, logprob(logit))).collect();
        Self { chosen: logprob(logits[chosen as usize]), top }
    }
}

fn log_sum_exp(logits: &[f32]) -> f64 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    f64::from(largest) + logits.iter().map(|&logit| f64::from((logit - largest).exp())).sum::<f64>().ln()
}

pub fn log_softmax(logits: &[f32]) -> impl Iterator<Item = f32> {
    let total = log_sum_exp(logits);
    logits.iter().map(move |&logit| (f64::from(logit) - total) as f32)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Finish {
    /// An end token, a stop string, or the one call that was allowed.
    Stop,
    Length,
    /// The client went away.
    #[default]
    Cancelled,
}

#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub finish: Finish,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// In the prompt.
    pub images: usize,
    /// Those of them that neither the cache nor a recent prompt had. Their time is a part of the prompt's.
    pub encoded: Encoded,
    /// The sizes of the chunks that were read.
    pub chunks: Vec<usize>,
    pub prefill_path: PrefillPath,
    /// Tokens of the prompt that follow its checkpoint.
    pub checkpoint_tail: usize,
    /// The time from leaving the queue to the first token.
    pub prompt_time: Duration,
    pub generated: usize,
    /// The time from the first token to the last.
    pub decode_time: Duration,
    pub drafted: usize,
    pub drafts_accepted: usize,
    /// The traffic of the expert cache, if there is one, in every pass that this job had a part in.
    pub experts: Option<Traffic>,
    /// The time by stage of every pass that this job had a part in, if it asked for that.
    pub profile: Option<Box<Profile>>,
}

impl Summary {
    pub(super) fn count_experts(&mut self, traffic: Option<Traffic>) {
        traffic.into_iter().for_each(|traffic| *self.experts.get_or_insert_default() += traffic);
    }

    pub fn read_tokens(&self) -> usize {
        self.chunks.iter().sum()
    }

    pub fn prompt_rate(&self) -> Option<f64> {
        rate(self.read_tokens(), self.prompt_time)
    }

    /// Tokens a second. The reply's first token is the prompt's work, so it is left out.
    pub fn decode_rate(&self) -> Option<f64> {
        rate(self.generated.saturating_sub(1), self.decode_time)
    }
}

fn rate(tokens: usize, time: Duration) -> Option<f64> {
    (tokens > 0 && !time.is_zero()).then(|| tokens as f64 / time.as_secs_f64())
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let at = |rate: Option<f64>| rate.map(|rate| format!(" at {rate:.1} tok/s")).unwrap_or_default();
        let runs = self.chunks.chunk_by(|a, b| a == b).map(|run| match run.len() {
            1 => run[0].to_string(),
            count => format!("{count} x {}", run[0]),
        });
        let (chunks, routes) = (runs.collect::<Vec<_>>().join(" + "), describe(self.prefill_path));
        write!(out, "prompt of {} tokens, {} cached", self.prompt_tokens, self.cached_tokens)?;
        if self.images > 0 {
            write!(
                out,
                "; encoded {} of {} images in {} ms",
                self.encoded.images,
                self.images,
                self.encoded.time.as_millis()
            )?;
        }
        write!(out, "; read [{chunks}]{} ({routes})", at(self.prompt_rate()))?;
        write!(out, "; wrote {}{}", self.generated, at(self.decode_rate()))?;
        if self.drafted > 0 {
            write!(out, ", {} of {} drafts accepted", self.drafts_accepted, self.drafted)?;
        }
        if let Some(experts) = self.experts {
            write!(out, "; experts: {} MiB moved", (experts.prompt_bytes + experts.decode_bytes) >> 20)?;
            for (what, share) in [("hits", experts.hit_rate()), ("of misses on the CPU", experts.cpu_share())] {
                share.map_or(Ok(()), |share| write!(out, ", {:.0}% {what}", 100.0 * share))?;
            }
        }
        if self.finish == Finish::Cancelled {
            write!(out, "; cancelled")?;
        }
        Ok(())
    }
}

/// A dense model has no experts to fuse, and its replies do not claim any.
pub(super) fn prefill_path(settings: &Settings, facts: &Facts, prompt_tokens: usize) -> PrefillPath {
    let prefill_path = settings.prefill_path(prompt_tokens);
    PrefillPath { fused_experts: prefill_path.fused_experts && facts.has_experts, ..prefill_path }
}

pub(super) fn describe(prefill_path: PrefillPath) -> String {
    let gemm = PromptGemm::of(prefill_path).name();
    format!("prompt-gemm {gemm}, fused-experts {}", if prefill_path.fused_experts { "on" } else { "off" })
}

/// Sums over all jobs that have ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub requests: usize,
    pub cancelled: usize,
    pub cached_tokens: usize,
    pub read_tokens: usize,
    pub prompt_time: Duration,
    pub generated: usize,
    pub decode_time: Duration,
    pub drafted: usize,
    pub drafts_accepted: usize,
    /// The expert cache's traffic as of the last job's end. A pass that jobs shared counts once.
    pub experts: Traffic,
    /// The part of `experts` from before the model was last loaded.
    earlier_experts: Traffic,
}

impl Totals {
    /// A model that is loaded again counts its traffic from 0.
    pub(super) fn restart_experts(&mut self) {
        self.earlier_experts = self.experts;
    }

    pub(super) fn add(&mut self, summary: &Summary, experts: Traffic) {
        self.experts = self.earlier_experts;
        self.experts += experts;
        self.requests += 1;
        self.cancelled += usize::from(summary.finish == Finish::Cancelled);
        self.cached_tokens += summary.cached_tokens;
        self.read_tokens += summary.read_tokens();
        self.prompt_time += summary.prompt_time;
        self.generated += summary.generated;
        self.decode_time += summary.decode_time;
        self.drafted += summary.drafted;
        self.drafts_accepted += summary.drafts_accepted;
    }
}
