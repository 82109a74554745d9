// Several matrices times one input, for up to TOKENS tokens in a block.
// Grid: tokens in runs of TOKENS (fastest, so that they share a read of the weights) times tiles of rows; streams.

KERNEL(THREADS, 2) gemv(ARGUMENTS(GemvArgs)) {
    __shared__ float squares[THREADS / 32];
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
    int mine = warp_id() % TOKENS, prepared = min(first_token + mine, args.tokens - 1);
    prepare_input<TOKENS>({inputs + mine * stride, shape.groups}, shape, args.source, prepared, stream * columns, squares);
    await_copies<0>();
    __syncthreads();

    int token = first_token + row_lane() % TOKENS, output_row = token * gridDim.y + stream;
    float factor = norm_factor<TOKENS>(args.source, squares, columns);
    if (PAIRED) factor = shuffle(factor, row_lane());
    if (args.norm_factors && tile == 0 && warp_id() == 0 && row_lane() < TOKENS && token < args.tokens) args.norm_factors[output_row] = factor;
    weights.template multiply<TOKENS>([&](int) { return Activations{inputs, shape.groups}; }, [&](int row, float sum) {
        for (int index = weights.lane(); index < TOKENS * product.sink.streams && token < args.tokens; index += 1 << shape.lane_bits) {
            deliver(product.sink, output_row, index / TOKENS, first_row + row, sum * factor);
        }
    });
}
