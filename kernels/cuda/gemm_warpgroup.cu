// A product with many tokens on Hopper's `wgmma`. Blocks stay resident and draw tiles from a counter.
//
// Each step passes through a ring of STAGES in shared memory, and through four teams, each a warpgroup: one copies
// tokens and weights, one puts the tokens' columns in the weights' order, and two unpack and multiply.

constexpr int TEAM = 128, THREADS = 4 * TEAM;
static_assert(TOKENS == TEAM && QUADS == 64, "a thread lists each token, and two warpgroups share the quads");

// Weights of 16 bits can be read in the tokens' own order.
constexpr bool REORDERS = !is_plain(FORMAT) || !is_plain(SECOND_FORMAT);

// A step's tokens are two halves of 64 columns, in the layout that `start_products` reads.
constexpr int HALF_BYTES = TOKENS * TOKEN_BYTES / 2;
DEVICE int piece_offset(int token, int piece) { return piece / 8 * HALF_BYTES + 128 * token + 16 * ((piece ^ token) % 8); }

// Two rows of every quad. Blocks that last for two steps need about half as many places.
template <int KIND> struct PairRing {
    static constexpr int STEPS = Slab<KIND>::COLUMNS / STEP, PLACES = divide_up(STAGES + STEPS - 1, STEPS);
    u8 rows[PLACES][2][QUADS][Slab<KIND>::PITCH];

    DEVICE u8* slab(u32 step, int member, int quad) { return rows[step / STEPS % PLACES][member % 2][quad]; }
};

struct Work {
    TileTokens list;
    Tile tile;
};

// The copiers can be a ring of one-step tiles ahead of one whose results are still being stored.
constexpr int WORKS = STAGES + 2;

struct Pipeline {
    u8 tokens[STAGES][2 * HALF_BYTES];
    PairRing<FORMAT> first;
    PairRing<SECOND_FORMAT> second;
    Work works[WORKS];
    Barrier landed[STAGES], ordered[STAGES], released[STAGES], listed;
    int next_tiles[2];
};

DEVICE int team_thread() { return thread_id() % TEAM; }
DEVICE int steps_of(const GemmArgs& args) { return terms_of(args) * divide_up(args.columns, STEP); }

// A thread's share of copying two rows of each quad: one piece of every `TEAM / LANES`-th quad.
template <int KIND> struct PairCopier {
    static constexpr int PIECES = Slab<KIND>::PIECES, LANES = PIECES <= 4 ? 4 : PIECES <= 8 ? 8 : 16, QUADS_APART = TEAM / LANES;
    static_assert(PIECES <= LANES, "wider rows do not fit the ring");
    static_assert(Slab<KIND>::ALIGNED || QUADS_APART * QUAD_OUTPUTS * block_bytes(KIND) % 16 == 0, "its rows begin alike");
    const u8* first_row;
    u32 row_bytes;
    int outputs;  // from this thread's first to the product's last

    DEVICE PairCopier(const GemmArgs& args, const Tile& tile, int first_member)
        : first_row(tile.row(args, team_thread() / LANES, first_member)), row_bytes(args.splits * bytes_of(KIND, args.columns)),
          outputs(tile.width - (tile.first_quad + team_thread() / LANES) * QUAD_OUTPUTS - first_member % QUAD_OUTPUTS) {}

    DEVICE void copy(PairRing<KIND>& ring, u32 step, u32 column) const {
        int piece = team_thread() % LANES;
        if (column % Slab<KIND>::COLUMNS || piece >= PIECES) return;
        UNROLL for (int member = 0; member < 2; member++) {
            const u8* from = Slab<KIND>::first_piece(first_row + member * row_bytes, column) + 16 * piece;
            u8* to = ring.slab(step, member, team_thread() / LANES) + 16 * piece;
            UNROLL for (int quad = 0; quad < QUADS; quad += QUADS_APART) {
                bool exists = quad * QUAD_OUTPUTS + member % QUAD_OUTPUTS < outputs;
                copy16_if(exists, to + quad * Slab<KIND>::PITCH, from, quad * QUAD_OUTPUTS, row_bytes);
            }
        }
    }
};

