// Groups a prompt's tokens by expert. An assignment is `token * CHOSEN + rank`. Their order within an expert varies
// between runs, but no result depends on a token's place in a tile.

#include "common/common.cuh"
#include "generated/arguments.cuh"
#include "moe/routing.cuh"

// CHOSEN, ROUTER_WARPS: as moe/routing.cuh describes them.
// COUNTS_APART: the stride of the experts' counts.
// SPLITS: the parts that add up to a logit.
template <int CHOSEN, int ROUTER_WARPS, int COUNTS_APART, int SPLITS> struct Kernels {
    static constexpr LaunchBounds route_bounds = {512, 2};

    // Grid: tokens in sixteens, a warp each.
    DEVICE static void route(const RouteArgs& args) {
        __shared__ float chosen[16][CHOSEN];
        __shared__ int places[512];
        places[thread_id()] = 0;
        __syncthreads();
        begin_kernel();
        int token = min(16 * (int)blockIdx.x + warp_id(), args.tokens - 1);
        auto logit_of = [&](int expert) {
            const float* parts = args.logits + (u64)token * SPLITS * args.experts + expert;
            float logit = parts[0];
            UNROLL for (int split = 1; split < SPLITS; split++) logit += parts[split * args.experts];
            return logit;
        };
        int assigned = pick_experts<CHOSEN, ROUTER_WARPS>(logit_of, args.experts, chosen[warp_id()]);
        float weight = chosen_weight<CHOSEN>(chosen[warp_id()]);
        // Additions to one expert's count take turns, so a block first adds up its own.
        bool assigns = lane_id() < CHOSEN && token == 16 * (int)blockIdx.x + warp_id();
        int place = assigns ? atomicAdd(places + assigned, 1) : 0;
        __syncthreads();
        if (int count = places[thread_id()]) {
            places[thread_id()] = atomicAdd(args.counts + thread_id() * COUNTS_APART, count);
        }
        __syncthreads();
        if (!assigns) return;
        int assignment = token * CHOSEN + lane_id();
        args.weights[assignment] = weight * args.scale;
        args.assignments[assigned * args.tokens + places[assigned] + place] = assignment;
    }

    static constexpr LaunchBounds cut_tiles_bounds = {32 * ROUTER_WARPS, 1};

    // Cuts each expert's list into tiles of equal size, and clears the counts for the next layer. One block.
    DEVICE static void cut_tiles(const CutTilesArgs& args) {
        begin_kernel();
        int expert = thread_id(), count = expert < args.experts ? args.counts[expert * COUNTS_APART] : 0;
        int tiles = divide_up(count, args.tile_tokens), total, first_tile = block_sum_below(tiles, total);
        int units = divide_up(count, args.unit);
        for (int tile = 0; tile < tiles; tile++) {
            int first = units * tile / tiles * args.unit, last = min(units * (tile + 1) / tiles * args.unit, count);
            args.tiles[first_tile + tile] = {expert, expert * args.tokens + first, last - first};
        }
        for (int tile = total + thread_id(); tile < args.tile_count; tile += blockDim.x) args.tiles[tile] = {0, 0, 0};
        if (expert < args.experts) args.counts[expert * COUNTS_APART] = 0;
        if (expert < args.experts && args.report) args.report[expert] = count;
    }
};
