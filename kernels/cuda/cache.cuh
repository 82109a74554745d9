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

// Norms and turns a head with a whole warp; `raw(i)` gives its values. Lane l gets values l, l + 32 and so on.
// It has no branch, so that all its loads are in flight at once.
template <int VALUES, class Raw>
DEVICE void norm_and_rotate(float (&results)[VALUES / 32], const Scaling& norm, const Rotation& rope, int position, Raw raw) {
    float squares = 0.0f;
    UNROLL for (int turn = 0; turn < VALUES / 32; turn++) {
        int index = 32 * turn + lane_id();
        bool turned = index < 2 * rope.pairs, second = rope.neighbours ? index % 2 : index >= rope.pairs;
        int partner = !turned ? index : rope.neighbours ? index ^ 1 : second ? index - rope.pairs : index + rope.pairs;
        float own = raw(index), other = raw(partner);
        squares = fmaf(own, own, squares);
        own *= norm.weight ? norm.weight[index] : 1.0f, other *= norm.weight ? norm.weight[partner] : 1.0f;
        float angle = __fmul_rn(position, turned ? rope.frequencies[rope.neighbours ? index / 2 : min(index, partner)] : 0.0f);
        // Two terms of 2 pi bring an angle of any position into the range where the fast sine is accurate.
        float turns = rintf(angle * 0.159154943f);
        angle = fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
        results[turn] = turned ? rope.magnitude * fmaf(own, __cosf(angle), (second ? other : -other) * __sinf(angle)) : own;
    }
    if (!norm.weight) return;
    float factor = inverse_rms(warp_sum(squares), VALUES, norm.epsilon);
    UNROLL for (float& result : results) result *= factor;
}

template <int COUNT> DEVICE void store_head(u16* to, const float (&values)[COUNT]) {
    UNROLL for (int turn = 0; turn < COUNT; turn++) to[32 * turn + lane_id()] = to_finite_half(values[turn]);
}
