// A decode step's experts in two kernels. Each picks the experts from the router's logits for itself, which lets the
// second fetch its weights while the first still runs. A token's hidden row is [CHOSEN, hidden], then the shared one's.

// The shared expert's products came with the router's. Grid: tiles of hidden values, dealt to the chosen experts; tokens.
KERNEL(THREADS, 2) experts_gate_up(ARGUMENTS(ExpertsGateUpArgs)) {
    __shared__ float squares[THREADS / 32];
    __shared__ const u8* matrices[2];
    int slot = blockIdx.x % CHOSEN, tile = blockIdx.x / CHOSEN, tiles = divide_up(gridDim.x - slot, CHOSEN), token = blockIdx.y;
    const RowShape* shapes = in_place(args).shapes;
    Share share(args.rows, tile, tiles);
    int first_row = share.first, rows = share.count, expert = min(thread_id(), args.experts - 1);
    const u8* own[2];
    UNROLL for (int side = 0; side < 2; side++) own[side] = args.addresses[side][expert];

    // A gate and an up matrix of one format are one run of rows.
    int sides = shapes[0].format == shapes[1].format ? 1 : 2, groups = shapes[0].groups;
    SharedCursor cursor;
    float* results = (float*)cursor.take(8 * rows);
    u8* rings[2] = {cursor.take_ring(shapes[0]), cursor.take_ring(shapes[1])};
    u8* inputs[2] = {cursor.take(Activations::size(groups, shapes[0].plain)), cursor.next};
    auto input_of = [&](int side) { return Activations{side ? inputs[1] : inputs[0], groups}; };
    auto weights_of = [&](int side) {
        u32 bytes = shapes[side].bytes;
        return stream_rows(side ? rings[1] : rings[0], shapes[side], 2 * rows / sides, [=](int row) {
            return matrices[side + (row >= rows)] + (u64)(u32)(first_row + row - (row >= rows ? rows : 0)) * bytes;
        });
    };

    await_inputs();
    float logit = args.logits[token * args.experts + expert];
    _Pragma("unroll 1") for (int side = 0; side < sides; side++) {
        prepare_input(input_of(side), shapes[side], args.source, token, 0, squares);
    }
    if (rank_expert(logit, args.experts) == slot) matrices[0] = own[0], matrices[1] = own[1];
    __syncthreads();
    _Pragma("unroll 1") for (int side = 0; side < sides; side++) weights_of(side).start();
    start_next_kernel();  // only now, so that the next kernel finds the logits written
    for (int column = tile * THREADS + thread_id(), width = args.shared.width / 2; slot == 0 && column < width; column += tiles * THREADS) {
        store(args.hidden, token, CHOSEN * args.rows + column, silu(load(args.shared, token, column)) * load(args.shared, token, width + column));
    }
    await_copies<0>();
    sync_warp();
    _Pragma("unroll 1") for (int side = 0; side < sides; side++) {
        weights_of(side).multiply_into(results + side * rows, [&](int) { return input_of(side); });
    }
    __syncthreads();

    float factor = norm_factor(args.source, squares, 32 * groups);
    for (int row = thread_id(); row < rows; row += THREADS) {
        float value = silu(results[row] * factor) * results[rows + row] * factor;
        store(args.hidden, token, slot * args.rows + first_row + row, value);
    }
}

// Grid: tiles of output rows; tokens.
KERNEL(THREADS, 2) experts_down(ARGUMENTS(ExpertsDownArgs)) {
    __shared__ const u8* matrices[CHOSEN + 1];
    __shared__ float logits[CHOSEN], weights[CHOSEN + 1];
    start_next_kernel();
    Share share(args.rows, blockIdx.x, gridDim.x);
    int token = blockIdx.y, first_row = share.first, rows = share.count, parts = args.shared_weights ? 2 : 1;
    // Nothing has been awaited, so the logits are read past the first-level cache.
    int expert = min(thread_id(), args.experts - 1);
    const u8* own = args.addresses[expert];
    float logit = ((const volatile float*)args.logits)[token * args.experts + expert];
    if (thread_id() == 0) {
        matrices[CHOSEN] = args.shared_weights;
        weights[CHOSEN] = args.shared_gate ? sigmoid(((const volatile float*)args.shared_gate)[token]) : 1.0f;
    }
    int rank = rank_expert(logit, args.experts);
    if (rank < CHOSEN) matrices[rank] = own, logits[rank] = logit;
    __syncthreads();
    if (warp_id() == 0) {
        float weight = chosen_weight(logits);
        if (lane_id() < CHOSEN) weights[lane_id()] = weight;
    }

    // Part 0 is the routed experts, one after another, and part 1 the shared expert, which the last warps take.
    SharedCursor cursor;
    float* results = (float*)cursor.take(4 * (CHOSEN + 1) * rows);
    u8* rings[2] = {cursor.take_ring(in_place(args).shapes[0]), cursor.take_ring(in_place(args).shapes[1])};
    float inverse_rows = 1.0f / rows;
    auto slot_of = [=](int item) { return (int)((item + 0.5f) * inverse_rows); };
    auto weights_of = [&](int part) {
        u32 bytes = in_place(args).shapes[part].bytes;
        return stream_rows(part ? rings[1] : rings[0], in_place(args).shapes[part], (part ? 1 : CHOSEN) * rows, [=](int item) {
            return matrices[part * CHOSEN + slot_of(item)] + (u64)(u32)(first_row + item - slot_of(item) * rows) * bytes;
        }, part ? THREADS / 32 - min(divide_up(rows << args.shapes[1].lane_bits, 32), THREADS / 32) : 0);
    };
    // Where both parts take their inputs in the same form, one pass prepares them all.
    bool joined = args.shapes[0].plain == args.shapes[1].plain && is_interleaved(args.shapes[0].format) == is_interleaved(args.shapes[1].format);
    int routed_groups = CHOSEN * args.shapes[0].groups, first_groups = routed_groups + (joined ? args.shapes[1].groups : 0);
    u8* first_inputs = cursor.take(Activations::size(first_groups, args.shapes[0].plain));
    auto inputs_of = [&](int part) {
        return part && !joined ? Activations{cursor.next, args.shapes[1].groups} : Activations{first_inputs, first_groups};
    };
    _Pragma("unroll 1") for (int part = 0; part < parts; part++) weights_of(part).start();

    await_inputs();
    _Pragma("unroll 1") for (int part = 0; part < (joined ? 1 : parts); part++) {
        const float* hidden = (const float*)args.hidden.data + index_of(args.hidden, token, part * 32 * routed_groups);
        prepare_values(inputs_of(part), in_place(args).shapes[part], hidden);
    }
    await_copies<0>();
    __syncthreads();
    _Pragma("unroll 1") for (int part = 0; part < parts; part++) {
        weights_of(part).multiply_into(results + part * CHOSEN * rows, [&](int item) {
            return inputs_of(part).from_group(part ? (joined ? routed_groups : 0) : slot_of(item) * args.shapes[0].groups);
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
