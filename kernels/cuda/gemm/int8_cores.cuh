// A warp's products of 32 rows of weights and a tile of tokens in int8, on each kind of hardware.
//
// The rows are four octets, and a lane gets the sums of whole octets. For unpacking they are four rounds of eight
// instead: in round j, lane (g, t) = (lane / 4, lane % 4) has group t of a step's four, of the row `slot_of(j, g)`.
//
// A core has:
//   CODE_ROUNDS     the rounds of codes that it keeps in shared memory
//   OCTETS, octet   how many octets a lane has, and which
//   COUNT, token    how many tokens a lane has, and which
//   sums            [OCTETS, COUNT, 8]
//   take            which gets each round's codes
//   multiply<HALF>  which adds the products of half a step, for at least the first `count` tokens. It calls
//                   `meanwhile` to start the next copies, which would hold up reads of shared memory that follow them

#pragma once

#include "common/common.cuh"
#include "common/quantize.cuh"
#include "gemm/int8_groups.cuh"

DEVICE constexpr int slot_of(int round, int g) { return g / 2 * 8 + 2 * round + g % 2; }

// The scales of an octet, from those of its first row.
DEVICE void load_scales(RowScales (&rows)[8], const float* firsts, const float* seconds) {
    UNROLL for (int i = 0; i < 8; i += 4) {
        float4 first = load4(firsts, i), second = load4(seconds, i);
        rows[i] = {first.x, second.x}, rows[i + 1] = {first.y, second.y};
        rows[i + 2] = {first.z, second.z}, rows[i + 3] = {first.w, second.w};
    }
}

// A warp's unpacked step in shared memory. The padding spreads it over the banks.
template <int CODE_ROUNDS> struct alignas(16) UnpackedRows {
    uint4 codes[CODE_ROUNDS][8][9];
    float scales[2][4][36];  // [first or second, group, slot]

    DEVICE void put_codes(int round, const u32 (&words)[8]) {
        UNROLL for (int i = 0; i < 2; i++) {
            codes[round][lane_id() / 4][lane_id() % 4 * 2 + i] =
                make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
        }
    }

    DEVICE const uint4* codes_of(int octet, int member) const { return codes[member / 2][2 * octet + member % 2]; }

    DEVICE void get_scales(RowScales (&rows)[8], int group, int octet) const {
        load_scales(rows, scales[0][group] + 8 * octet, scales[1][group] + 8 * octet);
    }
};

