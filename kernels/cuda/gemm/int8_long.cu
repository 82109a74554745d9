// A dense int8 GEMM for a long chunk. Its weights are first unpacked once, to scratch, so that no tile of tokens does
// that again. Its input is `[records in a row, tokens]`, so every copy is one run of memory. It gives the bits of
// gemm/int8.cu.

#include "common/common.cuh"
#include "common/formats.cuh"
#include "common/quantize.cuh"
#include "gemm/int8_cores.cuh"
#include "gemm/int8_groups.cuh"
#include "gemm/int8_tile.cuh"
#include "generated/arguments.cuh"

// A warp's rows in the columns of one record. `put` stores a group of this lane's row in a round of unpacking.
#if MATRIX_UNITS
struct alignas(16) Strip {
    u32 codes[4][32][4];     // [round, lane], as the matrix units take them
    float scales[2][2][32];  // [first or second, group, slot]

    DEVICE void put(int round, int group, const u32 (&words)[8], RowScales own) {
        int g = lane_id() / 4;
        UNROLL for (int holder = 0; holder < 4; holder++) {
            ((uint2*)codes[round][4 * g + holder])[group] = make_uint2(words[holder], words[4 + holder]);
        }
        scales[0][group][slot_of(round, g)] = own.first, scales[1][group][slot_of(round, g)] = own.second;
    }

    DEVICE void get_scales(RowScales (&rows)[8], int group, int octet) const {
        load_scales(rows, scales[0][group] + 8 * octet, scales[1][group] + 8 * octet);
    }
};
#else
struct alignas(16) Strip {
    // Five pieces of 16 bytes, so that the rows spread over shared memory's banks.
    struct Row {
        uint4 codes[4];
        float2 scales[2];
    } by_round[4][8];

    DEVICE void put(int round, int group, const u32 (&words)[8], RowScales own) {
        Row& row = by_round[round][lane_id() / 4];
        UNROLL for (int i = 0; i < 2; i++) {
            row.codes[2 * group + i] = make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
        }
        row.scales[group] = make_float2(own.first, own.second);
    }

    DEVICE const Row& row_of(int octet, int member) const { return by_round[member / 2][2 * octet + member % 2]; }
    DEVICE const uint4* codes_of(int octet, int member) const { return row_of(octet, member).codes; }

    DEVICE void get_scales(RowScales (&rows)[8], int group, int octet) const {
        UNROLL for (int member = 0; member < 8; member++) {
            float2 scales = row_of(octet, member).scales[group];
            rows[member] = {scales.x, scales.y};
        }
    }
};
#endif

