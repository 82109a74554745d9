//! `strata serve` and `strata run`, as clients meet them: the real binary, on a tiny random model unless said otherwise.

mod bad_input;
mod choices;
mod conversations;
mod crowds;
mod deadlines;
mod dialects;
mod expert_cache;
mod fields;
pub mod images;
mod lifecycle;
mod not_finite;
mod profile;
mod protocols;
mod real_model;
mod reasoning;
mod responses;
pub mod rig;
mod routes;
mod schemas;
mod soak;
mod switches;
