// Products with a few tokens, which are bound by the weights' bytes.
//
// A launch has one block for each processor, with half its registers and shared memory, so that the next launch fits
// beside it. A block first starts copying rows of weights to a ring in shared memory, which needs no input and so
// overlaps the kernel before it. It then quantizes the input for itself, and a few lanes multiply each row.
// Constants: FORMATS, a bit for each format that the kernel must know.

constexpr int THREADS = 512;

// One token's input in shared memory: f32 for plain weights, else int8 in planes that lanes read without conflicts.
struct Activations {
    u8* bytes;
    int groups;
    int skipped = 0;

    DEVICE static int size(int groups, bool plain) { return plain ? 128 * groups : 48 * groups; }
    DEVICE Activations from_group(int group) const { return {bytes, groups, group}; }
    DEVICE Activations moved(int offset) const { return {bytes + offset, groups, skipped}; }
    DEVICE float4* values() const { return (float4*)bytes + 8 * skipped; }
    DEVICE uint4* codes(int half) const { return (uint4*)bytes + half * groups + skipped; }
    DEVICE float2* sums() const { return (float2*)(bytes + 32 * groups) + skipped; }  // of each half of a group
    DEVICE float* scales() const { return (float*)(bytes + 40 * groups) + skipped; }
};

// `finish(fetch(column))` gives four values. `fetch` only loads, so a batch's loads are all in flight at once.
template <int BATCH, class Fetch, class Finish> DEVICE void prepare(const Activations& to, bool plain, Fetch fetch, Finish finish) {
    int quads = 8 * to.groups;
    for (int first = 32 * warp_id(); first < quads; first += BATCH * THREADS) {
        decltype(fetch(0)) batch[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) batch[i] = fetch(4 * min(first + i * THREADS + lane_id(), quads - 1));
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (first + i * THREADS >= quads) break;
            int quad = first + i * THREADS + lane_id(), group = quad / 8;
            float4 x = quad < quads ? finish(batch[i]) : splat(0.0f);
            if (plain) {
                if (quad < quads) to.values()[quad] = x;
                continue;
            }
            float largest = warp_max(largest_magnitude(x), 8), scale = largest * (1.0f / 127);
            x = times(x, largest > 1e-30f ? 127.0f * fast_inverse(largest) : 0.0f);
            u32 codes = pick_bytes(pick_bytes(__float2int_rn(x.x), __float2int_rn(x.y), 0x40),
                                   pick_bytes(__float2int_rn(x.z), __float2int_rn(x.w), 0x40), 0x5410);
            int sum = warp_sum(dot4(codes, EACH_BYTE, 0), 4);
            if (quad >= quads) continue;
            ((u32*)(to.codes(quad / 4 % 2) + group))[quad % 4] = codes;
            if (quad % 4 == 0) ((float*)to.sums())[quad / 4] = scale * sum;
            if (quad % 8 == 0) to.scales()[group] = scale;
        }
    }
}

// Prepares a row of f32, times the norm's weight. The norm's division is left to `norm_factor`, which saves a barrier.
DEVICE void prepare_input(const Activations& to, bool plain, const Source& source, int row, int first_column, float* squares) {
    float sum = 0.0f;
    const float* values = (const float*)source.rows.data + index_of(source.rows, row, first_column);
    const float* second = source.gated ? values + source.rows.width / 2 : source.norm.weight ? source.norm.weight + first_column : nullptr;
    struct Fetched { float4 values, second; };
    auto fetch = [&](int column) { return Fetched{load4(values, column), second ? load4(second, column) : splat(1.0f)}; };
    prepare<3>(to, plain, fetch, [&](Fetched fetched) {
        float4 x = source.gated ? each(fetched.values, [](float gate) { return silu(gate); }) : fetched.values;
        sum = dot(x, x, sum);
        return times(x, fetched.second);
    });
    sum = warp_sum(sum);
    if (lane_id() == 0) squares[warp_id()] = sum;
}

// For a whole warp.
DEVICE float norm_factor(const Source& source, const float* squares, int columns) {
    if (!source.norm.weight) return 1.0f;
    return inverse_rms(warp_sum(squares[lane_id() % (THREADS / 32)], THREADS / 32), columns, source.norm.epsilon);
}

