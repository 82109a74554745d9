// The matrix units' two tile operations, from shuffles and packed dot products, for kernels too light to write twice.

#pragma once

#include "common/common.cuh"

#if !MATRIX_UNITS
DEVICE void multiply_tiles(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    NO_UNROLL for (int holder = 0; holder < 4; holder++) {
        u32 rows[4];
        UNROLL for (int i = 0; i < 4; i++) rows[i] = shuffle(a[i], lane_id() / 4 * 4 + holder);
        UNROLL for (int column = 0; column < 2; column++) {
            int lane = lane_id() % 4 * 8 + 4 * column + holder;
            u32 first = shuffle(b0, lane), second = shuffle(b1, lane);
            UNROLL for (int row = 0; row < 2; row++) {
                sums[2 * row + column] = dot2(rows[2 + row], second, dot2(rows[row], first, sums[2 * row + column]));
            }
        }
    }
}

template <bool TRANSPOSED> DEVICE void load_tiles(u32 (&tiles)[4], const void* row) {
    int offset = (const u8*)row - shared_memory(), g = lane_id() / 4, t = lane_id() % 4;
    UNROLL for (int i = 0; i < 4; i++) {
        auto row_of = [&](int index) { return (const u16*)(shared_memory() + shuffle(offset, 8 * i + index)); };
        if (TRANSPOSED) {
            u32 first = row_of(2 * t)[g];
            tiles[i] = first | (u32)row_of(2 * t + 1)[g] << 16;
        } else {
            tiles[i] = ((const u32*)row_of(g))[t];
        }
    }
}
#endif
