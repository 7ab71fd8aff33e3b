// The tile loops.
#pragma once

#include "prologue.h"

constexpr int PANELS_PER_TASK = 3;

struct Part {
    const uint8_t* panels;  // [ceil(n / LANES), blocks, block bytes]
    const float* row_scales;  // [ceil(n / LANES) * LANES], or null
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
constexpr int streams_for(int64_t m) { return (m == 1 ? 32 : m <= 3 ? 16 : LANES) / LANES; }

template <class Format>
INLINE void write_totals(const Product& product, const Part& part, int64_t token, int64_t panel, Floats totals) {
    const int64_t row = panel * LANES, rows = part.n - row;
    if (rows <= 0) return;
    totals *= Format::UNIT;
    totals *= part.row_scales ? load<Floats>(part.row_scales + row) : splat(part.scale);
    float* to = product.y + token * product.y_stride + row;
    if (rows >= LANES) memcpy(to, &totals, sizeof totals);
    else memcpy(to, &totals, rows * sizeof *to);
}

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
            asm("" : "+r"(weights));  // or each prefetch gets a pointer of its own, and they spill
            prefetch<PREFETCH_INTO>(weights, PREFETCH_BYTES + Format::CODE_BYTES);  // the scales
            const int32_t* own_x = x;
            // Or the streams would share x's broadcasts, and a long block's do not fit in registers.
            if (Format::BLOCK > 32) asm volatile("" : "+r"(own_x));
            Format::template multiply<TOKENS>(layout, weights, own_x, totals[s]);
        }
    }

    UNROLL for (int s = 0; s < STREAMS; s++) {
        const int64_t panel = first + s * spacing;
        UNROLL for (int t = 0; t < TOKENS; t++) write_totals<Format>(product, part, token + t, panel, totals[s][t]);
    }
}

template <class Format, int TOKENS = TILE_TOKENS>
auto tile_function(int64_t tokens, int64_t m) {
    if constexpr (TOKENS > 1) {
        if (tokens < TOKENS) return tile_function<Format, TOKENS - 1>(tokens, m);
    }
    return m == TOKENS ? multiply_tile<Format, TOKENS, streams_for(TOKENS)> : multiply_tile<Format, TOKENS, 1>;
}

// Decoding FP8 costs as much as multiplying a few tokens, so for more than a tile it is done once, into L1.
constexpr int DECODED_DEPTH = 32, DECODED_TOKENS = 128;
constexpr int TOKENS_IN_REGISTERS = LANES / 2;  // with their sums for three panels, they take 12 of 16, or 24 of 32
using Decoded = Floats[PANELS_PER_TASK];

// x is [DECODED_DEPTH, stride], and weights(k, panel) gives a vector.
template <int TOKENS = TOKENS_IN_REGISTERS, class Weights>
INLINE void add_products(Weights weights, const int32_t* x, int64_t stride, int64_t tokens, Decoded* totals) {
    if constexpr (TOKENS > 1) {
        if (tokens < TOKENS) return add_products<TOKENS - 1>(weights, x, stride, tokens, totals);
    }
    Decoded sums[TOKENS];
    UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int p = 0; p < PANELS_PER_TASK; p++) sums[t][p] = totals[t][p];
    for (int k = 0; k < DECODED_DEPTH; k++, x += stride) {
        prefetch(x, 2 * DECODED_DEPTH * TILE_TOKENS * sizeof *x);
        Decoded own;
        UNROLL for (int p = 0; p < PANELS_PER_TASK; p++) own[p] = weights(k, p);
        UNROLL for (int t = 0; t < TOKENS; t++) {
            const Floats value = splat(load<float>(x + t));
            UNROLL for (int p = 0; p < PANELS_PER_TASK; p++) sums[t][p] += own[p] * value;
        }
    }
    UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int p = 0; p < PANELS_PER_TASK; p++) totals[t][p] = sums[t][p];
}

