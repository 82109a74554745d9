//! The real `strata-bench`, run against a scripted server and against its own engine.
//!
//! No test depends on the machine's speed: the scripted server reports the timings that its script gives it.
#![cfg(unix)]

mod bench;
mod causes;
mod committed;
mod engine;
mod experiments;
mod expert_cache;
mod faults;
mod http;
mod images;
mod kernel;
mod load;
mod models;
mod processes;
mod quality;
mod real_work;
mod scripted;
mod search;
mod secrets;
mod sooner;
mod usage;
