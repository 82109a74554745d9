// Everything that is particular to NVIDIA and its generations. It needs no header of any toolkit.
//
// Kernels reach one platform's header through generated/target.cuh, which first defines the only macros that they test:
//   MATRIX_UNITS  there is `mma.sync` (Turing and later)
//   MATRIX_TIER   there are also asynchronous copies and barriers in shared memory (Ampere and later)
//   BULK_COPIES   there is a copy engine for shared memory (Hopper)
//   WMMA          11 or 12 with the matrix units of AMD's gfx11 or gfx12, else 0
//   CAPPED        registers are limited so that a kernel's stated number of blocks share an SM

#pragma once

#define DEVICE __device__ __forceinline__
#define OUT_OF_LINE __device__ __noinline__

#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

// Begins an entry point, whose parameter is `args`. `bounds` is a `LaunchBounds`.
#define ENTRY(name, Type, bounds)                                                            \
    extern "C" __global__ void __launch_bounds__(bounds.threads, CAPPED ? bounds.blocks : 1) \
        name(const IN_PLACE Type args)

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// A kernel's arguments, for taking a reference into them that is chosen at run time.
template <class Type> DEVICE const Type& in_place(const Type& args) { return args; }

DEVICE u8* shared_memory() {
    extern __shared__ __align__(128) u8 bytes[];
    return bytes;
}

// ---- Bounds that keep a NaN, where `fminf` and `fmaxf` would drop it. It must reach the logits to be noticed.

DEVICE float at_most(float value, float bound) {
#if __CUDA_ARCH__ >= 800
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(value) : "f"(value), "f"(bound));
    return value;
#else
    return value > bound ? bound : value;
#endif
}

DEVICE float larger_magnitude(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
    return a;
#else
    return __uint_as_float(max(__float_as_uint(a) & ~0u >> 1, __float_as_uint(b) & ~0u >> 1));
#endif
}

// Limits a value's magnitude to `bound`.
DEVICE float saturate(float value, float bound) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(value) : "f"(at_most(value, bound)), "f"(-bound));
    return value;
#else
    return fabsf(value) > bound ? copysignf(bound, value) : value;
#endif
}

// ---- f16 values travel as their bits: one in a u16, two in a u32 with the first in the low half.

DEVICE float from_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE u32 to_halves(float first, float second) {
    u32 pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
#else
    asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(pair)
        : "f"(first), "f"(second));
#endif
    return pair;
}

// Saturates at the largest finite value. A NaN stays one.
DEVICE u32 to_finite_halves(float first, float second) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
#else
    return to_halves(saturate(first, 65504.0f), saturate(second, 65504.0f));
#endif
}

// One value of a pair in both halves. The instruction that uses it does this at no cost.
DEVICE u32 twice(u32 pair, bool second) {
    if (second) asm("{ .reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b}; }" : "+r"(pair));
    else asm("{ .reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a}; }" : "+r"(pair));
    return pair;
}

DEVICE u32 halves_subtract(u32 a, u32 b) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 halves_fma(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// ---- Packed dot products and bytes.

// NVRTC has intrinsics for these only from 12.3 on.
DEVICE int dot4(u32 a, u32 b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// The two u16 of `factors` times the two low or high bytes of `bytes`, all unsigned.
DEVICE u32 dot_bytes(u32 factors, u32 bytes, bool high, u32 sum) {
    if (high) asm("dp2a.hi.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(factors), "r"(bytes));
    else asm("dp2a.lo.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(factors), "r"(bytes));
    return sum;
}

DEVICE float dot2(u32 a, u32 b, float sum) {
    return fmaf(from_half(a >> 16), from_half(b >> 16), fmaf(from_half(a), from_half(b), sum));
}

// Byte i of the result is byte (nibble i of `selector`) of `high:low`. The four low nibbles are below 8.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
}

// An instruction holds one constant. This keeps a second in one register, which ptxas would load anew for every use.
DEVICE u32 in_register(u32 constant) { return constant + threadIdx.y; }

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_inverse(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// ---- Warps of 32 lanes, all of which take part.

DEVICE void sync_warp() { __syncwarp(); }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
template <class T> DEVICE T shuffle(T value, int lane) { return __shfl_sync(~0u, value, lane); }
template <class T> DEVICE T shuffle_xor(T value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

DEVICE u32 warp_max_bits(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, value);
#else
    for (int mask = 16; mask; mask >>= 1) value = max(value, shuffle_xor(value, mask));
    return value;
#endif
}

DEVICE u32 warp_sum_bits(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(~0u, value);
#else
    for (int mask = 16; mask; mask >>= 1) value += shuffle_xor(value, mask);
    return value;
#endif
}

// ---- Overlapped launches. A kernel may start while earlier ones still run: until `await_inputs` it reads only what is
// constant during a step and writes nothing. At least one block calls it, so that a kernel's end implies all earlier
// ends.

DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Loads what is not read again: it leaves the caches first.
DEVICE float4 load_last(const float4* address) { return __ldcs(address); }

// Loads past the first-level cache, which may be stale until `await_inputs`.
template <class T> DEVICE T load_fresh(const T* address) { return __ldcg(address); }

// Reads pinned memory that the host may be writing.
DEVICE u64 poll(const u64* address) { return *(const volatile u64*)address; }

// Time since some fixed moment, whatever the SMs' clock rate.
DEVICE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// ---- Copies of 16 aligned bytes to shared memory, or of zeros unless `valid`. They land by `await_copies`.

DEVICE void copy16(void* shared, const void* global, bool valid = true) {
#if MATRIX_TIER
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"((u32)__cvta_generic_to_shared(shared)),
                 "l"(global), "r"(valid ? 16 : 0));
#else
    *(uint4*)shared = valid ? *(const uint4*)global : make_uint4(0, 0, 0, 0);
#endif
}

// `copy16` for weights that are read once: they leave the L2 cache first, so that code and activations stay in it.
// `offset` bytes are added to both addresses.
DEVICE void stream16(u8* shared, const u8* global, int offset) {
#if MATRIX_TIER
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    // If the address is a sum with a uniform term, ptxas 13.0 can write an illegal instruction for sm_90.
    u32 address = (u32)__cvta_generic_to_shared(shared) | in_register(0);
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(address + offset),
                 "l"(global + offset), "l"(policy));
#else
    copy16(shared + offset, global + offset);
#endif
}

#if MATRIX_TIER
// `stream16` if `wanted`. It is predicated, where the compiler would branch around each copy.
DEVICE void stream16_if(bool wanted, u8* shared, const u8* global, int offset) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    u32 address = (u32)__cvta_generic_to_shared(shared) | in_register(0);
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2; }" ::"r"(
            address + offset),
        "l"(global + offset), "l"(policy), "r"((u32)wanted));
}
#endif

