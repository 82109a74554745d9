// What the int8 GEMMs share: a warp has 32 rows and all the tile's tokens, which come a record at a time.

#pragma once

#include "common/common.cuh"
#include "common/quantize.cuh"
#include "common/rows.cuh"
#include "gemm/tiling.cuh"
#include "generated/arguments.cuh"

// Copies of 16 bytes to shared memory. Without asynchronous ones, they wait in registers until `land`.
template <int COUNT> struct PendingCopies {
    u32 held[MATRIX_TIER ? 1 : COUNT][4];

    DEVICE void start(int index, uint4* to, const u8* from) {
        if constexpr (MATRIX_TIER) copy16(to, from);
        else load_words<16>(held[index], from);
    }

    DEVICE void land(int index, uint4* to) const {
        if constexpr (!MATRIX_TIER) *to = make_uint4(held[index][0], held[index][1], held[index][2], held[index][3]);
    }
};

// The constants are as gemm/tiling.cuh describes them.
template <int FORMAT, int TOKENS, int QUADS, bool GATED, bool MIXED, bool GROUPED> struct Int8Tile {
    using Tiling = GemmTiling<FORMAT, FORMAT, TOKENS, QUADS, GATED, MIXED, GROUPED>;
    using Tile = typename Tiling::Tile;
    using TileTokens = typename Tiling::TileTokens;

    static constexpr int THREADS = 4 * QUADS;

    // Which of the block's quads half of an octet is. Neighbouring lanes store neighbouring quads, but with MIXED a
    // quad is the four streams of one column, and a lane's two columns are adjacent.
    DEVICE static int quad_of(int octet, int half, int warp = warp_id()) {
        return 8 * warp + (MIXED ? 2 * octet + half : octet + 4 * half);
    }

    // Row g of a warp's round of unpacking. One beyond the last is the first again, and its results are dropped.
    DEVICE static const u8* row_at(const GemmArgs& args, const Tile& tile, int warp, int round, int g) {
        int quad = quad_of(g / 2, round / 2, warp), member = round % 2 * 2 + g % 2;
        const u8* row = MIXED ? tile.row(args, quad / 4 * 4 + member, quad % 4) : tile.row(args, quad, member);
        return row ? row : tile.matrices[0];
    }

    // This lane's.
    DEVICE static const u8* row_of(const GemmArgs& args, const Tile& tile, int round) {
        return row_at(args, tile, warp_id(), round, lane_id() / 4);
    }

    // Ends a hyper-connection: weighs the four streams of two columns, and adds them up.
    template <class Products>
    DEVICE static void store_mixed(const GemmArgs& args, const Tile& tile, int quad,
                                   const float (&sums)[Products::COUNT][8]) {
        constexpr int BATCH = Products::COUNT % 4 ? 2 : 4;
        int column = tile.first_quad + quad;
        if (column >= tile.width) return;
        const u16* normed = args.streams + 4ull * tile.first_token * tile.width + column;
        UNROLL for (int first = 0; first < Products::COUNT; first += BATCH) {
            u32 batch[BATCH][4];
            UNROLL for (int i = 0; i < 4 * BATCH; i++) {
                u32 row = 4 * min(Products::token(first + i / 4), tile.tokens - 1) + i % 4;
                batch[i / 4][i % 4] = *(const u32*)(normed + row * tile.width);
            }
            UNROLL for (int i = 0; i < BATCH; i++) {
                float totals[2] = {};
                UNROLL for (int member = 0; member < 8; member++) {
                    float sum = sums[first + i][member], value = from_half(batch[i][member % 4] >> member / 4 * 16);
                    totals[member / 4] = fmaf(sigmoid(sum), value, totals[member / 4]);
                }
                int token = Products::token(first + i);
                if (token >= tile.tokens) continue;
                store2(args.matmuls[0].output, tile.first_token + token, column, 0.25f * totals[0], 0.25f * totals[1]);
            }
        }
    }

    template <class Products>
    DEVICE static void store_sums(const GemmArgs& args, const Tile& tile, const TileTokens& list, Products& products) {
        UNROLL for (int index = 0; index < Products::OCTETS; index++) {
            auto& sums = products.sums[index];
            if constexpr (MIXED) {
                if (args.rounds) {
                    UNROLL for (int i = 0; i < 8 * Products::COUNT; i++) {
                        sums[i / 8][i % 8] = round_to_half(sums[i / 8][i % 8]);
                    }
                }
                store_mixed<Products>(args, tile, quad_of(Products::octet(index), 0), sums);
            } else {
                UNROLL for (int half = 0; half < 2; half++) {
                    auto quad = [&](int i) {
                        const float* four = sums[i] + 4 * half;
                        return make_float4(four[0], four[1], four[2], four[3]);
                    };
                    Tiling::template store_quads<Products::COUNT>(
                        args, tile, list, quad_of(Products::octet(index), half),
                        [](int i) { return Products::token(i); }, quad);
                }
            }
        }
    }
};
