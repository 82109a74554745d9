// A sequence's last few rows of some buffer, kept in a ring by position.

#pragma once

#include "common/common.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

DEVICE float* ring_row(const History& history, int sequence, int position) {
    return history.ring + ((u64)sequence * history.length + (position & (history.length - 1))) * history.rows.width;
}

// Four values of the token `back` places before `row`; zeros before the sequence's start.
DEVICE float4 recall(const History& history, const StepRow& step, int row, int back, int column) {
    if (back <= step.earlier) return load4(history.rows, row - back, column);
    return back <= step.position ? load4(ring_row(history, step.sequence, step.position - back), column) : splat(0.0f);
}
