// What the GEMMs on NVIDIA's matrix units share. Weights go from their blocks straight to registers.
//
// The order of a sum's terms is free as long as both sides agree. So of 128 columns, lane t of each four takes the
// whole t-th group of 32, which is what a format unpacks at once, and the tokens' columns are taken in the same order.
// A warp has 8 quads of rows and all the tile's tokens.

#pragma once

#include "common/common.cuh"
#include "common/rows.cuh"
#include "gemm/tiling.cuh"
#include "generated/arguments.cuh"

constexpr int STEP = 128;  // columns
constexpr int TOKEN_BYTES = 2 * STEP;

// The token of a lane's quad number `index`.
DEVICE int token_of(int index) { return index / 2 * 8 + lane_id() % 4 * 2 + index % 2; }

// A lane's sums, and how they are stored. `Tiling` is a `GemmTiling` with the same TOKENS and MIXED.
template <class Tiling, int TOKENS, bool MIXED> struct MmaEpilogue {
    using Tile = typename Tiling::Tile;
    using TileTokens = typename Tiling::TileTokens;

    // [first or last two rows of the quad, eight tokens, place in a tile of sums]
    typedef float Sums[2][TOKENS / 8][4];

    DEVICE static float4 quad_of(const Sums& sums, int index) {
        int eight = index / 2, i = index % 2;
        return make_float4(sums[0][eight][i], sums[0][eight][2 + i], sums[1][eight][i], sums[1][eight][2 + i]);
    }

    // Ends a hyper-connection: weighs four columns of this lane's stream, and adds up the streams so that each lane is
    // left with one column.
    DEVICE static void store_mixed(const GemmArgs& args, const Tile& tile, const Sums& sums) {
        constexpr int BATCH = 8;
        int column = tile.first_quad + thread_id() / 4, stream = column % 4;
        if (column >= tile.width) return;
        const u16* normed = args.streams + (4ull * tile.first_token + stream) * tile.width + column - stream;
        bool half = args.matmuls[0].output.half;
        u8* output = args.matmuls[0].output.data + ((u64)tile.first_token * tile.width + column) * (half ? 2 : 4);
        UNROLL for (int first = 0; first < TOKENS / 4; first += BATCH) {
            uint2 batch[BATCH];
            UNROLL for (int i = 0; i < BATCH; i++) {
                batch[i] = *(const uint2*)(normed + (u32)(4 * tile.width * min(token_of(first + i), tile.tokens - 1)));
            }
            UNROLL for (int i = 0; i < BATCH; i++) {
                float4 x = times(each(quad_of(sums, first + i), [](float sum) { return sigmoid(sum); }),
                                 from_halves(batch[i]));
                float low = (stream & 2 ? x.z : x.x) + shuffle_xor(stream & 2 ? x.x : x.z, 8);
                float high = (stream & 2 ? x.w : x.y) + shuffle_xor(stream & 2 ? x.y : x.w, 8);
                float total = (stream & 1 ? high : low) + shuffle_xor(stream & 1 ? low : high, 4);
                u32 at = token_of(first + i) * tile.width;
                if (token_of(first + i) < tile.tokens && half) ((u16*)output)[at] = to_finite_half(0.25f * total);
                if (token_of(first + i) < tile.tokens && !half) ((float*)output)[at] = 0.25f * total;
            }
        }
    }

    DEVICE static void store_sums(const GemmArgs& args, const Tile& tile, const TileTokens& list, Sums& sums) {
        if constexpr (MIXED) {
            if (args.rounds) {
                UNROLL for (int i = 0; i < TOKENS; i++) {
                    sums[i % 2][i / 8][i / 2 % 4] = round_to_half(sums[i % 2][i / 8][i / 2 % 4]);
                }
            }
            return store_mixed(args, tile, sums);
        }
        Tiling::template store_quads<TOKENS / 4>(
            args, tile, list, thread_id() / 4, [](int index) { return token_of(index); },
            [&](int index) { return quad_of(sums, index); });
    }
};
