// The rows that pass between the card and the CPU in a prompt chunk whose experts are cached. Grid: those rows.

DEVICE int assignment_of_block(const ChunkRowsArgs& args) {
    __shared__ int assignment;
    begin_kernel();
    if (thread_id() == 0) assignment = args.assignments[args.places[blockIdx.x]];
    __syncthreads();
    return assignment;
}

KERNEL(256, 1) give_inputs(ARGUMENTS(ChunkRowsArgs)) {
    int token = assignment_of_block(args) / args.chosen;
    for (int column = 4 * thread_id(); column < args.on_card.width; column += 4 * 256) {
        store4(args.on_host, blockIdx.x, column, load4(args.on_card, token, column));
    }
}

// They replace the zeros that the card has made for the CPU's experts.
KERNEL(256, 1) take_results(ARGUMENTS(ChunkRowsArgs)) {
    int assignment = assignment_of_block(args);
    for (int column = 4 * thread_id(); column < args.on_card.width; column += 4 * 256) {
        store4(args.on_card, assignment, column, load4(args.on_host, blockIdx.x, column));
    }
}
