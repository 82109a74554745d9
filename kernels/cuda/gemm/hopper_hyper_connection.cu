// A hyper-connection's second matmul for a prompt on Hopper, which weighs the four streams with its results.
//
// The sums are short, so weighing takes as long as multiplying. Each of two warpgroups keeps the hidden values of 64
// tokens in registers, and one warp copies weights through a ring so long that one of them can weigh while the other
// multiplies. Four bands in a row are the same outputs of the four streams.

#include "common/common.cuh"
#include "common/rows.cuh"
#include "generated/arguments.cuh"
#include "platform/hopper.cuh"

constexpr int TEAM = 128, TOKENS = 128, BANDS = 8, STAGES = 12, BAND_BYTES = 16 * 128;
constexpr int OUTPUTS = 4 * BANDS;  // of a tile

struct Ring {
    u8 weights[STAGES][BANDS * BAND_BYTES];
    Barrier landed[STAGES], released[STAGES];
};

typedef float Sums[2 * BANDS][4];

DEVICE u32 tiles_across(const MixBandsArgs& args) { return args.bands / BANDS; }

DEVICE void store8(const Rows& rows, int row, int column, float4 first, float4 second) {
    uint2 low = to_finite_halves(first), high = to_finite_halves(second);
    if (rows.half) *(uint4*)((u16*)rows.data + index_of(rows, row, column)) = make_uint4(low.x, low.y, high.x, high.y);
    else store4(rows, row, column, first), store4(rows, row, column + 4, second);
}

