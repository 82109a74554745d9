// Unpacks any quantized format in groups of 32 values. The block layouts and tables are ggml's.
//
// The launcher generates `enum Format`, `block_values`, `block_bytes` `grid_words`, and `GRIDS`, the formats'
// grids one after another as compile/grids.rs packs them.

// Value i is `scale[i / 16] * code i - minimum[i / 16]`. Codes are signed bytes, four to a word, in order.
struct Group {
    u32 codes[8];
    float scale[2];
    float minimum[2];
    u32 signs;  // only from `unpack_loosely`
};

DEVICE constexpr bool is_plain(int format) { return block_values(format) == 1; }
DEVICE constexpr int bytes_of(int format, int values) { return values / block_values(format) * block_bytes(format); }

// Such a format's codes are never negative; the others have no minimum.
DEVICE constexpr bool has_minimum(int format) {
    return format == Q4_0 || format == Q4_1 || format == Q5_0 || format == Q5_1 || format == Q2_K || format == Q3_K ||
           format == Q4_K || format == Q5_K || format == Q6_K;
}

DEVICE constexpr bool has_two_scales(int format) {
    return format == Q2_K || format == Q3_K || format == Q6_K || format == IQ2_XS || format == IQ2_S || format == IQ1_M;
}

DEVICE constexpr bool has_signs(int format) { return grid_words(format) && format != IQ1_S && format != IQ1_M; }
DEVICE constexpr bool has_levels(int format) { return format == IQ4_NL || format == IQ4_XS || format == MXFP4; }

constexpr u32 EACH_BYTE = 0x01010101u;

DEVICE u32 load_u16(const u8* at) { return *(const u16*)at; }
DEVICE float load_half(const u8* at) { return from_half(load_u16(at)); }

// `ALIGNMENT` is what `at` is known to have. Below 4, up to four bytes beyond the words are touched, and the words can
// begin `bits` (less than 8) further on at no cost.
template <int ALIGNMENT, int COUNT> DEVICE void load_words(u32 (&words)[COUNT], const u8* at, int bits = 0) {
    if constexpr (ALIGNMENT >= 16 && COUNT % 4 == 0) {
        UNROLL for (int i = 0; i < COUNT; i += 4) {
            uint4 four = *(const uint4*)(at + 4 * i);
            words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
        }
    } else if constexpr (ALIGNMENT >= 4) {
        UNROLL for (int i = 0; i < COUNT; i++) words[i] = ((const u32*)at)[i];
    } else {
        u32 skew = (u32)(u64)at & 3;
        const u32* aligned = (const u32*)(at - skew);
        UNROLL for (int i = 0; i < COUNT; i++) words[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * skew + bits);
    }
}

// Lookups in global memory would take a turn of the cache for each line that they touch.
template <int FORMAT> DEVICE u32* grid() {
    __shared__ u32 words[grid_words(FORMAT)];
    return words;
}

DEVICE constexpr int grid_start(int format) { return format ? grid_start(format - 1) + grid_words(format - 1) : 0; }

// The whole block does this, and meets a barrier, before it unpacks a format.
template <int FORMAT> DEVICE void stage_grid() {
    if constexpr (grid_words(FORMAT) > 0) {
        constexpr int START = grid_start(FORMAT);
        for (int word = thread_id(); word < grid_words(FORMAT); word += blockDim.x) grid<FORMAT>()[word] = GRIDS[START + word];
    }
}

// Bit i of the low nibble becomes bit 0 of byte i.
DEVICE u32 spread_bits(u32 bits) { return (bits & 15) * 0x00204081u & EACH_BYTE; }

// Negates the bytes whose bit is set in the low nibble. No byte is 0, so nothing carries.
DEVICE u32 with_signs(u32 magnitudes, u32 signs) {
    u32 negative = spread_bits(signs);
    return (magnitudes ^ negative * 255) + negative;
}

// Four runs of seven bits become a byte each.
DEVICE u32 spread_sevens(u32 bits) {
    u32 pairs = (bits & 0x3FFF) | (bits << 2 & 0x3FFF0000u);
    return pairs + (pairs & 0x3F803F80u);
}

