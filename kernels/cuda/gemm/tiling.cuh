// What every GEMM over quantized weights shares: which tile a block has, and where its results go.
//
// Grid: tiles of weight rows; tiles of tokens; splits of the columns, each with its own results. A thread ends with
// "quads": four results for one token, by default those of four adjacent rows.

#pragma once

#include "common/common.cuh"
#include "common/formats.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

// Stores as many of four values as the row has columns for.
OUT_OF_LINE void store_some(Rows output, int row, int column, float4 values) {
    for (int i = 0; i < 4 && column + i < output.width; i++) {
        store(output, row, column + i, i == 0 ? values.x : i == 1 ? values.y : i == 2 ? values.z : values.w);
    }
}

// FORMAT, SECOND_FORMAT: the block formats of the first two rows of a quad, and of the last two.
// TOKENS, QUADS: the tokens in a tile, and the quads for each of them.
// GATED: a quad is two rows of a gate matrix, and the same two of an up matrix.
// MIXED: four quads in a row have the same rows of a hyper-connection's four streams.
// GROUPED: the matrices are experts, and a tile's tokens are a list.
template <int FORMAT, int SECOND_FORMAT, int TOKENS, int QUADS, bool GATED, bool MIXED, bool GROUPED>
struct GemmTiling {
    // Output columns that a quad becomes.
    static constexpr int QUAD_OUTPUTS = MIXED ? 1 : GATED ? 2 : 4;

    // A tile's tokens. The last one stands in for any beyond it.
    struct alignas(16) TileTokens {
        u32 rows[1 + GROUPED][TOKENS];
        float scales[TOKENS];

        DEVICE const u32* inputs() const { return rows[0]; }  // where each row begins, in pieces of 16 bytes
        DEVICE int output_row(int token) const { return rows[GROUPED][token]; }
    };

    struct Tile {
        const u8* matrices[2];
        int matmul;
        int first_quad;
        int first_token;
        int tokens;
        int split;
        int width;  // output columns

        DEVICE bool has(int quad) const { return (first_quad + quad) * QUAD_OUTPUTS < width; }

        // The row that gives result `member` of a quad, or null beyond the last.
        DEVICE const u8* row(const GemmArgs& args, int quad, int member) const {
            int column = QUAD_OUTPUTS * (first_quad + quad) + member % QUAD_OUTPUTS;
            if (column >= width) return nullptr;
            u32 bytes = member < 2 ? bytes_of(FORMAT, args.columns) : bytes_of(SECOND_FORMAT, args.columns);
            u32 index = (MIXED ? quad % 4 * width + column / 4 * 4 + member : column) * args.splits + split;
            return (GATED && member >= 2 ? matrices[1] : matrices[0]) + (u64)index * bytes;
        }
    };

    // A tile beyond the experts' last has no tokens.
    DEVICE static Tile describe_tile(const GemmArgs& args, int row_tile, int token_tile, int split) {
        int index = 0;
        while (row_tile >= args.matmuls[index].end_tile) index++;
        const GemmMatmul& matmul = args.matmuls[index];
        int first_quad = (row_tile - matmul.first_tile) * QUADS, first_token = token_tile * TOKENS;
        Tile tile = {{matmul.weights[0], matmul.weights[1]}, index, first_quad,         first_token,
                     min(TOKENS, args.tokens - first_token), split, matmul.output.width};
        if (GROUPED) {
            ExpertTile work = args.tiles[token_tile];
            tile.first_token = work.first, tile.tokens = work.tokens;
            UNROLL for (int side = 0; side <= GATED; side++) {
                tile.matrices[side] = ((const u8* const*)matmul.weights[side])[work.expert];
            }
        }
        return tile;
    }

