// A layer's routed experts in one parallel region. The products are gemm.h's tasks, from all experts in one list.
#pragma once

#include <vector>

#include "gemm.h"

// Keep in step with packed_experts.py.
enum Gating : int32_t { SILU, GELU_TANH, GPT_OSS };

struct Expert {
    Layout gate_up_layout, down_layout;  // of one format, but int4's scales may differ in type
    Part gate, up, down;
};

struct MoeLayer {
    const Expert* experts;
    const float *gate_up_biases, *down_biases;  // [experts, 2 * width] and [experts, hidden], or null
    const Rotation* rotations;  // of x, and of what down takes; or null. All experts share them
    int64_t count, top_k, hidden, width;
    Gating gating;
};

constexpr int64_t TOKENS_AT_ONCE = 512;  // bounds the scratch, at a size where weights are no longer the cost

INLINE Floats at_most(Floats values, float limit) { return values > limit ? splat(limit) : values; }
INLINE Floats within(Floats values, float limit) { return -at_most(-at_most(values, limit), limit); }

INLINE Floats sigmoid(Floats z) {
    // exp(-z) = 2^n * exp(r), with |r| <= ln(2) / 2. Adding 1.5 * 2^23 leaves n in the low bits.
    const Floats x = within(-z, 80), shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Floats series = splat(1);
    UNROLL for (int term = 7; term > 0; term--) series = 1 + series * r * (1.0f / term);
    return 1 / (1 + (Floats)((Words)series + ((Words)shifted << 23)));
}

INLINE Floats gated(Gating gating, Floats gate, Floats up) {
    if (gating == SILU) return gate * sigmoid(gate) * up;
    // (1 + tanh(z)) / 2 is sigmoid(2z).
    if (gating == GELU_TANH) return gate * sigmoid(1.59576912f * gate * (1 + 0.044715f * gate * gate)) * up;
    gate = at_most(gate, 7);
    return gate * sigmoid(1.702f * gate) * (within(up, 7) + 1);
}

// The pairs of a token and an expert, in the order of their experts.
struct Pairs {
    struct Group {
        int64_t expert, first, size;
    };
    std::vector<Group> groups;  // of the experts that were hit
    std::vector<int32_t> tokens;  // of each pair
    std::vector<int32_t> places;  // [m, top_k]: each slot's pair

    Pairs(const MoeLayer& layer, const int32_t* ids, int64_t m) : places(m * layer.top_k) {
        std::vector<int32_t> next(layer.count);
        for (size_t slot = 0; slot < places.size(); slot++) {
            if (ids[slot] >= 0) next[ids[slot]]++;
        }
        int64_t total = 0;
        for (int64_t expert = 0; expert < layer.count; expert++) {
            const int64_t size = next[expert];
            if (size) groups.push_back({expert, total, size});
            next[expert] = total;
            total += size;
        }
        tokens.resize(total);
        for (size_t slot = 0; slot < places.size(); slot++) {
            if (ids[slot] >= 0) tokens[places[slot] = next[ids[slot]]++] = slot / layer.top_k;
        }
    }
};

// Each step shares its work among the threads of the region that calls it, and ends when all are done.
template <class Format>
struct MoeCall {
    const MoeLayer& layer;
    const Pairs& pairs;
    const int64_t m, groups = pairs.groups.size();
    const int64_t x_blocks = divide_up(layer.hidden, Format::BLOCK), x_words = x_blocks * Format::FIELDS;
    const int64_t gated_blocks = divide_up(layer.width, Format::BLOCK), gated_words = gated_blocks * Format::FIELDS;
    const int64_t half = divide_up(layer.width, LANES) * LANES;  // of a row of gate_up
    // Tiles of all tokens, and then [pairs, ...] each. A group's tiles are laid out as a linear layer's.
    int32_t *x_tiles = nullptr, *group_tiles = nullptr, *gated_tiles = nullptr;
    float *gate_up = nullptr, *outputs = nullptr;

