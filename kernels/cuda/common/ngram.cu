// Merges an n-gram embedding into the residual streams.

#include "common/common.cuh"
#include "common/convolution.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

// TAPS: the length of the convolution's filter.
template <int TAPS> struct Kernels {
    static constexpr LaunchBounds ngram_gate_bounds = {256, 4};

    // Finds a stream's gate, and the normed input of the convolution. Grid: rows; streams.
    DEVICE static void ngram_gate(const NgramArgs& args) {
        begin_kernel();
        int row = blockIdx.x, width = args.value.width, first = blockIdx.y * width;
        float key_squares = 0.0f, query_squares = 0.0f, value_squares = 0.0f, key_dot_query = 0.0f;
        for (int column = 4 * thread_id(); column < width; column += 1024) {
            int at = first + column;
            float4 key = load4(args.key, row, at), query = load4(args.streams, row, at),
                   value = load4(args.value, row, column);
            key_squares = dot(key, key, key_squares), query_squares = dot(query, query, query_squares);
            value_squares = dot(value, value, value_squares);
            key_dot_query = dot(times(key, load4(args.key_norm.weight, at)),
                                times(query, load4(args.query_norm.weight, at)), key_dot_query);
        }
        float match = block_sum(key_dot_query) * inverse_rms(block_sum(key_squares), width, args.key_norm.epsilon);
        match *= inverse_rms(block_sum(query_squares), width, args.query_norm.epsilon) * rsqrtf(width);
        float gate = sigmoid(match == 0.0f ? 0.0f : copysignf(sqrtf(larger_magnitude(match, 1e-6f)), match));
        float factor = gate * inverse_rms(block_sum(value_squares) * gate * gate, width, args.convolution_norm.epsilon);
        if (thread_id() == 0) args.gates[row * gridDim.y + blockIdx.y] = gate;
        for (int column = 4 * thread_id(); column < width; column += 1024) {
            float4 normed = times(times(load4(args.value, row, column), factor),
                                  load4(args.convolution_norm.weight, first + column));
            store4(args.history.rows, row, first + column, normed);
        }
    }

    static constexpr LaunchBounds ngram_add_bounds = {256, 4};

    // Grid: rows; runs of 1,024 channels.
    DEVICE static void ngram_add(const NgramArgs& args) {
        begin_kernel();
        int row = blockIdx.x, channel = 4 * (256 * blockIdx.y + thread_id()), width = args.value.width;
        if (channel >= args.streams.width) return;
        float gate = args.gates[row * (args.streams.width / width) + channel / width];
        float4 sum = Taps<TAPS>(args.filter, channel).activate(args.history, args.steps[row], row);
        sum = add_scaled(sum, load4(args.value, row, channel % width), gate);
        store4(args.streams, row, channel, add_scaled(load4(args.streams, row, channel), sum, 1.0f));
    }
};
