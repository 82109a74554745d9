// Positions, rope and the paged KV cache. A layer's keys, and its values, are [page, KV head, PAGE_TOKENS, width].

DEVICE int page_of(const Pages& pages, int sequence, int position) {
    return pages.table[sequence * pages.per_sequence + position / PAGE_TOKENS];
}

// A position's row among a layer's keys or values.
DEVICE u32 slot_of(const Cache& cache, int sequence, int kv_head, int position) {
    return (page_of(cache.pages, sequence, position) * cache.kv_heads + kv_head) * PAGE_TOKENS + position % PAGE_TOKENS;
}

// Where a slot's keys or values, and their scales, are counted from.
template <bool SPILLS> DEVICE u8* data_of(const Cache& cache, int side, u32 slot) {
    return SPILLS && slot >= cache.resident_slots ? cache.spilled_data[side] : cache.data[side];
}

template <bool SPILLS> DEVICE u16* scales_of(const Cache& cache, int side, u32 slot) {
    return SPILLS && slot >= cache.resident_slots ? cache.spilled_scales[side] : cache.scales[side];
}

// How many keys a token attends to, if it may see `budget` whole blocks and the tokens after the last whole one.
DEVICE int visible_keys(const Selection& selection, int position) {
    if (!selection.blocks) return position + 1;
    return min((position + 1) / selection.block_tokens, selection.budget) * selection.block_tokens + (position + 1) % selection.block_tokens;
}

// For a whole warp, before its inputs exist.
template <int VALUES> DEVICE void prefetch_constants(const Scaling& norm, const Rotation& rope) {
    if (norm.weight && 8 * lane_id() < VALUES) prefetch(norm.weight + 8 * lane_id());
    if (8 * lane_id() < rope.pairs) prefetch(rope.frequencies + 8 * lane_id());
}

// Norms and turns a head with a whole warp; `raw(i)` gives its values. Lane l gets values l, l + 32 and so on.
// The first loop has no branch, so that all its loads are in flight at once.
template <int VALUES, class Raw>
DEVICE void norm_and_rotate(float (&results)[VALUES / 32], const Scaling& norm, const Rotation& rope, int position, Raw raw) {
    auto weighted = [&](float value, int index) { return value * (norm.weight ? norm.weight[index] : 1.0f); };
    float squares = 0.0f;
    UNROLL for (int turn = 0; turn < VALUES / 32; turn++) {
        float own = raw(32 * turn + lane_id());
        squares = fmaf(own, own, squares), results[turn] = weighted(own, 32 * turn + lane_id());
    }
    UNROLL for (int turn = 0; turn < VALUES / 32; turn++) {
        int index = 32 * turn + lane_id();
        if (index >= 2 * rope.pairs) break;
        bool second = rope.neighbours ? index % 2 : index >= rope.pairs;
        int partner = rope.neighbours ? index ^ 1 : second ? index - rope.pairs : index + rope.pairs;
        float other = weighted(raw(partner), partner), angle = __fmul_rn(position, rope.frequencies[rope.neighbours ? index / 2 : min(index, partner)]);
        // Two terms of 2 pi bring an angle of any position into the range where the fast sine is accurate.
        float turns = rintf(angle * 0.159154943f);
        angle = fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
        results[turn] = rope.magnitude * fmaf(results[turn], __cosf(angle), (second ? other : -other) * __sinf(angle));
    }
    if (!norm.weight) return;
    float factor = inverse_rms(warp_sum(squares), VALUES, norm.epsilon);
    UNROLL for (float& result : results) result *= factor;
}

template <int COUNT> DEVICE void store_head(u16* to, const float (&values)[COUNT]) {
    UNROLL for (int turn = 0; turn < COUNT; turn++) to[32 * turn + lane_id()] = to_finite_half(values[turn]);
}
