// Products with a few tokens, which are bound by the weights' bytes.
//
// A block first starts copying its rows of weights to shared memory, which needs no input and so overlaps the kernel
// before it. It then quantizes the input for itself, and a few lanes multiply each row.
// Constants: FORMATS, a bit for each format that the kernel must know.

constexpr int THREADS = 256;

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

// `fetch(column)` gives four values. The loads of a batch are all in flight before the first is used.
template <class Fetch> DEVICE void prepare(const Activations& to, bool plain, Fetch fetch) {
    constexpr int BATCH = 4;
    int quads = 8 * to.groups;
    for (int first = 0; first < quads; first += BATCH * THREADS) {
        float4 batch[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            int quad = first + i * THREADS + thread_id();
            batch[i] = quad < quads ? fetch(4 * quad) : splat(0.0f);
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            int quad = first + i * THREADS + thread_id(), group = quad / 8;
            if (quad - lane_id() >= quads) break;
            float4 x = batch[i];
            if (plain) {
                if (quad < quads) to.values()[quad] = x;
                continue;
            }
            float largest = warp_max(largest_magnitude(x), 8), scale = largest * (1.0f / 127);
            x = times(x, largest > 1e-30f ? __fdividef(127.0f, largest) : 0.0f);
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

// Prepares a row, times the norm's weight. The norm's division is left to `norm_factor`, which saves a barrier.
DEVICE void prepare_input(const Activations& to, bool plain, const Source& source, int row, int first_column, float* squares) {
    float sum = 0.0f;
    prepare(to, plain, [&](int column) {
        float4 x = load4(source.rows, row, first_column + column);
        if (source.gated) x = times(each(x, [](float gate) { return silu(gate); }), load4(source.rows, row, source.rows.width / 2 + column));
        sum = dot(x, x, sum);
        return source.norm.weight ? times(x, load4(source.norm.weight, first_column + column)) : x;
    });
    sum = warp_sum(sum);
    if (lane_id() == 0) squares[warp_id()] = sum;
}

DEVICE float norm_factor(const Source& source, const float* squares, int columns) {
    if (!source.norm.weight) return 1.0f;
    float sum = 0.0f;
    UNROLL for (int warp = 0; warp < THREADS / 32; warp++) sum += squares[warp];
    return inverse_rms(sum, columns, source.norm.epsilon);
}

// Starts the copy of `count` rows, the i-th from `row_at(i)`. Each keeps its offset within 16 bytes.
template <class RowAt> DEVICE void stage_rows(u8* slab, const RowShape& shape, int count, RowAt row_at) {
    if (shape.pitch == 0) return;
    int lanes = 1 << shape.lane_bits;
    for (int item = thread_id() >> shape.lane_bits; item < count; item += THREADS >> shape.lane_bits) {
        const u8* row = row_at(item);
        int skew = (int)(u64)row & 15;
        for (int at = 16 * (thread_id() & (lanes - 1)); at < skew + shape.bytes; at += 16 * lanes) {
            copy16(slab + item * shape.pitch + at, row - skew + at);
        }
    }
    commit_copies();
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

// Multiplies staged rows by `input_of(i)`, and leaves row i's products in `results[i * COUNT]` onwards.
template <int COUNT, class RowAt, class InputOf>
DEVICE void multiply_rows(float* results, const u8* slab, const RowShape& shape, int count, RowAt row_at, InputOf input_of) {
    int lanes = 1 << shape.lane_bits, lane = thread_id() & (lanes - 1);
    for (int first = 32 * warp_id() >> shape.lane_bits; first < count; first += THREADS >> shape.lane_bits) {
        int wanted = first + (lane_id() >> shape.lane_bits), item = min(wanted, count - 1);
        const u8* row = row_at(item);
        Activations input = input_of(item);
        float sums[COUNT] = {};
        with_format(shape.format, [&](auto known) {
            constexpr int FORMAT = decltype(known)::value;
            if (is_plain(FORMAT) && shape.pitch == 0) multiply_row<FORMAT>(sums, row, shape, input);
            else multiply_row<FORMAT>(sums, slab + item * shape.pitch + ((int)(u64)row & 15), shape, input);
        });
        UNROLL for (int token = 0; token < COUNT; token++) {
            float sum = warp_sum(sums[token], lanes);
            if (lane == 0 && wanted < count) results[item * COUNT + token] = sum;
        }
    }
}

// Hands out shared memory in the order in which the launcher added it up.
struct SharedCursor {
    u8* next = shared_memory();

    DEVICE u8* take(int bytes) {
        u8* taken = next;
        next += (bytes + 15) & ~15;
        return taken;
    }
};
