// The formats that multiply whole numbers, with x as int8. See formats.h.
#pragma once

#include <type_traits>

#include "layout.h"

struct Int8Tokens {
    const TileFloats scale, divisor = scale > 0 ? scale : TileFloats{} + 1;

    INLINE explicit Int8Tokens(TileInts largest) : scale((TileFloats)largest / 127) {}

    INLINE TileInts code(TileFloats values) const {
        // Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
        const TileInts rounded = (TileInts)((TileWords)(values / divisor + 0x1.8p23f) - 0x4B400000);
        const TileInts capped = rounded > 127 ? TileInts{} + 127 : rounded;
        return capped < -127 ? TileInts{} - 127 : capped;
    }
};

// One step of some panels times one field of some tokens.
template <class Multiplier, bool HAS_SPARE_REGISTERS, int TOKENS, int PANELS, int CHAINS>
INLINE void add_step(Ints (&sums)[TOKENS][PANELS][CHAINS], int chain, const Ints* codes, const int32_t* field) {
    if constexpr (HAS_SPARE_REGISTERS) {
        // Four products and then their additions spread better over the core's pipes than one of each in turn.
        using Sums = typename Multiplier::Sums;
        UNROLL for (int first = 0; first < TOKENS; first += 2) {
            Sums products[2 * PANELS];
            UNROLL for (int i = 0; i < 2 * PANELS; i++) {
                const int32_t* token = field + first + i / PANELS;
                products[i] = (Sums)pinned(Multiplier::add(Ints{}, (Bytes)codes[i % PANELS], token));
            }
            UNROLL for (int i = 0; i < 2 * PANELS; i++) {
                Ints& sum = sums[first + i / PANELS][i % PANELS][chain];
                sum = pinned((Ints)((Sums)sum + products[i]));
            }
        }
    } else {
        FOR_SUMS(t, p) sums[t][p][chain] = pinned(Multiplier::add(sums[t][p][chain], (Bytes)codes[p], field + t));
    }
}

// 4-bit codes become small unsigned integers, value + OFFSET, and x has one scale per block.
//
//     fields: | x[0, 2, 4, 6] | x[1, 3, 5, 7] | x[8, 10, ...] ... | -OFFSET * sum, per run | scale | extra |
//
// Even and odd k are apart because that is how nibbles come out of a byte. The extra is the sum, except in MXFP4.
template <class Format, int BLOCK_, int OFFSET>
struct FourBit {
    static constexpr int BLOCK = BLOCK_, CODE_BYTES = LANES * BLOCK / 2, DEPTH = 4, STEPS = BLOCK / 4;
    static constexpr int RUN = BLOCK < 64 ? BLOCK : 64;  // the longest stretch whose sums fit in 16 bits
    static constexpr int STARTS = STEPS, SCALE = STARTS + BLOCK / RUN, EXTRA = SCALE + 1, FIELDS = EXTRA + 1;
    static constexpr int SHARES_FROM = IS_PLAIN_AVX2 ? TILE_TOKENS : 0;  // the only one that it was tuned on
    static_assert(OFFSET * 127 * RUN / 2 < 32768);

    static INLINE void encode_tokens(const TileFloats* x, TileInts largest, TileInts* fields) {
        const Int8Tokens tokens(largest);
        TileInts sum{};
        for (int run = 0; run < BLOCK; run += RUN) {
            TileInts pair_sums[2] = {};
            for (int field = run / 4; field < (run + RUN) / 4; field++) {
                TileWords word{};
                UNROLL for (int byte = 0; byte < 4; byte++) {
                    const TileInts code = tokens.code(x[field / 2 * 8 + field % 2 + 2 * byte]);
                    word |= ((TileWords)code & 0xFF) << 8 * byte;
                    pair_sums[byte / 2] += code;
                }
                fields[field] = (TileInts)word;
            }
            fields[STARTS + run / RUN] = Dot::start(-OFFSET * pair_sums[0], -OFFSET * pair_sums[1]);
            sum += pair_sums[0] + pair_sums[1];
        }
        fields[SCALE] = (TileInts)tokens.scale;
        fields[EXTRA] = (TileInts)Format::extra(sum, tokens.scale);
    }

    static INLINE Ints decode(const uint8_t* weights, int step) {
        if (step % 2 == 0) prefetch_line(weights, step / 2 * VECTOR_BYTES);
        const Words packed = load<Words>(weights + step / 2 * VECTOR_BYTES);
        return (Ints)Format::to_unsigned((Bytes)(packed >> 4 * (step % 2) & 0x0F0F0F0F));
    }

