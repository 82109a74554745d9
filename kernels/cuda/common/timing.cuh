// The entry points of a build for the profiler, which note when their launch begins and ends.

#pragma once

#include "common/common.cuh"

template <class Args> struct Timed {
    Args args;
    u64* stamps;  // in nanoseconds: the start of the first block, and the latest end of any
};

DEVICE void stamp_start(u64* stamps) {
    if ((threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0) stamps[0] = nanoseconds();
}

// A block's warps may have different jobs, so both its first thread and its last report.
DEVICE void stamp_end(u64* stamps) {
    if (threadIdx.x == 0 || threadIdx.x == blockDim.x - 1) atomicMax(stamps + 1, nanoseconds());
}
