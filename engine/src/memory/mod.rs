//! Which device a model runs on, and how its memory is spent. Internal.

mod device;
mod plan;
mod quirks;
mod ram;
mod report;
mod room;

pub use device::{open_device, open_device_noting};
pub use plan::{Plan, plan};
pub use quirks::capped_prefill;
pub use ram::check_copies_fit;
pub use room::Room;
