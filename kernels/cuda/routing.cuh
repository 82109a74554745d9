// Picks a token's experts with a block that has a thread for each.
// Constants: CHOSEN (at most 32), and ROUTER_WARPS, the experts divided by 32, rounded up.

// Of equal keys the first wins.
DEVICE int rank_in_warp(u32 key) {
    int rank = 0;
    UNROLL for (int other = 0; other < 32; other++) rank += shuffle(key, other) > key - (other < lane_id());
    return key ? min(rank, CHOSEN) : CHOSEN;
}

// The place of this thread's expert among the best, or CHOSEN if it is not one of them. For the whole block.
// Each warp takes its own experts from the best down, and counts those of all warps that beat them.
DEVICE int rank_expert(float logit, int experts) {
    __shared__ u32 all_keys[32 * ROUTER_WARPS];
    u32 key = thread_id() < experts ? max(ordered_bits(logit), 1u) : 0;
    if constexpr (ROUTER_WARPS == 1) return warp_id() ? CHOSEN : rank_in_warp(key);
    if (warp_id() < ROUTER_WARPS) all_keys[thread_id()] = key;
    __syncthreads();
    int my_rank = CHOSEN;
    for (u32 best; (best = warp_max_bits(key)) != 0;) {
        int expert = 32 * warp_id() + __ffs(ballot(key == best)) - 1, rank = 0;
        UNROLL for (int warp = 0; warp < ROUTER_WARPS; warp++) {
            int other = 32 * warp + lane_id();
            rank += all_keys[other] > best - (other < expert);
        }
        rank = warp_sum_bits(rank);
        if (rank >= CHOSEN) break;
        if (thread_id() == expert) my_rank = rank, key = 0;
    }
    return my_rank;
}

// The softmax of the chosen logits, best first, for a whole warp: lane j gets the j-th weight.
DEVICE float chosen_weight(const float* logits) {
    float odds = lane_id() < CHOSEN ? fast_exp(logits[lane_id()] - logits[0]) : 0.0f;
    return odds / warp_sum(odds);
}
