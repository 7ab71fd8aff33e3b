// How each format multiplies one block of a panel with a tile of tokens.
//
// A panel is one output row for each lane, stored as one stream of blocks along K:
//
//     | codes: vectors, 4 bytes of each row | the block's scales | its zero points | codes ...
//
// A tile is up to 8 tokens. Its block is a list of fields, each with one 32-bit word per token.
#pragma once

#include "simd.h"

// Keep in step with library.py.
enum Kind : int32_t { INT4, MXFP4, NVFP4, FP8 };
enum ScaleType : int32_t { FP16, BF16, FP32 };

struct Layout {
    Kind kind;
    int32_t block;  // along K
    ScaleType scale_type;  // this and has_zeros are for int4 alone
    int32_t has_zeros;
};

// Wide panels are read so fast that prefetches into L1 queue up behind each other, and stall the loads.
constexpr int PREFETCH_BYTES = LANES > 8 ? 8192 : 2048;
constexpr Cache PREFETCH_INTO = LANES > 8 ? L2 : L1;

// Beside each line's use, since a whole block's prefetches at once would stall the core.
INLINE void prefetch_line(const uint8_t* weights, int offset) {
    if (offset % 64 == 0) prefetch<PREFETCH_INTO>(weights, PREFETCH_BYTES + offset);
}

// E4M3's bits, moved into place, are the fp16 of its value over 256.
INLINE Floats e4m3_over_256(const uint8_t* codes) { return from_fp16(widen_signed_bytes(codes) << 7 & 0xBF80); }

// 4-bit codes become small unsigned integers, value + OFFSET, and x is int8 with one scale per block.
//
//     fields: | x[0, 2, 4, 6] | x[1, 3, 5, 7] | x[8, 10, ...] ... | -OFFSET * sum, per run | scale | sum |
//
// Even and odd k are apart because that is how nibbles come out of a byte.
template <class Format, int BLOCK_, int OFFSET>
struct FourBit {
    static constexpr int BLOCK = BLOCK_, CODE_BYTES = LANES * BLOCK / 2;
    static constexpr int RUN = BLOCK < 64 ? BLOCK : 64;  // the longest stretch whose sums fit in 16 bits
    static constexpr int STARTS = BLOCK / 4, SCALE = STARTS + BLOCK / RUN, SUM = SCALE + 1, FIELDS = SUM + 1;
    static_assert(OFFSET * 127 * RUN / 2 < 32768);

    static INLINE void encode_tokens(const TileFloats* x, TileInts* fields) {
        TileInts largest{};  // compared as integers, so that a NaN is the largest and reaches the output
        for (int k = 0; k < BLOCK; k++) {
            const TileInts size = (TileInts)x[k] & 0x7FFFFFFF;
            largest = size > largest ? size : largest;
        }
        const TileFloats scale = (TileFloats)largest / 127, divisor = scale > 0 ? scale : TileFloats{} + 1;
        TileInts sum{};
        for (int run = 0; run < BLOCK; run += RUN) {
            TileInts pair_sums[2] = {};
            for (int field = run / 4; field < (run + RUN) / 4; field++) {
                TileWords word{};
                UNROLL for (int byte = 0; byte < 4; byte++) {
                    const TileInts code = round_to_int8(x[field / 2 * 8 + field % 2 + 2 * byte] / divisor);
                    word |= ((TileWords)code & 0xFF) << 8 * byte;
                    pair_sums[byte / 2] += code;
                }
                fields[field] = (TileInts)word;
            }
            fields[STARTS + run / RUN] = Dot::start(-OFFSET * pair_sums[0], -OFFSET * pair_sums[1]);
            sum += pair_sums[0] + pair_sums[1];
        }
        fields[SCALE] = (TileInts)scale;
        fields[SUM] = (TileInts)__builtin_convertvector(sum, TileFloats);
    }

