// A prompt's sparse attention on Hopper.

#include "attention/sparse.cuh"
#include "platform/hopper.cuh"

// The warps that copy give most of their registers to those that multiply.
struct MovedRegisters {
    DEVICE static void for_multiplying() { raise_registers<240>(); }
    DEVICE static void for_copying() { lower_registers<24>(); }
};

// attention/sparse.cuh describes the parameters.
template <int WIDTH, bool SPILLS, int BLOCK, int TOKENS, int COPIERS, int STAGES, int STAGE_BLOCKS, int TILES, int KEYS,
          int SHARED_BYTES>
struct Kernels : SparseAttention<MovedRegisters, WIDTH, SPILLS, BLOCK, TOKENS, COPIERS, STAGES, STAGE_BLOCKS, TILES,
                                 KEYS, SHARED_BYTES> {};
