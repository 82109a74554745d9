//! A decode step's embedding, projections, feed-forward blocks and experts.

use super::experts::routing_constants;
use super::gemv::{RowShape, Source, THREADS, input_bytes};
use super::program::{Weights, format_bits};
use super::{Launch, Lifetime, Lowering};
use crate::Result;
use crate::gpu::abi::{Ptr, Rows, Sink, StepRow, device_structs, family};
use crate::network::{Embed, Experts, FeedForward, Project};

family!(EMBED = "embed", ["formats.cuh"], { embed(EmbedArgs) });
family!(GEMV_EXPERTS = "gemv_experts", ["formats.cuh", "routing.cuh", "gemv.cuh"], {
    experts_gate_up(ExpertsGateUpArgs), experts_down(ExpertsDownArgs)
});

device_structs! {
    struct EmbedArgs {
        table: Ptr<u8>,
        steps: Ptr<StepRow>,
        output: Rows,
        columns: i32,
        scale: f32,
    }

    /// The gate, then the up matrix. Routed experts have tables of addresses in place of weights.
    #[derive(Default)]
    struct GateUp {
        weights: [Ptr<u8>; 2],
        shapes: [RowShape; 2],
        rows: i32,
    }

    struct ExpertsGateUpArgs {
        source: Source,
        routed: GateUp,
        shared: GateUp,
        hidden: Rows,
        logits: Ptr<f32>,
        experts: i32,
    }

    struct ExpertsDownArgs {
        hidden: Rows,
        sink: Sink,
        addresses: Ptr<Ptr<u8>>,
        shared_weights: Ptr<u8>,
        /// A logit for each token.
        shared_gate: Ptr<f32>,
        logits: Ptr<f32>,
        /// Of the routed experts, then of the shared one.
        shapes: [RowShape; 2],
        experts: i32,
        rows: i32,
    }
}

/// The router's keys, which go beyond what is set aside for fixed arrays.
const ROUTER_BYTES: usize = 2048;

/// What `SharedCursor` may add for alignment.
const PADDING: usize = 32;

