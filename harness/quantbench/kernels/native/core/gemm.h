// The tile loops.
#pragma once

#include "prologue.h"

constexpr int PANELS_PER_TASK = 3;

struct Part {
    const uint8_t* panels;  // [ceil(n / LANES), blocks, block bytes]
    const float* row_scales;  // [ceil(n / LANES) * LANES], or null
    int64_t n;
    float scale;
    const uint8_t* least_exponents;  // [ceil(n / LANES)], for MXFP4: see NarrowMxfp4

    int64_t at_most_last(int64_t panel) const { return std::min(panel, divide_up(n, LANES) - 1); }
};

struct Product {
    Layout layout;
    const int32_t* tiles;  // [tiles, blocks, fields, tokens of the tile]
    int64_t m, blocks;
    float* y;
    int64_t y_stride;
};

// With few tokens the product waits on memory, and one core reads several distant runs faster than one.
template <class Format>
constexpr int streams_for(int64_t m) {
    const int most = Format::KIND == FP8 ? 2 : 4;  // its decoding needs the registers
    return std::min(most, (m == 1 ? 32 : m <= 3 ? 16 : LANES) / LANES);
}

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

// Only `step` is known to the compiler.
template <class Format>
INLINE Ints decode(const uint8_t* weights, int start, int step) {
    return Format::decode(weights + start * (Format::CODE_BYTES / Format::STEPS), step);
}

// After those of the codes: a prefetch out of order costs a third of the bandwidth.
template <class Format>
INLINE void prefetch_scales(const uint8_t* weights) {
    prefetch<PREFETCH_INTO>(weights, PREFETCH_BYTES + Format::CODE_BYTES);
}

// One tile of tokens times the panels first, first + spacing, and so on.
template <class Format, int TOKENS, int STREAMS>
__attribute__((noinline)) void multiply_tile(const Product& product, const Part& part, int64_t token, int64_t first,
                                             int64_t spacing) {
    const Layout layout = product.layout;
    const int64_t blocks = product.blocks;
    const int block_bytes = Format::block_bytes(layout);
    const uint8_t* panels[STREAMS];
    UNROLL for (int s = 0; s < STREAMS; s++) {
        panels[s] = part.panels + part.at_most_last(first + s * spacing) * blocks * block_bytes;
    }

    // Streams take turns by the block. Where a block is long, they take turns within it.
    constexpr int PANELS = Format::CODE_BYTES > 64 * LANES ? STREAMS : 1;
    Floats totals[STREAMS / PANELS][TOKENS][PANELS] = {};
    const int32_t* x = product.tiles + token * blocks * Format::FIELDS;
    for (int64_t offset = 0; offset < blocks * block_bytes; offset += block_bytes, x += Format::FIELDS * TOKENS) {
        UNROLL for (int turn = 0; turn < STREAMS / PANELS; turn++) {
            const uint8_t* weights[PANELS];
            Factors factors[PANELS];
            UNROLL for (int p = 0; p < PANELS; p++) {
                const uint8_t* block = panels[turn * PANELS + p] + offset;
                asm("" : "+r"(block));  // or each prefetch gets a pointer of its own, and they spill
                weights[p] = block, factors[p] = Format::factors(layout, block + Format::CODE_BYTES);
            }
            const int32_t* own_x = x;
            // Or the turns would share x's broadcasts, and a long block's do not fit in registers.
            if (Format::BLOCK > 32) asm volatile("" : "+r"(own_x));
            const auto codes = [&](int start, int step, int p) ALWAYS {
                return decode<Format>(weights[p], start, step);
            };
            Format::template multiply<TOKENS, PANELS, TOKENS>(codes, factors, own_x, totals[turn]);
            UNROLL for (int p = 0; p < PANELS; p++) prefetch_scales<Format>(weights[p]);
        }
    }

    UNROLL for (int turn = 0; turn < STREAMS / PANELS; turn++) {
        FOR_SUMS(t, p) {
            const int64_t panel = first + (turn * PANELS + p) * spacing;
            write_totals<Format>(product, part, token + t, panel, totals[turn][t][p]);
        }
    }
}

