//! A decode step's projections, feed-forward blocks and experts.

use super::experts::routing_constants;
use super::gemv::{Lanes, RowShape, Source, THREADS, input_bytes};
use super::program::{Weights, format_bits};
use super::router_parts::RouterParts;
use super::{Launch, Lifetime, Lowering};
use crate::Result;
use crate::gpu::Tier;
use crate::gpu::abi::{Epilogue, Ptr, Rows, device_structs, family};
use crate::network::{Experts, FeedForward, Gated, Matrix, Project};

family!(GEMV_GATE_UP = "gemv/gate_up.cu", { experts_gate_up(ExpertsGateUpArgs) });
family!(GEMV_DOWN = "gemv/down.cu", { experts_down(ExpertsDownArgs) });

device_structs! {
    struct ExpertsGateUpArgs {
        source: Source,
        /// Of each expert's gate, then of its up matrix.
        addresses: [Ptr<Ptr<u8>>; 2],
        shapes: [RowShape; 2],
        /// The shared expert's gate results, then its up results; no columns if there is none.
        shared: Rows,
        hidden: Rows,
        logits: Ptr<f32>,
        router: RouterParts,
        experts: i32,
        rows: i32,
    }

    struct ExpertsDownArgs {
        hidden: Rows,
        epilogue: Epilogue,
        addresses: Ptr<Ptr<u8>>,
        shared_weights: Ptr<u8>,
        /// A logit for each token.
        shared_gate: Ptr<f32>,
        logits: Ptr<f32>,
        router: RouterParts,
        /// Of the routed experts, then of the shared one.
        shapes: [RowShape; 2],
        experts: i32,
        rows: i32,
    }
}

/// The router's keys, which go beyond what is set aside for fixed arrays.
const ROUTER_BYTES: usize = 2048;

/// These bound the shared memory that a block takes for its results.
const MOST_HIDDEN_ROWS: usize = 1024;
const MOST_DOWN_ROWS: usize = 128;

/// What `SharedCursor` may add for alignment.
const PADDING: usize = 32;

