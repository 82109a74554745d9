//! Where a step meets the expert cache: the tables of addresses, the pinned mailbox, and the kernels that use that.

use std::time::Duration;

use super::chunk_handoff::ChunkRows;
use super::gemv::THREADS;
use super::program::{Program, Weights};
use super::router_parts::RouterParts;
use super::{Launch, Lowering};
use crate::Result;
use crate::backend::{MAX_DECODE_ROWS, Offload};
use crate::gpu::abi::{Epilogue, Ptr, Rows, device_structs, family};
use crate::gpu::driver::{Address, Driver};
use crate::gpu::memory::{Key, Kind};
use crate::gpu::offload::{LayerShape, Layout, cached_ops, guessing_router};
use crate::gpu::pinned::{FromCard, ToCard};
use crate::gpu::queue::Stop;
use crate::gpu::upload::Contents;
use crate::network::{Experts, Gated, Network};

family!(HANDOFF = "moe/handoff.cu", {
    announce(AnnounceArgs), take_placements(TakePlacementsArgs), fetch(FetchArgs), add_results(AddResultsArgs)
});

/// So many have a megabyte on its way, which fills the link.
const FETCH_BLOCKS: usize = 32;

device_structs! {
    #[derive(Default, bytemuck::Pod, bytemuck::Zeroable)]
    struct Choice {
        expert: i32,
        weight: f32,
    }

    /// How far each side has come in a step.
    struct Signals {
        /// By the host: the stages that it has finished, of all layers.
        served: u32,
        /// By either side, for good.
        abandoned: u32,
        /// By the card, for each row: the layers whose choices it has written.
        announced: [u32; MAX_DECODE_ROWS],
    }

    struct Wait {
        signals: Ptr<Signals>,
        /// Of `served`.
        stage: u32,
        /// How long the card waits before it gives the step up.
        milliseconds: u32,
    }

    /// Where an expert lies in this step. Those that the card must bring over come first, and those with no `to` last.
    #[derive(Default)]
    struct Placement {
        from: u64,
        to: u64,
        expert: i32,
        on_cpu: bool,
    }

    struct AnnounceArgs {
        /// In f32.
        source: Rows,
        logits: Ptr<f32>,
        router: RouterParts,
        choices: Ptr<Choice>,
        /// `[rows, chosen]`, in VRAM.
        chosen: Ptr<i32>,
        inputs: Ptr<f32>,
        signals: Ptr<Signals>,
        experts: i32,
        /// For each row.
        guesses: i32,
        layer: u32,
    }

    struct TakePlacementsArgs {
        offered: Wait,
        placed: Wait,
        offers: Ptr<u64>,
        chosen: Ptr<i32>,
        placements: Ptr<Placement>,
        copy: Ptr<Placement>,
        table: Ptr<u64>,
        /// Gets one of the kernels' `Results`.
        results: Ptr<u64>,
        /// Of an expert's three matrices.
        offsets: [u64; 3],
        count: i32,
        experts: i32,
        fetch_follows: bool,
    }

    struct FetchArgs {
        placements: Ptr<Placement>,
        count: i32,
        /// Of 16 bytes in an expert.
        pieces: u32,
    }

    struct AddResultsArgs {
        wait: Wait,
        /// As `take_placements` left it. The first block to arrive tells the others here when the host has signalled.
        state: Ptr<u64>,
        results: Ptr<f32>,
        epilogue: Epilogue,
    }
}

/// What the host has done for a layer.
#[derive(Clone, Copy)]
pub enum Stage {
    /// A step that stops leaves this out.
    Offered = 1,
    Placed,
    Multiplied,
}

impl Stage {
    pub fn served(self, layer: usize) -> u32 {
        3 * layer as u32 + self as u32
    }
}

/// Pinned memory that serves each layer in turn.
#[derive(Clone, Copy, Default)]
pub struct Mailbox {
    /// `[experts]`: a chunk's tokens for each.
    pub counts: FromCard<u32>,
    /// A decode step's `[rows, chosen]`, and then `[rows, guesses]` for its next layer. The card may be a layer ahead of
    /// the host, so even and odd layers have their own.
    pub choices: [FromCard<Choice>; 2],
    /// `[experts]`, likewise: the addresses of those that are in VRAM, and 0 for the others.
    pub offers: [ToCard<Address>; 2],
    pub placements: ToCard<Placement>,
    /// `[2]`: of the second, only `announced` is used, for the guesses.
    pub signals: Ptr<Signals>,
    /// `[rows, width]`: what the CPU's experts read, before any norm, and their weighted sum. Null if it takes none.
    pub inputs: FromCard<f32>,
    pub results: ToCard<f32>,
    pub chunk: ChunkRows,
}

