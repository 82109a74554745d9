// What only the warpgroup tier uses: `wgmma`, and what feeds it. The emulator has its own of each.

#pragma once

#include "common/common.cuh"

// An operand of `wgmma` with `ROWS` rows of f16 is aligned to 1,024 bytes, and lies in runs of 64 columns.
template <int ROWS> DEVICE int operand_place(int row, int column) {
    return (column / 64 * ROWS + row) * 64 + (column % 64 ^ row % 8 * 8);
}

#ifdef __CUDA_ARCH__
// `copy16` from `index * stride` bytes further on. As one statement it is not spread over registers ahead of its loop.
DEVICE void copy16_if(bool wanted, void* shared, const void* global, u32 index, u32 stride) {
    asm volatile(
        "{ .reg .pred wanted; .reg .b64 from; setp.ne.u32 wanted, %0, 0; mad.wide.u32 from, %3, %4, %2;"
        "@wanted cp.async.cg.shared.global [%1], [from], 16; }" ::"r"((u32)wanted),
        "r"(shared_address(shared)), "l"(global), "r"(index), "r"(stride));
}

// The same address. ptxas would otherwise work it out again in every turn of a loop, to save a register.
DEVICE const u8* kept(const u8* shared) {
    return (const u8*)__cvta_shared_to_generic(shuffle(shared_address(shared), threadIdx.x));
}

// Warpgroups share out the block's registers.
template <int COUNT> DEVICE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Comes between a thread's writes to shared memory and the barrier after which `wgmma` reads them.
DEVICE void publish_to_matrix_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// clang-format off
#define SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_32 SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_48 SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_64 SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_80 SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_96 SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_112 SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SUMS_128 SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_144 SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SUMS_160 SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SUMS_176 SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SUMS_192 SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_224 SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103, " \
                          "%104, %105, %106, %107, %108, %109, %110, %111"
#define SUMS_256 SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119, " \
                          "%120, %121, %122, %123, %124, %125, %126, %127"
#define EIGHT_SUMS(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3]), \
                      "+f"(sums[i + 1][0]), "+f"(sums[i + 1][1]), "+f"(sums[i + 1][2]), "+f"(sums[i + 1][3])
#define MANY_SUMS(i) EIGHT_SUMS(i), EIGHT_SUMS(i + 2), EIGHT_SUMS(i + 4), EIGHT_SUMS(i + 6), \
                     EIGHT_SUMS(i + 8), EIGHT_SUMS(i + 10), EIGHT_SUMS(i + 12), EIGHT_SUMS(i + 14)
#define FOUR_PAIRS(i) "r"(a[i][0]), "r"(a[i][1]), "r"(a[i][2]), "r"(a[i][3])
#define WGMMA(n, pairs, offset) \
    "add.u64 tile, %80, " #offset ";" \
    "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" SUMS_##n "}, {" pairs "}, tile, adds, 1, 1, 0;"
#define START_IF(n)                                                                                               \
    if constexpr (COUNT == n)                                                                                     \
        asm volatile("{ .reg .b64 tile; .reg .pred adds; setp.eq.u32 adds, 0, 0; wgmma.fence.sync.aligned;"       \
                     WGMMA(n, "%64, %65, %66, %67", 0) WGMMA(n, "%68, %69, %70, %71", 2)                          \
                     WGMMA(n, "%72, %73, %74, %75", 4) WGMMA(n, "%76, %77, %78, %79", 6)                          \
                     "wgmma.commit_group.sync.aligned; }"                                                         \
                     : MANY_SUMS(0)                                                                               \
                     : FOUR_PAIRS(0), FOUR_PAIRS(1), FOUR_PAIRS(2), FOUR_PAIRS(3), "l"(b)                         \
                     : "memory");
#define SHARED_WGMMA(n, offset)                                        \
    "add.u64 left, %128, " #offset "; add.u64 right, %129, " #offset ";" \
    "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" SUMS_##n "}, left, right, adds, 1, 1, 0, 0;"
#define START_SHARED_IF(n)                                                                                          \
    if constexpr (COUNT == n)                                                                                       \
        asm volatile("{ .reg .b64 left, right; .reg .pred adds; setp.eq.u32 adds, 0, 0; wgmma.fence.sync.aligned;"  \
                     SHARED_WGMMA(n, 0) SHARED_WGMMA(n, 2) SHARED_WGMMA(n, 4) SHARED_WGMMA(n, 6)                    \
                     "wgmma.commit_group.sync.aligned; }"                                                           \
                     : MANY_SUMS(0), MANY_SUMS(16) : "l"(describe_operand(a)), "l"(describe_operand(b)) : "memory");
// clang-format on

