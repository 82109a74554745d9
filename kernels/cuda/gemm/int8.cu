// A GEMM of quantized weights and int8 activations, on every card. Each warp unpacks its own rows as it goes.
//
// Dynamic shared memory has two buffers with a record of each token; then for each warp its rows' packed blocks, and
// one step of 128 columns of them unpacked.

#include "common/common.cuh"
#include "common/formats.cuh"
#include "common/quantize.cuh"
#include "gemm/int8_cores.cuh"
#include "gemm/int8_groups.cuh"
#include "gemm/int8_tile.cuh"
#include "generated/arguments.cuh"

constexpr int STEP = 128;  // columns

// FORMAT, TOKENS, QUADS, GATED, MIXED, GROUPED: as gemm/tiling.cuh describes them.
// SHUFFLED: the format is Q2_0, and the input's codes are in the order of `shuffled_q2_0`.
// WHOLE: besides, each of its records has one scale.
// SLAB_COLUMNS, SLAB_PIECES: the columns of a row that are staged at once, and the pieces of 16 bytes that hold them.
// SHARED_BYTES: the dynamic shared memory that the launcher asks for.
template <int FORMAT, int TOKENS, int QUADS, bool GATED, bool MIXED, bool GROUPED, bool SHUFFLED, bool WHOLE,
          int SLAB_COLUMNS, int SLAB_PIECES, int SHARED_BYTES>
struct Kernels {
    using Block = Int8Tile<FORMAT, TOKENS, QUADS, GATED, MIXED, GROUPED>;
    using Products = Core<WHOLE ? FOR_A_RECORD : scales_of(FORMAT), TOKENS>;

    static constexpr int SLAB_BYTES = bytes_of(FORMAT, SLAB_COLUMNS);

    struct WarpMemory {
        uint4 slabs[4][8][SLAB_PIECES | 1];  // an odd pitch spreads the rows over the banks
        UnpackedRows<Products::CODE_ROUNDS> unpacked;
    };

    struct Memory {
        Record tokens[2][TOKENS];
        WarpMemory warps[Block::THREADS / 32];
    };
    static_assert(sizeof(Memory) == SHARED_BYTES, "the launcher adds up the same parts");

    // This thread's pieces of the tokens' records.
    struct TokenPieces {
        static constexpr int PIECES = sizeof(Record) / 16, EACH = divide_up(TOKENS * PIECES, Block::THREADS);
        PendingCopies<EACH> copies;
        u32 sources[EACH];  // of the next record, in pieces
        int wanted;

        DEVICE TokenPieces(const typename Block::Tile& tile, const typename Block::TileTokens& list)
            : wanted(tile.tokens * PIECES - thread_id()) {
            UNROLL for (int i = 0; i < EACH; i++) {
                int piece = min(thread_id() + i * Block::THREADS, TOKENS * PIECES - 1);
                sources[i] = list.inputs()[piece / PIECES] + piece % PIECES;
            }
        }

        // Starts copying each token's next record.
        DEVICE void fetch(const GemmArgs& args, Record* to) {
            UNROLL for (int i = 0; i < EACH; i++) {
                const u8* from = (const u8*)((const uint4*)args.input.data + sources[i]);
                if (i * Block::THREADS < wanted) copies.start(i, (uint4*)to + thread_id() + i * Block::THREADS, from);
                sources[i] += PIECES;
            }
        }

        DEVICE void land(Record* to) const {
            UNROLL for (int i = 0; i < EACH; i++) {
                if (i * Block::THREADS < wanted) copies.land(i, (uint4*)to + thread_id() + i * Block::THREADS);
            }
        }
    };

    struct Weights {
        WarpMemory& memory;
        const u8* starts[4];  // of the slab, in this lane's row of each round

        DEVICE u32 skew(int round) const { return block_bytes(FORMAT) % 16 ? (u32)(u64)starts[round] & 15 : 0; }

