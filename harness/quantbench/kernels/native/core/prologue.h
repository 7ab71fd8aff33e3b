// What happens to x before the product: ParoQuant's rotation, and encoding into tiles.
// Both work on one stretch of K at a time, with one token in each lane.
#pragma once

#include <algorithm>
#include <vector>

#include "formats.h"

constexpr int STRETCH = 128;  // a multiple of every block and rotation group

struct Turn {  // one pair in one round
    float cos, sin;
};

struct Rotation {
    const float* channel_scales;  // [K]
    const Turn* turns;  // [stretches, rounds, 64]
    const uint8_t* pairs;  // [stretches, rounds, 128], counted from the start of the stretch
    int64_t rounds;
};

struct Stretch {
    int64_t first_token, first_k;
    int tokens, length;
    TileFloats values[STRETCH];
    TileInts largest_of_tokens;  // over all of K. Only INT8 needs it

    void read(const float* x, int64_t k) {
        if (tokens == TILE_TOKENS && length == STRETCH) {  // one store for each vector, and not eight
            for (int i = 0; i < STRETCH; i++) {
                const float* at = x + first_token * k + first_k + i;
                values[i] = TileFloats{at[0], at[k], at[2 * k], at[3 * k], at[4 * k], at[5 * k], at[6 * k], at[7 * k]};
            }
            return;
        }
        memset(values, 0, sizeof values);
        for (int t = 0; t < tokens; t++) {
            for (int i = 0; i < length; i++) values[i][t] = x[(first_token + t) * k + first_k + i];
        }
    }

    void write(float* x, int64_t k) const {
        for (int t = 0; t < tokens; t++) {
            for (int i = 0; i < length; i++) x[(first_token + t) * k + first_k + i] = values[i][t];
        }
    }

    // One compiled copy, so that the two-pass and the fused prologue round alike.
    __attribute__((noinline)) void rotate(const Rotation& rotation) {
        const int64_t rounds = rotation.rounds;
        const int half = length / 2;
        const Turn* turns = rotation.turns + first_k / 2 * rounds;
        const uint8_t* pairs = rotation.pairs + first_k * rounds;
        for (int i = 0; i < length; i++) values[i] *= rotation.channel_scales[first_k + i];
        for (int64_t round = 0; round < rounds; round++, turns += STRETCH / 2, pairs += STRETCH) {
            for (int pair = 0; pair < half; pair++) {
                TileFloats &first = values[pairs[2 * pair]], &second = values[pairs[2 * pair + 1]];
                const TileFloats a = first, b = second;
                const auto [cos, sin] = turns[pair];
                first = cos * a + sin * b;
                second = cos * b - sin * a;
            }
        }
    }

    // tiles: [tiles, blocks, fields, tokens of the tile]
    template <class Format>
    void encode(int32_t* tiles, int64_t blocks) const {
        for (int i = 0; i < length; i += Format::BLOCK) {
            TileInts fields[Format::FIELDS];
            const TileInts largest = Format::KIND == INT8 ? largest_of_tokens : largest_of(values + i, Format::BLOCK);
            Format::encode_tokens(values + i, largest, fields);
            int32_t* to = tiles + (first_token * blocks + (first_k + i) / Format::BLOCK * tokens) * Format::FIELDS;
            for (const TileInts& field : fields) {
                if (tokens == TILE_TOKENS) memcpy(to, &field, sizeof field);
                else
                    for (int t = 0; t < tokens; t++) to[t] = field[t];
                to += tokens;
            }
        }
    }
};

INLINE int64_t divide_up(int64_t length, int64_t step) { return (length + step - 1) / step; }

// As largest_of gives them, for x [m, k]. Padded to whole tiles.
inline std::vector<int32_t> largest_of_rows(const float* x, int64_t m, int64_t k, int threads) {
    std::vector<int32_t> rows(divide_up(m, TILE_TOKENS) * TILE_TOKENS);
#pragma omp parallel for num_threads(threads) if (threads > 1 && m > 1)
    for (int64_t row = 0; row < m; row++) {
        int32_t largest = 0;
#pragma omp simd reduction(max : largest)
        for (int64_t i = 0; i < k; i++) {
            const int32_t size = load<int32_t>(x + row * k + i) & 0x7FFFFFFF;
            largest = size > largest ? size : largest;
        }
        rows[row] = largest;
    }
    return rows;
}

template <class Action>
void for_each_stretch(int64_t m, int64_t k, int64_t parts, int threads, Action action) {
    const int64_t tiles = divide_up(m, TILE_TOKENS), stretches = divide_up(k, STRETCH);
#pragma omp parallel for num_threads(threads) if (threads > 1) collapse(3)
    for (int64_t part = 0; part < parts; part++) {
        for (int64_t tile = 0; tile < tiles; tile++) {
            for (int64_t index = 0; index < stretches; index++) {
                Stretch stretch;
                stretch.first_token = tile * TILE_TOKENS;
                stretch.first_k = index * STRETCH;
                stretch.tokens = std::min<int64_t>(TILE_TOKENS, m - stretch.first_token);
                stretch.length = std::min<int64_t>(STRETCH, k - stretch.first_k);
                action(part, stretch);
            }
        }
    }
}
