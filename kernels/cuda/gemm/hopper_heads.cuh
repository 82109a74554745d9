// What attention/append.cu does, for heads that are still a matmul's sums. Four adjacent lanes share a token, and each
// has four adjacent values of every band of 16. BANDS make a head, and the rope turns the first TURNED of them.

#pragma once

#include "attention/rope.cuh"
#include "common/common.cuh"
#include "generated/arguments.cuh"

template <int BANDS, int TURNED, bool NEIGHBOURS> struct BandedHeads {
    static constexpr int PAIRS = 2 * TURNED, ADJACENT = NEIGHBOURS ? 2 : 4;  // this lane's pairs, and its runs of them
    float cosines[PAIRS + 1], sines[PAIRS + 1];                              // an array cannot be empty

    DEVICE BandedHeads(const Rotation& rope, int position, RopeShift shift) {
        UNROLL for (int i = 0; i < PAIRS; i++) {
            float angle = angle_of(rope, position, shift, (i / ADJACENT * 4 + lane_id() % 4) * ADJACENT + i % ADJACENT);
            cosines[i] = rope.magnitude * __cosf(angle), sines[i] = rope.magnitude * __sinf(angle);
        }
    }

    DEVICE static void normalise(float4 (&head)[BANDS], const Scaling& norm) {
        float squares[2] = {};
        UNROLL for (int band = 0; band < BANDS; band++) {
            squares[band % 2] = dot(head[band], head[band], squares[band % 2]);
        }
        float factor = inverse_rms(warp_sum(squares[0] + squares[1], 4), 16 * BANDS, norm.epsilon);
        UNROLL for (int band = 0; band < BANDS; band++) {
            head[band] = times(times(head[band], factor), load4(norm.weight, 16 * band + lane_id() % 4 * 4));
        }
    }

    DEVICE void turn(float4 (&head)[BANDS]) const {
        auto turn_pair = [&](int pair, float& first, float& second) {
            float turned = fmaf(first, cosines[pair], -second * sines[pair]);
            second = fmaf(second, cosines[pair], first * sines[pair]), first = turned;
        };
        UNROLL for (int pair = 0; pair < PAIRS; pair += ADJACENT) {
            float4& low = head[pair / ADJACENT];
            if constexpr (NEIGHBOURS) {
                turn_pair(pair, low.x, low.y), turn_pair(pair + 1, low.z, low.w);
            } else {
                float4& high = head[pair / ADJACENT + TURNED / 2];
                turn_pair(pair, low.x, high.x), turn_pair(pair + 1, low.y, high.y), turn_pair(pair + 2, low.z, high.z),
                    turn_pair(pair + 3, low.w, high.w);
            }
        }
    }

    // Neighbouring lanes swap a band, so that a token's stores fill 64 bytes: its page may lie across the link.
    DEVICE static void store(u16* to, const float4 (&head)[BANDS], bool exists) {
        bool odd = lane_id() % 2;
        to += odd * 16 + lane_id() / 2 % 2 * 8;
        UNROLL for (int band = 0; band < BANDS; band += 2) {
            uint2 first = to_finite_halves(head[band]), second = to_finite_halves(head[band + 1]);
            u32 x = shuffle_xor(odd ? first.x : second.x, 1), y = shuffle_xor(odd ? first.y : second.y, 1);
            if (exists) {
                *(uint4*)(to + 16 * band) =
                    odd ? make_uint4(x, y, second.x, second.y) : make_uint4(first.x, first.y, x, y);
            }
        }
    }
};
