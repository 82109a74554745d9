// What the splits of a token's keys leave, and how one warp joins eight columns of a head from it.

#pragma once

#include "attention/heads.cuh"
#include "attention/softmax.cuh"
#include "common/common.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

template <int WIDTH, int KEYS> struct KeySplits {
    static constexpr int EIGHTS = WIDTH / 8;

    DEVICE static int keys_per_split(int keys, int splits) { return divide_up(divide_up(keys, splits), KEYS) * KEYS; }

    // Two columns of a split's result, and the binary logarithm of its weight.
    DEVICE static u64 partial(float log_weight, float first, float second) {
        return (u64)__float_as_uint(log_weight) << 32 | to_finite_halves(first, second);
    }

    // The partial results of eight columns of a head: [splits, 4].
    DEVICE static u64* partials_of(const AttentionArgs& args, int row, int head, int eight) {
        return args.partials + ((row * args.heads + head) * EIGHTS + eight) * args.splits * 4;
    }

    // Joins the splits' results for eight columns of a head. Four lanes take a split.
    DEVICE static void join_eight(const AttentionArgs& args, int row, int head, int eight) {
        constexpr int IN_FLIGHT = 9;
        int keys = visible_keys(args.selection, args.steps[row].position),
            words = 4 * divide_up(keys, keys_per_split(keys, args.splits));
        int column = 8 * eight + lane_id() % 4 * 2;
        u64* partials = partials_of(args, row, head, eight);
        await_inputs();

        float gates[2], sums[2] = {}, total = 0.0f, top = NO_SCORE;
        UNROLL for (int i = 0; i < 2; i++) {
            gates[i] = args.gates.data ? load(args.gates, row, (2 * head + 1) * WIDTH + column + i) : 0.0f;
        }
        NO_UNROLL for (int first = 0; first < words; first += 32 * IN_FLIGHT) {
            auto place = [&](int turn) { return first + 32 * turn + lane_id(); };
            u64 own[IN_FLIGHT];
            UNROLL for (int turn = 0; turn < IN_FLIGHT; turn++) {
                own[turn] = place(turn) < words ? partials[place(turn)] : partial(NO_SCORE, 0.0f, 0.0f);
            }

            float before = top;
            UNROLL for (u64 word : own) top = fmaxf(top, __uint_as_float(word >> 32));
            UNROLL for (int mask = 4; mask < 32; mask *= 2) top = fmaxf(top, shuffle_xor(top, mask));
            float fade = fast_exp2(before - top);
            total *= fade, sums[0] *= fade, sums[1] *= fade;
            UNROLL for (int turn = 0; turn < IN_FLIGHT; turn++) {
                float weight = fast_exp2(__uint_as_float(own[turn] >> 32) - top);
                total += weight;
                UNROLL for (int i = 0; i < 2; i++) sums[i] = fmaf(from_half(own[turn] >> 16 * i), weight, sums[i]);
            }
        }
        UNROLL for (int mask = 4; mask < 32; mask *= 2) {
            total += shuffle_xor(total, mask);
            UNROLL for (float& sum : sums) sum += shuffle_xor(sum, mask);
        }
        UNROLL for (int i = 0; i < 2; i++) {
            sums[i] *= fast_inverse(total) * (args.gates.data ? sigmoid(gates[i]) : 1.0f);
        }
        if (lane_id() < 4) store2(args.output, row, head * WIDTH + column, sums[0], sums[1]);
    }
};
