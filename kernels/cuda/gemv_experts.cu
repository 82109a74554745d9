// A decode step's experts in two kernels. Each picks the experts from the router's logits for itself, which lets the
// second fetch its weights while the first still runs. A token's hidden row is [CHOSEN, hidden], then the shared one's.

// Grid: tiles of hidden values; the chosen experts, then the shared one; tokens.
KERNEL(THREADS, 2) experts_gate_up(ARGUMENTS(ExpertsGateUpArgs)) {
    __shared__ float squares[THREADS / 32];
    __shared__ const u8* matrices[2];
    int slot = blockIdx.y, token = blockIdx.z;
    bool routed = slot < CHOSEN;
    const GateUp& part = routed ? args.routed : args.shared;
    int first_row = blockIdx.x * part.tile_rows, rows = min(part.tile_rows, part.rows - first_row);
    for (int side = 0; routed && side < 2 && 16 * thread_id() < args.experts; side++) prefetch(part.weights[side] + 128 * thread_id());

    await_inputs();
    start_next_kernel();  // only now, so that the next kernel finds the logits written
    if (rows <= 0) return;
    if (warp_id() == THREADS / 32 - 1) {
        int expert = routed ? shuffle(choose_experts(args.logits + token * args.experts, args.experts).expert, slot) : 0;
        const u8* weights = part.weights[lane_id() % 2];
        if (lane_id() < 2) matrices[lane_id()] = routed ? ((const u8* const*)weights)[expert] : weights;
    }
    __syncthreads();

    SharedCursor cursor;
    float* results = (float*)cursor.take(8 * part.tile_rows);
    u8* rings[2] = {cursor.take_ring(part.shapes[0]), cursor.take_ring(part.shapes[1])};
    auto weights_of = [&](int side) {
        u32 bytes = part.shapes[side].bytes;
        const u8* first = matrices[side] + (u64)first_row * bytes;
        return stream_rows(side ? rings[1] : rings[0], part.shapes[side], rows, [=](u32 row) { return first + row * bytes; });
    };
    _Pragma("unroll 1") for (int side = 0; side < 2; side++) weights_of(side).start();
    int groups = part.shapes[0].groups;
    u8* gate_input = cursor.take(Activations::size(groups, part.shapes[0].plain));
    bool two_inputs = part.shapes[0].plain != part.shapes[1].plain;
    auto input_of = [&](int side) { return Activations{side && two_inputs ? cursor.next : gate_input, groups}; };
    _Pragma("unroll 1") for (int side = 0; side <= (int)two_inputs; side++) {
        prepare_input(input_of(side), part.shapes[side].plain, args.source, token, 0, squares);
    }
    await_copies<0>();
    __syncthreads();
    _Pragma("unroll 1") for (int side = 0; side < 2; side++) {
        weights_of(side).multiply_into(results + side * part.tile_rows, [&](int) { return input_of(side); });
    }
    __syncthreads();

    float factor = norm_factor(args.source, squares, 32 * groups);
    for (int row = thread_id(); row < rows; row += THREADS) {
        float value = silu(results[row] * factor) * results[part.tile_rows + row] * factor;
        store(args.hidden, token, slot * args.routed.rows + first_row + row, value);
    }
}

// Grid: tiles of output rows; tokens.
KERNEL(THREADS, 2) experts_down(ARGUMENTS(ExpertsDownArgs)) {
    __shared__ const u8* matrices[CHOSEN + 1];
    __shared__ float weights[CHOSEN + 1];
    start_next_kernel();
    int token = blockIdx.y, first_row = blockIdx.x * args.tile_rows, rows = min(args.tile_rows, args.rows - first_row);
    int parts = args.shared_weights ? 2 : 1;
    if (warp_id() == 0) {
        Choice choice = choose_experts(args.logits + token * args.experts, args.experts);
        if (lane_id() < CHOSEN) matrices[lane_id()] = args.addresses[choice.expert], weights[lane_id()] = choice.weight;
        if (lane_id() == 0) {
            matrices[CHOSEN] = args.shared_weights;
            weights[CHOSEN] = args.shared_gate ? sigmoid(((const volatile float*)args.shared_gate)[token]) : 1.0f;
        }
    }
    __syncthreads();

    // Part 0 is the routed experts, one after another, and part 1 the shared expert.
    SharedCursor cursor;
    float* results = (float*)cursor.take(4 * (CHOSEN + 1) * args.tile_rows);
    u8* rings[2] = {cursor.take_ring(args.shapes[0]), cursor.take_ring(args.shapes[1])};
    u8* routed_inputs = cursor.take(Activations::size(CHOSEN * args.shapes[0].groups, args.shapes[0].plain));
    float inverse_rows = 1.0f / rows;
    auto slot_of = [=](int item) { return (int)((item + 0.5f) * inverse_rows); };
    auto weights_of = [&](int part) {
        u32 bytes = args.shapes[part].bytes;
        return stream_rows(part ? rings[1] : rings[0], args.shapes[part], (part ? 1 : CHOSEN) * rows, [=](int item) {
            return matrices[part * CHOSEN + slot_of(item)] + (u64)(u32)(first_row + item - slot_of(item) * rows) * bytes;
        });
    };
    auto inputs_of = [&](int part) { return Activations{part ? cursor.next : routed_inputs, (part ? 1 : CHOSEN) * args.shapes[part].groups}; };
    _Pragma("unroll 1") for (int part = 0; part < parts; part++) weights_of(part).start();

    await_inputs();
    _Pragma("unroll 1") for (int part = 0; part < parts; part++) {
        const float* hidden = (const float*)args.hidden.data + index_of(args.hidden, token, part * CHOSEN * 32 * args.shapes[0].groups);
        prepare<4>(inputs_of(part), args.shapes[part].plain, [&](int column) { return load4(hidden, column); }, [](float4 x) { return x; });
    }
    await_copies<0>();
    __syncthreads();
    _Pragma("unroll 1") for (int part = 0; part < parts; part++) {
        weights_of(part).multiply_into(results + part * CHOSEN * rows, [&](int item) {
            return inputs_of(part).from_group(slot_of(item) * args.shapes[part].groups);
        });
    }
    __syncthreads();

    for (int index = thread_id(); index < rows * args.sink.streams; index += THREADS) {
        int stream = slot_of(index), row = index - stream * rows;
        float sum = 0.0f;
        for (int slot = 0; slot < CHOSEN + parts - 1; slot++) sum = fmaf(weights[slot], results[slot * rows + row], sum);
        deliver(args.sink, token, stream, first_row + row, sum);
    }
}
