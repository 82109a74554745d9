// The element-wise passes over a prompt's rows, between its matmuls.

#include "common/common.cuh"
#include "common/deliver.cuh"
#include "common/epilogue.cuh"
#include "common/quantize.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

constexpr int THREADS = 256;

// Adds up the parts of one row's result, and stores it or adds it to each residual stream.
DEVICE void deliver_row(const Combine& combine, int row) {
    const Epilogue& epilogue = combine.epilogue;
    float shared_weight = shared_weight_of(combine, row);
    if (epilogue.width % 4) {
        for (int at = thread_id(); at < epilogue.streams * epilogue.width; at += THREADS) {
            int column = at % epilogue.width;
            float sum = combine.shared.data ? load(combine.shared, row, column) * shared_weight : 0.0f;
            for (int part = row * combine.part_count; part < (row + 1) * combine.part_count; part++) {
                sum = fmaf(load(combine.parts, part, column), combine.part_weights ? combine.part_weights[part] : 1.0f,
                           sum);
            }
            deliver(epilogue, row, at / epilogue.width, column, sum);
        }
        return;
    }
    for (int column = 4 * thread_id(); column < epilogue.width; column += 4 * THREADS) {
        float4 sum = result_of<true>(combine, row, column, shared_weight);
        for (int first = 0; first < epilogue.streams; first += 4) {
            float4 before[4];
            UNROLL for (int i = 0; i < 4; i++) {
                bool read = epilogue.adds && first + i < epilogue.streams;
                before[i] = read ? load4(epilogue.rows, row, (first + i) * epilogue.width + column) : splat(0.0f);
            }
            UNROLL for (int i = 0; i < 4; i++) {
                if (first + i >= epilogue.streams) break;
                store4(epilogue.rows, row, (first + i) * epilogue.width + column,
                       add_scaled(before[i], sum, stream_weight(epilogue, row, first + i)));
            }
        }
    }
}

// Writes the next matmul's input. Without a norm a row has no bound, so a power of two brings it into f16's range.
DEVICE void stage_row(const Prologue& prologue, int row) {
    int width = prologue.source.width / prologue.streams;
    const float* weight = prologue.norm.weight;
    for (int first = 0; first < prologue.source.width; first += width) {
        float squares = 0.0f, largest = 0.0f;
        UNROLL_BY(3) for (int column = first + 4 * thread_id(); column < first + width; column += 4 * THREADS) {
            float4 x = load4(prologue.source, row, column);
            squares = dot(x, x, squares), largest = fmaxf(largest, largest_magnitude(x));
        }
        float factor = 1.0f, fit = 1.0f;
        if (weight) {
            factor = inverse_rms(block_sum(squares), width, prologue.norm.epsilon);
        } else {
            int exponent = max((int)(__float_as_uint(block_max(largest)) >> 23), 32);
            fit = __uint_as_float((u32)(254 + 10 - exponent) << 23);
            if (thread_id() == 0) prologue.row_scales[row] = 1.0f / fit;
        }
        UNROLL_BY(3) for (int of_warp = 128 * warp_id(); of_warp < width; of_warp += 4 * THREADS) {
            int own = of_warp + 4 * lane_id(), column = first + min(own, width - 4);
            float4 x = load4(prologue.source, row, column);
            if (weight) x = times(times(x, factor), load4(weight, column));
            stage_values(prologue, row, column, own < width, x, fit);
        }
    }
}

struct Kernels {
    static constexpr LaunchBounds row_epilogue_bounds = {THREADS, 4};

    // Delivers one operation's result and stages the next one's input while the row is still in the cache. Grid: rows.
    DEVICE static void row_epilogue(const RowEpilogueArgs& args) {
        begin_kernel();
        if (args.earlier.parts.data) deliver_row(args.earlier, blockIdx.x);
        if (args.combine.parts.data) deliver_row(args.combine, blockIdx.x);
        __syncthreads();
        if (args.prologue.source.data) stage_row(args.prologue, blockIdx.x);
    }

