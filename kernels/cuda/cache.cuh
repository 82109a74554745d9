// Positions, rope and the paged KV cache. A layer's keys, and its values, are [page, KV head, PAGE_TOKENS, width].

DEVICE int page_of(const Pages& pages, int sequence, int position) {
    return pages.table[sequence * pages.per_sequence + position / PAGE_TOKENS];
}

// A position's row among a layer's keys or values.
DEVICE u32 slot_of(const Cache& cache, int sequence, int kv_head, int position) {
    return (page_of(cache.pages, sequence, position) * cache.kv_heads + kv_head) * PAGE_TOKENS + position % PAGE_TOKENS;
}

// How many keys a token attends to, if it may see `budget` whole blocks and the tokens after the last whole one.
DEVICE int visible_keys(const Selection& selection, int position) {
    if (!selection.blocks) return position + 1;
    return min((position + 1) / selection.block_tokens, selection.budget) * selection.block_tokens + (position + 1) % selection.block_tokens;
}

// Value `index` of a head after the rope, where `value(i)` gives value i before it.
template <class Value> DEVICE float rotate(const Rotation& rope, int position, int index, Value value) {
    if (index >= 2 * rope.pairs) return value(index);
    bool second = rope.neighbours ? index % 2 : index >= rope.pairs;
    int partner = rope.neighbours ? index ^ 1 : second ? index - rope.pairs : index + rope.pairs;
    float angle = __fmul_rn(position, rope.frequencies[rope.neighbours ? index / 2 : min(index, partner)]);
    // Two terms of 2 pi bring an angle of any position into the range where the fast sine is accurate.
    float turns = rintf(angle * 0.159154943f);
    angle = fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
    return rope.magnitude * fmaf(value(index), __cosf(angle), value(partner) * (second ? __sinf(angle) : -__sinf(angle)));
}

// Norms and turns a head with a whole warp. `raw(i)` gives its values, and `emit(i, value)` takes 32 results at a time.
template <int VALUES, class Raw, class Emit>
DEVICE void norm_and_rotate(const Scaling& norm, const Rotation& rope, int position, Raw raw, Emit emit) {
    float factor = 1.0f;
    if (norm.weight) {
        float squares = 0.0f;
        UNROLL for (int turn = 0; turn < VALUES / 32; turn++) {
            float x = raw(32 * turn + lane_id());
            squares = fmaf(x, x, squares);
        }
        factor = inverse_rms(warp_sum(squares), VALUES, norm.epsilon);
    }
    float results[VALUES / 32];
    UNROLL for (int turn = 0; turn < VALUES / 32; turn++) {
        results[turn] = rotate(rope, position, 32 * turn + lane_id(), [&](int i) { return norm.weight ? raw(i) * factor * norm.weight[i] : raw(i); });
    }
    UNROLL for (int turn = 0; turn < VALUES / 32; turn++) emit(32 * turn + lane_id(), results[turn]);
}
