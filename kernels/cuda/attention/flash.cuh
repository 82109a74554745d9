// Flash attention. A "query" is a token and one of the heads that share a KV head: `token * group + head`.
//
// Without SINGLE a block's warps take consecutive queries of one sequence and share each tile of keys.
// Grid: KV heads; runs of queries, the latest first.
// With SINGLE a token's keys may be a list of blocks, and may be split among several warps.
// Grid: splits; KV heads times runs of 16 queries; tokens.

#pragma once

#include "attention/heads.cuh"
#include "attention/kv_cache.cuh"
#include "attention/rope.cuh"
#include "attention/softmax.cuh"
#include "attention/splits.cuh"
#include "common/common.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

// Matmuls: `WarpMatmuls` or `WarpgroupMatmuls`.
// WIDTH: the values in a head.
// KV_INT8: the KV cache is in int8, not f16.
// SPILLS: some pages of the KV cache live in RAM.
// SINGLE: a block is one warp with one token.
// APPENDS: in decode, the SINGLE warp also does what attention/append.cu would.
// FEW_HEADS: in decode, a KV head has at most eight heads.
// MASKED: a bit for each block of tokens says which keys a token sees.
// WARPS: the warps in a block.
// TILES: the tiles of 16 queries that each warp has.
// KEYS: the keys that are multiplied at a time: 32 or 64.
// SHARED_BYTES: the dynamic shared memory that the launcher asks for.
template <class Matmuls, int WIDTH, bool KV_INT8, bool SPILLS, bool SINGLE, bool APPENDS, bool FEW_HEADS, bool MASKED,
          int WARPS, int TILES, int KEYS, int SHARED_BYTES>
struct FlashAttention {
    using Splits = KeySplits<WIDTH, KEYS>;
    using Scores = Fragments<TILES, KEYS>;
    using Outputs = Fragments<TILES, WIDTH>;
    static constexpr int PITCH = pitch_of(WIDTH);

    static constexpr int THREADS = 32 * WARPS;
    static constexpr int QUERIES = 16 * TILES * WARPS;
    static constexpr int OWN = FEW_HEADS ? 1 : 2 * TILES;       // queries of a lane
    static constexpr int PIECES = WIDTH / 8;                    // of 16 bytes, in a row of f16
    static constexpr int OWN_PIECES = KEYS * PIECES / THREADS;  // of a tile, for each thread

    // Without asynchronous copies, keys and values take turns in one tile, which leaves room for more warps.
    static constexpr bool ONE_TILE = !MATRIX_TIER && !APPENDS;

    static_assert(2 * Matmuls::tile_values(QUERIES + (ONE_TILE ? 1 : 2) * KEYS) + Matmuls::SKIPPED_BYTES ==
                      SHARED_BYTES,
                  "the launcher adds up the same parts");

    // The branch that skips scaling the outputs takes registers, which the portable tier lacks.
    static constexpr bool SKIPS_SCALING = MATRIX_UNITS && !SINGLE;

    template <int ROWS> DEVICE static int place_of(int row, int column) {
        return Matmuls::template place_of<ROWS>(row, column);
    }

    // The cache rows of a tile of keys. With SINGLE each lane holds those of its own keys; else they are consecutive.
    struct Slots {
        u32 own[KEYS / 32];
        int count;
    };

    DEVICE static Slots find_slots(const AttentionArgs& args, int row, int sequence, int kv_head, int first_key,
                                   int end_key) {
        Slots slots = {{}, end_key - first_key};
        if (slots.count <= 0) return slots;
        UNROLL for (int turn = 0; turn < (SINGLE ? KEYS / 32 : 1); turn++) {
            int position = SINGLE ? min(first_key + 32 * turn + lane_id(), end_key - 1) : first_key;
            const Selection& selection = args.selection;
            if (SINGLE && selection.blocks) {
                int block = selection.blocks[row * (selection.budget + 1) + position / selection.block_tokens];
                position = block * selection.block_tokens + position % selection.block_tokens;
            }
            slots.own[turn] = slot_of(args.cache, sequence, kv_head, position);
        }
        return slots;
    }

    // Reads nothing, so it may come before the step's own keys are written.
    DEVICE static void prefetch_tile(const KvCache& cache, const Slots& slots) {
        constexpr int ROW_BYTES = KV_INT8 ? WIDTH : 2 * WIDTH;
        UNROLL for (int i = 0; i < 2 * KEYS / 32; i++) {
            if (SPILLS && slots.own[i / 2] >= cache.resident_slots) continue;
            UNROLL for (int at = 0; at < ROW_BYTES; at += 128) {
                prefetch(cache.data[i % 2] + (u64)slots.own[i / 2] * ROW_BYTES + at);
            }
        }
    }

