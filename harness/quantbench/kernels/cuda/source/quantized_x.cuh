// Where a quantizer puts a token's 128 k, and where the product finds them.
//
// x is [inputs, K / 128, M, TOKEN_BYTES], so that the product copies a tile of it as one run of bytes. Eight lanes read
// two tokens at once. These layouts keep them off each other's banks:
//
//                 even token                       odd token
//   8-bit codes   pieces 0 1 2 3 4 5 6 7           pieces 1 0 3 2 5 4 7 6       a piece is 16 bytes
//   FP4           scales, pieces 0 1 2 3           pieces 0 1 2 3, scales
//
// Piece t of FP4 has the 8 k from 8 t on, out of each 32.
#pragma once
#include "tile.cuh"

constexpr int TOKEN_BYTES = IS_FP4 ? 80 : 128;

__device__ inline int place_of_codes(int piece, int token) {
    return token * TOKEN_BYTES + (IS_FP4 ? piece + 1 - (token & 1) : piece ^ token & 1) * 16;
}
__device__ inline int place_of_scales(int token) { return token * TOKEN_BYTES + (token & 1) * 64; }
