// A gated delta net for a decode step, token by token. The block of a sequence's first row does all its rows.
// Eight lanes hold two rows of the state. Grid: value heads; rows.

KERNEL(4 * WIDTH, 1) delta_step(ARGUMENTS(DeltaArgs)) {
    constexpr int TURNS = WIDTH / 32;
    __shared__ float4 vectors[3][WIDTH / 4];  // query, key, value
    __shared__ float2 reads[WIDTH / 2];
    __shared__ Gates gates;
    start_next_kernel();
    int head = blockIdx.x, pair = thread_id() / 8, part = min(warp_id(), 2);
    StepRow step = args.steps[blockIdx.y];
    if (step.earlier > 0) return await_inputs();

    // The state is from an earlier step, so it can be fetched ahead.
    float4* stored = (float4*)state_of(args, step.sequence, head) + pair * WIDTH / 2 + thread_id() % 8;
    float4 state[2][TURNS];
    UNROLL for (int i = 0; i < 2 * TURNS; i++) state[i / TURNS][i % TURNS] = step.position ? stored[8 * i] : splat(0.0f);
    int source_head = part * args.key_heads + (part < 2 ? head % args.key_heads : head);
    Taps<TAPS> taps(args.filter, source_head * WIDTH + own_column());
    float4 norm_weight = load4(args.norm.weight, own_column());
    if (warp_id() == 3) prefetch(args.decay + head), prefetch(args.alpha_bias + head);
    for (int back = 1; warp_id() < 3 && back < TAPS; back++) {
        prefetch(ring_row(args.history, step.sequence, step.position - back * taps.dilation) + taps.channel);
    }
    await_inputs();

    for (int row = blockIdx.y;;) {
        float4 gate = load4(args.gate, row, head * WIDTH + own_column());
        if (warp_id() < 3) {
            float4 x = taps.activate(args.history, step, row);
            if (part < 2) x = unit_length(x);
            if (holds_values()) vectors[part][lane_id()] = x;
            // The ring is long enough that no block still reads this place.
            if (holds_values() && (part == 2 || head < args.key_heads)) {
                *(float4*)(ring_row(args.history, step.sequence, step.position) + taps.channel) = load4(args.history.rows, row, taps.channel);
            }
        } else if (thread_id() == 96) {
            gates = gates_of(args, row, head);
        }
        __syncthreads();
        float decay = fast_exp(gates.log_decay), read[2] = {};
        UNROLL for (int i = 0; i < 2; i++) {
            float known = 0.0f;
            UNROLL for (int turn = 0; turn < TURNS; turn++) known = dot(state[i][turn], vectors[1][8 * turn + thread_id() % 8], known);
            float change = gates.strength * (((const float*)vectors[2])[2 * pair + i] - decay * warp_sum(known, 8));
            UNROLL for (int turn = 0; turn < TURNS; turn++) {
                state[i][turn] = add_scaled(times(state[i][turn], decay), vectors[1][8 * turn + thread_id() % 8], change);
                read[i] = dot(state[i][turn], vectors[0][8 * turn + thread_id() % 8], read[i]);
            }
            read[i] = warp_sum(read[i], 8);
        }
        if (thread_id() % 8 == 0) reads[pair] = make_float2(read[0], read[1]);
        __syncthreads();
        if (warp_id() == 0) {
            float2 low = reads[own_column() / 2], high = reads[own_column() / 2 + 1];
            finish_head(args, row, head, make_float4(low.x, low.y, high.x, high.y), gate, norm_weight);
        }
        if (++row == args.rows || args.steps[row].earlier == 0) break;
        step = args.steps[row];
    }
    UNROLL for (int i = 0; i < 2 * TURNS; i++) stored[8 * i] = state[i / TURNS][i % TURNS];
}
