// A GEMM of up to four unquantized rows, such as a hyper-connection's inject matrix. Reading the inputs
// bounds it. A warp has a few tokens, and its lanes share the columns.

#include "common/common.cuh"
#include "common/formats.cuh"
#include "gemm/tiling.cuh"
#include "generated/arguments.cuh"

// FORMAT, TOKENS: as gemm/tiling.cuh describes them.
// INPUT_FORMAT: F16 or F32.
template <int FORMAT, int TOKENS, int INPUT_FORMAT> struct Kernels {
    using Tiling = GemmTiling<FORMAT, FORMAT, TOKENS, 1, false, false, false>;

    static constexpr int THREADS = 256, MINE = TOKENS / (THREADS / 32);

    static constexpr LaunchBounds gemm_few_rows_bounds = {THREADS, 2};

    DEVICE static void gemm_few_rows(const GemmArgs& args) {
        __shared__ typename Tiling::TileTokens list;
        begin_kernel();
        auto tile = Tiling::find_tile(args, list);
        const u8 *rows[4], *inputs[MINE];
        UNROLL for (int i = 0; i < 4; i++) rows[i] = tile.row(args, 0, min(i, tile.width - 1));
        UNROLL for (int i = 0; i < MINE; i++) inputs[i] = args.input.data + 16ull * list.inputs()[MINE * warp_id() + i];
        float sums[MINE][4] = {};
        UNROLL_BY(2) for (int eight = lane_id(); eight < args.columns / 8; eight += 32) {
            float4 x[MINE][2], weights[2];
            UNROLL for (int i = 0; i < MINE; i++) load_eight<INPUT_FORMAT>(x[i], inputs[i], eight);
            UNROLL for (int row = 0; row < 4; row++) {
                load_eight<FORMAT>(weights, rows[row], eight);
                UNROLL for (int i = 0; i < MINE; i++) {
                    sums[i][row] = dot(weights[1], x[i][1], dot(weights[0], x[i][0], sums[i][row]));
                }
            }
        }
        UNROLL for (int i = 0; i < 4 * MINE; i++) sums[i / 4][i % 4] = warp_sum(sums[i / 4][i % 4]);
        if (lane_id() > 0) return;
        Tiling::template store_quads<MINE>(
            args, tile, list, 0, [](int i) { return MINE * warp_id() + i; },
            [&](int i) { return make_float4(sums[i][0], sums[i][1], sums[i][2], sums[i][3]); });
    }
};
