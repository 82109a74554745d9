// The order of an image's patches: groups of two by two come row by row, and so do the patches within each.

#pragma once

#include "common/common.cuh"
#include "generated/arguments.cuh"

// A patch's row, or with `axis` 1 its column.
DEVICE int place_of(const PatchGrid& grid, int patch, int axis) {
    return axis ? patch / 4 % grid.columns * 2 + patch % 2 : patch / 4 / grid.columns * 2 + patch / 2 % 2;
}
