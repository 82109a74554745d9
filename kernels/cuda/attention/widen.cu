// Copies a sequence's int8 keys and values to scratch as f16, which a prompt's sparse attention can copy
// asynchronously.

#include "attention/kv_cache.cuh"
#include "common/common.cuh"
#include "generated/arguments.cuh"

// WIDTH: the values in a head.
// SPILLS: some pages of the KV cache live in RAM.
template <int WIDTH, bool SPILLS> struct Kernels {
    static constexpr LaunchBounds widen_pages_bounds = {256, 4};

    // The copy has the pages in the sequence's order. Grid: those pages; KV heads; keys, then values.
    DEVICE static void widen_pages(const WidenArgs& args) {
        begin_kernel();
        const WidenArgs& all = in_place(args);
        u32 slot = slot_of(all.from, all.steps[0].sequence, blockIdx.y, blockIdx.x * PAGE_TOKENS), side = blockIdx.z;
        const uint2* codes = (const uint2*)(data_of<SPILLS>(all.from, side, slot) + (u64)slot * WIDTH);
        const u16* scales = scales_of<SPILLS>(all.from, side, slot) + (u64)slot * (WIDTH / 32);
        uint4* to = (uint4*)all.to.data[side] + (u64)slot_in(all.to, blockIdx.x, blockIdx.y, 0) * (WIDTH / 8);
        UNROLL_BY(4) for (int piece = thread_id(); piece < PAGE_TOKENS * WIDTH / 8; piece += 256) {
            to[piece] = widened(codes[piece], scales[piece / 4]);
        }
        if (thread_id() == 0) all.to.pages.table[blockIdx.x] = blockIdx.x;
    }
};
