// The grouped GEMM of a prompt's experts on Hopper's `wgmma`. Blocks stay resident and draw tiles from a counter.
//
// One warp lists each tile's tokens. Its steps then pass through a ring of STAGES in shared memory: a team (a
// warpgroup) copies tokens and weights, a warp hands what has landed to the matrix units, and two teams unpack and
// multiply. Weights are quantized, and widths are whole steps. The input's columns lie as `ordered_pair` says, and so
// do GATED results.
//
// It is bound by unpacking and by shared memory: the matrix units are busy for 35 to 55% of its time.

#include "common/common.cuh"
#include "common/formats.cuh"
#include "common/rows.cuh"
#include "gemm/half_groups.cuh"
#include "gemm/hopper_table_groups.cuh"
#include "gemm/mma_epilogue.cuh"
#include "gemm/tile_queue.cuh"
#include "gemm/tiling.cuh"
#include "generated/arguments.cuh"
#include "platform/hopper.cuh"

// This kernel unpacks faster with more loads and less arithmetic.
template <> struct ReadsHalfWords<2> : Constant<true> {};

// FORMAT, SECOND_FORMAT, TOKENS, QUADS, GATED, MIXED, GROUPED: as gemm/tiling.cuh describes them.
// SPAN: the steps whose weights are copied at once. It divides a row's steps.
// STAGES: the steps that the ring holds.
// TABLE_BYTES: the size of each format's table of values.
// SHARED_BYTES: the dynamic shared memory that the launcher asks for.
template <int FORMAT, int SECOND_FORMAT, int TOKENS, int QUADS, bool GATED, bool MIXED, bool GROUPED, int SPAN,
          int STAGES, int TABLE_BYTES, int SHARED_BYTES>
struct Kernels {
    using Tiling = GemmTiling<FORMAT, SECOND_FORMAT, TOKENS, QUADS, GATED, MIXED, GROUPED>;
    using Tile = typename Tiling::Tile;
    using Output = MmaEpilogue<Tiling, TOKENS, MIXED>;
    using Sums = typename Output::Sums;

    static constexpr int TEAM = 128, THREADS = 4 * TEAM;
    static_assert(TOKENS == 128 && QUADS == 64 && GROUPED, "two teams share the quads");

    // A step's tokens are two halves of 64 columns, in the layout that `start_matmuls` reads.
    static constexpr int HALF_BYTES = TOKENS * TOKEN_BYTES / 2;
    DEVICE static int piece_offset(int token, int piece) {
        return piece / 8 * HALF_BYTES + 128 * token + 16 * ((piece ^ token) % 8);
    }

    // Where a quad lies in the ring, which decides the lanes that get it and the columns that they write. Then the
    // inverse.
    DEVICE static constexpr int slot_of(int quad) { return GATED ? ordered_pair(quad) : quad; }
    DEVICE static constexpr int quad_in(int slot) { return GATED ? slot % 4 * 16 + slot / 4 : slot; }

    // Spans that the ring holds.
    static constexpr int PLACES = divide_up(STAGES + SPAN - 1, SPAN);

    // Where a tile's step `index` lies in the ring.
    struct Cursor {
        u32 index = 0, stage, lap, place;

        DEVICE explicit Cursor(u32 first_step)
            : stage(first_step % STAGES), lap(first_step / STAGES), place(first_step / SPAN % PLACES) {}

        DEVICE void advance() {
            if (++stage == STAGES) stage = 0, lap++;
            if (++index % SPAN == 0 && ++place == PLACES) place = 0;
        }
    };

    // The ring's weights: spans of two rows of every quad.
    template <int KIND> struct PairRing {
        static constexpr int BYTES = bytes_of(KIND, SPAN* STEP), ALIGNMENT = BYTES % 16 ? BYTES & -BYTES : 16;
        // Pieces of 16 bytes that hold a span wherever it begins. An odd pitch spreads the rows over the banks.
        static constexpr int PIECES = divide_up(BYTES + 16 - ALIGNMENT, 16), PITCH = 16 * (PIECES | 1);
        u8 rows[PLACES][2][QUADS][PITCH];

        DEVICE u8* span(u32 step, int member, int slot) { return rows[step / SPAN % PLACES][member][slot]; }

        // A lane's group of a row that begins at `address`. `own` is `span(0, 0, slot)`.
        DEVICE static void read(TableGroup<KIND, TABLE_BYTES>& group, const u8* own, const Cursor& at, int member,
                                u32 address) {
            u32 skew = (address + at.index / SPAN * BYTES) & (16 - ALIGNMENT);
            group.read(own + (at.place * 2 * QUADS * PITCH + skew) + member * QUADS * PITCH,
                       at.index % SPAN * 4 + lane_id() % 4);
        }
    };

