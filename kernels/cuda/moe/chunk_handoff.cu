// What passes between the card and the host in a prompt chunk whose experts are cached.

#include "common/common.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

DEVICE int assignment_of_block(const ChunkRowsArgs& args) {
    __shared__ int assignment;
    begin_kernel();
    if (thread_id() == 0) assignment = args.assignments[args.places[blockIdx.x]];
    __syncthreads();
    return assignment;
}

struct Kernels {
    static constexpr LaunchBounds take_places_bounds = {256, 1};

    // Puts the experts' addresses in the table. A copy by the driver would wait behind the experts that are on the
    // link. The experts' kernels read the table as soon as they start, so this lets no kernel start early. One block.
    DEVICE static void take_places(const PlacesArgs& args) {
        await_inputs();
        for (int expert = thread_id(); expert < args.experts; expert += 256) {
            const volatile Placement& place = args.on_host[expert];
            u64 at = place.from, kept_at = place.to;
            args.on_card[expert] = {at, kept_at, expert, false};
            UNROLL for (int part = 0; part < 3; part++) args.table[part * args.experts + expert] =
                at + args.offsets[part];
        }
        __threadfence();
    }

    static constexpr LaunchBounds keep_experts_bounds = {256, 1};

    // Copies the experts that stay from the landing zone to their slots. Grid: experts; shares of each.
    DEVICE static void keep_experts(const PlacesArgs& args) {
        begin_kernel();
        Placement place = args.on_card[blockIdx.x];
        if (!place.to) return;
        const uint4* __restrict__ from = (const uint4*)place.from;
        uint4* __restrict__ to = (uint4*)place.to;
        for (u32 piece = 256 * blockIdx.y + thread_id(); piece < args.pieces; piece += 256 * gridDim.y) {
            to[piece] = from[piece];
        }
    }

    static constexpr LaunchBounds give_inputs_bounds = {256, 1};

    // Grid: the CPU's rows.
    DEVICE static void give_inputs(const ChunkRowsArgs& args) {
        int token = assignment_of_block(args) / args.chosen;
        for (int column = 4 * thread_id(); column < args.on_card.width; column += 4 * 256) {
            store4(args.on_host, blockIdx.x, column, load4(args.on_card, token, column));
        }
    }

    static constexpr LaunchBounds take_results_bounds = {256, 1};

    // The CPU's results replace the zeros that the card has made for the CPU's experts. Grid: the CPU's rows.
    DEVICE static void take_results(const ChunkRowsArgs& args) {
        int assignment = assignment_of_block(args);
        for (int column = 4 * thread_id(); column < args.on_card.width; column += 4 * 256) {
            store4(args.on_card, assignment, column, times(load4(args.on_host, blockIdx.x, column), args.scale));
        }
    }
};