// Each byte has seven stored signs, and gets an eighth that makes its count of negatives even.
DEVICE u32 complete_signs(u32 sevens) {
    u32 parity = sevens ^ sevens << 4;
    parity ^= parity << 2;
    return sevens | ((parity ^ parity << 1) & 128 * EACH_BYTE);
}

// Byte i of `low`, under byte i of `high`.
DEVICE u32 join_bytes(u32 low, u32 high, int i) {
    u32 two = pick_bytes(low, high, i < 2 ? 0x5140 : 0x7362);
    return i % 2 ? two >> 16 : two & 0xFFFF;
}

// The eight values of a point, each one of the three low bytes of `levels`.
template <int FORMAT> DEVICE void set_eight(Group& group, int eighth, u32 point, u32 levels) {
    u32 numbers = ((const u16*)grid<FORMAT>())[point];
    UNROLL for (int i = 0; i < 2; i++) group.codes[2 * eighth + i] = pick_bytes(levels, 0, numbers >> 2 * i & 0x3333);
}

// -1, 0 and 1, shifted by an eighth up or down, in units of an eighth.
DEVICE u32 iq1_levels(bool down) { return down ? 0x07FFF7u : 0x0901F9u; }
DEVICE u32 iq2_levels() { return in_register(0x2B1908u); }

// Sixteen bytes whose low nibbles are values 0 to 15, and whose high nibbles are the rest.
template <int ALIGNMENT> DEVICE void set_nibbles(Group& group, const u8* at) {
    u32 words[4];
    load_words<ALIGNMENT>(words, at);
    UNROLL for (int i = 0; i < 4; i++) {
        group.codes[i] = words[i] & 15 * EACH_BYTE;
        group.codes[i + 4] = words[i] >> 4 & 15 * EACH_BYTE;
    }
}

// The same layout, with each nibble an index into sixteen bytes of `levels`. The codes keep the nibbles' order.
template <int ALIGNMENT> DEVICE void set_levels(Group& group, const u8* at, uint4 levels) {
    u32 words[4];
    load_words<ALIGNMENT>(words, at);
    UNROLL for (int i = 0; i < 4; i++) {
        u32 index = words[i] & 0x77777777u, side = (words[i] >> 1 & 0x44444444u) | in_register(0x32103210u);
        UNROLL for (int j = 0; j < 2; j++) {
            u32 low = pick_bytes(levels.x, levels.y, index >> 16 * j), high = pick_bytes(levels.z, levels.w, index >> 16 * j);
            group.codes[2 * i + j] = pick_bytes(low, high, side >> 16 * j);
        }
    }
}

// Takes `BITS` bits at `shift` from each of 32 bytes, and puts them at bit `PLACE` of the codes.
template <int ALIGNMENT, int BITS, int PLACE> DEVICE void add_plane(Group& group, const u8* at, int shift) {
    u32 words[8];
    load_words<ALIGNMENT>(words, at, shift);
    UNROLL for (int i = 0; i < 8; i++) {
        constexpr u32 MASK = ((1 << BITS) - 1) * EACH_BYTE;
        if (ALIGNMENT < 4) group.codes[i] += (words[i] & MASK) * (1 << PLACE);
        else group.codes[i] |= __funnelshift_r(words[i], words[i], shift - PLACE) & MASK << PLACE;
    }
}

DEVICE void set_scales(Group& group, float first, float second, float zero = 0.0f) {
    group.scale[0] = first, group.scale[1] = second;
    group.minimum[0] = zero * first, group.minimum[1] = zero * second;
}

DEVICE void set_scale(Group& group, float scale, float minimum = 0.0f) {
    group.scale[0] = group.scale[1] = scale;
    group.minimum[0] = group.minimum[1] = minimum;
}

DEVICE uint4 flipped(u32 bits, u32 x, u32 y, u32 z, u32 w) { return make_uint4(x ^ bits, y ^ bits, z ^ bits, w ^ bits); }
DEVICE uint4 iq4_levels(u32 flip) { return flipped(flip, 0xBFAD9881u, 0xF6EADDCFu, 0x26190D01u, 0x71594535u); }

