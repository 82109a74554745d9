// Passes over a prompt's rows between its products.

constexpr int THREADS = 256;

DEVICE void deliver_row(const Delivery& delivery, int row) {
    const Sink& sink = delivery.sink;
    float shared_weight = shared_weight_of(delivery, row);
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
        float4 sum = result_of<true>(delivery, row, column, shared_weight);
        for (int first = 0; first < sink.streams; first += 4) {
            float4 before[4];
            UNROLL for (int i = 0; i < 4; i++) {
                bool read = sink.adds && first + i < sink.streams;
                before[i] = read ? load4(sink.rows, row, (first + i) * sink.width + column) : splat(0.0f);
            }
            UNROLL for (int i = 0; i < 4; i++) {
                if (first + i >= sink.streams) break;
                store4(sink.rows, row, (first + i) * sink.width + column, add_scaled(before[i], sum, stream_weight(sink, row, first + i)));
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
            stage_values(staging, row, column, x, fit);
        }
    }
}

// Delivers one operation's result and stages the next one's input while the row is still in the cache. Grid: rows.
KERNEL(THREADS, 4) settle(ARGUMENTS(SettleArgs)) {
    begin_kernel();
    if (args.earlier.parts.data) deliver_row(args.earlier, blockIdx.x);
    if (args.delivery.parts.data) deliver_row(args.delivery, blockIdx.x);
    __syncthreads();
    if (args.staging.source.data) stage_row(args.staging, blockIdx.x);
}

// The activation of the plain route through a feed-forward block. Grid: rows.
KERNEL(THREADS, 4) activate(ARGUMENTS(ActivateArgs)) {
    begin_kernel();
    for (int column = 4 * thread_id(); column < args.hidden.width; column += 4 * THREADS) {
        float4 gate = each(load4(args.gate, blockIdx.x, column), [](float x) { return silu(x); });
        float4 hidden = times(times(gate, load4(args.up, blockIdx.x, column)), args.scale);
        if (args.ordered) store4_ordered(args.hidden, blockIdx.x, column, hidden);
        else store4(args.hidden, blockIdx.x, column, hidden);
    }
}

// Between a mixer's two products. Grid: fours of the hidden values of all rows, a thread each.
KERNEL(THREADS, 4) mix_activate(ARGUMENTS(MixActivateArgs)) {
    begin_kernel();
    u32 index = blockIdx.x * THREADS + thread_id(), quads = args.hidden.width / 4;
    int row = index / quads, quad = index % quads;
    if (row >= args.tokens) return;
    float4 sum = splat(0.0f);
    _Pragma("unroll 4") for (int split = 0; split < args.splits; split++) sum = add_scaled(sum, load4(args.down, row * args.splits + split, 4 * quad), 1.0f);
    for (int stream = quad; args.inject_weights && stream < args.count; stream += quads) {
        float logit = 0.0f;
        _Pragma("unroll 4") for (int split = 0; split < args.splits; split++) logit += load(args.inject, row * args.splits + split, stream);
        args.inject_weights[row * args.count + stream] = 2.0f * sigmoid(logit / args.count);
    }
    store4(args.hidden, row, 4 * quad, each(times(sum, 1.0f / args.count), [](float x) { return silu(x); }));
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