        // All the pieces are copied even at the end of a row, which saves working out how many are left.
        DEVICE void stage() const {
            int t = lane_id() % 4;
            UNROLL for (int round = 0; round < 4; round++) {
                const u8* from = (const u8*)((u64)starts[round] & ~15ull) + 16 * t;
                UNROLL for (int piece = 0; piece < SLAB_PIECES; piece += 4) {
                    if (piece + 4 <= SLAB_PIECES || t < SLAB_PIECES % 4) {
                        copy16(memory.slabs[round][lane_id() / 4] + piece + t, from + 16 * piece);
                    }
                }
                // Copies that are waited for at once should at least find their bytes in the L2 cache.
                if (!MATRIX_TIER && 64 * t < SLAB_BYTES + 64) prefetch(from + SLAB_BYTES + 48 * t);
            }
        }

        DEVICE void stage_next() {
            UNROLL for (const u8*& start : starts) start += SLAB_BYTES;
            stage();
        }

        DEVICE void unpack(Products& products, u32 column) const {
            u32 codes[4][8], t = lane_id() % 4, step = column % SLAB_COLUMNS / STEP;
            RowScales scales[4];
            UNROLL for (int round = 0; round < 4; round++) {
                const u8* slab = (const u8*)memory.slabs[round][lane_id() / 4] + skew(round);
                if (block_values(FORMAT) < STEP) slab += step * bytes_of(FORMAT, STEP);
                if constexpr (SHUFFLED) {
                    UNROLL for (int half = 0; half < 2; half++) {
                        shuffled_q2_0(products.weights[half][round], slab + half * block_bytes(Q2_0));
                    }
                    scales[round].first = load_half(slab + t / 2 * block_bytes(Q2_0)) * EVERY_FOURTH_UNIT;
                } else {
                    scales[round] =
                        unpack_signed<FORMAT>(codes[round], slab, block_values(FORMAT) < STEP ? t : 4 * step + t);
                }
            }
            UNROLL for (int round = 0; round < 4; round++) {
                int slot = slot_of(round, lane_id() / 4);
                memory.unpacked.scales[0][t][slot] = scales[round].first;
                if (scales_of(FORMAT) >= WITH_MINIMUM) memory.unpacked.scales[1][t][slot] = scales[round].second;
                if (!SHUFFLED) products.take(memory.unpacked, round, codes[round]);
            }
            sync_warp();
        }
    };

    static constexpr LaunchBounds gemm_int8_bounds = {Block::THREADS,
                                                      (TOKENS == 64 && WHOLE ? 384 : 256) / Block::THREADS};

    DEVICE static void gemm_int8(const GemmArgs& args) {
        __shared__ typename Block::TileTokens list;
        await_inputs();
        auto tile = Block::Tiling::find_tile(args, list);
        if (tile.tokens <= 0) return;

        Memory& memory = *(Memory*)shared_memory();
        WarpMemory& own = memory.warps[warp_id()];
        Weights weights = {own};
        UNROLL for (int round = 0; round < 4; round++) weights.starts[round] = Block::row_of(args, tile, round);
        TokenPieces pieces(tile, list);
        Products products;
        u32 columns = args.columns;
        int count = tile.has(8 * warp_id()) ? tile.tokens : 0;
        pieces.fetch(args, memory.tokens[0]);
        weights.stage();
        commit_copies();
        NO_UNROLL for (u32 column = 0; column < columns; column += STEP) {
            bool is_whole = column + STEP <= columns, is_last = column + STEP >= columns;
            pieces.land(memory.tokens[0]);
            await_copies<0>();
            __syncthreads();
            weights.unpack(products, column);
            auto fetch_second_half = [&]() INLINED {
                if (is_whole) pieces.fetch(args, memory.tokens[1]);
                commit_copies();
                if (!is_last && (column + STEP) % SLAB_COLUMNS == 0) weights.stage_next();
                commit_copies();
            };
            products.template multiply<0>(own.unpacked, memory.tokens[0], count, fetch_second_half);
            if (!is_whole) break;
            pieces.land(memory.tokens[1]);
            await_copies<1>();
            __syncthreads();
            products.template multiply<1>(own.unpacked, memory.tokens[1], count, [&]() INLINED {
                if (!is_last) pieces.fetch(args, memory.tokens[0]);
                commit_copies();
            });
        }
        start_next_kernel();
        Block::store_sums(args, tile, list, products);
    }
};
