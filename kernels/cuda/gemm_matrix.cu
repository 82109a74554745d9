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

// Pieces of 16 bytes that hold those columns wherever they begin.
DEVICE constexpr int pieces_of(int format) {
    int bytes = bytes_of(format, staged_columns(format));
    return divide_up(block_bytes(format) % 16 == 0 || is_plain(format) ? bytes : bytes + 15, 16);
}

// An odd number of pieces spreads the rows over the banks.
DEVICE constexpr int pitch_of(int format) { return 16 * (pieces_of(format) | 1); }

// Two of a lane's four rows, on their way from global memory to its registers.
template <int KIND> struct RowPair {
    static constexpr int COLUMNS = staged_columns(KIND), PITCH = pitch_of(KIND), PIECES = pieces_of(KIND);
    static constexpr bool ALIGNED = 16 * PIECES == bytes_of(KIND, COLUMNS);
    const u8* rows[2];
    u8* slab;  // the second row lies 8 pitches further
    HalfGroup<KIND> groups[2];

    // Copies a full set of pieces even at the end of a row, which saves working out how many are left.
    DEVICE void stage(u32 column) {
        if (column % COLUMNS) return;
        int t = lane_id() % 4;
        UNROLL for (int i = 0; i < 2; i++) {
            u64 start = (u64)rows[i] + column / COLUMNS * bytes_of(KIND, COLUMNS);
            const u8* from = (const u8*)(ALIGNED ? start : start & ~15ull) + 16 * t;
            UNROLL for (int piece = 0; piece < PIECES; piece += 4) {
                if (rows[i] && (piece + 4 <= PIECES || t < PIECES % 4)) copy16(slab + 8 * PITCH * i + 16 * (piece + t), from + 16 * piece);
            }
        }
    }

    DEVICE void read(u32 column, u32 columns, bool remainder) {
        u32 mine = column + lane_id() % 4 * 32;
        UNROLL for (int i = 0; i < 2; i++) {
            u32 skew = ALIGNED ? 0 : ((u32)(u64)rows[i] + column / COLUMNS * bytes_of(KIND, COLUMNS)) & 15;
            groups[i].read(slab + 8 * PITCH * i + skew, mine % COLUMNS / 32, remainder);
        }
        if (COLUMNS == STEP && mine >= columns) groups[0].clear(), groups[1].clear();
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

    // An input twice as wide as the matrix holds two terms of a sum, and both meet the same weights. F32 weights are
    // then two terms as well, and their second meets the input's first.
    int terms = args.input.width == columns ? 1 : FORMAT == F32 ? 3 : 2;
    // Eight lanes copy a run of tokens, half a step of one token at a time.
    constexpr int RUN = TOKENS * 8 / THREADS;
    int first_copied = thread_id() / 8 * RUN, piece = thread_id() % 8;
    bool has_rows = (tile.first_quad + 8 * warp_id()) * (GATED ? 2 : 4) < tile.product->rows;
    auto stage = [&](u8* tokens, int term, int column) {
        if (first_copied < tile.tokens) {
            const u8* from = args.input.data + 2 * (term == 1 ? columns + column : column) + 16 * piece;
            u32 inputs[RUN];
            load_words<16>(inputs, (const u8*)(list.inputs + first_copied));
            auto copy_run = [&](bool whole) {
                UNROLL for (int i = 0; i < 2 * RUN; i++) {
                    bool inside = whole || column + 8 * piece + i % 2 * 64 < columns;
                    const u8* source = from + 16ull * inputs[i / 2] + i % 2 * 128;
                    copy16(tokens + first_copied * TOKEN_BYTES + piece_offset(i / 2, piece + i % 2 * 8), inside ? source : args.input.data, inside);
                }
            };
            if (column + STEP <= columns) copy_run(true);
            else copy_run(false);
        }
        first.stage(column);
        second.stage(column);
        commit_copies();
    };

    Sums sums = {};
    int buffer = 0, term = 0, column = 0;
    stage(token_buffers, 0, 0);
    _Pragma("unroll 1") while (term < terms) {
        await_copies<0>();
        __syncthreads();
        first.read(column, columns, term == 2);
        second.read(column, columns, term == 2);
        sync_warp();
        const u8* tokens = token_buffers + buffer;
        buffer ^= TOKENS * TOKEN_BYTES, column += STEP;
        if (column >= columns) column = 0, term++;
        if (term < terms) stage(token_buffers + buffer, term, column);
        if (!has_rows) continue;
        if (!GROUPED || tile.tokens > TOKENS * 3 / 4) multiply_step<TOKENS>(sums, first, second, tokens);
        else if (tile.tokens > TOKENS / 2) multiply_step<TOKENS * 3 / 4>(sums, first, second, tokens);
        else if (tile.tokens > TOKENS / 4) multiply_step<TOKENS / 2>(sums, first, second, tokens);
        else multiply_step<TOKENS / 4>(sums, first, second, tokens);
    }
    start_next_kernel();

    store_quads(args, tile, list, quad, [&](auto visit) {
        UNROLL for (int index = 0; index < TOKENS / 4; index++) {
            int eight = index / 2, i = index % 2;
            if (GROUPED && index % 8 == 0 && 8 * eight >= tile.tokens) break;
            visit(8 * eight + lane_id() % 4 * 2 + i, make_float4(sums[eight][0][i], sums[eight][0][2 + i], sums[eight][1][i], sums[eight][1][2 + i]));
        }
    });
}
