// What the two forms of the gated delta net share. A head's state is [value index, key index], in f32.

#pragma once

#include "common/common.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

constexpr int SPAN = 16;  // tokens that the chunked form takes at once

struct Gates {
    float log_decay;
    float strength;
};

DEVICE Gates gates_of(const DeltaArgs& args, int row, int head) {
    float alpha = load(args.alpha, row, head) + args.alpha_bias[head];
    return {args.decay[head] * (alpha > 20.0f ? alpha : log1pf(expf(alpha))), sigmoid(load(args.beta, row, head))};
}

// For heads of WIDTH values.
template <int WIDTH> struct DeltaHead {
    // A warp holds a head in fours; lanes beyond its width hold zeros.
    DEVICE static bool holds_values() { return 4 * lane_id() < WIDTH; }
    DEVICE static int own_column() { return min(4 * lane_id(), WIDTH - 4); }

    DEVICE static float sum_of_squares(float4 x) { return warp_sum(holds_values() ? dot(x, x, 0.0f) : 0.0f); }
    DEVICE static float4 unit_length(float4 x) { return times(x, rsqrtf(sum_of_squares(x) + 1e-6f)); }

    // Norms and gates what a query of unit length read from the state, with a whole warp.
    DEVICE static void finish_head(const DeltaArgs& args, int row, int head, float4 read, float4 gate,
                                   float4 norm_weight) {
        read = times(read, rsqrtf(WIDTH));
        read = times(times(read, inverse_rms(sum_of_squares(read), WIDTH, args.norm.epsilon)), norm_weight);
        gate = each(gate, [&](float x) { return args.silu_gate ? silu(x) : sigmoid(x); });
        if (holds_values()) store4(args.output, row, head * WIDTH + own_column(), times(read, gate));
    }

    DEVICE static float* state_of(const DeltaArgs& args, int sequence, int head) {
        return args.state + ((u64)sequence * args.value_heads + head) * WIDTH * WIDTH;
    }
};
