// A prompt's attention where each token has a list of blocks. Reading the keys takes far longer than multiplying them, so
// WARPS consecutive tokens stage the union of their blocks once, and each warp multiplies those of its own token.
// Constants: WIDTH, SPILLS, BLOCK (its tokens), WARPS (8), STAGE_BLOCKS (at most 32), TILES (1), KEYS.

constexpr int THREADS = 32 * WARPS;
constexpr int STAGES = 2;
constexpr int EIGHTS = 2;
constexpr int PIECES = WIDTH / 8;  // of 16 bytes, in a row of f16
constexpr int STAGE_VALUES = STAGE_BLOCKS * BLOCK * PITCH;  // of the keys; the values follow

static_assert(STAGES * 2 * STAGE_VALUES >= 16 * WARPS * PITCH, "the results pass through the stages");

// Grid: runs of WARPS tokens.
KERNEL(THREADS, 4) unite_lists(ARGUMENTS(SparseArgs)) {
    constexpr int WORDS = 8, WINDOW = 4 * WORDS * THREADS;
    __shared__ u32 users[WINDOW / 4];  // a byte for each block of the window
    const AttentionArgs& common = args.attention;
    start_next_kernel();
    int first_row = common.first_row + WARPS * blockIdx.x, row = first_row + warp_id(), count = 0;
    StepRow last = common.steps[min(first_row + WARPS, common.end_row) - 1];
    int listed = row < common.end_row ? divide_up(visible_keys(common.selection, common.steps[row].position), BLOCK) : 0;
    const int* list = common.selection.blocks + row * (common.selection.budget + 1);
    UnitedBlock* united = args.united + (u64)blockIdx.x * args.most_united;
    u32* own = users + WORDS * thread_id();
    await_inputs();

    for (int start = 0; start <= last.position / BLOCK; start += WINDOW) {
        UNROLL for (int i = 0; i < WORDS; i++) own[i] = 0;
        __syncthreads();
        _Pragma("unroll 4") for (int index = lane_id(); index < listed; index += 32) {
            u32 at = list[index] - start;
            if (at < WINDOW) atomicAdd(users + at / 4, 1u << (at % 4 * 8 + warp_id()));
        }
        __syncthreads();
        u32 used = 0;
        UNROLL for (int i = 0; i < 4 * WORDS; i++) used |= (u32)((own[i / 4] >> i % 4 * 8 & 255) != 0) << i;
        int total, place = count + block_sum_below(__popc(used), total);
        for (; used; used &= used - 1) {
            int i = __ffs(used) - 1, block = start + 4 * WORDS * thread_id() + i;
            united[place++] = {slot_of(common.cache, last.sequence, 0, block * BLOCK), (u32)block << 8 | ((const u8*)own)[i]};
        }
        count += total;
    }
    if (thread_id() == 0) args.counts[blockIdx.x] = count;
}

// How many of a block's keys a token at `position` sees. May exceed the block.
DEVICE int keys_up_to(UnitedBlock block, int position) { return position + 1 - (int)(block.users >> 8) * BLOCK; }

// Lane i has block i. Even warps copy keys and odd ones values. Rows after `last_position` become zeros, since they could be NaN.
DEVICE void stage_blocks(u16* stage, const Cache& cache, int kv_head, UnitedBlock own, int last_position) {
    int side = warp_id() % 2, count = __popc(ballot(own.users != 0)), own_keys = keys_up_to(own, last_position);
    UNROLL for (int turn = 0; turn < divide_up(STAGE_BLOCKS, WARPS / 2); turn++) {
        int index = turn * WARPS / 2 + warp_id() / 2, keys = shuffle(own_keys, index);
        u32 slot = shuffle(own.slot, index) + kv_head * PAGE_TOKENS;
        if (index >= count) break;
        const u16* from = (const u16*)data_of<SPILLS>(cache, side, slot) + (u64)slot * WIDTH + 8 * lane_id();
        u16* to = stage + side * STAGE_VALUES + index * BLOCK * PITCH;
        UNROLL for (int first = 0; first < BLOCK * PIECES; first += 32) {
            int key = (first + threadIdx.x % 32) / PIECES, piece = (first + threadIdx.x % 32) % PIECES;
            if (BLOCK * PIECES % 32 == 0 || key < BLOCK) copy16(to + key * PITCH + 8 * piece, from + 8 * first, key < keys);
        }
    }
    commit_copies();
}

struct OwnBlock {
    u16 first_row, seen_keys;
};

// The staged keys of one warp's token, counted from 0. Those beyond `count` are of the first block, and hidden.
struct OwnKeys {
    OwnBlock* blocks;
    u32 count;

    // Even and odd places in the stage alternate as long as both last, which spreads eight keys over all banks.
    DEVICE OwnKeys(OwnBlock* blocks, UnitedBlock own, int position) : blocks(blocks) {
        u32 lane = lane_id(), below = (1u << lane) - 1, uses = own.users >> warp_id() & 1;
        u32 all = ballot(uses), alike = all & 0x55555555u << lane % 2, rank = __popc(alike & below);
        u32 place = uses ? rank + min(rank + lane % 2, (u32)__popc(all ^ alike)) : 31 - __popc(~all & below);
        blocks[place] = {(u16)(uses * lane * BLOCK), (u16)(uses * min(keys_up_to(own, position), BLOCK))};
        count = __popc(all) * BLOCK;
    }

    DEVICE u32 row_of(u32 key) const { return blocks[key / BLOCK].first_row + key % BLOCK; }
    DEVICE bool sees(u32 key) const { return key % BLOCK < blocks[key / BLOCK].seen_keys; }
};

