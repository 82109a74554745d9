// Stores or adds one value of a result, as an `Epilogue` says.

#pragma once

#include "common/common.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

// The new value of one residual stream, once the result is scaled and added to it or stored in it.
DEVICE float delivered(const Epilogue& epilogue, int row, int stream, int column, float value) {
    float scale = epilogue.weights ? epilogue.weights[row * epilogue.streams + stream] : epilogue.scale;
    return fmaf(value, scale, epilogue.adds ? load(epilogue.rows, row, stream * epilogue.width + column) : 0.0f);
}

DEVICE void deliver(const Epilogue& epilogue, int row, int stream, int column, float value) {
    store(epilogue.rows, row, stream * epilogue.width + column, delivered(epilogue, row, stream, column, value));
}
