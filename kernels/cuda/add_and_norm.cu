// `settle` where a result is added to the f32 streams that are then normed. They stay in registers in between.
// Constants: STREAMS; THREADS, one for every four values of a stream. Grid: rows.

KERNEL(THREADS, 1280 / (THREADS < 256 ? 256 : THREADS)) add_and_norm(ARGUMENTS(SettleArgs)) {
    __shared__ float squares[STREAMS][32];
    begin_kernel();
    const Sink& sink = args.delivery.sink;
    int row = blockIdx.x, column = min(4 * thread_id(), sink.width - 4);
    bool owns = column == 4 * thread_id();
    float* streams = (float*)sink.rows.data + index_of(sink.rows, row, column);
    float4 x[STREAMS] = {};
    if (owns) {
        UNROLL for (int stream = 0; stream < STREAMS; stream++) x[stream] = load4(streams, stream * sink.width);
        auto add = [&](float4 result, const Sink& to) {
            UNROLL for (int stream = 0; stream < STREAMS; stream++) x[stream] = add_scaled(x[stream], result, stream_weight(to, row, stream));
        };
        // A single stream stays in the L2 cache, if the parts make way for it.
        float4 result = result_of<STREAMS == 1>(args.delivery, row, column, shared_weight_of(args.delivery, row));
        if (STREAMS > 1 && args.earlier.parts.data) add(load4(args.earlier.parts, row, column), args.earlier.sink);
        add(result, sink);
        if (STREAMS == 1 || !args.delivery.kept_weights) {
            UNROLL for (int stream = 0; stream < STREAMS; stream++) *(float4*)(streams + stream * sink.width) = x[stream];
        }
    }
    if (STREAMS > 1 && args.delivery.kept_weights && thread_id() < STREAMS) {
        args.delivery.kept_weights[row * STREAMS + thread_id()] = stream_weight(sink, row, thread_id());
    }
    float4 weights[STREAMS];
    UNROLL for (int stream = 0; stream < STREAMS; stream++) {
        weights[stream] = load4(args.staging.norm.weight, stream * sink.width + column);
        float sum = warp_sum(dot(x[stream], x[stream], 0.0f));
        if (lane_id() == 0) squares[stream][warp_id()] = sum;
    }
    __syncthreads();
    UNROLL for (int stream = 0; stream < STREAMS; stream++) {
        float factor = inverse_rms(warp_sum(lane_id() < THREADS / 32 ? squares[stream][lane_id()] : 0.0f), sink.width, args.staging.norm.epsilon);
        if (owns) stage_values(args.staging, row, stream * sink.width + column, times(times(x[stream], factor), weights[stream]), 1.0f);
    }
}