#if MATRIX_UNITS
// On `mma.sync`, with the tokens as its left operand: a lane then needs fewer scales than the other way round.
template <Scales SCALES, int TOKENS> struct Core {
    static constexpr int CODE_ROUNDS = 1, OCTETS = 1, COUNT = TOKENS / 8;
    // Groups that are multiplied together. Two scales for each row of both would not fit in registers.
    static constexpr int TOGETHER = SCALES < WITH_MINIMUM ? 2 : 1;
    float sums[OCTETS][COUNT][8] = {};
    u32 weights[2][4][4];  // [half of the step, round, two words of each of its groups]

    DEVICE static int octet(int) { return lane_id() % 4; }
    DEVICE static int token(int index) { return 8 * index + lane_id() / 4; }

    // The matrix units want a quarter of each group from a lane.
    DEVICE void take(UnpackedRows<CODE_ROUNDS>& unpacked, int round, const u32 (&codes)[8]) {
        unpacked.put_codes(0, codes);
        sync_warp();
        UNROLL for (int half = 0; half < 2; half++) {
            load_tiles<false>(weights[half][round], unpacked.codes[0][lane_id() % 8] + 4 * half + lane_id() / 8);
        }
        sync_warp();
    }

    struct Sixteen {
        u32 codes[TOGETHER][4];
        TokenScales scales[2];

        DEVICE void load(const Record* tokens, int first_group) {
            UNROLL for (int k = 0; k < TOGETHER; k++) {
                load_tiles<false>(codes[k], tokens[lane_id() % 16].codes[first_group + k] + lane_id() / 16 * 4);
            }
            UNROLL for (int i = 0; i < 2; i++) scales[i] = TokenScales::of(tokens[token(i)]);
        }
    };

    // The branch for each sixteen tokens also keeps the compiler from running so far ahead that it spills.
    template <int HALF, class Unpacked, class Meanwhile>
    DEVICE void multiply(const Unpacked& unpacked, const Record* tokens, int count, Meanwhile meanwhile) {
        UNROLL for (int group = 0; group < 2; group += TOGETHER) {
            RowScales rows[TOGETHER][8];
            UNROLL for (int k = 0; k < TOGETHER; k++) unpacked.get_scales(rows[k], 2 * HALF + group + k, octet(0));
            Sixteen next;
            next.load(tokens, group);
            UNROLL for (int first = 0; first < TOKENS; first += 16) {
                if (first && first >= count) break;
                Sixteen x = next;
                if (first + 16 < TOKENS) next.load(tokens + first + 16, group);
                if (!group && !first) meanwhile();
                UNROLL for (int round = 0; round < 4; round++) {
                    int dots[2][4];
                    const u32* w = weights[HALF][round] + 2 * group;
                    UNROLL for (int k = 0; k < 2; k++) {
                        UNROLL for (int& dot : dots[k]) dot = BIAS_BITS;
                        if (SCALES == FOR_HALF_GROUPS) {
                            multiply_bytes(dots[k], x.codes[0][2 * k], x.codes[0][2 * k + 1], w[k]);
                        } else if (k < TOGETHER) {
                            multiply_bytes(dots[SCALES == FOR_A_RECORD ? 0 : k], x.codes[k % TOGETHER], w[2 * k],
                                           w[2 * k + 1]);
                        }
                    }
                    UNROLL for (int i = 0; i < 4; i++) {
                        int member = 2 * round + i % 2;
                        float& sum = sums[0][first / 8 + i / 2][member];
                        const TokenScales& own = x.scales[i / 2];
                        if constexpr (SCALES == FOR_A_RECORD) {
                            sum = add_record(sum, dots[0][i], rows[0][member], own);
                        } else if constexpr (SCALES == FOR_TWO_GROUPS) {
                            sum = add_two_groups(sum, dots[0][i], dots[1][i], rows[0][member], own);
                        } else {
                            UNROLL for (int k = 0; k < TOGETHER; k++) {
                                sum = add_group<SCALES>(sum, dots[k][i], dots[1][i], rows[k][member], own, group + k);
                            }
                        }
                    }
                }
            }
        }
    }
};
#elif WMMA == 12
// On gfx12's WMMA. Lane l supplies eight of sixteen columns of row l % 16 of either operand.
template <Scales SCALES, int TOKENS> struct Core {
    static constexpr int CODE_ROUNDS = 4, OCTETS = 2, COUNT = TOKENS / 16;
    float sums[OCTETS][COUNT][8] = {};

    DEVICE static int octet(int index) { return 2 * index + lane_id() / 16; }
    DEVICE static int token(int index) { return 16 * index + lane_id() % 16; }

    DEVICE void take(UnpackedRows<CODE_ROUNDS>& unpacked, int round, const u32 (&codes)[8]) {
        unpacked.put_codes(round, codes);
    }

    template <int HALF, class Unpacked, class Meanwhile>
    DEVICE void multiply(const Unpacked& unpacked, const Record* tokens, int count, Meanwhile meanwhile) {
        meanwhile();
        auto part_of = [](const void* group, int half) { return ((const uint2*)group)[2 * half + lane_id() / 16]; };
        NO_UNROLL for (int group = 0; group < 2; group++) {
            RowScales rows[OCTETS][8];
            uint2 weights[OCTETS][2];
            UNROLL for (int index = 0; index < OCTETS; index++) {
                unpacked.get_scales(rows[index], 2 * HALF + group, octet(index));
                const uint4* codes = unpacked.codes_of(2 * index + lane_id() / 8 % 2, lane_id() % 8);
                UNROLL for (int k = 0; k < 2; k++) weights[index][k] = part_of(codes + 4 * HALF + 2 * group, k);
            }
            UNROLL for (int i = 0; i < COUNT; i++) {
                if (16 * i >= count) break;
                const Record& record = tokens[token(i)];
                TokenScales own = {{record.scales[group]}, {record.sums[group]}};
                UNROLL for (int index = 0; index < OCTETS; index++) {
                    int dots[2][8];
                    UNROLL for (int k = 0; k < 2; k++) {
                        UNROLL for (int& dot : dots[k]) dot = BIAS_BITS;
                        multiply_byte_fragments(dots[SCALES == FOR_HALF_GROUPS ? k : 0], weights[index][k],
                                                part_of(record.codes[group], k));
                    }
                    UNROLL for (int member = 0; member < 8; member++) {
                        float& sum = sums[index][i][member];
                        sum = add_group<SCALES>(sum, dots[0][member], dots[1][member], rows[index][member], own, 0);
                    }
                }
            }
        }
    }
};
#else
// On packed dot products. A lane holds a group of four of its rows at a time, and the tokens pass by.
template <Scales SCALES, int TOKENS> struct Core {
    static constexpr int CODE_ROUNDS = 4, OCTETS = 1, COUNT = TOKENS / 8;
    float sums[OCTETS][COUNT][8] = {};

    DEVICE static int octet(int) { return lane_id() % 4; }
    DEVICE static int token(int index) { return 8 * index + lane_id() / 4; }

    DEVICE void take(UnpackedRows<CODE_ROUNDS>& unpacked, int round, const u32 (&codes)[8]) {
        unpacked.put_codes(round, codes);
    }

    template <int HALF, class Unpacked, class Meanwhile>
    DEVICE void multiply(const Unpacked& unpacked, const Record* tokens, int count, Meanwhile meanwhile) {
        meanwhile();
        NO_UNROLL for (int group = 0; group < 2; group++) {
            struct Token {
                u32 codes[8];
                TokenScales scales;
            };
            auto load = [&](int i) {
                const Record& record = tokens[token(i)];
                Token x = {{}, {{record.scales[group]}, {record.sums[group]}}};
                load_words<16>(x.codes, (const u8*)record.codes[group]);
                return x;
            };
            UNROLL for (int first = 0; first < 8; first += 4) {
                RowScales rows[8];
                u32 weights[4][8];
                unpacked.get_scales(rows, 2 * HALF + group, octet(0));
                UNROLL for (int row = 0; row < 4; row++) {
                    load_words<16>(weights[row],
                                   (const u8*)(unpacked.codes_of(octet(0), first + row) + 4 * HALF + 2 * group));
                }
                Token next = load(0);
                UNROLL for (int i = 0; i < COUNT; i++) {
                    // On RDNA3, a branch for every eight tokens adds a quarter to the loop's instructions.
                    if (i % (WMMA ? 2 : 1) == 0 && 8 * i >= count) break;
                    Token x = next;
                    if (i + 1 < COUNT) next = load(i + 1);
                    UNROLL for (int row = 0; row < 4; row++) {
                        int dots[2] = {BIAS_BITS, BIAS_BITS};
                        UNROLL for (int k = 0; k < 8; k++) {
                            int& dot = dots[SCALES == FOR_HALF_GROUPS ? k / 4 : 0];
                            dot = dot4(weights[row][k], x.codes[k], dot);
                        }
                        float& sum = sums[0][i][first + row];
                        sum = add_group<SCALES>(sum, dots[0], dots[1], rows[first + row], x.scales, 0);
                    }
                }
                sync_warp();  // else the compiler keeps all the tokens in registers, for the other rows
            }
        }
    }
};
#endif
