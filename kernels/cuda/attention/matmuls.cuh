// The two matmuls of flash attention where each warp multiplies alone: on `mma.sync`, or on packed dot products.

#pragma once

#include "attention/softmax.cuh"
#include "common/common.cuh"

template <int WIDTH, int TILES, int KEYS> struct WarpMatmuls {
    using Scores = Fragments<TILES, KEYS>;
    using Outputs = Fragments<TILES, WIDTH>;
    static constexpr int PITCH = pitch_of(WIDTH);
    static constexpr int SKIPPED_BYTES = 0;  // what `tile_memory` may skip

    // How queries, keys and values lie in shared memory, and what makes a copy of them visible to the matmuls.
    template <int ROWS> DEVICE static int place_of(int row, int column) { return row * PITCH + column; }
    DEVICE static constexpr int tile_values(int rows) { return rows * PITCH; }
    DEVICE static u16* tile_memory() { return (u16*)shared_memory(); }
    DEVICE static void publish_tile() {}

#if MATRIX_UNITS
    DEVICE static void score_keys(Scores& scores, const u16* queries, const u16* keys) {
        int lane = lane_id();
        UNROLL for (int column = 0; column < WIDTH; column += 16) {
            u32 a[TILES][4];
            UNROLL for (int tile = 0; tile < TILES; tile++) {
                load_tiles<false>(a[tile], queries + (16 * tile + lane % 16) * PITCH + column + lane / 16 * 8);
            }
            UNROLL for (int index = 0; index < KEYS / 16; index++) {
                u32 b[4];
                load_tiles<false>(b,
                                  keys + (16 * index + lane / 16 * 8 + lane % 8) * PITCH + column + lane / 8 % 2 * 8);
                UNROLL for (int tile = 0; tile < TILES; tile++) {
                    multiply_tiles(scores[tile][2 * index], a[tile], b[0], b[1]);
                    multiply_tiles(scores[tile][2 * index + 1], a[tile], b[2], b[3]);
                }
            }
        }
    }

    DEVICE static void add_values(Outputs& outputs, const Scores& weights, const u16* values) {
        UNROLL for (int index = 0; index < KEYS / 16; index++) {
            add_sixteen_values<WIDTH, TILES, KEYS>(outputs, weights, index,
                                                   values + (16 * index + lane_id() % 16) * PITCH);
        }
    }
#else
    DEVICE static void score_keys(Scores& scores, const u16* queries, const u16* keys) {
        NO_UNROLL for (int column = 0; column < WIDTH; column += 8) {
            uint4 q[2 * TILES];
            UNROLL for (int i = 0; i < 2 * TILES; i++) {
                q[i] = *(const uint4*)(queries + (8 * i + lane_id() / 4) * PITCH + column);
            }
            UNROLL for (int key = 0; key < KEYS / 4; key++) {
                uint4 k = *(const uint4*)(keys + (key / 2 * 8 + lane_id() % 4 * 2 + key % 2) * PITCH + column);
                UNROLL for (int i = 0; i < 2 * TILES; i++) {
                    float& sum = scores[i / 2][key / 2][i % 2 * 2 + key % 2];
                    sum = dot2(q[i].w, k.w, dot2(q[i].z, k.z, dot2(q[i].y, k.y, dot2(q[i].x, k.x, sum))));
                }
            }
        }
    }

    DEVICE static void add_values(Outputs& outputs, const Scores& weights, const u16* values) {
        UNROLL for (int index = 0; index < KEYS / 16; index++) {
            u32 a[TILES][4];
            UNROLL for (int tile = 0; tile < TILES; tile++) pack_weights(a[tile], weights[tile], index);
            NO_UNROLL for (int pair = 0; pair < 8; pair++) {
                u32 p[2 * TILES];
                UNROLL for (int i = 0; i < 2 * TILES; i++) {
                    p[i] = shuffle(pair < 4 ? a[i / 2][i % 2] : a[i / 2][2 + i % 2], lane_id() / 4 * 4 + pair % 4);
                }
                const u32* first = (const u32*)(values + (16 * index + 2 * pair) * PITCH) + lane_id() % 4;
                UNROLL for (int eight = 0; eight < WIDTH / 8; eight++) {
                    u32 one = first[4 * eight], other = first[4 * eight + PITCH / 2];
                    u32 v[2] = {pick_bytes(one, other, 0x5410), pick_bytes(one, other, 0x7632)};
                    UNROLL for (int i = 0; i < 4 * TILES; i++) {
                        outputs[i / 4][eight][i % 4] = dot2(p[i / 2], v[i % 2], outputs[i / 4][eight][i % 4]);
                    }
                }
            }
        }
    }
#endif

    // `queries` is the whole block's.
    DEVICE static void score_own_keys(Scores& scores, const u16* queries, const u16* keys) {
        score_keys(scores, queries + 16 * TILES * warp_id() * PITCH, keys);
    }
};
