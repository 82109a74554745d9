// Decodes a row of a table for each token. Grid: rows.

#include "common/common.cuh"
#include "common/formats.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

// FORMAT: the table's block format.
template <int FORMAT> struct Kernels {
    static constexpr LaunchBounds embed_bounds = {128, 4};

    DEVICE static void embed(const EmbedArgs& args) {
        __shared__ float4
            decoded[4][32][9];  // by way of these, a warp's stores fill whole lines; the ninth spreads the banks
        stage_grid<FORMAT>();
        __syncthreads();
        begin_kernel();
        const u8* row = args.table + (u64)(args.steps ? args.steps[blockIdx.x].token : blockIdx.x) * args.row_bytes;
        for (int first = 32 * warp_id(); 32 * first < args.output.width; first += 128) {
            float4 values[8];
            decode<FORMAT>(values, row, (first + lane_id()) % (args.columns / 32));
            UNROLL for (int i = 0; i < 8; i++) decoded[warp_id()][lane_id()][i] = times(values[i], args.scale);
            sync_warp();
            UNROLL for (int i = 0; i < 8; i++) {
                int quad = 32 * i + lane_id(), column = 32 * first + 4 * quad;
                if (column < args.output.width) {
                    store4(args.output, blockIdx.x, column, decoded[warp_id()][quad / 8][quad % 8]);
                }
            }
            sync_warp();
        }
    }
};
