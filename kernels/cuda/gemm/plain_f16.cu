// A GEMM on `mma.sync` for weights that are f16 already. With nothing to unpack, both sides go through a pipeline in
// shared memory, and each of four warps multiplies 64 rows by 64 tokens.

#include "common/common.cuh"
#include "common/formats.cuh"
#include "gemm/tiling.cuh"
#include "generated/arguments.cuh"

// FORMAT, SECOND_FORMAT, TOKENS, QUADS, GATED, MIXED, GROUPED: as gemm/tiling.cuh describes them.
// SHARED_BYTES: the dynamic shared memory that the launcher asks for.
template <int FORMAT, int SECOND_FORMAT, int TOKENS, int QUADS, bool GATED, bool MIXED, bool GROUPED, int SHARED_BYTES>
struct Kernels {
    using Tiling = GemmTiling<FORMAT, SECOND_FORMAT, TOKENS, QUADS, GATED, MIXED, GROUPED>;

    // A stage has 64 columns of the tile's 128 rows of weights, and then of its 128 tokens.
    static constexpr int COLUMNS = 64, ROW_BYTES = 2 * COLUMNS, SIDE_BYTES = 128 * ROW_BYTES, STAGES = 3;

    static_assert(TOKENS == 128 && QUADS == 32 && STAGES * 2 * SIDE_BYTES == SHARED_BYTES, "the launcher agrees");

    static constexpr LaunchBounds gemm_plain_bounds = {128, 2};

    DEVICE static void gemm_plain(const GemmArgs& args) {
        __shared__ typename Tiling::TileTokens list;
        await_inputs();
        auto tile = Tiling::find_tile(args, list);
        int lane = lane_id(), first_quad = warp_id() % 2 * 16, first_token = warp_id() / 2 * 64;

        // A quad's rows lie eight apart, so that one lane gets all four sums. Pieces of 16 bytes are shuffled by their
        // row, so that neither the copies nor the reads meet in a bank.
        int piece = thread_id() % 8, copied = thread_id() / 8;
        u32 weights[8], inputs[8];  // in pieces
        UNROLL for (int i = 0; i < 8; i++) {
            int place = 16 * i + copied, row = 4 * (tile.first_quad + place / 32 * 8 + place % 8) + place / 8 % 4;
            weights[i] = (u32)min(row, tile.width - 1) * (args.columns / 8) + piece;
            inputs[i] = list.inputs()[place] + piece;
        }
        auto stage = [&](int slot, int column) {
            if (column < args.columns) {
                u8* to = shared_memory() + 2 * SIDE_BYTES * slot + copied * ROW_BYTES + 16 * (piece ^ copied % 8);
                bool inside = column + 8 * piece < args.columns;
                int skipped = inside ? 2 * column : -16 * piece;
                const u8 *matrix = tile.matrices[0] + skipped, *input = args.input.data + skipped;
                UNROLL for (int i = 0; i < 8; i++) {
                    copy16(to + 16 * i * ROW_BYTES, matrix + 16ull * weights[i], inside);
                    copy16(to + 16 * i * ROW_BYTES + SIDE_BYTES, input + 16ull * inputs[i], inside);
                }
            }
            commit_copies();
        };

        // Of one step of 16 columns: four tiles of 16 rows, and four of 16 tokens.
        u32 a[2][4][4], b[2][4][4];
        auto read = [&](int slot, int step) {
            const u8* from = shared_memory() + 2 * SIDE_BYTES * slot;
            const u8* rows = from + (4 * first_quad + lane % 16) * ROW_BYTES + 16 * ((2 * step + lane / 16) ^ lane % 8);
            const u8* tokens = from + SIDE_BYTES + (first_token + lane / 16 * 8 + lane % 8) * ROW_BYTES +
                               16 * ((2 * step + lane / 8 % 2) ^ lane % 8);
            UNROLL for (int i = 0; i < 4; i++) {
                load_tiles<false>(a[step % 2][i], rows + 16 * i * ROW_BYTES);
                load_tiles<false>(b[step % 2][i], tokens + 16 * i * ROW_BYTES);
            }
        };

        float sums[4][8][4] = {};
        UNROLL for (int slot = 0; slot < STAGES; slot++) stage(slot, slot * COLUMNS);
        await_copies<STAGES - 1>();
        __syncthreads();
        read(0, 0);
        NO_UNROLL for (int column = 0, slot = 0; column < args.columns; column += COLUMNS) {
            UNROLL for (int step = 0; step < 4; step++) {
                // The next step's operands are read first. Once a stage's last are in registers, it is filled again.
                if (step < 3) read(slot, step + 1);
                else {
                    await_copies<STAGES - 2>();
                    __syncthreads();
                    stage(slot, column + STAGES * COLUMNS);
                    slot = slot == STAGES - 1 ? 0 : slot + 1;
                    read(slot, 0);
                }
                UNROLL for (int i = 0; i < 32; i++) {
                    const u32* pair = b[step % 2][i % 8 / 2] + i % 2 * 2;
                    multiply_tiles(sums[i / 8][i % 8], a[step % 2][i / 8], pair[0], pair[1]);
                }
            }
        }
        start_next_kernel();
        UNROLL for (int half = 0; half < 2; half++) {
            Tiling::template store_quads<16>(
                args, tile, list, first_quad + 8 * half + lane / 4,
                [&](int i) { return first_token + i / 2 * 8 + lane % 4 * 2 + i % 2; },
                [&](int i) {
                    const float *low = sums[2 * half][i / 2] + i % 2, *high = sums[2 * half + 1][i / 2] + i % 2;
                    return make_float4(low[0], low[2], high[0], high[2]);
                });
        }
    }
};
