// Chooses the blocks of tokens that each token attends to. Pooled keys are f16: [page, blocks of a page, WIDTH].
// Constants: WIDTH, TILES (the indexer's heads), KEYS (32).

constexpr int SCORE_WARPS = 4;

DEVICE u16* pooled_key(const IndexerArgs& args, int sequence, int block) {
    int bits = args.selection.block_bits, position = block << bits;
    return args.pooled + (((u64)page_of(args.pages, sequence, position) * PAGE_TOKENS + position % PAGE_TOKENS) >> bits) * WIDTH;
}

DEVICE int whole_blocks(const IndexerArgs& args, int position) { return (position + 1) >> args.selection.block_bits; }

// Norms and turns the queries, and pools the block that a token completes. Grid: rows; a warp for each head and the key.
KERNEL(32 * (TILES + 1), 1) index_prepare(ARGUMENTS(IndexerArgs)) {
    __shared__ float4 mean[WIDTH / 4];
    start_next_kernel();
    int row = blockIdx.x, head = warp_id(), tokens = args.selection.block_tokens;
    StepRow step = args.steps[row];
    bool is_query = head < TILES;
    if (!is_query && (step.position + 1) % tokens) return await_inputs();
    HeadMap<WIDTH> map(is_query ? args.query_norm : args.key_norm, args.rope, is_query ? step.position : step.position + 1 - tokens);
    await_inputs();
    float values[1][WIDTH / 32];
    if (is_query) {
        map.apply(values, [&](int, int i) { return load(args.query, row, head * WIDTH + i); });
        return store_head(args.queries + ((u64)row * TILES + head) * WIDTH, values[0]);
    }
    for (int quad = lane_id(); quad < WIDTH / 4; quad += 32) {
        float4 sum = splat(0.0f);
        _Pragma("unroll 4") for (int back = tokens - 1; back >= 0; back--) {
            sum = add_scaled(sum, recall(args.history, step, row, back, 4 * quad), 1.0f / tokens);
        }
        mean[quad] = sum;
    }
    sync_warp();
    map.apply(values, [&](int, int i) { return ((const float*)mean)[i]; });
    store_head(pooled_key(args, step.sequence, step.position / tokens), values[0]);
}

// Each head of up to 16 tokens is a tile of queries, and each warp takes its own keys.
// Grid: shares of the blocks; runs of `rows_per_block` rows.
KERNEL(32 * SCORE_WARPS, 3) index_score(ARGUMENTS(IndexerArgs)) {
    constexpr int PIECES = WIDTH / 8;
    start_next_kernel();
    u16* queries = (u16*)shared_memory();
    u16* keys = queries + (16 * TILES + KEYS * warp_id()) * PITCH;
    int first_row = args.first_row + blockIdx.y * args.rows_per_block, rows = min(args.rows_per_block, args.end_row - first_row);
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
        score_keys(scores, queries, keys);
        sync_warp();
        stage_keys(first + stride);
        UNROLL for (int entry = 0; entry < KEYS / 4; entry++) {
            int row = entry % 2 * 8 + lane_id() / 4, block = first + entry / 2 * 8 + lane_id() % 4 * 2;
            float2 sum = make_float2(0.0f, 0.0f);
            UNROLL for (int head = 0; head < TILES; head++) {
                sum.x += fmaxf(scores[head][entry / 2][entry % 2 * 2], 0.0f), sum.y += fmaxf(scores[head][entry / 2][entry % 2 * 2 + 1], 0.0f);
            }
            if (row < rows) *(float2*)(args.scores + (u64)(first_row - args.first_row + row) * args.score_pitch + block) = sum;
        }
    }
}

// Writes a token's blocks in ascending order, the open one last, as a list or as a mask. Grid: rows.
KERNEL(1024, 1) index_select(ARGUMENTS(IndexerArgs)) {
    start_next_kernel();
    const Selection& selection = args.selection;
    int row = args.first_row + blockIdx.x, blocks = whole_blocks(args, args.steps[row].position);
    const float* scores = args.scores + (u64)blockIdx.x * args.score_pitch;
    bool all = blocks <= selection.budget;
    await_inputs();

    Cut cut = {0, 0};
    if (!all) {
        cut = find_cut(selection.budget, [&](auto visit) {
            _Pragma("unroll 4") for (int block = thread_id(); block < blocks; block += blockDim.x) visit(ordered_bits(scores[block]));
        });
    }
    // A warp takes a run of mask words; it counts first, to learn how many blocks and ties come before its own.
    int words = selection.mask ? selection.mask_words : blocks / 32 + 1, share = divide_up(words, blockDim.x / 32);
    int first_word = warp_id() * share, end_word = min(words, first_word + share), above = 0, ties = 0, total;
    auto key_of = [&](int block) { return block >= blocks ? 0 : all ? 1 : ordered_bits(scores[block]); };
    _Pragma("unroll 4") for (int word = first_word; word < end_word; word++) {
        u32 key = key_of(32 * word + lane_id());
        above += key > cut.key, ties += key == cut.key;
    }
    above = shuffle(block_sum_below(above, total), 0), ties = shuffle(block_sum_below(ties, total), 0);
    int taken = above + min(ties, cut.ties);
    u32 below = (1u << lane_id()) - 1;
    for (int word = first_word; word < end_word; word++) {
        int block = 32 * word + lane_id();
        u32 key = key_of(block), tied = ballot(key == cut.key);
        bool chosen = key > cut.key || block == blocks || (key == cut.key && ties + __popc(tied & below) < cut.ties);
        u32 bits = ballot(chosen);
        if (selection.mask && lane_id() == 0) selection.mask[row * selection.mask_words + word] = bits;
        if (!selection.mask && chosen) selection.blocks[row * (selection.budget + 1) + taken + __popc(bits & below)] = block;
        ties += __popc(tied), taken += __popc(bits);
    }
}
