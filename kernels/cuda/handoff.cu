// What passes between the card and the host in a decode step whose experts are cached. The host's side is pinned memory.

// Tells the host a token's experts, as the expert kernels will rank them, and gives it the input. Grid: tokens.
KERNEL(32 * ROUTER_WARPS, 1) announce(ARGUMENTS(AnnounceArgs)) {
    __shared__ float logits[CHOSEN];
    __shared__ int experts[CHOSEN];
    begin_kernel();
    int token = blockIdx.x;
    for (int column = 4 * thread_id(); args.inputs && column < args.source.width; column += 4 * blockDim.x) {
        *(float4*)(args.inputs + index_of(args.source, token, column)) = load4(args.source, token, column);
    }
    float logit = args.logits[token * args.experts + min(thread_id(), args.experts - 1)];
    int rank = rank_expert(logit, args.experts);
    if (rank < CHOSEN) logits[rank] = logit, experts[rank] = thread_id();
    __syncthreads();
    if (warp_id() == 0) {
        float weight = chosen_weight(logits);
        if (lane_id() < CHOSEN) args.choices[token * CHOSEN + lane_id()] = {experts[lane_id()], weight};
    }
}

// Adds the CPU's results, which the host wrote before it launched this. Grid: tiles of columns; tokens.
KERNEL(256, 1) add_results(ARGUMENTS(AddResultsArgs)) {
    start_next_kernel();
    int token = blockIdx.y, column = 256 * blockIdx.x + thread_id(), width = args.sink.width;
    float result = ((const volatile float*)args.results)[token * width + min(column, width - 1)];
    await_inputs();
    for (int stream = 0; column < width && stream < args.sink.streams; stream++) deliver(args.sink, token, stream, column, result);
}
