// Products with a few tokens, which are bound by the weights' bytes.
//
// A launch has one block for each processor, with half its registers and shared memory, so that the next launch fits
// beside it. A block first starts copying rows of weights to a ring in shared memory, which needs no input and so
// overlaps the kernel before it. It then quantizes the input for itself, and a few lanes multiply each row.
// Constants: FORMATS; PAIRED, as `row_lane` explains.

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

// Q2_0's codes are cheapest to take as every fourth of sixteen, so its inputs are stored in that order.
DEVICE bool is_interleaved(int format) { return (FORMATS >> Q2_0 & 1) && format == Q2_0; }

// Quantizes a lane's eight values, with the other three lanes of their group.
DEVICE void store_eight(const Activations& to, bool interleaved, u32 eight, bool wanted, const float4 (&x)[2]) {
    float largest = warp_max(fmaxf(largest_magnitude(x[0]), largest_magnitude(x[1])), 4), scale = largest * (1.0f / 127);
    float inverse = largest > 1e-30f ? 127.0f * fast_inverse(largest) : 0.0f;
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    auto code = [&](float value) { return __float_as_uint(fmaf(value, inverse, 12582912.0f)); };
    u32 codes[2];
    UNROLL for (int i = 0; i < 2; i++) codes[i] = pick_bytes(pick_bytes(code(x[i].x), code(x[i].y), 0x40), pick_bytes(code(x[i].z), code(x[i].w), 0x40), 0x5410);
    int sum = warp_sum(dot4(codes[0], EACH_BYTE, dot4(codes[1], EACH_BYTE, 0)), 2);
    if (interleaved) {
        bool second = eight % 2;
        u32 kept = pick_bytes(codes[0], codes[1], second ? 0x7362 : 0x5140);
        u32 taken = shuffle_xor(pick_bytes(codes[0], codes[1], second ? 0x5140 : 0x7362), 1);
        codes[0] = pick_bytes(kept, taken, second ? 0x1054 : 0x5410), codes[1] = pick_bytes(kept, taken, second ? 0x3276 : 0x7632);
    }
    if (!wanted) return;
    ((uint2*)(to.codes(eight / 2 % 2) + eight / 4))[eight % 2] = make_uint2(codes[0], codes[1]);
    if (eight % 2 == 0) ((float*)to.sums())[eight / 2] = scale * sum;
    if (eight % 4 == 0) to.scales()[eight / 4] = scale;
}

// `finish(fetch(column))` gives four values. `fetch` only loads, so a batch's loads are all in flight at once.
// Warp w works for input w % INPUTS, so that several tokens take no more trips to memory than one.
template <int BATCH, int INPUTS = 1, class Fetch, class Finish> DEVICE void prepare(const Activations& to, const RowShape& shape, Fetch fetch, Finish finish) {
    constexpr u32 TEAM = THREADS / INPUTS;
    u32 eights = 4 * to.groups;
    bool plain = shape.plain, interleaved = is_interleaved(shape.format);
    _Pragma("unroll 1") for (u32 first = (u32)warp_id() / INPUTS * 32; first < eights; first += BATCH * TEAM) {
        decltype(fetch(0)) batch[BATCH][2];
        UNROLL for (int i = 0; i < 2 * BATCH; i++) batch[i / 2][i % 2] = fetch(8 * min(first + i / 2 * TEAM + lane_id(), eights - 1) + i % 2 * 4);
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (first + i * TEAM >= eights) break;
            u32 eight = first + i * TEAM + lane_id();
            float4 x[2] = {};
            if (eight < eights) x[0] = finish(batch[i][0]), x[1] = finish(batch[i][1]);
            if (!plain) store_eight(to, interleaved, eight, eight < eights, x);
            else if (eight < eights) to.values()[2 * eight] = x[0], to.values()[2 * eight + 1] = x[1];
        }
    }
}

template <int INPUTS = 1> DEVICE void prepare_values(const Activations& to, const RowShape& shape, const float* values) {
    prepare<INPUTS == 1 ? 2 : 3, INPUTS>(to, shape, [&](u32 column) { return *(const float4*)(values + column); }, [](float4 x) { return x; });
}

// Prepares a row of f32, times the norm's weight. The norm's division is left to `norm_factor`, which saves a barrier.
template <int INPUTS = 1>
DEVICE void prepare_input(const Activations& to, const RowShape& shape, const Source& source, int row, int first_column, float* squares) {
    const float* values = (const float*)source.rows.data + index_of(source.rows, row, first_column);
    if (!source.gated && !source.norm.weight) return prepare_values<INPUTS>(to, shape, values);
    const float* second = source.gated ? values + source.rows.width / 2 : source.norm.weight + first_column;
    struct Fetched { float4 values, second; };
    auto fetch = [&](u32 column) { return Fetched{*(const float4*)(values + column), *(const float4*)(second + column)}; };
    float sum = 0.0f;
    prepare<INPUTS == 1 ? 1 : 2, INPUTS>(to, shape, fetch, [&](Fetched fetched) {
        float4 x = source.gated ? each(fetched.values, [](float gate) { return silu(gate); }) : fetched.values;
        sum = dot(x, x, sum);
        return times(x, fetched.second);
    });
    sum = warp_sum(sum);
    if (lane_id() == 0) squares[warp_id()] = sum;
}

