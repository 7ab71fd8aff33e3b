// A tile of weights, as packing.py lays it out: the codes of 16 rows by 128 k, and then their scales.
//
// Place 4 g + t of a tile has rows g and g + 8, and the 32 k from 32 t on. It is a lane's share.
// `Sums::add` multiplies a warp's ROW_TILES tiles with a tile of x.
// `Sums::finish` gives the lane a place. Its `totals` are then those of rows g and g + 8, for tokens 2 t and 2 t + 1.
// Defined by the build: FORMAT, and GROUP, the number of k that share a scale. It is 0 if a whole row does.
#pragma once
#include "instructions.cuh"

enum { INT4, MXFP4, NVFP4, FP8, INT8 };

constexpr bool IS_FP4 = FORMAT == MXFP4 || FORMAT == NVFP4;
constexpr int CODE_BYTES = FORMAT == FP8 || FORMAT == INT8 ? 2048 : 1024;
#if GROUP
constexpr int SCALE_BYTES = 16 * (128 / GROUP) * (IS_FP4 ? 1 : 4);
#else
constexpr int SCALE_BYTES = 0;
#endif
constexpr int TILE_BYTES = CODE_BYTES + SCALE_BYTES;
