// A prompt's flash attention on Hopper, where a block's four warps multiply together with `wgmma`.

#include "attention/flash.cuh"
#include "attention/softmax.cuh"
#include "common/common.cuh"
#include "platform/hopper.cuh"

// What `WarpMatmuls` of attention/matmuls.cuh does, for a warpgroup.
template <int WIDTH, int WARPS, int TILES, int KEYS> struct WarpgroupMatmuls {
    using Scores = Fragments<TILES, KEYS>;
    using Outputs = Fragments<TILES, WIDTH>;
    static constexpr int SKIPPED_BYTES = 1024;  // what `tile_memory` may skip

    static_assert(WARPS == 4 && TILES == 1 && KEYS == 64 && WIDTH % 64 == 0, "the shapes that have instructions");

    template <int ROWS> DEVICE static int place_of(int row, int column) { return operand_place<ROWS>(row, column); }
    DEVICE static constexpr int tile_values(int rows) { return rows * WIDTH; }
    DEVICE static u16* tile_memory() { return (u16*)operand_memory(); }
    DEVICE static void publish_tile() { publish_to_matrix_units(); }

    DEVICE static void score_own_keys(Scores& scores, const u16* queries, const u16* keys) {
        Operand<16 * WARPS> left(queries);
        Operand<KEYS> right(keys);
        start_adding(scores[0], [&] {
            UNROLL for (int column = 0; column < WIDTH; column += 16) {
                add_by_rows(scores[0], left.at(0, column), right.at(0, column));
            }
        });
        await_matmuls(scores[0]);
    }

    DEVICE static void add_values(Outputs& outputs, const Scores& weights, const u16* values) {
        u32 a[KEYS / 16][4];
        UNROLL for (int index = 0; index < KEYS / 16; index++) pack_weights(a[index], weights[0], index);
        pin(a);
        start_adding(outputs[0], [&] {
            UNROLL for (int index = 0; index < KEYS / 16; index++) {
                add_by_columns(outputs[0], a[index], Operand<KEYS>(values).at(16 * index, 0));
            }
        });
        await_matmuls(outputs[0]);
    }
};

// attention/flash.cuh describes the parameters.
template <int WIDTH, bool KV_INT8, bool SPILLS, bool SINGLE, bool APPENDS, bool FEW_HEADS, bool MASKED, int WARPS,
          int TILES, int KEYS, int SHARED_BYTES>
struct Kernels : FlashAttention<WarpgroupMatmuls<WIDTH, WARPS, TILES, KEYS>, WIDTH, KV_INT8, SPILLS, SINGLE, APPENDS,
                                FEW_HEADS, MASKED, WARPS, TILES, KEYS, SHARED_BYTES> {};
