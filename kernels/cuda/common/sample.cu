// Picks a token from each row of logits, by the steps of `Sampling`.
//
// The first kernel sums up each slice of the vocabulary, so that the second, a single block, can skip nearly all of it.
// Top-p needs no sort: draw among all that are left, and if the draw lies outside the nucleus, so does everything less
// likely, so draw again above it with the same noise.

#include "common/common.cuh"
#include "common/radix.cuh"
#include "generated/arguments.cuh"

constexpr int SLICE = 256;

// What is picked in place of a token, for a row with a logit that is not finite.
constexpr u32 NOT_FINITE = ~0u;

DEVICE float noisy(const Pick& pick, float logit, u32 token) {
    if (pick.temperature == 0.0f) return logit;
    u64 bits = pick.seed + (token + 1ull) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    return logit - logf(-logf(((u32)(bits >> 41) + 0.5f) / (1 << 23)));
}

// The best score so far, and the lowest token that has it.
struct Winner {
    u32 score = 0, token = ~0u;

    DEVICE void consider(u32 other_score, u32 other_token) {
        if (other_score > score || (other_score == score && other_token < token)) {
            score = other_score, token = other_token;
        }
    }

    template <class Max> DEVICE Winner overall(Max largest) const {
        u32 best = largest(score);
        return {best, ~largest(score == best ? ~token : 0)};
    }
};

struct Kernels {
    static constexpr LaunchBounds summarise_logits_bounds = {256, 4};

    // Grid: slices in eights, a warp each; rows.
    DEVICE static void summarise_logits(const SampleArgs& args) {
        __shared__ float logits[8 * SLICE];
        start_next_kernel();
        int row = blockIdx.y, first = blockIdx.x * 8 * SLICE, slices = divide_up(args.vocabulary, SLICE);
        Pick pick = args.picks[row];
        await_inputs();
        bool sound = true;
        UNROLL for (int turn = 0; turn < SLICE / 32; turn++) {
            int at = warp_id() * SLICE + 32 * turn + lane_id();
            float logit = first + at < args.vocabulary ? args.logits[(u64)row * args.vocabulary + first + at] : 0.0f;
            logits[at] = first + at < args.vocabulary ? logit : MINUS_INFINITY;
            sound &= is_finite(logit);
        }
        __syncthreads();
        for (int index = thread_id(); index < pick.adjustment_count; index += 256) {
            TokenAdjustment adjustment = args.adjustments[pick.first_adjustment + index];
            u32 at = adjustment.token - first;
            if (at >= 8 * SLICE) continue;
            float logit = logits[at];
            logits[at] =
                (logit > 0.0f ? logit / adjustment.repeat_penalty : __fmul_rn(logit, adjustment.repeat_penalty)) +
                adjustment.offset;
        }
        __syncthreads();

        int slice = blockIdx.x * 8 + warp_id();
        if (slice >= slices) return;
        float values[SLICE / 32], top = MINUS_INFINITY, mass = 0.0f;
        Winner winner;
        UNROLL for (int turn = 0; turn < SLICE / 32; turn++) {
            int token = slice * SLICE + 32 * turn + lane_id();
            values[turn] =
                fmaxf(logits[token - first] / (pick.temperature == 0.0f ? 1.0f : pick.temperature), MINUS_INFINITY);
            args.scaled[(u64)row * slices * SLICE + token] = values[turn];
            top = fmaxf(top, values[turn]);
            winner.consider(ordered_bits(noisy(pick, values[turn], token)), token);
        }
        top = warp_max(top);
        UNROLL for (float value : values) mass += value > MINUS_INFINITY ? fast_exp(value - top) : 0.0f;
        mass = warp_sum(mass);
        winner = winner.overall([](u32 bits) { return warp_max_bits(bits); });
        // No score is this high, so the mark wins the draw among all slices.
        if (ballot(!sound)) winner = {~0u, NOT_FINITE};
        if (lane_id() == 0) args.summaries[row * slices + slice] = {top, mass, winner.score, winner.token};
    }

