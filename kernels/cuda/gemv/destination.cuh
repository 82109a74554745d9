// Where a GEMV's results go.

#pragma once

#include "common/common.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

// An `Epilogue` for one residual stream in f32, in two steps, so that its loads are in flight while the result is made.
struct Destination {
    float* values = nullptr;
    float scale = 0.0f;
    bool adds = false;

    DEVICE Destination(const Epilogue& epilogue, int row, int stream, int first_column, bool wanted) {
        if (!wanted) return;
        values = (float*)epilogue.rows.data + index_of(epilogue.rows, row, stream * epilogue.width + first_column);
        scale = epilogue.weights ? epilogue.weights[row * epilogue.streams + stream] : epilogue.scale,
        adds = epilogue.adds;
    }

    DEVICE float before(int column) const { return adds ? values[column] : 0.0f; }
    DEVICE float after(float before, float value) const { return fmaf(value, scale, before); }
    DEVICE void put(int column, float before, float value) const {
        if (values) values[column] = after(before, value);
    }
};

DEVICE void deliver_to_the_rest(const Epilogue& epilogue, int row, int done, int streams_apart, int column,
                                float value) {
    NO_UNROLL for (int stream = done + streams_apart; stream < epilogue.streams; stream += streams_apart) {
        Destination destination(epilogue, row, stream, column, true);
        destination.put(0, destination.before(0), value);
    }
}
