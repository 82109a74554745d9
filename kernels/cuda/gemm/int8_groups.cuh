// Weights as signed bytes, and how their dot products with int8 activations become floats. No weight is rounded.
//
// A dot product starts at BIAS_BITS, which makes it the bits of the float BIAS + product. The multiply-add that applies
// a scale then also takes the bias off, so there is no conversion, which runs at a half to a quarter of its rate.

#pragma once

#include "common/common.cuh"
#include "common/formats.cuh"
#include "common/quantize.cuh"

// What the scales of a format's signed groups are for. FOR_A_RECORD is FOR_TWO_GROUPS where the activations' are too.
enum Scales { FOR_A_RECORD, FOR_TWO_GROUPS, FOR_A_GROUP, WITH_MINIMUM, FOR_HALF_GROUPS };

DEVICE constexpr Scales scales_of(int format) {
    if (format == Q2_0 || format == Q3_K) return FOR_TWO_GROUPS;
    if (format == Q4_1 || format == Q5_1 || format == Q4_K || format == Q5_K) return WITH_MINIMUM;
    return has_two_scales(format) ? FOR_HALF_GROUPS : FOR_A_GROUP;
}

// A group of one row: its scale, then its minimum or the scale of its second half.
struct RowScales {
    float first, second;
};

// Group `index` of a row of any quantized format but Q2_K, whose halves have a minimum each.
template <int FORMAT> DEVICE RowScales unpack_signed(u32 (&codes)[8], const u8* row, u32 index) {
    static_assert(FORMAT != Q2_K && !is_plain(FORMAT));
    if constexpr (FORMAT == Q2_0) {
        // Levels times 32 keep the rounding in `add_two_groups` far below the activations' own.
        const u8* block = row + index / 2 * block_bytes(Q2_0);
        set_q2_0_codes(codes, block, index % 2, 0x402000E0u);
        return {load_half(block) * (1.0f / 32), 0.0f};
    }
    Group group = unpack<FORMAT>(row, index);
    if constexpr (FORMAT == Q3_K) {
        // Negated, a code times its six-bit scale just fits a byte. With 128 added, no byte borrows from the next.
        const u8* block = row + index / 8 * block_bytes(Q3_K);
        UNROLL for (int i = 0; i < 8; i++) {
            int scale = q3_k_scale(block, index % 8, i / 4);
            codes[i] = (group.codes[i] * -scale + (128 + 4 * scale) * EACH_BYTE) ^ 128 * EACH_BYTE;
        }
        return {-load_half(block + 108), 0.0f};
    }
    constexpr u32 ZERO = FORMAT == Q4_0 ? 8 : FORMAT == Q5_0 ? 16 : FORMAT == Q6_K ? 32 : 0;
    UNROLL for (int i = 0; i < 8; i++) {
        codes[i] = ZERO ? (group.codes[i] + (128 - ZERO) * EACH_BYTE) ^ 128 * EACH_BYTE : group.codes[i];
    }
    return {group.scale[0], scales_of(FORMAT) == WITH_MINIMUM ? group.minimum[0] : group.scale[1]};
}

// What lane t of each four gives the matrix units of a block of Q2_0: of each group, values 8t + (3, 7, 1, 5) and
// 8t + (2, 6, 0, 4). One multiplication brings four of them to the top bits of the bytes, as in `every_fourth_q2_0`.
DEVICE void shuffled_q2_0(u32 (&codes)[4], const u8* block) {
    UNROLL for (int group = 0; group < 2; group++) {
        u32 eight = load_u16(block + 2 + 8 * group + lane_id() % 4 * 2);
        UNROLL for (int i = 0; i < 2; i++) codes[2 * group + i] = every_fourth_q2_0(eight * (0x100001 << 2 * i), 3);
    }
}

// A token's part of a `Record`, after its codes.
struct alignas(16) TokenScales {
    float scales[2], sums[2];

    DEVICE static TokenScales of(const Record& record) { return *(const TokenScales*)record.scales; }
};

// Adds group `group` of a record. `second` is the dot product of its second half, with FOR_HALF_GROUPS only.
template <Scales SCALES>
DEVICE float add_group(float sum, int first, int second, RowScales row, const TokenScales& token, int group) {
    float scale = token.scales[group];
    if constexpr (SCALES == FOR_HALF_GROUPS) {
        float half = fmaf(__uint_as_float(first), row.first, -BIAS * (row.first + row.second));
        return fmaf(fmaf(__uint_as_float(second), row.second, half), scale, sum);
    }
    if (SCALES == WITH_MINIMUM) sum = fmaf(-row.second, token.sums[group], sum);
    return fmaf(fmaf(__uint_as_float(first), scale, -BIAS * scale), row.first, sum);
}

// Adds both groups of a record, with FOR_TWO_GROUPS.
DEVICE float add_two_groups(float sum, int first, int second, RowScales row, const TokenScales& token) {
    float half = fmaf(__uint_as_float(first), token.scales[0], -BIAS * (token.scales[0] + token.scales[1]));
    return fmaf(fmaf(__uint_as_float(second), token.scales[1], half), row.first, sum);
}

// Adds a whole record, with FOR_A_RECORD.
DEVICE float add_record(float sum, int dot, RowScales row, const TokenScales& token) {
    return fmaf(fmaf(__uint_as_float(dot), token.scales[0], token.scales[1]), row.first, sum);
}
