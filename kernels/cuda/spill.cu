// Copies a sequence's KV pages that live in RAM to scratch, since a prompt's attention reads each many times.
// Grid: the sequence's pages; keys, values, and their scales if they have any.

KERNEL(256, 4) gather_spilled(ARGUMENTS(GatherSpilledArgs)) {
    begin_kernel();
    int page = page_of(args.pages, args.steps[0].sequence, blockIdx.x * PAGE_TOKENS) - args.resident_pages;
    if (page < 0) return;
    const SpilledPart& part = in_place(args).parts[blockIdx.y];
    int pieces = part.page_bytes / 16;
    const uint4* from = (const uint4*)part.from + (u64)page * pieces;
    uint4* to = (uint4*)part.to + (u64)page * pieces;
    for (int first = thread_id(); first < pieces; first += 4 * 256) {
        uint4 batch[4];
        UNROLL for (int i = 0; i < 4; i++) batch[i] = from[min(first + 256 * i, pieces - 1)];
        UNROLL for (int i = 0; i < 4; i++) {
            if (first + 256 * i < pieces) to[first + 256 * i] = batch[i];
        }
    }
}
