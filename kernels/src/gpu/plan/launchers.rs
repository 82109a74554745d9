//! Hands each node to the launchers of its operations.

use super::cached_layers::{cached_ops, guessing_router};
use super::nodes::Node;
use crate::Result;
use crate::backend::{Limits, Stage};
use crate::gpu::ops::gemv::router_parts::RouterParts;
use crate::gpu::ops::moe::{self, CachedLayer, Mailbox};
use crate::gpu::ops::{Builder, Pass, attention, delta, dense, embed, hyper_connection, join, ngram, sample};
use crate::gpu::pinned::FromCard;
use crate::network::{Network, Op};

pub struct Launchers<'a> {
    network: &'a Network,
    limits: Limits,
    mailbox: &'a Mailbox,
    /// The places of the expert cache's layers, if there is one.
    cached: Vec<usize>,
}

impl<'a> Launchers<'a> {
    pub fn new(network: &'a Network, limits: Limits, mailbox: &'a Mailbox) -> Self {
        Launchers { network, limits, mailbox, cached: cached_ops(network).map(|(place, _)| place).collect() }
    }

    pub fn node(&self, builder: &mut Builder, place: usize, node: Node) -> Result<()> {
        let (body, head) = (self.network.body.len(), self.network.head.len());
        let own_stage = match node {
            Node::Alone(op) => Stage::of(op),
            Node::HalfHyperConnection(_) => Stage::HyperConnections,
            _ => Stage::Projections,
        };
        builder.begin(place, if (body..body + head).contains(&place) { Stage::Head } else { own_stage });
        match node {
            Node::Alone(op) => self.op(builder, op),
            Node::ProjectionIntoAttention(op, next) => {
                let appended = dense::project_heads(builder, op, next)?;
                builder.begin(place + 1, Stage::Attention);
                attention::attention(builder, next, Some(appended))
            }
            Node::ProjectionIntoRouter(op, next) => {
                let router = RouterParts::new(builder, next);
                dense::project_decode(builder, op, router)?;
                builder.begin(place + 1, Stage::RoutedExperts);
                moe::decode(builder, next, self.cached_layer(place + 1), router)
            }
            Node::DeferredProjection(op, deferred) => dense::project_prompt(builder, op, Some(deferred)),
            Node::HalfHyperConnection(op) => hyper_connection::prompt(builder, op, true),
        }
    }

    fn op(&self, builder: &mut Builder, op: &Op) -> Result<()> {
        let prompt = builder.is_prompt();
        match op {
            Op::Embed(op) => embed::embed(builder, op),
            Op::Unpack(op) => embed::unpack(builder, op),
            Op::Project(op) if prompt => dense::project_prompt(builder, op, None),
            Op::Project(op) => dense::project_decode(builder, op, RouterParts::default()),
            Op::FeedForward(op) => dense::feed_forward(builder, op),
            Op::Experts(op) if prompt => moe::prompt(builder, op, self.cached_layer(builder.op)),
            Op::Experts(op) => moe::decode(builder, op, self.cached_layer(builder.op), RouterParts::default()),
            Op::HyperConnection(op) if prompt => hyper_connection::prompt(builder, op, false),
            Op::HyperConnection(op) => hyper_connection::decode(builder, op),
            Op::Attention(op) => attention::attention(builder, op, None),
            Op::DeltaNet(op) => delta::delta_net(builder, op),
            Op::Ngram(op) => ngram::ngram(builder, op),
            Op::Join(op) => join::join(builder, op),
        }
    }

    /// What follows a pass's last operation.
    pub fn ending(&self, builder: &mut Builder, picked: FromCard<u32>) -> Result<()> {
        if builder.is_prompt() || !self.network.has_head() {
            return Ok(());
        }
        if let Some((place, op)) = self.network.join().filter(|_| builder.pass == Pass::Draft) {
            builder.begin(place, Stage::Projections);
            join::remember_draft(builder, op)?;
        }
        builder.begin(self.network.ops().count(), Stage::Sampling);
        sample::sample(builder, picked.on_card())
    }

    fn cached_layer(&self, place: usize) -> Option<CachedLayer<'_>> {
        let (offload, index) = (self.limits.offload.as_ref()?, self.cached.binary_search(&place).ok()?);
        let guessing_router = guessing_router(self.network, offload, index);
        Some(CachedLayer { index, offload, mailbox: self.mailbox, guessing_router })
    }
}
