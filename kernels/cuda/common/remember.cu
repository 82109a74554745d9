// Keeps rows for later steps, once every reader of the ring is done. Grid: runs of columns; the step's last rows.

#include "common/common.cuh"
#include "common/history.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

struct Kernels {
    static constexpr LaunchBounds remember_bounds = {256, 4};

    DEVICE static void remember(const RememberArgs& args) {
        begin_kernel();
        int row = args.first_row + blockIdx.y, column = blockIdx.x * 256 + thread_id();
        if (column >= args.history.rows.width) return;
        StepRow step = args.steps[row];
        ring_row(args.history, step.sequence, step.position)[column] = load(args.history.rows, row, column);
    }
};
