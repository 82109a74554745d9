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
    // A lane keeps its two best keys at hand, and looks through the rest only when it has run out of them.
    u32 best[2] = {}, used = 0;
    int turns[2] = {};
    bool ran_out = true;
    Choice choice = {0, 0.0f};
    float logit = MINUS_INFINITY;
    _Pragma("unroll 1") for (int rank = 0; rank < CHOSEN; rank++) {
        if (ballot(ran_out)) {
            best[0] = best[1] = 0, ran_out = false;
            UNROLL for (int turn = 0; turn < ROUTER_TURNS; turn++) {
                u32 key = used >> turn & 1 ? 0 : keys[turn];
                turns[1] = key > best[0] ? turns[0] : key > best[1] ? turn : turns[1];
                turns[0] = key > best[0] ? turn : turns[0];
                best[1] = max(best[1], min(key, best[0])), best[0] = max(best[0], key);
            }
        }
        u32 top = warp_max_bits(best[0]);
        int mine = 32 * turns[0] + lane_id(), expert = ~warp_max_bits(best[0] == top ? ~mine : 0);
        if (mine == expert) {
            used |= 1u << turns[0], ran_out = ROUTER_TURNS > 2 && best[1] == 0;
            best[0] = best[1], turns[0] = turns[1], best[1] = 0;
        }
        if (lane_id() == rank) choice.expert = expert, logit = from_ordered_bits(top);
    }
    float odds = fast_exp(logit - shuffle(logit, 0));
    choice.weight = odds / warp_sum(odds);
    return choice;
}
