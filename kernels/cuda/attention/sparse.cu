// A prompt's sparse attention on cards with asynchronous copies.

#include "attention/sparse.cuh"

// Every warp keeps the registers that it started with.
struct EqualRegisters {
    DEVICE static void for_multiplying() {}
    DEVICE static void for_copying() {}
};

// attention/sparse.cuh describes the parameters.
template <int WIDTH, bool SPILLS, int BLOCK, int TOKENS, int COPIERS, int STAGES, int STAGE_BLOCKS, int TILES, int KEYS,
          int SHARED_BYTES>
struct Kernels : SparseAttention<EqualRegisters, WIDTH, SPILLS, BLOCK, TOKENS, COPIERS, STAGES, STAGE_BLOCKS, TILES,
                                 KEYS, SHARED_BYTES> {};
