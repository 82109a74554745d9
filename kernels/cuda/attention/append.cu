// Norms and turns queries and keys, and appends keys and values to the cache.
// Grid: rows; warps in eights, for the queries, keys and values.

#include "attention/kv_cache.cuh"
#include "attention/rope.cuh"
#include "common/common.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

// WIDTH: the values in a head.
// KV_INT8: the KV cache is in int8, not f16.
// SPILLS: some pages of the KV cache live in RAM.
// HEADS: the heads that a warp takes, a divisor of the number of KV heads.
template <int WIDTH, bool KV_INT8, bool SPILLS, int HEADS> struct Kernels {
    DEVICE static void store_cached(const KvCache& cache, int side, u64 slot, const float (&values)[WIDTH / 32]) {
        if (!KV_INT8) return store_head((u16*)data_of<SPILLS>(cache, side, slot) + slot * WIDTH, values);
        UNROLL for (int turn = 0; turn < WIDTH / 32; turn++) {
            // By their bits, among which a NaN is the largest. No code can hold it, so the scale must.
            u16 scale = to_finite_half(__uint_as_float(warp_max_bits(__float_as_uint(values[turn]) & ~0u >> 1)) / 127);
            float code = from_half(scale) > 0.0f ? values[turn] * fast_inverse(from_half(scale)) : 0.0f;
            ((i8*)data_of<SPILLS>(cache, side, slot))[slot * WIDTH + 32 * turn + lane_id()] =
                max(min(__float2int_rn(code), 127), -127);
            if (lane_id() == 0) scales_of<SPILLS>(cache, side, slot)[slot * (WIDTH / 32) + turn] = scale;
        }
    }

    static constexpr LaunchBounds append_bounds = {256, 4};

    DEVICE static void append(const AppendArgs& args) {
        start_next_kernel();
        const KvCache& cache = args.cache;
        int row = blockIdx.x, head = (blockIdx.y * 8 + warp_id()) * HEADS;
        if (head >= args.heads + 2 * cache.kv_heads) return await_inputs();
        bool is_query = head < args.heads, is_value = head >= args.heads + cache.kv_heads;
        if (!is_query) head -= args.heads + is_value * cache.kv_heads;
        StepRow step = args.steps[row];
        u64 slot = is_query ? 0 : slot_of(cache, step.sequence, head, step.position);
        HeadMap<WIDTH> map(is_query   ? args.query_norm
                           : is_value ? Scaling{}
                                      : args.key_norm,
                           is_value ? Rotation{} : args.rope, step.position, step.shift);
        Rows source = is_query ? args.query : is_value ? args.value : args.key;
        // A query may have its gate beside it.
        int pitch = is_query && source.width > args.heads * WIDTH ? 2 * WIDTH : WIDTH;
        u64 first = index_of(source, row, head * pitch);
        await_inputs();

        float values[HEADS][WIDTH / 32];
        if (source.half) {
            map.apply(values, [&](int i, int column) {
                return from_half(((const u16*)source.data + first)[i * pitch + column]);
            });
        } else
            map.apply(values,
                      [&](int i, int column) { return ((const float*)source.data + first)[i * pitch + column]; });
        UNROLL for (int i = 0; i < HEADS; i++) {
            if (is_query) store_head(args.queries + ((u64)row * args.heads + head + i) * WIDTH, values[i]);
            else store_cached(cache, is_value, slot + i * PAGE_TOKENS, values[i]);
        }
    }
};