// Formats whose block is 32 or 64 values; `part` is the group within the block.
template <int FORMAT> DEVICE void unpack_small_block(Group& group, const u8* block, int part, u32 flip) {
    if constexpr (FORMAT == MXFP4) {
        u32 exponent = block[0];
        set_scale(group, __uint_as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23));
        set_levels<1>(group, block + 1, flipped(flip, 0x03020100u, 0x0C080604u, 0xFDFEFF00u, 0xF4F8FAFCu));
        return;
    }
    float d = load_half(block);
    set_scale(group, d);
    if constexpr (FORMAT == Q8_0) {
        load_words<2>(group.codes, block + 2);
    } else if constexpr (FORMAT == IQ4_NL) {
        set_levels<2>(group, block + 2, iq4_levels(flip));
    } else if constexpr (FORMAT == Q2_0) {
        u32 words[2];
        load_words<2>(words, block + 2 + 8 * part);
        UNROLL for (int i = 0; i < 4; i++) {
            u32 levels = in_register(0x020100FFu);
            u32 even = pick_bytes(levels, 0, (words[i / 2] & 0x33333333u) >> 16 * (i % 2));
            u32 odd = pick_bytes(levels, 0, (words[i / 2] >> 2 & 0x33333333u) >> 16 * (i % 2));
            group.codes[2 * i] = pick_bytes(even, odd, 0x5140);
            group.codes[2 * i + 1] = pick_bytes(even, odd, 0x7362);
        }
    } else if constexpr (FORMAT == Q4_0 || FORMAT == Q4_1 || FORMAT == Q5_0 || FORMAT == Q5_1) {
        constexpr bool FIFTH_BIT = FORMAT == Q5_0 || FORMAT == Q5_1;
        constexpr int HEADER = FORMAT == Q4_1 || FORMAT == Q5_1 ? 4 : 2;
        set_scale(group, d, HEADER == 4 ? -load_half(block + 2) : (FIFTH_BIT ? 16 : 8) * d);
        set_nibbles<HEADER>(group, block + HEADER + 4 * FIFTH_BIT);
        if constexpr (FIFTH_BIT) {
            u32 high[1];
            load_words<HEADER>(high, block + HEADER);
            UNROLL for (int i = 0; i < 8; i++) group.codes[i] |= spread_bits(high[0] >> 4 * i) << 4;
        }
    }
}

template <int FORMAT> DEVICE void unpack_k_block(Group& group, const u8* block, int part) {
    if constexpr (FORMAT == Q2_K) {
        add_plane<4, 2, 0>(group, block + 16 + part / 4 * 32, part % 4 * 2);
        u32 scales = load_u16(block + 2 * part);
        UNROLL for (int i = 0; i < 2; i++) {
            group.scale[i] = load_half(block + 80) * (int)(scales >> 8 * i & 15);
            group.minimum[i] = load_half(block + 82) * (int)(scales >> (8 * i + 4) & 15);
        }
    } else if constexpr (FORMAT == Q3_K) {
        add_plane<2, 2, 0>(group, block + 32 + part / 4 * 32, part % 4 * 2);
        add_plane<2, 1, 2>(group, block, part);
        u32 low = load_u16(block + 96 + part % 4 * 2) >> part / 4 * 4 & 0x0F0F;
        u32 scales = low | (load_u16(block + 104 + part % 2 * 2) >> part / 2 * 2 & 0x0303) << 4;
        float d = load_half(block + 108);
        set_scales(group, d * ((int)(scales & 63) - 32), d * ((int)(scales >> 8) - 32), 4.0f);
    } else if constexpr (FORMAT == Q6_K) {
        add_plane<2, 4, 0>(group, block + part / 4 * 64 + part % 2 * 32, part % 4 / 2 * 4);
        add_plane<2, 2, 4>(group, block + 128 + part / 4 * 32, part % 4 * 2);
        u32 scales = load_u16(block + 192 + 2 * part);
        float d = load_half(block + 208);
        set_scales(group, d * (i8)scales, d * (i8)(scales >> 8), 32.0f);
    } else {
        add_plane<16, 4, 0>(group, block + (FORMAT == Q5_K ? 48 : 16) + part / 2 * 32, part % 2 * 4);
        if constexpr (FORMAT == Q5_K) add_plane<16, 1, 4>(group, block + 16, part);
        uint4 header = *(const uint4*)block;
        // Four six-bit scales and minimums: those of groups 0 to 3 lie whole, the others in two pieces.
        u32 scales = part < 4 ? header.y : (header.w & 15 * EACH_BYTE) | (header.y >> 2 & 48 * EACH_BYTE);
        u32 minimums = part < 4 ? header.z : (header.w >> 4 & 15 * EACH_BYTE) | (header.z >> 2 & 48 * EACH_BYTE);
        int shift = part % 4 * 8;
        set_scale(group, from_half(header.x) * (int)(scales >> shift & 63),
                  from_half(header.x >> 16) * (int)(minimums >> shift & 63));
    }
}

