// Flash decoding for one KV head: a chunk of pages at a time, with a running maximum.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "blocks.h"

constexpr int CHUNK = 8;    // pages
constexpr int INTO_L2 = 2;  // what is prefetched would not fit in L1 beside what is in use

// One KV head's keys or values in each page of a chunk. Past the last page, that one is repeated.
struct Pages {
    const uint8_t* at[CHUNK];
};

// A group's state, for some of its heads.
struct Heads {
    const Factor* q;  // [blocks, heads, TERMS]
    float* largest;   // [heads]
    float* total;     // [heads, LANES]
    float* out;       // [heads, head_dim]
};

// The tokens of a chunk that count, from its first slot.
struct Span {
    int first, end;
};

// Two strips at once, which share each factor. `ahead` are blocks that are read later.
template <class Format, int HEADS, bool IS_KEYS>
INLINE void add_blocks(Floats (&sums)[HEADS][2], const uint8_t* const (&blocks)[2], const uint8_t* const (&ahead)[2],
                       const Factor* factors) {
    const typename Format::template Reader<IS_KEYS> left{blocks[0]}, right{blocks[1]};
    UNROLL for (int step = 0; step < STEPS; step++) {
        // Pages are scattered, so the hardware cannot tell what comes next.
        constexpr int LINES = (Format::BYTES + 63) / 64, EVERY = STEPS / LINES;
        if (step % EVERY == 0 && step / EVERY < LINES) {
            __builtin_prefetch(ahead[0] + step / EVERY * 64, 0, INTO_L2);
            __builtin_prefetch(ahead[1] + step / EVERY * 64, 0, INTO_L2);
        }
        const Operand first = left.at(step), second = right.at(step);
        UNROLL for (int head = 0; head < HEADS; head++) {
            const Factor* factor = factors + head * TERMS + step * TERMS_A_STEP;
            sums[head][0] = multiply_add(sums[head][0], first, factor);
            sums[head][1] = multiply_add(sums[head][1], second, factor);
        }
    }
}

using Scores = float[MOST_HEADS][CHUNK * PAGE];

template <class Format, int HEADS>
void score_keys(const Pages& keys, const Pages& ahead, int pages, int head_dim, const Factor* q, Scores& scores) {
    constexpr int STRIPS = PAGE / LANES;  // of a page
    const int strip_bytes = head_dim / TERMS * Format::BYTES;
    for (int strip = 0; strip < pages * STRIPS; strip += 2) {
        const int page[2] = {strip / STRIPS, (strip + 1) / STRIPS};
        int at[2] = {strip % STRIPS * strip_bytes, (strip + 1) % STRIPS * strip_bytes};
        Floats sums[HEADS][2];
        UNROLL for (int head = 0; head < HEADS; head++) sums[head][0] = sums[head][1] = Floats{};
        for (int block = 0; block < head_dim / TERMS; block++, at[0] += Format::BYTES, at[1] += Format::BYTES)
            add_blocks<Format, HEADS, true>(sums, {keys.at[page[0]] + at[0], keys.at[page[1]] + at[1]},
                                            {ahead.at[page[0]] + at[0], ahead.at[page[1]] + at[1]},
                                            q + block * HEADS * TERMS);
        UNROLL for (int head = 0; head < HEADS; head++) {
            store(scores[head] + strip * LANES, sums[head][0]);
            store(scores[head] + (strip + 1) * LANES, sums[head][1]);
        }
    }
}

// From scores to weights [pages, heads, PAGE]. `fades` is what each head's earlier sums are multiplied by.
inline void weigh(Scores& scores, int heads, int pages, Span span, float scale, const Heads& state, Factor* weights,
                  float* fades) {
    for (int head = 0; head < heads; head++) {
        float* own = scores[head];
        std::fill(own, own + span.first, -INFINITY);
        std::fill(own + span.end, own + pages * PAGE, -INFINITY);
        Floats tops = load<Floats>(own);
        for (int token = LANES; token < pages * PAGE; token += LANES) tops = larger(tops, load<Floats>(own + token));
        const float top = std::max(largest_lane(tops) * scale, state.largest[head]);
        fades[head] = top == state.largest[head] ? 1 : power_of_two(Floats{} + (state.largest[head] - top))[0];
        state.largest[head] = top;
        Floats total = load<Floats>(state.total + head * LANES) * fades[head];
        for (int token = 0; token < pages * PAGE; token += LANES) {
            const Floats weight = power_of_two(load<Floats>(own + token) * scale - top);
            store_factors(weights + (token / PAGE * heads + head) * PAGE + token % PAGE, weight);
            total += weight;
        }
        store(state.total + head * LANES, total);
    }
}

