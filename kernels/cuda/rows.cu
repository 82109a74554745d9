// Passes over a prompt's rows between its products.

constexpr int THREADS = 256;

template <int COUNT> DEVICE void add_parts(float4& sum, const Delivery& delivery, int first, int column) {
    float4 parts[COUNT];
    UNROLL for (int i = 0; i < COUNT; i++) parts[i] = load4(delivery.parts, first + i, column);
    UNROLL for (int i = 0; i < COUNT; i++) sum = add_scaled(sum, parts[i], delivery.part_weights ? delivery.part_weights[first + i] : 1.0f);
}

DEVICE void deliver_row(const Delivery& delivery, int row) {
    const Sink& sink = delivery.sink;
    float shared_weight = delivery.shared_gate ? sigmoid(delivery.shared_gate[row]) : 1.0f;
    if (sink.width % 4) {
        for (int at = thread_id(); at < sink.streams * sink.width; at += THREADS) {
            int column = at % sink.width;
            float sum = delivery.shared.data ? load(delivery.shared, row, column) * shared_weight : 0.0f;
            for (int part = row * delivery.part_count; part < (row + 1) * delivery.part_count; part++) {
                sum = fmaf(load(delivery.parts, part, column), delivery.part_weights ? delivery.part_weights[part] : 1.0f, sum);
            }
            deliver(sink, row, at / sink.width, column, sum);
        }
        return;
    }
    for (int column = 4 * thread_id(); column < sink.width; column += 4 * THREADS) {
        float4 sum = delivery.shared.data ? times(load4(delivery.shared, row, column), shared_weight) : splat(0.0f);
        int part = row * delivery.part_count, end = part + delivery.part_count;
        for (; part + 4 <= end; part += 4) add_parts<4>(sum, delivery, part, column);
        for (; part + 2 <= end; part += 2) add_parts<2>(sum, delivery, part, column);
        if (part < end) add_parts<1>(sum, delivery, part, column);
        for (int first = 0; first < sink.streams; first += 4) {
            float4 before[4];
            UNROLL for (int i = 0; i < 4; i++) {
                bool read = sink.adds && first + i < sink.streams;
                before[i] = read ? load4(sink.rows, row, (first + i) * sink.width + column) : splat(0.0f);
            }
            UNROLL for (int i = 0; i < 4; i++) {
                if (first + i >= sink.streams) break;
                float scale = sink.weights ? sink.weights[row * sink.streams + first + i] : sink.scale;
                store4(sink.rows, row, (first + i) * sink.width + column, add_scaled(before[i], sum, scale));
            }
        }
    }
}

// Without a norm a row has no bound, so a power of two brings it into f16's range.
DEVICE void stage_row(const Staging& staging, int row) {
    int width = staging.source.width / staging.streams;
    const float* weight = staging.norm.weight;
    for (int first = 0; first < staging.source.width; first += width) {
        float squares = 0.0f, largest = 0.0f;
        _Pragma("unroll 3") for (int column = first + 4 * thread_id(); column < first + width; column += 4 * THREADS) {
            float4 x = load4(staging.source, row, column);
            squares = dot(x, x, squares), largest = fmaxf(largest, largest_magnitude(x));
        }
        float factor = 1.0f, fit = 1.0f;
        if (weight) {
            factor = inverse_rms(block_sum(squares), width, staging.norm.epsilon);
        } else {
            int exponent = max((int)(__float_as_uint(block_max(largest)) >> 23), 32);
            fit = __uint_as_float((u32)(254 + 10 - exponent) << 23);
            if (thread_id() == 0) staging.row_scales[row] = 1.0f / fit;
        }
        _Pragma("unroll 3") for (int column = first + 4 * thread_id(); column < first + width; column += 4 * THREADS) {
            float4 x = load4(staging.source, row, column);
            if (weight) x = times(times(x, factor), load4(weight, column));
            if (staging.exact.data && !staging.exact.half) store4(staging.exact, row, column, x);
            x = times(x, fit);
            store4(staging.halves, row, column, x);
            if (staging.exact.data && staging.exact.half) {
                store4(staging.exact, row, column, x);
                store4(staging.exact, row, staging.source.width + column, each(x, [](float value) { return value - round_to_half(value); }));
            }
        }
    }
}

// Delivers one operation's result and stages the next one's input while the row is still in the cache. Grid: rows.
KERNEL(THREADS, 4) settle(ARGUMENTS(SettleArgs)) {
    begin_kernel();
    if (args.delivery.parts.data) deliver_row(args.delivery, blockIdx.x);
    __syncthreads();
    if (args.staging.source.data) stage_row(args.staging, blockIdx.x);
}

// The activation of the plain route through a feed-forward block. Grid: rows.
KERNEL(THREADS, 4) activate(ARGUMENTS(ActivateArgs)) {
    begin_kernel();
    for (int column = 4 * thread_id(); column < args.hidden.width; column += 4 * THREADS) {
        float4 gate = each(load4(args.gate, blockIdx.x, column), [](float x) { return silu(x); });
        store4(args.hidden, blockIdx.x, column, times(times(gate, load4(args.up, blockIdx.x, column)), args.scale));
    }
}

// Between a mixer's two products. Grid: rows.
KERNEL(THREADS, 4) mix_activate(ARGUMENTS(MixActivateArgs)) {
    begin_kernel();
    int row = blockIdx.x;
    auto mean = [&](const Rows& shares, int column) {
        float sum = 0.0f;
        _Pragma("unroll 4") for (int split = 0; split < args.splits; split++) sum += load(shares, row * args.splits + split, column);
        return sum / args.count;
    };
    for (int column = thread_id(); column < args.hidden.width; column += THREADS) store(args.hidden, row, column, silu(mean(args.down, column)));
    if (args.inject_weights && thread_id() < args.count) {
        args.inject_weights[row * args.count + thread_id()] = 2.0f * sigmoid(mean(args.inject, thread_id()));
    }
}

// After a mixer's second product, where that does not weigh the streams itself. Grid: rows.
KERNEL(THREADS, 4) mix_streams(ARGUMENTS(MixStreamsArgs)) {
    begin_kernel();
    int row = blockIdx.x, width = args.output.width, count = args.normed.width / width;
    for (int column = 4 * thread_id(); column < width; column += 4 * THREADS) {
        float4 sum = splat(0.0f);
        _Pragma("unroll 4") for (int at = column; at < args.normed.width; at += width) {
            float4 share = each(load4(args.up, row, at), [](float x) { return sigmoid(x); });
            sum = add_scaled(sum, times(share, load4(args.normed, row, at)), 1.0f / count);
        }
        store4(args.output, row, column, sum);
    }
}
