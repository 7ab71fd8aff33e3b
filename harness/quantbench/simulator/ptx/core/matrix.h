// Tensor cores. Lane 4 g + t of a warp holds, in each register of a fragment, the t-th run of elements of row g:
//
//   A [m, k], row-major     B [k, n], by columns     C and D [m, n]
//   register 0 | 2          register 0               elements 0, 1
//   -----------+--          ----------               -------------
//   register 1 | 3          register 1               elements 2, 3   (rows 8 to 15)
#pragma once

#include "control.h"

inline bool gather_whole_warp(Step& s) {
    if (s.warp.live != ALL_LANES) throw s.finding("partial warp", s.first_lane());
    return gather(s, nullptr);
}

// Where in an 8 x 8 matrix of 16-bit elements half `i` of a lane's register lies.
inline u16& element_of(u16 (&matrix)[8][8], int lane, int i, bool is_transposed) {
    const int row = lane / 4, column = lane % 4 * 2 + i;
    return is_transposed ? matrix[column][row] : matrix[row][column];
}

inline void distribute(u16 (&matrix)[8][8], u64* to, bool is_transposed) {
    for (int lane = 0; lane < 32; lane++)
        to[lane] = element_of(matrix, lane, 0, is_transposed) | u64(element_of(matrix, lane, 1, is_transposed)) << 16;
}

inline void collect(u16 (&matrix)[8][8], const u64* from, bool is_transposed) {
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 2; i++) element_of(matrix, lane, i, is_transposed) = from[lane] >> 16 * i;
}

// Lane 8 j + r gives the address of row r of matrix j.
HANDLER(load_matrix) {
    if (!gather_whole_warp(s)) return;
    u16 matrices[4][8][8];
    for (int lane = 0; lane < 8 * s.in.count; lane++) read_memory(s, lane, (u8*)matrices[lane / 8][lane % 8], 16);
    for (int j = 0; j < s.in.count; j++) distribute(matrices[j], s[1 + j], s.has(TRANSPOSED));
    s.warp.synchronize();
}

HANDLER(store_matrix) {
    if (!gather_whole_warp(s)) return;
    u16 matrices[4][8][8];
    for (int j = 0; j < s.in.count; j++) collect(matrices[j], s[1 + j], s.has(TRANSPOSED));
    for (int lane = 0; lane < 8 * s.in.count; lane++) write_memory(s, lane, (u8*)matrices[lane / 8][lane % 8], 16);
    s.warp.synchronize();
}

HANDLER(transpose_matrix) {
    if (!gather_whole_warp(s)) return;
    u16 matrix[8][8];
    collect(matrix, s[1], false);
    distribute(matrix, s[0], true);
}

// Consecutive operands, each a register of packed elements.
struct Fragment {
    const Step& s;
    Type type;
    int first, elements;  // in each lane

    int per_register() const { return 32 / type.bits; }
    int end() const { return first + elements / per_register(); }

    void read(double (*to)[32]) const {  // [elements, lanes]
        for (int i = 0, operand = first; i < elements; operand++)
            for (int shift = 0; shift < 32; shift += type.bits) decode_lanes(type, s[operand], shift, to[i++]);
    }

    void write(const double (*from)[32]) const {
        for (int i = 0, operand = first; i < elements; operand++)
            for (int shift = 0; shift < 32; shift += type.bits, i++) {
                if (type.exponent) encode_lanes(type, from[i], shift, s[operand]);
                else FOR_LANES(lane, ALL_LANES) s[operand][lane] = i64(s.has(STAYS_FINITE) ? std::clamp(from[i][lane], -0x1p31, 0x1p31 - 1) : from[i][lane]);
            }
    }
};