    template <int TOKENS, int PANELS, int STRIDE, bool HAS_SPARE_REGISTERS = false, class Codes>
    static INLINE void multiply(Codes codes, const Factors* factors, const int32_t* x, Floats (*totals)[PANELS]) {
        constexpr int CHAINS = TOKENS * PANELS <= 2 ? Dot::CHAINS : 1;
        Ints dots[TOKENS][PANELS];
        UNROLL for (int run = 0; run < BLOCK / RUN; run++) {
            Ints sums[TOKENS][PANELS][CHAINS] = {};
            FOR_SUMS(t, p) sums[t][p][0] = splat_word(x + (STARTS + run) * STRIDE + t);
            UNROLL_DOTS for (int step = run * RUN / 4; step < (run + 1) * RUN / 4; step++) {
                Ints own[PANELS];
                UNROLL for (int p = 0; p < PANELS; p++) own[p] = pinned(codes(0, step, p));
                add_step<Dot, HAS_SPARE_REGISTERS>(sums, step % CHAINS, own, x + step * STRIDE);
            }
            FOR_SUMS(t, p) UNROLL for (int chain = 0; chain < CHAINS; chain++) {
                const Ints dot = Format::finish(sums[t][p][chain], factors[p]);
                dots[t][p] = run || chain ? dots[t][p] + dot : dot;
            }
        }
        FOR_SUMS(t, p) {
            const Floats scale = (Floats)splat_word(x + SCALE * STRIDE + t);
            Format::add_scaled(totals[t][p], to_floats(dots[t][p]), factors[p], scale, x + EXTRA * STRIDE + t);
        }
    }

    static INLINE TileFloats extra(TileInts sum, TileFloats) { return __builtin_convertvector(sum, TileFloats); }
    static INLINE void add_scaled(Floats& total, Floats dot, const Factors& factors, Floats x_scale, const int32_t*) {
        total = add_product(total, dot * x_scale, factors.scales);
    }
    static INLINE Ints finish(Ints sum, const Factors&) { return Dot::finish(sum); }
};

template <int BLOCK>
struct Int4 : FourBit<Int4<BLOCK>, BLOCK, 8> {
    static constexpr Kind KIND = INT4;
    static constexpr float UNIT = 1;
    static constexpr int SHARES_FROM = IS_PLAIN_AVX2 ? 4 * TILE_TOKENS : 0;  // it has little to decode
    static INLINE int block_bytes(const Layout& layout) {
        return Int4::CODE_BYTES + row_scale_bytes(layout) + LANES / 2 * layout.has_zeros;
    }
    static INLINE Bytes to_unsigned(Bytes nibbles) { return nibbles; }

    static INLINE Factors factors(const Layout& layout, const uint8_t* tail) {
        return {row_scales(layout, tail), layout.has_zeros ? zeros(tail + row_scale_bytes(layout)) : Floats{}};
    }

    static INLINE void add_scaled(Floats& total, Floats dot, const Factors& factors, Floats x_scale,
                                  const int32_t* sum) {
        dot -= factors.zeros * (Floats)splat_word(sum);  // exact: all are whole
        total = add_product(total, dot * x_scale, factors.scales);
    }

    // Less the 8 that the offset has already taken off.
    static INLINE Floats zeros(const uint8_t* nibbles) {
        Ints lane;
        UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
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
    static INLINE Bytes to_unsigned(Bytes nibbles) { return look_up(load<Bytes>(FP4_VALUES), nibbles); }
};

INLINE Floats from_e8m0(Words exponents) {
    const Ints bits = (Ints)(exponents << 23), least = Ints{} + 0x00400000;  // byte 0 is 2^-127, not 0
    return (Floats)(bits > least ? bits : least);
}

struct Mxfp4 : Fp4<Mxfp4, 32> {
    static constexpr Kind KIND = MXFP4;
    static constexpr float UNIT = 0.5;

