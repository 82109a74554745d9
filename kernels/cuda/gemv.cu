// Several matrices times one input, for up to TOKENS tokens in a block.
// Grid: tokens in runs of TOKENS (fastest, so that they share a read of the weights) times tiles of rows; streams.

KERNEL(THREADS, TOKENS == 1 ? 2 : 1) gemv(ARGUMENTS(GemvArgs)) {
    __shared__ float squares[TOKENS][THREADS / 32];
    start_next_kernel();
    int runs = divide_up(args.tokens, TOKENS), tile = blockIdx.x / runs, first_token = blockIdx.x % runs * TOKENS;
    int index = 0;
    while (tile >= args.products[index].end_tile) index++;
    const GemvProduct& product = in_place(args).products[index];
    const RowShape& shape = product.shape;
    Share share(product.rows, tile - product.first_tile, product.end_tile - product.first_tile);
    int first_row = share.first, rows = share.count;
    int stream = blockIdx.y, columns = 32 * shape.groups, stride = Activations::size(shape.groups, shape.plain);

    SharedCursor cursor;
    u8* inputs = cursor.take(TOKENS * stride);
    const u8* first_weights = product.weights + ((u64)first_row * gridDim.y + stream) * shape.bytes;
    u32 row_stride = gridDim.y * shape.bytes;
    auto weights = stream_rows(cursor.take_ring(shape), shape, rows, [&](u32 row) { return first_weights + (u64)row * row_stride; });
    weights.start();
    if (args.source.norm.weight && 32 * thread_id() < columns) prefetch(args.source.norm.weight + stream * columns + 32 * thread_id());

    await_inputs();
    int tokens = min(TOKENS, args.tokens - first_token);
    _Pragma("unroll 1") for (int token = 0; token < tokens; token++) {
        Activations to = {inputs + token * stride, shape.groups};
        prepare_input(to, shape.plain, args.source, first_token + token, stream * columns, squares[token]);
    }
    await_copies<0>();
    __syncthreads();

    float factors[TOKENS];
    UNROLL for (int token = 0; token < TOKENS; token++) {
        factors[token] = norm_factor(args.source, squares[min(token, tokens - 1)], columns);
        bool reports = args.norm_factors && tile == 0 && thread_id() == 0 && token < tokens;
        if (reports) args.norm_factors[(first_token + token) * gridDim.y + stream] = factors[token];
    }
    weights.template multiply<TOKENS>([&](int) { return Activations{inputs, shape.groups}; }, [&](int row, const float (&sums)[TOKENS]) {
        for (int index = weights.lane(); index < TOKENS * product.sink.streams; index += 1 << shape.lane_bits) {
            int token = index % TOKENS;
            float value = 0.0f;
            UNROLL for (int i = 0; i < TOKENS; i++) value = i == token ? sums[i] * factors[i] : value;
            if (token < tokens) deliver(product.sink, (first_token + token) * gridDim.y + stream, index / TOKENS, first_row + row, value);
        }
    });
}
