// `HalfGroup` for a kernel whose blocks live long enough to fill a table of f16 values in shared memory. That pays for
// the formats that take most instructions to unpack. Each of them has a table of TABLE_BYTES.

#pragma once

#include "common/common.cuh"
#include "common/formats.cuh"
#include "gemm/half_groups.cuh"

// The values of a grid's points, or the levels of a byte's two nibbles. Lanes have copies of their own as far as those
// fit, and then never meet in a bank.
template <int FORMAT, int TABLE_BYTES> struct Table {
    static constexpr int VALUES = has_levels(FORMAT) ? 2 : Points<FORMAT>::VALUES, PAIRS = VALUES / 2,
                         ENTRY_BYTES = 4 * PAIRS;
    static constexpr int ENTRIES = has_levels(FORMAT) ? 256 : grid_words(FORMAT) * VALUES / 4;
    static constexpr int STRIDE = TABLE_BYTES / ENTRIES, COPIES = STRIDE / ENTRY_BYTES;
    // The shuffle keeps ptxas from working it out again for every use.
    u32 own_copy = shuffle(lane_id() % COPIES * ENTRY_BYTES, lane_id());

    DEVICE static u32* words() {
        __shared__ uint4 all[TABLE_BYTES / 16];
        return (u32*)all;
    }

    DEVICE static void fill() {
        constexpr int START = grid_start(FORMAT);
        UNROLL_BY(4) for (int place = thread_id(); place < ENTRIES * COPIES; place += blockDim.x) {
            u32 entry = place / COPIES;
            Group group = {{entry}};
            if constexpr (has_levels(FORMAT)) look_up_levels<FORMAT>(group, 0);
            else if constexpr (VALUES == 4) group.codes[0] = GRIDS[START + entry];
            else set_eight(group, 0, ((const u16*)(GRIDS + START))[entry], iq2_levels());
            UNROLL for (int i = 0; i < PAIRS; i++) {
                u32 two = group.codes[i / 2] >> i % 2 * 16;
                words()[PAIRS * place + i] = to_halves((i8)two, (i8)(two >> 8));
            }
        }
    }

    // Eight values. `offset_of(i)` is that of the i-th entry among them.
    template <class OffsetOf> DEVICE static void look_up(u32 (&pairs)[4], OffsetOf offset_of) {
        UNROLL for (int i = 0; i < 8 / VALUES; i++) {
            u32 entry[PAIRS];
            load_words<ENTRY_BYTES>(entry, (const u8*)words() + offset_of(i));
            UNROLL for (int j = 0; j < PAIRS; j++) pairs[PAIRS * i + j] = entry[j];
        }
    }
};

// The whole block does this, and meets a barrier, before it reads a `TableGroup`.
template <int FORMAT, int TABLE_BYTES> DEVICE void stage_table() {
    if constexpr (has_table(FORMAT) != 0) Table<FORMAT, TABLE_BYTES>::fill();
    else stage_grid<FORMAT>();
}

template <int FORMAT, int TABLE_BYTES, bool = has_table(FORMAT) != 0, bool = has_signs(FORMAT)>
struct TableGroup : HalfGroup<FORMAT> {};

template <int FORMAT, int TABLE_BYTES> struct TableGroup<FORMAT, TABLE_BYTES, true, true> : SignedGroup<FORMAT> {
    Table<FORMAT, TABLE_BYTES> table;

    DEVICE void eight(u32 (&pairs)[4], int eighth) const {
        table.look_up(pairs, [&](int i) {
            return this->points.offset(8 / table.VALUES * eighth + i, table.STRIDE, table.own_copy);
        });
        this->finish(pairs, eighth);
    }
};

template <int FORMAT, int TABLE_BYTES> struct TableGroup<FORMAT, TABLE_BYTES, true, false> {
    Table<FORMAT, TABLE_BYTES> table;
    Group group;
    u32 scale;

    DEVICE void read(const u8* row, u32 index) {
        group = unpack_loosely<FORMAT>(row, index);
        scale = to_halves(group.scale[0], group.scale[0]);
    }

    DEVICE void eight(u32 (&pairs)[4], int eighth) const {
        // The low or the high nibbles of two bytes make one.
        int shift = eighth / 2 * 4;
        u32 factors = (table.STRIDE | (u32)table.STRIDE << 20) >> shift;
        table.look_up(pairs, [&](int i) {
            return dot_bytes(factors, group.codes[eighth % 2 * 2 + i / 2] & 15 * EACH_BYTE << shift, i % 2,
                             table.own_copy);
        });
        UNROLL for (u32& pair : pairs) pair = halves_fma(pair, scale, 0);
    }
};