// This lane's share of one row's products with `COUNT` inputs, which lie one after another.
template <int FORMAT, int COUNT>
DEVICE void multiply_row(float (&sums)[COUNT], const u8* row, const RowShape& shape, const Activations& first) {
    int lanes = 1 << shape.lane_bits, lane = thread_id() & (lanes - 1), stride = Activations::size(shape.groups, is_plain(FORMAT));
    if constexpr (is_plain(FORMAT)) {
        _Pragma("unroll 5") for (int quad = lane; quad < 8 * shape.groups; quad += lanes) {
            float4 weights = load_plain<FORMAT>(row, quad);
            UNROLL for (int token = 0; token < COUNT; token++) {
                sums[token] += dot(weights, first.moved(token * stride).values()[quad], 0.0f);
            }
        }
    } else {
        _Pragma("unroll 1") for (int index = lane; index < shape.groups; index += lanes) {
            Group group = unpack<FORMAT>(row, index);
            UNROLL for (int token = 0; token < COUNT; token++) {
                Activations input = first.moved(token * stride);
                int dots[2];
                UNROLL for (int half = 0; half < 2; half++) {
                    uint4 x = input.codes(half)[index];
                    const u32* w = group.codes + 4 * half;
                    dots[half] = dot4(w[3], x.w, dot4(w[2], x.z, dot4(w[1], x.y, dot4(w[0], x.x, 0))));
                }
                float product = has_two_scales(FORMAT) ? fmaf(group.scale[0], dots[0], group.scale[1] * dots[1])
                                                       : group.scale[0] * (dots[0] + dots[1]);
                sums[token] = fmaf(product, input.scales()[index], sums[token]);
                if constexpr (has_minimum(FORMAT)) {
                    float2 x = input.sums()[index];
                    sums[token] = fmaf(-group.minimum[1], x.y, fmaf(-group.minimum[0], x.x, sums[token]));
                }
            }
        }
    }
}

template <int VALUE> struct Constant { static constexpr int value = VALUE; };

template <int FORMAT = 0, class Action> DEVICE void with_format(int format, Action action) {
    if constexpr (FORMATS >> FORMAT != 0) {
        if constexpr (FORMATS >> FORMAT & 1) {
            if (format == FORMAT) return action(Constant<FORMAT>{});
        }
        with_format<FORMAT + 1>(format, action);
    }
}

// A block's `count` rows of one shape, the i-th at `row_at(i)`. The lanes that multiply a row also copy it, so the ring
// needs no barrier. A row keeps its offset within 16 bytes.
template <class RowAt> struct RowStream {
    u8* ring;
    const RowShape& shape;
    int count;
    RowAt row_at;
    int thread;  // this one, counted from the warp that takes the first rows

    DEVICE int lane() const { return thread_id() & ((1 << shape.lane_bits) - 1); }

    DEVICE void copy(int item, int slot) const {
        const u8* row = row_at(item);
        int skew = (int)(u64)row & 15;
        _Pragma("unroll 2") for (int at = 16 * lane(); at < skew + shape.bytes; at += 16 << shape.lane_bits) {
            stream16(ring + slot * shape.pitch + at, row - skew + at);
        }
    }

    // Fills the ring, and asks the L2 cache for as much again.
    DEVICE void start() const {
        int first = thread >> shape.lane_bits;
        for (int item = first; first < shape.turn_rows && item < min(count, 2 * shape.ring_rows); item += shape.turn_rows) {
            if (item < shape.ring_rows && shape.pitch) copy(item, item);
            else for (int at = 128 * lane(); at < shape.bytes; at += 128 << shape.lane_bits) prefetch(row_at(item) + at);
        }
        commit_copies();
    }

    // Once the first copies have been awaited. All the lanes of row i call `emit(i, sums)` with its products.
    template <int COUNT, class InputOf, class Emit> DEVICE void multiply(InputOf input_of, Emit emit) const {
        int first = (thread - lane_id()) >> shape.lane_bits, mine = lane_id() >> shape.lane_bits;
        if (first >= shape.turn_rows) return;
        for (int first_slot = first; first < count; first += shape.turn_rows) {
            if (first >= shape.ring_rows) {
                if (shape.ring_rows >= 3 * shape.turn_rows) await_copies<2>();
                else if (shape.ring_rows == 2 * shape.turn_rows) await_copies<1>();
                else await_copies<0>();
                sync_warp();
            }
            int item = min(first + mine, count - 1), slot = first_slot + item - first;
            const u8* row = row_at(item);
            Activations input = input_of(item);
            float sums[COUNT] = {};
            with_format(shape.format, [&](auto known) {
                constexpr int FORMAT = decltype(known)::value;
                if (is_plain(FORMAT) && shape.pitch == 0) multiply_row<FORMAT>(sums, row, shape, input);
                else multiply_row<FORMAT>(sums, ring + slot * shape.pitch + ((int)(u64)row & 15), shape, input);
            });
            sync_warp();
            if (item + shape.ring_rows < count && shape.pitch) copy(item + shape.ring_rows, slot);
            commit_copies();
            UNROLL for (float& sum : sums) sum = warp_sum(sum, 1 << shape.lane_bits);
            if (first + mine < count) emit(item, sums);
            first_slot += shape.turn_rows;
            if (first_slot >= shape.ring_rows) first_slot -= shape.ring_rows;
        }
    }

    // Leaves row i's one product in `results[i]`.
    template <class InputOf> DEVICE void multiply_into(float* results, InputOf input_of) const {
        multiply<1>(input_of, [&](int item, const float (&sums)[1]) {
            if (lane() == 0) results[item] = sums[0];
        });
    }
};

template <class RowAt> DEVICE RowStream<RowAt> stream_rows(u8* ring, const RowShape& shape, int count, RowAt row_at, int first_warp = 0) {
    return {ring, shape, count, row_at, (thread_id() + THREADS - 32 * first_warp) % THREADS};
}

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
