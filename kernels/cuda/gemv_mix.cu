// The second half of a decode step's mixer, after `gemv` has left each stream's share of the down and inject products.
// Constants: STREAMS, the streams. Grid: tiles of output values; tokens.

KERNEL(THREADS, 2) mix_up(ARGUMENTS(MixUpArgs)) {
    start_next_kernel();
    const RowShape& shape = args.shape;
    int token = blockIdx.y, width = args.output.width, rank = 32 * shape.groups;
    Share share(width, blockIdx.x, gridDim.x);
    int first = share.first, values = share.count;

    SharedCursor cursor;
    Activations input = {cursor.take(Activations::size(shape.groups, shape.plain)), shape.groups};
    float* results = (float*)cursor.take(4 * STREAMS * values);
    auto column_of = [&](int item) { return item % STREAMS * width + first + item / STREAMS; };
    auto row_at = [&](int item) { return args.weights + (u64)column_of(item) * shape.bytes; };
    auto weights = stream_rows(cursor.take_ring(shape), shape, STREAMS * values, row_at);
    weights.start();
    int item = min(thread_id(), STREAMS * values - 1);
    int column = column_of(item);
    float norm_weight = args.norm_weight[column];

    await_inputs();
    float residual = load(args.streams, token, column), factor = args.norm_factors[token * STREAMS + item % STREAMS];
    int target = THREADS - 1 - thread_id();
    if (args.inject && blockIdx.x == 0 && target < STREAMS) {
        float sum = 0.0f;
        UNROLL for (int stream = 0; stream < STREAMS; stream++) sum += args.inject[(token * STREAMS + stream) * STREAMS + target];
        args.inject_weights[token * STREAMS + target] = 2.0f * sigmoid(sum / STREAMS);
    }
    prepare<1>(input, shape.plain, [&](int column) {
        float4 sum = splat(0.0f);
        UNROLL for (int stream = 0; stream < STREAMS; stream++) {
            sum = add_scaled(sum, load4(args.down, (token * STREAMS + stream) * rank + column), 1.0f / STREAMS);
        }
        return sum;
    }, [](float4 sum) { return each(sum, [](float x) { return silu(x); }); });
    await_copies<0>();
    __syncthreads();
    weights.multiply_into(results, [&](int) { return input; });
    __syncthreads();
    if (item == thread_id()) results[item] = sigmoid(results[item]) * residual * factor * norm_weight;
    __syncthreads();

    if (thread_id() < values) {
        float sum = 0.0f;
        for (int stream = 0; stream < STREAMS; stream++) sum += results[STREAMS * thread_id() + stream];
        store(args.output, token, first + thread_id(), sum / STREAMS);
    }
}
