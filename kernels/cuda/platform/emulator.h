// Stands in for platform/cuda.cuh so that the host's C++ compiler can run the kernels in tests, with no card.
//
// Each thread of a block is a fiber. A warp runs ahead of the others until it meets a barrier, copies land only when
// they are awaited, and shared memory starts as NaN, so a missing barrier or wait gives a wrong result.
// Blocks run one at a time, and launches take turns with their order: shuffled, backwards, and that of the grid.

#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#define DEVICE inline
#define OUT_OF_LINE static
#define __device__
#define __shared__ static

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

struct alignas(8) uint2 {
    u32 x, y;
};
struct alignas(16) uint4 {
    u32 x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct Index {
    u32 x, y, z;
};
inline uint2 make_uint2(u32 x, u32 y) { return {x, y}; }
inline uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

static Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
enum Status { RUNNING, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };
struct Copy {
    void* to;
    uint4 value;
    int commit;
};
struct Fiber {
    jmp_buf resume;
    Status status;
    int exchanges, commits, copy_count;
    Copy copies[512];
    char stack[1 << 16];
};

static Fiber* fibers[1024];
static jmp_buf scheduler;
static ucontext_t birthplace;
static void (*kernel)(const void*);
static const void* arguments;
static u8* shared;
static u64 posted[2][32][8];

inline Fiber& self() { return *fibers[threadIdx.x]; }

[[noreturn]] inline void fail(const char* why) {
    fprintf(stderr, "emulated thread %u of block (%u, %u, %u): %s\n", threadIdx.x, blockIdx.x, blockIdx.y, blockIdx.z,
            why);
    abort();
}

__attribute__((noinline)) static void pause(Status status) {
    self().status = status;
    if (!_setjmp(self().resume)) _longjmp(scheduler, 1);
}

static void fiber_main() {
    if (!_setjmp(self().resume)) setcontext(&birthplace);
    for (;;) {
        kernel(arguments);
        pause(DONE);
    }
}

__attribute__((noinline)) static void create(u32 thread) {
    threadIdx.x = thread;
    fibers[thread] = (Fiber*)malloc(sizeof(Fiber));
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = self().stack;
    context.uc_stack.ss_size = sizeof(self().stack);
    makecontext(&context, fiber_main, 0);
    swapcontext(&birthplace, &context);
}

__attribute__((noinline)) static void resume(u32 thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(self().resume, 1);
}

// Runs a warp up to the next block barrier. Returns whether any lane is still alive.
static bool run_warp(u32 first) {
    for (;;) {
        int counts[4] = {};
        for (u32 thread = first; thread < first + 32; thread++) {
            if (fibers[thread]->status != DONE) resume(thread);
            counts[fibers[thread]->status]++;
        }
        if (counts[AT_WARP_BARRIER] == 0) return counts[DONE] < 32;
        if (counts[AT_WARP_BARRIER] < 32) fail("only part of a warp reached a warp-wide operation");
    }
}

static void run_block(u32 shared_bytes) {
    memset(shared, 0xFF, shared_bytes + 256);
    for (u32 thread = 0; thread < blockDim.x; thread++) {
        Fiber& fiber = *fibers[thread];
        fiber.status = RUNNING;
        fiber.exchanges = fiber.commits = fiber.copy_count = 0;
    }
    for (bool alive = true; alive;) {
        alive = false;
        for (u32 first = 0; first < blockDim.x; first += 32) alive |= run_warp(first);
    }
    for (u32 at = shared_bytes; at < shared_bytes + 256; at++) {
        if (shared[at] != 0xFF) fail("wrote beyond its shared memory");
    }
}

// The grid's blocks by number, in this launch's order. The caller frees them.
static u32* block_order(u32 blocks) {
    static u32 launches, seed;
    u32 *order = (u32*)malloc(blocks * sizeof(u32)), turn = launches++ % 3;
    for (u32 place = 0; place < blocks; place++) {
        u32 other = turn == 0 ? rand_r(&seed) % (place + 1) : place;
        order[place] = order[other];
        order[other] = turn == 1 ? blocks - 1 - place : place;
    }
    return order;
}

static void launch(void (*entry)(const void*), const u32* grid, u32 threads, u32 shared_bytes, const void* args) {
    kernel = entry;
    arguments = args;
    gridDim = {grid[0], grid[1], grid[2]};
    blockDim = {threads, 1, 1};
    shared = (u8*)aligned_alloc(128, (shared_bytes + 383) / 128 * 128);
    for (u32 thread = 0; thread < threads; thread++) create(thread);
    u32 blocks = gridDim.x * gridDim.y * gridDim.z, *order = block_order(blocks);
    for (u32 place = 0; place < blocks; place++) {
        blockIdx = {order[place] % gridDim.x, order[place] / gridDim.x % gridDim.y,
                    order[place] / gridDim.x / gridDim.y};
        run_block(shared_bytes);
    }
    free(order);
    for (u32 thread = 0; thread < threads; thread++) free(fibers[thread]);
    free(shared);
}

// Every lane posts a value, and can then look up any lane's.
template <class T> inline auto exchange(const T& value) {
    auto board = posted[self().exchanges++ & 1];
    memcpy(board[threadIdx.x % 32], &value, sizeof(T));
    pause(AT_WARP_BARRIER);
    return [board](int lane) -> const T& { return *(const T*)board[lane]; };
}
}  // namespace emulator

