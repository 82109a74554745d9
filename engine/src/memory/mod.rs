//! Which device a model runs on, and how its memory is spent. Internal.

mod device;
mod plan;
mod ram;
mod report;

pub use device::open_device;
pub use plan::{Plan, Room, plan};
pub use ram::check_copies_fit;
