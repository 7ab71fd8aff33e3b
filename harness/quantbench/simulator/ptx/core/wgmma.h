// A warpgroup's product. Its four warps meet, and the last reads shared memory for all. Each then multiplies 16 rows,
// whose fragments are laid out as those of mma.sync, with further registers for each 8 columns of D.
//
// Until its wait, a register of D is wrapped: the 32 bits that instructions read are a NaN, and the sum lies above.
// So the copies that a compiler makes of it meanwhile stay right, and any other use goes wrong.
//
//   63          32 31        9 8       0
//   |     sum     |  WRAPPED  | group  |
#pragma once

#include "tensor_map.h"

constexpr u32 WRAPPED = 0x7FD37E00, GROUP_BITS = 0x1FF;  // a NaN as float32, and as two float16

inline bool is_wrapped(u64 value) { return (u32(value) & ~GROUP_BITS) == WRAPPED; }

// The mode.
enum WgmmaOption { A_IN_REGISTERS = 1, A_TRANSPOSED = 2, B_TRANSPOSED = 4, NEGATED = 8 };

inline Warpgroup& warpgroup_of(const Step& s) {
    return agents_of(s).warpgroups[s.warp.index - (&s.warp - s.block().warps.data()) % 4];
}

inline int place_in_warpgroup(const Step& s) { return (&s.warp - s.block().warps.data()) % 4; }

// `count` is a multiple of 32. Every type of A and B is held exactly by a float.
template <class Code> void decode_codes(const Type type, const Code* __restrict codes, int count, float* __restrict to) {
    auto for_all = [&](auto decode) {
        for (int first = 0; first < count; first += 32)
            for (int i = 0; i < 32; i++) to[first + i] = decode(codes[first + i]);
    };
    const int unused = 32 - type.bits, sign = type.is_signed << (type.bits - 1);
    if (!type.exponent) return for_all([=](int code) { return float((code ^ sign) - sign); });
    if (type.exponent == 8) return for_all([=, kept = ~0u << type.padding](u32 code) { return bit_cast<float>(code << unused & kept); });
    const int shift = 23 - type.mantissa, rebias = (127 - type.bias()) << 23, least_normal = 1 << type.mantissa;
    const int largest = type.largest_code(), infinity = largest + (type.specials == IEEE);
    const float step = power_of_two(1 - type.bias() - type.mantissa);
    for_all([=](int code) {
        const int magnitude = code & ~sign, is_normal = -(magnitude >= least_normal);
        const int bits = (((magnitude << shift) + rebias) & is_normal) | (bit_cast<int>(magnitude * step) & ~is_normal);
        const int special = (-(magnitude > largest) & 0x7F800000) | (-(magnitude > infinity) & 0x400000);
        return bit_cast<float>((magnitude > largest ? special : bits) | u32(code & sign) << unused);
    });
}

inline void decode_bytes(Type type, const void* bytes, int size, float* to) {
    if (type.bits == 8) decode_codes(type, (const u8*)bytes, size, to);
    else if (type.bits == 16) decode_codes(type, (const u16*)bytes, size / 2, to);
    else decode_codes(type, (const u32*)bytes, size / 4, to);
}

// Where the chunks of a matrix lie. A row is one of A, or a column of B.
struct MatrixDescriptor {
    u32 start, leading, stride, first_row;
    int swizzle;

    explicit MatrixDescriptor(u64 bits)
        : start((bits & 0x3FFF) << 4), leading((bits >> 16 & 0x3FFF) << 4), stride((bits >> 32 & 0x3FFF) << 4),
          first_row(bits >> 49 & 7), swizzle(-(bits >> 62) & 3) {}

    u32 along_k(u32 row, u32 half) const {
        return placed(row / 8 * stride + (row % 8 << 4 << swizzle) + half * (swizzle ? 16 : leading));
    }

    // Of rows 8 `eight` to 8 `eight` + 7.
    u32 along_rows(u32 eight, u32 k) const {
        if (!swizzle) return placed(eight * stride + k % 8 * 16 + k / 8 * leading);
        return placed((eight >> swizzle) * leading + (eight & low_bits(swizzle)) * 16 + (k % 8 << 4 << swizzle) + k / 8 * stride);
    }

    u32 placed(u32 offset) const { return swizzled(start + offset, swizzle, first_row); }
};

