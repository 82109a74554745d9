// The core of most GEMVs: a matmul with so few tokens that reading the weights bounds it.
//
// A launch has one block for each SM, with half its registers and shared memory, so that the next launch fits beside
// it. A block first starts copying rows of weights to a ring in shared memory, which needs no input and so overlaps the
// kernel before it. It then quantizes the input for itself, and a few lanes multiply each row. On a large card
// instructions bound this too, so the loops over rows know their format and length when they are compiled.

#pragma once

#include "common/common.cuh"
#include "common/formats.cuh"
#include "common/known_formats.cuh"
#include "gemv/inputs.cuh"
#include "generated/arguments.cuh"

// FORMATS: a bit for each format that the weights may have.
// LANES, PLAIN_LANES: the lanes that share a quantized row, and an unquantized one.
// PAIRED: as `row_lane` explains.
template <int FORMATS, int LANES, int PLAIN_LANES, bool PAIRED> struct GemvRows {
    // A lane's number among those that multiply rows. With PAIRED, neighbours take the same columns of two rows: shared
    // memory then serves both with one read of the inputs, which is what bounds a matmul with several tokens.
    DEVICE static int row_lane() { return PAIRED ? lane_id() / 2 + lane_id() % 2 * 16 : lane_id(); }
    DEVICE static float shuffle_row_lanes(float value, int mask) {
        return shuffle_xor(value, PAIRED ? 2 * mask % 31 : mask);
    }

    // Calls `visit(first)` for a row's pieces in runs of `SHARERS`, as far as this lane has one.
    template <int SHARERS, int UNROLLED, class Visit> DEVICE static void for_each_run(int pieces, Visit visit) {
        UNROLL_BY(UNROLLED) for (int first = 0; first < pieces; first += SHARERS) {
            if (pieces % SHARERS == 0 || first + row_lane() % SHARERS < pieces) visit(first);
        }
    }

    // This lane's share of one row's dot products with `COUNT` inputs, which lie one after another.
    template <int FORMAT, int COUNT>
    DEVICE static void multiply_plain_row(float (&sums)[COUNT], const u8* row, int groups, const Activations& first) {
        for_each_run<PLAIN_LANES, COUNT == 1 ? 2 : 1>(4 * groups, [&](int run) {
            int eight = run + row_lane() % PLAIN_LANES;
            float4 weights[2];
            load_eight<FORMAT>(weights, row, eight);
            UNROLL for (int token = 0; token < COUNT; token++) {
                Activations input = first.moved(token * Activations::size(groups, true));
                sums[token] += dot(weights[1], input.values(1)[eight], dot(weights[0], input.values(0)[eight], 0.0f));
            }
        });
    }

    template <int FORMAT, int COUNT>
    DEVICE static void multiply_quantized_row(float (&sums)[COUNT], const u8* row, int groups,
                                              const Activations& first) {
        // `own` counts from `run`, a multiple of LANES.
        auto add = [&](int run, u32 own) INLINED {
            int index = run + own;
            // Where the lanes span whole blocks, a lane's group has the same place in each of its blocks.
            constexpr bool WHOLE_BLOCKS = 32 * LANES % block_values(FORMAT) == 0;
            Group group = unpack_for_inputs<FORMAT>(
                row + WHOLE_BLOCKS * (u32)run / LANES * bytes_of(FORMAT, 32 * LANES), WHOLE_BLOCKS ? own : index);
            UNROLL for (int token = 0; token < COUNT; token++) {
                Activations input = first.moved(token * Activations::size(groups, false));
                int dots[2];
                UNROLL for (int half = 0; half < 2; half++) {
                    uint4 x = input.codes(half)[index];
                    const u32* w = group.codes + 4 * half;
                    dots[half] = dot4(w[3], x.w, dot4(w[2], x.z, dot4(w[1], x.y, dot4(w[0], x.x, 0))));
                }
                float dot_product = has_two_scales(FORMAT) ? fmaf(group.scale[0], dots[0], group.scale[1] * dots[1])
                                                           : group.scale[0] * (dots[0] + dots[1]);
                sums[token] = fmaf(dot_product, input.scales()[index], sums[token]);
                if constexpr (has_minimum(FORMAT)) {
                    float2 x = input.sums()[index];
                    sums[token] = fmaf(-group.minimum[1], x.y, fmaf(-group.minimum[0], x.x, sums[token]));
                }
            }
        };
        u32 lane = row_lane() % LANES;
        // In these formats two groups lie in some of the same bytes, so a lane takes such a pair and reads those once.
        // Neighbouring fours of lanes take theirs in opposite orders, which spreads the inputs over the banks.
        constexpr bool SHARES = FORMAT == Q2_0 || FORMAT == Q3_K || FORMAT == Q4_K || FORMAT == Q5_K || FORMAT == Q6_K;
        // hiprtc would load all of a pair at once, in more registers than two blocks can have.
        constexpr bool IN_PAIRS = SHARES && MATRIX_UNITS;
        int run = 0;
        NO_UNROLL for (; IN_PAIRS && run + 2 * LANES <= groups; run += 2 * LANES) {
            UNROLL for (u32 turn = 0; turn < 2; turn++) {
                u32 second = turn ^ lane / 4 % 2;
                add(run, FORMAT == Q6_K ? lane / 2 * 4 | second * 2 | lane % 2 : 2 * lane | second);
            }
        }
        // A launch runs its code so few times that fetching an unrolled loop costs more than it saves.
        NO_UNROLL for (; run < groups; run += LANES) {
            if (groups % LANES == 0 || run + lane < groups) add(run, lane);
        }
    }

    // Adds up each of the sums over runs of `SHARERS` lanes, and gives lane l the total of sum l % COUNT.
    template <int SHARERS, int COUNT> DEVICE static float deal_sums(float (&sums)[COUNT]) {
        UNROLL for (int half = COUNT / 2; half; half /= 2) {
            bool upper = row_lane() & half;
            UNROLL for (int i = 0; i < half; i++) {
                sums[i] =
                    (upper ? sums[half + i] : sums[i]) + shuffle_row_lanes(upper ? sums[i] : sums[half + i], half);
            }
        }
        UNROLL for (int mask = SHARERS / 2; mask >= COUNT; mask >>= 1) sums[0] += shuffle_row_lanes(sums[0], mask);
        return sums[0];
    }

    DEVICE static constexpr int lanes_of(bool plain) { return plain ? PLAIN_LANES : LANES; }

    // A block's `count` rows of one shape, the i-th at `row_at(i)`. LENGTH is their groups, or 0. The lanes that
    // multiply a row also copy it, so the block never meets for the ring. A row keeps its offset within 16 bytes.
    template <int LENGTH, class RowAt> struct RowStream {
        u8* ring;
        RowShape shape;
        int count;
        RowAt row_at;
        u32 warp;  // this one, counted from that which takes the first rows

        DEVICE int groups() const { return LENGTH ? LENGTH : shape.groups; }
        DEVICE int row_bytes(int format) const { return LENGTH ? bytes_of(format, 32 * LENGTH) : shape.bytes; }
        DEVICE int lane() const { return row_lane() & (lanes_of(shape.plain) - 1); }

        // Calls `action(Constant<FORMAT>)`. Rows of this length cannot have every format.
        template <class Action> DEVICE void with_own_format(Action action) const {
            with_format<FORMATS>(shape.format, [&](auto known) INLINED {
                if constexpr (32 * LENGTH % block_values(decltype(known)::value) == 0) action(known);
            });
        }

        // Every thread of the block calls this, before a barrier.
        DEVICE void stage_grid() const {
            with_own_format([](auto known) { ::stage_grid<decltype(known)::value>(); });
        }

        // A row begins at a multiple of its own bytes.
        template <int FORMAT> DEVICE static u32 skew_of(const u8* row) {
            constexpr int UNIT = bytes_of(FORMAT, LENGTH ? 32 * LENGTH : block_values(FORMAT));
            return (u32)(u64)row & 15 & -(UNIT & -UNIT);
        }

#if BULK_COPIES
        // Copies by lanes hold up the shared memory reads of the kernel before this one. The copy engine's do not, but
        // it is slow to start many short rows.
        DEVICE bool is_bulk(int format) const { return row_bytes(format) >= 512; }

        // A bulk copy's barrier lies in the last bytes of its slot.
        DEVICE Barrier& arrival(int slot) const { return ((Barrier*)(ring + (slot + 1) * shape.pitch))[-1]; }
#endif

        template <int FORMAT> DEVICE void copy(int item, int slot, bool is_first) const {
            constexpr int SHARERS = lanes_of(is_plain(FORMAT)), STRIDE = 16 * SHARERS;
            const u8* row = row_at(item);
            int bytes = row_bytes(FORMAT), skew = skew_of<FORMAT>(row), own = row_lane() % SHARERS * 16;
#if BULK_COPIES
            if (is_bulk(FORMAT)) {
                if (own) return;
                if (is_first) arrival(slot).expect(1), publish_barriers();
                return arrival(slot).arrive_after_stream(ring + slot * shape.pitch, row - skew,
                                                         (skew + bytes + 15) & ~15);
            }
#endif
            // `stream16` needs its offsets to be constants.
            constexpr int BATCH = LENGTH ? 10 : 2;
            NO_UNROLL for (int first = 0; first < bytes + 15; first += BATCH * STRIDE) {
                UNROLL for (int offset = 0; offset < BATCH * STRIDE; offset += STRIDE) {
                    int left = bytes - first - offset;
                    if (left >= STRIDE || (left > -15 && own - skew < left)) {
                        stream16(ring + slot * shape.pitch + own + first, row - skew + own + first, offset);
                    }
                }
            }
        }

        // The ring has been filled `lap` times before. Each turn's copies by lanes are one commit.
        template <int FORMAT> DEVICE void await_row(int slot, u32 lap) const {
#if BULK_COPIES
            if (is_bulk(FORMAT)) return arrival(slot).await(lap);
#endif
            if (shape.ring_rows >= 3 * shape.turn_rows) await_copies<2>();
            else if (shape.ring_rows > shape.turn_rows) await_copies<1>();
            else await_copies<0>();
        }

        // Fills the ring. Fetching further ahead would slow the kernel before this one by more than it gains.
        DEVICE void start() const {
            with_own_format([&](auto known) INLINED {
                constexpr int FORMAT = decltype(known)::value, SHARERS = lanes_of(is_plain(FORMAT));
                int item = (32 * warp + row_lane()) / SHARERS;
                if (item >= shape.turn_rows) return;
                NO_UNROLL for (; item < shape.ring_rows; item += shape.turn_rows) {
                    if (item < count && shape.pitch) copy<FORMAT>(item, item, true);
                    if (item < count && is_plain(FORMAT) && !shape.pitch) {
                        const u8* own = row_at(item) + row_lane() % SHARERS * 128;
                        for_each_run<SHARERS, 1>(divide_up(row_bytes(FORMAT), 128),
                                                 [&](int line) { prefetch(own + 128 * line); });
                    }
                    commit_copies();
                }
            });
            sync_warp();
        }

        template <int FORMAT, int COUNT, class InputOf, class Open>
        DEVICE void multiply_as(InputOf input_of, Open open) const {
            constexpr int SHARERS = lanes_of(is_plain(FORMAT));
            int first = warp * (32 / SHARERS), mine = row_lane() / SHARERS;
            if (first >= shape.turn_rows) return;
            NO_UNROLL for (int first_slot = first, lap = 0; first < count; first += shape.turn_rows) {
                int item = min(first + mine, count - 1), slot = first_slot + item - first;
                auto close = open(item);
                const u8 *row = row_at(item), *copied = ring + slot * shape.pitch;
                Activations input = input_of(item);
                if (!is_plain(FORMAT) || shape.pitch) await_row<FORMAT>(slot, lap);
                sync_warp();
                float sums[COUNT] = {};
                if constexpr (!is_plain(FORMAT)) {
                    multiply_quantized_row<FORMAT>(sums, copied + skew_of<FORMAT>(row), groups(), input);
                } else if (shape.pitch) multiply_plain_row<FORMAT>(sums, copied, groups(), input);
                else multiply_plain_row<FORMAT>(sums, row, groups(), input);
                sync_warp();
                if (item + shape.ring_rows < count && (!is_plain(FORMAT) || shape.pitch)) {
                    copy<FORMAT>(item + shape.ring_rows, slot, false);
                }
                commit_copies();
                float sum = deal_sums<SHARERS>(sums);
                if (first + mine < count) close(sum);
                first_slot += shape.turn_rows;
                if (first_slot >= shape.ring_rows) first_slot -= shape.ring_rows, lap++;
            }
        }

        // All the lanes of row i call `open(i)` before they multiply, and what it returns afterwards: lane l with the
        // row's dot product with input l % COUNT.
        template <int COUNT, class InputOf, class Open> DEVICE void multiply(InputOf input_of, Open open) const {
            with_own_format([&](auto known) INLINED { multiply_as<decltype(known)::value, COUNT>(input_of, open); });
        }

        // Leaves the dot products in `results[input, row]`.
        template <int COUNT = 1, class InputOf> DEVICE void multiply_into(float* results, InputOf input_of) const {
            int own = lane();
            multiply<COUNT>(input_of, [=](int item) {
                return [=](float sum) {
                    if (own < COUNT) results[own * count + item] = sum;
                };
            });
        }
    };

    // The stream of rows of LENGTH groups, or with 0, of as many as their shape says.
    template <int LENGTH, class RowAt>
    DEVICE static RowStream<LENGTH, RowAt> stream_rows(u8* ring, const RowShape& shape, int count, RowAt row_at,
                                                       int first_warp = 0) {
        return {ring, shape, count, row_at, (uniform_warp_id() + THREADS / 32 - first_warp) % (THREADS / 32)};
    }
};

// Hands out shared memory in the order in which the launcher added it up.
struct SharedCursor {
    u8* next = shared_memory();

    DEVICE u8* take(int bytes) {
        u8* taken = next;
        next += (bytes + 15) & ~15;
        return taken;
    }

    DEVICE u8* take_ring(const RowShape& shape) { return take(shape.ring_bytes); }
};
