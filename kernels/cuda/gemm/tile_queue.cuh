// For GEMMs whose blocks stay resident: one warp draws tiles from a counter and lists their tokens, ahead of the warps
// that copy and multiply them.

#pragma once

#include "common/common.cuh"
#include "gemm/tiling.cuh"
#include "generated/arguments.cuh"

// In shared memory. WORKS: the tiles that a block holds. More would leave some blocks with work when others have none.
template <class Tiling, int TOKENS, int WORKS> struct TileQueue {
    struct Work {
        typename Tiling::TileTokens list;
        typename Tiling::Tile tile;
    };

    Work works[WORKS];
    Barrier listed[WORKS], finished[WORKS];

    // The whole block calls this, before a barrier. So many warps will call `for_each`.
    DEVICE void open(int warps) {
        if (thread_id() < WORKS) listed[thread_id()].expect(1), finished[thread_id()].expect(warps);
    }

    // For the warp that draws. A tile with no tokens tells the others to end.
    DEVICE void fill(const GemmArgs& args) {
        NO_UNROLL for (u32 count = 0;; count++) {
            Work& work = works[count % WORKS];
            if (count >= WORKS) finished[count % WORKS].await_asleep(count / WORKS - 1);
            int index = shuffle(count && lane_id() == 0 ? gridDim.x + atomicAdd(args.counters, 1) : blockIdx.x, 0);
            typename Tiling::Tile tile = {};
            if (index < args.row_tiles * args.token_tiles) {
                tile = Tiling::describe_tile(args, index % args.row_tiles, index / args.row_tiles, 0);
            }
            if (tile.tokens > 0) Tiling::template list_tokens<divide_up(TOKENS, 32)>(args, tile, work.list, lane_id());
            if (lane_id() == 0) work.tile = tile;
            listed[count % WORKS].arrive_as_warp();
            if (tile.tokens <= 0) break;
        }
        // The last block to end leaves the counters at 0 for the next launch.
        if (lane_id() == 0 && atomicAdd(args.counters + 1, 1) == (int)gridDim.x - 1) {
            args.counters[0] = args.counters[1] = 0;
        }
    }

    // Calls `visit(work, tiles before it)` for each of the block's tiles.
    template <class Visit> DEVICE void for_each(Visit visit) {
        NO_UNROLL for (u32 count = 0;; count++) {
            listed[count % WORKS].await(count / WORKS);
            if (shuffle(works[count % WORKS].tile.tokens, 0) <= 0) return;
            visit(works[count % WORKS], count);
            finished[count % WORKS].arrive_as_warp();
        }
    }
};
