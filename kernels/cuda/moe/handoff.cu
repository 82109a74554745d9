// What passes between the card and the host in a decode step whose experts are cached. The host's side is pinned
// memory.
//
// Misses are copied to VRAM first, since kernels that read them from pinned RAM make a step 5% slower.

#include "common/common.cuh"
#include "common/deliver.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"
#include "moe/logit.cuh"
#include "moe/routing.cuh"

// The state of the results of the CPU's experts in a layer. They are awaited once a block has taken on the wait for the
// host.
enum Results : u64 { NO_RESULTS, RESULTS_COMING, RESULTS_AWAITED, RESULTS_READY };

// Asks `done` until it says yes, or gives the step up when the wait's time is over.
template <class Done> DEVICE bool await_until(const Wait& wait, Done done) {
    if (done()) return true;
    for (u64 start = nanoseconds(); nanoseconds() - start < wait.milliseconds * 1000000ull;) {
        if (done()) return true;
    }
    *(volatile u32*)&wait.signals->abandoned = 1;
    __threadfence_system();
    return false;
}

// Waits for the host to reach a stage, and gives the one that it has reached: 0 if either side has given the step up.
// Reads of one pinned address queue up, at a microsecond each, so only one thread of a launch may look.
DEVICE u32 await_host(const Wait& wait) {
    u32 served, abandoned;
    bool answered = await_until(wait, [&] {
        u64 both = poll((const u64*)wait.signals);
        served = both, abandoned = both >> 32;
        return abandoned || served >= wait.stage;
    });
    __threadfence();
    return answered && !abandoned ? served : 0;
}

