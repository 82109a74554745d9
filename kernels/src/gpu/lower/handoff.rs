//! Where a step meets the expert cache: the tables of addresses, the pinned mailbox, and the kernels that use that.

use super::experts::routing_constants;
use super::program::{Program, Weights};
use super::{Launch, Lowering};
use crate::Result;
use crate::backend::{MAX_DECODE_ROWS, Offload};
use crate::gpu::abi::{Ptr, Rows, Sink, device_structs, family};
use crate::gpu::cache::{Layout, cached_ops};
use crate::gpu::driver::{Address, Driver};
use crate::gpu::memory::{Key, Kind};
use crate::gpu::queue::Stop;
use crate::gpu::upload::Contents;
use crate::network::{Experts, Gated, Network};

family!(HANDOFF = "handoff", ["routing.cuh"], { announce(AnnounceArgs), add_results(AddResultsArgs) });

device_structs! {
    struct Choice {
        expert: i32,
        weight: f32,
    }

    struct AnnounceArgs {
        /// In f32.
        source: Rows,
        logits: Ptr<f32>,
        choices: Ptr<Choice>,
        inputs: Ptr<f32>,
        experts: i32,
    }

    struct AddResultsArgs {
        results: Ptr<f32>,
        sink: Sink,
    }
}

/// Pinned memory that serves each layer in turn.
#[derive(Clone, Copy, Default)]
pub struct Mailbox {
    /// `[experts]`: a chunk's tokens for each.
    pub counts: Ptr<u32>,
    /// `[rows, chosen]`, of a decode step.
    pub choices: Ptr<Choice>,
    /// `[rows, width]`: what the CPU's experts read, before any norm, and their weighted sum. Null if it takes none.
    pub inputs: Ptr<f32>,
    pub results: Ptr<f32>,
}

impl Mailbox {
    pub fn allocate(driver: &dyn Driver, network: &Network, offload: &Offload) -> Result<Mailbox> {
        let most = |size: fn(&Experts) -> usize| cached_ops(network).map(|(_, op)| size(op)).max().unwrap_or(1);
        let mut mailbox = Mailbox {
            counts: Ptr::new(driver.allocate_pinned(most(|op| op.router.rows) * size_of::<u32>())?),
            choices: Ptr::new(driver.allocate_pinned(MAX_DECODE_ROWS * most(|op| op.chosen) * size_of::<Choice>())?),
            ..Mailbox::default()
        };
        if involves_cpu(offload) {
            let bytes = MAX_DECODE_ROWS * most(|op| op.router.columns.max(op.routed.down.rows)) * size_of::<f32>();
            mailbox.inputs = Ptr::new(driver.allocate_pinned(bytes)?);
            mailbox.results = Ptr::new(driver.allocate_pinned(bytes)?);
        }
        Ok(mailbox)
    }

    pub fn serves_cpu(&self) -> bool {
        self.results.0 != 0
    }
}

fn involves_cpu(offload: &Offload) -> bool {
    offload.cpu_share != Some(0.0)
}

/// The memory that the cache manages.
pub struct CacheRegions {
    pub pool: Address,
    /// As many as any expert's matrix has bytes. In every format they make a product of 0.
    pub zeros: Address,
    /// By layer: `[3, experts]` addresses.
    pub tables: Vec<Address>,
    pub mailbox: Mailbox,
}

impl Program {
    pub fn cache_regions(&mut self, offload: &Offload) -> CacheRegions {
        let (network, layout) = (self.network.clone(), Layout::new(&self.network, offload));
        let bytes = layout.most(|layer| layer.bytes);
        let zeros = || Some(Contents::Bytes(vec![0; bytes].into()));
        CacheRegions {
            pool: self.memory.place(Key::Named("expert pool"), Kind::Pool, layout.pool_bytes, || None),
            zeros: self.memory.place(Key::Named("zeros"), Kind::Weights, bytes, zeros),
            tables: cached_ops(&network).map(|(index, op)| self.expert_table(index, op).0).collect(),
            mailbox: self.mailbox,
        }
    }

    fn expert_table(&mut self, index: usize, op: &Experts) -> Ptr<Address> {
        let bytes = 3 * op.router.rows * size_of::<Address>();
        Ptr::new(self.memory.place(Key::OfOp("expert table", index), Kind::Scratch, bytes, || None))
    }
}

impl Lowering<'_> {
    /// Which of the cache's layers the operation at hand is, if any.
    pub(super) fn cached_layer(&self) -> Option<usize> {
        self.program.limits.offload?;
        cached_ops(&self.program.network).position(|(index, _)| index == self.op)
    }

    pub(super) fn routed_weights(&mut self, op: &Experts) -> [Weights; 3] {
        let Gated { gate, up, down } = &op.routed;
        if self.cached_layer().is_none() {
            return [gate, up, down].map(|stack| self.program.stack(stack));
        }
        let table = self.program.expert_table(self.op, op);
        [(0, gate), (1, up), (2, down)].map(|(part, stack)| Weights {
            address: table.skip(part * stack.count).cast(),
            format: stack.format,
            rows: stack.rows,
            columns: stack.columns,
        })
    }

    pub(super) fn stop(&mut self, stop: fn(usize) -> Stop) -> Result<()> {
        self.cached_layer().map_or(Ok(()), |layer| self.queue.stop(stop(layer)))
    }

    /// Hands a decode step's routing to the cache, if there is one.
    pub(super) fn announce(&mut self, op: &Experts, source: Rows, logits: Ptr<f32>) -> Result<()> {
        let Some(layer) = self.cached_layer() else { return Ok(()) };
        let (Mailbox { choices, inputs, .. }, experts) = (self.program.mailbox, op.router.rows);
        let arguments = AnnounceArgs { source, logits, choices, inputs, experts: experts as i32 };
        let launch = Launch::new([self.rows], experts.next_multiple_of(32));
        self.launch((&HANDOFF, "announce"), &routing_constants(op)?, launch, &arguments)?;
        self.queue.stop(Stop::Routed(layer))
    }

    /// Adds the experts that the CPU took, if it may take any, to what the card's have delivered to `sink`.
    pub(super) fn add_cpu_results(&mut self, op: &Experts, sink: Sink) -> Result<()> {
        if self.cached_layer().is_none() || !self.program.limits.offload.as_ref().is_some_and(involves_cpu) {
            return Ok(());
        }
        let arguments = AddResultsArgs { results: self.program.mailbox.results, sink: Sink { adds: true, ..sink } };
        let launch = Launch::new([op.routed.down.rows.div_ceil(256), self.rows], 256);
        self.launch((&HANDOFF, "add_results"), &routing_constants(op)?, launch, &arguments)
    }
}