    void find_room() {
        static thread_local std::vector<int32_t> words;  // kept, since new memory costs a fault for each page
        static thread_local std::vector<float> floats;
        const int64_t count = pairs.tokens.size();
        words.resize(std::max<size_t>(words.size(), m * x_words + count * (x_words + gated_words)));
        floats.resize(std::max<size_t>(floats.size(), count * (2 * half + layer.hidden)));
        x_tiles = words.data();
        group_tiles = x_tiles + m * x_words;
        gated_tiles = group_tiles + count * x_words;
        gate_up = floats.data();
        outputs = gate_up + count * 2 * half;
    }

    // Once for each token, however many experts it goes to.
    void encode_tokens(const float* x) const {
#pragma omp for collapse(2)
        for (int64_t token = 0; token < m; token += TILE_TOKENS) {
            for (int64_t k = 0; k < layer.hidden; k += STRETCH) {
                encode(x, layer.hidden, m, layer.hidden, token, k, layer.rotations, x_tiles);
            }
        }
    }

    void gather_tokens() const {
#pragma omp for
        for (int64_t index = 0; index < groups; index++) {
            const auto [expert, first, size] = pairs.groups[index];
            for (int64_t row = 0; row < size; row++) {
                const auto [from, from_step] = in_tiles(pairs.tokens[first + row], m);
                const auto [to, to_step] = in_tiles(row, size);
                const int32_t* source = x_tiles + from;
                int32_t* target = group_tiles + first * x_words + to;
                for (int64_t word = 0; word < x_words; word++) target[word * to_step] = source[word * from_step];
            }
        }
    }

    void multiply_gate_and_up() const {
        const int64_t panels = half / LANES;
#pragma omp for collapse(3) schedule(guided)
        for (int64_t index = 0; index < groups; index++) {
            for (int is_up = 0; is_up < 2; is_up++) {
                for (int64_t task = 0; task < panels; task += PANELS_PER_TASK) {
                    const auto [number, first, size] = pairs.groups[index];
                    const Expert& expert = layer.experts[number];
                    float* y = gate_up + (2 * first + is_up) * half;
                    multiply({expert.gate_up_layout, group_tiles + first * x_words, size, x_blocks, y, 2 * half},
                             is_up ? expert.up : expert.gate, task);
                }
            }
        }
    }

    void gate_and_encode() const {
#pragma omp for collapse(2) schedule(guided)
        for (int64_t index = 0; index < groups; index++) {
            for (int64_t k = 0; k < layer.width; k += STRETCH) {
                const auto [expert, first, size] = pairs.groups[index];
                float* rows = gate_up + first * 2 * half;
                for (int64_t row = 0; row < size; row++) gate_stretch(expert, rows + row * 2 * half, k);
                const Rotation* rotation = layer.rotations ? layer.rotations + 1 : nullptr;
                for (int64_t row = 0; row < size; row += TILE_TOKENS) {
                    encode(rows, 2 * half, size, layer.width, row, k, rotation, gated_tiles + first * gated_words);
                }
            }
        }
    }

    void multiply_down() const {
        const int64_t panels = divide_up(layer.hidden, LANES);
#pragma omp for collapse(2) schedule(guided)
        for (int64_t index = 0; index < groups; index++) {
            for (int64_t task = 0; task < panels; task += PANELS_PER_TASK) {
                const auto [number, first, size] = pairs.groups[index];
                const Expert& expert = layer.experts[number];
                float* y = outputs + first * layer.hidden;
                multiply({expert.down_layout, gated_tiles + first * gated_words, size, gated_blocks, y, layer.hidden},
                         expert.down, task);
            }
        }
    }

