//! What the user sees while a run goes on, on standard error: a bar on a terminal, and plain lines elsewhere.

use std::cell::RefCell;
use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::pending::Pending;
use crate::drive::Work;
use crate::record::{Clock, Event, Exclusion, Job, Metric, Phase, Plan, Request};

/// How fast an arm was when it was primed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    load_s: f64,
    /// Tokens a second, read and written.
    rates: Option<(f64, f64)>,
}

impl Pace {
    pub fn new(load_s: Option<f64>, sample: Option<&Request>) -> Self {
        let rate = |metric| [Clock::Server, Clock::Harness].into_iter().find_map(|clock| sample?.value(metric, clock));
        let rates = rate(Metric::PromptTps).map(|read| (read, rate(Metric::DecodeTps).unwrap_or(read / 10.0)));
        Self { load_s: load_s.unwrap_or(0.0), rates }
    }

    /// Attention is taken to double a token's cost by 16K.
    pub fn of(&self, work: Work) -> f64 {
        let (read, written) = (work.read as f64, work.written as f64);
        self.rates.map_or(0.0, |rates| (read / rates.0 + written / rates.1) * (1.0 + read / 16_384.0))
    }

    pub fn of_boot(&self, steps: impl Iterator<Item = Work>) -> Option<f64> {
        self.rates.map(|_| self.load_s + steps.map(|work| self.of(work)).sum::<f64>())
    }
}

pub struct Progress {
    quiet: bool,
    bar: ProgressBar,
    clock: RefCell<Reckoning>,
}

/// Work in guessed seconds. The real time that the finished part took corrects the guess for the rest.
#[derive(Default)]
struct Reckoning {
    began: Option<Instant>,
    total: f64,
    done: f64,
    /// The step under way.
    step: f64,
    /// Where `done` will stand when the boot under way has ended.
    boot_end: f64,
    boot: String,
}

impl Reckoning {
    fn left(&self) -> String {
        let elapsed = self.began.map_or(0.0, |began| began.elapsed().as_secs_f64());
        // Until a twentieth is done, the guess outweighs the evidence.
        let prior = self.total / 20.0;
        let seconds = (self.total - self.done).max(0.0) * (elapsed + prior) / (self.done + prior);
        if seconds.is_finite() { format!(" (about {} left)", spoken(seconds)) } else { String::new() }
    }
}

impl Progress {
    pub fn new(quiet: bool) -> Self {
        let target = if quiet { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stderr_with_hz(2) };
        let style = ProgressStyle::with_template("{elapsed_precise} {bar:24.cyan} {wide_msg}");
        let bar = ProgressBar::with_draw_target(Some(1000), target);
        Self { quiet, bar: bar.with_style(style.unwrap_or(ProgressStyle::default_bar())), clock: RefCell::default() }
    }

    /// Shown even with `--quiet`.
    pub fn warn(&self, line: &str) {
        self.bar.suspend(|| _ = writeln!(std::io::stderr(), "{line}"));
    }

    pub fn say(&self, line: &str) {
        if !self.quiet {
            self.warn(line);
        }
    }

    /// What is going on before the boots.
    pub fn status(&self, text: &str) {
        if self.bar.is_hidden() {
            return self.say(text);
        }
        self.bar.enable_steady_tick(Duration::from_secs(1));
        self.bar.set_message(text.to_owned());
    }

    pub fn announce(&self, plan: &Plan, boots: &[Pending]) {
        let guessed: Option<f64> = boots.iter().map(|boot| boot.seconds).sum();
        let total = guessed.unwrap_or(0.0);
        *self.clock.borrow_mut() = Reckoning { began: Some(Instant::now()), total, ..Reckoning::default() };
        let Some(seconds) = guessed else { return };
        let shorter = [
            (plan.suite != "quick" && !plan.cells.is_empty(), "--quick"),
            (plan.cells.len() > 1, "--cells"),
            (plan.schedule.len() > 2 * plan.arms.len(), "--boots 2"),
            (boots.iter().any(|boot| !boot.profiled.is_empty()), "--no-profile"),
            (plan.runs > 1 && !plan.cells.is_empty(), "--runs 1"),
            (plan.parity.is_some() && !plan.cells.is_empty() && plan.job != Job::Tune, "--no-parity"),
            (plan.parity.as_ref().is_some_and(|parity| !parity.needles.is_empty()), "--needles none"),
        ];
        let flags: Vec<&str> = shorter.iter().filter(|(helps, _)| *helps).map(|(_, flag)| *flag).collect();
        let advice = if flags.is_empty() { String::new() } else { format!(" To shorten it: {}.", flags.join(", ")) };
        let bound = if plan.looks.is_empty() { "about" } else { "at most about" };
        let count = boots.chunk_by(|a, b| a.shown == b.shown).count();
        let count = if count == 1 { "1 boot".into() } else { format!("{count} boots") };
        let subject = if plan.job == Job::Tune { "This stage of the search" } else { "The run" };
        self.say(&format!("{subject} will take {bound} {} for {count}.{advice}", spoken(seconds)));
    }