// CHOSEN, ROUTER_WARPS: as moe/routing.cuh describes them.
// ROUTER_PARTS, PARTED_EXPERTS: as moe/router_parts.cuh describes them.
template <int CHOSEN, int ROUTER_WARPS, int ROUTER_PARTS, int PARTED_EXPERTS> struct Kernels {
    using Logit = RouterLogit<ROUTER_WARPS, ROUTER_PARTS, PARTED_EXPERTS>;

    static constexpr LaunchBounds announce_bounds = {512, 1};

    // Tells the host a token's experts, as the expert kernels will rank them, and gives it the input.
    // Grid: tokens; this layer, and a guess for the next, whose logits, choices and signals follow this one's.
    DEVICE static void announce(const AnnounceArgs& args) {
        __shared__ float logits[32];
        __shared__ int experts[32];
        begin_kernel();
        int token = blockIdx.x, row = blockIdx.y * gridDim.x + token,
            width = args.inputs && !blockIdx.y ? args.source.width : 0;
        for (int column = 4 * thread_id(); column < width; column += 4 * blockDim.x) {
            *(float4*)(args.inputs + index_of(args.source, token, column)) = load4(args.source, token, column);
        }
        float logit = blockIdx.y ? args.logits[row * args.experts + own_expert<ROUTER_WARPS>(args.experts)]
                                 : Logit(args.router, args.logits, row, args.experts).value(args.router);
        int count = blockIdx.y ? args.guesses : CHOSEN, rank = rank_expert<ROUTER_WARPS>(logit, args.experts, count);
        if (rank < count) logits[rank] = logit, experts[rank] = thread_expert<ROUTER_WARPS>();
        __syncthreads();
        if (warp_id() == 0) {
            float weight = chosen_weight<CHOSEN>(logits);
            if (lane_id() < count) {
                args.choices[blockIdx.y * gridDim.x * CHOSEN + token * count + lane_id()] = {experts[lane_id()],
                                                                                             weight};
            }
            if (lane_id() < count && !blockIdx.y) args.chosen[token * CHOSEN + lane_id()] = experts[lane_id()];
        }
        __syncthreads();
        if (thread_id() == 0) {
            __threadfence_system();
            *(volatile u32*)&args.signals[blockIdx.y].announced[token] = args.layer + 1;
        }
    }

    static constexpr LaunchBounds take_placements_bounds = {256, 1};

    // Puts the step's experts in the table, and leaves a copy of their placements in VRAM. One block, with a thread for
    // each. If the host has offered them all before the router ends, there is no need to wait for its answer.
    DEVICE static void take_placements(const TakePlacementsArgs& args) {
        __shared__ u64 offers[32 * ROUTER_WARPS];
        __shared__ u32 served;
        __shared__ bool all_offered;
        if (args.fetch_follows) start_next_kernel();  // the experts' kernels read the table as soon as they start
        if (thread_id() == 0) served = await_host(args.offered), all_offered = served == args.offered.stage;
        __syncthreads();
        bool has_offers = all_offered;
        for (int expert = thread_id(); has_offers && expert < args.experts; expert += 256) {
            offers[expert] = ((const volatile u64*)args.offers)[expert];
        }
        await_inputs();
        __syncthreads();
        if (has_offers && thread_id() < args.count) {
            int expert = args.chosen[thread_id()];
            args.copy[thread_id()] = {0, offers[expert], expert, false};
            if (!offers[expert]) all_offered = false;
        }
        __syncthreads();
        if (thread_id() == 0 && has_offers && !all_offered) served = await_host(args.placed);
        __syncthreads();
        for (int word = thread_id(); !all_offered && word < args.count * (int)sizeof(Placement) / 8; word += 256) {
            ((u64*)args.copy)[word] = served ? ((const volatile u64*)args.placements)[word] : 0;
        }
        __syncthreads();
        Placement mine = args.copy[min(thread_id(), args.count - 1)];
        UNROLL for (int part = 0; part < 3; part++) {
            if (thread_id() < args.count && mine.to) {
                args.table[part * args.experts + mine.expert] = mine.to + args.offsets[part];
            }
        }
        if (thread_id() == 0) *args.results = NO_RESULTS;
        __syncthreads();
        if (thread_id() < args.count && mine.on_cpu) *args.results = RESULTS_COMING;
        __threadfence();
    }

    static constexpr LaunchBounds fetch_bounds = {512, 2};

    // Brings over the experts that the host left to the card. Grid: shares of each expert.
    DEVICE static void fetch(const FetchArgs& args) {
        constexpr int IN_FLIGHT = 6;
        await_inputs();
        start_next_kernel();
        u32 stride = gridDim.x * 512;
        for (int index = 0; index < args.count && args.placements[index].from; index++) {
            const uint4* from = (const uint4*)args.placements[index].from;
            uint4* to = (uint4*)args.placements[index].to;
            for (u32 first = blockIdx.x * 512 + thread_id(); first < args.pieces; first += IN_FLIGHT * stride) {
                u32 pieces[IN_FLIGHT][4];  // hiprtc would spill an array of uint4
                UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                    if (first + i * stride >= args.pieces) continue;
                    uint4 piece = from[first + i * stride];
                    pieces[i][0] = piece.x, pieces[i][1] = piece.y, pieces[i][2] = piece.z, pieces[i][3] = piece.w;
                }
                UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                    if (first + i * stride < args.pieces) {
                        to[first + i * stride] = {pieces[i][0], pieces[i][1], pieces[i][2], pieces[i][3]};
                    }
                }
            }
        }
    }

    static constexpr LaunchBounds add_results_bounds = {256, 1};

    // Adds the CPU's results, which it reads while the card's own experts still run. It starts after `take_placements`
    // has ended.
    // Grid: tiles of columns; tokens.
    DEVICE static void add_results(const AddResultsArgs& args) {
        __shared__ bool any;
        start_next_kernel();
        if (thread_id() == 0) {
            any = poll(args.state) != NO_RESULTS;
            // The first block to arrive waits for the host. So no block waits for one that has yet to start.
            if (any && atomicCAS(args.state, (u64)RESULTS_COMING, (u64)RESULTS_AWAITED) == RESULTS_COMING) {
                await_host(args.wait);
                *(volatile u64*)args.state = RESULTS_READY;
            } else if (any) {
                Wait longer = {args.wait.signals, 0, args.wait.milliseconds + 1000};
                await_until(longer, [&] { return poll(args.state) == RESULTS_READY; });
            }
            __threadfence();
        }
        __syncthreads();
        const Epilogue& epilogue = args.epilogue;
        int token = blockIdx.y, column = 256 * blockIdx.x + thread_id();
        if (!any || column >= epilogue.width) return await_inputs();
        float result = ((const volatile float*)args.results)[token * epilogue.width + column];
        await_inputs();
        for (int first = 0; first < epilogue.streams; first += 4) {
            float sums[4];
            UNROLL for (int i = 0; i < 4; i++) {
                sums[i] = delivered(epilogue, token, min(first + i, epilogue.streams - 1), column, result);
            }
            UNROLL for (int i = 0; i < 4; i++) {
                if (first + i < epilogue.streams) {
                    store(epilogue.rows, token, (first + i) * epilogue.width + column, sums[i]);
                }
            }
        }
    }
};