// Up to DECODED_TOKENS tokens times one task's panels.
template <class Format>
void multiply_decoded(const Product& product, const Part& part, int64_t first_token, int64_t first_panel) {
    const int64_t depth = product.blocks * Format::BLOCK, last_panel = divide_up(part.n, LANES) - 1;
    const int64_t tokens = std::min<int64_t>(DECODED_TOKENS, product.m - first_token);
    const int block_bytes = Format::block_bytes(product.layout);
    Decoded weights[DECODED_DEPTH], totals[DECODED_TOKENS];
    memset(totals, 0, tokens * sizeof *totals);
    for (int64_t k = 0; k < depth; k += DECODED_DEPTH) {
        const int within = k % Format::BLOCK;
        const uint8_t* blocks[PANELS_PER_TASK];
        UNROLL for (int p = 0; p < PANELS_PER_TASK; p++) {
            const int64_t panel = std::min(first_panel + p, last_panel);
            blocks[p] = part.panels + (panel * product.blocks + k / Format::BLOCK) * block_bytes;
        }
        // The first tokens decode as they multiply, so that memory and the multiplier are busy together.
        const auto decoding = [&](int i, int p) {
            prefetch<PREFETCH_INTO>(blocks[p], (within + i) * LANES + PREFETCH_BYTES / 2);
            return weights[i][p] = Format::decode(blocks[p], within + i);
        };
        for (int64_t token = 0; token < tokens; token += TOKENS_IN_REGISTERS) {
            const int64_t tile = token / TILE_TOKENS * TILE_TOKENS;
            const int64_t stride = std::min<int64_t>(TILE_TOKENS, tokens - tile);
            const int32_t* x = product.tiles + (first_token + tile) * depth + k * stride + token - tile;
            if (token == 0) add_products(decoding, x, stride, tokens, totals);
            else add_products([&](int i, int p) { return weights[i][p]; }, x, stride, tokens - token, totals + token);
        }
    }
    for (int64_t token = 0; token < tokens; token++) {
        for (int p = 0; p < PANELS_PER_TASK; p++)
            write_totals<Format>(product, part, first_token + token, first_panel + p, totals[token][p]);
    }
}

// A part is cut into tasks, which start at every PANELS_PER_TASK-th panel below this.
INLINE int64_t task_span(const Product& product, const Part& part) {
    return divide_up(divide_up(part.n, LANES), streams_for(product.m));
}

// All tokens times one task's panels, which stay in L2 while the tiles pass by.
template <class Format>
void multiply_task(const Product& product, const Part& part, int64_t task) {
    if constexpr (Format::IS_FLOAT) {
        if (product.m > TILE_TOKENS) {
            for (int64_t token = 0; token < product.m; token += DECODED_TOKENS)
                multiply_decoded<Format>(product, part, token, task);
            return;
        }
    }
    const int64_t span = task_span(product, part);
    for (int64_t token = 0; token < product.m; token += TILE_TOKENS) {
        const auto multiply = tile_function<Format>(product.m - token, product.m);
        for (int64_t panel = task; panel < std::min<int64_t>(task + PANELS_PER_TASK, span); panel++) {
            multiply(product, part, token, panel, span);
        }
    }
}

// Part p reads the tiles at p * tiles_stride, and writes its own columns of y.
template <class Format>
void gemm(Product product, const Part* parts, int64_t count, int64_t tiles_stride, int threads) {
#pragma omp parallel num_threads(threads) if (threads > 1) firstprivate(product)
    for (const Part* part = parts; part < parts + count; part++) {
        const int64_t span = task_span(product, *part);
        // Guided: long runs for the prefetcher at first, and short ones to finish together.
#pragma omp for schedule(guided) nowait
        for (int64_t task = 0; task < span; task += PANELS_PER_TASK) multiply_task<Format>(product, *part, task);
        product.tiles += tiles_stride;
        product.y += part->n;
    }
}
