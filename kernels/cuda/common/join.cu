// Pairs a token's normed embedding with each normed stream of the token before it. Grid: rows; streams.

#include "common/common.cuh"
#include "common/history.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"

struct Kernels {
    static constexpr LaunchBounds join_bounds = {256, 4};

    DEVICE static void join(const JoinArgs& args) {
        begin_kernel();
        int row = blockIdx.x, width = args.embedding.width, first = blockIdx.y * width,
            pair = row * gridDim.y + blockIdx.y;
        StepRow step = args.steps[row];
        float embedding_squares = 0.0f, squares = 0.0f;
        for (int column = 4 * thread_id(); column < width; column += 1024) {
            float4 embedding = load4(args.embedding, row, column),
                   before = recall(args.history, step, row, 1, first + column);
            embedding_squares = dot(embedding, embedding, embedding_squares), squares = dot(before, before, squares);
        }
        float embedding_factor = inverse_rms(block_sum(embedding_squares), width, args.embedding_norm.epsilon);
        float factor = inverse_rms(block_sum(squares), width, args.norm.epsilon);
        for (int column = 4 * thread_id(); column < width; column += 1024) {
            float4 embedding = load4(args.embedding, row, column),
                   before = recall(args.history, step, row, 1, first + column);
            store4(args.pairs, pair, column,
                   times(times(embedding, embedding_factor), load4(args.embedding_norm.weight, column)));
            store4(args.pairs, pair, width + column,
                   times(times(before, factor), load4(args.norm.weight, first + column)));
        }
    }
};
