//! Talks to a running server: learns what it is, builds prompts of exact lengths, and times cells and probes.

mod cells;
mod client;
mod conversations;
mod cpu_share;
mod divergence;
mod facts;
mod fault;
mod fit;
mod layout;
mod lenient;
mod load;
mod needles;
mod odds;
mod path;
mod pictures;
mod probe_prompts;
mod probes;
mod prompts;
mod quality;
mod rehearsals;
mod replay;
mod ruler;
mod served_model;
mod steps;
mod stream;
mod texts;
mod work;

use anyhow::Result;

pub use cells::parts_of;
pub use client::{Client, Readiness};
pub use cpu_share::all_on_card;
pub use facts::Profile;
pub use fault::{Fault, FaultKind};
pub use layout::{Layouts, ask_layouts, ask_path, choose_control};
pub use path::Path;
pub use probe_prompts::{ProbePrompt, picture_prompts, probe_prompts, text_windows};
pub use probes::{Answers, Reference};
pub use prompts::{Gauge, Prompts};
pub use quality::work_of_task;
pub use rehearsals::{profiled, warm_ups};
pub use steps::scan;
pub use work::{Work, work_of};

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
    /// The arm, if others share the server. What it leaves in the conversation cache must be of no use to them.
    pub paired_arm: Option<usize>,
    pub observer: &'a mut dyn Observer,
}
