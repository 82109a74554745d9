//! Runs requests on a model. Internal.

mod planner;

pub use planner::Planner;
