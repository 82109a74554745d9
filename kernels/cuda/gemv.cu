// Several matrices times one input, for up to TOKENS tokens in a block.
// Grid: tokens in runs of TOKENS (fastest, so that they share a read of the weights) times tiles of rows; streams.

KERNEL(THREADS, TOKENS == 1 ? 4 : 3) gemv(ARGUMENTS(GemvArgs)) {
    __shared__ float squares[TOKENS][THREADS / 32];
    start_next_kernel();
    int runs = divide_up(args.tokens, TOKENS), tile = blockIdx.x / runs, first_token = blockIdx.x % runs * TOKENS;
    int index = 0;
    while (tile >= args.products[index].end_tile) index++;
    const GemvProduct& product = args.products[index];
    const RowShape& shape = product.shape;
    int first_row = (tile - product.first_tile) * product.tile_rows, rows = min(product.tile_rows, product.rows - first_row);
    int stream = blockIdx.y, columns = 32 * shape.groups, stride = Activations::size(shape.groups, shape.plain);

    SharedCursor cursor;
    u8* inputs = cursor.take(TOKENS * stride);
    float* results = (float*)cursor.take(4 * TOKENS * product.tile_rows);
    auto row_at = [&](int row) { return product.weights + ((u64)(first_row + row) * gridDim.y + stream) * shape.bytes; };
    stage_rows(cursor.next, shape, rows, row_at);
    if (args.source.norm.weight && 32 * thread_id() < columns) prefetch(args.source.norm.weight + stream * columns + 32 * thread_id());

    await_inputs();
    int tokens = min(TOKENS, args.tokens - first_token);
    _Pragma("unroll 1") for (int token = 0; token < tokens; token++) {
        Activations to = {inputs + token * stride, shape.groups};
        prepare_input(to, shape.plain, args.source, first_token + token, stream * columns, squares[token]);
    }
    await_copies<0>();
    __syncthreads();
    multiply_rows<TOKENS>(results, cursor.next, shape, rows, row_at, [&](int) { return Activations{inputs, shape.groups}; });
    __syncthreads();

    for (int item = thread_id(); item < rows * TOKENS; item += THREADS) {
        int token = item % TOKENS, row = first_row + item / TOKENS;
        if (token >= tokens) continue;
        float factor = norm_factor(args.source, squares[token], columns);
        int output_row = (first_token + token) * gridDim.y + stream;
        deliver(product.sink, output_row, row, results[item] * factor);
        if (args.norm_factors && tile == 0 && row == 0) args.norm_factors[output_row] = factor;
    }
}
