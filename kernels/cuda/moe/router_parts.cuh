// A small router without a launch of its own. Each block of the matmul that last adds to its input multiplies the
// values that it has made, and the kernels that rank experts add up these parts. All have 512 threads. ROUTER_PARTS is
// that matmul's blocks, or 0 if the logits are whole. PARTED_EXPERTS is the number of experts, rounded up to a multiple
// of 32.

#pragma once

#include "common/common.cuh"
#include "generated/arguments.cuh"

// Parts are [PARTED_EXPERTS + 1, pitch], and the last row has the input's squares. What no block writes is 0.
DEVICE constexpr int parts_pitch(int parts) { return (parts + 63) / 64 * 64; }

// The part of the logits from a block that makes up to 32 values. Sixteen lanes share an expert.
template <int ROUTER_PARTS, int PARTED_EXPERTS> struct RouterShare {
    static constexpr int PARTS_PITCH = parts_pitch(ROUTER_PARTS);
    float weights[PARTED_EXPERTS / 32 + 1][2];  // an array cannot be empty

    DEVICE RouterShare(const RouterParts& router, int first_column, int columns) {
        UNROLL for (int i = 0; i < PARTED_EXPERTS / 16; i++) {
            int expert = min(i / 2 * 32 + thread_id() / 16, router.experts - 1),
                column = first_column + min(column_of(i % 2), columns - 1);
            weights[i / 2][i % 2] = router.weights[expert * router.columns + column] *
                                    (router.norm.weight ? router.norm.weight[column] : 1.0f);
        }
    }

    DEVICE static int column_of(int second) { return thread_id() % 16 + 16 * second; }

    DEVICE void write(const RouterParts& router, int part, const float* values, int columns) const {
        float x[2];
        UNROLL for (int second = 0; second < 2; second++) {
            x[second] = column_of(second) < columns ? values[column_of(second)] : 0.0f;
        }
        UNROLL for (int i = 0; i <= PARTED_EXPERTS / 32; i++) {
            const float* factors = i < PARTED_EXPERTS / 32 ? weights[i] : x;
            float sum = warp_sum(fmaf(factors[1], x[1], factors[0] * x[0]), 16);
            int row = 32 * i + thread_id() / 16;
            if (thread_id() % 16 == 0 && row <= PARTED_EXPERTS) router.parts[row * PARTS_PITCH + part] = sum;
        }
    }
};