// Each 32 bytes deep. They go to the same rows of `tile`, which has `height` in all.
inline void read_rows(Step& agent, u64 descriptor, bool is_transposed, int first, int end, int height, u8* tile) {
    const MatrixDescriptor matrix(descriptor);
    auto read = [&](u32 address, int to) { read_shared(agent, 0, find_shared(agent, 0, address, 16), tile + to); };
    if (is_transposed)
        for (int k = 0; k < 16; k++)
            for (int row = first; row < end; row += 8) read(matrix.along_rows(row / 8, k), 2 * (k * height + row));
    else
        for (int row = first; row < end; row++)
            for (int half = 0; half < 2; half++) read(matrix.along_k(row, half), 32 * row + 16 * half);
}

inline void decode_tile(Type type, const void* bytes, int height, bool is_transposed, WgmmaTile& tile) {
    decode_bytes(type, bytes, 32 * height, tile.values);
    tile.row_stride = is_transposed ? 1 : 256 / type.bits, tile.k_stride = is_transposed ? height : 1;
}

// Each warp must have waited for its rows of A, and all for B. The end of the product comes after all four began it.
inline void read_operands(Step& s, Warpgroup& group, int n) {
    Warp *const warps = &s.warp - place_in_warpgroup(s), &agent = engage(s, 0, group.agent);
    const int mode = s.in.mode;
    alignas(64) u8 bytes[256 * 32];
    group.issued++, group.finished = s.warp.clock;
    Clock known_to_all = s.warp.clock;
    for (int i = 0; i < 4; i++) {
        join(group.finished, warps[i].clock);
        for (size_t j = 0; j < known_to_all.size(); j++) known_to_all[j] = std::min(known_to_all[j], warps[i].clock[j]);
        if (mode & A_IN_REGISTERS) continue;
        Step reader = act(s, agent, warps[i].clock, group.issued);
        read_rows(reader, s[3][0], mode & A_TRANSPOSED, 16 * i, 16 * i + 16, 64, bytes);
    }
    if (!(mode & A_IN_REGISTERS)) decode_tile(s.type(1), bytes, 64, mode & A_TRANSPOSED, group.a);
    Step reader = act(s, agent, known_to_all, group.issued);
    read_rows(reader, s[2][0], mode & B_TRANSPOSED, 0, n, n, bytes);
    decode_tile(s.type(2), bytes, n, mode & B_TRANSPOSED, group.b);
    learn(group.finished, agent, group.issued);
}

// Whether the operands are there. If not, the warp sleeps until the last of its group comes.
inline bool meet_warpgroup(Step& s, Warpgroup& group, int n) {
    const int place = place_in_warpgroup(s), own = 1 << place;
    if (&s.warp - place + 4 > s.block().warps.data() + s.block().warps.size()) throw s.finding("partial warpgroup", 0);
    if (!(group.served & own)) {
        if ((group.arrived |= own) != 15) return fall_asleep(s, ALL_LANES), false;
        read_operands(s, group, n);
        group.arrived = 0, group.served = 15;
        for (int i = 0; i < 4; i++) (&s.warp - place)[i].asleep = 0;
    }
    group.served &= ~own;
    return true;
}

using SixteenRows = float __attribute__((vector_size(64)));

// [k], with any negation.
inline void columns_of_a(const Step& s, const Warpgroup& group, int depth, SixteenRows* columns) {
    float held[16 * 32];
    const float* from = held;
    int row_stride = depth, k_stride = 1;
    if (s.in.mode & A_IN_REGISTERS) {
        u32 words[16][8];
        for (int i = 0; i < 4; i++)
            for (int lane = 0; lane < 32; lane++) words[i % 2 * 8 + lane / 4][i / 2 * 4 + lane % 4] = s[3 + i][lane];
        alignas(64) u8 bytes[sizeof words];
        decode_bytes(s.type(1), memcpy(bytes, words, sizeof words), sizeof words, held);
    } else {
        row_stride = group.a.row_stride, k_stride = group.a.k_stride;
        from = group.a.values + 16 * place_in_warpgroup(s) * row_stride;
    }
    const float sign = s.in.mode & NEGATED ? -1 : 1;
    for (int k = 0; k < depth; k++)
        for (int row = 0; row < 16; row++) columns[k][row] = sign * from[row * row_stride + k * k_stride];
}

