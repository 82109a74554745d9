// Flash attention among all patches of an image. `by_head` is f16: [(query, key, value), heads, patches, WIDTH].

#include "attention/angle.cuh"
#include "attention/matmuls.cuh"
#include "attention/softmax.cuh"
#include "common/common.cuh"
#include "encoder/patches.cuh"
#include "generated/arguments.cuh"

// VALUES: the values in a head. Zeros fill it to WIDTH, which the matrix units take.
// TILES: the tiles of 16 queries that each of the four warps has.
// KEYS: the keys that are multiplied at a time.
// SHARED_BYTES: the dynamic shared memory that the launcher asks for.
template <int VALUES, int TILES, int KEYS, int SHARED_BYTES> struct Kernels {
    static constexpr int WIDTH = divide_up(VALUES, 16) * 16, PITCH = pitch_of(WIDTH), PIECES = WIDTH / 8;
    static constexpr int THREADS = 128, QUERIES = 64 * TILES;
    using Matmuls = WarpMatmuls<WIDTH, TILES, KEYS>;

    static_assert(2 * (QUERIES + 2 * KEYS) * PITCH == SHARED_BYTES, "the launcher adds up the same parts");

    DEVICE static int patches_of(const PatchAttentionArgs& args) { return 4 * args.grid.rows * args.grid.columns; }

    static constexpr LaunchBounds turn_patches_bounds = {256, 4};

    // Adds the bias, turns queries and keys, and sorts all by head. A thread takes two pairs at a time. Grid: patches.
    DEVICE static void turn_patches(const PatchAttentionArgs& args) {
        constexpr int PAIRS = VALUES / 2;
        __shared__ float cosines[PAIRS], sines[PAIRS];
        begin_kernel();
        int patch = blockIdx.x;
        if (thread_id() < PAIRS) {
            int axis = thread_id() / (PAIRS / 2);
            float angle = reduced_angle(place_of(args.grid, patch, axis), args.frequencies[thread_id() % (PAIRS / 2)]);
            cosines[thread_id()] = __cosf(angle), sines[thread_id()] = __sinf(angle);
        }
        __syncthreads();
        const u16* row = args.qkv + (u64)patch * 3 * args.heads * VALUES;
        for (int item = thread_id(); item < 3 * args.heads * WIDTH / 4; item += 256) {
            int head = item / (WIDTH / 4), pair = item % (WIDTH / 4) * 2, at = head * VALUES + pair;
            u16* to = args.by_head + ((u64)head * patches_of(args) + patch) * WIDTH;
            if (pair >= PAIRS) {
                *(uint2*)(to + 2 * pair) = make_uint2(0, 0);
                continue;
            }
            float4 x = from_halves(make_uint2(*(const u32*)(row + at), *(const u32*)(row + at + PAIRS)));
            const float* bias = args.bias + at;
            x = add_scaled(x, make_float4(bias[0], bias[1], bias[PAIRS], bias[PAIRS + 1]), 1.0f);
            if (head < 2 * args.heads) {
                const float *c = cosines + pair, *s = sines + pair;
                x = make_float4(x.x * c[0] - x.z * s[0], x.y * c[1] - x.w * s[1], x.z * c[0] + x.x * s[0],
                                x.w * c[1] + x.y * s[1]);
            }
            *(u32*)(to + pair) = to_finite_halves(x.x, x.y), *(u32*)(to + PAIRS + pair) = to_finite_halves(x.z, x.w);
        }
    }

    // Starts to copy ROWS rows from `first` on to shared memory. Those from `end` on become zeros.
    template <int ROWS> DEVICE static void stage(u16* to, const u16* rows, int first, int end) {
        if (first < end) {
            UNROLL for (int turn = 0; turn < divide_up(ROWS * PIECES, THREADS); turn++) {
                int item = turn * THREADS + thread_id(), row = item / PIECES;
                bool exists = first + row < end;
                if (ROWS * PIECES % THREADS == 0 || row < ROWS) {
                    copy16(to + row * PITCH + item % PIECES * 8, rows + (exists ? first * WIDTH + 8 * item : 0),
                           exists);
                }
            }
        }
        commit_copies();
    }

    static constexpr LaunchBounds attend_patches_bounds = {THREADS, 2};

    // Grid: runs of QUERIES patches; heads.
    DEVICE static void attend_patches(const PatchAttentionArgs& args) {
        u16 *queries = Matmuls::tile_memory(), *keys = queries + QUERIES * PITCH, *values = keys + KEYS * PITCH;
        int patches = patches_of(args), head = blockIdx.y, first_query = blockIdx.x * QUERIES;
        auto rows_of = [&](int side) { return args.by_head + (u64)(side * args.heads + head) * patches * WIDTH; };
        await_inputs();
        stage<QUERIES>(queries, rows_of(0), first_query, patches);
        stage<KEYS>(keys, rows_of(1), 0, patches);

        Softmax<WIDTH, TILES, KEYS, MATRIX_UNITS> softmax(args.scale);
        typename Matmuls::Outputs outputs = {};
        NO_UNROLL for (int key = 0; key < patches; key += KEYS) {
            // The values arrive while the keys are in use, and the next keys while the values are.
            await_copies<0>();
            __syncthreads();
            stage<KEYS>(values, rows_of(2), key, patches);
            typename Matmuls::Scores scores = {};
            Matmuls::score_own_keys(scores, queries, keys);
            await_copies<0>();
            __syncthreads();
            stage<KEYS>(keys, rows_of(1), key + KEYS, patches);
            if (key + KEYS > patches) {
                UNROLL for (int i = 0; i < TILES * KEYS / 2; i++) {
                    int eight = i / 4 % (KEYS / 8);
                    bool exists = key + 8 * eight + lane_id() % 4 * 2 + i % 2 < patches;
                    if (!exists) scores[i / (KEYS / 2)][eight][i % 4] = MINUS_INFINITY;
                }
            }
            softmax.weigh(scores, outputs);
            Matmuls::add_values(outputs, scores, values);
        }
        start_next_kernel();

        UNROLL for (int i = 0; i < 2 * TILES; i++) {
            int patch = first_query + 16 * TILES * warp_id() + 8 * i + lane_id() / 4;
            float inverse = 1.0f / warp_sum(softmax.totals[i], 4);
            UNROLL for (int eight = 0; eight < divide_up(VALUES, 8); eight++) {
                int column = 8 * eight + lane_id() % 4 * 2;
                const float* pair = outputs[i / 2][eight] + i % 2 * 2;
                if (patch < patches && column < VALUES) {
                    *(u32*)(args.output + ((u64)patch * args.heads + head) * VALUES + column) =
                        to_finite_halves(pair[0] * inverse, pair[1] * inverse);
                }
            }
        }
    }
};
