// Groups a prompt's tokens by expert. An assignment is `token * CHOSEN + rank`. Their order within an expert varies
// between runs, but no result depends on a token's place in a tile.

// Grid: tokens.
KERNEL(32 * ROUTER_WARPS, 1) route(ARGUMENTS(RouteArgs)) {
    __shared__ float chosen[CHOSEN];
    begin_kernel();
    int token = blockIdx.x, expert = thread_id();
    float logit = args.logits[(u64)token * args.experts + min(expert, args.experts - 1)];
    int rank = rank_expert(logit, args.experts);
    if (rank < CHOSEN) chosen[rank] = logit;
    __syncthreads();
    if (warp_id() == 0) {
        float weight = chosen_weight(chosen);
        if (lane_id() < CHOSEN) args.weights[token * CHOSEN + lane_id()] = weight;
    }
    if (rank < CHOSEN) args.assignments[expert * args.tokens + atomicAdd(args.counts + expert, 1)] = token * CHOSEN + rank;
}

// Cuts each expert's list into tiles of equal size, and clears the counts for the next layer. One block.
KERNEL(32 * ROUTER_WARPS, 1) cut_tiles(ARGUMENTS(CutTilesArgs)) {
    begin_kernel();
    int expert = thread_id(), count = expert < args.experts ? args.counts[expert] : 0;
    int tiles = divide_up(count, args.tile_tokens), total, first_tile = block_sum_below(tiles, total);
    int units = divide_up(count, args.unit);
    for (int tile = 0; tile < tiles; tile++) {
        int first = units * tile / tiles * args.unit, last = min(units * (tile + 1) / tiles * args.unit, count);
        args.tiles[first_tile + tile] = {expert, expert * args.tokens + first, last - first};
    }
    for (int tile = total + thread_id(); tile < args.tile_count; tile += blockDim.x) args.tiles[tile] = {0, 0, 0};
    if (expert < args.experts) args.counts[expert] = 0;
    if (expert < args.experts && args.report) args.report[expert] = count;
}