    // The down matmul's tiles are short, so a block holds more.
    using Queue = TileQueue<Tiling, TOKENS, GATED ? 2 : 3>;
    using Work = typename Queue::Work;

    struct Pipeline {
        u8 tokens[STAGES][2 * HALF_BYTES];
        PairRing<FORMAT> first;
        PairRing<SECOND_FORMAT> second;
        Queue queue;
        Barrier landed[STAGES], ready[STAGES], released[STAGES];

        // Calls `visit(work, first step)` for each of the block's tiles.
        template <class Visit> DEVICE void for_each_work(const GemmArgs& args, Visit visit) {
            queue.for_each([&](const Work& work, u32 before) INLINED { visit(work, before * (args.columns / STEP)); });
        }
    };

    DEVICE static int team_thread() { return thread_id() % TEAM; }

    // A thread's share of copying two rows of each quad: one piece of every `TEAM / LANES`-th quad.
    template <int KIND> struct PairCopier {
        static constexpr int PIECES = PairRing<KIND>::PIECES,
                             LANES = PIECES <= 4   ? 4
                                     : PIECES <= 8 ? 8
                                                   : 16,
                             QUADS_APART = TEAM / LANES;
        static_assert(PIECES <= LANES, "wider rows do not fit the ring");
        const u8* first_row;
        u32 row_bytes;
        bool whole;  // else the matmul ends after half the quads

        DEVICE PairCopier(const GemmArgs& args, const Tile& tile, int first_member)
            : first_row(tile.row(args, team_thread() / LANES, first_member)),
              row_bytes(bytes_of(KIND, args.columns)),
              whole(tile.has(QUADS / 2)) {}

        // A thread's rows are a multiple of 16 apart, so they all begin alike within a piece.
        DEVICE void copy(PairRing<KIND>& ring, u32 step, u32 index) const {
            int piece = team_thread() % LANES;
            if (index % SPAN || piece >= PIECES) return;
            UNROLL for (int member = 0; member < 2; member++) {
                const u8* from =
                    (const u8*)((u64)(first_row + member * row_bytes + index / SPAN * ring.BYTES) & ~15ull) +
                    16 * piece;
                u8* to = ring.span(step, member, slot_of(team_thread() / LANES)) + 16 * piece;
                UNROLL for (int quad = 0; quad < QUADS; quad += QUADS_APART) {
                    copy16_if(GATED || quad < QUADS / 2 || whole, to + slot_of(quad) * ring.PITCH, from,
                              quad * Tiling::QUAD_OUTPUTS, row_bytes);
                }
            }
        }
    };

    DEVICE static void copy_work(Pipeline& pipeline, const GemmArgs& args, const Work& work, u32 step) {
        PairCopier<FORMAT> first(args, work.tile, 0);
        PairCopier<SECOND_FORMAT> second(args, work.tile, 2);
        // A thread has one piece of every eighth token, up to a multiple of 16.
        int own = team_thread() / 16, piece = team_thread() % 16, tokens = shuffle(work.tile.tokens, 0);
        u32 inputs[TOKENS / 8];
        UNROLL for (int i = 0; i < TOKENS / 8; i++) inputs[i] = work.list.inputs()[8 * i + own];
        NO_UNROLL for (u32 index = 0; index < args.columns / STEP; index++, step++) {
            if (step >= STAGES) pipeline.released[step % STAGES].await(step / STAGES - 1);
            first.copy(pipeline.first, step, index);
            second.copy(pipeline.second, step, index);
            u8* to = pipeline.tokens[step % STAGES] + piece_offset(own, piece);
            const u8* from = args.input.data + index * TOKEN_BYTES + 16 * piece;
            UNROLL for (int i = 0; i < TOKENS / 8; i++) {
                if (i % 2 == 0 && i && 8 * i >= tokens) break;
                copy16_if(true, to + 1024 * i, from, inputs[i], 16);
            }
            pipeline.landed[step % STAGES].arrive_after_copies();
        }
    }

    // Hands each step that has landed to the matrix units. In a warp that multiplies, the fence would also wait for its
    // own loads and stores.
    DEVICE static void publish_work(Pipeline& pipeline, const GemmArgs& args, u32 step) {
        NO_UNROLL for (int left = args.columns / STEP; left; left--, step++) {
            pipeline.landed[step % STAGES].await(step / STAGES);
            publish_to_matrix_units();
            pipeline.ready[step % STAGES].arrive_as_warp();
        }
    }

