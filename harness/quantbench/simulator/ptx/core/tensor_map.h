// Tensor maps, and the walk over the box of one.
#pragma once

#include <climits>

#include "agents.h"

// As tensor_maps.py packs it. Its codes are those of tensormap.replace.
struct TensorMap {
    struct Number {
        u64 word;  // the top byte keeps it from looking like a pointer
        i64 value() const { return word & low_bits(56); }
    };

    u64 address;
    u8 element, last_axis, unused, interleave, swizzle, atomicity, fills_nan, tag;
    Number dims[5], strides[4];
    struct { u32 box; u16 step, tag; } axes[5];
};
static_assert(sizeof(TensorMap) == 128);

enum MapElement { TF32 = 11, TF32_FLUSHED, PACKED_4, PADDED_4, PADDED_6, MAP_ELEMENTS };
enum Atomicity { OF_16, OF_32, OF_32_FLIPPED, OF_64 };

constexpr Type MAP_FLOAT{32, 1, 8, 23, IEEE};
constexpr Type MAP_TYPES[MAP_ELEMENTS] = {
    {8}, {16}, {32}, {32, 1}, {64}, {64, 1}, {16, 1, 5, 10, IEEE}, MAP_FLOAT, MAP_FLOAT, {64, 1, 11, 52, IEEE},
    {16, 1, 8, 7, IEEE}, MAP_FLOAT, MAP_FLOAT, {4}, {4}, {6},
};

// Rows of 128 bytes have their chunks permuted by the bits of their own address. `swizzle` is 0 for none, and 1, 2 or
// 3 for a span of 32, 64 or 128 bytes.
inline u32 swizzled(u32 address, int swizzle, u32 first_row = 0) {
    return address ^ ((address / 128 - first_row) & low_bits(swizzle)) << 4;
}

// One copy's part of a tensor.
class Box {
    TensorMap map;
    i64 corner[5] = {}, counts[5] = {1, 1, 1, 1, 1};  // the count of axis 0 is in chunks

public:
    Type type;
    int piece;       // the bytes of global memory that one chunk of shared memory holds
    Bytes data;      // of the tensor, on the host

    // The map's address is at `operand`, and the instruction's `count` coordinates follow.
    Box(Step& s, int lane, int operand) {
        memcpy(&map, find_bytes(s, lane, GENERIC, s[operand][lane], sizeof map, 64, false).at, sizeof map);
        if (!is_valid(s.in.count)) throw s.finding("tensor map", lane);
        type = MAP_TYPES[map.element], piece = map.element >= PADDED_4 ? 2 * type.bits : 16;
        i64 extent = row_bytes();
        bool is_empty = !extent;
        for (int axis = 0; axis <= map.last_axis; axis++) {
            corner[axis] = int(s[operand + 1 + axis][lane]);
            if (!axis) continue;
            counts[axis] = (map.axes[axis].box + map.axes[axis].step - 1) / map.axes[axis].step;
            const i64 last = map.dims[axis].value() - 1;
            extent = std::min<__int128>(extent + __int128(last) * map.strides[axis - 1].value(), 1ll << 38), is_empty |= last < 0;
        }
        counts[0] = map.axes[0].box * type.bits / 8 / piece;
        if (map.swizzle && counts[0] < 1 << map.swizzle && chunks() > counts[0]) throw s.finding("narrow box", lane);
        if (corner[0] * type.bits % 128) throw s.finding("box corner", lane);
        data = is_empty ? Bytes{nullptr, -1} : find_bytes(s, lane, GLOBAL, map.address, std::min<i64>(extent, INT_MAX), 16, false);
        if (!is_empty && extent > INT_MAX) find_bytes(s, lane, GLOBAL, map.address + extent - 1, 1, 1, false);
    }

    u64 address() const { return map.address; }
    int element() const { return map.element; }
    bool fills_nan() const { return map.fills_nan; }
    i64 chunks() const { return counts[0] * counts[1] * counts[2] * counts[3] * counts[4]; }

    // Whether the halves of the chunk at this address change places.
    bool flips(u32 shared) const { return map.swizzle == 3 && map.atomicity == OF_32_FLIPPED && shared & 128; }

    // visit(address in shared memory, offset in the tensor, bytes of the piece that are within the tensor)
    template <class F> void for_chunks(u32 shared, F visit) const {
        const i64 first = corner[0] * type.bits / 8, length = row_bytes();
        for (i64 row = 0, rows = chunks() / counts[0]; row < rows; row++) {
            i64 start = 0;
            bool is_inside = true;
            for (u32 axis = 1, rest = row; axis <= map.last_axis; rest /= u32(counts[axis++])) {
                const i64 index = corner[axis] + rest % u32(counts[axis]) * map.axes[axis].step;
                is_inside &= index >= 0 && index < map.dims[axis].value();
                if (is_inside) start += index * map.strides[axis - 1].value();
            }
            for (i64 at = first; at < first + counts[0] * piece; at += piece, shared += 16)
                visit(place_of(shared), start + at, is_inside && at >= 0 ? std::clamp<i64>(length - at, 0, piece) : 0);
        }
    }

private:
    i64 row_bytes() const { return map.dims[0].value() * type.bits / 8; }

    u32 place_of(u32 shared) const {
        if (map.swizzle < 3 || map.atomicity == OF_16) return swizzled(shared, map.swizzle);
        return shared ^ (map.atomicity == OF_64 ? (shared / 128 & 1) << 6 : (shared / 128 & 3) << 5);
    }

    // A map that was made on the device has met no driver.
    bool is_valid(int rank) const {
        if (map.element >= MAP_ELEMENTS || map.last_axis + 1 != rank || map.interleave || map.swizzle > 3) return false;
        for (int axis = 0; axis < rank; axis++) {
            if (map.axes[axis].box - 1 >= 256 || map.dims[axis].value() > 1ll << 32) return false;
            if (axis && (map.axes[axis].step - 1u >= 8 || map.strides[axis - 1].value() % 16)) return false;
        }
        const int bits = map.axes[0].box * (map.element >= PADDED_4 ? 8 : MAP_TYPES[map.element].bits);
        return bits % 128 == 0 && (!map.swizzle || bits <= 128 << map.swizzle);
    }
};