    template <int TOKENS>
    static INLINE void multiply(const Layout& layout, const uint8_t* weights, const int32_t* x, Floats* totals) {
        constexpr int CHAINS = TOKENS <= 2 ? Dot::CHAINS : 1;
        Ints dots[TOKENS];
        UNROLL for (int run = 0; run < BLOCK / RUN; run++) {
            Ints sums[TOKENS][CHAINS] = {};
            UNROLL for (int t = 0; t < TOKENS; t++) sums[t][0] = splat_word(x + (STARTS + run) * TOKENS + t);
            UNROLL for (int step = run * RUN / 8; step < (run + 1) * RUN / 8; step++) {
                prefetch_line(weights, VECTOR_BYTES * step);
                const Words packed = load<Words>(weights + VECTOR_BYTES * step);
                UNROLL for (int odd = 0; odd < 2; odd++) {
                    const Bytes codes = Format::to_unsigned((Bytes)(packed >> 4 * odd & 0x0F0F0F0F));
                    const int field = 2 * step + odd;
                    UNROLL for (int t = 0; t < TOKENS; t++) {
                        Ints& sum = sums[t][field % CHAINS];
                        sum = Dot::add(sum, codes, x + field * TOKENS + t);
                    }
                }
            }
            UNROLL for (int t = 0; t < TOKENS; t++) {
                UNROLL for (int chain = 0; chain < CHAINS; chain++) {
                    dots[t] = run || chain ? dots[t] + Dot::finish(sums[t][chain]) : Dot::finish(sums[t][chain]);
                }
            }
        }
        const Floats scales = Format::scales(layout, weights + CODE_BYTES),
                     zeros = Format::zeros(layout, weights + CODE_BYTES);
        UNROLL for (int t = 0; t < TOKENS; t++) {
            Floats dot = to_floats(dots[t]);
            if (Format::HAS_ZEROS) dot -= zeros * (Floats)splat_word(x + SUM * TOKENS + t);  // exact: all are whole
            totals[t] += dot * (Floats)splat_word(x + SCALE * TOKENS + t) * scales;
        }
    }

    static constexpr bool HAS_ZEROS = false, IS_FLOAT = false;
    static INLINE Floats zeros(const Layout&, const uint8_t*) { return Floats{}; }

    static INLINE TileInts round_to_int8(TileFloats values) {
        // Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
        const TileInts rounded = (TileInts)((TileWords)(values + 0x1.8p23f) - 0x4B400000);
        const TileInts capped = rounded > 127 ? TileInts{} + 127 : rounded;
        return capped < -127 ? TileInts{} - 127 : capped;
    }
};

template <int BLOCK>
struct Int4 : FourBit<Int4<BLOCK>, BLOCK, 8> {
    static constexpr float UNIT = 1;
    static constexpr bool HAS_ZEROS = true;
    static INLINE int scale_bytes(const Layout& layout) { return LANES * (layout.scale_type == FP32 ? 4 : 2); }
    static INLINE int block_bytes(const Layout& layout) {
        return Int4::CODE_BYTES + scale_bytes(layout) + LANES / 2 * layout.has_zeros;
    }
    static INLINE Bytes to_unsigned(Bytes nibbles) { return nibbles; }

    static INLINE Floats scales(const Layout& layout, const uint8_t* tail) {
        if (layout.scale_type == FP16) return from_fp16(load<Halves>(tail));
        return layout.scale_type == BF16 ? (Floats)(widen_halves(load<Halves>(tail)) << 16) : load<Floats>(tail);
    }

    // Less the 8 that the offset has already taken off.
    static INLINE Floats zeros(const Layout& layout, const uint8_t* tail) {
        if (!layout.has_zeros) return Floats{};
        Ints lane;
        UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
        const uint8_t* nibbles = tail + scale_bytes(layout);
        const Ints words = LANES > 8 ? (lane < 8 ? splat_word(nibbles) : splat_word(nibbles + 4)) : splat_word(nibbles);
        return to_floats((words >> (lane & 7) * 4 & 15) - 8);
    }
};

// Twice an E2M1 value is a whole number from -12 to 12. These are 12 more, once for each 128 bits of a vector.
#define FP4_ROW 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
constexpr uint8_t FP4_VALUES[] = {FP4_ROW, FP4_ROW, FP4_ROW, FP4_ROW};

