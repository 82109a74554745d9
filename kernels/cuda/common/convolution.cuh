// A causal convolution over a sequence's last rows, with a filter for each channel.

#pragma once

#include "common/common.cuh"
#include "common/history.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

// The taps of four adjacent channels.
template <int COUNT> struct Taps {
    float4 weights[COUNT];
    int channel, dilation;

    DEVICE Taps(const Filter& filter, int channel) : channel(channel), dilation(filter.dilation) {
        const float* first = filter.weights + channel * COUNT;
        UNROLL for (int tap = 0; tap < COUNT; tap++) {
            weights[tap] = make_float4(first[tap], first[COUNT + tap], first[2 * COUNT + tap], first[3 * COUNT + tap]);
        }
    }

    // The convolution, through SiLU. `input(n)` gives the channels n taps back.
    template <class Input> DEVICE float4 activate(Input input) const {
        float4 sum = splat(0.0f);
        UNROLL for (int tap = 0; tap < COUNT; tap++) {
            sum = add_scaled(sum, times(weights[tap], input(COUNT - 1 - tap)), 1.0f);
        }
        return each(sum, [](float x) { return silu(x); });
    }

    DEVICE float4 activate(const History& history, const StepRow& step, int row) const {
        return activate([&](int back) { return recall(history, step, row, back * dilation, channel); });
    }
};