    static constexpr LaunchBounds pick_token_bounds = {1024, 1};

    // Grid: rows.
    DEVICE static void pick_token(const SampleArgs& args) {
        start_next_kernel();
        int row = blockIdx.x, slices = divide_up(args.vocabulary, SLICE);
        Pick pick = args.picks[row];
        const SliceSummary* summaries = args.summaries + row * slices;
        const float* scaled = args.scaled + (u64)row * slices * SLICE;
        await_inputs();

        auto for_each_slice = [&](auto visit) {
            for (int slice = thread_id(); slice < slices; slice += 1024) visit(summaries[slice]);
        };
        // Visits the tokens whose logit is at least `floor`, given in ordered bits. A warp scans a slice.
        auto for_each_token = [&](u32 floor, auto visit) {
            for (int first = 0; first < slices; first += 1024) {
                int mine = first + 32 * lane_id() + warp_id();
                for (u32 left = ballot(mine < slices && ordered_bits(summaries[mine].top) >= floor); left;
                     left &= left - 1) {
                    int start = (first + 32 * (__ffs(left) - 1) + warp_id()) * SLICE + lane_id() * 8;
                    float4 values[2] = {load4(scaled, start), load4(scaled, start + 4)};
                    UNROLL for (int i = 0; i < 8; i++) {
                        float value = ((const float*)values)[i];
                        if (ordered_bits(value) >= floor) visit(value, start + i);
                    }
                }
            }
        };
        auto overall = [](Winner winner) {
            return winner.overall([](u32 bits) { return block_max_bits(bits); }).token;
        };

        Winner unbounded;
        float top = MINUS_INFINITY;
        for_each_slice(
            [&](SliceSummary slice) { unbounded.consider(slice.score, slice.token), top = fmaxf(top, slice.top); });
        u32 token = overall(unbounded);

        if (pick.temperature != 0.0f && token != NOT_FINITE) {
            top = block_max(top);
            auto mass_from = [&](u32 floor) {
                float mass = 0.0f;
                for_each_token(floor, [&](float value, int) { mass += fast_exp(value - top); });
                return block_sum(mass);
            };
            u32 floor = 0;
            int k = pick.top_k < (u32)args.vocabulary ? pick.top_k : 0;
            if (k > 0) {
                // The k-th best slice bounds the k-th best token from below.
                if (k <= slices) {
                    floor = find_cut(k, [&](auto visit) {
                                for_each_slice([&](SliceSummary slice) { visit(ordered_bits(slice.top)); });
                            }).key;
                }
                floor = find_cut(k, [&](auto visit) {
                            for_each_token(floor, [&](float value, int) { visit(ordered_bits(value)); });
                        }).key;
            }
            float total = 0.0f;
            if (pick.top_p < 1.0f && k > 0) {
                total = mass_from(floor);
            } else if (pick.top_p < 1.0f) {
                for_each_slice([&](SliceSummary slice) { total += slice.mass * fast_exp(slice.top - top); });
                total = block_sum(total);
            }
            if (pick.min_p > 0.0f) floor = max(floor, ordered_bits(top + fminf(logf(pick.min_p), 0.0f)));
            for (;;) {
                if (ordered_bits(scaled[token]) < floor) {
                    Winner winner;
                    for_each_token(
                        floor, [&](float value, int at) { winner.consider(ordered_bits(noisy(pick, value, at)), at); });
                    token = min(overall(winner), (u32)args.vocabulary - 1);
                }
                if (pick.top_p >= 1.0f || !(scaled[token] < top)) break;
                floor = ordered_bits(scaled[token]) + 1;
                if (mass_from(floor) < pick.top_p * total) break;
            }
        }
        if (thread_id() == 0) args.tokens[row] = token;
    }
};
