// How each format is packed, and decoded in registers.
//
// Both products are sums down the columns of a block, so neither ends in a sum across lanes:
//
//              16 terms     LANES columns
//     keys     channels     tokens
//     values   tokens       channels
//
// A page of one head is a run of such blocks, strip after strip. A strip is all the blocks of the same columns.
#pragma once

#include "vectors.h"

constexpr int PAGE = 16, TERMS = 16, STEPS = TERMS / TERMS_A_STEP;

constexpr float e4m3_magnitude(int code) {
    const int exponent = code >> 3, mantissa = code & 7;
    return (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) / 512.0f;
}

struct E4m3Tables {
    alignas(64) uint8_t low[128], high[128];  // the bytes of each magnitude's bfloat16
    float values[256];

    E4m3Tables() {
        for (int code = 0; code < 128; code++) {
            values[code] = code == 127 ? __builtin_nanf("") : e4m3_magnitude(code);
            values[128 + code] = -values[code];
            const uint16_t bits = to_bfloat16(values[code]);
            low[code] = bits & 0xFF, high[code] = bits >> 8;
        }
    }
};
static const E4m3Tables E4M3;

// Each format has:
//     put(block, column, term, token, channel, scales)   copies one element from a token's row of the plain layout
//     Reader<IS_KEYS>(block).at(step)                    gives the operand of one step
struct Dense {
    static constexpr int BITS = 16, BYTES = 2 * TERMS * LANES;
    static constexpr float FACTOR = 1;

    template <bool IS_KEYS>
    static INLINE void put(uint8_t* block, int column, int term, const uint8_t* token, int channel, const uint8_t*) {
        memcpy(block + 2 * ((term / 2 * LANES + column) * 2 + term % 2), token + 2 * channel, 2);
    }

    template <bool IS_KEYS>
    struct Reader {
        const uint8_t* block;

        INLINE Operand at(int step) const {
#if HAS_PAIRS
            return load<Words>(block + step * sizeof(Words));
#else
            const Words pairs = load<Words>(block + step / 2 * sizeof(Words));
            return (Floats)(step % 2 ? pairs & 0xFFFF0000 : pairs << 16);
#endif
        }
    };
};

struct Fp8 {
    static constexpr int BITS = 8, BYTES = TERMS * LANES;
#if HAS_AVX2
    static constexpr float FACTOR = 256;  // moved into place, a code is the float16 of its value over this
#else
    static constexpr float FACTOR = 1;
#endif

    template <bool IS_KEYS>
    static INLINE void put(uint8_t* block, int column, int term, const uint8_t* token, int channel, const uint8_t*) {
#if HAS_PAIRS
        // 64 bytes hold two steps, in the order that interleaving within each 16 bytes undoes.
        block[term / 4 * 64 + column / 4 * 16 + term / 2 % 2 * 8 + column % 4 * 2 + term % 2] = token[channel];
#else
        block[term * LANES + column] = token[channel];
#endif
    }

    template <bool IS_KEYS>
    struct Reader {
        const uint8_t* block;

        INLINE Operand at(int step) const {
#if HAS_PAIRS
            // By table, since the product instruction would take a subnormal code for zero.
            const __m512i codes = load<__m512i>(block + step / 2 * 64);
            const __m512i low = look_up(E4M3.low, codes);
            const __m512i high = look_up(E4M3.high, codes) | (codes & _mm512_set1_epi8(char(0x80)));
            return (Words)(step % 2 ? _mm512_unpackhi_epi8(low, high) : _mm512_unpacklo_epi8(low, high));
#elif HAS_AVX2
            const __m128i codes = _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)(block + step * LANES)));
            return _mm256_cvtph_ps(_mm_slli_epi16(codes, 7) & _mm_set1_epi16(short(0xBFFF)));
#else
            Floats values;
            UNROLL for (int lane = 0; lane < LANES; lane++) values[lane] = E4M3.values[block[step * LANES + lane]];
            return values;
#endif
        }
    };

