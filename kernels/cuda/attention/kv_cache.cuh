// The paged KV cache. A layer's keys, and its values, are [page, KV head, PAGE_TOKENS, width].
// SPILLS says that some pages live in RAM.

#pragma once

#include "attention/pages.cuh"
#include "common/common.cuh"
#include "generated/arguments.cuh"

// A position's row among a layer's keys or values.
DEVICE u32 slot_in(const KvCache& cache, int page, int kv_head, int position) {
    return (page * cache.kv_heads + kv_head) * PAGE_TOKENS + position % PAGE_TOKENS;
}

DEVICE u32 slot_of(const KvCache& cache, int sequence, int kv_head, int position) {
    return slot_in(cache, page_of(cache.pages, sequence, position), kv_head, position);
}

// Where a slot's keys or values, and their scales, are counted from.
template <bool SPILLS> DEVICE u8* data_of(const KvCache& cache, int side, u32 slot) {
    return SPILLS && slot >= cache.resident_slots ? cache.spilled_data[side] : cache.data[side];
}

template <bool SPILLS> DEVICE u16* scales_of(const KvCache& cache, int side, u32 slot) {
    return SPILLS && slot >= cache.resident_slots ? cache.spilled_scales[side] : cache.scales[side];
}

// Eight int8 values times their f16 scale, as f16.
DEVICE uint4 widened(uint2 codes, u32 scale) {
    u32 pairs[4];
    UNROLL for (int i = 0; i < 4; i++) {
        u32 biased = pick_bytes((i < 2 ? codes.x : codes.y) ^ 0x80808080u, 0x64, i % 2 ? 0x4342 : 0x4140);
        pairs[i] = halves_fma(halves_subtract(biased, 0x64806480u), scale * 0x10001u, 0);
    }
    return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}