// The IQ formats whose codes are points of a fixed grid.
template <int FORMAT> DEVICE void unpack_grid_block(Group& group, const u8* block, int part) {
    u32 one[1], two[2];
    float d = load_half(block);
    if constexpr (FORMAT == IQ2_XXS) {
        load_words<2>(two, block + 2 + 8 * part);
        set_scale(group, d * (int)(2 * (two[1] >> 28) + 1) * 0.125f);
        UNROLL for (int i = 0; i < 4; i++) set_eight<FORMAT>(group, i, two[0] >> 8 * i & 255, iq2_levels());
        group.signs = complete_signs(spread_sevens(two[1]));
    } else if constexpr (FORMAT == IQ2_XS || FORMAT == IQ2_S) {
        int scales = block[(FORMAT == IQ2_XS ? 66 : 74) + part];
        set_scales(group, d * (2 * (scales & 15) + 1) * 0.125f, d * (2 * (scales >> 4) + 1) * 0.125f);
        if constexpr (FORMAT == IQ2_XS) {
            load_words<2>(two, block + 2 + 8 * part);
            UNROLL for (int i = 0; i < 4; i++) set_eight<FORMAT>(group, i, two[i / 2] >> 16 * (i % 2) & 511, iq2_levels());
            group.signs = complete_signs(pick_bytes(two[0], two[1], 0x7531) >> 1 & 127 * EACH_BYTE);
        } else {
            u32 signs[1], high = block[66 + part];
            load_words<2>(one, block + 2 + 4 * part);
            load_words<2>(signs, block + 34 + 4 * part);
            // Byte i gets the two high bits of point i.
            high = ((high & 0x33) * 0x1001u | (high & 0xCC) * 0x40040u) & 3 * EACH_BYTE;
            UNROLL for (int i = 0; i < 4; i++) set_eight<FORMAT>(group, i, join_bytes(one[0], high, i), iq2_levels());
            group.signs = signs[0];
        }
    } else if constexpr (FORMAT == IQ3_XXS) {
        load_words<2>(two, block + 2 + 8 * part);
        load_words<2>(one, block + 66 + 4 * part);
        set_scale(group, d * (int)(2 * (one[0] >> 28) + 1) * 0.25f);
        UNROLL for (int i = 0; i < 8; i++) group.codes[i] = grid<FORMAT>()[pick_bytes(two[i / 4], 0, 0x4440 + i % 4)];
        group.signs = complete_signs(spread_sevens(one[0]));
    } else if constexpr (FORMAT == IQ3_S) {
        load_words<2>(two, block + 2 + 8 * part);
        load_words<2>(one, block + 74 + 4 * part);
        set_scale(group, d * (2 * (block[106 + part / 2] >> part % 2 * 4 & 15) + 1));
        u32 high = block[66 + part];
        UNROLL for (int i = 0; i < 8; i++) group.codes[i] = grid<FORMAT>()[join_bytes(two[i / 4], spread_bits(high >> i / 4 * 4), i % 4)];
        group.signs = one[0];
    } else if constexpr (FORMAT == IQ1_S) {
        load_words<2>(one, block + 2 + 4 * part);
        u32 high = load_u16(block + 34 + 2 * part);
        set_scale(group, d * (int)(2 * (high >> 12 & 7) + 1) * 0.125f);
        UNROLL for (int i = 0; i < 4; i++) {
            set_eight<FORMAT>(group, i, (one[0] >> 8 * i & 255) | (high >> 3 * i & 7) << 8, iq1_levels(high >> 15));
        }
    } else if constexpr (FORMAT == IQ1_M) {
        // The block's scale is spread over the top nibbles of four words of group scales.
        load_words<4>(two, block + 48);
        d = from_half((two[0] >> 12 & 0xF) | (two[0] >> 24 & 0xF0) | (two[1] >> 4 & 0xF00) | (two[1] >> 16 & 0xF000));
        int scales = load_u16(block + 48 + part / 2 * 2) >> part % 2 * 6;
        set_scales(group, d * (2 * (scales & 7) + 1) * 0.125f, d * (2 * (scales >> 3 & 7) + 1) * 0.125f);
        load_words<4>(one, block + 4 * part);
        u32 high = load_u16(block + 32 + 2 * part);
        UNROLL for (int i = 0; i < 4; i++) {
            set_eight<FORMAT>(group, i, (one[0] >> 8 * i & 255) | (high >> 4 * i & 7) << 8, iq1_levels(high >> 4 * i & 8));
        }
    }
}

