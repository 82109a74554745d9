// The logit of this thread's expert, whole or from the parts that moe/router_parts.cuh describes. It takes two steps,
// so that other work can go on while it is fetched.

#pragma once

#include "common/common.cuh"
#include "generated/arguments.cuh"
#include "moe/router_parts.cuh"
#include "moe/routing.cuh"

template <int ROUTER_WARPS, int ROUTER_PARTS, int PARTED_EXPERTS> struct RouterLogit {
    static constexpr int PARTS_PITCH = parts_pitch(ROUTER_PARTS);
    static constexpr int ROWS = PARTED_EXPERTS / 32 + 1, TURNS = ROUTER_PARTS ? PARTS_PITCH / 64 : 1;
    float4 fetched[ROWS][TURNS] = {};

    // Sixteen lanes add up a row of the parts. The first warps quantize the input, so the squares go to the last.
    DEVICE static int row_of(int index) { return 32 * index + 31 - thread_id() / 16; }

    // Whole logits are `[rows, experts]`.
    DEVICE RouterLogit(const RouterParts& router, const float* logits, int row, int experts) {
        if (!ROUTER_PARTS) fetched[0][0].x = load_fresh(logits + row * experts + own_expert<ROUTER_WARPS>(experts));
        const float4* first = (const float4*)(router.parts + row_of(0) * PARTS_PITCH) + thread_id() % 16;
        UNROLL for (int i = 0; i < (ROUTER_PARTS ? ROWS * TURNS : 0); i++) {
            bool exists = row_of(i / TURNS) <= PARTED_EXPERTS && i % TURNS * 64 + thread_id() % 16 * 4 < ROUTER_PARTS;
            if (exists) {
                fetched[i / TURNS][i % TURNS] = load_fresh(first + i / TURNS * 8 * PARTS_PITCH + i % TURNS * 16);
            }
        }
    }

    // Every thread of the block must call this.
    DEVICE float value(const RouterParts& router) const {
        if (!ROUTER_PARTS) return fetched[0][0].x;
        __shared__ float sums[32 * ROWS];
        UNROLL for (int i = 0; i < ROWS; i++) {
            float4 sum = fetched[i][0];
            UNROLL for (int turn = 1; turn < TURNS; turn++) sum = add_scaled(sum, fetched[i][turn], 1.0f);
            sums[row_of(i)] = warp_sum((sum.x + sum.y) + (sum.z + sum.w), 16);
        }
        __syncthreads();
        return sums[own_expert<ROUTER_WARPS>(router.experts)] *
               (router.norm.weight ? inverse_rms(sums[PARTED_EXPERTS], router.columns, router.norm.epsilon) : 1.0f);
    }
};
