// A decode step's experts in two kernels. Each picks the experts from the router's logits for itself, which lets the
// second fetch its weights while the first still runs. A token's hidden row is [CHOSEN, hidden], then the shared one's.

// Grid: tiles of hidden values; the chosen experts, then the shared one; tokens.
KERNEL(THREADS, 4) experts_gate_up(ARGUMENTS(ExpertsGateUpArgs)) {
    __shared__ float squares[THREADS / 32];
    int slot = blockIdx.y, token = blockIdx.z;
    bool routed = slot < CHOSEN;
    const GateUp& part = routed ? args.routed : args.shared;
    int first_row = blockIdx.x * part.tile_rows, rows = min(part.tile_rows, part.rows - first_row);

    await_inputs();
    start_next_kernel();  // only now, so that the next kernel finds the logits written
    if (rows <= 0) return;
    int expert = routed ? shuffle(choose_experts(args.logits + token * args.experts, args.experts).expert, slot) : 0;

    SharedCursor cursor;
    float* results = (float*)cursor.take(8 * part.tile_rows);
    u8* slabs[2] = {cursor.take(part.tile_rows * part.shapes[0].pitch), cursor.take(part.tile_rows * part.shapes[1].pitch)};
    const u8* first[2];
    UNROLL for (int side = 0; side < 2; side++) {
        const RowShape& shape = part.shapes[side];
        const u8* matrix = routed ? ((const u8* const*)part.weights[side])[expert] : part.weights[side];
        first[side] = matrix + (u64)first_row * shape.bytes;
        stage_rows(slabs[side], shape, rows, [&](int row) { return first[side] + row * shape.bytes; });
    }
    int groups = part.shapes[0].groups;
    Activations input = {cursor.take(Activations::size(groups, part.shapes[0].plain)), groups};
    bool two_inputs = part.shapes[0].plain != part.shapes[1].plain;
    Activations up_input = {two_inputs ? cursor.next : input.bytes, groups};
    _Pragma("unroll 1") for (int side = 0; side <= (int)two_inputs; side++) {
        prepare_input(side ? up_input : input, part.shapes[side].plain, args.source, token, 0, squares);
    }
    await_copies<0>();
    __syncthreads();
    _Pragma("unroll 1") for (int side = 0; side < 2; side++) {
        const RowShape& shape = part.shapes[side];
        multiply_rows<1>(results + side * part.tile_rows, side ? slabs[1] : slabs[0], shape, rows,
                         [&](int row) { return (side ? first[1] : first[0]) + row * shape.bytes; },
                         [&](int) { return side ? up_input : input; });
    }
    __syncthreads();

    float factor = norm_factor(args.source, squares, 32 * groups);
    for (int row = thread_id(); row < rows; row += THREADS) {
        float value = silu(results[row] * factor) * results[part.tile_rows + row] * factor;
        store(args.hidden, token, slot * args.routed.rows + first_row + row, value);
    }
}

// Grid: tiles of output rows; tokens. The slots go through shared memory `batch` at a time, the shared expert last.
KERNEL(THREADS, 2) experts_down(ARGUMENTS(ExpertsDownArgs)) {
    __shared__ const u8* matrices[CHOSEN + 1];
    __shared__ float weights[CHOSEN + 1];
    start_next_kernel();
    int token = blockIdx.y, first_row = blockIdx.x * args.tile_rows, rows = min(args.tile_rows, args.rows - first_row);
    bool has_shared = args.shared_weights != nullptr;
    if (warp_id() == 0) {
        Choice choice = choose_experts(args.logits + token * args.experts, args.experts);
        if (lane_id() < CHOSEN) matrices[lane_id()] = args.addresses[choice.expert], weights[lane_id()] = choice.weight;
        if (lane_id() == 0) matrices[CHOSEN] = args.shared_weights;
    }
    __syncthreads();

    const RowShape &routed = args.shapes[0], &shared = args.shapes[1];
    SharedCursor cursor;
    float* results = (float*)cursor.take(4 * (CHOSEN + 1) * args.tile_rows);
    u8* routed_inputs = cursor.take(Activations::size(args.batch * routed.groups, routed.plain));
    u8* routed_slab = cursor.take(args.batch * args.tile_rows * routed.pitch);
    u8* shared_inputs = cursor.take(Activations::size(shared.groups, shared.plain));
    u8* shared_slab = cursor.next;

    for (int first_slot = 0; first_slot < CHOSEN; first_slot += args.batch) {
        int slots = min(args.batch, CHOSEN - first_slot), parts = has_shared && first_slot == 0 ? 2 : 1;
        // Part 0 is the batch of routed experts, and part 1 the shared expert.
        auto first_of = [&](int part) { return part ? CHOSEN : first_slot; };
        auto count_of = [&](int part) { return part ? 1 : slots; };
        auto row_at = [&](int part, int item) {
            return matrices[first_of(part) + item / rows] + (u64)(first_row + item % rows) * args.shapes[part].bytes;
        };
        auto inputs_of = [&](int part) {
            return Activations{part ? shared_inputs : routed_inputs, count_of(part) * args.shapes[part].groups};
        };
        _Pragma("unroll 1") for (int part = 0; part < parts; part++) {
            stage_rows(part ? shared_slab : routed_slab, args.shapes[part], count_of(part) * rows,
                       [&](int item) { return row_at(part, item); });
        }
        await_inputs();
        _Pragma("unroll 1") for (int part = 0; part < parts; part++) {
            int first_column = first_of(part) * 32 * routed.groups;
            prepare(inputs_of(part), args.shapes[part].plain, [&](int column) { return load4(args.hidden, token, first_column + column); });
        }
        await_copies<0>();
        __syncthreads();
        _Pragma("unroll 1") for (int part = 0; part < parts; part++) {
            const RowShape& shape = args.shapes[part];
            multiply_rows<1>(results + first_of(part) * rows, part ? shared_slab : routed_slab, shape, count_of(part) * rows,
                             [&](int item) { return row_at(part, item); },
                             [&](int item) { return inputs_of(part).from_group(item / rows * shape.groups); });
        }
        __syncthreads();
    }

    for (int row = thread_id(); row < rows; row += THREADS) {
        float sum = 0.0f;
        for (int slot = 0; slot < CHOSEN; slot++) sum = fmaf(weights[slot], results[slot * rows + row], sum);
        if (has_shared) sum = fmaf(args.shared_gate ? sigmoid(args.shared_gate[token]) : 1.0f, results[CHOSEN * rows + row], sum);
        deliver(args.sink, token, first_row + row, sum);
    }
}
