// For kernels that learn a matrix's format at run time.

#pragma once

#include "common/common.cuh"

// Calls `action(Constant<format>)`. FORMATS has a bit for each format that can occur.
template <int FORMATS, int FORMAT = 0, class Action> DEVICE void with_format(int format, Action action) {
    if constexpr (FORMATS >> FORMAT != 0) {
        if constexpr (FORMATS >> FORMAT & 1) {
            if (format == FORMAT) return action(Constant<FORMAT>{});
        }
        with_format<FORMATS, FORMAT + 1>(format, action);
    }
}
