//! Suites, arms and prompt text of `strata-bench`. Internal to Strata: nothing here is a stable interface.
#![doc(hidden)]

mod grammar;
mod length;
mod picture;
mod random;
mod script;
mod suite;
mod text;

pub use length::{Length, MAX_TOKENS};
pub use picture::Picture;
pub use random::Random;
pub use script::{AgentScript, Script, ToolText, script};
pub use suite::{
    Agent, Chat, Clients, Depth, Error, Image, MOST_PICTURE_SIDE, NamedArm, OwnCell, Prompts, Sampling, Suite,
    named_arms,
};
pub use text::{TASKS, TEXT_VERSION, notes, perplexity_text, rest_of_running_text, running_text};
