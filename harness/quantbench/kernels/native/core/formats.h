// The formats. Each says how one block of some panels is multiplied with some tokens:
//
//     BLOCK, CODE_BYTES, block_bytes   a block of a panel
//     DEPTH                            how many bytes of one row lie together
//     FIELDS, encode_tokens            a block of a tile
//     STEPS, decode, factors           a block as the multiplier takes it: so many vectors, and their scales
//     multiply                         adds a block's products to totals [tokens, panels], in units of UNIT
//     SHARES_FROM                      from how many tokens multiply_shared pays, or 0 if it never does
#pragma once

#include "floats.h"
#include "integers.h"

// Calls action(format) with the type that the layout names. False if it is none of these.
template <class... Formats, class Action>
bool with_one_of(const Layout& layout, Action action) {
    return ((layout.kind == Formats::KIND && layout.block == Formats::BLOCK && (action(Formats{}), true)) || ...);
}

template <class Action>
bool with_expert_format(const Layout& layout, Action action) {
    return with_one_of<Int4<32>, Int4<64>, Int4<128>, Mxfp4, Nvfp4, Fp8>(layout, action);
}

template <class Action>
bool with_format(const Layout& layout, Action action) {
    return with_expert_format(layout, action) || with_one_of<Int8<32>, Int8<128>, Bf16>(layout, action);
}
