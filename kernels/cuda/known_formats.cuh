// For kernels that learn a matrix's format at run time. Constants: FORMATS, a bit for each format that they must know.

template <int FORMAT = 0, class Action> DEVICE void with_format(int format, Action action) {
    if constexpr (FORMATS >> FORMAT != 0) {
        if constexpr (FORMATS >> FORMAT & 1) {
            if (format == FORMAT) return action(Constant<FORMAT>{});
        }
        with_format<FORMAT + 1>(format, action);
    }
}
