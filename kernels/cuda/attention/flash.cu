// Flash attention on every card: each warp multiplies its own queries.

#include "attention/flash.cuh"
#include "attention/matmuls.cuh"

// attention/flash.cuh describes the parameters.
template <int WIDTH, bool KV_INT8, bool SPILLS, bool SINGLE, bool APPENDS, bool FEW_HEADS, bool MASKED, int WARPS,
          int TILES, int KEYS, int SHARED_BYTES>
struct Kernels : FlashAttention<WarpMatmuls<WIDTH, TILES, KEYS>, WIDTH, KV_INT8, SPILLS, SINGLE, APPENDS, FEW_HEADS,
                                MASKED, WARPS, TILES, KEYS, SHARED_BYTES> {};
