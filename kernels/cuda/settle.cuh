// The two ends of the pass between a prompt's products, for four values of a row.

template <int COUNT, bool LAST> DEVICE void add_parts(float4& sum, const Delivery& delivery, int first, int column) {
    float4 parts[COUNT];
    const Rows& rows = delivery.parts;
    UNROLL for (int i = 0; i < COUNT; i++) {
        parts[i] = rows.half || !LAST ? load4(rows, first + i, column) : load_last((const float4*)((const float*)rows.data + index_of(rows, first + i, column)));
    }
    UNROLL for (int i = 0; i < COUNT; i++) sum = add_scaled(sum, parts[i], delivery.part_weights ? delivery.part_weights[first + i] : 1.0f);
}

DEVICE float shared_weight_of(const Delivery& delivery, int row) { return delivery.shared_gate ? sigmoid(delivery.shared_gate[row]) : 1.0f; }

// With LAST, the parts are read as `load_last` does.
template <bool LAST> DEVICE float4 result_of(const Delivery& delivery, int row, int column, float shared_weight) {
    float4 sum = delivery.shared.data ? times(load4(delivery.shared, row, column), shared_weight) : splat(0.0f);
    int part = row * delivery.part_count, end = part + delivery.part_count;
    _Pragma("unroll 1") for (; part + 4 <= end; part += 4) add_parts<4, LAST>(sum, delivery, part, column);
    if (part + 2 <= end) add_parts<2, LAST>(sum, delivery, part, column), part += 2;
    if (part < end) add_parts<1, LAST>(sum, delivery, part, column);
    return sum;
}

DEVICE float stream_weight(const Sink& sink, int row, int stream) { return sink.weights ? sink.weights[row * sink.streams + stream] : sink.scale; }

// What goes to f16 is first multiplied by `fit`.
DEVICE void stage_values(const Staging& staging, int row, int column, float4 x, float fit) {
    if (staging.exact.data && !staging.exact.half) store4(staging.exact, row, column, x);
    x = times(x, fit);
    if (staging.ordered) store4_ordered(staging.halves, row, column, x);
    else store4(staging.halves, row, column, x);
    if (staging.exact.data && staging.exact.half) {
        store4(staging.exact, row, column, x);
        store4(staging.exact, row, staging.source.width + column, each(x, [](float value) { return value - round_to_half(value); }));
    }
}