impl Lowering<'_> {
    /// Serves prompts too.
    pub(super) fn embed(&mut self, op: &Embed) -> Result<()> {
        let table = self.program.matrix(&op.table);
        let (steps, output) = (self.program.steps(), self.program.written(op.output, false));
        let arguments =
            EmbedArgs { table: table.address, steps, output, columns: table.columns as i32, scale: op.scale };
        self.launch((&EMBED, "embed"), &[("FORMAT", table.format as usize)], Launch::new([self.rows], 128), &arguments)
    }

    pub(super) fn project_decode(&mut self, op: &Project) -> Result<()> {
        let source = self.source(&op.input);
        let products: Vec<_> = op
            .products
            .iter()
            .map(|(matrix, output)| (self.program.matrix(matrix), self.sink(output, matrix.rows)))
            .collect();
        self.gemv(source, &products, true)
    }

    pub(super) fn feed_forward_decode(&mut self, op: &FeedForward) -> Result<()> {
        let [gate, up, down] =
            [&op.weights.gate, &op.weights.up, &op.weights.down].map(|matrix| self.program.matrix(matrix));
        let both = self.scratch_rows(Lifetime::Op, self.rows, 2 * gate.rows, false);
        let second_half = Rows { data: both.data.skip(gate.rows * size_of::<f32>()), ..both };
        let source = self.source(&op.input);
        self.gemv(source, &[(gate, Sink::store(both)), (up, Sink::store(second_half))], true)?;
        let sink = self.sink(&op.output, down.rows);
        self.gemv(Source { rows: both, gated: true, ..Source::default() }, &[(down, sink)], false)
    }

    pub(super) fn experts_decode(&mut self, op: &Experts) -> Result<()> {
        let source = self.source(&op.input);
        let logits = self.scratch_rows(Lifetime::Op, self.rows, op.router.rows, false);
        let mut products = vec![(self.program.exact_matrix(&op.router), Sink::store(logits))];
        let mut shared_gate = Rows::default();
        if let Some(gate) = op.shared.as_ref().and_then(|shared| shared.gate.as_ref()) {
            shared_gate = self.scratch_rows(Lifetime::Op, self.rows, 1, false);
            products.push((self.program.exact_matrix(gate), Sink::store(shared_gate)));
        }
        self.gemv(source, &products, false)?;
        self.announce(op, source.rows, logits.data.cast())?;

        let routed = self.routed_weights(op);
        let shared = op.shared.as_ref().map(|shared| {
            [&shared.weights.gate, &shared.weights.up, &shared.weights.down].map(|matrix| self.program.matrix(matrix))
        });
        let formats = format_bits(routed.iter().chain(shared.iter().flatten()).map(|weights| weights.format));
        let constants = [&[("FORMATS", formats)], &routing_constants(op)?[..]].concat();
        let width = op.chosen * routed[0].rows + shared.map_or(0, |shared| shared[0].rows);
        let hidden = self.scratch_rows(Lifetime::Op, self.rows, width, false);
        let (experts, logits) = (op.router.rows as i32, logits.data.cast());

        let slots = op.chosen + usize::from(shared.is_some());
        let tiles = (self.program.processors / slots)
            .clamp(1, routed[0].rows.min(shared.map_or(usize::MAX, |shared| shared[0].rows)));
        let (routed_part, routed_bytes) = self.gate_up(&routed, tiles);
        let (shared_part, shared_bytes) = shared.map(|shared| self.gate_up(&shared, tiles)).unwrap_or_default();
        let launch = Launch::new([tiles, slots, self.rows], THREADS).spread(true);
        let arguments = ExpertsGateUpArgs { source, routed: routed_part, shared: shared_part, hidden, logits, experts };
        self.launch(
            (&GEMV_EXPERTS, "experts_gate_up"),
            &constants,
            launch.shared(routed_bytes.max(shared_bytes)),
            &arguments,
        )?;

        let (down, shared_down) = (routed[2], shared.map(|shared| shared[2]));
        let tiles = self.program.processors.min(down.rows);
        let (shapes, bytes) = self.down_shapes(&down, shared_down.as_ref(), down.rows.div_ceil(tiles), op.chosen);
        let arguments = ExpertsDownArgs {
            hidden,
            sink: self.sink(&op.output, down.rows),
            addresses: down.address.cast(),
            shared_weights: shared_down.map(|weights| weights.address).unwrap_or_default(),
            shared_gate: shared_gate.data.cast(),
            logits,
            shapes,
            experts,
            rows: down.rows as i32,
        };
        let launch = Launch::new([tiles, self.rows], THREADS).shared(bytes);
        self.launch((&GEMV_EXPERTS, "experts_down"), &constants, launch, &arguments)?;
        self.add_cpu_results(op, arguments.sink)
    }

    /// With the shared memory that a block takes.
    fn gate_up(&self, [gate, up, _]: &[Weights; 3], tiles: usize) -> (GateUp, usize) {
        let (rows, sides) = (gate.rows.div_ceil(tiles), if gate.format == up.format { 1 } else { 2 });
        let inputs: usize = [gate, up][..sides].iter().map(|weights| input_bytes(weights, weights.columns)).sum();
        let fixed = inputs + 2 * rows * size_of::<f32>() + PADDING;
        let room = self.shared_limit().saturating_sub(fixed + ROUTER_BYTES) / sides;
        // Nothing is fetched ahead, so a short ring lets the products begin while most rows are still on their way.
        let shape = |weights: &Weights| RowShape::new(weights, 2 * rows / sides, weights.columns, room).with_turns(2);
        let shapes =
            [shape(gate), RowShape { ring_bytes: if sides == 2 { shape(up).ring_bytes } else { 0 }, ..shape(up) }];
        let part = GateUp { weights: [gate.address, up.address], shapes, rows: gate.rows as i32 };
        (part, fixed + (shapes[0].ring_bytes + shapes[1].ring_bytes) as usize)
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
        let room = self.shared_limit().saturating_sub(fixed + ROUTER_BYTES);
        let shared =
            shared.map(|shared| RowShape::new(shared, tile_rows, shared.columns, room / 4)).unwrap_or_default();
        let routed =
            RowShape::new(routed, chosen * tile_rows, routed.columns, room.saturating_sub(shared.ring_bytes as usize));
        ([routed, shared], fixed + (routed.ring_bytes + shared.ring_bytes) as usize)
    }
}
