//! A prompt's experts: route in f32, group the tokens by expert, and run each group as one tile of a matmul.

use super::gemm::{ExpertTile, Groups, Matmul, Staged};
use super::prompt::Combine;
use super::tiles::{ExpertTiling, NARROW_TILE};
use super::{Launch, Lifetime, Lowering, require};
use crate::Result;
use crate::gpu::Tier;
use crate::gpu::abi::{Ptr, Rows, device_structs, family};
use crate::gpu::queue::Stop;
use crate::network::Experts;

family!(GROUPING = "moe/grouping.cu", { route(RouteArgs), cut_tiles(CutTilesArgs) });

/// Each expert's count has a cache line of its own, since additions to one line take turns.
const COUNTS_APART: usize = 32;

device_structs! {
    struct RouteArgs {
        logits: Ptr<f32>,
        /// Of each assignment.
        weights: Ptr<f32>,
        /// `[experts, tokens]`, filled up to each expert's count.
        assignments: Ptr<i32>,
        counts: Ptr<i32>,
        experts: i32,
        tokens: i32,
    }

    struct CutTilesArgs {
        counts: Ptr<i32>,
        /// Where not null, gets a copy of the counts.
        report: Ptr<u32>,
        tiles: Ptr<ExpertTile>,
        experts: i32,
        tokens: i32,
        tile_tokens: i32,
        /// Every tile but an expert's last has a multiple of this many tokens.
        unit: i32,
        tile_count: i32,
    }
}

/// The constants of `routing.cuh`.
pub fn routing_constants(op: &Experts) -> Result<[(&'static str, usize); 2]> {
    let (chosen, experts) = (op.chosen, op.router.rows);
    require(chosen <= 32 && experts <= 512, || format!("at most 32 of 512 experts, not {chosen} of {experts}"))?;
    Ok([("CHOSEN", chosen), ("ROUTER_WARPS", experts.div_ceil(32))])
}

/// A staged input, with the router's logits and the shared expert's.
struct Routed {
    /// For the routed experts.
    input: Staged,
    in_own_order: Staged,
    /// `[tokens, splits, experts]`, to be added up.
    logits: Ptr<f32>,
    shared_gate: Ptr<f32>,
}

impl Lowering<'_> {
    pub(super) fn experts_prompt(&mut self, op: &Experts) -> Result<()> {
        let weights = self.routed_weights(op);
        let tiling = self.expert_tiling(weights, self.rows * op.chosen / op.router.rows);
        let Routed { input, in_own_order, logits, shared_gate } = self.router_logits(op, tiling.ordered)?;
        let (groups, part_weights) = self.group(op, logits, tiling)?;
        self.stop(Stop::Routed)?;
        self.give_cpu_inputs(op, groups)?;
        self.stop(Stop::Given)?;
        let parts = self.gated(input, weights, Some(groups), self.route().fused_experts)?;
        let shared = op.shared.as_ref().map(|shared| self.dense_gated(in_own_order, &shared.weights)).transpose()?;
        self.stop(Stop::Multiplied)?;
        self.take_cpu_results(groups, parts)?;
        let epilogue = self.epilogue(&op.output, op.routed.down.rows);
        let (shared, part_count) = (shared.unwrap_or_default(), op.chosen as i32);
        let combine = Combine { parts, part_weights, shared, shared_gate, epilogue, part_count, ..Combine::default() };
        self.pending = Some((combine, op.output.buffer()));
        Ok(())
    }

    /// A small router would keep few of Hopper's resident blocks busy. Only `route` adds up splits, so a shared expert's
    /// gate cannot have them.
    fn router_splits(&self, op: &Experts) -> usize {
        let small = op.router.rows <= 128 && op.router.columns.is_multiple_of(128) && op.shared.is_none();
        if small && self.program.tier == Tier::Warpgroup { 4 } else { 1 }
    }

    fn router_logits(&mut self, op: &Experts, ordered: bool) -> Result<Routed> {
        let splits = self.router_splits(op);
        let logits = self.scratch_rows(Lifetime::Op, self.rows * splits, op.router.rows, false);
        let mut matmuls = vec![Matmul::new(self.program.exact_matrix(&op.router), logits)];
        let mut shared_gate = Rows::default();
        if let Some(gate) = op.shared.as_ref().and_then(|shared| shared.gate.as_ref()) {
            shared_gate = self.scratch_rows(Lifetime::Delivery, self.rows, 1, false);
            matmuls.push(Matmul::new(self.program.exact_matrix(gate), shared_gate));
        }
        // Two f16 terms for each value come close to f32's accuracy on the matrix units.
        let two_terms = self.program.tier.includes_matrix();
        let exact =
            self.scratch_rows(Lifetime::Op, self.rows, op.router.columns * if two_terms { 2 } else { 1 }, two_terms);
        let input = self.stage_streams(op.input.buffer, op.input.norm.as_ref(), 1, exact, ordered)?;
        let first_term = Staged { rows: exact, ..input };
        self.gemm(
            if two_terms { Staged { terms: 2, splits, ..first_term } } else { Staged::scaled(exact, 1.0) },
            &matmuls,
            None,
        )?;
        let in_own_order = if ordered { first_term } else { input };
        Ok(Routed { input, in_own_order, logits: logits.data.cast(), shared_gate: shared_gate.data.cast() })
    }

    /// The groups, and each assignment's weight.
    fn group(&mut self, op: &Experts, logits: Ptr<f32>, tiling: ExpertTiling) -> Result<(Groups, Ptr<f32>)> {
        let constants =
            [&routing_constants(op)?[..], &[("COUNTS_APART", COUNTS_APART), ("SPLITS", self.router_splits(op))]]
                .concat();
        let (experts, assigned) = (op.router.rows, self.rows * op.chosen);
        let ExpertTiling { tokens: tile_tokens, unit, ordered } = tiling;
        // Every expert may end with a tile that is not full.
        let most_tiles = |tile_tokens: usize| assigned / tile_tokens + experts.min(assigned);
        let route = RouteArgs {
            logits,
            weights: self.scratch_for(Lifetime::Delivery, assigned),
            assignments: self.scratch(experts * self.rows),
            counts: self.program.counters("expert counts", experts * COUNTS_APART),
            experts: experts as i32,
            tokens: self.rows as i32,
        };
        self.launch((&GROUPING, "route"), &constants, Launch::new([self.rows.div_ceil(16)], 512), &route)?;
        let tile_count = most_tiles(tile_tokens);
        let cut = CutTilesArgs {
            counts: route.counts,
            report: self.cached_layer().map(|_| self.program.mailbox.counts.on_card()).unwrap_or_default(),
            tiles: self.scratch(most_tiles(NARROW_TILE)),
            experts: route.experts,
            tokens: route.tokens,
            tile_tokens: tile_tokens as i32,
            unit: unit as i32,
            tile_count: tile_count as i32,
        };
        self.launch((&GROUPING, "cut_tiles"), &constants, Launch::new([1], experts.next_multiple_of(32)), &cut)?;
        let groups = Groups {
            tiles: cut.tiles,
            tile_count,
            tile_tokens,
            assignments: route.assignments,
            outputs_per_input: op.chosen,
            ordered,
        };
        Ok((groups, route.weights))
    }
}
