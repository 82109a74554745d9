// Turns groups of any format to f16, for a prompt's matmuls.

#pragma once

#include "common/common.cuh"
#include "common/formats.cuh"

DEVICE u32 halves_from_bf16(u32 pair) {
    return to_halves(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000u));
}

// The two low or high bytes as f16 values of 1024 + byte.
DEVICE u32 biased_bytes(u32 bytes, bool high) { return pick_bytes(bytes, in_register(0x64), high ? 0x4342 : 0x4140); }

// Sixteen columns of two rows at a time, from column `8 * eighth` of their groups, as `multiply_tiles` takes them.
template <class Groups> DEVICE void left_operands(u32 (&first)[4], u32 (&second)[4], const Groups& groups, int eighth) {
    UNROLL for (int row = 0; row < 2; row++) {
        u32 pairs[4];
        groups[row].eight(pairs, eighth);
        first[row] = pairs[0], first[2 + row] = pairs[1], second[row] = pairs[2], second[2 + row] = pairs[3];
    }
}

// A group that yields f16 pairs. Quantized ones stay as codes, and so take half the registers, until they are used.
template <int FORMAT, bool = has_signs(FORMAT)> struct HalfGroup {
    u32 words[is_plain(FORMAT) ? 16 : 8];
    u32 scale[2], offset[2];

    // Other codes are signed, and are kept with 128 added.
    static constexpr bool UNSIGNED = has_minimum(FORMAT);

    // Makes every value 0. Codes stay as they are, so they must have been set.
    DEVICE void clear() {
        UNROLL for (u32& word : words) word = is_plain(FORMAT) ? 0 : word;
        scale[0] = scale[1] = offset[0] = offset[1] = 0;
    }

    // With `remainder`, f32 values give what rounding them to f16 takes away.
    DEVICE void read(const u8* row, int index, bool remainder = false) {
        if constexpr (FORMAT == F16) {
            load_words<16>(words, row + 64 * index);
        } else if constexpr (FORMAT == BF16) {
            load_words<16>(words, row + 64 * index);
            UNROLL for (u32& word : words) word = halves_from_bf16(word);
        } else if constexpr (FORMAT == F32) {
            UNROLL for (int i = 0; i < 8; i++) {
                float4 values = ((const float4*)row)[8 * index + i];
                if (remainder) values = each(values, [](float value) { return value - round_to_half(value); });
                words[2 * i] = to_halves(values.x, values.y), words[2 * i + 1] = to_halves(values.z, values.w);
            }
        } else if constexpr (FORMAT == Q2_0) {
            const u8* block = row + index / 2 * block_bytes(Q2_0);
            u32 bits[2];
            load_words<2>(bits, block + 2 + index % 2 * 8);
            words[0] = bits[0], words[1] = bits[1], scale[0] = load_u16(block) * 0x10001u;
        } else {
            Group group = unpack_loosely<FORMAT>(row, index);
            if constexpr (has_levels(FORMAT)) look_up_levels<FORMAT>(group, 128 * EACH_BYTE);
            UNROLL for (int i = 0; i < 8; i++) {
                words[i] = UNSIGNED || has_levels(FORMAT) ? group.codes[i] : group.codes[i] ^ 128 * EACH_BYTE;
            }
            UNROLL for (int i = 0; i < 2; i++) {
                scale[i] = to_halves(group.scale[i], group.scale[i]);
                offset[i] = has_minimum(FORMAT) ? to_halves(-group.minimum[i], -group.minimum[i]) : 0;
            }
        }
    }

    // The values from `8 * eighth` on.
    DEVICE void eight(u32 (&pairs)[4], int eighth) const {
        UNROLL for (int i = 0; i < 4; i++) pairs[i] = pair(4 * eighth + i);
    }

private:
    DEVICE u32 pair(int index) const {
        if constexpr (is_plain(FORMAT)) {
            return words[index];
        } else if constexpr (FORMAT == Q2_0) {
            // Each code stays where it is in its byte, which makes it 1024 + code * 4^i.
            // Times 4^-i, less 1024 * 4^-i + 1.
            u32 both = pick_bytes(words[index / 8], 0, index / 2 % 4 * 0x1111);
            u32 biased = (both & (index % 2 ? 0x00C00030u : 0x000C0003u)) | in_register(0x64006400u);
            u32 codes = index % 2 ? halves_fma(biased, in_register(0x24002C00u), 0xCC40D410u)
                                  : halves_fma(biased, in_register(0x34003C00u), 0xDC04E401u);
            return halves_fma(codes, scale[0], 0);
        } else {
            // A byte under the high byte 0x64 is the f16 value 1024 + byte.
            u32 biased = has_levels(FORMAT)
                             ? pick_bytes(words[index % 8], in_register(0x64), index < 8 ? 0x4240 : 0x4341)
                             : biased_bytes(words[index / 2], index % 2);
            return halves_fma(halves_subtract(biased, UNSIGNED ? 0x64006400u : 0x64806480u), scale[index / 8],
                              offset[index / 8]);
        }
    }
};

// What a group of a format that `has_signs` needs beside its magnitudes.
template <int FORMAT> struct SignedGroup {
    Points<FORMAT> points;
    u32 scales;  // of the two halves

    DEVICE void read(const u8* row, u32 index) {
        points.read(row + index / 8 * block_bytes(FORMAT), index % 8);
        // `2 * nibble + 1` units, in the low bits of 1,024 units.
        constexpr u32 BIAS = (Points<FORMAT>::UNIT == 1.0f    ? 0x6400
                              : Points<FORMAT>::UNIT == 0.25f ? 0x5C00
                                                              : 0x5800) *
                             0x10001u;
        u32 doubled = has_two_scales(FORMAT) ? points.nibbles * 0x2002u & 0x001E001Eu : points.nibbles * 0x20002u;
        scales = halves_fma(halves_subtract(doubled + BIAS + 0x10001u, BIAS), twice(points.d, false), 0);
    }

    // Turns eight magnitudes into values.
    DEVICE void finish(u32 (&pairs)[4], int eighth) const {
        u32 scale = has_two_scales(FORMAT) ? twice(scales, eighth / 2) : scales;
        // Sixteen signs, and above them the same without the first, so that one shift brings a pair's to the top bits.
        u32 signs = pick_bytes(points.signs, points.signs >> 1, eighth < 2 ? 0x5410 : 0x7632);
        UNROLL for (int i = 0; i < 4; i++) {
            pairs[i] = halves_fma(pairs[i], scale, 0) ^ (signs << (15 - eighth % 2 * 8 - 2 * i) & 0x80008000u);
        }
    }
};

template <int FORMAT> struct HalfGroup<FORMAT, true> : SignedGroup<FORMAT> {
    Group magnitudes;

    DEVICE void clear() { this->scales = 0; }

    DEVICE void read(const u8* row, u32 index, bool = false) {
        SignedGroup<FORMAT>::read(row, index);
        set_magnitudes(magnitudes, this->points);
    }

    DEVICE void eight(u32 (&pairs)[4], int eighth) const {
        // The bias comes off before the scale: 1,024 times a scale of 64 is beyond f16.
        UNROLL for (int i = 0; i < 4; i++) {
            pairs[i] = halves_subtract(biased_bytes(magnitudes.codes[2 * eighth + i / 2], i % 2), 0x64006400u);
        }
        this->finish(pairs, eighth);
    }
};