    // Weights are read and unpacked while the matrix units have those before them, half a step at a time. ptxas
    // overlaps no matmuls unless each turn of the loop ends with all of them awaited. `addresses` are the low bits of
    // the quad's rows.
    template <int COUNT>
    DEVICE static void multiply_steps(Sums& sums, Pipeline& pipeline, const u32 (&addresses)[4], u32 step, u32 steps) {
        TableGroup<FORMAT, TABLE_BYTES> first[2];
        TableGroup<SECOND_FORMAT, TABLE_BYTES> second[2];
        u32 a[2][4][4];
        const u8 *first_rows = kept(pipeline.first.span(0, 0, thread_id() / 4)),
                 *second_rows = kept(pipeline.second.span(0, 0, thread_id() / 4));
        Operand<TOKENS> tokens((const u16*)pipeline.tokens);
        Cursor at(step);
        auto read_first = [&] {
            pipeline.ready[at.stage].await(at.lap);
            UNROLL for (int row = 0; row < 2; row++) {
                pipeline.first.read(first[row], first_rows, at, row, addresses[row]);
            }
        };
        read_first();
        NO_UNROLL for (u32 left = steps; left; left--) {
            u32 stage = at.stage;
            auto multiply = [&](auto& groups, int pair, int half) {
                if (pair) await_earlier_matmuls();
                UNROLL for (int i = 0; i < 2; i++) {
                    left_operands(a[half][2 * i], a[half][2 * i + 1], groups, 2 * half + i);
                }
                start_matmuls<COUNT>(sums[pair], a[half], tokens.run(2 * stage + half));
            };
            multiply(first, 0, 0), multiply(first, 0, 1);
            UNROLL for (int row = 0; row < 2; row++) {
                pipeline.second.read(second[row], second_rows, at, row, addresses[2 + row]);
            }
            multiply(second, 1, 0), multiply(second, 1, 1);
            // The last step is read again, which saves a branch.
            if (left > 1) at.advance();
            read_first();
            await_matmuls(sums[1]), pin(sums[0]);
            pipeline.released[stage].arrive_as_warp();
        }
    }

    // Calls `action(Constant<N>)` with the least multiple of 16 that holds these tokens.
    template <int FEWEST = 16, int MOST = TOKENS, class Action>
    DEVICE static void with_count(int tokens, Action action) {
        constexpr int MIDDLE = (FEWEST + MOST) / 32 * 16;
        if constexpr (FEWEST == MOST) action(Constant<MOST>{});
        else if (tokens <= MIDDLE) with_count<FEWEST, MIDDLE>(tokens, action);
        else with_count<MIDDLE + 16, MOST>(tokens, action);
    }

    DEVICE static void multiply_work(Pipeline& pipeline, const GemmArgs& args, const Work& work, u32 step, int team) {
        u32 steps = args.columns / STEP, addresses[4];
        if (!GATED && !ballot(work.tile.has(team * QUADS / 2))) {
            for (u32 end = step + steps; step < end; step++) {
                pipeline.ready[step % STAGES].await(step / STAGES);
                pipeline.released[step % STAGES].arrive_as_warp();
            }
            return;
        }
        UNROLL for (int member = 0; member < 4; member++) {
            addresses[member] = (u32)(u64)work.tile.row(args, quad_in(thread_id() / 4), member);
        }
        Sums sums = {};
        with_count(shuffle(work.tile.tokens, 0),
                   [&](auto count) { multiply_steps<decltype(count)::value>(sums, pipeline, addresses, step, steps); });
        Output::store_sums(args, Tile(work.tile), work.list, sums);
    }

    static constexpr LaunchBounds gemm_warpgroup_bounds = {THREADS, 1};

    // Grid: at most a block for each SM.
    DEVICE static void gemm_warpgroup(const GemmArgs& args) {
        Pipeline& pipeline = *(Pipeline*)operand_memory();
        static_assert(sizeof(Pipeline) + 1024 <= SHARED_BYTES, "the launcher adds up the same parts");
        if (thread_id() < STAGES) {
            pipeline.landed[thread_id()].expect(TEAM);
            pipeline.ready[thread_id()].expect(1);
            pipeline.released[thread_id()].expect(2 * TEAM / 32);
        }
        pipeline.queue.open(3 * TEAM / 32 + 1);
        stage_table<FORMAT, TABLE_BYTES>();
        if (SECOND_FORMAT != FORMAT) stage_table<SECOND_FORMAT, TABLE_BYTES>();
        __syncthreads();
        begin_kernel();
        int warp = shuffle(warp_id(), 0);
        if (warp < 8) {
            raise_registers<208>();
            pipeline.for_each_work(
                args, [&](const Work& work, u32 step) { multiply_work(pipeline, args, work, step, warp / 4); });
        } else if (warp < 12) {
            lower_registers<64>();
            pipeline.for_each_work(args, [&](const Work& work, u32 step) { copy_work(pipeline, args, work, step); });
        } else {
            lower_registers<32>();
            if (warp == 12) pipeline.queue.fill(args);
            else if (warp == 13) {
                pipeline.for_each_work(args, [&](const Work&, u32 step) { publish_work(pipeline, args, step); });
            }
        }
    }
};