// Also exports what the emulator's driver looks up: the parameter's size, and a function that runs a launch.
#define ENTRY(name, Type, bounds)                                                                      \
    static void entry_##name(const Type& args);                                                        \
    extern "C" const u64 argument_bytes_##name = sizeof(Type);                                         \
    extern "C" void emulate_##name(const u32* grid, u32 threads, u32 shared_bytes, const void* args) { \
        auto entry = [](const void* args) { entry_##name(*(const Type*)args); };                       \
        emulator::launch(entry, grid, threads, shared_bytes, args);                                    \
    }                                                                                                  \
    static void entry_##name(const Type& args)

// ---- What CUDA and HIP both build in.

template <class T> inline T min(T a, T b) { return b < a ? b : a; }
template <class T> inline T max(T a, T b) { return a < b ? b : a; }
template <class T> inline T atomicAdd(T* at, T value) { return (*at += value) - value; }
template <class T> inline void atomicMax(T* at, T value) { *at = max(*at, value); }
template <class T> inline T atomicCAS(T* at, T expected, T value) {
    return __sync_val_compare_and_swap(at, expected, value);
}
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline int __float2int_rn(float value) { return (int)lrintf(value); }
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline int __ffs(u32 bits) { return __builtin_ffs(bits); }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) >> (shift & 31); }
inline void __syncthreads() { emulator::pause(emulator::AT_BLOCK_BARRIER); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
#define __threadfence_system __threadfence
#define __sinf sinf
#define __cosf cosf

// ---- platform/cuda.cuh.

template <class Type> inline const Type& in_place(const Type& args) { return args; }
inline u8* shared_memory() { return emulator::shared; }
inline float at_most(float value, float bound) { return value > bound ? bound : value; }
inline float larger_magnitude(float a, float b) {
    return __uint_as_float(max(__float_as_uint(a) & ~0u >> 1, __float_as_uint(b) & ~0u >> 1));
}
inline float saturate(float value, float bound) { return fabsf(value) > bound ? copysignf(bound, value) : value; }
inline float from_half(u16 bits) { return (float)__builtin_bit_cast(_Float16, bits); }

inline u32 to_halves(float first, float second) {
    return __builtin_bit_cast(u16, (_Float16)first) | (u32) __builtin_bit_cast(u16, (_Float16)second) << 16;
}

inline u32 to_finite_halves(float first, float second) {
    return to_halves(saturate(first, 65504.0f), saturate(second, 65504.0f));
}

inline u32 halves_fma(u32 a, u32 b, u32 c) {
    auto half = [&](int shift) { return fmaf(from_half(a >> shift), from_half(b >> shift), from_half(c >> shift)); };
    return to_halves(half(0), half(16));
}

inline u32 twice(u32 pair, bool second) { return (u16)(pair >> 16 * second) * 0x10001u; }
inline u32 halves_subtract(u32 a, u32 b) { return halves_fma(b, to_halves(-1, -1), a); }

inline int dot4(u32 a, u32 b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (i8)(a >> shift) * (i8)(b >> shift);
    return sum;
}

inline u32 dot_bytes(u32 factors, u32 bytes, bool high, u32 sum) {
    return sum + (factors & 0xFFFF) * (u8)(bytes >> 16 * high) + (factors >> 16) * (u8)(bytes >> (16 * high + 8));
}

inline float dot2(u32 a, u32 b, float sum) {
    return sum + from_half(a) * from_half(b) + from_half(a >> 16) * from_half(b >> 16);
}

inline u32 pick_bytes(u32 low, u32 high, u32 selector) {
    if (selector & 0x8888) emulator::fail("a byte selector is above 7");
    u32 picked = 0;
    for (int i = 0; i < 4; i++) picked |= (u32)(u8)(((u64)high << 32 | low) >> 8 * (selector >> 4 * i & 7)) << 8 * i;
    return picked;
}

inline u32 in_register(u32 constant) { return constant; }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_log2(float x) { return log2f(x); }
inline float fast_inverse(float x) { return 1.0f / x; }
inline void sync_warp() { emulator::exchange(0); }
template <class T> inline T shuffle(T value, int lane) { return emulator::exchange(value)(lane % 32); }
template <class T> inline T shuffle_xor(T value, int mask) { return shuffle(value, threadIdx.x % 32 ^ mask); }

inline u32 ballot(bool vote) {
    auto votes = emulator::exchange(vote);
    u32 bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= (u32)votes(lane) << lane;
    return bits;
}

inline u32 warp_max_bits(u32 value) {
    auto values = emulator::exchange(value);
    for (int lane = 0; lane < 32; lane++) value = max(value, values(lane));
    return value;
}

inline u32 warp_sum_bits(u32 value) {
    auto values = emulator::exchange(value);
    u32 sum = 0;
    for (int lane = 0; lane < 32; lane++) sum += values(lane);
    return sum;
}

inline void await_inputs() {}
inline void start_next_kernel() {}
inline void prefetch(const void*) {}
inline float4 load_last(const float4* address) { return *address; }
template <class T> inline T load_fresh(const T* address) { return *address; }

inline u64 poll(const u64* address) {
    usleep(100);
    return __atomic_load_n(address, __ATOMIC_ACQUIRE);
}

inline u64 nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

inline void copy16(void* shared, const void* global, bool valid = true) {
    uint4 value = valid ? *(const uint4*)global : uint4{};
    *(uint4*)shared = MATRIX_TIER ? uint4{~0u, ~0u, ~0u, ~0u} : value;
    emulator::Fiber& fiber = emulator::self();
    if (fiber.copy_count == 512) emulator::fail("too many copies in flight");
    if (MATRIX_TIER) fiber.copies[fiber.copy_count++] = {shared, value, fiber.commits};
}

inline void stream16(u8* shared, const u8* global, int offset) { copy16(shared + offset, global + offset); }
inline void stream16_if(bool wanted, u8* shared, const u8* global, int offset) {
    if (wanted) stream16(shared, global, offset);
}
inline void commit_copies() { emulator::self().commits++; }

template <int PENDING> inline void await_copies() {
    emulator::Fiber& fiber = emulator::self();
    int kept = 0;
    for (int i = 0; i < fiber.copy_count; i++) {
        emulator::Copy copy = fiber.copies[i];
        if (copy.commit < fiber.commits - PENDING) *(uint4*)copy.to = copy.value;
        else fiber.copies[kept++] = copy;
    }
    fiber.copy_count = kept;
}

#if MATRIX_UNITS
inline void multiply_tiles(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    struct Operands {
        float a[4][2], b[2][2];
    } mine;
    for (int half = 0; half < 2; half++) {
        for (int i = 0; i < 4; i++) mine.a[i][half] = from_half(a[i] >> 16 * half);
        mine.b[0][half] = from_half(b0 >> 16 * half);
        mine.b[1][half] = from_half(b1 >> 16 * half);
    }
    auto lanes = emulator::exchange(mine);
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        for (int holder = 0; holder < 4; holder++) {
            const Operands &row = lanes(4 * g + holder), &column = lanes(4 * (2 * t + i % 2) + holder);
            for (int k = 0; k < 4; k++) sums[i] += row.a[i / 2 + k / 2 * 2][k % 2] * column.b[k / 2][k % 2];
        }
    }
}

