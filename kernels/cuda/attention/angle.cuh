// The angle by which a rope turns a pair.

#pragma once

#include "common/common.cuh"

DEVICE float reduced_angle(int position, float frequency) {
    float angle = __fmul_rn(position, frequency);
    // Two terms of 2 pi bring an angle of any position into the range where the fast sine is accurate.
    float turns = rintf(angle * 0.159154943f);
    return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
}
