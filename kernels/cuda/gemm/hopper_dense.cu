// A dense GEMM with weights that hopper_unpack.cu has left in f16, on Hopper's `wgmma`.
//
// Resident blocks take tiles of 128 tokens and up to 16 bands, through a ring of steps in shared memory. Two warpgroups
// multiply 64 tokens each. Of the third, two warps copy tokens, one weights, and one hands what has landed to the
// matrix units. A narrow tile's step lasts only as long as about a hundred of one warp's instructions, so their loops
// are kept short.
//
// The L2 cache does not bound this kernel, so sharing the weights' copies between two blocks gains nothing.

#include "attention/kv_cache.cuh"
#include "attention/pages.cuh"
#include "common/common.cuh"
#include "common/rows.cuh"
#include "gemm/hopper_heads.cuh"
#include "generated/arguments.cuh"
#include "platform/hopper.cuh"

constexpr int TEAM = 128, THREADS = 3 * TEAM, COPIERS = 64;
constexpr int TOKENS = 128, MOST_BANDS = 16, STEP = 64, MOST_STAGES = 8;
constexpr int ROW_BYTES = 2 * STEP, BAND_BYTES = 16 * ROW_BYTES;

// So many tiles of tokens stay in the L2 cache while all the weights pass.
constexpr int RUN = 16;

