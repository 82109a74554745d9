//! Fusion between operations: which of them do part of their neighbour's work.

use crate::backend::{KvType, Limits};
use crate::gpu::ops::gemm::{self, Heads};
use crate::gpu::ops::gemv::router_parts::RouterParts;
use crate::gpu::ops::{Pass, Target};
use crate::network::{Attention, Buffer, Experts, HyperConnection, Network, Op, Output, Project};

#[derive(Clone, Copy)]
pub enum Node<'a> {
    Alone(&'a Op),
    /// In a prompt, the GEMM norms, turns and appends the heads, which spares a pass over them.
    ProjectionIntoAttention(&'a Project, &'a Attention),
    /// In decode, the GEMV's blocks multiply their results by the router, which spares its launch.
    ProjectionIntoRouter(&'a Project, &'a Experts),
    /// In a prompt, only a hyper-connection reads the streams before experts add to them. So the results of the matmul
    /// at this index are added twice, in registers, which moves fewer bytes than storing all the streams twice.
    DeferredProjection(&'a Project, usize),
    /// In a prompt, only the next projection reads the output, and would round it to f16 as it is. A router's input is
    /// left to the row pass, which makes it in less time than writing it here would take.
    HalfHyperConnection(&'a HyperConnection),
}

impl Node<'_> {
    /// How many operations it stands for.
    pub fn length(&self) -> usize {
        1 + usize::from(matches!(self, Node::ProjectionIntoAttention(..) | Node::ProjectionIntoRouter(..)))
    }
}

/// A pass's nodes in order, each with the place of its first operation among [`Network::ops`].
pub fn nodes<'a>(
    network: &'a Network,
    limits: &Limits,
    target: Target,
    pass: Pass,
    rows: usize,
) -> Vec<(usize, Node<'a>)> {
    let (head, tail) = (network.body.len(), network.body.len() + network.head.len());
    let runs = |place: usize| match pass {
        Pass::Prompt { .. } => place < head,
        Pass::Head { .. } => (head..tail).contains(&place),
        Pass::Decode => place < tail,
        Pass::Draft => network.draft_part().contains(&place) || place >= tail,
    };
    let (is_prompt, appends) =
        (matches!(pass, Pass::Prompt { .. }), gemm::extras(target).appends_heads && limits.kv == KvType::F16);
    let fused = |place: usize| match network.body.get(place..)? {
        [Op::Project(op), Op::Attention(next), ..] if is_prompt && appends && makes_heads(op, next) => {
            Some(Node::ProjectionIntoAttention(op, next))
        }
        [Op::Project(op), Op::Experts(next), ..] if !is_prompt && rows == 1 && feeds_router(op, next, target) => {
            Some(Node::ProjectionIntoRouter(op, next))
        }
        [Op::Project(op), Op::HyperConnection(between), Op::Experts(experts), ..] if is_prompt => {
            let deferred = op.matmuls.iter().position(|(_, output)| may_defer(network, output, between, experts))?;
            Some(Node::DeferredProjection(op, deferred))
        }
        [Op::HyperConnection(op), later @ ..] if is_prompt && is_only_projected(op.output, later) => {
            Some(Node::HalfHyperConnection(op))
        }
        _ => None,
    };
    let mut nodes: Vec<(usize, Node)> = Vec::new();
    for (place, op) in network.ops().enumerate().filter(|&(place, _)| runs(place)) {
        if nodes.last().is_none_or(|(first, node)| first + node.length() <= place) {
            nodes.push((place, fused(place).unwrap_or(Node::Alone(op))));
        }
    }
    nodes
}

/// Whether a projection's first three matmuls are the queries, keys and values, as they are.
fn makes_heads(op: &Project, attention: &Attention) -> bool {
    let plain = op.matmuls.iter().take(3).map(|(_, output)| match *output {
        Output::Store { buffer, scale: 1.0 } => Some(buffer),
        _ => None,
    });
    plain.eq([attention.query, attention.key, attention.value].map(Some)) && Heads::can_turn(&attention.rope)
}

/// A shared expert would still need the router's launch.
fn feeds_router(op: &Project, experts: &Experts, target: Target) -> bool {
    let adds_to_input = matches!(op.matmuls[..], [(_, Output::Add { buffer, .. })] if buffer == experts.input.buffer);
    adds_to_input && experts.shared.is_none() && RouterParts::fit(target, &experts.router)
}

fn may_defer(network: &Network, output: &Output, between: &HyperConnection, experts: &Experts) -> bool {
    let &Output::Inject { streams, weights } = output else { return false };
    let same_output =
        matches!(experts.output, Output::Inject { streams: to, weights: by } if (to, by) == (streams, weights));
    network.width(weights) > 1 && same_output && between.streams == streams && between.output == experts.input.buffer
}

/// Whether the first of the `later` operations, and no other, reads this value of a buffer, and without a norm.
fn is_only_projected(buffer: Buffer, later: &[Op]) -> bool {
    let [Op::Project(Project { input, .. }), rest @ ..] = later else { return false };
    let next_use = rest.iter().find(|op| op.uses(buffer));
    input.buffer == buffer && input.norm.is_none() && next_use.is_none_or(|op| !op.reads().contains(&buffer))
}
