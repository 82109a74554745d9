//! Talks to a running server: learns what it is, builds prompts of exact lengths, and times cells and probes.

mod cells;
mod client;
mod cpu_share;
mod divergence;
mod facts;
mod fault;
mod fit;
mod layout;
mod lenient;
mod needles;
mod odds;
mod path;
mod probe_prompts;
mod probes;
mod prompts;
mod ruler;
mod served_model;
mod stream;
mod texts;
mod work;

use anyhow::Result;

pub use cells::{warm_ups, work_of};
pub use client::{Client, Readiness};
pub use cpu_share::all_on_card;
pub use facts::Profile;
pub use fault::{Fault, FaultKind};
pub use layout::{Layouts, ask_layouts, ask_path, choose_control};
pub use path::Path;
pub use probe_prompts::{ProbePrompt, probe_prompts, text_windows};
pub use probes::{Answers, Reference};
pub use prompts::{Gauge, Prompts};
pub use work::Work;

use crate::record::Event;

/// Hears of all that happens in a boot. An error from it ends the boot.
pub trait Observer {
    /// A step begins, which takes about this much work.
    fn step(&mut self, label: &str, work: Work);

    fn event(&mut self, event: Event) -> Result<()>;

    /// How a request ended, once its event is out.
    fn outcome(&mut self, fault: Option<&Fault>) -> Result<()>;
}

/// One boot's conversation with its server.
pub struct Session<'a> {
    pub client: &'a Client,
    pub profile: &'a Profile,
    pub prompts: &'a Prompts,
    /// Boots of the same round get the same prompts.
    pub round: u32,
    pub think: bool,
    pub observer: &'a mut dyn Observer,
}