// PARTS: the bands in a row that make the same outputs: 1, or 2 for a gate and an up matrix.
// HEAD_BANDS: the bands of a head, if the first three matmuls are queries, keys and values that this kernel appends to
// the KV cache; else 0. TURNED_BANDS, NEIGHBOURS: the bands of a head that the rope turns, and whether it pairs
// adjacent values. SHARED_BYTES: the dynamic shared memory that the launcher asks for.
template <int PARTS, int HEAD_BANDS, int TURNED_BANDS, bool NEIGHBOURS, int SHARED_BYTES> struct Kernels {
    // A stage holds a step's tokens, then its weights.
    struct Ring {
        u8 stages[SHARED_BYTES - 2048];
        Barrier landed[MOST_STAGES], ready[MOST_STAGES], released[MOST_STAGES];
    };

    // A place in the ring. The steps of narrow tiles are short, so more of them must be on their way.
    struct Cursor {
        u32 stage_bytes, stages, stage = 0, lap = 0;

        DEVICE explicit Cursor(const BandsArgs& args) {
            stage_bytes = TOKENS * ROW_BYTES + args.tile_bands * BAND_BYTES;
            stages = min((u32)MOST_STAGES, (u32)sizeof(Ring::stages) / stage_bytes);
        }

        DEVICE u8* tokens(Ring& ring) const { return ring.stages + stage * stage_bytes; }
        DEVICE u8* weights(Ring& ring) const { return tokens(ring) + TOKENS * ROW_BYTES; }
        DEVICE void advance() {
            if (++stage == stages) stage = 0, lap++;
        }
    };

    struct Tile {
        int first_token, first_band, bands, split;
    };

    template <class Visit> DEVICE static void for_each_tile(const BandsArgs& args, Visit visit) {
        u32 token_tiles = divide_up(args.tokens, TOKENS), band_tiles = divide_up(args.bands, args.tile_bands);
        u32 across = band_tiles * args.splits;
        NO_UNROLL for (u32 index = blockIdx.x; index < token_tiles * across; index += gridDim.x) {
            u32 first = index / (RUN * across) * RUN, run = min((u32)RUN, token_tiles - first),
                within = index - first * across;
            int first_band = within / run % band_tiles * args.tile_bands;
            visit(Tile{(int)(first + within % run) * TOKENS, first_band, min(args.tile_bands, args.bands - first_band),
                       (int)(within / run / band_tiles)});
        }
    }

    DEVICE static int steps_of(const BandsArgs& args) { return args.terms * divide_up(args.columns, STEP); }

    // What the ring holds beyond the last token or band only makes results that are dropped.
    DEVICE static void copy_tokens(Ring& ring, const BandsArgs& args) {
        Cursor at(args);
        int column = thread_id() % 8 * 8, own = thread_id() % COPIERS / 8;
        u32 own_place = 2 * operand_place<TOKENS>(own, column), row_bytes = 2 * args.input.width;
        for_each_tile(args, [&](Tile tile) {
            int first = tile.first_token + own, tokens = min(args.tokens - first, TOKENS);
            NO_UNROLL for (int term = 0; term < args.terms; term++) {
                const u8* from =
                    args.input.data +
                    2 * index_of(args.input, first, (tile.split + term % 2 * args.splits) * args.columns + column);
                NO_UNROLL for (int left = args.columns; left > 0; left -= STEP, from += ROW_BYTES, at.advance()) {
                    if (at.lap) ring.released[at.stage].await(at.lap - 1);
                    u8* to = at.tokens(ring) + own_place;
                    if (column < left && tokens > TOKENS - 8) {
                        UNROLL for (int token = 0; token < TOKENS; token += 8) {
                            copy16_if(true, to + token * ROW_BYTES, from, token, row_bytes);
                        }
                    } else {
                        NO_UNROLL for (int token = 0; token < tokens; token += 8) {
                            copy16(to + token * ROW_BYTES,
                                   column < left ? from + (u64)token * row_bytes : args.input.data, column < left);
                        }
                    }
                    ring.landed[at.stage].arrive_after_copies();
                }
            }
        });
    }

    DEVICE static void copy_weights(Ring& ring, const BandsArgs& args) {
        Cursor at(args);
        u32 steps = divide_up(args.columns, STEP), step_bytes = args.bands * BAND_BYTES;
        for_each_tile(args, [&](Tile tile) {
            NO_UNROLL for (int term = 0; term < args.terms; term++) {
                const u8* from = args.weights + (u64)((tile.split + term / 2 * args.splits) * steps) * step_bytes +
                                 tile.first_band * BAND_BYTES;
                NO_UNROLL for (u32 left = steps; left; left--, from += step_bytes, at.advance()) {
                    if (at.lap) ring.released[at.stage].await(at.lap - 1);
                    if (lane_id() == 0) {
                        ring.landed[at.stage].arrive_after_bulk_copy(at.weights(ring), from, tile.bands * BAND_BYTES);
                    }
                }
            }
        });
    }

    // Hands each step that has landed to the matrix units. In a warp that multiplies, the fence would also wait for its
    // own loads and stores.
    DEVICE static void publish_tiles(Ring& ring, const BandsArgs& args) {
        Cursor at(args);
        for_each_tile(args, [&](Tile) {
            NO_UNROLL for (int left = steps_of(args); left; left--, at.advance()) {
                ring.landed[at.stage].await(at.lap);
                publish_to_matrix_units();
                ring.ready[at.stage].arrive_as_warp();
            }
        });
    }

    typedef float Sums[2 * MOST_BANDS][4];

    template <int BANDS> DEVICE static void multiply_steps(Sums& sums, Ring& ring, Cursor& at, int count, int team) {
        u32 earlier = 0;
        NO_UNROLL for (int step = 0; step < count; step++, earlier = at.stage, at.advance()) {
            ring.ready[at.stage].await(at.lap);
            start_shared_matmuls<16 * BANDS>(sums, at.tokens(ring) + team * 64 * ROW_BYTES, at.weights(ring));
            await_earlier_matmuls();
            if (step) ring.released[earlier].arrive_as_warp();
        }
        await_matmuls(sums);
        ring.released[earlier].arrive_as_warp();
    }

    // A lane has two tokens, and four adjacent results of each band.
    DEVICE static int token_of(const Tile& tile, int second) {
        return tile.first_token + 16 * warp_id() + lane_id() / 4 + 8 * second;
    }
    DEVICE static int column_of(int band) { return band / PARTS * 16 + lane_id() % 4 * 4; }

    DEVICE static float4 quad_of(const Sums& sums, int band, int second) {
        const float *low = sums[2 * band] + 2 * second, *high = sums[2 * band + 1] + 2 * second;
        return make_float4(low[0], low[1], high[0], high[1]);
    }

    DEVICE static float4 rounded_if(bool rounds, float4 sums) {
        return rounds ? from_halves(to_finite_halves(sums)) : sums;
    }

    // What a tile's results need besides the sums. It is fetched before they are made.
    struct Factors {
        float scales[2];
        int positions[2], pages[2];

        DEVICE Factors(const BandsArgs& args, const Tile& tile, const StepRow& first) {
            UNROLL for (int second = 0; second < 2; second++) {
                int token = min(token_of(tile, second), args.tokens - 1);
                scales[second] = args.input_scale * (args.row_scales ? args.row_scales[token] : 1.0f);
                if (HEAD_BANDS) {
                    positions[second] = first.position + token,
                    pages[second] = page_of(args.append.cache.pages, first.sequence, positions[second]);
                }
            }
        }
    };

    DEVICE static void store_plain(const BandsMatmul& matmul, int row, int column, float4 values) {
        const Rows& output = matmul.output;
        // A matmul saturates before it is scaled, as on every back end.
        float largest = 65504.0f * fabsf(matmul.scale);
        if (output.half) values = each(values, [&](float value) { return saturate(value, largest); });
        if (output.width % 4 == 0) return store4(output, row, column, values);
        NO_UNROLL for (int end = min(column + 4, output.width); column < end; column++) {
            store(output, row, column, values.x);
            values = make_float4(values.y, values.z, values.w, 0.0f);
        }
    }

    // The usual tile lies within one matmul in f32, and needs no choice for each band.
    DEVICE static bool store_usual(const BandsMatmul& matmul, const BandsArgs& args, const Tile& tile,
                                   const Factors& factors, const Sums& sums) {
        if (matmul.output.half || matmul.output.width % 16 || tile.first_band + tile.bands > matmul.end_band) {
            return false;
        }
        UNROLL for (int second = 0; second < 2; second++) {
            int token = token_of(tile, second), bands = token < args.tokens ? tile.bands : 0;
            float* to = (float*)matmul.output.data + index_of(matmul.output, token * args.splits + tile.split,
                                                              column_of(tile.first_band - matmul.first_band));
            float scale = factors.scales[second] * matmul.scale;
            UNROLL for (int band = 0; band < MOST_BANDS; band++) {
                if (band < bands) *(float4*)(to + 16 * band) = times(quad_of(sums, band, second), scale);
            }
        }
        return true;
    }

    // Gives a bit for each of the tile's bands that it has stored. A query's gate is not among them.
    template <int BANDS>
    DEVICE static u32 append_heads(const BandsArgs& args, const Tile& tile, const Factors& factors, const Sums& sums) {
        u32 stored = 0;
        if constexpr (BANDS > 0) {
            const AppendArgs& append = args.append;
            const KvCache& cache = append.cache;
            int query_runs = args.matmuls[0].end_band / BANDS, gated = query_runs > append.heads;
            UNROLL for (int second = 0; second < 2; second++) {
                int token = token_of(tile, second);
                BandedHeads<BANDS, TURNED_BANDS, NEIGHBOURS> heads(append.rope, factors.positions[second],
                                                                   append.steps[min(token, args.tokens - 1)].shift);
                UNROLL for (int first = 0; first + BANDS <= MOST_BANDS; first += BANDS) {
                    int index = (tile.first_band + first) / BANDS, kv_index = index - query_runs;
                    bool is_query = kv_index < 0, is_value = kv_index >= cache.kv_heads;
                    if (first >= tile.bands || kv_index >= 2 * cache.kv_heads || (is_query && index & gated)) continue;
                    stored |= (1u << BANDS) - 1 << first;
                    float4 head[BANDS];
                    UNROLL for (int band = 0; band < BANDS; band++) {
                        head[band] = times(quad_of(sums, first + band, second), factors.scales[second]);
                    }
                    if (args.rounds) UNROLL for (float4& values : head) values = rounded_if(true, values);
                    const Scaling& norm = is_query ? append.query_norm : append.key_norm;
                    if (!is_value && norm.weight) heads.normalise(head, norm);
                    if (!is_value) heads.turn(head);
                    u32 slot = slot_in(cache, factors.pages[second], kv_index - is_value * cache.kv_heads,
                                       factors.positions[second]);
                    u64 row = is_query ? (u64)token * append.heads + (index >> gated) : slot;
                    heads.store(
                        (is_query ? append.queries : (u16*)data_of<true>(cache, is_value, slot)) + row * 16 * BANDS,
                        head, token < args.tokens);
                }
            }
        }
        return stored;
    }

    DEVICE static void store_sums(const BandsArgs& args, const Tile& tile, const Factors& factors, const Sums& sums) {
        u32 stored = append_heads<HEAD_BANDS>(args, tile, factors, sums);
        if (HEAD_BANDS && stored == (1u << tile.bands) - 1) return;
        int index = 0;
        while (PARTS == 1 && tile.first_band >= args.matmuls[index].end_band) index++;
        if (PARTS == 1 && !stored && store_usual(args.matmuls[index], args, tile, factors, sums)) return;
        UNROLL for (int band = 0; band < MOST_BANDS; band += PARTS) {
            if (band >= tile.bands) break;
            if (stored >> band & 1) continue;
            while (PARTS == 1 && tile.first_band + band >= args.matmuls[index].end_band) index++;
            const BandsMatmul& matmul = args.matmuls[index];
            int column = column_of(tile.first_band + band - matmul.first_band);
            UNROLL for (int second = 0; second < 2; second++) {
                int token = token_of(tile, second);
                if (token >= args.tokens || column >= matmul.output.width) continue;
                auto part = [&](int part) {
                    return rounded_if(args.rounds, times(quad_of(sums, band + part, second), factors.scales[second]));
                };
                if constexpr (PARTS == 1) {
                    store_plain(matmul, token * args.splits + tile.split, column,
                                times(quad_of(sums, band, second), factors.scales[second] * matmul.scale));
                } else {
                    store4(matmul.output, token, column,
                           times(times(each(part(0), [](float x) { return silu(x); }), part(1)), matmul.scale));
                }
            }
        }
    }

    DEVICE static void multiply_all(Ring& ring, const BandsArgs& args, int team) {
        Cursor at(args);
        StepRow first = HEAD_BANDS ? args.append.steps[0] : StepRow{};
        for_each_tile(args, [&](Tile tile) {
            Factors factors(args, tile, first);
            Sums sums = {};
            int steps = steps_of(args);
            if (args.tile_bands == 16) multiply_steps<16>(sums, ring, at, steps, team);
            else if (args.tile_bands == 14) multiply_steps<14>(sums, ring, at, steps, team);
            else if (args.tile_bands == 12) multiply_steps<12>(sums, ring, at, steps, team);
            else if (args.tile_bands == 11) multiply_steps<11>(sums, ring, at, steps, team);
            else if (args.tile_bands == 10) multiply_steps<10>(sums, ring, at, steps, team);
            else if (args.tile_bands == 9) multiply_steps<9>(sums, ring, at, steps, team);
            else multiply_steps<6>(sums, ring, at, steps, team);
            store_sums(args, tile, factors, sums);
        });
    }

    static constexpr LaunchBounds gemm_bands_bounds = {THREADS, 1};

    // Grid: at most a block for each SM.
    DEVICE static void gemm_bands(const BandsArgs& args) {
        Ring& ring = *(Ring*)kept(operand_memory());
        static_assert(sizeof(Ring) + 1024 <= SHARED_BYTES, "the launcher adds up the same parts");
        if (thread_id() < MOST_STAGES) {
            ring.landed[thread_id()].expect(COPIERS + 1);
            ring.ready[thread_id()].expect(1);
            ring.released[thread_id()].expect(2 * TEAM / 32);
            publish_to_matrix_units();
        }
        __syncthreads();
        // Attention's longest blocks come first. If it started early, they would crowd the SMs that are free first.
        if (!HEAD_BANDS) start_next_kernel();
        await_inputs();
        int warp = shuffle(warp_id(), 0);
        if (warp < 8) {
            raise_registers<232>();
            multiply_all(ring, args, warp / 4);
        } else {
            lower_registers<40>();
            if (warp < 10) copy_tokens(ring, args);
            else if (warp == 10) publish_tiles(ring, args);
            else copy_weights(ring, args);
        }
    }
};
