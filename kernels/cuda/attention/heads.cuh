// What dense and sparse attention share: the keys that a token sees, and the gate on its result.

#pragma once

#include "common/common.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

// How many keys a token attends to, if it may see `budget` whole blocks and the tokens after the last whole one.
DEVICE int visible_keys(const Selection& selection, int position) {
    if (!selection.blocks) return position + 1;
    return min((position + 1) / selection.block_tokens, selection.budget) * selection.block_tokens +
           (position + 1) % selection.block_tokens;
}

// Gates and stores four values of a head's result, which `from` has in f16.
template <int WIDTH>
DEVICE void store_gated(const AttentionArgs& args, int row, int head, int column, const u16* from) {
    float4 value = from_halves(*(const uint2*)from);
    if (args.gates.data) {
        value = times(
            value, each(load4(args.gates, row, (2 * head + 1) * WIDTH + column), [](float x) { return sigmoid(x); }));
    }
    store4(args.output, row, head * WIDTH + column, value);
}
