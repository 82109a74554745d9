// What the two tiers' products with many tokens share: which tile a block has, and where its results go.
//
// Grid: tiles of weight rows; tiles of tokens. A thread ends with "quads", four results for one token: four adjacent
// rows, or if GATED two rows of the gate and the same two of the up matrix.
// Constants: FORMAT, SECOND_FORMAT (of a quad's last two rows), TOKENS and QUADS of a tile, GATED, and GROUPED, for
// experts, where a tile's tokens are a list.

struct TileTokens {
    int input_rows[TOKENS];
    int output_rows[TOKENS];
    float scales[TOKENS];
};

struct Tile {
    const GemmProduct* product;
    const u8* matrices[2];
    int first_quad;
    int tokens;

    // The row that gives result `member` of a quad; the last row stands in for any beyond it.
    DEVICE const u8* row(int quad, int member, int columns) const {
        int index = GATED ? 2 * (first_quad + quad) + member % 2 : 4 * (first_quad + quad) + member;
        int bytes = member < 2 ? bytes_of(FORMAT, columns) : bytes_of(SECOND_FORMAT, columns);
        return (GATED && member >= 2 ? matrices[1] : matrices[0]) + (u64)min(index, product->rows - 1) * bytes;
    }
};

// Ends with a barrier. A tile beyond the list has no tokens.
DEVICE Tile find_tile(const GemmArgs& args, TileTokens& list) {
    int index = 0;
    while ((int)blockIdx.x >= args.products[index].end_tile) index++;
    const GemmProduct& product = args.products[index];
    Tile tile = {&product, {product.weights[0], product.weights[1]}, ((int)blockIdx.x - product.first_tile) * QUADS, 0};
    int first = blockIdx.y * TOKENS;
    tile.tokens = min(TOKENS, args.tokens - first);
    if (GROUPED) {
        ExpertTile work = args.tiles[blockIdx.y];
        first = work.first, tile.tokens = work.tokens;
        UNROLL for (int side = 0; side <= GATED; side++) tile.matrices[side] = ((const u8* const*)product.weights[side])[work.expert];
    }
    for (int token = thread_id(); token < tile.tokens; token += blockDim.x) {
        int output_row = GROUPED ? args.assignments[first + token] : first + token;
        int input_row = GROUPED ? output_row / args.outputs_per_input : output_row;
        list.output_rows[token] = output_row, list.input_rows[token] = input_row;
        list.scales[token] = args.input_scale * (args.row_scales ? args.row_scales[input_row] : 1.0f);
    }
    __syncthreads();
    return tile;
}

DEVICE void store_quad(const GemmArgs& args, const Tile& tile, const TileTokens& list, int token, int quad, float4 sums) {
    const GemmProduct& product = *tile.product;
    int row = list.output_rows[token], column = (tile.first_quad + quad) * (GATED ? 2 : 4);
    if (column >= product.rows) return;
    sums = times(sums, list.scales[token]);
    if (args.rounds && (GATED || product.scale != 1.0f)) sums = each(sums, [](float sum) { return round_to_half(sum); });
    if (GATED) {
        store2(product.output, row, column, silu(sums.x) * sums.z * product.scale, silu(sums.y) * sums.w * product.scale);
        return;
    }
    sums = times(sums, product.scale);
    if (product.rows % 4 == 0) return store4(product.output, row, column, sums);
    float values[4] = {sums.x, sums.y, sums.z, sums.w};
    UNROLL for (int i = 0; i < 4; i++) {
        if (column + i < product.rows) store(product.output, row, column + i, values[i]);
    }
}