    // In the order of the slots, so that the result does not depend on the threads.
    void add_up(const int32_t* ids, const float* weights, float* y) const {
        const int64_t hidden = layer.hidden;
#pragma omp for nowait
        for (int64_t token = 0; token < m; token++) {
            float* sum = y + token * hidden;
            std::fill_n(sum, hidden, 0.0f);
            for (int64_t slot = token * layer.top_k; slot < (token + 1) * layer.top_k; slot++) {
                if (ids[slot] < 0) continue;
                add_scaled(sum, outputs + pairs.places[slot] * hidden, weights[slot], hidden);
                if (layer.down_biases) add_scaled(sum, layer.down_biases + ids[slot] * hidden, weights[slot], hidden);
            }
        }
    }

    // One stretch of one tile of a matrix [rows, columns].
    static void encode(const float* matrix, int64_t stride, int64_t rows, int64_t columns, int64_t row, int64_t k,
                       const Rotation* rotation, int32_t* tiles) {
        Stretch stretch;
        stretch.first_token = row;
        stretch.first_k = k;
        stretch.tokens = std::min<int64_t>(TILE_TOKENS, rows - row);
        stretch.length = std::min<int64_t>(STRETCH, columns - k);
        stretch.read(matrix, stride);
        if (rotation) stretch.rotate(*rotation);
        stretch.encode<Format>(tiles, divide_up(columns, Format::BLOCK));
    }

    // Where a row's first word is among the tiles of so many rows, and how far apart its words are.
    std::pair<int64_t, int64_t> in_tiles(int64_t row, int64_t rows) const {
        const int64_t tile = row / TILE_TOKENS * TILE_TOKENS;
        return {tile * x_words + row - tile, std::min<int64_t>(TILE_TOKENS, rows - tile)};
    }

    // Fewer tokens make fewer and larger tasks.
    static void multiply(const Product& product, const Part& part, int64_t task) {
        if (task < task_span<Format>(product, part)) multiply_task<Format>(product, part, task);
    }

    // The result takes the place of the gate.
    void gate_stretch(int64_t expert, float* row, int64_t k) const {
        const int64_t length = std::min<int64_t>(STRETCH, layer.width - k);
        if (layer.gate_up_biases) {
            for (int is_up = 0; is_up < 2; is_up++) {
                const float* bias = layer.gate_up_biases + (2 * expert + is_up) * layer.width;
                add_scaled(row + is_up * half + k, bias + k, 1, length);
            }
        }
        for (float* gate = row + k; gate < row + k + length; gate += LANES) {
            const Floats result = gated(layer.gating, load<Floats>(gate), load<Floats>(gate + half));
            memcpy(gate, &result, sizeof result);
        }
    }

    static void add_scaled(float* sum, const float* values, float factor, int64_t length) {
#pragma omp simd
        for (int64_t i = 0; i < length; i++) sum[i] += factor * values[i];
    }
};

// x [m, hidden], ids and weights [m, top_k] -> y [m, hidden]. Returns 0, and does nothing, if an id is out of range.
extern "C" int qb_moe(const MoeLayer* layer, const float* x, const int32_t* ids, const float* weights, int64_t m,
                      float* y, int threads) {
    const int64_t hidden = layer->hidden, top_k = layer->top_k;
    if (std::any_of(ids, ids + m * top_k, [&](int32_t id) { return id < -1 || id >= layer->count; })) return 0;
    return with_expert_format(layer->experts->down_layout, [&](auto format) {
        for (int64_t first = 0; first < m; first += TOKENS_AT_ONCE) {
            const int64_t tokens = std::min(TOKENS_AT_ONCE, m - first);
            const Pairs pairs(*layer, ids + first * top_k, tokens);
            MoeCall<decltype(format)> call{*layer, pairs, tokens};
            call.find_room();
#pragma omp parallel num_threads(threads) if (threads > 1)
            {
                call.encode_tokens(x + first * hidden);
                call.gather_tokens();
                call.multiply_gate_and_up();
                call.gate_and_encode();
                call.multiply_down();
                call.add_up(ids + first * top_k, weights + first * top_k, y + first * hidden);
            }
        }
    });
}