    // The eight values of a tile of keys or values that this thread copies in one of its turns.
    struct Piece {
        int key, column;

        DEVICE Piece(int turn) {
            int item = turn * THREADS + thread_id();
            key = item / PIECES, column = item % PIECES * 8;
        }

        // Calls `use(slot, index)` with the piece's place in the cache.
        template <class Use> DEVICE static auto locate(const Slots& slots, int turn, Use use) {
            Piece piece(turn);
            u32 slot = SINGLE ? shuffle(turn < PIECES ? slots.own[0] : slots.own[KEYS / 32 - 1], piece.key % 32)
                              : slots.own[0];
            return use(slot, (u64)slot * WIDTH + (SINGLE ? piece.column : (u64)(8 * thread_id()) + 8 * turn * THREADS));
        }

        // Its f16 values, or its int8 codes and their scale. Rows beyond the count become zeros, since a stale value
        // could be NaN.
        DEVICE static uint4 load(const KvCache& cache, int side, const Slots& slots, int turn) {
            return locate(slots, turn, [&](u32 slot, u64 at) {
                bool is_valid = Piece(turn).key < slots.count;
                const u8* data = data_of<SPILLS>(cache, side, slot);
                if (!KV_INT8) return is_valid ? *(const uint4*)((const u16*)data + at) : make_uint4(0, 0, 0, 0);
                uint2 codes = *(const uint2*)(data + at);
                return make_uint4(codes.x, codes.y, is_valid ? scales_of<SPILLS>(cache, side, slot)[at / 32] : 0, 0);
            });
        }

        DEVICE u16* place(u16* tile) const { return tile + place_of<KEYS>(key, column); }

        DEVICE void store(u16* tile, uint4 loaded) const {
            *(uint4*)place(tile) = KV_INT8 ? widened(make_uint2(loaded.x, loaded.y), loaded.z) : loaded;
        }
    };

    // Starts to copy a tile of keys or values to shared memory.
    DEVICE static void stage_tile(u16* to, const KvCache& cache, int side, const Slots& slots) {
        if (slots.count > 0) {
            // Without asynchronous copies each turn in flight holds registers, of which wide heads leave few.
            constexpr int IN_FLIGHT = MATRIX_TIER && !SINGLE && !KV_INT8       ? 16
                                      : MATRIX_UNITS || SINGLE || WIDTH <= 128 ? 8
                                                                               : 4;
            UNROLL_BY(IN_FLIGHT) for (int turn = 0; turn < OWN_PIECES; turn++) {
                Piece piece(turn);
                if (KV_INT8) {
                    piece.store(to, Piece::load(cache, side, slots, turn));
                    continue;
                }
                Piece::locate(slots, turn, [&](u32 slot, u64 at) {
                    copy16(piece.place(to), (const u16*)data_of<SPILLS>(cache, side, slot) + at,
                           piece.key < slots.count);
                });
            }
        }
        commit_copies();
    }

    // With ONE_TILE, the next keys or values. Where registers allow, they wait in those while the tile is in use.
    struct NextTile {
        static constexpr int HELD = MATRIX_UNITS && !SINGLE ? OWN_PIECES : 0;
        uint4 pieces[HELD ? HELD : 1];
        Slots slots;
        int side;

        DEVICE void start(const KvCache& cache, int next_side, const Slots& next_slots) {
            side = next_side, slots = next_slots;
            UNROLL for (int turn = 0; turn < HELD; turn++) pieces[turn] = Piece::load(cache, side, slots, turn);
        }

        DEVICE void land(u16* tile, const KvCache& cache) const {
            if (!HELD) stage_tile(tile, cache, side, slots);
            UNROLL for (int turn = 0; turn < HELD; turn++) Piece(turn).store(tile, pieces[turn]);
        }
    };