    static constexpr LaunchBounds quantize_bounds = {THREADS, 4};

    // Makes records of rows as they are. Grid: sixteens of the values of all rows, a thread each.
    DEVICE static void quantize(const QuantizeArgs& args) {
        begin_kernel();
        u32 own = blockIdx.x * THREADS + thread_id(), sixteen = min(own, args.sixteens - 1),
            in_a_row = args.source.width / 16;
        u64 index = 16ull * sixteen;
        float4 x[4];
        UNROLL for (int i = 0; i < 4; i += 2) {
            if (args.source.half) {
                uint4 eight = ((const uint4*)args.source.data)[index / 8 + i / 2];
                x[i] = from_halves(make_uint2(eight.x, eight.y)), x[i + 1] = from_halves(make_uint2(eight.z, eight.w));
            } else {
                UNROLL for (int j = i; j < i + 2; j++) x[j] = ((const float4*)args.source.data)[index / 4 + j];
            }
        }
        u32 row = sixteen / in_a_row, column = 16 * (sixteen - row * in_a_row);
        Record& record = record_of(args.records, row, column);
        if (args.whole) store_codes<4, true>(record, column, own == sixteen, x, true);
        else store_codes(record, column, own == sixteen, x, args.shuffled);
    }

    static constexpr LaunchBounds activate_bounds = {THREADS, 4};

    // The activation of the unfused path through a feed-forward block. Grid: rows.
    DEVICE static void activate(const ActivateArgs& args) {
        begin_kernel();
        for (int column = 4 * thread_id(); column < args.hidden.width; column += 4 * THREADS) {
            float4 gate = each(load4(args.gate, blockIdx.x, column), [](float x) { return silu(x); });
            float4 hidden = times(times(gate, load4(args.up, blockIdx.x, column)), args.scale);
            if (args.ordered) store4_ordered(args.hidden, blockIdx.x, column, hidden);
            else store4(args.hidden, blockIdx.x, column, hidden);
        }
    }

    static constexpr LaunchBounds mix_activate_bounds = {THREADS, 4};

    // Between a hyper-connection's two matmuls. Grid: fours of the hidden values of all rows, a thread each.
    DEVICE static void mix_activate(const MixActivateArgs& args) {
        begin_kernel();
        u32 index = blockIdx.x * THREADS + thread_id(), quads = args.hidden.width / 4;
        int row = index / quads, quad = index % quads;
        if (row >= args.tokens) return;
        float4 sum = splat(0.0f);
        UNROLL_BY(4)
        for (int split = 0; split < args.splits; split++) {
            sum = add_scaled(sum, load4(args.down, row * args.splits + split, 4 * quad), 1.0f);
        }
        for (int stream = quad; args.inject_weights && stream < args.count; stream += quads) {
            float logit = 0.0f;
            UNROLL_BY(4)
            for (int split = 0; split < args.splits; split++) {
                logit += load(args.inject, row * args.splits + split, stream);
            }
            args.inject_weights[row * args.count + stream] = 2.0f * sigmoid(logit / args.count);
        }
        store4(args.hidden, row, 4 * quad, each(times(sum, 1.0f / args.count), [](float x) { return silu(x); }));
    }

    static constexpr LaunchBounds mix_streams_bounds = {THREADS, 4};

    // After a hyper-connection's second matmul, where that does not weigh the streams itself. Grid: rows.
    DEVICE static void mix_streams(const MixStreamsArgs& args) {
        begin_kernel();
        int row = blockIdx.x, width = args.output.width, count = args.normed.width / width;
        for (int column = 4 * thread_id(); column < width; column += 4 * THREADS) {
            float4 sum = splat(0.0f);
            UNROLL_BY(4) for (int at = column; at < args.normed.width; at += width) {
                float4 share = each(load4(args.up, row, at), [](float x) { return sigmoid(x); });
                sum = add_scaled(sum, times(share, load4(args.normed, row, at)), 1.0f / count);
            }
            store4(args.output, row, column, sum);
        }
    }
};