template <class Format, int TOKENS = TILE_TOKENS>
auto tile_function(int64_t tokens, int64_t m) {
    if constexpr (TOKENS > 1) {
        if (tokens < TOKENS) return tile_function<Format, TOKENS - 1>(tokens, m);
    }
    constexpr int STREAMS = streams_for<Format>(TOKENS);
    return m == TOKENS ? multiply_tile<Format, TOKENS, STREAMS> : multiply_tile<Format, TOKENS, 1>;
}

constexpr int SHARING_PANELS = 2, MOST_SHARING_TOKENS = 64;

// Whole tiles of tokens times the panels first, first + spacing, and so on. The panels share each broadcast of x, and
// the tokens share the decoding of each block, which waits for them in L1.
template <class Format>
__attribute__((noinline)) void multiply_shared(const Product& product, const Part& part, int64_t first_token,
                                               int64_t tokens, int64_t first, int64_t spacing) {
    constexpr int PANELS = SHARING_PANELS, TOKENS = LANES / 2;  // their sums take half of the registers
    constexpr int TILE_BLOCK = Format::FIELDS * TILE_TOKENS;
    constexpr bool IS_NARROW = std::is_same_v<Format, NarrowMxfp4>;
    const Layout layout = product.layout;
    const int64_t blocks = product.blocks;
    const int block_bytes = Format::block_bytes(layout);
    const uint8_t* weights[PANELS];
    Words least[PANELS];
    UNROLL for (int p = 0; p < PANELS; p++) {
        const int64_t panel = part.at_most_last(first + p * spacing);
        weights[p] = part.panels + panel * blocks * block_bytes;
        if (IS_NARROW) least[p] = Words{} + part.least_exponents[panel];
    }

    Ints decoded[Format::STEPS][PANELS];
    Factors factors[PANELS];
    Floats totals[MOST_SHARING_TOKENS][PANELS];
    memset(totals, 0, tokens * sizeof *totals);
    const auto stored = [&](int start, int step, int p) ALWAYS { return decoded[start + step][p]; };
    // The first tokens decode as they multiply, so that memory and the multiplier are busy together.
    const auto decoding = [&](int start, int step, int p) ALWAYS {
        return decoded[start + step][p] = decode<Format>(weights[p], start, step);
    };
    const int32_t* x = product.tiles + first_token * blocks * Format::FIELDS;
    for (int64_t block = 0; block < blocks; block++, x += TILE_BLOCK) {
        UNROLL for (int p = 0; p < PANELS; p++) {
            if constexpr (IS_NARROW) factors[p] = Format::factors(least[p], weights[p] + Format::CODE_BYTES);
            else factors[p] = Format::factors(layout, weights[p] + Format::CODE_BYTES);
        }
        Format::template multiply<TOKENS, PANELS, TILE_TOKENS>(decoding, factors, x, totals);
        UNROLL for (int p = 0; p < PANELS; p++) prefetch_scales<Format>(weights[p]);
        const auto multiply_stored = [&](int64_t token) ALWAYS {
            asm("" : "+m"(decoded), "+m"(factors));  // or they are hoisted into registers, and spill
            const int32_t* own_x = x + token / TILE_TOKENS * blocks * TILE_BLOCK + token % TILE_TOKENS;
            asm("" : "+r"(own_x));
            // The core follows a long block of x by itself, once it has seen its start.
            if (Format::BLOCK > 32 && token % TILE_TOKENS) {
                UNROLL for (int line = 0; line < 6; line++) prefetch(own_x, TILE_BLOCK * sizeof *x + 64 * line);
            }
            Format::template multiply<TOKENS, PANELS, TILE_TOKENS, true>(stored, factors, own_x, totals + token);
        };
        // MXFP4's blocks are so short that starting a loop of one turn costs 2%.
        if (IS_NARROW && tokens == 2 * TOKENS) multiply_stored(TOKENS);
        else
            for (int64_t token = TOKENS; token < tokens; token += TOKENS) multiply_stored(token);
        UNROLL for (int p = 0; p < PANELS; p++) weights[p] += block_bytes;
    }

    for (int64_t token = 0; token < tokens; token++) {
        for (int p = 0; p < PANELS; p++) {
            const Floats sums = IS_NARROW ? totals[token][p] * from_e8m0(least[p]) : totals[token][p];
            write_totals<Format>(product, part, first_token + token, first + p * spacing, sums);
        }
    }
}