DEVICE void commit_copies() {
#if MATRIX_TIER
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's copies, but for the last `PENDING` commits.
template <int PENDING> DEVICE void await_copies() {
#if MATRIX_TIER
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

#if MATRIX_TIER
DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// A phase ends when the expected number of threads have arrived. What they wrote before is then visible to who awaits
// it.
struct Barrier {
    u64 state;

    DEVICE void expect(int threads) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(threads) : "memory");
    }
    DEVICE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

    // Arrives when this thread's copies have landed, and does not wait for that.
    DEVICE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }

#if BULK_COPIES
    // Arrives, and makes the phase last until the copy engine has moved these bytes, a multiple of 16.
    DEVICE void arrive_after_bulk_copy(void* shared, const void* global, u32 bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::"r"(
                shared_address(this)),
            "r"(shared_address(shared)), "l"(global), "r"(bytes)
            : "memory");
    }

    // The same for weights that are read once, as in `stream16`.
    DEVICE void arrive_after_stream(void* shared, const void* global, u32 bytes) {
        asm volatile(
            "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
            "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
            "[%1], [%2], %3, [%0], policy; }" ::"r"(shared_address(this)),
            "r"(shared_address(shared)), "l"(global), "r"(bytes)
            : "memory");
    }
#endif

    DEVICE void arrive_as_warp() {
        sync_warp();
        if (threadIdx.x % 32 == 0) arrive();
    }

    // Phases count from 0. The one after `phase` must not have ended.
    DEVICE void await(u32 phase) {
#if __CUDA_ARCH__ >= 900
#define LOOK "try_wait"
#else
#define LOOK "test_wait"
#endif
        asm volatile("{ .reg .pred ended; AGAIN: mbarrier." LOOK
                     ".parity.shared.b64 ended, [%0], %1; @!ended bra AGAIN; }" ::"r"(shared_address(this)),
                     "r"(phase % 2)
                     : "memory");
    }

    // The same for a warp that mostly waits. It sleeps between looks, which would take turns from those that work.
    DEVICE void await_asleep(u32 phase) {
        asm volatile("{ .reg .pred ended; AGAIN: mbarrier." LOOK
                     ".parity.shared.b64 ended, [%0], %1; @!ended nanosleep.u32 128; @!ended bra AGAIN; }" ::"r"(
                         shared_address(this)),
                     "r"(phase % 2)
                     : "memory");
    }
};
#endif

#if BULK_COPIES
// Comes between `expect` and the copy engine's use of a barrier.
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
#endif

#if MATRIX_UNITS
// sums[16, 8] += a[16, 16] . b[8, 16]^T. With g = lane / 4 and t = lane % 4, a lane holds pairs:
// `a` (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8); `b` (g, 2t), (g, 2t + 8); `sums` (g, 2t), (g + 8, 2t).
DEVICE void multiply_tiles(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if MATRIX_TIER
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
#endif
}

// sums[16, 8] += a[16, 16] . b[8, 16]^T in signed bytes. A lane holds columns 4t to 4t + 3: of rows g and g + 8 of `a`,
// and of row g of `b`. Its sums are those of `multiply_tiles`.
DEVICE void multiply_bytes(int (&sums)[4], u32 a0, u32 a1, u32 b) {
#if MATRIX_TIER
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a0), "r"(a1), "r"(b));
#else
    for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+r"(sums[2 * half]), "+r"(sums[2 * half + 1])
            : "r"(half ? a1 : a0), "r"(b));
    }
#endif
}

// The same for 32 columns: first `a[0]`, `a[1]` and `b0`, then the rest.
DEVICE void multiply_bytes(int (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if MATRIX_TIER
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    multiply_bytes(sums, a[0], a[1], b0), multiply_bytes(sums, a[2], a[3], b1);
#endif
}

// Four 8 x 8 tiles of f16 from shared memory. Lane 8i + r names row r of tile i, and gets pair (g, 2t) of each.
template <bool TRANSPOSED> DEVICE void load_tiles(u32 (&tiles)[4], const void* row) {
    u32 address = (u32)__cvta_generic_to_shared(row);
    if (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
                     : "r"(address));
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
                     : "r"(address));
    }
}
#endif
