// A prompt's attention where each token has a list of blocks. Reading the keys takes longer than multiplying them, so
// consecutive tokens read the union of their blocks once: some warps copy it through a ring, and the others each
// multiply the blocks of one token.
//
// A token's blocks come in an order that depends on its neighbours', so its rounding depends on where a chunk is cut.

#pragma once

#include "attention/heads.cuh"
#include "attention/kv_cache.cuh"
#include "attention/softmax.cuh"
#include "common/common.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

// Registers: shares out the block's registers between the two kinds of warp.
// WIDTH: the values in a head.
// SPILLS: some pages of the KV cache live in RAM.
// BLOCK: the tokens in a block of keys.
// TOKENS: the tokens that share a union, at most 8. Each has a warp.
// COPIERS: the warps that copy.
// STAGES, STAGE_BLOCKS: the ring's stages, and the blocks in each, at most 32.
// TILES, KEYS: what a warp multiplies at a time: 1 tile of 16 queries, and 16 keys.
// SHARED_BYTES: the dynamic shared memory that the launcher asks for.
template <class Registers, int WIDTH, bool SPILLS, int BLOCK, int TOKENS, int COPIERS, int STAGES, int STAGE_BLOCKS,
          int TILES, int KEYS, int SHARED_BYTES>
struct SparseAttention {
    using Scores = Fragments<TILES, KEYS>;
    using Outputs = Fragments<TILES, WIDTH>;
    static constexpr int PITCH = pitch_of(WIDTH);

    static constexpr int PIECES = WIDTH / 8;  // of 16 bytes, in a row of f16

    static constexpr LaunchBounds unite_lists_bounds = {32 * TOKENS, 4};

    // Grid: runs of TOKENS tokens, with a warp for each.
    DEVICE static void unite_lists(const SparseArgs& args) {
        constexpr int WORDS = 8, WINDOW = 4 * WORDS * 32 * TOKENS;
        __shared__ u32 users[WINDOW / 4];  // a byte for each block of the window
        const AttentionArgs& common = args.attention;
        start_next_kernel();
        int first_row = common.first_row + TOKENS * blockIdx.x, row = first_row + warp_id(), count = 0;
        StepRow last = common.steps[min(first_row + TOKENS, common.end_row) - 1];
        int listed =
            row < common.end_row ? divide_up(visible_keys(common.selection, common.steps[row].position), BLOCK) : 0;
        const int* list = common.selection.blocks + row * (common.selection.budget + 1);
        UnitedBlock* united = args.united + (u64)blockIdx.x * args.most_united;
        u32* own = users + WORDS * thread_id();
        await_inputs();

        for (int start = 0; start <= last.position / BLOCK; start += WINDOW) {
            UNROLL for (int i = 0; i < WORDS; i++) own[i] = 0;
            __syncthreads();
            UNROLL_BY(4) for (int index = lane_id(); index < listed; index += 32) {
                u32 at = list[index] - start;
                if (at < WINDOW) atomicAdd(users + at / 4, 1u << (at % 4 * 8 + warp_id()));
            }
            __syncthreads();
            int used = 0, total;
            UNROLL for (int i = 0; i < 4 * WORDS; i++) used += (own[i / 4] >> i % 4 * 8 & 255) != 0;
            int place = count + shuffle(block_sum_below(used, total), 0);
            // The warp goes through its threads' blocks again side by side, so that its stores are adjacent.
            UNROLL_BY(4) for (int turn = 0; turn < 4 * WORDS; turn++) {
                u32 at = (4 * WORDS * warp_id() + turn) * 32 + lane_id(), bits = ((const u8*)users)[at],
                    block = start + at, all = ballot(bits != 0);
                if (bits) {
                    united[place + __popc(all & ((1u << lane_id()) - 1))] = {
                        slot_of(common.cache, last.sequence, 0, block * BLOCK), block << 8 | bits};
                }
                place += __popc(all);
            }
            count += total;
        }
        if (thread_id() == 0) args.counts[blockIdx.x] = count;
    }

    struct OwnBlock {
        u16 first_row, seen_keys;
    };

    struct Ring {
        u16 rows[STAGES][2][STAGE_BLOCKS * BLOCK * PITCH];  // keys, then values
        u32 users[STAGES][32];                              // as in `UnitedBlock`, and 0 beyond the last
        OwnBlock own[TOKENS][32];
        Barrier landed[STAGES], released[STAGES];
    };

