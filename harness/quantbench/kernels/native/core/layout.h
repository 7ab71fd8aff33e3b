// How weights and tokens lie in memory, whatever their format.
//
// A panel is one output row for each lane, stored as one stream of blocks along K:
//
//     | codes: vectors, 4 bytes of each row | the block's scales | its zero points | codes ...
//
// A tile is up to 8 tokens. Its block is a list of fields, each with one 32-bit word per token.
#pragma once

#include "simd.h"

// Keep in step with library.py.
enum Kind : int32_t { INT4, MXFP4, NVFP4, FP8, INT8, DENSE };
enum ScaleType : int32_t { FP16, BF16, FP32, FP32_OF_PANEL, NO_SCALES };  // the first three have one for each row

struct Layout {
    Kind kind;
    int32_t block;  // along K
    ScaleType scale_type;  // the FP4 formats have their own
    int32_t has_zeros;
};

// What one block of a panel is multiplied by, and what is first taken from its codes.
struct Factors {
    Floats scales = Floats{}, zeros = Floats{};
};

INLINE int row_scale_bytes(const Layout& layout) { return LANES * (layout.scale_type == FP32 ? 4 : 2); }

INLINE Floats row_scales(const Layout& layout, const uint8_t* tail) {
    if (layout.scale_type == FP16) return from_fp16(load<Halves>(tail));
    return layout.scale_type == BF16 ? (Floats)(widen_halves(load<Halves>(tail)) << 16) : load<Floats>(tail);
}

INLINE int scale_bytes(const Layout& layout) {
    return layout.scale_type == NO_SCALES ? 0 : layout.scale_type == FP32_OF_PANEL ? 4 : row_scale_bytes(layout);
}

INLINE Floats block_scales(const Layout& layout, const uint8_t* tail) {
    if (layout.scale_type == NO_SCALES) return splat(1);
    return layout.scale_type == FP32_OF_PANEL ? splat(load<float>(tail)) : row_scales(layout, tail);
}

// Wide panels are read so fast that prefetches into L1 queue up behind each other, and stall the loads.
constexpr int PREFETCH_BYTES = LANES > 8 ? 8192 : 2048;
constexpr Cache PREFETCH_INTO = LANES > 8 ? L2 : L1;

// Beside each line's use, since a whole block's prefetches at once would stall the core.
INLINE void prefetch_line(const uint8_t* weights, int offset) {
    if (offset % 64 == 0) prefetch<PREFETCH_INTO>(weights, PREFETCH_BYTES + offset);
}

// E4M3's bits, moved into place, are the fp16 of its value over 256.
INLINE Floats e4m3_over_256(const uint8_t* codes) { return from_fp16(widen_signed_bytes(codes) << 7 & 0xBF80); }

// Each token's largest size, as its bits. Compared as integers, a NaN is the largest and reaches the output.
INLINE TileInts largest_of(const TileFloats* x, int length) {
    TileInts largest{};
    for (int k = 0; k < length; k++) {
        const TileInts size = (TileInts)x[k] & 0x7FFFFFFF;
        largest = size > largest ? size : largest;
    }
    return largest;
}
