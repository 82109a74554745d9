// A GEMM on `mma.sync` in f16, for NVIDIA's cards from Turing on.
//
// Dynamic shared memory has two buffers of a step's tokens, then each warp's slabs: its rows of weights, still packed.

#include "common/common.cuh"
#include "common/formats.cuh"
#include "common/rows.cuh"
#include "gemm/half_groups.cuh"
#include "gemm/mma_epilogue.cuh"
#include "gemm/tiling.cuh"
#include "generated/arguments.cuh"

// How a row's blocks lie in shared memory.
template <int KIND> struct Slab {
    // Columns that are staged at once: a step, or a whole block where that is longer.
    static constexpr int COLUMNS = block_values(KIND) > STEP ? block_values(KIND) : STEP,
                         BYTES = bytes_of(KIND, COLUMNS);
    static constexpr bool ALIGNED = block_bytes(KIND) % 16 == 0 || is_plain(KIND);
    // Pieces of 16 bytes that hold those columns wherever they begin. An odd pitch spreads the rows over the banks.
    static constexpr int PIECES = divide_up(ALIGNED ? BYTES : BYTES + 15, 16), PITCH = 16 * (PIECES | 1);

    // All the pieces are copied even at the end of a row, which saves working out how many are left.
    DEVICE static const u8* first_piece(const u8* row, u32 column) {
        u64 start = (u64)row + column / COLUMNS * BYTES;
        return (const u8*)(ALIGNED ? start : start & ~15ull);
    }

    // This lane's group of the step at `column`.
    DEVICE static void read(HalfGroup<KIND>& group, const u8* slab, const u8* row, u32 column, u32 columns,
                            bool remainder = false) {
        u32 mine = column + lane_id() % 4 * 32, skew = ALIGNED ? 0 : ((u32)(u64)row + column / COLUMNS * BYTES) & 15;
        group.read(slab + skew, mine % COLUMNS / 32, remainder);
        if (COLUMNS == STEP && mine >= columns) group.clear();
    }
};

// Two of a lane's four rows, on their way from global memory to its registers.
template <int KIND> struct RowPair {
    static constexpr int PITCH = Slab<KIND>::PITCH, PIECES = Slab<KIND>::PIECES;
    const u8* rows[2];
    u8* slab;  // the second row lies 8 pitches further
    HalfGroup<KIND> groups[2];

    DEVICE void stage(u32 column) {
        if (column % Slab<KIND>::COLUMNS) return;
        int t = lane_id() % 4;
        UNROLL for (int i = 0; i < 2; i++) {
            const u8* from = Slab<KIND>::first_piece(rows[i], column) + 16 * t;
            UNROLL for (int piece = 0; piece < PIECES; piece += 4) {
                if (rows[i] && (piece + 4 <= PIECES || t < PIECES % 4)) {
                    copy16(slab + 8 * PITCH * i + 16 * (piece + t), from + 16 * piece);
                }
            }
        }
    }

    DEVICE void read(u32 column, u32 columns, bool remainder) {
        UNROLL for (int i = 0; i < 2; i++) {
            Slab<KIND>::read(groups[i], slab + 8 * PITCH * i, rows[i], column, columns, remainder);
        }
    }
};

// Where a token's 16-byte piece lies, so that neither the copies nor the reads meet in a bank.
DEVICE int piece_offset(int token, int piece) {
    return token * TOKEN_BYTES + 16 * (piece ^ (piece >> 3 << 1) ^ (token & 1));
}

// FORMAT, SECOND_FORMAT, TOKENS, QUADS, GATED, MIXED, GROUPED: as gemm/tiling.cuh describes them.
// SHARED_BYTES: the dynamic shared memory that the launcher asks for.
template <int FORMAT, int SECOND_FORMAT, int TOKENS, int QUADS, bool GATED, bool MIXED, bool GROUPED, int SHARED_BYTES>
struct Kernels {
    using Tiling = GemmTiling<FORMAT, SECOND_FORMAT, TOKENS, QUADS, GATED, MIXED, GROUPED>;
    using Tile = typename Tiling::Tile;
    using TileTokens = typename Tiling::TileTokens;
    using Output = MmaEpilogue<Tiling, TOKENS, MIXED>;
    using Sums = typename Output::Sums;

    static constexpr int THREADS = 4 * QUADS;

    static constexpr int TOKEN_BUFFERS_BYTES = 2 * TOKENS * TOKEN_BYTES;
    static constexpr int WARP_SLABS_BYTES = 16 * (Slab<FORMAT>::PITCH + Slab<SECOND_FORMAT>::PITCH);
    static_assert(TOKEN_BUFFERS_BYTES + THREADS / 32 * WARP_SLABS_BYTES == SHARED_BYTES,
                  "the launcher adds up the same parts");

