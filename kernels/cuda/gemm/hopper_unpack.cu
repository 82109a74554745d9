// Writes matrices out in f16, as hopper_dense.cu and hopper_hyper_connection.cu read them: [splits, steps of 64
// columns, bands of 16 rows, 128 bytes].
//
// A band's rows are ordered so that a lane of `wgmma` ends with four adjacent ones, and have its 128-byte swizzle.
// What lies beyond a matrix's rows or a split's columns is 0. With `remainders`, as many splits again hold what
// rounding took away from f32 weights. With `mixes`, a lane ends with eight adjacent rows of two bands, and supplies
// eight adjacent columns of every 32.

#include "common/common.cuh"
#include "common/formats.cuh"
#include "common/known_formats.cuh"
#include "gemm/half_groups.cuh"
#include "generated/arguments.cuh"

constexpr int WARPS = 8, BAND_PIECES = 16 * 8;

// FORMATS: a bit for each format that the matrices may have.
template <int FORMATS> struct Kernels {
    static constexpr LaunchBounds unpack_bands_bounds = {32 * WARPS, 4};

    // Grid: each matrix's bands in turn; the splits' steps in eights, a warp each.
    DEVICE static void unpack_bands(const UnpackBandsArgs& args) {
        __shared__ uint4 pieces[WARPS][BAND_PIECES];
        start_next_kernel();
        int index = 0;
        while ((int)blockIdx.x >= args.matrices[index].end_block) index++;
        const BandedMatrix& matrix = args.matrices[index];
        int band = blockIdx.x - matrix.first_block, place = lane_id() / 2;
        int lane = place % 8 / 2, row = (args.mixes ? band / 2 * 32 + 8 * lane + band % 2 * 4 : 16 * band + 4 * lane) +
                                        place / 8 * 2 + place % 2;
        int groups = args.columns / 32, steps = divide_up(groups, 2), step = blockIdx.y * WARPS + warp_id();
        int split = step / steps, splits = args.splits << args.remainders, group = step % steps * 2 + lane_id() % 2;

        with_format<FORMATS>(matrix.format, [](auto known) { stage_grid<decltype(known)::value>(); });
        __syncthreads();
        u32 pairs[4][4] = {};
        bool remainder = split >= args.splits;
        if (row < matrix.rows && split < splits && group < groups && (!remainder || matrix.format == F32)) {
            with_format<FORMATS>(matrix.format, [&](auto known) {
                constexpr int FORMAT = decltype(known)::value;
                HalfGroup<FORMAT> values;
                values.read(matrix.weights + (u64)row * bytes_of(FORMAT, args.splits * args.columns),
                            (split - remainder * args.splits) * groups + group, remainder);
                UNROLL for (int i = 0; i < 4; i++) values.eight(pairs[i], i);
            });
        }
        // By way of shared memory, the warp's stores fill whole lines.
        UNROLL for (int i = 0; i < 4; i++) {
            auto pair = [&](int j) { return args.mixes ? pairs[j][i] : pairs[i][j]; };
            pieces[warp_id()][8 * place + ((lane_id() % 2 * 4 + i) ^ place % 8)] =
                make_uint4(pair(0), pair(1), pair(2), pair(3));
        }
        sync_warp();
        await_inputs();
        if (split >= splits) return;
        uint4* to = (uint4*)args.output +
                    ((u64)step * args.bands + matrix.first_band + band * matrix.bands_apart) * BAND_PIECES;
        UNROLL for (int i = 0; i < 4; i++) to[32 * i + lane_id()] = pieces[warp_id()][32 * i + lane_id()];
    }
};
