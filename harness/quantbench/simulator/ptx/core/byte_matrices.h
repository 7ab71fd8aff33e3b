// ldmatrix and stmatrix on 8-bit elements. A row in shared memory has 16 of them, and each lane gives the address of one.
#pragma once

#include "matrix.h"

// Elements of fewer bits lie at the start of their row. Each gets the low bits of a byte.
inline void read_byte_row(Step& s, int lane, int bits, u8 (&row)[16]) {
    read_memory(s, lane, row, 16);
    if (bits == 8) return;
    u128 packed;
    memcpy(&packed, row, 16);
    for (u8& element : row) element = packed & low_bits(bits), packed >>= bits;
}

// The count is that of registers. Byte i of register j in lane 4 g + t comes from
//   m8n16:         row 8 j + g, column 4 t + i
//   m16n16.trans:  row 16 (j / 2) + 4 t + i, column 8 (j % 2) + g
HANDLER(load_byte_matrix) {
    if (!gather_whole_warp(s)) return;
    u8 rows[32][16];
    count_access(s, low_bits(8 * s.in.count), 16);
    for (int lane = 0; lane < 8 * s.in.count; lane++) read_byte_row(s, lane, s.type().bits, rows[lane]);
    for (int j = 0; j < s.in.count; j++)
        for (int lane = 0; lane < 32; lane++) {
            const int g = lane / 4, first = lane % 4 * 4;
            u32 word = 0;
            if (!s.has(TRANSPOSED)) memcpy(&word, &rows[8 * j + g][first], 4);
            else for (int i = 0; i < 4; i++) word |= u32(rows[j / 2 * 16 + first + i][j % 2 * 8 + g]) << 8 * i;
            s[1 + j][lane] = word;
        }
    s.warp.synchronize();
}

// m16n8.trans. Byte i of register j in lane 4 g + t goes to row 8 j + 2 t + i % 2, column 8 (i / 2) + g.
HANDLER(store_byte_matrix) {
    if (!gather_whole_warp(s)) return;
    u8 rows[32][16];
    for (int j = 0; j < s.in.count; j++)
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < 4; i++) rows[8 * j + lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] = s[1 + j][lane] >> 8 * i;
    count_access(s, low_bits(8 * s.in.count), 16);
    for (int lane = 0; lane < 8 * s.in.count; lane++) write_memory(s, lane, rows[lane], 16);
    s.warp.synchronize();
}
