// Decodes a row of a table for each token. Constants: FORMAT. Grid: rows.

KERNEL(128, 4) embed(ARGUMENTS(EmbedArgs)) {
    stage_grid<FORMAT>();
    __syncthreads();
    begin_kernel();
    const u8* row = args.table + (u64)(args.steps ? args.steps[blockIdx.x].token : blockIdx.x) * args.row_bytes;
    for (int group = thread_id(); group < args.output.width / 32; group += 128) {
        float4 values[8];
        decode<FORMAT>(values, row, group % (args.columns / 32));
        UNROLL for (int i = 0; i < 8; i++) store4(args.output, blockIdx.x, 32 * group + 4 * i, times(values[i], args.scale));
    }
}
