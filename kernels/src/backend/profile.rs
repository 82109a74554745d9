//! What a back end reports about where a step's time went.

use std::time::{Duration, Instant};

use super::Work;
use crate::network::Op;

macro_rules! stages {
    ($($(#[$note:meta])* $stage:ident = $name:literal,)*) => {
        /// A part of a step, named alike on every back end.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Stage {
            $($(#[$note])* $stage,)*
        }

        impl Stage {
            /// As a profile spells it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Stage::$stage => $name,)*
                }
            }
        }
    };
}

stages! {
    /// All of the vision encoder.
    Encoder = "encoder",
    Embedding = "embedding",
    /// Dense matmuls around attention and delta nets.
    Projections = "projections",
    /// With its indexer, and appending to the KV cache.
    Attention = "attention",
    DeltaNet = "delta_net",
    HyperConnections = "hyper_connections",
    /// A dense model's feed-forward blocks.
    FeedForward = "feed_forward",
    /// The router's matmul, and grouping tokens by expert.
    Router = "router",
    RoutedExperts = "routed_experts",
    SharedExpert = "shared_expert",
    /// Adding to the residual and norming it, where that is a pass of its own.
    Residual = "residual",
    /// Adding the n-gram embedding on the device.
    Ngram = "ngram",
    Head = "head",
    Sampling = "sampling",
    /// The card tells the host its experts, and waits to be told where they are.
    ExpertCache = "expert_cache",
    /// The card waits for experts to cross the link.
    Link = "link",
    /// The card waits for the CPU's share of the experts.
    CpuExperts = "cpu_experts",
    /// The device waits while the host looks up n-gram rows.
    NgramTable = "ngram_table",
    /// The device has nothing to do, for none of the reasons above.
    Idle = "idle",
    /// Reading the timers back. It is no part of an unprofiled step.
    Profiler = "profiler",
}

impl Stage {
    /// That of an operation of the body, as far as a back end does not divide it further.
    pub fn of(op: &Op) -> Stage {
        match op {
            Op::Embed(_) => Stage::Embedding,
            Op::Unpack(_) | Op::Ngram(_) => Stage::Ngram,
            Op::Project(_) | Op::Join(_) => Stage::Projections,
            Op::Attention(_) => Stage::Attention,
            Op::FeedForward(_) => Stage::FeedForward,
            Op::Experts(_) => Stage::RoutedExperts,
            Op::HyperConnection(_) => Stage::HyperConnections,
            Op::DeltaNet(_) => Stage::DeltaNet,
        }
    }
}

/// A stretch of a device's time. A back end's spans never overlap: where kernels do, each counts from the end of the one
/// before it.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub stage: Stage,
    /// Empty for a wait.
    pub kernel: &'static str,
    /// The operation's place among [`crate::network::Network::ops`].
    pub op: usize,
    pub start: Instant,
    pub time: Duration,
    pub work: Work,
}