template <class Format, int BLOCK>
struct Fp4 : FourBit<Format, BLOCK, 12> {
    static INLINE int block_bytes(const Layout&) { return Fp4::CODE_BYTES + LANES; }
    static INLINE Bytes to_unsigned(Bytes nibbles) {
        return look_up(load<Bytes>(FP4_VALUES), nibbles);
    }
};

struct Mxfp4 : Fp4<Mxfp4, 32> {
    static constexpr float UNIT = 0.5;
    static INLINE Floats scales(const Layout&, const uint8_t* tail) {
        const Ints bits = (Ints)(widen_bytes(tail) << 23), least = Ints{} + 0x00400000;  // byte 0 is 2^-127, not 0
        return (Floats)(bits > least ? bits : least);
    }
};

struct Nvfp4 : Fp4<Nvfp4, 16> {
    static constexpr float UNIT = 0.5 * 256;
    static INLINE Floats scales(const Layout&, const uint8_t* tail) { return e4m3_over_256(tail); }
};

// Weight-only: x stays float, with one field per k. Each k has one byte for each row.
template <int BLOCK_, bool HAS_SCALE>
struct Fp8 {
    static constexpr int BLOCK = BLOCK_, CODE_BYTES = LANES * BLOCK, FIELDS = BLOCK;
    static constexpr float UNIT = 256;
    static constexpr bool IS_FLOAT = true;
    static INLINE int block_bytes(const Layout&) { return CODE_BYTES + 4 * HAS_SCALE; }
    static INLINE void encode_tokens(const TileFloats* x, TileInts* fields) { memcpy(fields, x, BLOCK * sizeof *x); }

    // The weights of one k of a block, over UNIT.
    static INLINE Floats decode(const uint8_t* weights, int k) {
        const Floats values = e4m3_over_256(weights + LANES * k);
        return HAS_SCALE ? values * splat(load<float>(weights + CODE_BYTES)) : values;
    }

    template <int TOKENS>
    static INLINE void multiply(const Layout&, const uint8_t* weights, const int32_t* x, Floats* totals) {
        constexpr int CHAINS = TOKENS <= 2 ? 4 : TOKENS <= 4 ? 2 : 1;  // to cover the latency of an FMA
        Floats sums[TOKENS][CHAINS] = {};
        if (!HAS_SCALE) UNROLL for (int t = 0; t < TOKENS; t++) sums[t][0] = totals[t];
        for (int first = 0; first < BLOCK; first += 8) {
            UNROLL for (int pair = 0; pair < 4; pair++) {
                prefetch_line(weights + LANES * first, LANES * 2 * pair);
                Halves halves[2];
                const WideHalves bits = widen_signed_byte_pairs(weights + LANES * (first + 2 * pair)) << 7 & 0xBF80;
                memcpy(halves, &bits, sizeof halves);
                UNROLL for (int k = 2 * pair; k < 2 * pair + 2; k++) {
                    const Floats values = from_fp16(halves[k % 2]);
                    UNROLL for (int t = 0; t < TOKENS; t++) {
                        sums[t][k % CHAINS] += values * (Floats)splat_word(x + (first + k) * TOKENS + t);
                    }
                }
            }
        }
        UNROLL for (int t = 0; t < TOKENS; t++) {
            UNROLL for (int chain = 1; chain < CHAINS; chain++) sums[t][0] += sums[t][chain];
            totals[t] = HAS_SCALE ? totals[t] + sums[t][0] * (Floats)splat_word(weights + CODE_BYTES) : sums[t][0];
        }
    }
};

// Calls action(format) with the type that the layout names. False if there is none.
template <class Action>
bool with_format(const Layout& layout, Action action) {
    auto is = [&](Kind kind, auto format) {
        const bool matches = layout.kind == kind && layout.block == format.BLOCK;
        if (matches) action(format);
        return matches;
    };
    return is(INT4, Int4<32>{}) || is(INT4, Int4<64>{}) || is(INT4, Int4<128>{}) || is(MXFP4, Mxfp4{}) ||
           is(NVFP4, Nvfp4{}) || is(FP8, Fp8<32, false>{}) || is(FP8, Fp8<128, true>{});
}
