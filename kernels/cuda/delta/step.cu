// A gated delta net for a few rows, token by token. The block of a sequence's first row does all its rows.
// Eight lanes hold two rows of the state.
//
// Rows after the first may be taken back, so their updates go to a trail, and the stored state stops at the first. The
// sequence's next step applies as many of them as its position shows to have stood.

#include "common/common.cuh"
#include "common/convolution.cuh"
#include "common/history.cuh"
#include "common/rows.cuh"
#include "delta/head.cuh"
#include "generated/arguments.cuh"

// WIDTH: the values in a head.
// TAPS: the length of the convolution's filter.
template <int WIDTH, int TAPS> struct Kernels {
    using Head = DeltaHead<WIDTH>;

    static constexpr int TURNS = WIDTH / 32;

    // This thread's part of a head's state.
    struct HeadState {
        float4 values[2][TURNS];
        float4* stored;
        DeltaTrail& trail;

        DEVICE HeadState(const DeltaArgs& args, int sequence, int head)
            : stored((float4*)Head::state_of(args, sequence, head) + thread_id() / 8 * WIDTH / 2 + thread_id() % 8),
              trail(args.trails[sequence * args.value_heads + head]) {}

        DEVICE int pending(int position) const { return position ? position - trail.settled : 0; }

        DEVICE void load(int position) {
            int count = pending(position);
            UNROLL for (int i = 0; i < 2 * TURNS; i++) {
                values[i / TURNS][i % TURNS] = position ? stored[8 * i] : splat(0.0f);
            }
            UNROLL_BY(2) for (int entry = 0; entry < count; entry++) {
                UNROLL for (int i = 0; i < 2; i++) {
                    update(i, trail.decays[entry], (const float4*)(trail.keys + entry * WIDTH),
                           trail.changes[entry * WIDTH + thread_id() / 8 * 2 + i]);
                }
            }
        }

        DEVICE void update(int i, float decay, const float4* key, float change) {
            UNROLL for (int turn = 0; turn < TURNS; turn++) {
                values[i][turn] = add_scaled(times(values[i][turn], decay), key[8 * turn + thread_id() % 8], change);
            }
        }

        DEVICE float read(int i, const float4* vector) const {
            float sum = 0.0f;
            UNROLL for (int turn = 0; turn < TURNS; turn++) {
                sum = dot(values[i][turn], vector[8 * turn + thread_id() % 8], sum);
            }
            return warp_sum(sum, 8);
        }

        DEVICE void store() const {
            UNROLL for (int i = 0; i < 2 * TURNS; i++) stored[8 * i] = values[i / TURNS][i % TURNS];
        }
    };

    static constexpr LaunchBounds delta_settle_bounds = {4 * WIDTH, 1};

    // Brings the state up to a prompt chunk's start, and counts the chunk as in it. Grid: value heads.
    DEVICE static void delta_settle(const DeltaArgs& args) {
        begin_kernel();
        StepRow step = args.steps[0];
        HeadState state(args, step.sequence, blockIdx.x);
        if (state.pending(step.position) > 0) state.load(step.position), state.store();
        __syncthreads();
        if (thread_id() == 0) state.trail.settled = step.position + args.rows;
    }

    static constexpr LaunchBounds delta_step_bounds = {4 * WIDTH, 1};

    // Four warps prepare each of a sequence's rows, so that only the state's updates run in order.
    // Grid: value heads; rows.
    DEVICE static void delta_step(const DeltaArgs& args) {
        constexpr int MOST_ROWS = sizeof(DeltaTrail::decays) / sizeof(float) + 1, WARPS = WIDTH / 8;
        __shared__ float4
            vectors[MOST_ROWS][3][WIDTH / 4];  // query, key, and the value, which gives way to what is read
        __shared__ Gates gates[MOST_ROWS];
        start_next_kernel();
        int head = blockIdx.x, first_row = blockIdx.y, pair = thread_id() / 8, role = warp_id() % 4,
            part = min(role, 2);
        StepRow first = args.steps[first_row];
        // The state is from an earlier step, and can be fetched ahead, unless these are the last rows of a chunk.
        if (first.earlier > 0) await_inputs();
        if (first.earlier > 0 && first_row > 0) return;
        bool follows =
            first_row + lane_id() < args.rows && args.steps[first_row + lane_id()].earlier == first.earlier + lane_id();
        int rows = __popc(ballot(follows));

        HeadState state(args, first.sequence, head);
        state.load(first.position);
        int source_head = part * args.key_heads + (part < 2 ? head % args.key_heads : head);
        Taps<TAPS> taps(args.filter, source_head * WIDTH + Head::own_column());
        float4 norm_weight = load4(args.norm.weight, Head::own_column());
        if (warp_id() == 3) prefetch(args.decay + head), prefetch(args.alpha_bias + head);
        for (int back = 1; warp_id() < 3 && back < TAPS; back++) {
            prefetch(ring_row(args.history, first.sequence, first.position - back * taps.dilation) + taps.channel);
        }
        await_inputs();

        auto gate_of = [&](int index) {
            return load4(args.gate, first_row + min(index, rows - 1), head * WIDTH + Head::own_column());
        };
        float4 gate = gate_of(warp_id());
        for (int index = warp_id() / 4; index < rows; index += WARPS / 4) {
            int row = first_row + index;
            if (role == 3) {
                if (lane_id() == 0) gates[index] = gates_of(args, row, head);
                continue;
            }
            StepRow step = {0, first.sequence, first.position + index, index};
            float4 x = taps.activate(args.history, step, row);
            if (part < 2) x = Head::unit_length(x);
            if (Head::holds_values()) vectors[index][part][lane_id()] = x;
            // The ring is long enough that no block still reads this place.
            if (Head::holds_values() && (part == 2 || head < args.key_heads)) {
                *(float4*)(ring_row(args.history, step.sequence, step.position) + taps.channel) =
                    load4(args.history.rows, row, taps.channel);
            }
        }
        __syncthreads();

        for (int index = 0; index < rows; index++) {
            float decay = fast_exp(gates[index].log_decay), read[2];
            float* values = (float*)vectors[index][2] + 2 * pair;
            int entry = index - 1;
            UNROLL for (int i = 0; i < 2; i++) {
                float change = gates[index].strength * (values[i] - decay * state.read(i, vectors[index][1]));
                state.update(i, decay, vectors[index][1], change);
                read[i] = state.read(i, vectors[index][0]);
                if (entry >= 0 && thread_id() % 8 == 0) state.trail.changes[entry * WIDTH + 2 * pair + i] = change;
            }
            if (entry < 0) {
                state.store();
                if (thread_id() == 0) state.trail.settled = first.position + 1;
            } else if (thread_id() < WIDTH) {
                state.trail.keys[entry * WIDTH + thread_id()] = ((const float*)vectors[index][1])[thread_id()];
                if (thread_id() == 0) state.trail.decays[entry] = decay;
            }
            sync_warp();
            if (thread_id() % 8 == 0) values[0] = read[0], values[1] = read[1];
        }
        __syncthreads();
        for (int index = warp_id(); index < rows; index += WARPS) {
            if (index >= WARPS) gate = gate_of(index);
            Head::finish_head(args, first_row + index, head, vectors[index][2][Head::own_column() / 4], gate,
                              norm_weight);
        }
    }
};
