// A small router without a launch of its own. Each block of the product that last adds to its input multiplies the values
// that it has made, and the kernels that rank experts add up these parts. All have 512 threads.
// Constants: ROUTER_PARTS, the product's blocks, or 0 if the logits are whole; PARTED_EXPERTS, a multiple of 32.
// Parts are [PARTED_EXPERTS + 1, ROUTER_PARTS], and the last row has the input's squares.

// For a block that makes up to 32 values. Sixteen lanes share an expert.
struct RouterShare {
    float weights[PARTED_EXPERTS / 32 + 1][2];  // an array cannot be empty

    DEVICE RouterShare(const RouterParts& router, int first_column, int columns) {
        UNROLL for (int i = 0; i < PARTED_EXPERTS / 16; i++) {
            int expert = min(i / 2 * 32 + thread_id() / 16, router.experts - 1), column = first_column + min(column_of(i % 2), columns - 1);
            weights[i / 2][i % 2] = router.weights[expert * router.columns + column] * (router.norm.weight ? router.norm.weight[column] : 1.0f);
        }
    }

    DEVICE static int column_of(int second) { return thread_id() % 16 + 16 * second; }

    DEVICE void write(const RouterParts& router, int part, const float* values, int columns) const {
        float x[2];
        UNROLL for (int second = 0; second < 2; second++) x[second] = column_of(second) < columns ? values[column_of(second)] : 0.0f;
        UNROLL for (int i = 0; i <= PARTED_EXPERTS / 32; i++) {
            const float* factors = i < PARTED_EXPERTS / 32 ? weights[i] : x;
            float sum = warp_sum(fmaf(factors[1], x[1], factors[0] * x[0]), 16);
            int row = 32 * i + thread_id() / 16;
            if (thread_id() % 16 == 0 && row <= PARTED_EXPERTS) router.parts[row * ROUTER_PARTS + part] = sum;
        }
    }
};

// The logit of this thread's expert, in two steps so that other work can go on while it is fetched.
// It reads past the first-level cache, for kernels that have awaited nothing.
struct Logit {
    static constexpr int ROWS = PARTED_EXPERTS / 16 + 1, TURNS = ROUTER_PARTS ? divide_up(ROUTER_PARTS, 32) : 1;
    float fetched[ROWS][TURNS];

    // Whole logits are `[rows, experts]`.
    DEVICE Logit(const RouterParts& router, const float* logits, int row, int experts) {
        if (!ROUTER_PARTS) fetched[0][0] = ((const volatile float*)logits)[row * experts + min(thread_id(), experts - 1)];
        UNROLL for (int i = 0; i < (ROUTER_PARTS ? ROWS * TURNS : 0); i++) {
            int own = min(i / TURNS * 16 + warp_id(), PARTED_EXPERTS), part = i % TURNS * 32 + lane_id();
            fetched[i / TURNS][i % TURNS] = part < ROUTER_PARTS ? ((const volatile float*)router.parts)[own * ROUTER_PARTS + part] : 0.0f;
        }
    }

    // For the whole block.
    DEVICE float value(const RouterParts& router) const {
        if (!ROUTER_PARTS) return fetched[0][0];
        __shared__ float sums[PARTED_EXPERTS + 1];
        float sum[ROWS] = {};
        UNROLL for (int row = 0; row < ROWS; row++) {
            UNROLL for (float part : fetched[row]) sum[row] += part;
            sum[row] = warp_sum(sum[row]);
            if (lane_id() == 0 && row < ROWS - 1) sums[16 * row + warp_id()] = sum[row];
        }
        float factor = router.norm.weight ? inverse_rms(sum[ROWS - 1], router.columns, router.norm.epsilon) : 1.0f;
        __syncthreads();
        return sums[min(thread_id(), router.experts - 1)] * factor;
    }
};
