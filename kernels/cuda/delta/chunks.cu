// A gated delta net for a prompt, in spans of 16 tokens.
//
// With S the state before a span, G the running sum of log decays in it and E(i, j) = exp(G_i - G_j):
//   changes D = T (V - exp(G) K S), where T = (I + A)^-1 diag(strength) and A_ij = strength_i E(i, j) k_i . k_j, j < i
//   reads   O = exp(G) Q S + P D,   where P_ij = E(i, j) q_i . k_j, j <= i
//   then    S = exp(G_15) S + K^T (E(15, .) D)
// T and P need no state, so they are made for all spans at once, and only small matmuls are left for delta/scan.cuh
// to run in order.

#include "common/common.cuh"
#include "common/convolution.cuh"
#include "common/history.cuh"
#include "common/rows.cuh"
#include "common/software_tiles.cuh"
#include "delta/head.cuh"
#include "generated/arguments.cuh"

// WIDTH: the values in a head.
// TAPS: the length of the convolution's filter.
template <int WIDTH, int TAPS> struct Kernels {
    using Head = DeltaHead<WIDTH>;

    static constexpr LaunchBounds delta_convolve_bounds = {256, 2};

    // Convolves, and brings queries and keys to unit length.
    // Grid: spans; heads of all three kinds in eights, a warp each.
    DEVICE static void delta_convolve(const DeltaArgs& args) {
        begin_kernel();
        int head = blockIdx.y * 8 + warp_id();
        if (head >= 2 * args.key_heads + args.value_heads) return;
        Taps<TAPS> taps(args.filter, head * WIDTH + Head::own_column());
        StepRow first = args.steps[0];
        constexpr int BATCH = 8;
        int first_row = blockIdx.x * SPAN;
        float4 window[TAPS - 1 + BATCH];
        UNROLL for (int back = 1; back < TAPS; back++) {
            window[TAPS - 1 - back] =
                recall(args.history, StepRow{0, first.sequence, first.position + first_row, first_row}, first_row, back,
                       taps.channel);
        }
        NO_UNROLL for (int row = first_row; row < min(first_row + SPAN, args.rows); row += BATCH) {
            UNROLL for (int i = 0; i < BATCH; i++) {
                window[TAPS - 1 + i] = load4(args.history.rows, min(row + i, args.rows - 1), taps.channel);
            }
            UNROLL for (int i = 0; i < BATCH; i++) {
                float4 x = taps.activate([&](int back) { return window[TAPS - 1 + i - back]; });
                if (head < 2 * args.key_heads) x = Head::unit_length(x);
                if (Head::holds_values() && row + i < args.rows) store4(args.mixed, row + i, taps.channel, x);
            }
            UNROLL for (int i = 0; i < TAPS - 1; i++) window[i] = window[BATCH + i];
        }
    }

    static constexpr LaunchBounds delta_solve_bounds = {128, 4};

    // Makes T, P and G. Grid: spans; key heads in fours, a warp each.
    DEVICE static void delta_solve(const DeltaArgs& args) {
        __shared__ float lower[4][SPAN][SPAN];
        begin_kernel();
        int key_head = blockIdx.y * 4 + warp_id(), first_row = blockIdx.x * SPAN, g = lane_id() / 4, t = lane_id() % 4;
        if (key_head >= args.key_heads) return;

        float key_dots[2][4] = {}, query_dots[2][4] = {};
        UNROLL for (int column = 0; column < WIDTH; column += 32) {
            uint4 q[2], k[2];
            UNROLL for (int i = 0; i < 2; i++) {
                const u16* at = (const u16*)args.mixed.data +
                                index_of(args.mixed, min(first_row + 8 * i + g, args.rows - 1), column + 8 * t);
                q[i] = *(const uint4*)(at + key_head * WIDTH),
                k[i] = *(const uint4*)(at + (args.key_heads + key_head) * WIDTH);
            }
            UNROLL for (int i = 0; i < 2; i++) {
                multiply_tiles(key_dots[i], {k[0].x, k[1].x, k[0].y, k[1].y}, k[i].x, k[i].y);
                multiply_tiles(key_dots[i], {k[0].z, k[1].z, k[0].w, k[1].w}, k[i].z, k[i].w);
                multiply_tiles(query_dots[i], {q[0].x, q[1].x, q[0].y, q[1].y}, k[i].x, k[i].y);
                multiply_tiles(query_dots[i], {q[0].z, q[1].z, q[0].w, q[1].w}, k[i].z, k[i].w);
            }
        }

        for (int head = key_head; head < args.value_heads; head += args.key_heads) {
            DeltaSpan& span = args.spans[(u64)blockIdx.x * args.value_heads + head];
            // Tokens beyond the prompt neither decay nor change the state. Below e^-30 a decay is as good as 0.
            Gates gates = {0.0f, 0.0f};
            if (lane_id() < SPAN && first_row + lane_id() < args.rows) {
                gates = gates_of(args, first_row + lane_id(), head);
            }
            float running = warp_prefix_sum(at_least(gates.log_decay, -30.0f));
            if (lane_id() < SPAN) span.log_decays[lane_id()] = running;
            sync_warp();
            UNROLL for (int entry = 0; entry < 8; entry++) {
                int i = entry % 4 / 2 * 8 + g, j = entry / 4 * 8 + 2 * t + entry % 2;
                float fade = fast_exp(fminf(shuffle(running, i) - shuffle(running, j), 0.0f));
                lower[warp_id()][i][j] = shuffle(gates.strength, i) * fade * key_dots[entry / 4][entry % 4];
                span.reads[SPAN * i + j] = to_finite_half(j <= i ? fade * query_dots[entry / 4][entry % 4] : 0.0f);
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

    static constexpr LaunchBounds delta_finish_bounds = {256, 4};

    // Grid: rows; value heads in 32s, four to a warp.
    DEVICE static void delta_finish(const DeltaArgs& args) {
        begin_kernel();
        int row = blockIdx.x, first_head = 32 * blockIdx.y + 4 * warp_id();
        if (first_head >= args.value_heads) return;
        uint4 pairs[4];
        float4 gates[4], norm_weight = load4(args.norm.weight, Head::own_column());
        UNROLL for (int i = 0; i < 4; i++) {
            int column = min(first_head + i, args.value_heads - 1) * WIDTH + Head::own_column();
            pairs[i] =
                *(const uint4*)(args.reads + (u64)row * args.value_heads * (WIDTH / 2) + column / 16 * 8 + column % 8);
            gates[i] = load4(args.gate, row, column);
        }
        UNROLL for (int i = 0; i < 4; i++) {
            u32 own = Head::own_column() % 16 < 8 ? 0x5410 : 0x7632;
            float4 read = from_halves(
                make_uint2(pick_bytes(pairs[i].x, pairs[i].y, own), pick_bytes(pairs[i].z, pairs[i].w, own)));
            if (first_head + i < args.value_heads) {
                Head::finish_head(args, row, first_head + i, read, gates[i], norm_weight);
            }
        }
    }
};