    // Stages `count` of a row's queries, and appends those of the step's keys and values that lie from `first_key` to
    // `end_key`. Each warp that reads them writes the same bits. Its first tiles are on their way, with stale rows in
    // their place. They are all text, so they share a shift.
    DEVICE static void append_own(const AppendArgs& args, u16* queries, u16* const (&tiles)[2], int row, int kv_head,
                                  int first_head, int count, int first_key, int end_key) {
        constexpr int HEADS = WIDTH <= 64 ? 2 : 4, TURNS = WIDTH / 32;
        StepRow step = args.steps[row];
        int oldest = max(first_key, step.position - step.earlier), position = max(end_key - 1, oldest),
            pitch = args.query.width / args.heads;
        HeadMap<WIDTH> query_map(args.query_norm, args.rope, step.position, step.shift),
            key_map(args.key_norm, args.rope, position, step.shift);
        auto head_in = [&](const Rows& rows, int position, int column) {
            return (const float*)rows.data + index_of(rows, row + position - step.position, column);
        };
        typename HeadMap<WIDTH>::template Fetched<1> raw_key;
        float key[1][TURNS], value[TURNS], heads[HEADS][TURNS];
        auto fetch = [&] {
            raw_key = key_map.template fetch<1>(
                [&](int, int column) { return head_in(args.key, position, kv_head * WIDTH)[column]; });
            UNROLL for (int turn = 0; turn < TURNS; turn++) {
                value[turn] = head_in(args.value, position, kv_head * WIDTH)[32 * turn + lane_id()];
            }
        };
        u32 slot = slot_of(args.cache, step.sequence, kv_head, position);
        await_inputs();

        fetch();
        NO_UNROLL for (int first = 0; first < count; first += HEADS) {
            query_map.apply(heads, [&](int i, int column) {
                return head_in(args.query, step.position, (first_head + min(first + i, count - 1)) * pitch)[column];
            });
            UNROLL for (int i = 0; i < HEADS; i++) store_head(queries + (first + i) * PITCH, heads[i]);
        }
        if (position >= end_key) return;
        await_copies<0>(), sync_warp();
        NO_UNROLL while (true) {
            key_map.finish(key, raw_key);
            UNROLL for (int side = 0; side < 2; side++) {
                store_head((u16*)data_of<SPILLS>(args.cache, side, slot) + (u64)slot * WIDTH, side ? value : key[0]);
                if (position < first_key + KEYS) {
                    store_head(tiles[side] + (position - first_key) * PITCH, side ? value : key[0]);
                }
            }
            if (--position < oldest) return;
            fetch();
            key_map = {args.key_norm, args.rope, position, step.shift},
            slot = slot_of(args.cache, step.sequence, kv_head, position);
        }
    }

    static constexpr LaunchBounds attention_bounds = {THREADS, SINGLE ? 4 : 2};