    template <int USED_TOKENS>
    DEVICE static void multiply_step(Sums& sums, const RowPair<FORMAT>& first, const RowPair<SECOND_FORMAT>& second,
                                     const u8* tokens) {
        UNROLL for (int piece = 0; piece < 4; piece++) {
            u32 a[2][2][4];
            left_operands(a[0][0], a[1][0], first.groups, piece);
            left_operands(a[0][1], a[1][1], second.groups, piece);
            const u8* mine = tokens + piece_offset(lane_id() / 4, lane_id() % 4 * 4 + piece);
            UNROLL for (int eight = 0; eight < USED_TOKENS / 8; eight += 2) {
                uint4 b[2];
                UNROLL for (int i = 0; i < 2; i++) b[i] = *(const uint4*)(mine + (eight + i) * 8 * TOKEN_BYTES);
                UNROLL for (int i = 0; i < 4; i++) {
                    multiply_tiles(sums[i % 2][eight + i / 2], a[0][i % 2], b[i / 2].x, b[i / 2].y);
                }
                UNROLL for (int i = 0; i < 4; i++) {
                    multiply_tiles(sums[i % 2][eight + i / 2], a[1][i % 2], b[i / 2].z, b[i / 2].w);
                }
            }
        }
    }

    static constexpr LaunchBounds gemm_matrix_bounds = {THREADS, (TOKENS > 64 ? 256 : 384) / THREADS};

    DEVICE static void gemm_matrix(const GemmArgs& args) {
        __shared__ TileTokens list;
        await_inputs();
        Tile tile = Tiling::find_tile(args, list);
        if (tile.tokens <= 0) return;

        int quad = thread_id() / 4, columns = args.columns;
        u8* token_buffers = shared_memory();
        u8* slabs = token_buffers + TOKEN_BUFFERS_BYTES + warp_id() * WARP_SLABS_BYTES;
        RowPair<FORMAT> first;
        RowPair<SECOND_FORMAT> second;
        first.slab = slabs + quad % 8 * first.PITCH;
        second.slab = slabs + 16 * first.PITCH + quad % 8 * second.PITCH;
        UNROLL for (int i = 0; i < 2; i++) {
            first.rows[i] = tile.row(args, quad, i), second.rows[i] = tile.row(args, quad, 2 + i);
        }

        // Both terms of an input meet the same weights. F32 weights are then two terms as well, and their second meets
        // its first.
        int terms = args.terms + (FORMAT == F32 && args.terms == 2);
        // Eight lanes copy a run of tokens, half a step of one token at a time.
        constexpr int RUN = TOKENS * 8 / THREADS;
        int first_copied = thread_id() / 8 * RUN, piece = thread_id() % 8;
        bool has_rows = tile.has(8 * warp_id());
        auto stage = [&](u8* tokens, int term, int column) {
            if (first_copied < tile.tokens) {
                const u8* from = args.input.data + 2 * (term == 1 ? columns + column : column) + 16 * piece;
                u32 inputs[RUN];
                load_words<16>(inputs, (const u8*)(list.inputs() + first_copied));
                auto copy_run = [&](bool whole) {
                    UNROLL for (int i = 0; i < 2 * RUN; i++) {
                        bool inside = whole || column + 8 * piece + i % 2 * 64 < columns;
                        const u8* source = from + 16ull * inputs[i / 2] + i % 2 * 128;
                        copy16(tokens + first_copied * TOKEN_BYTES + piece_offset(i / 2, piece + i % 2 * 8),
                               inside ? source : args.input.data, inside);
                    }
                };
                if (column + STEP <= columns) copy_run(true);
                else copy_run(false);
            }
            first.stage(column);
            second.stage(column);
            commit_copies();
        };

        Sums sums = {};
        int buffer = 0, term = 0, column = 0;
        stage(token_buffers, 0, 0);
        NO_UNROLL while (term < terms) {
            await_copies<0>();
            __syncthreads();
            first.read(column, columns, term == 2);
            second.read(column, columns, term == 2);
            sync_warp();
            const u8* tokens = token_buffers + buffer;
            buffer ^= TOKENS * TOKEN_BYTES, column += STEP;
            if (column >= columns) column = 0, term++;
            if (term < terms) stage(token_buffers + buffer, term, column);
            if (!has_rows) continue;
            if (!GROUPED || tile.tokens > TOKENS * 3 / 4) multiply_step<TOKENS>(sums, first, second, tokens);
            else if (tile.tokens > TOKENS / 2) multiply_step<TOKENS * 3 / 4>(sums, first, second, tokens);
            else if (tile.tokens > TOKENS / 4) multiply_step<TOKENS / 2>(sums, first, second, tokens);
            else multiply_step<TOKENS / 4>(sums, first, second, tokens);
        }
        start_next_kernel();
        Output::store_sums(args, tile, list, sums);
    }
};