// The warps take runs of eight tokens in turn.
DEVICE void copy_tokens(u8* to, const GemmArgs& args, const Work& work, int tokens, int term, int column) {
    int piece = lane_id() % 16;
    bool inside = column + 8 * piece < args.columns;
    const u8* from = args.input.data + (inside ? 2 * (term * args.columns + column) + 16 * piece : 0);
    _Pragma("unroll 1") for (int eight = team_thread() / 32; 8 * eight < tokens; eight += 4) {
        u32 inputs[4];
        load_words<16>(inputs, (const u8*)(work.list.inputs() + 8 * eight + lane_id() / 16 * 4));
        UNROLL for (int i = 0; i < 4; i++) copy16(to + 1024 * eight + piece_offset(lane_id() / 16 * 4 + i, piece), from + 16ull * inputs[i], inside);
    }
}

// A tile with no tokens tells the other teams to end.
DEVICE void copy_tiles(Pipeline& pipeline, const GemmArgs& args) {
    int index = blockIdx.x, tiles = args.row_tiles * args.splits * args.token_tiles;
    for (u32 count = 0, step = 0;; count++) {
        Work& work = pipeline.works[count % WORKS];
        int drawn = team_thread() == 0 ? atomicAdd(args.counters, 1) : 0, rest = index / args.row_tiles;
        Tile tile = {};
        if (index < tiles) tile = describe_tile(args, work.list, index % args.row_tiles, rest / args.splits, rest % args.splits, team_thread());
        if (team_thread() == 0) work.tile = tile, pipeline.next_tiles[count % 2] = gridDim.x + drawn;
        pipeline.listed.arrive();
        pipeline.listed.await(count);
        index = pipeline.next_tiles[count % 2];
        PairCopier<FORMAT> first(args, tile, 0);
        PairCopier<SECOND_FORMAT> second(args, tile, 2);
        for (int term = 0; term < terms_of(args); term++) {
            for (int column = 0; column < args.columns; column += STEP, step++) {
                if (step >= STAGES) pipeline.released[step % STAGES].await(step / STAGES - 1);
                if (tile.tokens <= 0) return pipeline.landed[step % STAGES].arrive();
                first.copy(pipeline.first, step, column);
                second.copy(pipeline.second, step, column);
                copy_tokens(pipeline.tokens[step % STAGES], args, work, tile.tokens, term, column);
                pipeline.landed[step % STAGES].arrive_after_copies();
            }
        }
    }
}

// Piece 4t + q of a token arrives with pairs 4q to 4q + 3 of group t. It leaves with pair 4q + t of each of the groups.
DEVICE void order_tiles(Pipeline& pipeline, const GemmArgs& args) {
    int token = lane_id() / 4 % 2 * 4 + lane_id() / 8, q = lane_id() % 4;
    for (u32 count = 0, step = 0;; count++) {
        for (int left = steps_of(args); left; left--, step++) {
            pipeline.landed[step % STAGES].await(step / STAGES);
            int tokens = pipeline.works[count % WORKS].tile.tokens;
            _Pragma("unroll 1") for (int eight = team_thread() / 32; REORDERS && 8 * eight < tokens; eight += 4) {
                auto piece = [&](int t) { return pipeline.tokens[step % STAGES] + 1024 * eight + piece_offset(token, 4 * t + q); };
                u32 pairs[4][4];
                UNROLL for (int t = 0; t < 4; t++) load_words<16>(pairs[t], piece(t));
                UNROLL for (int t = 0; t < 4; t++) *(uint4*)piece(t) = make_uint4(pairs[0][t], pairs[1][t], pairs[2][t], pairs[3][t]);
            }
            publish_to_matrix_units();
            pipeline.ordered[step % STAGES].arrive_as_warp();
            if (tokens <= 0) return;
        }
    }
}

// Tokens are multiplied in whole units.
constexpr int UNIT = GROUPED ? 16 : 64;

template <int FEWEST = UNIT, int MOST = TOKENS>
DEVICE void multiply_tokens(float (&sums)[TOKENS / 8][4], const u32 (&a)[2][4][4], const u8* from, int tokens) {
    constexpr int MIDDLE = (FEWEST + MOST) / (2 * UNIT) * UNIT;
    if constexpr (FEWEST == MOST) {
        UNROLL for (int half = 0; half < 2; half++) start_products<MOST>(sums, a[half], from + half * HALF_BYTES);
        await_products(sums);
    } else if (tokens <= MIDDLE) {
        multiply_tokens<FEWEST, MIDDLE>(sums, a, from, tokens);
    } else {
        multiply_tokens<MIDDLE + UNIT, MOST>(sums, a, from, tokens);
    }
}