    // A token at `position` sees so many of a block's keys, or all if that is more.
    DEVICE static int keys_up_to(u32 users, int position) { return position + 1 - (int)(users >> 8) * BLOCK; }

    // Copies the union's blocks through the ring. Rows after `last_position` become zeros, since they could be NaN.
    DEVICE static void copy_stages(Ring& ring, const SparseArgs& args, int copier, int kv_head, int count,
                                   int last_position) {
        auto read = [&](int first) {
            bool listed = lane_id() < STAGE_BLOCKS && first + lane_id() < count;
            return listed ? args.united[(u64)blockIdx.x * args.most_united + first + lane_id()] : UnitedBlock{0, 0};
        };
        UnitedBlock next = read(0);
        NO_UNROLL for (u32 index = 0; (int)index * STAGE_BLOCKS < count; index++) {
            UnitedBlock own = next;
            next = read((index + 1) * STAGE_BLOCKS);
            u32 stage = index % STAGES, lane = threadIdx.x % 32;
            int blocks = min(STAGE_BLOCKS, count - (int)index * STAGE_BLOCKS),
                own_keys = keys_up_to(own.users, last_position);
            if (index >= STAGES) ring.released[stage].await_asleep(index / STAGES - 1);
            if (copier == 0) ring.users[stage][lane] = own.users, ring.landed[stage].arrive_as_warp();
            NO_UNROLL for (int block = copier; block < blocks; block += COPIERS) {
                u32 slot = shuffle(own.slot, block) + kv_head * PAGE_TOKENS;
                int keys = shuffle(own_keys, block);
                UNROLL for (int side = 0; side < 2; side++) {
                    const u16* from =
                        (const u16*)data_of<SPILLS>(args.attention.cache, side, slot) + (u64)slot * WIDTH + 8 * lane;
                    u16* to = ring.rows[stage][side] + block * BLOCK * PITCH;
                    UNROLL for (int first = 0; first < BLOCK * PIECES; first += 32) {
                        int key = (first + lane) / PIECES, piece = (first + lane) % PIECES;
                        if (BLOCK * PIECES % 32 == 0 || key < BLOCK) {
                            copy16(to + key * PITCH + 8 * piece, from + 8 * first, key < keys);
                        }
                    }
                }
            }
            ring.landed[stage].arrive_after_copies();
        }
        commit_copies(), await_copies<0>();
    }

    // Lists the stage's blocks of this warp's token, and gives their keys. The list goes on with hidden copies of the
    // first. Even and odd places alternate as long as both last, which spreads eight keys over all banks.
    DEVICE static u32 list_own_blocks(OwnBlock* blocks, u32 users, int position) {
        u32 lane = threadIdx.x % 32, below = (1u << lane) - 1, uses = users >> threadIdx.x / 32 & 1;
        u32 all = ballot(uses), alike = all & 0x55555555u << lane % 2, rank = __popc(alike & below);
        u32 place = uses ? rank + min(rank + lane % 2, (u32)__popc(all ^ alike)) : 31 - __popc(~all & below);
        blocks[place] = {(u16)(uses * lane * BLOCK), (u16)(uses * min(keys_up_to(users, position), BLOCK))};
        sync_warp();
        return __popc(all) * BLOCK;
    }

    typedef u32 Queries[WIDTH / 16][4];

    // Lanes 0 to 15 give the rows of the first eight keys twice, and the others those of the rest. `seen` has a bit for
    // each key.
    DEVICE static void score_sixteen_keys(Scores& scores, const Queries& queries, const u16* row, u32 seen) {
        float sums[2][2][4] = {};  // four chains, since each matmul waits for the one before it
        UNROLL for (int step = 0; step < WIDTH / 16; step++) {
            u32 b[4];
            load_tiles<false>(b, row + threadIdx.x / 8 % 2 * 8 + 16 * step);
            UNROLL for (int eight = 0; eight < 2; eight++) {
                multiply_tiles(sums[step % 2][eight], queries[step], b[2 * eight], b[2 * eight + 1]);
            }
        }
        seen >>= threadIdx.x % 4 * 2;
        UNROLL for (int i = 0; i < 8; i++) {
            scores[0][i / 4][i % 4] =
                seen >> (i / 4 * 8 + i % 2) & 1 ? sums[0][i / 4][i % 4] + sums[1][i / 4][i % 4] : MINUS_INFINITY;
        }
    }

