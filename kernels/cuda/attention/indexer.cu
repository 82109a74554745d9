// Chooses the blocks of tokens that each token attends to. Pooled keys are f16: [page, blocks of a page, WIDTH].

#include "attention/matmuls.cuh"
#include "attention/pages.cuh"
#include "attention/rope.cuh"
#include "attention/softmax.cuh"
#include "common/common.cuh"
#include "common/history.cuh"
#include "common/radix.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

// WIDTH: the values in one of the indexer's heads.
// TILES: the indexer's heads, each of which is a tile of queries.
// KEYS: the keys that a warp scores at a time: 32.
// SCORE_WARPS: the warps in a block of `index_score`.
// SHARED_BYTES: the dynamic shared memory that the launcher asks for, for `index_score`.
template <int WIDTH, int TILES, int KEYS, int SCORE_WARPS, int SHARED_BYTES> struct Kernels {
    using Matmuls = WarpMatmuls<WIDTH, TILES, KEYS>;
    using Scores = Fragments<TILES, KEYS>;
    static constexpr int PITCH = pitch_of(WIDTH);

    static_assert(2 * (16 * TILES + SCORE_WARPS * KEYS) * PITCH == SHARED_BYTES, "the launcher adds up the same parts");

    DEVICE static u16* pooled_key(const IndexerArgs& args, int sequence, int block) {
        int bits = args.selection.block_bits, position = block << bits;
        return args.pooled +
               (((u64)page_of(args.pages, sequence, position) * PAGE_TOKENS + position % PAGE_TOKENS) >> bits) * WIDTH;
    }

    DEVICE static int whole_blocks(const IndexerArgs& args, int position) {
        return (position + 1) >> args.selection.block_bits;
    }

    static constexpr LaunchBounds index_prepare_bounds = {32 * (TILES + 1), 1};

    // Norms and turns the queries, and pools the block that a token completes.
    // Grid: rows; a warp for each head and the key.
    DEVICE static void index_prepare(const IndexerArgs& args) {
        __shared__ float4 mean[WIDTH / 4];
        start_next_kernel();
        int row = blockIdx.x, head = warp_id(), tokens = args.selection.block_tokens;
        StepRow step = args.steps[row];
        bool is_query = head < TILES;
        if (!is_query && (step.position + 1) % tokens) return await_inputs();
        HeadMap<WIDTH> map(is_query ? args.query_norm : args.key_norm, args.rope,
                           is_query ? step.position : step.position + 1 - tokens,
                           is_query ? step.shift : step.block_shift);
        await_inputs();
        float values[1][WIDTH / 32];
        if (is_query) {
            map.apply(values, [&](int, int i) { return load(args.query, row, head * WIDTH + i); });
            return store_head(args.queries + ((u64)row * TILES + head) * WIDTH, values[0]);
        }
        for (int quad = lane_id(); quad < WIDTH / 4; quad += 32) {
            float4 sum = splat(0.0f);
            UNROLL_BY(4) for (int back = tokens - 1; back >= 0; back--) {
                sum = add_scaled(sum, recall(args.history, step, row, back, 4 * quad), 1.0f / tokens);
            }
            mean[quad] = sum;
        }
        sync_warp();
        map.apply(values, [&](int, int i) { return ((const float*)mean)[i]; });
        store_head(pooled_key(args, step.sequence, step.position / tokens), values[0]);
    }

    static constexpr LaunchBounds index_score_bounds = {32 * SCORE_WARPS, 3};

    // Each head of up to 16 tokens is a tile of queries, and each warp takes its own keys.
    // Grid: shares of the blocks; runs of `rows_per_block` rows.
    DEVICE static void index_score(const IndexerArgs& args) {
        constexpr int PIECES = WIDTH / 8;
        start_next_kernel();
        u16* queries = (u16*)shared_memory();
        u16* keys = queries + (16 * TILES + KEYS * warp_id()) * PITCH;
        int first_row = args.first_row + blockIdx.y * args.rows_per_block,
            rows = min(args.rows_per_block, args.end_row - first_row);
        StepRow last = args.steps[first_row + rows - 1];
        int blocks = whole_blocks(args, last.position), stride = gridDim.x * SCORE_WARPS * KEYS;
        await_inputs();
        if (blocks <= args.selection.budget || (int)blockIdx.x * SCORE_WARPS * KEYS >= blocks) return;

        for (int item = thread_id(); item < 16 * TILES * PIECES; item += 32 * SCORE_WARPS) {
            int query = item / PIECES, column = item % PIECES * 8, row = first_row + min(query % 16, rows - 1);
            copy16(queries + query * PITCH + column, args.queries + ((u64)row * TILES + query / 16) * WIDTH + column);
        }
        auto stage_keys = [&](int first) {
            if (first < blocks) {
                u64 own = (u64)pooled_key(args, last.sequence, min(first + lane_id(), blocks - 1));
                UNROLL for (int turn = 0; turn < PIECES; turn++) {
                    int item = 32 * turn + lane_id(), key = item / PIECES, column = item % PIECES * 8;
                    copy16(keys + key * PITCH + column, (const u16*)shuffle(own, key) + column);
                }
            }
            commit_copies();
        };
        int first = (blockIdx.x * SCORE_WARPS + warp_id()) * KEYS;
        stage_keys(first);
        await_copies<0>();
        __syncthreads();
        for (; first < blocks; first += stride) {
            await_copies<0>();
            sync_warp();
            Scores scores = {};
            Matmuls::score_keys(scores, queries, keys);
            sync_warp();
            stage_keys(first + stride);
            UNROLL for (int entry = 0; entry < KEYS / 4; entry++) {
                int row = entry % 2 * 8 + lane_id() / 4, block = first + entry / 2 * 8 + lane_id() % 4 * 2;
                float2 sum = make_float2(0.0f, 0.0f);
                UNROLL for (int head = 0; head < TILES; head++) {
                    sum.x += fmaxf(scores[head][entry / 2][entry % 2 * 2], 0.0f),
                        sum.y += fmaxf(scores[head][entry / 2][entry % 2 * 2 + 1], 0.0f);
                }
                if (row < rows) {
                    *(float2*)(args.scores + (u64)(first_row - args.first_row + row) * args.score_pitch + block) = sum;
                }
            }
        }
    }

    // A thread of `index_select` takes every `blockDim.x`-th run of eight blocks, and keeps its first few runs in
    // registers.
    static constexpr int RUN = 8, HELD_RUNS = 4;

    // Scores as `ordered_bits`, and 0 beyond the last.
    struct Run {
        u32 keys[RUN];
    };

    DEVICE static int first_of_run(int turn) { return RUN * (turn * blockDim.x + thread_id()); }

    // Reads this thread's run number `turn`. Without `scores` all blocks are equal.
    DEVICE static Run read_run(const float* scores, int blocks, int turn) {
        Run run;
        int first = first_of_run(turn);
        UNROLL for (int i = 0; i < RUN; i += 4) {
            float4 four = scores && first < blocks ? load4(scores, first + i) : splat(0.0f);
            float values[4] = {four.x, four.y, four.z, four.w};
            // No score is negative.
            UNROLL for (int j = 0; j < 4; j++) {
                run.keys[i + j] = first + i + j < blocks ? __float_as_uint(values[j]) | 1u << 31 : 0;
            }
        }
        return run;
    }

    static constexpr LaunchBounds index_select_bounds = {1024, 1};

    // Writes a token's blocks in ascending order, the open one last, as a list or as a mask. Grid: rows.
    DEVICE static void index_select(const IndexerArgs& args) {
        start_next_kernel();
        const Selection& selection = args.selection;
        int row = args.first_row + blockIdx.x, blocks = whole_blocks(args, args.steps[row].position);
        int end = selection.mask ? 32 * selection.mask_words : blocks + 1, turns = divide_up(end, RUN * blockDim.x);
        const float* scores = blocks > selection.budget ? args.scores + (u64)blockIdx.x * args.score_pitch : nullptr;
        await_inputs();

        Run held[HELD_RUNS];
        UNROLL for (int turn = 0; turn < HELD_RUNS; turn++) {
            if (turn < turns) held[turn] = read_run(scores, blocks, turn);
        }
        auto for_each_run = [&](auto visit) INLINED {
            UNROLL for (int turn = 0; turn < HELD_RUNS; turn++) {
                if (turn < turns) visit(first_of_run(turn), held[turn]);
            }
            NO_UNROLL for (int turn = HELD_RUNS; turn < turns; turn++) {
                visit(first_of_run(turn), read_run(scores, blocks, turn));
            }
        };
        Cut cut = {0, 0};
        if (scores) {
            cut = find_cut(selection.budget, [&](auto visit) INLINED {
                for_each_run([&](int first, const Run& run) INLINED {
                    if (first >= blocks) return;
                    UNROLL for (u32 key : run.keys) visit(key);
                });
            });
        }

        int all_above = 0, all_ties = 0;
        for_each_run([&](int first, const Run& run) INLINED {
            u32 chosen = 0, tied = 0;
            UNROLL for (int i = 0; i < RUN; i++) {
                chosen |= (u32)(run.keys[i] > cut.key) << i, tied |= (u32)(run.keys[i] == cut.key) << i;
            }
            // Both counts in one sum.
            int total, before = block_sum_below(__popc(chosen) | __popc(tied) << 16, total);
            int ties = all_ties + (before >> 16), place = all_above + (before & 0xFFFF) + min(ties, cut.ties);
            all_above += total & 0xFFFF, all_ties += total >> 16;
            for (; tied && ties < cut.ties; tied &= tied - 1, ties++) chosen |= tied & -tied;
            if ((u32)(blocks - first) < RUN) chosen |= 1 << (blocks - first);
            if (selection.mask && first < end) ((u8*)(selection.mask + row * selection.mask_words))[first / 8] = chosen;
            for (; !selection.mask && chosen; chosen &= chosen - 1) {
                selection.blocks[row * (selection.budget + 1) + place++] = first + __ffs(chosen) - 1;
            }
        });
    }
};