// FORMAT, TOKENS, QUADS, GATED, MIXED: as gemm/tiling.cuh describes them.
// SHARED_BYTES: the dynamic shared memory that the launcher asks for.
template <int FORMAT, int TOKENS, int QUADS, bool GATED, bool MIXED, int SHARED_BYTES> struct Kernels {
    using Block = Int8Tile<FORMAT, TOKENS, QUADS, GATED, MIXED, false>;
    using Products = Core<scales_of(FORMAT), TOKENS>;

    struct Memory {
        Record tokens[2][TOKENS];
        Strip strips[2][Block::THREADS / 32];
    };
    static_assert(sizeof(Memory) == SHARED_BYTES, "the launcher adds up the same parts");

    // This warp's, in a grid of tiles of rows, anything, and splits.
    DEVICE static Strip* strips_of(const LongGemmArgs& args) {
        u32 warp = (blockIdx.z * gridDim.x + blockIdx.x) * (Block::THREADS / 32) + warp_id();
        return (Strip*)args.strips + (u64)warp * (args.gemm.columns / 64);
    }

    static constexpr LaunchBounds unpack_strips_bounds = {Block::THREADS, 512 / Block::THREADS};

    // Grid: tiles of rows; steps of 128 columns; splits.
    DEVICE static void unpack_strips(const LongGemmArgs& args) {
        stage_grid<FORMAT>();
        __syncthreads();
        auto tile = Block::Tiling::describe_tile(args.gemm, blockIdx.x, 0, blockIdx.z);
        int group = min(4 * (int)blockIdx.y + lane_id() % 4, args.gemm.columns / 32 - 1);
        u32 codes[4][8];
        RowScales scales[4];
        UNROLL for (int round = 0; round < 4; round++) {
            scales[round] = unpack_signed<FORMAT>(codes[round], Block::row_of(args.gemm, tile, round), group);
        }
        begin_kernel();  // an earlier GEMM may still read the scratch
        Strip& strip = strips_of(args)[group / 2];
        UNROLL for (int round = 0; round < 4; round++) strip.put(round, group % 2, codes[round], scales[round]);
    }

    // Dot products wait for shared memory more than matrix units do, so they get a third block.
    static constexpr LaunchBounds gemm_int8_long_bounds = {Block::THREADS, (MATRIX_UNITS ? 256 : 384) / Block::THREADS};

    DEVICE static void gemm_int8_long(const LongGemmArgs& all) {
        __shared__ typename Block::TileTokens list;
        constexpr int STRIP_COPIES = sizeof(Strip) / 16 / 32, PIECES = TOKENS * sizeof(Record) / 16;
        constexpr int TOKEN_COPIES = divide_up(PIECES, Block::THREADS);
        const GemmArgs& args = all.gemm;
        await_inputs();
        auto tile = Block::Tiling::find_tile(args, list);

        Memory& memory = *(Memory*)shared_memory();
        PendingCopies<STRIP_COPIES + TOKEN_COPIES> copies;
        Products products;
        int records = args.columns / 64, count = tile.has(8 * warp_id()) ? tile.tokens : 0;
        const Record* first =
            (const Record*)args.input.data + (u64)(tile.split * records) * args.tokens + tile.first_token;
        const u8 *tokens = (const u8*)first + 16 * thread_id(), *strips = (const u8*)strips_of(all) + 16 * lane_id();
        // Calls `visit(index, to, from)` for this thread's copies. The last tile reads beyond its tokens, into padding.
        auto for_each_copy = [&](int buffer, auto visit) INLINED {
            UNROLL for (int i = 0; i < TOKEN_COPIES; i++) {
                int piece = i * Block::THREADS;
                if (piece + Block::THREADS <= PIECES || thread_id() < PIECES - piece) {
                    visit(i, (uint4*)memory.tokens[buffer] + thread_id() + piece, tokens + 16 * piece);
                }
            }
            UNROLL for (int i = 0; i < STRIP_COPIES; i++) {
                visit(TOKEN_COPIES + i, (uint4*)&memory.strips[buffer][warp_id()] + lane_id() + 32 * i,
                      strips + 512 * i);
            }
        };
        auto fetch = [&](int buffer) INLINED {
            for_each_copy(buffer, [&](int index, uint4* to, const u8* from) { copies.start(index, to, from); });
            commit_copies();
        };
        fetch(0);
        NO_UNROLL for (int left = records, buffer = 0; left > 0; left--, buffer ^= 1) {
            for_each_copy(buffer, [&](int index, uint4* to, const u8*) { copies.land(index, to); });
            await_copies<0>();
            __syncthreads();
            // The last record is fetched twice, which saves a branch.
            if (left > 1) tokens += (u64)args.tokens * sizeof(Record), strips += sizeof(Strip);
            const Strip& strip = memory.strips[buffer][warp_id()];
#if MATRIX_UNITS
            UNROLL for (int round = 0; round < 4; round++) {
                load_words<16>(products.weights[0][round], (const u8*)strip.codes[round][lane_id()]);
            }
#endif
            products.template multiply<0>(strip, memory.tokens[buffer], count, [&]() INLINED { fetch(buffer ^ 1); });
        }
        await_copies<0>();
        start_next_kernel();
        Block::store_sums(args, tile, list, products);
    }
};
