// What repeats.py needs to stand in for a launch: its writes, and a digest of its inputs.
#pragma once

#include "machine.h"

struct Piece {
    i64 region, offset, size;

    // By the next one, if that follows on.
    bool extend(const Piece& next) { return region == next.region && offset + size == next.offset && (size += next.size); }
};

// `visit(piece, its values in the journal)`. A byte comes once for each region that holds it.
template <class F> void for_pieces(const Journal& journal, const std::vector<Region>& regions, F visit) {
    journal.each_run([&](const u8* at, const u8* values, i64 size) {
        for (size_t i = 0; i < regions.size(); i++) {
            const i64 offset = u64(at) - u64(regions[i].data), first = std::max<i64>(offset, 0), end = std::min(offset + size, regions[i].size);
            if (first < end) visit(Piece{i64(i), first, end - first}, values + (first - offset));
        }
    });
}

inline void hand_over_writes(const Launch& launch, const GlobalMemory& memory, i64 instructions) {
    std::vector<Piece> pieces;
    std::vector<u8> before, after;
    for_pieces(memory.before, memory.regions, [&](Piece piece, const u8* values) {
        const u8* const now = memory.regions[piece.region].data + piece.offset;
        before.insert(before.end(), values, values + piece.size), after.insert(after.end(), now, now + piece.size);
        if (pieces.empty() || !pieces.back().extend(piece)) pieces.push_back(piece);
    });
    const Effects effects{pieces.data(), before.data(), after.data(), memory.was_read.data(), i64(pieces.size() * sizeof(Piece)),
                          i64(after.size()), instructions, memory.uses_host_addresses};
    launch.keep(&effects);
}

// Only where it must: some tensors are mapped read-only.
inline void write_pieces(const Region* regions, const Piece* pieces, i64 bytes_of_pieces, const u8* values) {
    for (const Piece* piece = pieces; piece < pieces + bytes_of_pieces / sizeof(Piece); values += piece++->size) {
        u8* const to = regions[piece->region].data + piece->offset;
        if (memcmp(to, values, piece->size)) memcpy(to, values, piece->size);
    }
}

constexpr i64 HASHED_WORDS = 1024;  // in a block

// Two sums for each block, by UMAC's NH hash (RFC 4418). With a random key of HASHED_WORDS + 2 * WIDTH words, two
// different blocks have the same sums with a chance of 2^-64 at most.
inline void hash_blocks(const u8* data, i64 size, const u32* key, u64* sums) {
    using Longs = u64 __attribute__((vector_size(4 * WIDTH)));
    auto products = [](Words a, Words b) {
#if HAS_AVX2
        return Longs(_mm256_mul_epu32(__m256i(a), __m256i(b))) + Longs(_mm256_mul_epu32(__m256i(Longs(a) >> 32), __m256i(Longs(b) >> 32)));
#else
        return (Longs(a) & ~0u) * (Longs(b) & ~0u) + (Longs(a) >> 32) * (Longs(b) >> 32);
#endif
    };
    u8 last[4 * HASHED_WORDS] = {};
    for (; size > 0; data += sizeof last, size -= sizeof last, sums += 2) {
        const u8* const block = size < i64(sizeof last) ? (const u8*)memcpy(last, data, size) : data;
        Longs totals[2] = {};
        for (int i = 0; i < HASHED_WORDS; i += 2 * WIDTH)
            UNROLLED for (int pass = 0; pass < 2; pass++) {
                auto keyed = [&](int at) { return load_as<Words>(block + 4 * at) + load_as<Words>(key + at + 2 * WIDTH * pass); };
                totals[pass] += products(keyed(i), keyed(i + WIDTH));
            }
        sums[0] = sums[1] = 0;
        for (int i = 0; i < WIDTH / 2; i++) sums[0] += totals[0][i], sums[1] += totals[1][i];
    }
}
