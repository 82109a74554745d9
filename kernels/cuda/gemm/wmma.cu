// A GEMM on AMD's matrix units. Weights are unpacked to shared memory, 64 columns at a time.
//
// A warp has 32 of the tile's 128 rows and half its tokens, as two fragments of 16 each. Lane l supplies row l % 16 of
// either operand: all 16 columns on gfx11, half of them on gfx12. It gets eight results for token l % 16.

#include "common/common.cuh"
#include "common/formats.cuh"
#include "common/rows.cuh"
#include "gemm/half_groups.cuh"
#include "gemm/tiling.cuh"
#include "generated/arguments.cuh"

constexpr int THREADS = 256;
constexpr int STEP = 64;             // columns
constexpr int PITCH = STEP / 2 + 4;  // words between rows; the padding spreads them over the banks
constexpr int FRAGMENT_WORDS = WMMA == 11 ? 8 : 4;

// The row that a lane supplies so that its results are rows `8 * (lane / 16)` onwards: two whole quads. On gfx11 the
// halves of a warp get the even and the odd rows.
DEVICE int supplied_row() { return WMMA == 11 ? lane_id() % 2 * 8 + lane_id() % 16 / 2 : lane_id() % 16; }

DEVICE void load_fragment(u32 (&words)[FRAGMENT_WORDS], const u32* columns) {
    load_words<16>(words, (const u8*)(columns + (WMMA == 11 ? 0 : lane_id() / 16 * FRAGMENT_WORDS)));
}

template <int KIND> DEVICE void stage_group(uint4* to, const u8* row, int group, bool inside) {
    HalfGroup<KIND> halves = {};
    if (inside) halves.read(row, group);
    else halves.clear();
    UNROLL for (int i = 0; i < 4; i++) {
        u32 pairs[4];
        halves.eight(pairs, i);
        to[i] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
}

// FORMAT, SECOND_FORMAT, TOKENS, QUADS, GATED, MIXED, GROUPED: as gemm/tiling.cuh describes them.
template <int FORMAT, int SECOND_FORMAT, int TOKENS, int QUADS, bool GATED, bool MIXED, bool GROUPED> struct Kernels {
    using Tiling = GemmTiling<FORMAT, SECOND_FORMAT, TOKENS, QUADS, GATED, MIXED, GROUPED>;
    using Tile = typename Tiling::Tile;
    using TileTokens = typename Tiling::TileTokens;
    static_assert(QUADS == 32 && TOKENS == 64, "eight warps share a tile of 128 by 64");

    static constexpr LaunchBounds gemm_wmma_bounds = {THREADS, 2};

    DEVICE static void gemm_wmma(const GemmArgs& args) {
        __shared__ TileTokens list;
        __shared__ uint4 weights[4 * QUADS][PITCH / 4];
        __shared__ uint4 inputs[TOKENS][PITCH / 4];
        Tile tile = Tiling::find_tile(args, list);
        if (tile.tokens <= 0) return;

        int columns = args.columns, slot = thread_id() / 2, part = thread_id() % 2;
        int first_row = warp_id() % 4 * 32, first_token = warp_id() / 4 * 32;
        const u8* row = tile.row(args, slot / 4, slot % 4);
        float sums[2][2][8] = {};
        for (int column = 0; column < columns; column += STEP) {
            __syncthreads();
            int group = column / 32 + part;
            bool inside = row && 32 * group < columns;
            if (FORMAT == SECOND_FORMAT || slot % 4 < 2) {
                stage_group<FORMAT>(weights[slot] + 4 * part, row, group, inside);
            } else stage_group<SECOND_FORMAT>(weights[slot] + 4 * part, row, group, inside);
            UNROLL for (int item = thread_id(); item < TOKENS * 8; item += THREADS) {
                int at = column + item % 8 * 8;
                copy16(inputs[item / 8] + item % 8, args.input.data + 16ull * list.inputs()[item / 8] + 2 * at,
                       at < columns);
            }
            __syncthreads();
            if (first_token >= tile.tokens) continue;
            NO_UNROLL for (int word = 0; word < STEP / 2; word += 8) {
                u32 a[2][FRAGMENT_WORDS], b[2][FRAGMENT_WORDS];
                UNROLL for (int i = 0; i < 2; i++) {
                    load_fragment(a[i], (const u32*)weights[first_row + 16 * i + supplied_row()] + word);
                    load_fragment(b[i], (const u32*)inputs[first_token + 16 * i + lane_id() % 16] + word);
                }
                UNROLL for (int i = 0; i < 4; i++) multiply_fragments(sums[i / 2][i % 2], a[i / 2], b[i % 2]);
            }
        }

        UNROLL for (int index = 0; index < 4; index++) {
            int quad = first_row / 4 + index / 2 * 4 + lane_id() / 16 * 2 + index % 2;
            auto token_of = [&](int i) { return first_token + 16 * i + lane_id() % 16; };
            auto sums_of = [&](int i) {
                const float* four = sums[index / 2][i] + index % 2 * 4;
                return make_float4(four[0], four[1], four[2], four[3]);
            };
            Tiling::template store_quads<2>(args, tile, list, quad, token_of, sums_of);
        }
    }
};
