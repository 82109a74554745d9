// Activations as int8, with a scale for each group of 32 values.

#pragma once

#include "common/common.cuh"

// 1.5 * 2^23, and its bits. Between an integer below 2^22 and this float, a sum of floats is a sum of bits.
constexpr float BIAS = 12582912.0f;
constexpr int BIAS_BITS = 0x4B400000;

// The scale of a group that LANES neighbours hold.
template <int LANES> struct Quantizer {
    float scale, inverse;

    template <int FOURS> DEVICE explicit Quantizer(const float4 (&x)[FOURS]) {
        float largest = largest_magnitude(x[0]);
        UNROLL for (int i = 1; i < FOURS; i++) largest = larger_magnitude(largest, largest_magnitude(x[i]));
        UNROLL for (int mask = LANES / 2; mask; mask >>= 1) {
            largest = larger_magnitude(largest, shuffle_xor(largest, mask));
        }
        scale = largest * (1.0f / 127);
        inverse = largest > 1e-30f ? 127.0f * fast_inverse(largest) : 0.0f;
    }

    // Takes the best of eight scales that are 1/256 apart, which leaves a tenth less squared error. In units of 1/256,
    // a value's rounding error is its low byte, and each next scale takes its high byte off that.
    template <int FOURS> DEVICE void refine(const float4 (&x)[FOURS]) {
        constexpr float WIDEST = 127.49f / 127;
        u32 errors[FOURS], steps[FOURS], best = ~0u;
        UNROLL for (int i = 0; i < FOURS; i++) {
            auto fixed = [&](float value) { return __float_as_uint(fmaf(value, 256 * WIDEST * inverse, BIAS)); };
            u32 first = pick_bytes(fixed(x[i].x), fixed(x[i].y), 0x5140);
            u32 second = pick_bytes(fixed(x[i].z), fixed(x[i].w), 0x5140);
            errors[i] = pick_bytes(first, second, 0x5410), steps[i] = pick_bytes(first, second, 0x7632);
        }
        UNROLL for (u32 choice = 0; choice < 8; choice++) {
            int squares = 0;
            // A borrow from the next byte is too small to matter.
            UNROLL for (int i = 0; i < FOURS; i++) squares = dot4(errors[i], errors[i], squares), errors[i] -= steps[i];
            best = min(best, warp_sum(squares, LANES) * (128 + choice) * 8 + choice);
        }
        float factor = WIDEST - WIDEST / 256 * (best % 8);
        inverse *= factor, scale *= fast_inverse(factor);
    }

    // Of 22 bits, so that its product with BIAS is exact.
    DEVICE float short_scale() const { return __uint_as_float(__float_as_uint(scale) & ~3u); }

    DEVICE u32 codes(float4 x) const {
        auto code = [&](float value) { return __float_as_uint(fmaf(value, inverse, BIAS)); };
        return pick_bytes(pick_bytes(code(x.x), code(x.y), 0x40), pick_bytes(code(x.z), code(x.w), 0x40), 0x5410);
    }
};

// Two groups of a prompt's row. Five pieces of 16 bytes, so that a tile of them spreads over shared memory's banks.
struct alignas(16) Record {
    u32 codes[2][8];
    float scales[2];
    float sums[2];  // of each group's rounded values
};

// For a whole warp, whose lanes hold adjacent runs of `4 * FOURS` values. This lane's begins at `column` of the
// record's row. With WHOLE, both groups have one scale, and `scales[1]` is it times -BIAS. `shuffled` is the order in
// which `shuffled_q2_0` gives weights, and needs runs of sixteen.
template <int FOURS, bool WHOLE = false>
DEVICE void store_codes(Record& record, u32 column, bool wanted, const float4 (&x)[FOURS], bool shuffled = false) {
    Quantizer<(WHOLE ? 16 : 8) / FOURS> quantizer(x);
    // With fewer values in a lane, its shuffles would cost more than the rest of the pass.
    if (FOURS == 4) quantizer.refine(x);
    struct alignas(4 * FOURS) Codes {
        u32 words[FOURS];
    } codes;
    int sum = 0;
    UNROLL for (int i = 0; i < FOURS; i++) sum = dot4(codes.words[i] = quantizer.codes(x[i]), EACH_BYTE, sum);
    sum = warp_sum(sum, 8 / FOURS);
    if (!wanted) return;
    column %= 64;
    if (shuffled) {
        UNROLL for (int i = 0; i < FOURS; i++) {
            u32 word = pick_bytes(codes.words[i / 2 * 2], codes.words[i | (FOURS > 1)], i % 2 ? 0x4062 : 0x5173);
            record.codes[column / 32][i % 2 * 4 + column % 32 / 8 + i / 2] = word;
        }
    } else *(Codes*)((u8*)record.codes + column) = codes;
    if (column % 32) return;
    float scale = quantizer.short_scale();
    record.scales[column / 32] = WHOLE && column ? -BIAS * scale : scale, record.sums[column / 32] = scale * sum;
}
