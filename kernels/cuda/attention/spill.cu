// Copies of KV pages, which may live in RAM.

#include "attention/pages.cuh"
#include "common/common.cuh"
#include "generated/arguments.cuh"

struct Kernels {
    static constexpr LaunchBounds copy_pages_bounds = {256, 4};

    // Grid: tiles of a page. A thread keeps to one place in every page, so later copies see what earlier ones did.
    DEVICE static void copy_pages(const CopyPagesArgs& args) {
        begin_kernel();
        u32 piece = blockIdx.x * 256 + thread_id();
        if (piece >= args.pieces) return;
        for (int copy = 0; copy < args.count; copy++) {
            ((uint4*)in_place(args).to[copy])[piece] = ((const uint4*)in_place(args).from[copy])[piece];
        }
    }

    static constexpr LaunchBounds gather_spilled_bounds = {256, 4};

    // Copies a sequence's KV pages that live in RAM to scratch, since a prompt's attention reads each many times.
    // Grid: the sequence's pages; keys, values, and their scales if they have any.
    DEVICE static void gather_spilled(const GatherSpilledArgs& args) {
        begin_kernel();
        int page = page_of(args.pages, args.steps[0].sequence, blockIdx.x * PAGE_TOKENS) - args.resident_pages;
        if (page < 0) return;
        const SpilledPart& part = in_place(args).parts[blockIdx.y];
        int pieces = part.page_bytes / 16;
        const uint4* from = (const uint4*)part.from + (u64)page * pieces;
        uint4* to = (uint4*)part.to + (u64)page * pieces;
        for (int piece = thread_id(); piece < pieces; piece += 256) to[piece] = from[piece];
    }
};
