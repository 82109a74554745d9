// What the two tiers' products with many tokens share: which tile a block has, and where its results go.
//
// Grid: tiles of weight rows; tiles of tokens. A thread ends with "quads", four results for one token: four adjacent
// rows, or if GATED two rows of the gate and the same two of the up matrix.
// Constants: FORMAT, SECOND_FORMAT (of a quad's last two rows), TOKENS and QUADS of a tile, GATED, and GROUPED, for
// experts, where a tile's tokens are a list.

// The last token stands in for any beyond it.
struct alignas(16) TileTokens {
    u32 inputs[TOKENS];  // where each row begins, in pieces of 16 bytes
    float scales[TOKENS];
};

DEVICE int* output_rows() {
    __shared__ int rows[TOKENS];
    return rows;
}

struct Tile {
    const GemmProduct* product;
    const u8* matrices[2];
    int first_quad;
    int first_token;
    int tokens;

    // The row that gives result `member` of a quad, or null beyond the last.
    DEVICE const u8* row(int quad, int member, int columns) const {
        int index = GATED ? 2 * (first_quad + quad) + member % 2 : 4 * (first_quad + quad) + member;
        if (index >= product->rows) return nullptr;
        int bytes = member < 2 ? bytes_of(FORMAT, columns) : bytes_of(SECOND_FORMAT, columns);
        return (GATED && member >= 2 ? matrices[1] : matrices[0]) + (u64)index * bytes;
    }
};

// Ends with a barrier. A tile beyond the list has no tokens.
DEVICE Tile find_tile(const GemmArgs& args, TileTokens& list) {
    int index = 0;
    while ((int)blockIdx.x >= args.products[index].end_tile) index++;
    const GemmProduct& product = args.products[index];
    int first_quad = ((int)blockIdx.x - product.first_tile) * QUADS, first_token = blockIdx.y * TOKENS;
    Tile tile = {&product, {product.weights[0], product.weights[1]}, first_quad, first_token, min(TOKENS, args.tokens - first_token)};
    if (GROUPED) {
        ExpertTile work = args.tiles[blockIdx.y];
        tile.first_token = work.first, tile.tokens = work.tokens;
        UNROLL for (int side = 0; side <= GATED; side++) tile.matrices[side] = ((const u8* const*)product.weights[side])[work.expert];
    }
    if (thread_id() < TOKENS && tile.tokens > 0) {
        int row = tile.first_token + min(thread_id(), tile.tokens - 1);
        if (GROUPED) row = (output_rows()[thread_id()] = args.assignments[row]) / args.outputs_per_input;
        list.inputs[thread_id()] = (u32)row * (args.input.width / (args.input.half ? 8 : 4));
        list.scales[thread_id()] = args.input_scale * (GATED ? 1.0f : product.scale) * (args.row_scales ? args.row_scales[row] : 1.0f);
    }
    __syncthreads();
    return tile;
}

OUT_OF_LINE void store_some(Rows output, int row, int column, float4 values) {
    for (int i = 0; i < 4 && column + i < output.width; i++) {
        store(output, row, column + i, i == 0 ? values.x : i == 1 ? values.y : i == 2 ? values.z : values.w);
    }
}

// `for_each_token(visit)` calls `visit(token, sums)` for each of this thread's tokens. The choices are made outside
// that loop, which is unrolled.
template <class ForEachToken>
DEVICE void store_quads(const GemmArgs& args, const Tile& tile, const TileTokens& list, int quad, ForEachToken for_each_token) {
    const GemmProduct& product = *tile.product;
    Rows output = product.output;
    int column = (tile.first_quad + quad) * (GATED ? 2 : 4), width = output.width;
    if (column >= width) return;
    auto store_with = [&](auto put) {
        for_each_token([&](int token, float4 sums) {
            int row = GROUPED ? output_rows()[token] : tile.first_token + token;
            put(token < tile.tokens, row, times(sums, list.scales[token]));
        });
    };
    auto at = [&](int row, int bytes) { return output.data + column * bytes + (u64)(u32)row * (u32)(width * bytes); };
    // A product saturates before it is scaled, as on every back end.
    float largest = 65504.0f * fabsf(product.scale);
    auto saturate = [&](float4 sums) { return each(sums, [&](float sum) { return fminf(fmaxf(sum, -largest), largest); }); };
    if constexpr (GATED) {
        float scale = product.scale;
        auto activate = [&](bool wanted, int row, float4 sums) {
            u32 pair = to_finite_halves(silu(sums.x) * sums.z * scale, silu(sums.y) * sums.w * scale);
            if (wanted) *(u32*)at(row, 2) = pair;
        };
        if (args.rounds) store_with([&](bool wanted, int row, float4 sums) { activate(wanted, row, from_halves(to_finite_halves(sums))); });
        else store_with(activate);
    } else if (width % 4) {
        store_with([&](bool wanted, int row, float4 sums) { if (wanted) store_some(output, row, column, output.half ? saturate(sums) : sums); });
    } else if (output.half) {
        store_with([&](bool wanted, int row, float4 sums) { if (wanted) *(uint2*)at(row, 2) = to_finite_halves(saturate(sums)); });
    } else {
        store_with([&](bool wanted, int row, float4 sums) { if (wanted) *(float4*)at(row, 4) = sums; });
    }
}
