// Picks a token's experts. Constants: CHOSEN (at most 32), and ROUTER_TURNS, the experts divided by 32, rounded up.

// Lane j < CHOSEN holds the j-th best expert and its weight.
struct Choice {
    int expert;
    float weight;
};

// For a whole warp. The logits are read past the first-level cache, since a kernel may call this before `await_inputs`.
DEVICE Choice choose_experts(const volatile float* logits, int experts) {
    u32 keys[ROUTER_TURNS];
    UNROLL for (int turn = 0; turn < ROUTER_TURNS; turn++) {
        int expert = 32 * turn + lane_id();
        keys[turn] = expert < experts ? max(ordered_bits(logits[expert]), 1u) : 0;
    }
    Choice choice = {0, 0.0f};
    float logit = MINUS_INFINITY;
    for (int rank = 0; rank < CHOSEN; rank++) {
        u32 mine = keys[0];
        int my_turn = 0;
        UNROLL for (int turn = 1; turn < ROUTER_TURNS; turn++) {
            if (keys[turn] > mine) mine = keys[turn], my_turn = turn;
        }
        u32 best = warp_max_bits(mine);
        int expert = ~warp_max_bits(mine == best ? ~(32 * my_turn + lane_id()) : 0);
        UNROLL for (int turn = 0; turn < ROUTER_TURNS; turn++) {
            if (32 * turn + lane_id() == expert) keys[turn] = 0;
        }
        if (lane_id() == rank) choice.expert = expert, logit = from_ordered_bits(best);
    }
    float odds = fast_exp(logit - shuffle(logit, 0));
    choice.weight = odds / warp_sum(odds);
    return choice;
}