// Wide vectors have the registers to take one tile without sharing.
template <class Format>
constexpr bool is_shared(int64_t m) {
    return Format::SHARES_FROM && m >= Format::SHARES_FROM + (LANES > 8);
}

// A part is cut into tasks, which start at every PANELS_PER_TASK-th panel below this.
template <class Format>
INLINE int64_t task_span(const Product& product, const Part& part) {
    const int streams = is_shared<Format>(product.m) ? SHARING_PANELS : streams_for<Format>(product.m);
    return divide_up(divide_up(part.n, LANES), streams);
}

// The whole tiles times one panel of each stream. Returns how many tokens it took.
template <class Format>
int64_t share_tiles(const Product& product, const Part& part, int64_t first, int64_t spacing) {
    using Shared = std::conditional_t<Format::KIND == MXFP4, NarrowMxfp4, Format>;
    for (int p = 0; Format::KIND == MXFP4 && p < SHARING_PANELS; p++) {
        if (part.least_exponents[part.at_most_last(first + p * spacing)] == NarrowMxfp4::TOO_WIDE) return 0;
    }
    const int64_t whole = product.m / TILE_TOKENS * TILE_TOKENS;
    for (int64_t token = 0; token < whole; token += MOST_SHARING_TOKENS) {
        const int64_t tokens = std::min<int64_t>(MOST_SHARING_TOKENS, whole - token);
        multiply_shared<Shared>(product, part, token, tokens, first, spacing);
    }
    return whole;
}

// All tokens times one task's panels, which stay in L2 while the tiles pass by.
template <class Format>
void multiply_task(const Product& product, const Part& part, int64_t task) {
    [[maybe_unused]] const KeepSubnormals guard{};
    const int64_t span = task_span<Format>(product, part), end = std::min<int64_t>(task + PANELS_PER_TASK, span);
    const auto tile_by_tile = [&](int64_t token, int64_t first, int64_t past, int64_t step) {
        for (; token < product.m; token += TILE_TOKENS) {
            const auto multiply = tile_function<Format>(product.m - token, product.m);
            for (int64_t panel = first; panel < past; panel += step) multiply(product, part, token, panel, span);
        }
    };
    if (!is_shared<Format>(product.m)) return tile_by_tile(0, task, end, 1);
    if constexpr (Format::SHARES_FROM > 0) {
        for (int64_t first = task; first < end; first++)
            tile_by_tile(share_tiles<Format>(product, part, first, span), first, divide_up(part.n, LANES), span);
    }
}

// Part p reads the tiles at p * tiles_stride, and writes its own columns of y.
template <class Format>
void gemm(Product product, const Part* parts, int64_t count, int64_t tiles_stride, int threads) {
#pragma omp parallel num_threads(threads) if (threads > 1) firstprivate(product)
    for (const Part* part = parts; part < parts + count; part++) {
        const int64_t span = task_span<Format>(product, *part);
        // Guided: long runs for the prefetcher at first, and short ones to finish together.
#pragma omp for schedule(guided) nowait
        for (int64_t task = 0; task < span; task += PANELS_PER_TASK) multiply_task<Format>(product, *part, task);
        product.tiles += tiles_stride;
        product.y += part->n;
    }
}