#if HAS_PAIRS
    static INLINE __m512i look_up(const uint8_t* table, __m512i codes) {
        return _mm512_permutex2var_epi8(load<__m512i>(table), codes, load<__m512i>(table + 64));
    }
#endif
};

// A lane's 32-bit word holds eight terms. Sixteen scales follow the codes, one for each token of the page.
struct Nvfp4 {
    static constexpr int BITS = 4, CODE_BYTES = TERMS * LANES / 2, BYTES = CODE_BYTES + PAGE;
    static constexpr float FACTOR = 1;

    template <bool IS_KEYS>
    static INLINE void put(uint8_t* block, int column, int term, const uint8_t* token, int channel,
                           const uint8_t* scales) {
        const int code = token[channel / 2] >> (channel % 2 * 4) & 15;
        block[(term / 8 * LANES + column) * 4 + term % 8 / 2] |= code << (term % 2 * 4);
        block[CODE_BYTES + (IS_KEYS ? column : term)] = scales[channel / 16];
    }

    template <bool IS_KEYS>
    struct Reader {
        const uint8_t* block;
        Floats by_column{};

        INLINE Reader(const uint8_t* block) : block(block) {
            if (IS_KEYS) by_column = decode_scales(block + CODE_BYTES);
        }

        // A code times its scale has six significant bits, so it is exact in bfloat16.
        INLINE Floats term(int term) const {
            const Floats codes = decode_e2m1(load<Words>(block + term / 8 * sizeof(Words)) >> (term % 8 * 4));
            return IS_KEYS ? codes * by_column : codes * E4M3.values[block[CODE_BYTES + term]];
        }

        INLINE Operand at(int step) const {
#if HAS_PAIRS
            return (Words)term(2 * step) >> 16 | (Words)term(2 * step + 1);
#else
            return term(step);
#endif
        }
    };

    static INLINE Floats decode_scales(const uint8_t* codes) {
#if HAS_PAIRS
        const __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(codes)), 7);
        return _mm512_cvtph_ps(wide & _mm256_set1_epi16(short(0xBFFF))) * 256;
#else
        return Fp8::Reader<true>{codes}.at(0) * Fp8::FACTOR;
#endif
    }

    // Of each lane's lowest four bits.
    static INLINE Floats decode_e2m1(Words codes) {
        static constexpr float VALUES[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
#if HAS_PAIRS
        return _mm512_permutexvar_ps((__m512i)codes, load<Floats>(VALUES));
#elif HAS_AVX2
        return (Floats)((Words)_mm256_permutevar8x32_ps(load<Floats>(VALUES), (__m256i)codes) | (codes & 8) << 28);
#else
        Floats values;
        UNROLL for (int lane = 0; lane < LANES; lane++) values[lane] = VALUES[codes[lane] & 15];
        return values;
#endif
    }
};

template <class Format>
constexpr int64_t page_bytes(int64_t head_dim) {
    return head_dim / LANES * Format::BYTES;
}

// From one head's page as it is given: codes [PAGE, head_dim], and scales [PAGE, head_dim / 16].
template <class Format, bool IS_KEYS>
void pack_page(const uint8_t* codes, const uint8_t* scales, int head_dim, uint8_t* page) {
    memset(page, 0, page_bytes<Format>(head_dim));
    const int strips = (IS_KEYS ? PAGE : head_dim) / LANES, blocks = IS_KEYS ? head_dim / TERMS : 1;
    for (int strip = 0; strip < strips; strip++)
        for (int block = 0; block < blocks; block++, page += Format::BYTES)
            for (int column = 0; column < LANES; column++) {
                UNROLL for (int term = 0; term < TERMS; term++) {
                    const int across = strip * LANES + column, along = block * TERMS + term;
                    const int token = IS_KEYS ? across : along, channel = IS_KEYS ? along : across;
                    Format::template put<IS_KEYS>(page, column, term, codes + token * (head_dim * Format::BITS / 8),
                                                  channel, scales ? scales + token * (head_dim / 16) : nullptr);
                }
            }
}