// A step of two rows of this lane's quad, as the left operands of two halves.
template <int KIND> DEVICE void unpack_pair(u32 (&a)[2][4][4], PairRing<KIND>& ring, const u8* const* rows, u32 step, u32 column, u32 columns) {
    if constexpr (REORDERS) {
        UNROLL for (int row = 0; row < 2; row++) {
            HalfGroup<KIND> group;
            Slab<KIND>::read(group, ring.slab(step, row, thread_id() / 4), rows[row], column, columns);
            UNROLL for (int piece = 0; piece < 16; piece++) a[piece / 8][piece / 2 % 4][piece % 2 * 2 + row] = group.pair(piece % 4 * 4 + piece / 4);
        }
    } else {
        const u8* from = ring.slab(step, lane_id() / 8, 8 * warp_id() + lane_id() % 8) + lane_id() / 16 * 16;
        UNROLL for (int i = 0; i < 8; i++) {
            // Beyond the row's end the tokens are zeros, and any finite weights will do.
            load_tiles<false>(a[i / 4][i % 4], from + (column + 16 * i < columns ? 32 * i : 0));
            UNROLL for (u32& pair : a[i / 4][i % 4]) pair = KIND == BF16 ? halves_from_bf16(pair) : pair;
        }
    }
}

DEVICE void multiply_work(Pipeline& pipeline, const GemmArgs& args, int team) {
    for (u32 count = 0, step = 0;; count++) {
        pipeline.ordered[step % STAGES].await(step / STAGES);
        const Work& work = pipeline.works[count % WORKS];
        int tokens = shuffle(work.tile.tokens, 0), column = 0;
        if (tokens <= 0) return;
        bool has_rows = ballot(work.tile.has(team * QUADS / 2));
        const u8* rows[4];
        UNROLL for (int member = 0; member < 4; member++) rows[member] = work.tile.row(args, thread_id() / 4, member);
        auto multiply = [&](float (&sums)[TOKENS / 8][4], auto& ring, int first_member) {
            u32 a[2][4][4];
            unpack_pair(a, ring, rows + first_member, step, column, args.columns);
            multiply_tokens(sums, a, pipeline.tokens[step % STAGES], tokens);
        };
        Sums sums = {};
        _Pragma("unroll 1") for (int left = steps_of(args); left; left--, step++) {
            pipeline.ordered[step % STAGES].await(step / STAGES);
            if (has_rows) multiply(sums[0], pipeline.first, 0), multiply(sums[1], pipeline.second, 2);
            pipeline.released[step % STAGES].arrive_as_warp();
            column = column + STEP < args.columns ? column + STEP : 0;
        }
        store_sums(args, Tile(work.tile), work.list, sums);
    }
}

// Grid: at most a block for each processor.
KERNEL(THREADS, 1) gemm_warpgroup(ARGUMENTS(GemmArgs)) {
    Pipeline& pipeline = *(Pipeline*)operand_memory();
    static_assert(sizeof(Pipeline) + 1024 <= SHARED_BYTES, "the launcher adds up the same parts");
    if (thread_id() < STAGES) {
        pipeline.landed[thread_id()].expect(TEAM);
        pipeline.ordered[thread_id()].expect(TEAM / 32);
        pipeline.released[thread_id()].expect(2 * TEAM / 32);
        if (thread_id() == 0) pipeline.listed.expect(TEAM);
    }
    __syncthreads();
    begin_kernel();
    int team = shuffle(thread_id() / TEAM, 0);
    if (team < 2) {
        raise_registers<200>();
        multiply_work(pipeline, args, team);
    } else if (team == 2) {
        lower_registers<64>();
        copy_tiles(pipeline, args);
        // The last block to end leaves the counters at 0 for the next launch.
        if (team_thread() == 0 && atomicAdd(args.counters + 1, 1) == (int)gridDim.x - 1) args.counters[0] = args.counters[1] = 0;
    } else {
        lower_registers<48>();
        order_tiles(pipeline, args);
    }
}