    /// `boots` share one process.
    pub fn begin_boot(&self, plan: &Plan, boots: &[Pending]) {
        let mut clock = self.clock.borrow_mut();
        (clock.done, clock.step) = (clock.boot_end, 0.0);
        clock.boot_end += boots.iter().filter_map(|boot| boot.seconds).sum::<f64>();
        let names: Vec<&str> = boots.iter().map(|boot| plan.arms[boot.arm].name.as_str()).collect();
        clock.boot = format!("boot {} of {}: {}", boots[0].shown, boots[0].of, names.join(", "));
        self.say(&format!("{}{}", clock.boot, clock.left()));
        drop(clock);
        self.step("loading", 0.0);
    }

    pub fn step(&self, label: &str, seconds: f64) {
        let mut clock = self.clock.borrow_mut();
        clock.done += std::mem::replace(&mut clock.step, seconds);
        self.bar.set_position((1000.0 * clock.done / clock.total) as u64);
        self.bar.set_message(format!("{}, {label}{}", clock.boot, clock.left()));
    }

    /// `arm` is named where several share the boot.
    pub fn show(&self, arm: Option<&str>, event: &Event) {
        let line = match event {
            // Arrivals are too many for a line each.
            Event::Request(request) if request.due_s.is_some() && request.error.is_none() => return,
            Event::Burst { cell, wall_s, .. } => format!("{cell:<8} all answered after {wall_s:.2} s"),
            Event::Request(request) if request.phase == Phase::Measured || request.error.is_some() => {
                format!("{:<8} {}", request.cell, describe(request))
            }
            Event::Probe(probe) if self.bar.is_hidden() => match (probe.first_token_kl, &probe.left_out) {
                (Some(kl), _) => format!("probe {:<2} first-token KL {kl:.5}", probe.prompt + 1),
                (_, reason) => {
                    format!("probe {:<2} left out: {}", probe.prompt + 1, reason.clone().unwrap_or_default())
                }
            },
            Event::Answer(answer) if self.bar.is_hidden() => {
                format!(
                    "task {:<3} {}",
                    answer.item + 1,
                    answer.error.as_deref().unwrap_or(if answer.passed { "passed" } else { "not passed" })
                )
            }
            Event::Failure { place, error } => format!("{place} failed: {error}"),
            Event::Needle(needle) => {
                let found =
                    needle.error.as_deref().unwrap_or(if needle.found == Some(true) { "found" } else { "missed" });
                format!("needle   at {}% of {} tokens: {found}", needle.depth_pct, needle.tokens)
            }
            Event::Kernel(timing) => {
                let best = || format!("{:.3} ms at best", timing.ms.iter().copied().fold(f64::INFINITY, f64::min));
                format!(
                    "{:<15} {:>6} tokens: {}",
                    timing.formats,
                    timing.tokens,
                    timing.error.clone().unwrap_or_else(best)
                )
            }
            _ => return,
        };
        self.say(&format!("  {line}{}", arm.map_or(String::new(), |arm| format!("   {arm}"))));
    }

    pub fn finish(&self) {
        self.bar.finish_and_clear();
    }
}

fn describe(request: &Request) -> String {
    let clock = if request.timings.is_some() { Clock::Server } else { Clock::Harness };
    let figure =
        |metric, decimals| request.value(metric, clock).map_or("-".into(), |value| format!("{value:.decimals$}"));
    match (&request.error, request.excluded) {
        (Some(error), _) => format!("failed: {error}"),
        (_, Some(Exclusion::Cached)) => "left out: the server had this prompt in its cache".into(),
        (_, Some(why @ (Exclusion::NotCached | Exclusion::Unseen))) => format!("left out: the server {}", why.cause()),
        (_, Some(Exclusion::WrongLength)) => {
            format!("left out: the server read {} tokens", request.prompt_tokens.unwrap_or(0))
        }
        _ => format!(
            "prompt {:>8} tok/s   decode {:>6} tok/s   first token {:>7} s",
            figure(Metric::PromptTps, 1),
            figure(Metric::DecodeTps, 1),
            figure(Metric::TtftS, 3)
        ),
    }
}

fn spoken(seconds: f64) -> String {
    match seconds.ceil() as u64 {
        seconds @ ..90 => format!("{seconds} s"),
        seconds @ ..5400 => format!("{} min", (seconds + 30) / 60),
        seconds => format!("{:.1} h", seconds as f64 / 3600.0),
    }
}
