// Finds the k-th largest of many keys with a whole block of at least 256 threads.

#pragma once

#include "common/common.cuh"

struct Cut {
    u32 key;
    // How many of the keys that equal it are among the k largest.
    int ties;
};

// `for_each_key(visit)` calls `visit(key)` once for each key, spread over the threads. There are at least `k`.
template <class ForEachKey> DEVICE Cut find_cut(int k, ForEachKey for_each_key) {
    __shared__ int counts[256];
    __shared__ Cut found;
    Cut cut = {0, k};
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (thread_id() < 256) counts[thread_id()] = 0;
        __syncthreads();
        for_each_key([&](u32 key) {
            if ((key ^ cut.key) >> shift >> 8 == 0) atomicAdd(counts + (key >> shift & 255), 1);
        });
        __syncthreads();
        if (warp_id() == 0) {
            // Lane 0 has the eight largest digits.
            int top = 255 - 8 * lane_id(), mine = 0;
            UNROLL for (int i = 0; i < 8; i++) mine += counts[top - i];
            int above = warp_prefix_sum(mine) - mine;
            for (int i = 0; i < 8; above += counts[top - i++]) {
                if (above < cut.ties && above + counts[top - i] >= cut.ties) {
                    found = {cut.key | (u32)(top - i) << shift, cut.ties - above};
                }
            }
        }
        __syncthreads();
        cut = found;
    }
    return cut;
}
