// The norm and the rotary position embedding of queries and keys.

#pragma once

#include "attention/angle.cuh"
#include "common/common.cuh"
#include "generated/arguments.cuh"

// The pairs take the three axes in turn.
DEVICE float angle_of(const Rotation& rope, int position, RopeShift shift, int pair) {
    int axis = pair % 3;
    return reduced_angle(position + (axis == 0   ? shift.time
                                     : axis == 1 ? shift.row
                                                 : shift.column),
                         rope.frequencies[pair]);
}

// Norms and turns the heads of one position with a whole warp. Lane l has values l, l + 32 and so on.
// It can be made before their values exist.
template <int VALUES> struct HeadMap {
    static constexpr int TURNS = VALUES / 32;
    float own[TURNS], others[TURNS];  // the factors of a value and of its partner
    Scaling norm;
    Rotation rope;

    DEVICE HeadMap(const Scaling& norm, const Rotation& rope, int position, RopeShift shift) : norm(norm), rope(rope) {
        auto weight = [&](int index) { return norm.weight ? norm.weight[index] : 1.0f; };
        UNROLL for (int turn = 0; turn < TURNS; turn++) own[turn] = weight(32 * turn + lane_id()), others[turn] = 0.0f;
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            int index = 32 * turn + lane_id(), partner = partner_of(index);
            if (index >= 2 * rope.pairs) break;
            float angle = angle_of(rope, position, shift, rope.neighbours ? index / 2 : min(index, partner));
            own[turn] *= rope.magnitude * __cosf(angle);
            others[turn] = (partner < index ? rope.magnitude : -rope.magnitude) * weight(partner) * __sinf(angle);
        }
    }

    DEVICE int partner_of(int index) const {
        return rope.neighbours ? index ^ 1 : index >= rope.pairs ? index - rope.pairs : index + rope.pairs;
    }

    template <int HEADS> struct Fetched {
        float values[HEADS][TURNS], partners[HEADS][TURNS];
    };

    // `raw(head, i)` gives the values. All their loads are in flight at once.
    template <int HEADS, class Raw> DEVICE Fetched<HEADS> fetch(Raw raw) const {
        Fetched<HEADS> fetched;
        UNROLL for (int i = 0; i < HEADS * TURNS; i++) {
            int head = i / TURNS, turn = i % TURNS, index = 32 * turn + lane_id();
            fetched.values[head][turn] = raw(head, index),
            fetched.partners[head][turn] = index < 2 * rope.pairs ? raw(head, partner_of(index)) : 0.0f;
        }
        return fetched;
    }

    template <int HEADS> DEVICE void finish(float (&results)[HEADS][TURNS], const Fetched<HEADS>& fetched) const {
        UNROLL for (int head = 0; head < HEADS; head++) {
            float squares = 0.0f;
            UNROLL for (float value : fetched.values[head]) squares = fmaf(value, value, squares);
            float factor = norm.weight ? inverse_rms(warp_sum(squares), VALUES, norm.epsilon) : 1.0f;
            UNROLL for (int turn = 0; turn < TURNS; turn++) {
                results[head][turn] =
                    factor * fmaf(fetched.values[head][turn], own[turn], fetched.partners[head][turn] * others[turn]);
            }
        }
    }

    template <int HEADS, class Raw> DEVICE void apply(float (&results)[HEADS][TURNS], Raw raw) const {
        finish(results, fetch<HEADS>(raw));
    }
};

template <int COUNT> DEVICE void store_head(u16* to, const float (&values)[COUNT]) {
    UNROLL for (int turn = 0; turn < COUNT; turn++) to[32 * turn + lane_id()] = to_finite_half(values[turn]);
}