    DEVICE static void attention(const AttentionArgs& args) {
        u16* queries = Matmuls::tile_memory();
        u16* keys = queries + Matmuls::tile_values(QUERIES);
        u16* values = ONE_TILE ? keys : keys + Matmuls::tile_values(KEYS);
        if (SINGLE) start_next_kernel();

        int group = args.heads / args.cache.kv_heads, runs = divide_up(group, QUERIES);
        int kv_head = SINGLE ? blockIdx.y / runs : blockIdx.x, token = args.first_row + blockIdx.z;
        int first_query = SINGLE ? token * group + blockIdx.y % runs * QUERIES
                                 : args.first_row * group + (gridDim.y - 1 - blockIdx.y) * QUERIES;
        int end_query = min(first_query + QUERIES, (SINGLE ? token + 1 : args.end_row) * group);
        auto token_of = [&](int query) { return SINGLE ? token : query / group; };
        int last_row = token_of(end_query - 1);
        StepRow last = args.steps[last_row];
        int first_key = 0, end_key = SINGLE ? visible_keys(args.selection, last.position) : last.position + 1;
        if (SINGLE) {
            int share = Splits::keys_per_split(end_key, args.splits);
            first_key = blockIdx.x * share, end_key = min(end_key, first_key + share);
        }
        bool listed = SINGLE && !APPENDS && args.selection.blocks;
        if (first_key >= end_key) return;  // at once, to make way for the splits that have keys
        if (listed) await_inputs();
        Slots slots = find_slots(args, token, last.sequence, kv_head, first_key, end_key);
        if (!APPENDS) {
            if (SINGLE && !listed) prefetch_tile(args.cache, slots);
            await_inputs();
            for (int item = thread_id(); item < QUERIES * PIECES; item += THREADS) {
                int query = min(first_query + item / PIECES, end_query - 1), column = item % PIECES * 8;
                u64 head = (u64)token_of(query) * (args.heads - group) + kv_head * group + query;
                copy16(queries + place_of<QUERIES>(item / PIECES, column), args.queries + head * WIDTH + column);
            }
        }
        stage_tile(keys, args.cache, 0, slots);
        if (!ONE_TILE) stage_tile(values, args.cache, 1, slots);
        if (APPENDS) {
            append_own(args.append, queries, {keys, values}, token, kv_head, (kv_head - token) * group + first_query,
                       end_query - first_query, first_key, end_key);
        }

        // This lane's query i is row `8 * i + lane / 4` of the warp's.
        int warp_first = first_query + 16 * TILES * warp_id();
        auto row_of = [&](int i) { return token_of(min(warp_first + 8 * i + lane_id() / 4, end_query - 1)); };
        int all_see = SINGLE ? end_key : last.position + 1 - (last_row - min(warp_first / group, last_row));
        int limits[OWN];
        UNROLL for (int i = 0; i < OWN; i++) limits[i] = SINGLE ? end_key : last.position + 1 - (last_row - row_of(i));
        Softmax<WIDTH, TILES, KEYS, SKIPS_SCALING, OWN> softmax(args.scale);
        Outputs outputs = {};

        NO_UNROLL for (int key = first_key; key < end_key; key += KEYS) {
            NextTile next;
            if (ONE_TILE) next.start(args.cache, 1, slots);
            slots = find_slots(args, token, last.sequence, kv_head, key + KEYS, end_key);
            u32 masks[OWN];
            if (MASKED) {
                int block = key >> args.selection.block_bits;
                UNROLL for (int i = 0; i < OWN; i++) {
                    masks[i] = args.selection.mask[row_of(i) * args.selection.mask_words + block / 32] >>
                               (MATRIX_TIER ? block % 32 : 0);
                }
            }
            await_copies<1>();
            Matmuls::publish_tile();
            __syncthreads();
            Scores scores = {};
            Matmuls::score_own_keys(scores, queries, keys);
            __syncthreads();
            if (ONE_TILE) next.land(values, args.cache);
            else stage_tile(keys, args.cache, 0, slots);

            auto hide = [&](auto hidden) {
                UNROLL for (int i = 0; i < OWN; i++) {
                    UNROLL for (int entry = 0; entry < KEYS / 4; entry++) {
                        if (hidden(i, entry / 2 * 8 + lane_id() % 4 * 2 + entry % 2)) {
                            scores[i / 2][entry / 2][i % 2 * 2 + entry % 2] = MINUS_INFINITY;
                        }
                    }
                }
            };
            // Bits that do not depend on the tile would each be kept in a register, which the portable tier lacks.
            auto masked = [&](int i, int offset) {
                return MASKED &&
                       !(masks[i] >> ((u32)(MATRIX_TIER ? offset : key + offset) >> args.selection.block_bits) % 32 &
                         1);
            };
            if (key + KEYS > all_see || (MASKED && !MATRIX_TIER)) {
                hide([&](int i, int offset) { return key + offset >= limits[i] || masked(i, offset); });
            } else if (MASKED) hide(masked);
            softmax.weigh(scores, outputs);
            if (ONE_TILE) next.start(args.cache, 0, slots);

            await_copies<1>();
            Matmuls::publish_tile();
            __syncthreads();
            Matmuls::add_values(outputs, scores, values);
            __syncthreads();
            if (ONE_TILE) next.land(keys, args.cache);
            else stage_tile(values, args.cache, 1, slots);
        }
        if (!SINGLE) start_next_kernel();

        UNROLL for (int i = 0; i < OWN; i++) {
            int query = warp_first + 8 * i + lane_id() / 4, row = token_of(query),
                head = (kv_head - row) * group + query;
            float total = warp_sum(softmax.totals[i], 4), inverse = 1.0f / total;
            if (query >= end_query) continue;
            auto output = [&](int eight, int second) { return outputs[i / 2][eight][i % 2 * 2 + second]; };
            int column = lane_id() % 4 * 2;
            if (FEW_HEADS || (SINGLE && args.partials)) {
                float log_weight = softmax.largest[i] + fast_log2(total);
                UNROLL for (int eight = 0; eight < Splits::EIGHTS; eight++) {
                    Splits::partials_of(args, row, head, eight)[4 * blockIdx.x + lane_id() % 4] =
                        Splits::partial(log_weight, output(eight, 0) * inverse, output(eight, 1) * inverse);
                }
                continue;
            }
            // Through shared memory, where this warp's queries were, so that the code that stores is a short loop.
            UNROLL for (int eight = 0; eight < WIDTH / 8; eight++) {
                *(u32*)(queries + place_of<QUERIES>(query - first_query, 8 * eight) + column) =
                    to_finite_halves(output(eight, 0) * inverse, output(eight, 1) * inverse);
            }
        }
        if (FEW_HEADS || (SINGLE && args.partials)) return;
        sync_warp();
        int warp_queries = min(16 * TILES, end_query - warp_first);
        UNROLL_BY(4) for (int item = lane_id(); item < warp_queries * WIDTH / 4; item += 32) {
            int query = warp_first + item / (WIDTH / 4), column = item % (WIDTH / 4) * 4;
            int row = token_of(query), head = (kv_head - row) * group + query;
            store_gated<WIDTH>(args, row, head, column, queries + place_of<QUERIES>(query - first_query, column));
        }
    }

    static constexpr LaunchBounds join_splits_bounds = {128, 4};

    // Grid: the eights of a head, a warp each; heads; tokens.
    DEVICE static void join_splits(const AttentionArgs& args) {
        start_next_kernel();
        Splits::join_eight(args, blockIdx.z, blockIdx.y, 4 * blockIdx.x + warp_id());
    }
};