// Sets each lane of a register of D to update(lane, its sum so far), wrapped.
template <class F> void accumulate(Register d, bool keeps, u32 wrapping, F update) {
    const Lanes sums = is_wrapped(d.low[0]) ? d.high : d.low;
    const u32 kept = -u32(keeps);
    for (int lane = 0; lane < 32; lane++) d.high[lane] = update(lane, sums[lane] & kept);
    fill(d.low, ALL_LANES, wrapping);
}

// Nothing, whether D is kept, B's descriptor, A's descriptor or four registers, and D. The offset is n. The types are
// those of D, A and B. The products of one instruction are summed in float32, which is exact for integers.
HANDLER(wgmma) {
    Warpgroup& group = warpgroup_of(s);
    const int n = s.in.offset, depth = 256 / s.type(1).bits;
    if (!gather_whole_warp(s) || !meet_warpgroup(s, group, n)) return;
    SixteenRows a[32];
    columns_of_a(s, group, depth, a);
    const Type type = s.type();
    const bool keeps = s[1][0] & 1, saturates = s.has(STAYS_FINITE);
    const u32 wrapping = WRAPPED | (group.warps[place_in_warpgroup(s)].committed & GROUP_BITS);
    const int column_stride = group.b.row_stride, k_stride = group.b.k_stride;
    for (int column = 0, d = s.in.mode & A_IN_REGISTERS ? 7 : 4; column < n; column += 8) {
        SixteenRows sums[8] = {};
        const float* b = group.b.values + column * column_stride;
        for (int k = 0; k < depth; k++, b += k_stride)
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) sums[j] += a[k] * b[j * column_stride];
        float by_column[8][16], held[2][2][32];  // held: [upper or lower rows, even or odd column, lane]
        memcpy(by_column, sums, sizeof sums);
        for (int half = 0; half < 2; half++)
            for (int odd = 0; odd < 2; odd++)
                for (int row = 0; row < 8; row++)
#pragma GCC unroll 4
                    for (int t = 0; t < 4; t++) held[half][odd][4 * row + t] = by_column[2 * t + odd][8 * half + row];
        for (const auto& pair : held) {
            if (type.bits == 16) {
                accumulate(s[d++], keeps, wrapping, [&](int lane, u32 old) {
                    auto sum = [&](int odd) { return type.encode_nearest(type.decode_narrow(old >> 16 * odd) + pair[odd][lane]); };
                    return u32(sum(0) | sum(1) << 16);
                });
                continue;
            }
            for (const auto& added : pair) {
                auto as_floats = [&](int lane, u32 old) { return bit_cast<u32>(bit_cast<float>(old) + added[lane]); };
                auto as_integers = [&](int lane, int old) {
                    const i64 sum = i64(old) + int(added[lane]);
                    return u32(saturates ? std::clamp<i64>(sum, INT_MIN, INT_MAX) : sum);
                };
                if (type.exponent) accumulate(s[d++], keeps, wrapping, as_floats);
                else accumulate(s[d++], keeps, wrapping, as_integers);
            }
        }
    }
}

// Taking a pair of float16 apart, and putting it together, are copies too.
INTEGER(half_of_sums, is_wrapped(a) ? (a >> 32 >> b & 0xFFFF) << 32 | u32(a) : a >> b)
INTEGER(pair_of_sums, is_wrapped(as[lane]) && is_wrapped(raw_b) ? as[lane] | raw_b >> 32 << 48 : a | raw_b << 16)

HANDLER(commit_wgmma) {
    if (!gather_whole_warp(s)) return;
    Warpgroup& group = warpgroup_of(s);
    auto& own = group.warps[place_in_warpgroup(s)];
    own.committed++, own.groups.push_back(group.finished);
}

// The mode is how many groups may stay pending.
HANDLER(await_wgmma) {
    if (!gather_whole_warp(s)) return;
    auto& own = warpgroup_of(s).warps[place_in_warpgroup(s)];
    if (own.groups.size() <= size_t(s.in.mode)) return;
    for (; own.groups.size() > size_t(s.in.mode); own.groups.pop_front()) join(s.warp.clock, own.groups.front());
    for (i64 i = 0; i < s.run.launch.registers; i++) {
        const u32 wrapping = s.warp.low[i][0];
        if (!is_wrapped(wrapping) || s.warp.low[i][31] != wrapping) continue;
        if (((own.committed - wrapping) & GROUP_BITS) > u32(s.in.mode)) copy(s.warp.low[i], ALL_LANES, s.warp.high[i]);
    }
}
