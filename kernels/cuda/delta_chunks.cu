// A gated delta net for a prompt, in spans of 16 tokens.
//
// With S the state before a span, G the running sum of log decays in it and E(i, j) = exp(G_i - G_j):
//   changes D = T (V - exp(G) K S), where T = (I + A)^-1 diag(strength) and A_ij = strength_i E(i, j) k_i . k_j, j < i
//   reads   O = exp(G) Q S + P D,   where P_ij = E(i, j) q_i . k_j, j <= i
//   then    S = exp(G_15) S + K^T (E(15, .) D)
// T and P need no state, so they are made for all spans at once, and only small products are left to run in order.
// Constants: WIDTH, TAPS, and WARPS, each of which has 16 value indices of a head.

constexpr int SPAN = 16;

// Convolves, and brings queries and keys to unit length. Grid: spans; heads of all three kinds in eights, a warp each.
KERNEL(256, 2) delta_convolve(ARGUMENTS(DeltaArgs)) {
    begin_kernel();
    int head = blockIdx.y * 8 + warp_id();
    if (head >= 2 * args.key_heads + args.value_heads) return;
    Taps<TAPS> taps(args.filter, head * WIDTH + own_column());
    StepRow first = args.steps[0];
    constexpr int BATCH = 8;
    int first_row = blockIdx.x * SPAN;
    float4 window[TAPS - 1 + BATCH];
    UNROLL for (int back = 1; back < TAPS; back++) {
        window[TAPS - 1 - back] = recall(args.history, StepRow{0, first.sequence, first.position + first_row, first_row}, first_row, back, taps.channel);
    }
    _Pragma("unroll 1") for (int row = first_row; row < min(first_row + SPAN, args.rows); row += BATCH) {
        UNROLL for (int i = 0; i < BATCH; i++) window[TAPS - 1 + i] = load4(args.history.rows, min(row + i, args.rows - 1), taps.channel);
        UNROLL for (int i = 0; i < BATCH; i++) {
            float4 x = taps.activate([&](int back) { return window[TAPS - 1 + i - back]; });
            if (head < 2 * args.key_heads) x = unit_length(x);
            if (holds_values() && row + i < args.rows) store4(args.mixed, row + i, taps.channel, x);
        }
        UNROLL for (int i = 0; i < TAPS - 1; i++) window[i] = window[BATCH + i];
    }
}

// Makes T, P and G. Grid: spans; key heads in fours, a warp each.
KERNEL(128, 4) delta_solve(ARGUMENTS(DeltaArgs)) {
    __shared__ float lower[4][SPAN][SPAN];
    begin_kernel();
    int key_head = blockIdx.y * 4 + warp_id(), first_row = blockIdx.x * SPAN, g = lane_id() / 4, t = lane_id() % 4;
    if (key_head >= args.key_heads) return;

    float key_products[2][4] = {}, query_products[2][4] = {};
    UNROLL for (int column = 0; column < WIDTH; column += 32) {
        uint4 q[2], k[2];
        UNROLL for (int i = 0; i < 2; i++) {
            const u16* at = (const u16*)args.mixed.data + index_of(args.mixed, min(first_row + 8 * i + g, args.rows - 1), column + 8 * t);
            q[i] = *(const uint4*)(at + key_head * WIDTH), k[i] = *(const uint4*)(at + (args.key_heads + key_head) * WIDTH);
        }
        UNROLL for (int i = 0; i < 2; i++) {
            multiply_tiles(key_products[i], {k[0].x, k[1].x, k[0].y, k[1].y}, k[i].x, k[i].y);
            multiply_tiles(key_products[i], {k[0].z, k[1].z, k[0].w, k[1].w}, k[i].z, k[i].w);
            multiply_tiles(query_products[i], {q[0].x, q[1].x, q[0].y, q[1].y}, k[i].x, k[i].y);
            multiply_tiles(query_products[i], {q[0].z, q[1].z, q[0].w, q[1].w}, k[i].z, k[i].w);
        }
    }

    for (int head = key_head; head < args.value_heads; head += args.key_heads) {
        DeltaSpan& span = args.spans[(u64)blockIdx.x * args.value_heads + head];
        // Tokens beyond the prompt neither decay nor change the state. Below e^-30 a decay is as good as 0.
        Gates gates = {0.0f, 0.0f};
        if (lane_id() < SPAN && first_row + lane_id() < args.rows) gates = gates_of(args, first_row + lane_id(), head);
        float running = warp_prefix_sum(fmaxf(gates.log_decay, -30.0f));
        if (lane_id() < SPAN) span.log_decays[lane_id()] = running;
        sync_warp();
        UNROLL for (int entry = 0; entry < 8; entry++) {
            int i = entry % 4 / 2 * 8 + g, j = entry / 4 * 8 + 2 * t + entry % 2;
            float fade = fast_exp(fminf(shuffle(running, i) - shuffle(running, j), 0.0f));
            lower[warp_id()][i][j] = shuffle(gates.strength, i) * fade * key_products[entry / 4][entry % 4];
            span.reads[SPAN * i + j] = to_finite_half(j <= i ? fade * query_products[entry / 4][entry % 4] : 0.0f);
        }
        sync_warp();
        if (lane_id() >= SPAN) continue;
        float solved[SPAN];
        UNROLL for (int i = 0; i < SPAN; i++) {
            solved[i] = i == lane_id() ? gates.strength : 0.0f;
            UNROLL for (int j = 0; j < i; j++) solved[i] = fmaf(-lower[warp_id()][i][j], solved[j], solved[i]);
            span.changes[SPAN * i + lane_id()] = to_finite_half(solved[i]);
        }
    }
}