impl Lowering<'_> {
    pub(super) fn project_decode(&mut self, op: &Project) -> Result<()> {
        let source = self.source(&op.input);
        let matmuls: Vec<_> = op
            .products
            .iter()
            .map(|(matrix, output)| (self.program.matrix(matrix), self.epilogue(output, matrix.rows)))
            .collect();
        self.router_parts = self.router_parts_of(op).unwrap_or_default();
        self.gemv(source, &matmuls, true)
    }

    /// Scratch that holds a gate's results and then an up matrix's in each row, with the matmuls that fill it.
    fn gate_and_up(&mut self, weights: &Gated<Matrix>) -> (Rows, [(Weights, Epilogue); 2]) {
        let [gate, up] = [&weights.gate, &weights.up].map(|matrix| self.program.matrix(matrix));
        let both = self.scratch_rows(Lifetime::Op, self.rows, 2 * gate.rows, false);
        let second_half = Rows { data: both.data.skip(gate.rows * size_of::<f32>()), ..both };
        (both, [(gate, Epilogue::store(both)), (up, Epilogue::store(second_half))])
    }

    pub(super) fn feed_forward_decode(&mut self, op: &FeedForward) -> Result<()> {
        let ((both, matmuls), source) = (self.gate_and_up(&op.weights), self.source(&op.input));
        self.gemv(source, &matmuls, true)?;
        let down = self.program.matrix(&op.weights.down);
        let epilogue = self.epilogue(&op.output, down.rows);
        self.gemv(Source { rows: both, gated: true, ..Source::default() }, &[(down, epilogue)], false)
    }

    pub(super) fn experts_decode(&mut self, op: &Experts) -> Result<()> {
        let (source, router) = (self.source(&op.input), std::mem::take(&mut self.router_parts));
        let routers = Vec::from_iter([self.program.exact_matrix(&op.router)].into_iter().chain(self.guessing_router()));
        let (tokens, logits) =
            (self.rows, self.scratch_rows(Lifetime::Op, routers.len() * self.rows, op.router.rows, false));
        let mut matmuls: Vec<_> = routers.into_iter().zip([logits, logits.skip(tokens)].map(Epilogue::store)).collect();
        let (mut shared_gate, mut shared) = (Rows::default(), Rows::default());
        if let Some(gate) = op.shared.as_ref().and_then(|shared| shared.gate.as_ref()) {
            shared_gate = self.scratch_rows(Lifetime::Op, self.rows, 1, false);
            matmuls.push((self.program.exact_matrix(gate), Epilogue::store(shared_gate)));
        }
        if let Some((both, pair)) = op.shared.as_ref().map(|shared| self.gate_and_up(&shared.weights)) {
            shared = both;
            matmuls.extend(pair);
        }
        self.gemv(source, &matmuls[usize::from(router.count > 0)..], false)?;
        let routing = [routing_constants(op)?, router.constants()].concat();
        self.place_experts(op, source.rows, logits.data.cast(), router, &routing)?;

        let [gate, up, down] = self.routed_weights(op);
        let shared_down = op.shared.as_ref().map(|shared| self.program.matrix(&shared.weights.down));
        let constants = |routed: Weights, other: Weights| {
            let formats = [("FORMATS", format_bits([routed.format, other.format]))];
            [&formats[..], &Lanes::new(routed.columns, 1).constants(), &routing].concat()
        };
        let width = op.chosen * gate.rows + shared.width as usize / 2;
        let hidden = self.scratch_rows(Lifetime::Op, self.rows, width, false);
        let (experts, logits) = (op.router.rows as i32, logits.data.cast());

        // Every block pays for picking its experts, so all are resident at once. They leave room for the next launch to
        // fetch ahead while each expert still gets a few.
        let has_blocks = self.program.tier == Tier::Warpgroup && self.program.sm_count / self.rows >= 3 * op.chosen;
        let leaves_room = self.rows == 1 || has_blocks;
        let blocks_per_row = (self.program.sm_count * if leaves_room { 1 } else { 2 } / self.rows).max(1);
        let tiles = blocks_per_row.clamp(op.chosen * gate.rows.div_ceil(MOST_HIDDEN_ROWS), op.chosen * gate.rows);
        let (shapes, bytes) = self.gate_up_shapes(&gate, &up, gate.rows.div_ceil(tiles / op.chosen));
        let (addresses, rows) = ([gate.address.cast(), up.address.cast()], gate.rows as i32);
        let arguments = ExpertsGateUpArgs { source, addresses, shapes, shared, hidden, logits, router, experts, rows };
        let launch = Launch::new([tiles, self.rows], THREADS).shared(bytes).spread(leaves_room);
        self.launch((&GEMV_GATE_UP, "experts_gate_up"), &constants(gate, up), launch, &arguments)?;

        let tiles = blocks_per_row.max(down.rows.div_ceil(MOST_DOWN_ROWS)).min(down.rows);
        let (shapes, bytes) = self.down_shapes(&down, shared_down.as_ref(), down.rows.div_ceil(tiles), op.chosen);
        let arguments = ExpertsDownArgs {
            hidden,
            epilogue: self.epilogue(&op.output, down.rows),
            addresses: down.address.cast(),
            shared_weights: shared_down.map(|weights| weights.address).unwrap_or_default(),
            shared_gate: shared_gate.data.cast(),
            logits,
            router,
            shapes,
            experts,
            rows: down.rows as i32,
        };
        let launch = Launch::new([tiles, self.rows], THREADS).shared(bytes);
        let mut constants = constants(down, shared_down.unwrap_or(down));
        constants.push(("SHARED_GROUPS", shared_down.map_or(0, |weights| weights.columns / 32)));
        self.launch((&GEMV_DOWN, "experts_down"), &constants, launch, &arguments)?;
        self.add_cpu_results(op, arguments.epilogue, &routing)
    }

    /// For a block with `rows` of each, with the shared memory that it takes.
    fn gate_up_shapes(&self, gate: &Weights, up: &Weights, rows: usize) -> ([RowShape; 2], usize) {
        let sides = if gate.format == up.format { 1 } else { 2 };
        let inputs: usize = [gate, up][..sides].iter().map(|weights| input_bytes(weights, weights.columns)).sum();
        let fixed = inputs + 2 * rows * size_of::<f32>() + PADDING;
        let room = self.room_beside(format_bits([gate.format, up.format])).saturating_sub(fixed + ROUTER_BYTES) / sides;
        // Nothing is fetched ahead, so a short ring lets the matmuls begin while most rows are still on their way.
        let lanes = Lanes::new(gate.columns, 1);
        let shape =
            |weights: &Weights| RowShape::new(weights, 2 * rows / sides, weights.columns, room, lanes).with_turns(2);
        let shapes =
            [shape(gate), RowShape { ring_bytes: if sides == 2 { shape(up).ring_bytes } else { 0 }, ..shape(up) }];
        (shapes, fixed + (shapes[0].ring_bytes + shapes[1].ring_bytes) as usize)
    }

    /// Of the routed experts and the shared one, with the shared memory that a block takes.
    fn down_shapes(
        &self,
        routed: &Weights,
        shared: Option<&Weights>,
        tile_rows: usize,
        chosen: usize,
    ) -> ([RowShape; 2], usize) {
        let inputs = chosen * input_bytes(routed, routed.columns)
            + shared.map_or(0, |shared| input_bytes(shared, shared.columns));
        let fixed = inputs + (chosen + 1) * tile_rows * size_of::<f32>() + PADDING;
        let formats = format_bits([routed.format, shared.unwrap_or(routed).format]);
        let room = self.room_beside(formats).saturating_sub(fixed + ROUTER_BYTES);
        let lanes = Lanes::new(routed.columns, 1);
        let shared =
            shared.map(|shared| RowShape::new(shared, tile_rows, shared.columns, room / 4, lanes)).unwrap_or_default();
        let routed = RowShape::new(
            routed,
            chosen * tile_rows,
            routed.columns,
            room.saturating_sub(shared.ring_bytes as usize),
            lanes,
        );
        ([routed, shared], fixed + (routed.ring_bytes + shared.ring_bytes) as usize)
    }
}