typedef u32 Queries[WIDTH / 16][4];

DEVICE void score_own(Scores& scores, const Queries& queries, const u16* keys, const OwnKeys& own, u32 round) {
    u32 lane = threadIdx.x % 32;
    UNROLL for (int first = 0; first < KEYS / 8; first += EIGHTS) {
        u32 key = KEYS * round + 8 * first;
        float sums[EIGHTS][2][4] = {};
        if (first == 0 || key < own.count) {
            const u16* rows[EIGHTS];
            UNROLL for (int i = 0; i < EIGHTS; i++) rows[i] = keys + own.row_of(key + 8 * i + lane % 8) * PITCH + lane / 8 * 8;
            UNROLL for (int step = 0; step < WIDTH / 16; step += 2) {
                UNROLL for (int i = 0; i < EIGHTS; i++) {
                    u32 b[4];
                    load_tiles<false>(b, rows[i] + 16 * step);
                    multiply_tiles(sums[i][0], queries[step], b[0], b[1]);
                    multiply_tiles(sums[i][1], queries[step + 1], b[2], b[3]);
                }
            }
        }
        UNROLL for (int i = 0; i < 4 * EIGHTS; i++) {
            bool seen = own.sees(key + i / 4 * 8 + lane % 4 * 2 + i % 2);
            scores[0][first + i / 4][i % 4] = seen ? sums[i / 4][0][i % 4] + sums[i / 4][1][i % 4] : MINUS_INFINITY;
        }
    }
}

// Grid: runs of WARPS tokens; KV heads times runs of 16 queries.
KERNEL(THREADS, 1) sparse_attention(ARGUMENTS(SparseArgs)) {
    __shared__ OwnBlock own_blocks[WARPS][32];
    const AttentionArgs& common = args.attention;
    u16* stages = (u16*)shared_memory();
    int group = common.heads / common.cache.kv_heads, runs = divide_up(group, 16), kv_head = blockIdx.y / runs;
    int first_row = common.first_row + WARPS * blockIdx.x, last_row = min(first_row + WARPS, common.end_row) - 1, row = first_row + warp_id();
    int last_position = common.steps[last_row].position, position = last_position - last_row + row;
    int first_head = kv_head * group + blockIdx.y % runs * 16, heads = row > last_row ? 0 : min(16, (kv_head + 1) * group - first_head);
    await_inputs();

    int count = args.counts[blockIdx.x];
    auto read = [&](int index) {
        int first = index * STAGE_BLOCKS;
        bool listed = lane_id() < STAGE_BLOCKS && first + lane_id() < count;
        return listed ? args.united[(u64)blockIdx.x * args.most_united + first + lane_id()] : UnitedBlock{0, 0};
    };
    auto stage_of = [&](u32 index) { return stages + index % STAGES * 2 * STAGE_VALUES; };
    UNROLL for (int i = 0; i < STAGES - 1; i++) stage_blocks(stage_of(i), common.cache, kv_head, read(i), last_position);
    Queries queries;
    UNROLL for (int second = 0; second < 2; second++) {
        int head = 8 * second + lane_id() / 4;
        const u16* from = common.queries + ((u64)min(row, last_row) * common.heads + first_head + (head < heads ? head : 0)) * WIDTH;
        UNROLL for (int i = 0; i < WIDTH / 8; i++) queries[i / 2][i % 2 * 2 + second] = ((const u32*)from + lane_id() % 4)[4 * i];
    }

    Softmax<true> softmax(common.scale);
    Outputs outputs = {};
    _Pragma("unroll 1") for (int index = 0; index * STAGE_BLOCKS < count; index++) {
        UnitedBlock coming = read(index + STAGES - 1);
        sync_warp();
        OwnKeys own(own_blocks[warp_id()], read(index), position);
        await_copies<STAGES - 2>();
        __syncthreads();
        stage_blocks(stage_of(index + STAGES - 1), common.cache, kv_head, coming, last_position);
        _Pragma("unroll 1") for (u32 round = 0; KEYS * round < own.count; round++) {
            Scores scores;
            score_own(scores, queries, stage_of(index), own, round);
            softmax.weigh(scores, outputs);
            UNROLL for (int sixteen = 0; sixteen < KEYS / 16; sixteen++) {
                u32 key = KEYS * round + 16 * sixteen;
                if (sixteen && key >= own.count) break;
                add_sixteen_values(outputs, scores, sixteen, stage_of(index) + STAGE_VALUES + own.row_of(key + threadIdx.x % 16) * PITCH);
            }
        }
    }
    start_next_kernel();

    // Through shared memory, so that the code that stores is a short loop.
    __syncthreads();
    u16* results = stages + 16 * warp_id() * PITCH;
    UNROLL for (int second = 0; second < 2; second++) {
        float inverse = 1.0f / warp_sum(softmax.totals[second], 4);
        u32* to = (u32*)(results + (8 * second + lane_id() / 4) * PITCH) + lane_id() % 4;
        UNROLL for (int i = 0; i < WIDTH / 8; i++) to[4 * i] = to_finite_halves(outputs[0][i][2 * second] * inverse, outputs[0][i][2 * second + 1] * inverse);
    }
    sync_warp();
    _Pragma("unroll 4") for (u32 item = lane_id(); item < heads * WIDTH / 4; item += 32) {
        u32 head = item / (WIDTH / 4), column = item % (WIDTH / 4) * 4;
        store_gated(common, row, first_head + head, column, results + head * PITCH + column);
    }
}