    // Attends with up to 16 `heads` of one token. Beyond the last row there are no heads.
    DEVICE static void attend(Ring& ring, const AttentionArgs& args, int row, int first_head, int heads, int count) {
        int position = args.steps[row].position;
        Queries queries;
        UNROLL for (int second = 0; second < 2; second++) {
            int head = 8 * second + lane_id() / 4;
            const u16* from = args.queries + ((u64)row * args.heads + first_head + (head < heads ? head : 0)) * WIDTH;
            UNROLL for (int i = 0; i < WIDTH / 8; i++) {
                queries[i / 2][i % 2 * 2 + second] = ((const u32*)from + lane_id() % 4)[4 * i];
            }
        }
        Softmax<WIDTH, TILES, KEYS, true> softmax(args.scale);
        Outputs outputs = {};
        u32 stages = divide_up(count, STAGE_BLOCKS);
        NO_UNROLL for (u32 index = 0; index < stages; index++) {
            u32 stage = index % STAGES;
            ring.landed[stage].await(index / STAGES);
            OwnBlock* blocks = ring.own[threadIdx.x / 32];
            u32 keys = list_own_blocks(blocks, ring.users[stage][threadIdx.x % 32], position);
            NO_UNROLL for (u32 first = 0; first < keys; first += KEYS) {
                auto place_of = [&](u32 key) { return (blocks[key / BLOCK].first_row + key % BLOCK) * PITCH; };
                u32 lane = threadIdx.x % 32, key = first + lane % 16,
                    seen = ballot(key % BLOCK < blocks[key / BLOCK].seen_keys);
                Scores scores;
                score_sixteen_keys(scores, queries, ring.rows[stage][0] + place_of(first + lane / 16 * 8 + lane % 8),
                                   seen);
                softmax.weigh(scores, outputs);
                add_sixteen_values<WIDTH, TILES, KEYS>(outputs, scores, 0, ring.rows[stage][1] + place_of(key));
            }
            ring.released[stage].arrive_as_warp();
        }
        start_next_kernel();

        // Through the ring, so that the code that stores is a short loop.
        static_assert(STAGES * 2 * STAGE_BLOCKS * BLOCK >= 16 * TOKENS, "it has a row for each query");
        ring.released[(stages - 1) % STAGES].await((stages - 1) / STAGES);
        u16* results = (u16*)ring.rows + 16 * warp_id() * PITCH;
        UNROLL for (int second = 0; second < 2; second++) {
            float inverse = 1.0f / warp_sum(softmax.totals[second], 4);
            u32* to = (u32*)(results + (8 * second + lane_id() / 4) * PITCH) + lane_id() % 4;
            UNROLL for (int i = 0; i < WIDTH / 8; i++) {
                to[4 * i] =
                    to_finite_halves(outputs[0][i][2 * second] * inverse, outputs[0][i][2 * second + 1] * inverse);
            }
        }
        sync_warp();
        UNROLL_BY(4) for (u32 item = lane_id(); item < heads * WIDTH / 4; item += 32) {
            u32 head = item / (WIDTH / 4), column = item % (WIDTH / 4) * 4;
            store_gated<WIDTH>(args, row, first_head + head, column, results + head * PITCH + column);
        }
    }

    static constexpr LaunchBounds sparse_attention_bounds = {32 * (TOKENS + COPIERS), 1};

    // Grid: runs of TOKENS tokens; KV heads times runs of 16 queries.
    DEVICE static void sparse_attention(const SparseArgs& args) {
        Ring& ring = *(Ring*)shared_memory();
        static_assert(sizeof(Ring) <= SHARED_BYTES, "the launcher adds up the same parts");
        if (thread_id() < STAGES) {
            ring.landed[thread_id()].expect(32 * COPIERS + 1), ring.released[thread_id()].expect(TOKENS);
        }
        __syncthreads();
        const AttentionArgs& common = args.attention;
        int group = common.heads / common.cache.kv_heads, runs = divide_up(group, 16), kv_head = blockIdx.y / runs;
        int first_row = common.first_row + TOKENS * blockIdx.x, last_row = min(first_row + TOKENS, common.end_row) - 1;
        await_inputs();
        int count = args.counts[blockIdx.x], warp = shuffle(warp_id(), 0);
        if (warp < TOKENS) {
            Registers::for_multiplying();
            int row = first_row + warp, skipped = blockIdx.y % runs * 16;
            attend(ring, common, min(row, last_row), kv_head * group + skipped,
                   row > last_row ? 0 : min(16, group - skipped), count);
        } else {
            Registers::for_copying();
            copy_stages(ring, args, warp - TOKENS, kv_head, count, common.steps[last_row].position);
        }
    }
};