constexpr int PITCH = WIDTH + 8, VALUE_PITCH = 16 * WARPS + 8, STAGES = 4;

struct Stage {
    u16 queries[SPAN * PITCH], keys[SPAN * PITCH], values[SPAN * VALUE_PITCH];
    DeltaSpan span;
};

DEVICE void stage_span(Stage& stage, const DeltaArgs& args, int span, int head, int key_head, int first_value) {
    constexpr int LANES = 32 * WARPS / SPAN, SPAN_PIECES = sizeof(DeltaSpan) / 16;
    int token = threadIdx.x / LANES, column = threadIdx.x % LANES * 8;
    if (span * SPAN < args.rows) {
        const u16* row = (const u16*)args.mixed.data + index_of(args.mixed, min(span * SPAN + token, args.rows - 1), column);
        UNROLL for (int at = 0; at < WIDTH; at += 8 * LANES) {
            copy16(stage.queries + token * PITCH + column + at, row + key_head * WIDTH + at);
            copy16(stage.keys + token * PITCH + column + at, row + (args.key_heads + key_head) * WIDTH + at);
        }
        copy16(stage.values + token * VALUE_PITCH + column, row + (2 * args.key_heads + head) * WIDTH + first_value);
        const uint4* solved = (const uint4*)(args.spans + (u64)span * args.value_heads + head) + thread_id();
        UNROLL for (int piece = 0; piece < SPAN_PIECES; piece += 32 * WARPS) {
            if (piece + thread_id() < SPAN_PIECES) copy16((uint4*)&stage.span + thread_id() + piece, solved + piece);
        }
    }
    commit_copies();
}

// Two tiles of sums, [16, 16] in all, as a left operand.
DEVICE void pack_sums(u32 (&a)[4], const float (&left)[4], const float (&right)[4]) {
    a[0] = to_finite_halves(left[0], left[1]), a[1] = to_finite_halves(left[2], left[3]);
    a[2] = to_finite_halves(right[0], right[1]), a[3] = to_finite_halves(right[2], right[3]);
}

// sums[16, 16] += a[16, 16] . rows[16, 16]^T
DEVICE void multiply_by_rows(float (&sums)[2][4], const u32 (&a)[4], const u16* rows, int pitch) {
    u32 b[4];
    load_tiles<false>(b, rows + (lane_id() / 16 * 8 + lane_id() % 8) * pitch + lane_id() / 8 % 2 * 8);
    multiply_tiles(sums[0], a, b[0], b[1]);
    multiply_tiles(sums[1], a, b[2], b[3]);
}

