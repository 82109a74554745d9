// A GEMV's input that is first normed, or made from a gate's and an up matrix's results.

#pragma once

#include "common/common.cuh"
#include "common/rows.cuh"
#include "gemv/inputs.cuh"
#include "generated/arguments.cuh"

// Prepares a row of f32, times the norm's weight. The norm's division is left to `norm_factor`, which saves a barrier.
template <int FORMATS, int INPUTS = 1>
DEVICE void prepare_input(const Activations& to, const RowShape& shape, const Source& source, int row, int first_column,
                          float* squares) {
    const float* values = (const float*)source.rows.data + index_of(source.rows, row, first_column);
    if (!source.gated && !source.norm.weight) return prepare_values<FORMATS, INPUTS>(to, shape, values);
    const float* second = source.gated ? values + source.rows.width / 2 : source.norm.weight + first_column;
    struct Fetched {
        float4 values, second;
    };
    auto fetch = [&](u32 column) {
        return Fetched{*(const float4*)(values + column), *(const float4*)(second + column)};
    };
    float sum = 0.0f;
    prepare<FORMATS, INPUTS == 1 ? 1 : 2, INPUTS>(to, shape, fetch, [&](Fetched fetched) {
        float4 x = source.gated ? each(fetched.values, [](float gate) { return silu(gate); }) : fetched.values;
        sum = dot(x, x, sum);
        return times(x, fetched.second);
    });
    sum = warp_sum(sum);
    if (lane_id() == 0) squares[warp_id()] = sum;
}

// For a whole warp: lane l gets the norm's factor for input l % INPUTS.
template <int INPUTS = 1> DEVICE float norm_factor(const Source& source, const float* squares, int columns) {
    if (!source.norm.weight) return 1.0f;
    float sum = squares[lane_id() % (THREADS / 32)];
    UNROLL for (int mask = THREADS / 64; mask >= INPUTS; mask >>= 1) sum += shuffle_xor(sum, mask);
    return inverse_rms(sum, columns, source.norm.epsilon);
}