// Leaves out steps that the way to f16 does not need. With `has_signs`, codes are magnitudes, and bit i of `signs` negates
// value i. With `has_levels`, codes are those of values 0, 16, 1, 17 and so on, and the bits of `flip` are inverted.
template <int FORMAT> DEVICE Group unpack_loosely(const u8* row, u32 index, u32 flip) {
    constexpr u32 GROUPS = block_values(FORMAT) / 32;
    const u8* block = row + index / GROUPS * block_bytes(FORMAT);
    int part = index % GROUPS;
    Group group = {};
    if constexpr (GROUPS < 8) {
        unpack_small_block<FORMAT>(group, block, part, flip);
    } else if constexpr (FORMAT == IQ4_XS) {
        uint2 header = *(const uint2*)block;
        int scale = (header.y >> 4 * part & 15) | (header.x >> (16 + 2 * part) & 3) << 4;
        set_scale(group, from_half(header.x) * (scale - 32));
        set_levels<8>(group, block + 8 + 16 * part, iq4_levels(flip));
    } else if constexpr (has_minimum(FORMAT)) {
        unpack_k_block<FORMAT>(group, block, part);
    } else {
        unpack_grid_block<FORMAT>(group, block, part);
    }
    return group;
}

// Group `index` of a quantized row.
template <int FORMAT> DEVICE Group unpack(const u8* row, u32 index) {
    Group loose = unpack_loosely<FORMAT>(row, index, 0), group = loose;
    UNROLL for (int i = 0; i < 8; i++) {
        if (has_signs(FORMAT)) group.codes[i] = with_signs(loose.codes[i], loose.signs >> 4 * i);
        if (has_levels(FORMAT)) group.codes[i] = pick_bytes(loose.codes[i % 4 * 2], loose.codes[i % 4 * 2 + 1], i < 4 ? 0x6420 : 0x7531);
    }
    return group;
}

// Values `8 * index` onwards of an unquantized row.
template <int FORMAT> DEVICE void load_eight(float4 (&values)[2], const u8* row, int index) {
    u32 words[2 * block_bytes(FORMAT)];
    load_words<16>(words, row + index * sizeof words);
    UNROLL for (int i = 0; i < 2; i++) {
        auto value = [&](int j) {
            if constexpr (FORMAT == F32) return __uint_as_float(words[4 * i + j]);
            u32 pair = words[2 * i + j / 2];
            return FORMAT == F16 ? from_half(pair >> j % 2 * 16) : __uint_as_float(j % 2 ? pair & 0xFFFF0000u : pair << 16);
        };
        values[i] = make_float4(value(0), value(1), value(2), value(3));
    }
}

// Group `index` of a row of any format, in f32.
template <int FORMAT> DEVICE void decode(float4 (&values)[8], const u8* row, int index) {
    if constexpr (is_plain(FORMAT)) {
        UNROLL for (int i = 0; i < 4; i++) {
            float4 eight[2];
            load_eight<FORMAT>(eight, row, 4 * index + i);
            values[2 * i] = eight[0], values[2 * i + 1] = eight[1];
        }
    } else {
        Group group = unpack<FORMAT>(row, index);
        UNROLL for (int i = 0; i < 8; i++) {
            u32 codes = group.codes[i];
            float4 levels = make_float4((i8)codes, (i8)(codes >> 8), (i8)(codes >> 16), (i8)(codes >> 24));
            values[i] = add_scaled(splat(-group.minimum[i / 4]), levels, group.scale[i / 4]);
        }
    }
}