    // Fills the list, with a thread for every EACH tokens. Their loads are in flight together.
    template <int EACH>
    DEVICE static void list_tokens(const GemmArgs& args, const Tile& tile, TileTokens& list, int thread) {
        int outputs[EACH];
        float scales[EACH];
        UNROLL for (int i = 0; i < EACH; i++) {
            outputs[i] = tile.first_token + min(EACH * thread + i, tile.tokens - 1);
            if (GROUPED) outputs[i] = args.assignments[outputs[i]];
        }
        auto input_of = [&](int i) { return GROUPED ? outputs[i] / args.outputs_per_input : outputs[i]; };
        UNROLL for (int i = 0; i < EACH; i++) scales[i] = args.row_scales ? args.row_scales[input_of(i)] : 1.0f;
        UNROLL for (int i = 0; i < EACH; i++) {
            int token = EACH * thread + i, row = input_of(i);
            if (TOKENS % EACH && token >= TOKENS) break;
            UNROLL for (int sector = 0; sector < MIXED * QUADS / 4; sector++) {
                prefetch(args.streams + (4ull * row + sector % 4) * tile.width + tile.first_quad + sector / 4 * 16);
            }
            if (GROUPED) list.rows[GROUPED][token] = outputs[i];
            list.rows[0][token] = (u32)(row * args.splits + tile.split) * args.split_pieces;
            list.scales[token] = args.input_scale * (GATED ? 1.0f : args.matmuls[tile.matmul].scale) * scales[i];
        }
    }

    // The block's own tile. Also stages the grids, and ends with a barrier.
    DEVICE static Tile find_tile(const GemmArgs& args, TileTokens& list) {
        stage_grid<FORMAT>();
        if (SECOND_FORMAT != FORMAT) stage_grid<SECOND_FORMAT>();
        Tile tile = describe_tile(args, blockIdx.x, blockIdx.y, blockIdx.z);
        if (thread_id() < TOKENS && tile.tokens > 0) list_tokens<1>(args, tile, list, thread_id());
        __syncthreads();
        return tile;
    }

    // This thread's `COUNT` quads are `sums_of(i)`, for tokens `token_of(i)`, which rise. The choices are made outside
    // the loop over them, which is unrolled.
    template <int COUNT, class TokenOf, class SumsOf>
    DEVICE static void store_quads(const GemmArgs& args, const Tile& tile, const TileTokens& list, int quad,
                                   TokenOf token_of, SumsOf sums_of) {
        const GemmMatmul& matmul = args.matmuls[tile.matmul];
        Rows output = matmul.output;
        int column = (tile.first_quad + quad) * QUAD_OUTPUTS, width = tile.width;
        if (column >= width) return;
        auto store_with = [&](auto put) {
            UNROLL for (int i = 0; i < COUNT; i++) {
                int token = token_of(i);
                if (GROUPED && i % 4 == 0 && token >= tile.tokens) break;
                int row = GROUPED ? list.output_row(token) : (tile.first_token + token) * args.splits + tile.split;
                put(token < tile.tokens, row, times(sums_of(i), list.scales[token]));
            }
        };
        auto at = [&](int row, int bytes) {
            return output.data + column * bytes + (u64)(u32)row * (u32)(width * bytes);
        };
        // A matmul saturates before it is scaled, as on every back end.
        float largest = 65504.0f * fabsf(matmul.scale);
        auto saturated = [&](float4 sums) { return each(sums, [&](float sum) { return saturate(sum, largest); }); };
        if constexpr (GATED) {
            float scale = matmul.scale;
            auto activate = [&](bool wanted, int row, float4 sums) {
                u32 pair = to_finite_halves(silu(sums.x) * sums.z * scale, silu(sums.y) * sums.w * scale);
                if (wanted) *(u32*)at(row, 2) = pair;
            };
            if (args.rounds) {
                store_with([&](bool wanted, int row, float4 sums) {
                    activate(wanted, row, from_halves(to_finite_halves(sums)));
                });
            } else store_with(activate);
        } else if (width % 4) {
            store_with([&](bool wanted, int row, float4 sums) {
                if (wanted) store_some(output, row, column, output.half ? saturated(sums) : sums);
            });
        } else if (output.half) {
            store_with([&](bool wanted, int row, float4 sums) {
                if (wanted) *(uint2*)at(row, 2) = to_finite_halves(saturated(sums));
            });
        } else {
            store_with([&](bool wanted, int row, float4 sums) {
                if (wanted) *(float4*)at(row, 4) = sums;
            });
        }
    }
};
