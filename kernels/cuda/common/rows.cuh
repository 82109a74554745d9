// Rows of activations, in f32 or f16. Loads and stores of four need a width and a column that 4 divides.

#pragma once

#include "common/common.cuh"
#include "generated/arguments.cuh"

DEVICE u64 index_of(const Rows& rows, int row, int column) { return (u64)row * rows.width + column; }

DEVICE float load(const Rows& rows, int row, int column) {
    // One load for both types: a branch would keep it from being issued early.
    u64 at = index_of(rows, row, column);
    u32 word = ((const u32*)rows.data)[rows.half ? at / 2 : at];
    return rows.half ? from_half(word >> (u32)at % 2 * 16) : __uint_as_float(word);
}

DEVICE float4 load4(const Rows& rows, int row, int column) {
    u64 at = index_of(rows, row, column);
    return rows.half ? from_halves(*(const uint2*)((const u16*)rows.data + at))
                     : *(const float4*)((const float*)rows.data + at);
}

DEVICE void store(const Rows& rows, int row, int column, float value) {
    u64 at = index_of(rows, row, column);
    if (rows.half) ((u16*)rows.data)[at] = to_finite_half(value);
    else ((float*)rows.data)[at] = value;
}

DEVICE void store2(const Rows& rows, int row, int column, float first, float second) {
    u64 at = index_of(rows, row, column);
    if (rows.half) *(u32*)((u16*)rows.data + at) = to_finite_halves(first, second);
    else *(float2*)((float*)rows.data + at) = make_float2(first, second);
}

DEVICE void store4(const Rows& rows, int row, int column, float4 value) {
    u64 at = index_of(rows, row, column);
    if (rows.half) *(uint2*)((u16*)rows.data + at) = to_finite_halves(value);
    else *(float4*)((float*)rows.data + at) = value;
}

// Where a pair of columns lies in a row for gemm/hopper_experts.cu: within 128 columns, the groups of 32 take turns.
DEVICE constexpr int ordered_pair(int pair) { return pair / 64 * 64 + pair % 16 * 4 + pair / 16 % 4; }

DEVICE void store4_ordered(const Rows& halves, int row, int column, float4 value) {
    u32* to = (u32*)halves.data + index_of(halves, row, 0) / 2 + ordered_pair(column / 2);
    to[0] = to_finite_halves(value.x, value.y), to[ordered_pair(1)] = to_finite_halves(value.z, value.w);
}
