// The one tile loop.
#pragma once

#include "prologue.h"

constexpr int PREFETCH_BYTES = 2048;
constexpr int PANELS_PER_TASK = 4;

struct Part {
    const uint8_t* panels;  // [ceil(n / 8), blocks, block bytes]
    const float* row_scales;  // [ceil(n / 8) * 8], or null
    int64_t n;
    float scale;
};

struct Product {
    Layout layout;
    const int32_t* tiles;  // [tiles, blocks, fields, tokens of the tile]
    int64_t m, blocks;
    float* y;
    int64_t y_stride;
};

// With few tokens the product waits on memory, and one core reads several distant runs faster than one.
constexpr int streams_for(int64_t m) { return m == 1 ? 4 : m <= 3 ? 2 : 1; }

// One tile of tokens times the panels first, first + spacing, and so on.
template <class Format, int TOKENS, int STREAMS>
__attribute__((noinline)) void multiply_tile(const Product& product, const Part& part, int64_t token, int64_t first,
                                             int64_t spacing) {
    const Layout layout = product.layout;
    const int64_t blocks = product.blocks, last_panel = divide_up(part.n, LANES) - 1;
    const int block_bytes = Format::block_bytes(layout);
    const uint8_t* panels[STREAMS];
    UNROLL for (int s = 0; s < STREAMS; s++) {
        panels[s] = part.panels + std::min(first + s * spacing, last_panel) * blocks * block_bytes;
    }

    Floats totals[STREAMS][TOKENS] = {};
    const int32_t* x = product.tiles + token * blocks * Format::FIELDS;
    for (int64_t offset = 0; offset < blocks * block_bytes; offset += block_bytes, x += Format::FIELDS * TOKENS) {
        UNROLL for (int s = 0; s < STREAMS; s++) {
            const uint8_t* weights = panels[s] + offset;
            UNROLL for (int line = 0; line <= Format::CODE_BYTES; line += 64) prefetch(weights, PREFETCH_BYTES + line);
            const int32_t* own_x = x;
            // Or the streams would share x's broadcasts, and a long block's do not fit in registers.
            if (Format::BLOCK > 32) asm volatile("" : "+r"(own_x));
            Format::template multiply<TOKENS>(layout, weights, own_x, totals[s]);
        }
    }

    UNROLL for (int s = 0; s < STREAMS; s++) {
        const int64_t row = (first + s * spacing) * LANES, rows = part.n - row;
        if (rows <= 0) break;
        const Floats scales = part.row_scales ? load<Floats>(part.row_scales + row) : splat(part.scale);
        UNROLL for (int t = 0; t < TOKENS; t++) {
            const Floats result = totals[s][t] * Format::UNIT * scales;
            float* to = product.y + (token + t) * product.y_stride + row;
            if (rows >= LANES) memcpy(to, &result, sizeof result);
            else memcpy(to, &result, rows * sizeof *to);
        }
    }
}

template <class Format, int TOKENS = LANES>
auto tile_function(int64_t tokens, int64_t m) {
    if constexpr (TOKENS > 1) {
        if (tokens < TOKENS) return tile_function<Format, TOKENS - 1>(tokens, m);
    }
    return m == TOKENS ? multiply_tile<Format, TOKENS, streams_for(TOKENS)> : multiply_tile<Format, TOKENS, 1>;
}

// Part p reads the tiles at p * tiles_stride, and writes its own columns of y.
template <class Format>
void gemm(Product product, const Part* parts, int64_t count, int64_t tiles_stride, int threads) {
#pragma omp parallel num_threads(threads) if (threads > 1) firstprivate(product)
    for (const Part* part = parts; part < parts + count; part++) {
        const int64_t spacing = divide_up(divide_up(part->n, LANES), streams_for(product.m));
        // Guided: long runs for the prefetcher at first, and short ones to finish together.
#pragma omp for schedule(guided) nowait
        for (int64_t task = 0; task < spacing; task += PANELS_PER_TASK) {
            // A task's panels stay in L2 while the tiles pass by.
            for (int64_t token = 0; token < product.m; token += LANES) {
                const auto multiply = tile_function<Format>(product.m - token, product.m);
                for (int64_t panel = task; panel < std::min<int64_t>(task + PANELS_PER_TASK, spacing); panel++) {
                    multiply(product, *part, token, panel, spacing);
                }
            }
        }
        product.tiles += tiles_stride;
        product.y += part->n;
    }
}