    // The power of two comes first, so that this rounds as NarrowMxfp4 does, and no result depends on M.
    // x's scale takes 2^16 of it, or the largest would overflow.
    static INLINE TileFloats extra(TileInts, TileFloats x_scale) { return x_scale * 0x1p16f; }
    static INLINE Factors factors(const Layout&, const uint8_t* tail) {
        return {from_e8m0(widen_bytes(tail)) * 0x1p-16f};
    }
    static INLINE void add_scaled(Floats& total, Floats dot, const Factors& factors, Floats, const int32_t* x_scale) {
        total = add_product(total, dot * factors.scales, (Floats)splat_word(x_scale));
    }
};

// For a panel whose scales are at most 2^14 times its least one. They are then 16-bit multiples of it, by which the
// instruction that widens the sums multiplies for free.
struct NarrowMxfp4 : Fp4<NarrowMxfp4, 32> {
    static constexpr float UNIT = Mxfp4::UNIT;
    static constexpr int TOO_WIDE = 255;  // in place of a panel's least exponent
    static INLINE Factors factors(Words least, const uint8_t* tail) {
        return {(Floats)((Words{} + 0x00010001) << (widen_bytes(tail) - least))};
    }
    static INLINE void add_scaled(Floats& total, Floats dot, const Factors&, Floats x_scale, const int32_t*) {
        total = add_product(total, dot, x_scale);
    }
#ifdef HAS_ONLY_AVX2
    static INLINE Ints finish(Ints sum, const Factors& factors) { return Dot::finish(sum, (Ints)factors.scales); }
#endif
};

struct Nvfp4 : Fp4<Nvfp4, 16> {
    static constexpr Kind KIND = NVFP4;
    static constexpr float UNIT = 0.5 * 256;
    static INLINE Factors factors(const Layout&, const uint8_t* tail) { return {e4m3_over_256(tail)}; }
};

// x has one scale per token. Without VNNI, the product of bytes would saturate, so both sides are widened to 16 bits.
//
//     fields with VNNI: | x[0, 1, 2, 3] | x[4, ...] ...          | -128 * sum | scale |
//     without:          | x[0, 2] | x[1, 3] | x[4, 6] ...        | 0          | scale |
template <int BLOCK_>
struct Int8 {
    static constexpr Kind KIND = INT8;
    static constexpr int PIECES = Dot::IS_ONE_INSTRUCTION ? 1 : 2;  // steps for each vector of codes
    static constexpr int BLOCK = BLOCK_, CODE_BYTES = LANES * BLOCK, DEPTH = 4, STEPS = BLOCK / 4 * PIECES;
    static constexpr int START = STEPS, SCALE = START + 1, FIELDS = SCALE + 1;
    static constexpr int SHARES_FROM = IS_PLAIN_AVX2 ? TILE_TOKENS : 0;
    using Multiplier = std::conditional_t<PIECES == 1, Dot, PairDot>;
    static constexpr float UNIT = 1;
    static INLINE int block_bytes(const Layout& layout) { return CODE_BYTES + scale_bytes(layout); }
    static INLINE Factors factors(const Layout& layout, const uint8_t* tail) { return {block_scales(layout, tail)}; }

    static INLINE void encode_tokens(const TileFloats* x, TileInts largest, TileInts* fields) {
        constexpr int BITS = 8 * PIECES;
        const Int8Tokens tokens(largest);
        TileInts sum{};
        for (int step = 0; step < STEPS; step++) {
            TileWords word{};
            UNROLL for (int i = 0; i < 32 / BITS; i++) {
                const TileInts code = tokens.code(x[step / PIECES * 4 + step % PIECES + PIECES * i]);
                word |= ((TileWords)code & ((1 << BITS) - 1)) << BITS * i;
                sum += code;
            }
            fields[step] = (TileInts)word;
        }
        fields[START] = PIECES == 1 ? -128 * sum : TileInts{};
        fields[SCALE] = (TileInts)tokens.scale;
    }

    static INLINE Ints decode(const uint8_t* weights, int step) {
        if (step % PIECES == 0) prefetch_line(weights, step / PIECES * VECTOR_BYTES);
        const WideHalves pairs = load<WideHalves>(weights + step / PIECES * VECTOR_BYTES);
        if (PIECES == 1) return (Ints)(pairs ^ 0x8080);
        return (Ints)(step % 2 ? (Shorts)pairs >> 8 : low_bytes_times<1>(pairs));
    }

    template <int TOKENS, int PANELS, int STRIDE, bool HAS_SPARE_REGISTERS = false, class Codes>
    static INLINE void multiply(Codes codes, const Factors* factors, const int32_t* x, Floats (*totals)[PANELS]) {
        constexpr int CHAINS = TOKENS * PANELS <= 2 ? Dot::CHAINS : 1;
        Ints sums[TOKENS][PANELS][CHAINS] = {};
        if (PIECES == 1) FOR_SUMS(t, p) sums[t][p][0] = splat_word(x + START * STRIDE + t);
        ROLLED for (int first = 0; first < STEPS; first += 8) {
            UNROLL_DOTS for (int step = 0; step < 8; step++) {
                Ints own[PANELS];
                UNROLL for (int p = 0; p < PANELS; p++) own[p] = pinned(codes(first, step, p));
                add_step<Multiplier, HAS_SPARE_REGISTERS>(sums, step % CHAINS, own, x + (first + step) * STRIDE);
            }
        }
        FOR_SUMS(t, p) {
            UNROLL for (int chain = 1; chain < CHAINS; chain++) sums[t][p][0] += sums[t][p][chain];
            const Floats dot = to_floats(sums[t][p][0]) * (Floats)splat_word(x + SCALE * STRIDE + t);
            totals[t][p] = add_product(totals[t][p], dot, factors[p].scales);
        }
    }
};