impl Mailbox {
    pub fn allocate(driver: &dyn Driver, network: &Network, offload: &Offload, chunk: usize) -> Result<Mailbox> {
        let most = |size: fn(&Experts) -> usize| cached_ops(network).map(|(_, op)| size(op)).max().unwrap_or(1);
        let choices = MAX_DECODE_ROWS * most(|op| op.chosen);
        let guesses = MAX_DECODE_ROWS * most(|op| LayerShape::of(op).guesses());
        let (experts, width) = (most(|op| op.router.rows), most(|op| op.router.columns.max(op.routed.down.rows)));
        let mut mailbox = Mailbox {
            counts: FromCard::allocate(driver, experts)?,
            choices: [FromCard::allocate(driver, choices + guesses)?, FromCard::allocate(driver, choices + guesses)?],
            offers: [ToCard::allocate(driver, experts)?, ToCard::allocate(driver, experts)?],
            placements: ToCard::allocate(driver, choices)?,
            signals: Ptr::new(driver.allocate_pinned(2 * size_of::<Signals>())?),
            chunk: ChunkRows::allocate(driver, offload, chunk * most(|op| op.chosen), width)?,
            ..Mailbox::default()
        };
        if involves_cpu(offload) {
            mailbox.inputs = FromCard::allocate(driver, MAX_DECODE_ROWS * width)?;
            mailbox.results = ToCard::allocate(driver, MAX_DECODE_ROWS * width)?;
        }
        Ok(mailbox)
    }

    pub fn serves_cpu(&self) -> bool {
        self.results.capacity() > 0
    }
}

fn involves_cpu(offload: &Offload) -> bool {
    offload.cpu_share != Some(0.0)
}

/// The memory that the cache manages.
pub struct CacheRegions {
    pub pool: Address,
    /// As many as any expert has bytes. In every format they make a matmul of 0.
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

    fn results_state(&mut self) -> Ptr<u64> {
        self.named("state of results", 1)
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

    pub(super) fn guessing_router(&mut self) -> Option<Weights> {
        let network = self.program.network.clone();
        let router = guessing_router(&network, &self.program.limits.offload?, self.cached_layer()?)?;
        Some(self.program.exact_matrix(router))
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

    fn run_ahead(&self) -> Option<Duration> {
        self.program.limits.offload?.run_ahead
    }

    fn wait(&self, layer: usize, stage: Stage) -> Wait {
        let milliseconds = self.run_ahead().unwrap_or_default().as_millis() as u32;
        Wait { signals: self.program.mailbox.signals, stage: stage.served(layer), milliseconds }
    }

    /// Hands a decode step's routing to the cache, if there is one, and takes the experts from it.
    pub(super) fn place_experts(
        &mut self,
        op: &Experts,
        source: Rows,
        logits: Ptr<f32>,
        router: RouterParts,
        constants: &[(&'static str, usize)],
    ) -> Result<()> {
        let Some(layer) = self.cached_layer() else { return Ok(()) };
        let Mailbox { choices, offers, inputs, placements, signals, .. } = self.program.mailbox;
        let shape = LayerShape::of(op);
        let (experts, guesses) = (shape.experts as i32, shape.guesses() as i32);
        let (count, choices) = (self.rows * op.chosen, choices[layer % 2].on_card());
        let chosen = self.scratch(count);
        let arguments = AnnounceArgs {
            source,
            logits,
            router,
            choices,
            chosen,
            inputs: inputs.on_card(),
            signals,
            experts,
            guesses,
            layer: layer as u32,
        };
        let routers = 1 + usize::from(self.guessing_router().is_some());
        let launch = Launch::new([self.rows, routers], THREADS);
        self.launch((&HANDOFF, "announce"), constants, launch, &arguments)?;
        self.queue.stop(Stop::Routed(layer))?;

        let fetch_follows = self.run_ahead().is_some();
        let arguments = TakePlacementsArgs {
            offered: self.wait(layer, Stage::Offered),
            placed: self.wait(layer, Stage::Placed),
            offers: offers[layer % 2].on_card(),
            chosen,
            placements: placements.on_card(),
            copy: self.scratch(count),
            table: self.program.expert_table(self.op, op),
            results: self.program.results_state(),
            offsets: shape.offsets.map(|offset| offset as u64),
            count: count as i32,
            experts,
            fetch_follows,
        };
        self.launch((&HANDOFF, "take_placements"), constants, Launch::new([1], 256), &arguments)?;
        if !fetch_follows {
            return Ok(());
        }
        let arguments =
            FetchArgs { placements: arguments.copy, count: count as i32, pieces: (shape.bytes / 16) as u32 };
        let launch = Launch::new([self.program.sm_count.clamp(1, FETCH_BLOCKS)], 512);
        self.launch((&HANDOFF, "fetch"), constants, launch, &arguments)
    }

    /// Adds the experts that the CPU took, if it may take any, to what the card's have delivered to `epilogue`.
    pub(super) fn add_cpu_results(
        &mut self,
        op: &Experts,
        epilogue: Epilogue,
        constants: &[(&'static str, usize)],
    ) -> Result<()> {
        let shares = self.program.limits.offload.as_ref().is_some_and(involves_cpu);
        let Some(layer) = self.cached_layer().filter(|_| shares) else { return Ok(()) };
        let arguments = AddResultsArgs {
            wait: self.wait(layer, Stage::Multiplied),
            state: self.program.results_state(),
            results: self.program.mailbox.results.on_card(),
            epilogue: Epilogue { adds: true, ..epilogue },
        };
        let launch = Launch::new([op.routed.down.rows.div_ceil(256), self.rows], 256);
        self.launch((&HANDOFF, "add_results"), constants, launch, &arguments)
    }
}
