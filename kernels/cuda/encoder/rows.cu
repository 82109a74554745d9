// The passes over rows between a vision encoder's matmuls, and over the weights before one.

#include "common/common.cuh"
#include "common/rows.cuh"
#include "encoder/patches.cuh"
#include "generated/arguments.cuh"

// The normal distribution's share below x, within 1e-7: formula 26.2.17 of Abramowitz and Stegun's handbook.
DEVICE float normal_share(float x) {
    float t = fast_inverse(fmaf(0.2316419f, fabsf(x), 1.0f));
    float series =
        t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * fmaf(t, 1.330274429f, -1.821255978f))));
    float tail = 0.39894228f * fast_exp(-0.5f * x * x) * series;
    return x < 0.0f ? tail : 1.0f - tail;
}

// WIDTH: the encoder's.
template <int WIDTH> struct Kernels {
    static constexpr int TURNS = divide_up(WIDTH, 128);

    static constexpr LaunchBounds normalise_levels_bounds = {96, 4};

    // Grid: patches; a warp for each colour.
    DEVICE static void normalise_levels(const LevelsArgs& args) {
        begin_kernel();
        u64 first = (3ull * blockIdx.x + warp_id()) * args.pixels;
        float mean = args.means[warp_id()], factor = args.factors[warp_id()];
        for (int pixel = lane_id(); pixel < args.pixels; pixel += 32) {
            args.halves[first + pixel] = to_finite_half((args.levels[first + pixel] - mean) * factor);
        }
    }

    // A patch's sample of the table of positions.
    DEVICE static float4 sample(const PatchNormArgs& args, int patch, int column) {
        float y = (float)(place_of(args.grid, patch, 0) * (args.side - 1)) / (2 * args.grid.rows - 1);
        float x = (float)(place_of(args.grid, patch, 1) * (args.side - 1)) / (2 * args.grid.columns - 1);
        float4 sum = splat(0.0f);
        UNROLL for (int corner = 0; corner < 4; corner++) {
            int row = min((int)y + corner / 2, args.side - 1), across = min((int)x + corner % 2, args.side - 1);
            float weight = fabsf(y - (int)y - (1 - corner / 2)) * fabsf(x - (int)x - (1 - corner % 2));
            sum = add_scaled(sum, load4(args.positions, (row * args.side + across) * WIDTH + column), weight);
        }
        return sum;
    }

    static constexpr LaunchBounds add_and_norm_patches_bounds = {128, 4};

    // Adds a matmul's results and its bias to the residual, and norms that for the next matmul.
    // Grid: groups of four patches, a warp each.
    DEVICE static void add_and_norm_patches(const PatchNormArgs& args) {
        begin_kernel();
        int patch = 4 * blockIdx.x + warp_id();
        auto for_own = [&](auto work) {
            UNROLL for (int turn = 0; turn < TURNS; turn++) {
                int column = 128 * turn + 4 * lane_id();
                if (column < WIDTH) work(turn, column);
            }
        };
        float* residual = args.residual + (u64)patch * WIDTH;
        if (args.positions) {
            NO_UNROLL for (int column = 4 * lane_id(); column < WIDTH; column += 128) {
                *(float4*)(residual + column) = sample(args, patch, column);
            }
        }
        float4 x[TURNS];
        float sum = 0.0f, squares = 0.0f;
        for_own([&](int turn, int column) {
            x[turn] = add_scaled(load4(residual, column), load4(args.results + (u64)patch * WIDTH, column), 1.0f);
            x[turn] = add_scaled(x[turn], load4(args.bias, column), 1.0f);
            sum = dot(x[turn], splat(1.0f), sum);
        });
        float mean = warp_sum(sum) / WIDTH;
        for_own([&](int turn, int column) {
            *(float4*)(residual + column) = x[turn];
            x[turn] = add_scaled(x[turn], splat(mean), -1.0f);
            squares = dot(x[turn], x[turn], squares);
        });
        float factor = inverse_rms(warp_sum(squares), WIDTH, args.norm.epsilon);
        for_own([&](int turn, int column) {
            float4 scaled = times(x[turn], load4(args.norm.weight, column));
            *(uint2*)(args.normed + (u64)patch * WIDTH + column) =
                to_finite_halves(add_scaled(load4(args.norm_bias, column), scaled, factor));
        });
    }

    static constexpr LaunchBounds add_bias_bounds = {256, 4};

    // In place, with any GELU after it. Grid: rows.
    DEVICE static void add_bias(const BiasArgs& args) {
        begin_kernel();
        UNROLL_BY(2) for (int column = 4 * thread_id(); column < args.rows.width; column += 1024) {
            float4 x = add_scaled(load4(args.rows, blockIdx.x, column), load4(args.bias, column), 1.0f);
            if (args.tanh_gelu)
                x = each(x, [](float x) { return x * sigmoid(x * fmaf(x * x, 0.07135482f, 1.5957692f)); });
            if (args.exact_gelu) x = each(x, [](float x) { return x * normal_share(x); });
            store4(args.rows, blockIdx.x, column, x);
        }
    }

    static constexpr LaunchBounds unpack_weights_bounds = {256, 4};

    // A thread takes four runs of eight values, whose loads are in flight together. Grid: runs of 8,192 values.
    DEVICE static void unpack_weights(const PackedArgs& args) {
        start_next_kernel();
        const u8 *lower = args.planes + args.values, *exponents = lower + args.values / 4;
        uint2 highs[4];
        u32 lows[4], fields[4], first = 1024 * blockIdx.x + thread_id(), runs = args.values / 8;
        UNROLL for (int i = 0; i < 4; i++) {
            u32 run = min(first + 256 * i, runs - 1);
            highs[i] = ((const uint2*)args.planes)[run], lows[i] = ((const u16*)lower)[run],
            fields[i] = exponents[run / 4];
        }
        // The planes arrived before the stage began, but the last matmul may still read the halves.
        await_inputs();
        UNROLL for (int i = 0; i < 4; i++) {
            float scale = 4096.0f * __uint_as_float(fields[i] << 23);
            u32 pairs[4];
            UNROLL for (int pair = 0; pair < 4; pair++) {
                u32 high = pick_bytes(pair < 2 ? highs[i].x : highs[i].y, 0, pair % 2 ? 0x4342 : 0x4140);
                u32 low = lows[i] >> 4 * pair;
                u32 bits = (high & 0x800080) << 8 | (high & 0x7F007F) << 5 | (low & 3) << 3 | (low & 12) << 17;
                pairs[pair] = to_halves(scale * from_half(bits), scale * from_half(bits >> 16));
            }
            if (first + 256 * i < runs)
                ((uint4*)args.halves)[first + 256 * i] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
        }
    }
};
