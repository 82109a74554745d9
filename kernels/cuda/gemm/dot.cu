// A GEMM on packed dot products, which every card has.
// A lane has one quad of rows and a warp an eighth of the tile's tokens.

#include "common/common.cuh"
#include "common/formats.cuh"
#include "common/rows.cuh"
#include "gemm/half_groups.cuh"
#include "gemm/tiling.cuh"
#include "generated/arguments.cuh"

// FORMAT, SECOND_FORMAT, TOKENS, QUADS, GATED, MIXED, GROUPED: as gemm/tiling.cuh describes them.
// EXACT: the GEMM is in f32 throughout, as routers need.
template <int FORMAT, int SECOND_FORMAT, int TOKENS, int QUADS, bool GATED, bool MIXED, bool GROUPED, bool EXACT>
struct Kernels {
    using Tiling = GemmTiling<FORMAT, SECOND_FORMAT, TOKENS, QUADS, GATED, MIXED, GROUPED>;
    using Tile = typename Tiling::Tile;
    using TileTokens = typename Tiling::TileTokens;

    static constexpr int THREADS = 256;
    static constexpr int WORDS = 32;                        // of a row in a step: a word is two f16 values, or one f32
    static constexpr int STEP = EXACT ? WORDS : 2 * WORDS;  // columns
    static constexpr int MINE = TOKENS / 8;

    DEVICE static float multiply_words(u32 a, u32 b, float sum) {
        return EXACT ? fmaf(__uint_as_float(a), __uint_as_float(b), sum) : dot2(a, b, sum);
    }

    // Unpacks a group to every `4 * QUADS`-th word from `to`.
    template <int KIND> DEVICE static void stage_group(u32* to, const u8* row, int group, bool inside) {
        if constexpr (EXACT) {
            float4 values[8];
            decode<KIND>(values, row, group);
            UNROLL for (int i = 0; i < 32; i++) to[i * 4 * QUADS] = __float_as_uint(((const float*)values)[i]);
        } else {
            HalfGroup<KIND> halves = {};
            if (inside) halves.read(row, group);
            else halves.clear();
            u32 pairs[4][4];
            UNROLL for (int i = 0; i < 4; i++) halves.eight(pairs[i], i);
            UNROLL for (int i = 0; i < 16; i++) to[i * 4 * QUADS] = pairs[i / 4][i % 4];
        }
    }

    // A thread's part of the next step, which waits in registers: pieces of tokens, and any unquantized group.
    struct Fetched {
        static constexpr bool HAS_GROUP = is_plain(FORMAT) && FORMAT == SECOND_FORMAT;
        static constexpr int PIECES = TOKENS * WORDS / 4 / THREADS;
        u32 group[HAS_GROUP ? bytes_of(FORMAT, 32) / 4 : 4];
        uint4 pieces[PIECES];

        DEVICE static int token(int index) { return (thread_id() + index * THREADS) / (WORDS / 4); }
        DEVICE static int piece() { return thread_id() % (WORDS / 4); }

        // `row` is null for a thread without a group, and `part` is which of the step's it has.
        DEVICE void fetch(const GemmArgs& args, const TileTokens& list, const u8* row, int part, int column) {
            if (HAS_GROUP && row && column + 32 * part < args.columns) {
                load_words<16>(group, row + bytes_of(FORMAT, column + 32 * part));
            }
            int at = column + piece() * STEP / (WORDS / 4);
            UNROLL for (int i = 0; i < PIECES; i++) {
                const u8* from = args.input.data + 16ull * list.inputs()[token(i)] + at * (EXACT ? 4 : 2);
                pieces[i] = at < args.columns ? *(const uint4*)from : make_uint4(0, 0, 0, 0);
            }
        }
    };

    static constexpr LaunchBounds gemm_portable_bounds = {THREADS, 2};

    DEVICE static void gemm_portable(const GemmArgs& args) {
        __shared__ TileTokens list;
        __shared__ uint4 weights[WORDS][QUADS];
        __shared__ uint4 inputs[TOKENS][WORDS / 4];
        await_inputs();
        Tile tile = Tiling::find_tile(args, list);
        if (tile.tokens <= 0) return;

        int columns = args.columns, slot = thread_id() % (4 * QUADS), part = thread_id() / (4 * QUADS);
        const u8* row = 32 * part < STEP ? tile.row(args, slot / 4, slot % 4) : nullptr;
        float sums[MINE][4] = {};
        Fetched next = {};
        next.fetch(args, list, row, part, 0);
        for (int column = 0; column < columns; column += STEP) {
            __syncthreads();
            if (row) {
                u32* to = (u32*)weights[16 * part] + slot;
                int group = column / 32 + part;
                bool inside = 32 * group < columns;
                if constexpr (Fetched::HAS_GROUP) stage_group<FORMAT>(to, (const u8*)next.group, 0, inside);
                else if (FORMAT == SECOND_FORMAT || slot % 4 < 2) stage_group<FORMAT>(to, row, group, inside);
                else stage_group<SECOND_FORMAT>(to, row, group, inside);
            }
            UNROLL for (int i = 0; i < Fetched::PIECES; i++) inputs[next.token(i)][next.piece()] = next.pieces[i];
            __syncthreads();
            next.fetch(args, list, row, part, column + STEP);
            if (warp_id() * MINE >= tile.tokens) continue;
            UNROLL_BY(2) for (int piece = 0; piece < WORDS / 4; piece++) {
                uint4 w[4];
                UNROLL for (int i = 0; i < 4; i++) w[i] = weights[4 * piece + i][lane_id()];
                UNROLL for (int token = 0; token < MINE; token++) {
                    uint4 x = inputs[warp_id() * MINE + token][piece];
                    UNROLL for (int i = 0; i < 16; i++) {
                        sums[token][i % 4] =
                            multiply_words(((const u32*)w)[i], ((const u32*)&x)[i / 4], sums[token][i % 4]);
                    }
                }
            }
        }
        start_next_kernel();

        auto sums_of = [&](int i) { return make_float4(sums[i][0], sums[i][1], sums[i][2], sums[i][3]); };
        Tiling::template store_quads<MINE>(
            args, tile, list, lane_id(), [](int i) { return warp_id() * MINE + i; }, sums_of);
    }
};