// STEPS: the number of hidden values divided by 64, rounded up.
// ROUNDS: sums are rounded to f16 before their sigmoid.
// SHARED_BYTES: the dynamic shared memory that the launcher asks for.
template <int STEPS, bool ROUNDS, int SHARED_BYTES> struct Kernels {
    typedef u32 Hidden[STEPS][4][4];

    DEVICE static void copy_tiles(Ring& ring, const MixBandsArgs& args, Share tiles) {
        NO_UNROLL for (u32 step = 0; step < tiles.count * STEPS; step++) {
            int stage = step % STAGES, band = (tiles.first + step / STEPS) % tiles_across(args) * BANDS;
            if (step >= STAGES) ring.released[stage].await(step / STAGES - 1);
            const u8* from = args.weights + (step % STEPS * args.bands + band) * BAND_BYTES;
            if (lane_id() == 0)
                ring.landed[stage].arrive_after_bulk_copy(ring.weights[stage], from, BANDS * BAND_BYTES);
        }
    }

    // A lane has two tokens, eight apart, and eight adjacent outputs, four from each run of bands. The last token
    // stands in for any beyond it.
    struct Lane {
        int first_token, column;
        const u16* streams[2];

        DEVICE Lane(const MixBandsArgs& args, u32 tile) {
            first_token = tile / tiles_across(args) * TOKENS + 16 * warp_id() + lane_id() / 4;
            column = tile % tiles_across(args) * OUTPUTS + lane_id() % 4 * 8;
            UNROLL for (int second = 0; second < 2; second++) {
                streams[second] = args.streams + 4ull * token(args, second) * args.output.width;
            }
        }

        DEVICE int token(const MixBandsArgs& args, int second) const {
            return min(first_token + 8 * second, args.tokens - 1);
        }

        // Eight adjacent values of every 32, as hopper_unpack.cu expects.
        DEVICE void load_hidden(Hidden& hidden, const MixBandsArgs& args) const {
            UNROLL for (int i = 0; i < 4 * STEPS; i++) {
                int group = i / 2, second = i % 2;
                const u16* from = (const u16*)args.hidden.data +
                                  index_of(args.hidden, token(args, second), 32 * group + lane_id() % 4 * 8);
                uint4 pairs = 32 * group < args.hidden.width ? *(const uint4*)from : make_uint4(0, 0, 0, 0);
                u32 *low = hidden[group / 2][group % 2 * 2] + second,
                    *high = hidden[group / 2][group % 2 * 2 + 1] + second;
                low[0] = pairs.x, low[2] = pairs.y, high[0] = pairs.z, high[2] = pairs.w;
            }
        }

        DEVICE void prefetch_next_streams(const MixBandsArgs& args) const {
            u32 at = lane_id() % 4 * args.output.width + (column / OUTPUTS + 1) * OUTPUTS;
            UNROLL for (int second = 0; second < 2; second++) prefetch(streams[second] + at);
        }

        DEVICE void load_streams(uint4 (&values)[2][4], const MixBandsArgs& args) const {
            UNROLL for (int i = 0; i < 8; i++) {
                values[i / 4][i % 4] = *(const uint4*)(streams[i / 4] + (u32)(i % 4 * args.output.width + column));
            }
        }

        DEVICE void store_means(const MixBandsArgs& args, const Sums& sums, const uint4 (&values)[2][4]) const {
            UNROLL for (int second = 0; second < 2; second++) {
                float4 means[2] = {};
                UNROLL for (int band = 0; band < BANDS; band++) {
                    const float *low = sums[2 * band] + 2 * second, *high = sums[2 * band + 1] + 2 * second;
                    uint4 eight = values[second][band % 4];
                    float4 logits = make_float4(low[0], low[1], high[0], high[1]), &sum = means[band / 4];
                    float4 x = from_halves(band < 4 ? make_uint2(eight.x, eight.y) : make_uint2(eight.z, eight.w));
                    float4 share = each(ROUNDS ? from_halves(to_finite_halves(logits)) : logits,
                                        [](float logit) { return sigmoid(logit); });
                    sum = make_float4(fmaf(share.x, x.x, sum.x), fmaf(share.y, x.y, sum.y), fmaf(share.z, x.z, sum.z),
                                      fmaf(share.w, x.w, sum.w));
                }
                int row = first_token + 8 * second;
                if (row < args.tokens) store8(args.output, row, column, times(means[0], 0.25f), times(means[1], 0.25f));
            }
        }
    };

    // Multiplies the block's tile number `index`.
    DEVICE static void multiply_tile(Sums& sums, Ring& ring, const Hidden& hidden, u32 index) {
        UNROLL for (int i = 0; i < STEPS; i++) {
            u32 step = index * STEPS + i;
            ring.landed[step % STAGES].await(step / STAGES);
            start_matmuls<16 * BANDS>(sums, hidden[i],
                                      Operand<16 * BANDS>((const u16*)ring.weights[step % STAGES]).run(0));
            if (i == 0) continue;
            await_earlier_matmuls();
            ring.released[(step - 1) % STAGES].arrive_as_warp();
        }
        await_matmuls(sums);
        ring.released[(index * STEPS + STEPS - 1) % STAGES].arrive_as_warp();
    }

    DEVICE static void mix_tiles(Ring& ring, const MixBandsArgs& args, Share tiles) {
        NO_UNROLL for (int index = 0; index < tiles.count;) {
            Lane lane(args, tiles.first + index);
            Hidden hidden;
            lane.load_hidden(hidden, args);
            int end = min(tiles.count, index + (int)tiles_across(args) - lane.column / OUTPUTS);
            NO_UNROLL for (; index < end; index++, lane.column += OUTPUTS) {
                uint4 streams[2][4];
                lane.load_streams(streams, args);
                if (index + 1 < end) lane.prefetch_next_streams(args);
                Sums sums = {};
                multiply_tile(sums, ring, hidden, index);
                lane.store_means(args, sums, streams);
            }
        }
    }

    static constexpr LaunchBounds mix_bands_bounds = {3 * TEAM, 1};

    // Grid: at most a block for each SM. Each has a run of the tiles, in which the outputs change fastest.
    DEVICE static void mix_bands(const MixBandsArgs& args) {
        Ring& ring = *(Ring*)operand_memory();
        static_assert(sizeof(Ring) + 1024 <= SHARED_BYTES, "the launcher adds up the same parts");
        if (thread_id() < STAGES) {
            ring.landed[thread_id()].expect(1);
            ring.released[thread_id()].expect(2 * TEAM / 32);
            publish_to_matrix_units();
        }
        __syncthreads();
        Share tiles(divide_up(args.tokens, TOKENS) * tiles_across(args), blockIdx.x, gridDim.x);
        begin_kernel();
        int warp = shuffle(warp_id(), 0);
        if (warp < 8) {
            raise_registers<232>();
            mix_tiles(ring, args, tiles);
        } else {
            lower_registers<40>();
            if (warp == 8) copy_tiles(ring, args, tiles);
        }
    }
};
