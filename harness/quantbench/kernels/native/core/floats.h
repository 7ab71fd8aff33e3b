// The weight-only formats: x stays float32, with one field per k. See formats.h.
#pragma once

#include "layout.h"

template <class Format, int BLOCK_>
struct WeightOnly {
    static constexpr int BLOCK = BLOCK_, STEPS = BLOCK, SHARES_FROM = TILE_TOKENS;
    static constexpr float UNIT = 1;

    template <int TOKENS, int PANELS, int STRIDE, bool HAS_SPARE_REGISTERS = false, class Codes>
    static INLINE void multiply(Codes codes, const Factors* factors, const int32_t* x, Floats (*totals)[PANELS]) {
        constexpr int CHAINS = TOKENS * PANELS <= 2 ? 4 : TOKENS * PANELS <= 4 ? 2 : 1;  // to cover an FMA's latency
        Floats sums[TOKENS][PANELS][CHAINS] = {};
        ROLLED for (int first = 0; first < STEPS; first += 8) {
            UNROLL for (int step = 0; step < 8; step++) {
                Floats own[PANELS];
                UNROLL for (int p = 0; p < PANELS; p++) own[p] = (Floats)pinned(codes(first, step, p));
                FOR_SUMS(t, p) {
                    Floats& sum = sums[t][p][step % CHAINS];
                    sum = pinned(sum + own[p] * (Floats)splat_word(x + (first + step) * STRIDE + t));
                }
            }
        }
        FOR_SUMS(t, p) {
            UNROLL for (int chain = 1; chain < CHAINS; chain++) sums[t][p][0] += sums[t][p][chain];
            totals[t][p] += Format::scaled(sums[t][p][0], x + STEPS * STRIDE + t, factors[p]);
        }
    }
};

// One of the two bfloat16 in each lane.
INLINE Ints from_bf16_pair(Words pair, bool is_high) { return (Ints)(is_high ? pair & 0xFFFF0000 : pair << 16); }

struct Bf16 : WeightOnly<Bf16, 64> {
    static constexpr Kind KIND = DENSE;
    static constexpr int CODE_BYTES = LANES * BLOCK * 2, DEPTH = 4, FIELDS = BLOCK;
    static INLINE int block_bytes(const Layout&) { return CODE_BYTES; }
    static INLINE Factors factors(const Layout&, const uint8_t*) { return {}; }
    static INLINE Floats scaled(Floats sum, const int32_t*, const Factors&) { return sum; }
    static INLINE void encode_tokens(const TileFloats* x, TileInts, TileInts* fields) {
        memcpy(fields, x, BLOCK * sizeof *x);
    }

    static INLINE Ints decode(const uint8_t* weights, int step) {
        if (step % 2 == 0) prefetch_line(weights, step / 2 * VECTOR_BYTES);
        return from_bf16_pair(load<Words>(weights + step / 2 * VECTOR_BYTES), step % 2);
    }
};

// E4M3's bits, moved into place, are also the bfloat16 of its value over 2^120, which needs no conversion. Subnormal
// codes are then subnormal floats, so CPUs that are slow on those convert from fp16.
//
// Lest such small products underflow, each block of x is scaled by a power of two, to about 2^100:
//
//     fields: | x[0] * 2^(100 - e) | x[1] ... | 2^e |
struct Fp8 : WeightOnly<Fp8, 128> {
    static constexpr Kind KIND = FP8;
    static constexpr int CODE_BYTES = LANES * BLOCK, DEPTH = HAS_FAST_SUBNORMALS ? 4 : 1, FIELDS = BLOCK + 1;
    static INLINE int block_bytes(const Layout& layout) { return CODE_BYTES + scale_bytes(layout); }
    static INLINE Factors factors(const Layout& layout, const uint8_t* tail) { return {block_scales(layout, tail)}; }

    static INLINE void encode_tokens(const TileFloats* x, TileInts largest, TileInts* fields) {
        const TileInts own = (largest >> 23) - 127, e = own < -27 ? TileInts{} - 27 : own;  // 2^127 is the most
        for (int k = 0; k < BLOCK; k++) fields[k] = (TileInts)(x[k] * (TileFloats)((127 + 100 - e) << 23));
        fields[BLOCK] = (127 + e) << 23;
    }

    static INLINE Floats scaled(Floats sum, const int32_t* power, const Factors& factors) {
        return sum * (HAS_FAST_SUBNORMALS ? 0x1p20f : 0x1p-92f) * (Floats)splat_word(power) * factors.scales;
    }

    static INLINE Ints decode(const uint8_t* weights, int step) {
        prefetch_line(weights, LANES * step);
        if constexpr (HAS_FAST_SUBNORMALS) {
            const WideHalves pairs = load<WideHalves>(weights + step / 4 * VECTOR_BYTES);
            const Shorts moved = step % 2 ? (Shorts)pairs >> 4 : low_bytes_times<16>(pairs);
            return (Ints)(step % 4 < 2 ? (Words)moved << 16 & 0x87F00000 : (Words)moved & 0x87F00000);
        }
        Halves halves[2];
        const WideHalves bits = widen_signed_byte_pairs(weights + step / 2 * 2 * LANES) << 7 & 0xBF80;
        memcpy(halves, &bits, sizeof halves);
        return (Ints)from_fp16(halves[step % 2]);
    }
};