// In units of 16 bytes: the start, the stride of runs of columns, and that of eight rows. Then the 128-byte swizzle.
DEVICE u64 describe_operand(const void* first, int run_bytes = 16) {
    return shared_address(first) % (1 << 18) / 16 | run_bytes / 16 << 16 | 64ull << 32 | 1ull << 62;
}

// Starts, for each of four warps, sums[16, COUNT] += a[16, 64] . b[COUNT, 64]^T, with fragments as in `multiply_tiles`.
template <int COUNT> DEVICE void start_matmuls(float (&sums)[16][4], const u32 (&a)[4][4], u64 b) {
    START_IF(16)
    START_IF(32)
    START_IF(48)
    START_IF(64)
    START_IF(80)
    START_IF(96)
    START_IF(112)
    START_IF(128)
}

// The same with the four warps' 64 rows of `a` in shared memory.
template <int COUNT> DEVICE void start_shared_matmuls(float (&sums)[32][4], const u8* a, const u8* b) {
    START_SHARED_IF(96)
    START_SHARED_IF(144)
    START_SHARED_IF(160)
    START_SHARED_IF(176)
    START_SHARED_IF(192)
    START_SHARED_IF(224)
    START_SHARED_IF(256)
}

// clang-format off
#define ONE_WGMMA(n, operands, modes) \
    "{ .reg .pred adds; setp.eq.u32 adds, 0, 0;" \
    "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" SUMS_##n "}, " operands ", adds, 1, 1, " modes "; }"
// clang-format on
#define LEFT "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])

// Keeps the compiler from moving its work on these registers past this place.
template <int EIGHTS> DEVICE void pin(float (&sums)[EIGHTS][4]) {
    UNROLL for (int i = 0; i < 4 * EIGHTS; i++) asm volatile("" : "+f"(sums[i / 4][i % 4]));
}

template <int COUNT> DEVICE void pin(u32 (&a)[COUNT][4]) {
    UNROLL for (int i = 0; i < 4 * COUNT; i++) asm volatile("" : "+r"(a[i / 4][i % 4]));
}

// `add` calls those below, each for 16 terms of the sums. What it reads from registers must have been pinned.
template <int EIGHTS, class Add> DEVICE void start_adding(float (&sums)[EIGHTS][4], Add add) {
    pin(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    add();
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// `at` describes the part that begins at a multiple of eight rows and of sixteen columns.
template <int ROWS> struct Operand {
    u64 descriptor;

    DEVICE explicit Operand(const u16* first) : descriptor(describe_operand(first, 128 * ROWS)) {}
    DEVICE u64 at(int row, int column) const { return descriptor + operand_place<ROWS>(row, column) / 8; }
    DEVICE u64 run(u32 index) const { return descriptor + 8 * ROWS * index; }  // of 64 columns
};

// sums += a . b^T
DEVICE void add_by_rows(float (&sums)[8][4], u64 a, u64 b) {
    asm volatile(ONE_WGMMA(64, "%32, %33", "0, 0")
                 : EIGHT_SUMS(0), EIGHT_SUMS(2), EIGHT_SUMS(4), EIGHT_SUMS(6)
                 : "l"(a), "l"(b));
}

DEVICE void add_by_rows(float (&sums)[4][4], const u32 (&a)[4], u64 b) {
    asm volatile(ONE_WGMMA(32, "{%16, %17, %18, %19}, %20", "0") : EIGHT_SUMS(0), EIGHT_SUMS(2) : LEFT, "l"(b));
}

// sums += a . b
DEVICE void add_by_columns(float (&sums)[8][4], const u32 (&a)[4], u64 b) {
    asm volatile(ONE_WGMMA(64, "{%32, %33, %34, %35}, %36", "1")
                 : EIGHT_SUMS(0), EIGHT_SUMS(2), EIGHT_SUMS(4), EIGHT_SUMS(6)
                 : LEFT, "l"(b));
}

DEVICE void add_by_columns(float (&sums)[16][4], const u32 (&a)[4], u64 b) {
    asm volatile(ONE_WGMMA(128, "{%64, %65, %66, %67}, %68", "1") : MANY_SUMS(0) : LEFT, "l"(b));
}

DEVICE void add_by_columns(float (&sums)[32][4], const u32 (&a)[4], u64 b) {
    asm volatile(ONE_WGMMA(256, "{%128, %129, %130, %131}, %132", "1") : MANY_SUMS(0), MANY_SUMS(16) : LEFT, "l"(b));
}

// Waits for every `wgmma` that was started. Until then their operands are in use.
template <int EIGHTS> DEVICE void await_matmuls(float (&sums)[EIGHTS][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(sums);
}

// Waits for every `wgmma` but those that were started last.
DEVICE void await_earlier_matmuls() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }
#endif

// Dynamic shared memory from where it is aligned for operands. The launcher adds 1,024 bytes for that.
DEVICE u8* operand_memory() { return shared_memory() + (-shared_address(shared_memory()) & 1023); }
