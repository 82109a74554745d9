// A product with many tokens on the matrix units. Weights go from their blocks straight to registers.
//
// The order of a sum's terms is free as long as both sides agree. So of 128 columns, lane t of each four takes the whole
// t-th group of 32, which is what a format unpacks at once, and reads the same 32 columns of the tokens.
// A warp has 8 quads of rows and all the tile's tokens.

constexpr int THREADS = 4 * QUADS;
constexpr int STEP = 128;  // columns
constexpr int TOKEN_BYTES = 2 * STEP;

// Columns that are staged at once: a step, or a whole block where that is longer.
DEVICE constexpr int staged_columns(int format) { return block_values(format) > STEP ? block_values(format) : STEP; }

// An odd number of 16-byte pieces spreads the rows over the banks.
DEVICE constexpr int pitch_of(int format) {
    int bytes = bytes_of(format, staged_columns(format));
    return 16 * (divide_up(block_bytes(format) % 16 == 0 || is_plain(format) ? bytes : bytes + 15, 16) | 1);
}

// Two of a lane's four rows, on their way from global memory to its registers.
template <int KIND> struct RowPair {
    static constexpr int COLUMNS = staged_columns(KIND), PITCH = pitch_of(KIND);
    const u8* rows[2];
    u8* slab;  // the second row lies 8 pitches further
    HalfGroup<KIND> groups[2];

    DEVICE void stage(int column, int columns) {
        if (column % COLUMNS) return;
        int bytes = bytes_of(KIND, min(COLUMNS, columns - column));
        UNROLL for (int i = 0; i < 2; i++) {
            const u8* start = rows[i] + bytes_of(KIND, column);
            int skew = (int)(u64)start & 15;
            UNROLL for (int turn = 0; turn < divide_up(PITCH, 64); turn++) {
                int at = 64 * turn + lane_id() % 4 * 16;
                if (at < skew + bytes) copy16(slab + 8 * PITCH * i + at, start - skew + at);
            }
        }
    }

    DEVICE void read(int column, int columns) {
        int mine = column + lane_id() % 4 * 32;
        UNROLL for (int i = 0; i < 2; i++) {
            int skew = ((int)(u64)rows[i] + bytes_of(KIND, column - column % COLUMNS)) & 15;
            if (mine < columns) groups[i].read(slab + 8 * PITCH * i + skew, mine % COLUMNS / 32);
            else groups[i].clear();
        }
    }

    DEVICE void operand(u32 (&a)[4], int word) const {
        UNROLL for (int i = 0; i < 4; i++) a[i] = groups[i % 2].pair(2 * word + i / 2);
    }
};

// Where a token's 16-byte piece lies, so that neither the copies nor the reads meet in a bank.
DEVICE int piece_offset(int token, int piece) { return token * TOKEN_BYTES + 16 * (piece ^ (piece >> 3 << 1) ^ (token & 1)); }

typedef float Sums[TOKENS / 8][2][4];

template <int USED_TOKENS>
DEVICE void multiply_step(Sums& sums, const RowPair<FORMAT>& first, const RowPair<SECOND_FORMAT>& second, const u8* tokens) {
    UNROLL for (int piece = 0; piece < 4; piece++) {
        u32 a[2][2][4];
        UNROLL for (int word = 0; word < 2; word++) {
            first.operand(a[word][0], 2 * piece + word);
            second.operand(a[word][1], 2 * piece + word);
        }
        const u8* mine = tokens + piece_offset(lane_id() / 4, lane_id() % 4 * 4 + piece);
        UNROLL for (int eight = 0; eight < USED_TOKENS / 8; eight += 2) {
            uint4 b[2];
            UNROLL for (int i = 0; i < 2; i++) b[i] = *(const uint4*)(mine + (eight + i) * 8 * TOKEN_BYTES);
            UNROLL for (int i = 0; i < 4; i++) multiply_tiles(sums[eight + i / 2][i % 2], a[0][i % 2], b[i / 2].x, b[i / 2].y);
            UNROLL for (int i = 0; i < 4; i++) multiply_tiles(sums[eight + i / 2][i % 2], a[1][i % 2], b[i / 2].z, b[i / 2].w);
        }
    }
}

KERNEL(THREADS, (TOKENS > 64 ? 256 : 384) / THREADS) gemm_matrix(ARGUMENTS(GemmArgs)) {
    __shared__ TileTokens list;
    await_inputs();
    Tile tile = find_tile(args, list);
    if (tile.tokens <= 0) return;

    int quad = thread_id() / 4, columns = args.columns;
    u8* token_buffers = shared_memory();
    u8* slabs = token_buffers + 2 * TOKENS * TOKEN_BYTES + warp_id() * 16 * (pitch_of(FORMAT) + pitch_of(SECOND_FORMAT));
    RowPair<FORMAT> first;
    RowPair<SECOND_FORMAT> second;
    first.slab = slabs + quad % 8 * first.PITCH;
    second.slab = slabs + 16 * first.PITCH + quad % 8 * second.PITCH;
    UNROLL for (int i = 0; i < 2; i++) first.rows[i] = tile.row(quad, i, columns), second.rows[i] = tile.row(quad, 2 + i, columns);

    // An input that is several times as wide as the matrix holds terms of a sum, each of which meets the same weights.
    int steps_per_term = divide_up(columns, STEP), steps = steps_per_term * (args.input.width / columns);
    auto stage = [&](int step) {
        int column = step % steps_per_term * STEP, piece = thread_id() % 16;
        bool inside = column + 8 * piece < columns;
        const u16* from = (const u16*)args.input.data + (inside ? step / steps_per_term * columns + column + 8 * piece : 0);
        u8* to = token_buffers + step % 2 * TOKENS * TOKEN_BYTES + piece_offset(thread_id() / 16, piece);
        UNROLL for (int turn = 0; turn < TOKENS * 16 / THREADS; turn++) {
            int token = turn * THREADS / 16 + thread_id() / 16;
            if (token < tile.tokens) {
                copy16(to + turn * THREADS / 16 * TOKEN_BYTES, from + (u64)list.input_rows[token] * args.input.width, inside);
            }
        }
        first.stage(column, columns);
        second.stage(column, columns);
        commit_copies();
    };

    Sums sums = {};
    stage(0);
    _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
        await_copies<0>();
        __syncthreads();
        first.read(step % steps_per_term * STEP, columns);
        second.read(step % steps_per_term * STEP, columns);
        sync_warp();
        if (step + 1 < steps) stage(step + 1);
        const u8* tokens = token_buffers + step % 2 * TOKENS * TOKEN_BYTES;
        if (!GROUPED || tile.tokens > TOKENS * 3 / 4) multiply_step<TOKENS>(sums, first, second, tokens);
        else if (tile.tokens > TOKENS / 2) multiply_step<TOKENS * 3 / 4>(sums, first, second, tokens);
        else if (tile.tokens > TOKENS / 4) multiply_step<TOKENS / 2>(sums, first, second, tokens);
        else multiply_step<TOKENS / 4>(sums, first, second, tokens);
    }
    start_next_kernel();

    UNROLL for (int eight = 0; eight < TOKENS / 8; eight++) {
        UNROLL for (int i = 0; i < 2; i++) {
            int token = 8 * eight + lane_id() % 4 * 2 + i;
            float4 values = make_float4(sums[eight][0][i], sums[eight][0][2 + i], sums[eight][1][i], sums[eight][1][2 + i]);
            if (token < tile.tokens) store_quad(args, tile, list, token, quad, values);
        }
    }
}