inline void multiply_bytes(int (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    struct Operands {
        u32 a[4], b[2];
    };
    auto lanes = emulator::exchange(Operands{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        for (int holder = 0; holder < 4; holder++) {
            const Operands &row = lanes(4 * g + holder), &column = lanes(4 * (2 * t + i % 2) + holder);
            for (int k = 0; k < 2; k++) sums[i] = dot4(row.a[i / 2 + 2 * k], column.b[k], sums[i]);
        }
    }
}

inline void multiply_bytes(int (&sums)[4], u32 a0, u32 a1, u32 b) { multiply_bytes(sums, {a0, a1, 0, 0}, b, 0); }

template <bool TRANSPOSED> inline void load_tiles(u32 (&tiles)[4], const void* row) {
    auto rows = emulator::exchange(*(const uint4*)row);
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        auto at = [&](int r, int c) -> u32 { return ((const u16*)&rows(8 * i + r))[c]; };
        tiles[i] = TRANSPOSED ? at(2 * t, g) | at(2 * t + 1, g) << 16 : at(g, 2 * t) | at(g, 2 * t + 1) << 16;
    }
}
#endif

// A warp that waits lets the others run up to their next wait.
struct Barrier {
    u16 expected, arrived;
    u32 ended;

    void expect(int threads) { *this = {(u16)threads, 0, 0}; }
    void arrive() {
        if (++arrived == expected) arrived = 0, ended++;
    }
    void arrive_after_copies() { commit_copies(), await_copies<0>(), arrive(); }
    void arrive_after_bulk_copy(void* shared, const void* global, u32 bytes) {
        memcpy(shared, global, bytes), arrive();
    }
    void arrive_after_stream(void* shared, const void* global, u32 bytes) {
        arrive_after_bulk_copy(shared, global, bytes);
    }
    void arrive_as_warp() {
        if (sync_warp(); threadIdx.x % 32 == 0) arrive();
    }

    void await(u32 phase) {
        for (int turns = 0; ballot(ended <= phase); emulator::pause(emulator::AT_BLOCK_BARRIER)) {
            if (++turns > 1000) emulator::fail("a barrier's phase never ends");
        }
        if (ended > phase + 1) emulator::fail("a barrier has gone on beyond the awaited phase");
    }
    void await_asleep(u32 phase) { await(phase); }
};

#if BULK_COPIES
// ---- platform/hopper.cuh

inline const u8* kept(const u8* shared) { return shared; }
inline u32 shared_address(const void* pointer) { return (u32)(u64)pointer; }
template <int COUNT> inline void raise_registers() {}
template <int COUNT> inline void lower_registers() {}
inline void publish_to_matrix_units() {}
inline void publish_barriers() {}
template <int EIGHTS> inline void await_matmuls(float (&)[EIGHTS][4]) {}
inline void await_earlier_matmuls() {}

inline void copy16_if(bool wanted, void* shared, const void* global, u32 index, u32 stride) {
    if (wanted) copy16(shared, (const u8*)global + (u64)index * stride);
}

// The swizzle goes by the bits of the address, so an operand that is not aligned gives wrong values.
inline float operand_value(const void* first, int row, int column) {
    u64 address = (u64)first + 128 * row + 2 * column;
    return from_half(*(const u16*)(address ^ (address >> 7 & 7) << 4));
}

// sums[16, COUNT] += a[16, 16] . b[16, COUNT] for a warp. `left(second, k)` is for this lane's two rows.
template <int COUNT, class Left, class Right> inline void add_sixteen(float (*sums)[4], Left left, Right right) {
    for (int k = 0; k < 16; k++) {
        float upper = left(0, k), lower = left(1, k);
        for (int i = 0; i < COUNT / 4; i++) {
            float value = right(k, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
            sums[i / 2][i % 2] += upper * value, sums[i / 2][2 + i % 2] += lower * value;
        }
    }
}

inline auto left_operand(const void* a) {
    return [a](int second, int k) {
        return operand_value(a, threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * second, k);
    };
}

inline auto left_operand(const u32 (&a)[4]) {
    return [lanes = emulator::exchange(a)](int second, int k) {
        return from_half(lanes(threadIdx.x % 32 / 4 * 4 + k % 8 / 2)[k / 8 * 2 + second] >> k % 2 * 16);
    };
}

inline auto rows_of(const void* b) {
    return [b](int k, int n) { return operand_value(b, n, k); };
}

template <int COUNT> inline void start_shared_matmuls(float (&sums)[32][4], const u8* a, const u8* b) {
    for (int i = 0; i < 4; i++) add_sixteen<COUNT>(sums, left_operand(a + 32 * i), rows_of(b + 32 * i));
}

template <int COUNT> inline void start_matmuls(float (&sums)[16][4], const u32 (&a)[4][4], const void* b) {
    for (int i = 0; i < 4; i++) add_sixteen<COUNT>(sums, left_operand(a[i]), rows_of((const u8*)b + 32 * i));
}

template <class Registers> inline void pin(Registers&) {}
template <class Sums, class Add> inline void start_adding(Sums&, Add add) { add(); }

template <int ROWS> int operand_place(int row, int column);

template <int ROWS> struct Operand {
    const u16* first;

    explicit Operand(const u16* first) : first(first) {}
    Operand at(int row, int column) const { return Operand(first + operand_place<ROWS>(row, column)); }
    Operand run(u32 index) const { return at(0, 64 * index); }
    operator const void*() const { return first; }
};

template <int EIGHTS, class Left, int ROWS>
inline void add_by_rows(float (&sums)[EIGHTS][4], const Left& a, Operand<ROWS> b) {
    add_sixteen<8 * EIGHTS>(sums, left_operand(a), rows_of(b));
}

template <int EIGHTS, int ROWS>
inline void add_by_columns(float (&sums)[EIGHTS][4], const u32 (&a)[4], Operand<ROWS> b) {
    add_sixteen<8 * EIGHTS>(sums, left_operand(a),
                            [b](int k, int n) { return operand_value(b, n / 64 * ROWS + k, n % 64); });
}
#endif

#if WMMA
// V_WMMA_F32_16X16X16_F16 in a wave of 32, lane by lane.
template <int WORDS> inline void multiply_fragments(float (&sums)[8], const u32 (&a)[WORDS], const u32 (&b)[WORDS]) {
    static_assert(WORDS == (WMMA == 11 ? 8 : 4));
    struct Operands {
        u16 values[2][2 * WORDS];
    } mine;
    memcpy(mine.values[0], a, sizeof a), memcpy(mine.values[1], b, sizeof b);
    auto lanes = emulator::exchange(mine);
    int lane = threadIdx.x % 32;
    if (WMMA == 11 && memcmp(&mine, &lanes(lane ^ 16), sizeof mine)) {
        emulator::fail("the halves of a wave differ in a WMMA operand");
    }
    // gfx12 deals a row's columns to the halves of the wave in fours.
    auto element = [&](int operand, int row, int k) {
        if (WMMA == 11) return from_half(lanes(row).values[operand][k]);
        return from_half(lanes(row + k / 4 % 2 * 16).values[operand][k / 8 * 4 + k % 4]);
    };
    for (int i = 0; i < 8; i++) {
        int row = WMMA == 11 ? 2 * i + lane / 16 : lane / 16 * 8 + i;
        for (int k = 0; k < 16; k++) sums[i] += element(0, row, k) * element(1, lane % 16, k);
    }
}
#endif

#if WMMA == 12
// V_WMMA_I32_16X16X16_IU8.
inline void multiply_byte_fragments(int (&sums)[8], uint2 a, uint2 b) {
    auto lanes = emulator::exchange(uint4{a.x, a.y, b.x, b.y});
    int lane = threadIdx.x % 32;
    for (int i = 0; i < 8; i++) {
        for (int half = 0; half < 32; half += 16) {
            const uint4 &row = lanes(half + lane / 16 * 8 + i), &column = lanes(half + lane % 16);
            sums[i] = dot4(row.y, column.w, dot4(row.x, column.z, sums[i]));
        }
    }
}
#endif
