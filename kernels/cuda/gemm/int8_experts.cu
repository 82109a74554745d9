// The grouped int8 GEMM of a prompt's Q2_0 experts, from Ampere on. It gives the bits of gemm/int8.cu.
//
// That format is so quick to unpack that gathering its operands would take half of a warp's time. So blocks stay
// resident, and their warps share the jobs: one lists each tile's tokens, three copy its steps of 128 columns to a ring
// of STAGES in shared memory, and eight multiply. The input's codes are in the order of `shuffled_q2_0`.

#include "common/common.cuh"
#include "common/formats.cuh"
#include "common/quantize.cuh"
#include "gemm/int8_cores.cuh"
#include "gemm/int8_groups.cuh"
#include "gemm/int8_tile.cuh"
#include "gemm/tile_queue.cuh"
#include "generated/arguments.cuh"

constexpr int STEP = 128, STEP_BYTES = bytes_of(Q2_0, STEP);  // of a row
constexpr int MULTIPLYING_WARPS = 8, COPYING_THREADS = 96;

// The same value, which the compiler must now keep in a register. It would work it out anew in each turn of a loop.
DEVICE u32 held(u32 value) { return shuffle(value, lane_id()); }

// TOKENS, GATED: as gemm/tiling.cuh describes them.
// WHOLE: each record of the input has one scale.
// SPAN: the steps whose weights are copied at once. It divides a row's steps.
// STAGES: the steps that the ring holds.
// SHARED_BYTES: the dynamic shared memory that the launcher asks for.
template <int TOKENS, bool GATED, bool WHOLE, int SPAN, int STAGES, int SHARED_BYTES> struct Kernels {
    using Block = Int8Tile<Q2_0, TOKENS, 8 * MULTIPLYING_WARPS, GATED, false, true>;
    using Products = Core<WHOLE ? FOR_A_RECORD : FOR_TWO_GROUPS, TOKENS>;
    using Queue = TileQueue<typename Block::Tiling, TOKENS, GATED ? 2 : 3>;
    using Work = typename Queue::Work;

    static constexpr int SPAN_BYTES = SPAN * STEP_BYTES, PLACES = divide_up(STAGES + SPAN - 1, SPAN);
    // Of 16 bytes, which hold a span wherever it begins. An odd count spreads the rows over the banks.
    static constexpr int PIECES = divide_up(SPAN_BYTES + 16 - (SPAN_BYTES & -SPAN_BYTES), 16), PITCH = 16 * PIECES;

    // Of a warp's rows, in one record.
    struct alignas(16) Scales {
        float of_slots[32];

        DEVICE void get_scales(RowScales (&rows)[8], int, int octet) const {
            load_scales(rows, of_slots + 8 * octet, of_slots + 8 * octet);
        }
    };

    struct Pipeline {
        Record tokens[STAGES][2][TOKENS];
        uint4 rows[PLACES][32 * MULTIPLYING_WARPS][PIECES];  // a warp's are `[round, g]`
        Scales scales[MULTIPLYING_WARPS][2];
        Queue queue;
        Barrier landed[STAGES], released[STAGES];
    };
    static_assert(sizeof(Pipeline) <= SHARED_BYTES, "the launcher adds up the same parts");

    // Where a block's step lies in the ring, and how far into its span.
    struct Cursor {
        u32 stage = 0, lap = 0, place = 0, within = 0;

        DEVICE void advance() {
            if (++stage == STAGES) stage = 0, lap++;
            if (++within < SPAN) return;
            within = 0, place = place + 1 == PLACES ? 0 : place + 1;
        }
    };

    // A thread has one piece of every ROWS-th row, and one of every eighth token. Its rows are a multiple of 16 bytes
    // apart, so they all begin alike within a piece.
    DEVICE static void copy_tile(Pipeline& pipeline, const GemmArgs& args, const Work& work, Cursor& at) {
        constexpr int ROWS = COPYING_THREADS / PIECES / 16 * 16, RECORD_PIECES = sizeof(Record) / 16;
        int thread = thread_id() - 32 * MULTIPLYING_WARPS, slot = thread / PIECES, token = thread / (2 * RECORD_PIECES);
        int piece = thread % (2 * RECORD_PIECES);
        typename Block::Tile tile = work.tile;
        int tokens = token < 8 ? tile.tokens : 0;
        int quads = slot < ROWS ? tile.width / Block::Tiling::QUAD_OUTPUTS - tile.first_quad : 0;
        u32 inputs[TOKENS / 8], apart = ROWS / 4 * Block::Tiling::QUAD_OUTPUTS * bytes_of(Q2_0, args.columns);
        UNROLL for (int i = 0; i < TOKENS / 8; i++) inputs[i] = work.list.inputs()[8 * i + token % 8];
        const u8* row = Block::row_at(args, tile, 0, slot / 8 % 4, slot % 8);
        const uint4* records = (const uint4*)args.input.data + piece;
        NO_UNROLL for (int left = args.columns / STEP; left; left--, at.advance(), records += 2 * RECORD_PIECES) {
            if (at.lap) pipeline.released[at.stage].await_asleep(at.lap - 1);
            if (at.within == 0) {
                const u8* from = (const u8*)((u64)row & ~15ull) + 16 * (thread % PIECES);
                uint4* to = pipeline.rows[at.place][0] + thread;
                UNROLL for (int i = 0; i < 32 * MULTIPLYING_WARPS / ROWS; i++) {
                    if (i * ROWS / 4 < quads) copy16(to + i * ROWS * PIECES, from + i * apart);
                }
                row += SPAN_BYTES;
            }
            uint4* to = (uint4*)&pipeline.tokens[at.stage][piece / RECORD_PIECES][token] + piece % RECORD_PIECES;
            UNROLL for (int i = 0; i < TOKENS / 8; i++) {
                if (8 * i + token < tokens) copy16(to + 8 * i * RECORD_PIECES, records + inputs[i]);
            }
            pipeline.landed[at.stage].arrive_after_copies();
        }
    }

    DEVICE static void multiply_tile(Pipeline& pipeline, const GemmArgs& args, const Work& work, Cursor& at) {
        int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4;
        int count = shuffle(work.tile.has(8 * warp) ? work.tile.tokens : 0, 0);
        // This lane's rows of the first two rounds, from the start of a place in the ring. They include their skews.
        u32 rows[2];
        UNROLL for (int round = 0; round < 2; round++) {
            u32 skew = (u32)(u64)Block::row_of(args, work.tile, round) & 15;
            rows[round] = held((32 * warp + 8 * round + g) * PITCH + skew);
        }
        u32 slot = held(64 * warp + slot_of(t, g));
        Products products;
        NO_UNROLL for (int left = args.columns / STEP; left; left--, at.advance()) {
            const u8* place = (const u8*)pipeline.rows[at.place] + at.within * STEP_BYTES;
            pipeline.landed[at.stage].await(at.lap);
            const u8* own = place + (t % 2 ? rows[1] : rows[0]) + t / 2 * 16 * PITCH;
            float scales[2] = {load_half(own), load_half(own + block_bytes(Q2_0))};
            UNROLL for (int half = 0; half < 2; half++) {
                UNROLL for (int round = 0; round < 4; round++) {
                    const u8* blocks = place + rows[round % 2] + round / 2 * 16 * PITCH;
                    shuffled_q2_0(products.weights[0][round], blocks + half * block_bytes(Q2_0));
                }
                if (!half) {
                    float* to = (float*)pipeline.scales + slot;
                    UNROLL for (int i = 0; i < 2; i++) to[32 * i] = scales[i] * EVERY_FOURTH_UNIT;
                    sync_warp();
                }
                products.template multiply<0>(pipeline.scales[warp][half], pipeline.tokens[at.stage][half], count,
                                              [] {});
            }
            pipeline.released[at.stage].arrive_as_warp();
            if (at.within < SPAN - 1) continue;
            UNROLL for (u32& row : rows) row = (row & ~15) | ((row + SPAN_BYTES) & 15);
        }
        Block::store_sums(args, work.tile, work.list, products);
    }

    static constexpr LaunchBounds gemm_int8_experts_bounds = {32 * MULTIPLYING_WARPS + COPYING_THREADS + 32, 1};

    // Grid: at most a block for each SM.
    DEVICE static void gemm_int8_experts(const GemmArgs& args) {
        Pipeline& pipeline = *(Pipeline*)shared_memory();
        if (thread_id() < STAGES) {
            pipeline.landed[thread_id()].expect(COPYING_THREADS);
            pipeline.released[thread_id()].expect(MULTIPLYING_WARPS);
        }
        pipeline.queue.open(MULTIPLYING_WARPS + COPYING_THREADS / 32);
        __syncthreads();
        begin_kernel();
        int warp = shuffle(warp_id(), 0);
        Cursor at;
        if (warp < MULTIPLYING_WARPS) {
            pipeline.queue.for_each([&](const Work& work, u32) INLINED { multiply_tile(pipeline, args, work, at); });
        } else if (warp < MULTIPLYING_WARPS + COPYING_THREADS / 32) {
            pipeline.queue.for_each([&](const Work& work, u32) INLINED { copy_tile(pipeline, args, work, at); });
            commit_copies(), await_copies<0>();
        } else pipeline.queue.fill(args);
    }
};
