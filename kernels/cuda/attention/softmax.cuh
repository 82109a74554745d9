// What a warp of flash attention does around its two matmuls. Heads have WIDTH values. It has TILES tiles of 16
// queries, and KEYS keys at a time. Results lie as `multiply_tiles` leaves them: with g = lane / 4 and t = lane % 4,
// entries 0 and 1 are query g at columns 2t and 2t + 1 of eight, and entries 2 and 3 are query g + 8.

#pragma once

#include "common/common.cuh"

// The f16 values between rows in shared memory. The padding spreads the rows over the banks.
DEVICE constexpr int pitch_of(int width) { return width + 8; }

// A lane's part of a result of `16 * TILES` rows.
template <int TILES, int COLUMNS> using Fragments = float[TILES][COLUMNS / 8][4];

constexpr float NO_SCORE = -1e30f;

// Turns scores into weights, one tile of keys after another. A lane's query i is row `8 * i + lane / 4` of the warp's.
// Only its first OWN count.
template <int WIDTH, int TILES, int KEYS, bool SKIPS_SCALING, int OWN = 2 * TILES> struct Softmax {
    using Scores = Fragments<TILES, KEYS>;
    using Outputs = Fragments<TILES, WIDTH>;

    // Weights may reach two to this power before what they are relative to moves, so the outputs are seldom scaled.
    static constexpr float HEADROOM = SKIPS_SCALING ? 6.0f : 0.0f;
    float scale, largest[OWN], totals[OWN];

    DEVICE Softmax(float factor) : scale(factor * LOG2_E) {
        UNROLL for (int i = 0; i < OWN; i++) largest[i] = NO_SCORE, totals[i] = 0.0f;
    }

    DEVICE void weigh(Scores& scores, Outputs& outputs) {
        UNROLL for (int i = 0; i < OWN; i++) {
            auto score = [&](int entry) -> float& { return scores[i / 2][entry / 2][i % 2 * 2 + entry % 2]; };
            float top = MINUS_INFINITY;
            UNROLL for (int entry = 0; entry < KEYS / 4; entry++) top = fmaxf(top, score(entry));
            top = warp_max(top, 4) * scale;
            // Rounded down: beside a huge score, half a step too much would take every weight to 0.
            top = fmaf(fabsf(top), -0x1p-23f, top);
            top = top > largest[i] + HEADROOM ? top : largest[i];
            if (!SKIPS_SCALING || ballot(top != largest[i])) {
                float fade = fast_exp2(largest[i] - top);
                largest[i] = top, totals[i] *= fade;
                UNROLL for (int entry = 0; entry < WIDTH / 4; entry++) {
                    outputs[i / 2][entry / 2][i % 2 * 2 + entry % 2] *= fade;
                }
            }
            UNROLL for (int entry = 0; entry < KEYS / 4; entry++) {
                totals[i] += score(entry) = fast_exp2(at_most(fmaf(score(entry), scale, -top), HEADROOM + 1.0f));
            }
        }
    }
};

// Sixteen keys' weights, from key `16 * index` on, as the left operand.
template <int EIGHTS> DEVICE void pack_weights(u32 (&pairs)[4], const float (&scores)[EIGHTS][4], int index) {
    UNROLL for (int i = 0; i < 4; i++) {
        pairs[i] = to_halves(scores[2 * index + i / 2][i % 2 * 2], scores[2 * index + i / 2][i % 2 * 2 + 1]);
    }
}

#if MATRIX_UNITS
// Adds the values from key `16 * index` on. Lanes l and l + 16 give the row of key l.
template <int WIDTH, int TILES, int KEYS>
DEVICE void add_sixteen_values(Fragments<TILES, WIDTH>& outputs, const Fragments<TILES, KEYS>& weights, int index,
                               const u16* row) {
    u32 a[TILES][4];
    UNROLL for (int tile = 0; tile < TILES; tile++) pack_weights(a[tile], weights[tile], index);
    UNROLL for (int eight = 0; eight < WIDTH / 8; eight += 2) {
        u32 b[4];
        load_tiles<true>(b, row + 8 * eight + lane_id() / 16 * 8);
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            multiply_tiles(outputs[tile][eight], a[tile], b[0], b[1]);
            multiply_tiles(outputs[tile][eight + 1], a[tile], b[2], b[3]);
        }
    }
}
#endif
