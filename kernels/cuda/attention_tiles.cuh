// The two products and the softmax of flash attention for one warp, in each tier. A warp has TILES tiles of 16 queries, and KEYS keys
// at a time. Results lie as `multiply_tiles` leaves them: with g = lane / 4 and t = lane % 4, entries 0 and 1 are query
// g at columns 2t and 2t + 1 of eight, and entries 2 and 3 are query g + 8.

constexpr int PITCH = WIDTH + 8;  // f16 values between rows in shared memory; the padding spreads them over the banks

typedef float Scores[TILES][KEYS / 8][4];
typedef float Outputs[TILES][WIDTH / 8][4];

constexpr float NO_SCORE = -1e30f;

// Turns scores into weights, one tile of keys after another. A lane's query i is row `8 * i + lane / 4` of the warp's.
template <bool SKIPS_SCALING> struct Softmax {
    // Weights may reach two to this power before what they are relative to moves, so the outputs are seldom scaled.
    static constexpr float HEADROOM = SKIPS_SCALING ? 6.0f : 0.0f;
    float scale, largest[2 * TILES], totals[2 * TILES];

    DEVICE Softmax(float factor) : scale(factor * LOG2_E) {
        UNROLL for (int i = 0; i < 2 * TILES; i++) largest[i] = NO_SCORE, totals[i] = 0.0f;
    }

    DEVICE void weigh(Scores& scores, Outputs& outputs) {
        UNROLL for (int i = 0; i < 2 * TILES; i++) {
            auto score = [&](int entry) -> float& { return scores[i / 2][entry / 2][i % 2 * 2 + entry % 2]; };
            float top = MINUS_INFINITY;
            UNROLL for (int entry = 0; entry < KEYS / 4; entry++) top = fmaxf(top, score(entry));
            top = warp_max(top, 4) * scale;
            top = top > largest[i] + HEADROOM ? top : largest[i];
            if (!SKIPS_SCALING || ballot(top != largest[i])) {
                float fade = fast_exp2(largest[i] - top);
                largest[i] = top, totals[i] *= fade;
                UNROLL for (int entry = 0; entry < WIDTH / 4; entry++) outputs[i / 2][entry / 2][i % 2 * 2 + entry % 2] *= fade;
            }
            UNROLL for (int entry = 0; entry < KEYS / 4; entry++) totals[i] += score(entry) = fast_exp2(fminf(fmaf(score(entry), scale, -top), HEADROOM + 1.0f));
        }
    }
};

// Four values of a head's result, from f16.
DEVICE void store_gated(const AttentionArgs& args, int row, int head, int column, const u16* from) {
    float4 value = from_halves(*(const uint2*)from);
    if (args.gates.data) value = times(value, each(load4(args.gates, row, (2 * head + 1) * WIDTH + column), [](float x) { return sigmoid(x); }));
    store4(args.output, row, head * WIDTH + column, value);
}

// Sixteen keys' weights, from key `16 * index` on, as the left operand.
DEVICE void pack_weights(u32 (&pairs)[4], const float (&scores)[KEYS / 8][4], int index) {
    UNROLL for (int i = 0; i < 4; i++) pairs[i] = to_halves(scores[2 * index + i / 2][i % 2 * 2], scores[2 * index + i / 2][i % 2 * 2 + 1]);
}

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

// Those from key `16 * index` on. Lanes l and l + 16 give the row of key l.
DEVICE void add_sixteen_values(Outputs& outputs, const Scores& weights, int index, const u16* row) {
    u32 a[TILES][4];
    UNROLL for (int tile = 0; tile < TILES; tile++) pack_weights(a[tile], weights[tile], index);
    UNROLL for (int eight = 0; eight < WIDTH / 8; eight += 2) {
        u32 b[4];
        load_tiles<true>(b, row + 8 * eight + lane_id() / 16 * 8);
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            multiply_tiles(outputs[tile][eight], a[tile], b[0], b[1]);
            multiply_tiles(outputs[tile][eight + 1], a[tile], b[2], b[3]);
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