// For a whole warp: lane l gets that of input l % INPUTS.
template <int INPUTS = 1> DEVICE float norm_factor(const Source& source, const float* squares, int columns) {
    if (!source.norm.weight) return 1.0f;
    float sum = squares[lane_id() % (THREADS / 32)];
    UNROLL for (int mask = THREADS / 64; mask >= INPUTS; mask >>= 1) sum += shuffle_xor(sum, mask);
    return inverse_rms(sum, columns, source.norm.epsilon);
}

// With codes in the order of the prepared inputs, and for Q2_0 a minimum of one step.
template <int FORMAT> DEVICE Group unpack_for_inputs(const u8* row, u32 index) {
    if constexpr (FORMAT != Q2_0) return unpack<FORMAT>(row, index);
    const u8* block = row + index / 2 * block_bytes(Q2_0);
    u32 words[2];
    load_words<2>(words, block + 2 + index % 2 * 8);
    Group group;
    UNROLL for (int i = 0; i < 8; i++) group.codes[i] = words[i / 4] >> 2 * (i % 4) & 3 * EACH_BYTE;
    set_scale(group, load_half(block), load_half(block));
    return group;
}

// A lane's number among those that multiply rows. With PAIRED, neighbours take the same columns of two rows: shared
// memory then serves both with one read of the inputs, which is what bounds a product with several tokens.
DEVICE int row_lane() { return PAIRED ? lane_id() / 2 + lane_id() % 2 * 16 : lane_id(); }
DEVICE float shuffle_row_lanes(float value, int mask) { return shuffle_xor(value, PAIRED ? 2 * mask % 31 : mask); }

// This lane's share of one row's products with `COUNT` inputs, which lie one after another.
template <int FORMAT, int COUNT>
DEVICE void multiply_row(float (&sums)[COUNT], const u8* row, const RowShape& shape, const Activations& first) {
    int lanes = 1 << shape.lane_bits, lane = row_lane() & (lanes - 1), stride = Activations::size(shape.groups, is_plain(FORMAT));
    if constexpr (is_plain(FORMAT)) {
        constexpr int IN_FLIGHT = COUNT == 1 ? 5 : COUNT <= 4 ? 2 : 1;  // more would spill registers
        _Pragma("unroll IN_FLIGHT") for (int quad = lane; quad < 8 * shape.groups; quad += lanes) {
            float4 weights = load_plain<FORMAT>(row, quad);
            UNROLL for (int token = 0; token < COUNT; token++) {
                sums[token] += dot(weights, first.moved(token * stride).values()[quad], 0.0f);
            }
        }
    } else {
        _Pragma("unroll 1") for (int index = lane; index < shape.groups; index += lanes) {
            Group group = unpack_for_inputs<FORMAT>(row, index);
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
                if constexpr (has_minimum(FORMAT) || FORMAT == Q2_0) {
                    float2 x = input.sums()[index];
                    sums[token] = fmaf(-group.minimum[1], x.y, fmaf(-group.minimum[0], x.x, sums[token]));
                }
            }
        }
    }
}

// Adds up each of the sums over runs of `lanes` lanes, and gives lane l the total of sum l % COUNT.
template <int COUNT> DEVICE float deal_sums(float (&sums)[COUNT], int lanes) {
    UNROLL for (int half = COUNT / 2; half; half /= 2) {
        bool upper = row_lane() & half;
        UNROLL for (int i = 0; i < half; i++) sums[i] = (upper ? sums[half + i] : sums[i]) + shuffle_row_lanes(upper ? sums[i] : sums[half + i], half);
    }
    UNROLL for (int mask = 16; mask >= COUNT; mask >>= 1) {
        if (mask < lanes) sums[0] += shuffle_row_lanes(sums[0], mask);
    }
    return sums[0];
}

// A block's `count` rows of one shape, the i-th at `row_at(i)`. The lanes that multiply a row also copy it, so the ring
// needs no barrier. A row keeps its offset within 16 bytes.
template <class RowAt> struct RowStream {
    u8* ring;
    const RowShape& shape;
    int count;
    RowAt row_at;
    int thread;  // this one, counted from the warp that takes the first rows

    DEVICE int lane() const { return row_lane() & ((1 << shape.lane_bits) - 1); }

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

    // Once the first copies have been awaited. All the lanes of row i call `emit(i, sum)`, lane l with its product with
    // input l % COUNT.
    template <int COUNT, class InputOf, class Emit> DEVICE void multiply(InputOf input_of, Emit emit) const {
        int first = (thread - row_lane()) >> shape.lane_bits, mine = row_lane() >> shape.lane_bits;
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
            float sum = deal_sums(sums, 1 << shape.lane_bits);
            if (first + mine < count) emit(item, sum);
            first_slot += shape.turn_rows;
            if (first_slot >= shape.ring_rows) first_slot -= shape.ring_rows;
        }
    }

    // Leaves the products in `results[input, row]`.
    template <int COUNT = 1, class InputOf> DEVICE void multiply_into(float* results, InputOf input_of) const {
        multiply<COUNT>(input_of, [&](int item, float sum) {
            if (lane() < COUNT) results[lane() * count + item] = sum;
        });
    }
};

template <class RowAt> DEVICE RowStream<RowAt> stream_rows(u8* ring, const RowShape& shape, int count, RowAt row_at, int first_warp = 0) {
    return {ring, shape, count, row_at, (thread_id() - lane_id() + row_lane() + THREADS - 32 * first_warp) % THREADS};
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