// Runs the spans in order. Everything is transposed, [value index, token or key index], so that each result can be the
// next product's left operand without leaving its registers. Grid: runs of value indices; value heads.
KERNEL(32 * WARPS, 1) delta_scan(ARGUMENTS(DeltaArgs)) {
    await_inputs();
    Stage* stages = (Stage*)shared_memory();
    int head = blockIdx.y, first_value = blockIdx.x * 16 * WARPS, g = lane_id() / 4, t = lane_id() % 4;
    int value = first_value + 16 * warp_id() + g, key_head = head % args.key_heads;
    StepRow first = args.steps[0];
    UNROLL for (int span = 0; span < STAGES - 1; span++) stage_span(stages[span], args, span, head, key_head, first_value);

    float* stored = state_of(args, first.sequence, head) + value * WIDTH + 2 * t;
    float state[WIDTH / 8][4];
    UNROLL for (int i = 0; i < WIDTH / 2; i++) state[i / 4][i % 4] = first.position ? stored[i % 4 / 2 * 8 * WIDTH + i / 4 * 8 + i % 2] : 0.0f;

    _Pragma("unroll 1") for (int span = 0; span * SPAN < args.rows; span++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        stage_span(stages[(span + STAGES - 1) % STAGES], args, span + STAGES - 1, head, key_head, first_value);
        const Stage& stage = stages[span % STAGES];

        float known[2][4] = {}, reads[2][4] = {}, changes[2][4] = {};
        u32 a[4], values[4];
        UNROLL for (int index = 0; index < WIDTH / 16; index++) {
            pack_sums(a, state[2 * index], state[2 * index + 1]);
            multiply_by_rows(known, a, stage.keys + 16 * index, PITCH);
            multiply_by_rows(reads, a, stage.queries + 16 * index, PITCH);
        }
        load_tiles<true>(values, stage.values + (lane_id() / 16 * 8 + lane_id() % 8) * VALUE_PITCH + 16 * warp_id() + lane_id() / 8 % 2 * 8);
        float last = stage.span.log_decays[SPAN - 1], decay = fast_exp(last), remaining[4];
        UNROLL for (int entry = 0; entry < 8; entry++) {
            float running = stage.span.log_decays[entry / 4 * 8 + 2 * t + entry % 2], fade = fast_exp(running);
            remaining[entry / 4 * 2 + entry % 2] = fast_exp(last - running);
            known[entry / 4][entry % 4] = fmaf(-fade, known[entry / 4][entry % 4], from_half(values[entry / 2] >> entry % 2 * 16));
            reads[entry / 4][entry % 4] *= fade;
        }
        pack_sums(a, known[0], known[1]);
        multiply_by_rows(changes, a, stage.span.changes, SPAN);
        pack_sums(a, changes[0], changes[1]);
        multiply_by_rows(reads, a, stage.span.reads, SPAN);

        UNROLL for (int entry = 0; entry < 8; entry++) changes[entry / 4][entry % 4] *= remaining[entry / 4 * 2 + entry % 2];
        pack_sums(a, changes[0], changes[1]);
        UNROLL for (int index = 0; index < WIDTH / 16; index++) {
            u32 b[4];
            load_tiles<true>(b, stage.keys + lane_id() % 16 * PITCH + 16 * index + lane_id() / 16 * 8);
            UNROLL for (int entry = 0; entry < 8; entry++) state[2 * index + entry / 4][entry % 4] *= decay;
            multiply_tiles(state[2 * index], a, b[0], b[1]);
            multiply_tiles(state[2 * index + 1], a, b[2], b[3]);
        }
        // The buffer has whole spans.
        UNROLL for (int i = 0; i < 4; i++) {
            float* to = args.reads + head * WIDTH + value + (u64)(u32)(span * SPAN + i / 2 * 8 + 2 * t + i % 2) * (u32)(args.value_heads * WIDTH);
            to[0] = reads[i / 2][i % 2], to[8] = reads[i / 2][2 + i % 2];
        }
    }
    start_next_kernel();
    UNROLL for (int i = 0; i < WIDTH / 2; i++) stored[i % 4 / 2 * 8 * WIDTH + i / 4 * 8 + i % 2] = state[i / 4][i % 4];
}

// Grid: rows; value heads in 32s, four to a warp.
KERNEL(256, 4) delta_finish(ARGUMENTS(DeltaArgs)) {
    begin_kernel();
    int row = blockIdx.x, first_head = 32 * blockIdx.y + 4 * warp_id();
    if (first_head >= args.value_heads) return;
    float4 reads[4], gates[4], norm_weight = load4(args.norm.weight, own_column());
    UNROLL for (int i = 0; i < 4; i++) {
        int column = min(first_head + i, args.value_heads - 1) * WIDTH + own_column();
        reads[i] = load4(args.reads + (u64)row * args.value_heads * WIDTH, column), gates[i] = load4(args.gate, row, column);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        if (first_head + i < args.value_heads) finish_head(args, row, first_head + i, reads[i], gates[i], norm_weight);
    }
}