// The types are those of D, A, B and C, except that C's gives way to that of the scales, if there are any. The mode
// is k, the offset m, and the count the number of scales along k. The sum is rounded once.
HANDLER(mma) {
    if (!gather_whole_warp(s)) return;
    const int m = s.in.offset, k = s.in.mode, scales = s.in.count;
    const Fragment d{s, s.type(0), 0, m / 4}, a{s, s.type(1), d.end(), m * k / 32}, b{s, s.type(2), a.end(), k / 4};
    const Fragment c{s, s.type(scales ? 0 : 3), b.end(), m / 4};
    const int run = a.per_register();
    double held[32][32], left[16][64], right[64][8];

    a.read(held);
    for (int column = 0, i = 0; column < k; column += 4 * run)
        for (int top = 0; top < m; top += 8)
            for (int j = 0; j < run; j++, i++)
#pragma GCC unroll 32
                for (int lane = 0; lane < 32; lane++) left[top + lane / 4][column + lane % 4 * run + j] = held[i][lane];
    b.read(held);
    for (int row = 0, i = 0; row < k; row += 4 * run)
        for (int j = 0; j < run; j++, i++)
#pragma GCC unroll 32
            for (int lane = 0; lane < 32; lane++) right[row + lane % 4 * run + j][lane / 4] = held[i][lane];

    // For A and then B: the register of scales, its first byte, and which threads of each quad supply it.
    auto scale = [&](int operand, int lane, int block) {
        return s.type(3).decode(s[operand][lane] >> 8 * ((s[operand + 1][lane] + block) & 3));
    };
    for (int block = 0; block < scales; block++) {
        const int of_a = c.end(), of_b = of_a + 3, first = block * k / scales, end = first + k / scales;
        for (int row = 0; row < 16; row++) {
            const double factor = scale(of_a, row % 8 * 4 + (s[of_a + 2][0] & 1) * 2 + row / 8, block);
            for (int i = first; i < end; i++) left[row][i] *= factor;
        }
        for (int column = 0; column < 8; column++) {
            const double factor = scale(of_b, column * 4 + (s[of_b + 2][0] & 3), block);
            for (int i = first; i < end; i++) right[i][column] *= factor;
        }
    }

    c.read(held);
    using Row = double __attribute__((vector_size(32)));
    for (int top = 0; top < m; top += 4) {
        Row sums[4][2] = {}, halves[2];
        for (int i = 0; i < k; i++) {
            memcpy(halves, right[i], sizeof halves);
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) sums[j / 2][j % 2] += left[top + j / 2][i] * halves[j % 2];
        }
        for (int row = top; row < top + 4; row++)
            for (int column = 0; column < 8; column++)
                held[row / 8 * 2 + column % 2][row % 8 * 4 + column / 2] += sums[row - top][column / 4][column % 4];
    }
    d.write(held);
}

// Volta's m8n8k4 is four products. Lanes 4 p to 4 p + 3 hold rows 0 to 3 of product p, and the lanes 16 higher rows 4
// to 7. Bit 0 of the mode says that A is by columns, and bit 1 that B is by rows.
HANDLER(volta_mma) {
    if (!gather_whole_warp(s)) return;
    const Fragment d{s, s.type(0), 0, 8}, a{s, s.type(1), d.end(), 4}, b{s, s.type(2), a.end(), 4};
    const Fragment c{s, s.type(3), b.end(), 8};
    double held[8][32], sides[2][4][8][4], sums[4][8][8];  // sides: [A or B, product, row of A or column of B, k]

    for (int side = 0; side < 2; side++) {
        (side ? b : a).read(held);
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < 4; i++) {
                auto& matrix = sides[side][lane / 4 % 4];
                (s.in.mode >> side & 1 ? matrix[lane / 16 * 4 + i][lane % 4] : matrix[lane / 16 * 4 + lane % 4][i]) = held[i][lane];
            }
    }
    auto sum_of = [&](Type type, int lane, int i) -> double& {
        auto& matrix = sums[lane / 4 % 4];
        if (type.bits == 16) return matrix[lane / 16 * 4 + lane % 4][i];
        return matrix[lane / 16 * 4 + (i & 2) + (lane & 1)][(i & 4) + (lane & 2) + (i & 1)];
    };
    c.read(held);
    for (int i = 0; i < 8 * 32; i++) sum_of(c.type, i % 32, i / 32) = held[i / 32][i % 32];
    for (int product = 0; product < 4; product++)
        for (int i = 0; i < 8 * 8 * 4; i++)
            sums[product][i / 32][i / 4 % 8] += sides[0][product][i / 32][i % 4] * sides[1][product][i / 4 % 8][i % 4];
    for (int i = 0; i < 8 * 32; i++) held[i / 32][i % 32] = sum_of(d.type, i % 32, i / 32);
    d.write(held);
}
