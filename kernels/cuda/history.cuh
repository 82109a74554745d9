// A sequence's last few rows of some buffer, kept in a ring by position, and convolutions over them.

DEVICE float* ring_row(const History& history, int sequence, int position) {
    return history.ring + ((u64)sequence * history.length + (position & (history.length - 1))) * history.rows.width;
}

// Four values of the token `back` places before `row`; zeros before the sequence's start.
DEVICE float4 recall(const History& history, const StepRow& step, int row, int back, int column) {
    if (back <= step.earlier) return load4(history.rows, row - back, column);
    return back <= step.position ? load4(ring_row(history, step.sequence, step.position - back), column) : splat(0.0f);
}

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
        UNROLL for (int tap = 0; tap < COUNT; tap++) sum = add_scaled(sum, times(weights[tap], input(COUNT - 1 - tap)), 1.0f);
        return each(sum, [](float x) { return silu(x); });
    }

    DEVICE float4 activate(const History& history, const StepRow& step, int row) const {
        return activate([&](int back) { return recall(history, step, row, back * dilation, channel); });
    }
};
