// The rows that pass between the card and the CPU in a prompt chunk whose experts are cached. Grid: those rows.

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
    static constexpr LaunchBounds give_inputs_bounds = {256, 1};

    DEVICE static void give_inputs(const ChunkRowsArgs& args) {
        int token = assignment_of_block(args) / args.chosen;
        for (int column = 4 * thread_id(); column < args.on_card.width; column += 4 * 256) {
            store4(args.on_host, blockIdx.x, column, load4(args.on_card, token, column));
        }
    }

    static constexpr LaunchBounds take_results_bounds = {256, 1};

    // The CPU's results replace the zeros that the card has made for the CPU's experts.
    DEVICE static void take_results(const ChunkRowsArgs& args) {
        int assignment = assignment_of_block(args);
        for (int column = 4 * thread_id(); column < args.on_card.width; column += 4 * 256) {
            store4(args.on_card, assignment, column, load4(args.on_host, blockIdx.x, column));
        }
    }
};
