//! Chooses a device, plans its memory, and loads a model on it. Internal.

mod device;
pub mod forced;
mod model;
mod plan;
mod quirks;
mod ram;
mod report;
mod room;

pub use device::{open_device, open_device_noting};
pub use model::{Model, NotFinite, tokens_of};
pub use ram::check_copies_fit;
