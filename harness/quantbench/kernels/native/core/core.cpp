// The C interface. library.py checks every shape, dtype and stride before it calls in.
#include "gemm.h"
#include "moe.h"

extern "C" {

const char* qb_isa() { return ISA_NAME; }

int qb_lanes() { return LANES; }

int qb_has_threads() {
#ifdef _OPENMP
    return 1;
#else
    return 0;
#endif
}

// The 32-bit words that one block of one token takes in a tile, or 0 if no kernel has this layout.
int qb_fields(const Layout* layout) {
    int fields = 0;
    with_format(*layout, [&](auto format) { fields = format.FIELDS; });
    return fields;
}

int qb_fp8_depth() { return Fp8::DEPTH; }

int qb_block_bytes(const Layout* layout) {
    int bytes = 0;
    with_format(*layout, [&](auto format) { bytes = format.block_bytes(*layout); });
    return bytes;
}

// x [m, k] -> rotated [parts, m, k]
void qb_rotate(const Rotation* rotations, int64_t parts, const float* x, int64_t m, int64_t k, float* rotated,
               int threads) {
    for_each_stretch(m, k, parts, threads, [&](int64_t part, Stretch& stretch) {
        stretch.read(x, k);
        stretch.rotate(rotations[part]);
        stretch.write(rotated + part * m * k, k);
    });
}

// With rotations, x [m, k] is rotated for each part on the way. Without, x is [parts, m, k].
void qb_encode(const Layout* layout, const Rotation* rotations, int64_t parts, const float* x, int64_t m, int64_t k,
               int32_t* tiles, int threads) {
    with_format(*layout, [&](auto format) {
        using Format = decltype(format);
        const int64_t blocks = divide_up(k, Format::BLOCK);
        const auto largest = largest_of_rows(x, Format::KIND == INT8 ? m : 0, k, threads);  // INT8 has no rotation
        for_each_stretch(m, k, parts, threads, [&](int64_t part, Stretch& stretch) {
            if (Format::KIND == INT8) stretch.largest_of_tokens = load<TileInts>(&largest[stretch.first_token]);
            stretch.read(rotations ? x : x + part * m * k, k);
            if (rotations) stretch.rotate(rotations[part]);
            stretch.encode<Format>(tiles + part * m * blocks * Format::FIELDS, blocks);
        });
    });
}

void qb_gemm(const Layout* layout, const Part* parts, int64_t count, const int32_t* tiles, int64_t tiles_stride,
             int64_t m, int64_t k, float* y, int threads) {
    Product product{*layout, tiles, m, divide_up(k, layout->block), y, 0};
    for (int64_t part = 0; part < count; part++) product.y_stride += parts[part].n;
    with_format(*layout, [&](auto format) { gemm<decltype(format)>(product, parts, count, tiles_stride, threads); });
}

// Multiplies bytes and adds them up, and does nothing else. Returns how many. For measuring the multiplier's peak.
int64_t qb_multiply_bytes(int64_t rounds) {
    constexpr int TOKENS = IS_PLAIN_AVX2 ? 4 : 6, PANELS = 2, STEPS = 8;
    const int32_t tokens[TOKENS] = {};
    Ints sums[TOKENS][PANELS][1] = {}, codes[PANELS] = {};
    for (int64_t round = 0; round < rounds; round++) {
        UNROLL for (int step = 0; step < STEPS; step++) {
            const int32_t* field = tokens;
            asm volatile("" : "+r"(field) : "m"(tokens));  // or the products would be known
            for (Ints& own : codes) own = pinned(own);
            add_step<Dot, IS_PLAIN_AVX2>(sums, 0, codes, field);
        }
    }
    return rounds * STEPS * TOKENS * PANELS * VECTOR_BYTES;
}

// The XOR of all 32-bit words, read as `streams` runs on each thread. For measuring bandwidth.
uint32_t qb_read(const uint8_t* data, int64_t bytes, int streams, int threads) {
    constexpr int LINE = 64;
    const int64_t run = bytes / LINE / streams / threads * LINE;
    uint32_t checksum = 0;
#pragma omp parallel for num_threads(threads) if (threads > 1) reduction(^ : checksum)
    for (int thread = 0; thread < threads; thread++) {
        Words seen{};
        for (int64_t offset = 0; offset < run; offset += LINE) {
            for (int stream = 0; stream < streams; stream++) {
                const uint8_t* line = data + (thread * streams + stream) * run + offset;
                prefetch<PREFETCH_INTO>(line, PREFETCH_BYTES);
                UNROLL for (int piece = 0; piece < LINE; piece += VECTOR_BYTES) seen ^= load<Words>(line + piece);
            }
        }
        for (int lane = 0; lane < LANES; lane++) checksum ^= seen[lane];
    }
    for (int64_t offset = run * streams * threads; offset + 4 <= bytes; offset += 4)
        checksum ^= load<uint32_t>(data + offset);
    return checksum;
}
}
