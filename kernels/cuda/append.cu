// Norms and turns queries and keys, and appends keys and values to the cache. Constants: WIDTH, KV_INT8, SPILLS.
// Grid: rows; heads in eights, a warp each: the queries, then the keys, then the values.

KERNEL(256, 4) append(ARGUMENTS(AppendArgs)) {
    start_next_kernel();
    const Cache& cache = args.cache;
    int row = blockIdx.x, head = blockIdx.y * 8 + warp_id(), kv_head = (head - args.heads) % cache.kv_heads;
    bool is_query = head < args.heads, is_value = head >= args.heads + cache.kv_heads;
    StepRow step = args.steps[row];
    u64 slot = is_query ? 0 : slot_of(cache, step.sequence, kv_head, step.position);
    if (row == 0) prefetch_constants<WIDTH>(is_query ? args.query_norm : args.key_norm, args.rope);
    await_inputs();
    if (head >= args.heads + 2 * cache.kv_heads) return;

    const Rows& source = is_query ? args.query : is_value ? args.value : args.key;
    int first = is_query ? head * (source.width / args.heads) : kv_head * WIDTH;
    Scaling norm = is_query ? args.query_norm : is_value ? Scaling{} : args.key_norm;
    Rotation rope = is_value ? Rotation{} : args.rope;
    float values[WIDTH / 32];
    norm_and_rotate<WIDTH>(values, norm, rope, step.position, [&](int i) { return load(source, row, first + i); });
    if (is_query || !KV_INT8) {
        return store_head(is_query ? args.queries + ((u64)row * args.heads + head) * WIDTH : (u16*)data_of<SPILLS>(cache, is_value, slot) + slot * WIDTH, values);
    }
    UNROLL for (int turn = 0; turn < WIDTH / 32; turn++) {
        u16 scale = to_finite_half(warp_max(fabsf(values[turn])) / 127);
        float code = from_half(scale) > 0.0f ? values[turn] * fast_inverse(from_half(scale)) : 0.0f;
        ((i8*)data_of<SPILLS>(cache, is_value, slot))[slot * WIDTH + 32 * turn + lane_id()] = max(min(__float2int_rn(code), 127), -127);
        if (lane_id() == 0) scales_of<SPILLS>(cache, is_value, slot)[slot * (WIDTH / 32) + turn] = scale;
    }
}
