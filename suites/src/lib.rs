//! Suites, arms and prompt text of `strata-bench`. Internal to Strata: nothing here is a stable interface.
#![doc(hidden)]

mod length;
mod script;
mod suite;
mod text;

pub use length::{Length, MAX_TOKENS};
pub use script::{AgentScript, Script, ToolText, script};
pub use suite::{Agent, Chat, Clients, Error, NamedArm, Prompts, Suite, named_arms};
pub use text::{notes, rest_of_running_text, running_text};
