// The delta net's scan over a prompt on Hopper, where four warps multiply together with `wgmma`.

#include "common/common.cuh"
#include "delta/head.cuh"
#include "delta/scan.cuh"
#include "platform/hopper.cuh"

// The `Matmuls` of `DeltaScan`, for a warpgroup.
template <int WIDTH, int WARPS> struct WarpgroupMatmuls {
    typedef float State[WIDTH / 8][4];
    static constexpr int SKIPPED_BYTES = 1024;  // what `stage_memory` may skip

    static_assert(WARPS == 4 && WIDTH == 128, "the shapes that have instructions");
    static constexpr int ALIGNMENT = 1024, PITCH = WIDTH;

    DEVICE static u8* stage_memory() { return operand_memory(); }
    DEVICE static int place_of(int row, int column) { return operand_place<2 * SPAN>(row, column); }
    DEVICE static void publish_stage() { publish_to_matrix_units(); }
    template <class Sums> DEVICE static void await_sums(Sums& sums) { await_matmuls(sums); }

    DEVICE static void read_state(float (&sums)[4][4], const State& state, const u16* vectors) {
        u32 a[WIDTH / 16][4];
        UNROLL for (int index = 0; index < WIDTH / 16; index++) {
            pack_sums(a[index], state[2 * index], state[2 * index + 1]);
        }
        pin(a);
        start_adding(sums, [&] {
            UNROLL for (int index = 0; index < WIDTH / 16; index++) {
                add_by_rows(sums, a[index], Operand<2 * SPAN>(vectors).at(0, 16 * index));
            }
        });
    }

    DEVICE static void update_state(State& state, u32 (&changes)[1][4], const u16* vectors) {
        pin(changes);
        start_adding(state, [&] { add_by_columns(state, changes[0], Operand<2 * SPAN>(vectors).at(0, 0)); });
    }
};

// delta/scan.cuh describes the parameters.
template <int WIDTH, int WARPS, int STAGES, int SHARED_BYTES>
struct Kernels : DeltaScan<WarpgroupMatmuls<WIDTH, WARPS>, WIDTH, WARPS, STAGES, SHARED_BYTES> {};