template <class Format, int HEADS>
void add_values(const Pages& values, const Pages& ahead, int pages, int head_dim, const Factor* weights,
                const float* fades, float* out) {
    const int strips = head_dim / LANES;
    for (int first = 0; first < strips; first += 2) {
        const int strip[2] = {first, std::min(first + 1, strips - 1)};  // an odd last one is done twice over
        const int at[2] = {strip[0] * Format::BYTES, strip[1] * Format::BYTES};
        Floats sums[HEADS][2];
        UNROLL for (int head = 0; head < HEADS; head++) {
            sums[head][0] = load<Floats>(out + head * head_dim + strip[0] * LANES) * fades[head];
            sums[head][1] = load<Floats>(out + head * head_dim + strip[1] * LANES) * fades[head];
        }
        for (int page = 0; page < pages; page++)
            add_blocks<Format, HEADS, false>(sums, {values.at[page] + at[0], values.at[page] + at[1]},
                                             {ahead.at[page] + at[0], ahead.at[page] + at[1]},
                                             weights + page * HEADS * PAGE);
        UNROLL for (int head = 0; head < HEADS; head++) {
            store(out + head * head_dim + strip[0] * LANES, sums[head][0]);
            store(out + head * head_dim + strip[1] * LANES, sums[head][1]);
        }
    }
}

// A weight of zero does not hide a NaN in an unused slot. So such a page is read from a copy, with zeros there.
template <class Format>
const uint8_t* with_only(Span used, const uint8_t* page, int head_dim, std::vector<uint8_t>& copy) {
    if (used.first <= 0 && used.end >= PAGE) return page;
    static constexpr uint8_t ZEROS[2] = {};
    copy.assign(page, page + page_bytes<Format>(head_dim));
    for (int token = 0; token < PAGE; token++) {
        if (token >= used.first && token < used.end) continue;
        for (int channel = 0; channel < head_dim; channel++)
            Format::template put<false>(&copy[channel / LANES * Format::BYTES], channel % LANES, token, ZEROS, 0, ZEROS);
    }
    return copy.data();
}

struct Chunk {
    Pages keys, values;
    Pages next_keys, next_values;  // of the next KV head, or of the next chunk's first
    int pages;
    Span span;
};

// `scale` turns a product into a score to base 2.
template <class Format, int HEADS = MOST_HEADS>
void attend_chunk(int heads, const Chunk& chunk, int head_dim, float scale, const Heads& state) {
    if constexpr (HEADS > 1) {
        if (heads < HEADS) return attend_chunk<Format, HEADS - 1>(heads, chunk, head_dim, scale, state);
    }
    alignas(64) Scores scores;
    alignas(64) Factor weights[CHUNK * HEADS * PAGE];
    float fades[HEADS];
    score_keys<Format, HEADS>(chunk.keys, chunk.next_keys, chunk.pages, head_dim, state.q, scores);
    weigh(scores, HEADS, chunk.pages, chunk.span, scale, state, weights, fades);
    thread_local std::vector<uint8_t> copies[2];
    Pages values = chunk.values;
    const int last = chunk.pages - 1;
    values.at[0] = with_only<Format>(chunk.span, values.at[0], head_dim, copies[0]);
    if (last) values.at[last] = with_only<Format>({0, chunk.span.end - last * PAGE}, values.at[last], head_dim, copies[1]);
    add_values<Format, HEADS>(values, chunk.next_values, chunk.pages, head_dim, weights, fades, state.out);
}
