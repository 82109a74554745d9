// The two matmuls of flash attention for one warp, in each tier.

#if WARPGROUPS

// Four warps multiply together. `queries` is the block's, of which there are `16 * WARPS`.
static_assert(WARPS == 4 && TILES == 1 && KEYS == 64 && WIDTH % 64 == 0, "the shapes that have instructions");

template <int ROWS> DEVICE int place_of(int row, int column) { return operand_place<ROWS>(row, column); }
DEVICE constexpr int tile_values(int rows) { return rows * WIDTH; }
DEVICE u16* tile_memory() { return (u16*)operand_memory(); }
DEVICE void publish_tile() { publish_to_matrix_units(); }

DEVICE void score_own_keys(Scores& scores, const u16* queries, const u16* keys) {
    Operand<16 * WARPS> left(queries);
    Operand<KEYS> right(keys);
    start_adding(scores[0], [&] {
        UNROLL for (int column = 0; column < WIDTH; column += 16) add_by_rows(scores[0], left.at(0, column), right.at(0, column));
    });
    await_products(scores[0]);
}

DEVICE void add_values(Outputs& outputs, const Scores& weights, const u16* values) {
    u32 a[KEYS / 16][4];
    UNROLL for (int index = 0; index < KEYS / 16; index++) pack_weights(a[index], weights[0], index);
    pin(a);
    start_adding(outputs[0], [&] {
        UNROLL for (int index = 0; index < KEYS / 16; index++) add_by_columns(outputs[0], a[index], Operand<KEYS>(values).at(16 * index, 0));
    });
    await_products(outputs[0]);
}

#elif MATRIX_UNITS

DEVICE void score_keys(Scores& scores, const u16* queries, const u16* keys) {
    int lane = lane_id();
    UNROLL for (int column = 0; column < WIDTH; column += 16) {
        u32 a[TILES][4];
        UNROLL for (int tile = 0; tile < TILES; tile++) load_tiles<false>(a[tile], queries + (16 * tile + lane % 16) * PITCH + column + lane / 16 * 8);
        UNROLL for (int index = 0; index < KEYS / 16; index++) {
            u32 b[4];
            load_tiles<false>(b, keys + (16 * index + lane / 16 * 8 + lane % 8) * PITCH + column + lane / 8 % 2 * 8);
            UNROLL for (int tile = 0; tile < TILES; tile++) {
                multiply_tiles(scores[tile][2 * index], a[tile], b[0], b[1]);
                multiply_tiles(scores[tile][2 * index + 1], a[tile], b[2], b[3]);
            }
        }
    }
}

DEVICE void add_values(Outputs& outputs, const Scores& weights, const u16* values) {
    UNROLL for (int index = 0; index < KEYS / 16; index++) add_sixteen_values(outputs, weights, index, values + (16 * index + lane_id() % 16) * PITCH);
}

#else

DEVICE void score_keys(Scores& scores, const u16* queries, const u16* keys) {
    _Pragma("unroll 1") for (int column = 0; column < WIDTH; column += 8) {
        uint4 q[2 * TILES];
        UNROLL for (int i = 0; i < 2 * TILES; i++) q[i] = *(const uint4*)(queries + (8 * i + lane_id() / 4) * PITCH + column);
        UNROLL for (int key = 0; key < KEYS / 4; key++) {
            uint4 k = *(const uint4*)(keys + (key / 2 * 8 + lane_id() % 4 * 2 + key % 2) * PITCH + column);
            UNROLL for (int i = 0; i < 2 * TILES; i++) {
                float& sum = scores[i / 2][key / 2][i % 2 * 2 + key % 2];
                sum = dot2(q[i].w, k.w, dot2(q[i].z, k.z, dot2(q[i].y, k.y, dot2(q[i].x, k.x, sum))));
            }
        }
    }
}

DEVICE void add_values(Outputs& outputs, const Scores& weights, const u16* values) {
    UNROLL for (int index = 0; index < KEYS / 16; index++) {
        u32 a[TILES][4];
        UNROLL for (int tile = 0; tile < TILES; tile++) pack_weights(a[tile], weights[tile], index);
        _Pragma("unroll 1") for (int pair = 0; pair < 8; pair++) {
            u32 p[2 * TILES];
            UNROLL for (int i = 0; i < 2 * TILES; i++) {
                p[i] = shuffle(pair < 4 ? a[i / 2][i % 2] : a[i / 2][2 + i % 2], lane_id() / 4 * 4 + pair % 4);
            }
            const u32* first = (const u32*)(values + (16 * index + 2 * pair) * PITCH) + lane_id() % 4;
            UNROLL for (int eight = 0; eight < WIDTH / 8; eight++) {
                u32 one = first[4 * eight], other = first[4 * eight + PITCH / 2];
                u32 v[2] = {pick_bytes(one, other, 0x5410), pick_bytes(one, other, 0x7632)};
                UNROLL for (int i = 0; i < 4 * TILES; i++) outputs[i / 4][eight][i % 4] = dot2(p[i / 2], v[i % 2], outputs[i / 4][eight][i % 4]);
            }
        }
    }
}

#endif

#if !WARPGROUPS
template <int ROWS> DEVICE int place_of(int row, int column) { return row * PITCH + column; }
DEVICE constexpr int tile_values(int rows) { return rows * PITCH; }
DEVICE u16* tile_memory() { return (u16*)shared_memory(); }
DEVICE void publish_tile() {}
DEVICE void score_own_keys(Scores& scores, const u16* queries, const u16* keys) { score_keys(scores, queries + 16 * TILES * warp_id() * PITCH, keys); }
#endif
