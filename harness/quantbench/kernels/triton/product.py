"""The one matrix product. Weights are the left operand, so that a decode batch pads to 16 columns and not 64 rows.

    totals [tile rows, tile tokens] += weights [tile rows, piece of K] @ x.T [piece of K, tile tokens]

PATH says how: "decoded" turns the weights into floats first, "8-bit" gives both sides to the tensor cores as they
are, and "block-scaled" does that for FP4 with its scales. "centred" is for int4 whose groups are whole tiles: it only
takes the zero points off, and scales the sums. tiles.py lays the weights out.
"""

import triton
import triton.language as tl

from quantbench.kernels.triton.numbers import centre_nibbles, decode_e2m1, decode_e4m3, decode_e8m0, lift_nibbles


@triton.jit
def _decode_nibbles(
    nibbles: tl.tensor,  # [rows, piece]
    scales: tl.tensor,  # -> this tile's [groups, rows]
    zeros: tl.tensor,  # -> this tile's [groups, rows / 2], or None
    first_k: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = nibbles.shape[0]
    PIECE: tl.constexpr = nibbles.shape[1]
    GROUPS: tl.constexpr = (PIECE + GROUP - 1) // GROUP
    rows = tl.arange(0, ROWS)[:, None, None]
    groups = (first_k // GROUP + tl.arange(0, GROUPS))[None, :, None]
    codes = tl.reshape(nibbles, (ROWS, GROUPS, PIECE // GROUPS))
    scale = tl.load(scales + groups * ROWS + rows)
    if FORMAT == "int4":
        if zeros is None:
            zero = tl.full((1, 1, 1), 8, tl.uint8)
        else:
            zero = (tl.load(zeros + groups * (ROWS // 2) + rows // 2) >> (rows % 2 * 4)) & 15
        values = (lift_nibbles(codes, DTYPE) - lift_nibbles(zero, DTYPE)) * scale.to(DTYPE)
    elif FORMAT == "mxfp4":
        values = decode_e2m1(codes, DTYPE) * decode_e8m0(scale).to(DTYPE)
    else:
        values = decode_e2m1(codes, DTYPE) * decode_e4m3(scale).to(DTYPE)
    return tl.reshape(values, (ROWS, PIECE))


@triton.jit
def _load_columns(
    rows: tl.tensor, is_token: tl.tensor, first: tl.tensor, length: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """[WIDTH, tokens], from pointers to each token's row. Zero past the end."""
    offsets = first + tl.arange(0, WIDTH)
    return tl.load(rows[None, :] + offsets[:, None], mask=is_token[None, :] & (offsets < length)[:, None], other=0)


@triton.jit
def _add_decoded(totals: tl.tensor, weights: tl.tensor, x: tl.tensor) -> tl.tensor:
    values = decode_e4m3(x).to(weights.dtype) if x.dtype == tl.uint8 else x.to(weights.dtype)
    if x.shape[1] == 1:
        return totals + tl.sum(weights * tl.trans(values), axis=1, keep_dims=True)
    else:
        return tl.dot(weights, values, totals, input_precision="ieee")


@triton.jit(do_not_specialize=["m", "n", "first_tile", "first_column", "k_tiles", "k_tiles_per_split", "groups"])
def product(
    x: tl.tensor,  # [inputs, M, K]; K/2 for FP4
    x_scales: tl.tensor,  # [inputs, M], or with X_GROUP [inputs, M, ceil(K / X_GROUP)], or None
    x_factors: tl.tensor,  # [inputs], or None
    codes: tl.tensor,  # uint8 [row tiles, k tiles, ROWS, ROW_BYTES]
    scales: tl.tensor,  # 4-bit: [row tiles, groups, ROWS]; 8-bit: [row tiles, groups]; or None
    zeros: tl.tensor,  # [row tiles, groups, ROWS / 2], or None
    row_scales: tl.tensor,  # [row tiles, ROWS], or None
    places: tl.tensor,  # [row tiles, 3]: a tile's first output column, its number of rows, and which input it reads
    out: tl.tensor,  # [splits, M, N]
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    first_tile: tl.tensor,
    first_column: tl.tensor,
    k_tiles: tl.tensor,
    k_tiles_per_split: tl.tensor,
    groups: tl.tensor,
    PATH: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    X_GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    TOKENS: tl.constexpr,
    DTYPE: tl.constexpr,  # what weights are decoded to
) -> None:
    tile, split = first_tile + tl.program_id(0), tl.program_id(1)
    rows, tokens = tl.arange(0, ROWS), tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)
    is_token = tokens < m
    which_input = tl.load(places + 3 * tile + 2)
    x_rows = which_input * m + tokens
    IS_EIGHT_BIT: tl.constexpr = FORMAT == "fp8" or FORMAT == "int8"
    TILE_K: tl.constexpr = ROW_BYTES if IS_EIGHT_BIT else 2 * ROW_BYTES
    SUMS_ARE_WHOLE: tl.constexpr = PATH == "8-bit" and FORMAT == "int8" and GROUP == 0

    codes += tile.to(tl.int64) * k_tiles * (ROWS * ROW_BYTES)
    if scales is not None:
        scales += tile * groups * (1 if IS_EIGHT_BIT else ROWS)
    if zeros is not None:
        zeros += tile * groups * (ROWS // 2)

    totals = tl.zeros((ROWS, TOKENS), tl.int32 if SUMS_ARE_WHOLE else tl.float32)
    for k_tile in range(split * k_tiles_per_split, tl.minimum((split + 1) * k_tiles_per_split, k_tiles)):
        first_k = k_tile * TILE_K
        packed = tl.load(
            codes + k_tile * (ROWS * ROW_BYTES) + rows[:, None] * ROW_BYTES + tl.arange(0, ROW_BYTES)[None, :]
        )

        if PATH == "centred":
            PIECE: tl.constexpr = TILE_K // 4
            tile_fours = (codes + k_tile * (ROWS * ROW_BYTES)).to(tl.pointer_type(tl.int16))
            fours = tl.load(tile_fours + rows[:, None] * PIECE + tl.arange(0, PIECE)[None, :])
            # One plain load. With arithmetic on the row numbers, Triton decodes by way of shared memory.
            scale_and_zero = tl.load(scales + first_k // GROUP * ROWS + rows[:, None])
            partial = tl.zeros((ROWS, TOKENS), tl.float32)
            for quarter in tl.static_range(4):
                columns = _load_columns(x + x_rows * k, is_token, first_k + quarter * PIECE, k, PIECE)
                partial = tl.dot(centre_nibbles(fours, scale_and_zero & 15, quarter), columns, partial)
            totals += partial * (scale_and_zero & -16).to(tl.float32, bitcast=True)

        elif PATH == "block-scaled":
            columns = _load_columns(
                x + x_rows * tl.multiple_of(k // 2, 8), is_token, k_tile * ROW_BYTES, k // 2, ROW_BYTES
            )
            blocks = first_k // GROUP + tl.arange(0, TILE_K // GROUP)
            row_blocks = tl.load(scales + blocks[None, :] * ROWS + rows[:, None])
            x_blocks = tl.trans(
                _load_columns(x_scales + x_rows * (k // GROUP), is_token, first_k // GROUP, k // GROUP, TILE_K // GROUP)
            )
            if FORMAT == "nvfp4":
                row_blocks, x_blocks = (
                    row_blocks.to(tl.float8e4nv, bitcast=True),
                    x_blocks.to(tl.float8e4nv, bitcast=True),
                )
            totals = tl.dot_scaled(packed, row_blocks, "e2m1", columns, x_blocks, "e2m1", totals)

        elif PATH == "8-bit":
            CODE: tl.constexpr = tl.float8e4nv if FORMAT == "fp8" else tl.int8
            left = packed.to(CODE, bitcast=True)
            right = _load_columns(x + x_rows * k, is_token, first_k, k, TILE_K).to(CODE, bitcast=True)
            if SUMS_ARE_WHOLE:
                totals = tl.dot(left, right, totals, out_dtype=tl.int32)
            elif GROUP == 0 and X_GROUP == 0:
                # Ada and Hopper keep only 14 bits of a running FP8 sum, so each tile's is added in float32.
                # As an FMA, because Triton folds a plain addition back into the product.
                totals = tl.fma(tl.dot(left, right), 1.0, totals)
            else:
                partial = tl.dot(left, right).to(tl.float32)
                if GROUP != 0:
                    partial *= tl.load(scales + first_k // GROUP)
                if X_GROUP != 0:
                    partial *= tl.load(x_scales + x_rows * k_tiles + k_tile, mask=is_token, other=0)[None, :]
                totals += partial

        elif IS_EIGHT_BIT:
            weights = decode_e4m3(packed) if FORMAT == "fp8" else packed.to(tl.int8, bitcast=True).to(tl.float32)
            if GROUP != 0:
                weights *= tl.load(scales + first_k // GROUP)
            totals = _add_decoded(
                totals, weights.to(DTYPE), _load_columns(x + x_rows * k, is_token, first_k, k, TILE_K)
            )

        else:
            for half in tl.static_range(2):
                piece_k = first_k + half * ROW_BYTES
                weights = _decode_nibbles((packed >> 4 * half) & 15, scales, zeros, piece_k, FORMAT, GROUP, DTYPE)
                totals = _add_decoded(totals, weights, _load_columns(x + x_rows * k, is_token, piece_k, k, ROW_BYTES))

    result = totals.to(tl.float32)
    if row_scales is not None:
        result *= tl.load(row_scales + tile * ROWS + rows)[:, None]
    if x_scales is not None and X_GROUP == 0:
        result *= tl.load(x_scales + x_rows, mask=is_token, other=0)[None, :]
    if x_factors is not None:
        result *= tl.load(x_factors + which_input)
    out_columns = tl.load(places + 3 * tile) - first_column + rows
    is_stored = (rows < tl.load(places + 3 * tile + 1))[:, None] & is_token[None, :]
    tl.store(out + (split * m + tokens).to(tl.int64)[None, :] * n + out_columns[:, None], result, mask=is_stored)


@triton.jit(do_not_specialize=["splits"])
def add_splits(partials: tl.tensor, out: tl.tensor, size: tl.tensor, splits: tl.tensor, BLOCK: tl.constexpr) -> None:
    """float32 [splits, size] -> [size]. A launch of its own, so that the order of addition never varies."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in range(splits):
        total += tl.load(partials + split * size + offsets, mask=offsets < size, other=0)
    tl.store(out + offsets, total, mask=offsets < size)
