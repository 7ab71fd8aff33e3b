// Tensor cores. Lane 4 g + t of a warp holds, in each register of a fragment, the t-th run of elements of row g:
//
//   A [m, k], row-major     B [k, n], by columns     C and D [m, n]
//   register 0 | 2          register 0               elements 0, 1
//   -----------+--          ----------               -------------
//   register 1 | 3          register 1               elements 2, 3   (rows 8 to 15)
#pragma once

#include "control.h"

INLINE bool gather_whole_warp(Step& s) {
    if (s.lanes == ALL_LANES) return s.warp.synchronize(), true;
    if (s.warp.live != ALL_LANES) throw s.finding("partial warp", s.first_lane());
    return gather(s, nullptr);
}

// An 8 x 8 matrix of 16-bit elements. A register that holds it has its rows one after the other.
inline void transpose(Lanes& matrix) {
    using Row = u16 __attribute__((vector_size(16)));
    Row rows[8], mixed[8];
    memcpy(rows, &matrix, sizeof rows);
    UNROLLED for (int round = 0; round < 3; round++) {
        UNROLLED for (int i = 0; i < 4; i++) {
            const Row a = rows[i], b = rows[i + 4];
            mixed[2 * i] = SHUFFLE(a, b, 0, 8, 1, 9, 2, 10, 3, 11), mixed[2 * i + 1] = SHUFFLE(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
        }
        UNROLLED for (int i = 0; i < 8; i++) rows[i] = mixed[i];
    }
    memcpy(&matrix, rows, sizeof rows);
}

// Lane 8 j + r gives the address of row r of matrix j.
HANDLER(load_matrix) {
    if (!gather_whole_warp(s)) return;
    Places places;
    Payload payload;
    read_lanes(s, low_bits(8 * s.in.count), 16, places, payload);
    for (int j = 0; j < s.in.count; j++) {
        Lanes& matrix = s[1 + j].low;
        UNROLLED for (int row = 0; row < 8; row++) memcpy(matrix.words + 4 * row, places.of(8 * j + row), 16);
        if (s.has(TRANSPOSED)) transpose(matrix);
    }
    s.warp.synchronize();
}

HANDLER(store_matrix) {
    if (!gather_whole_warp(s)) return;
    Lanes matrices[4];
    for (int j = 0; j < s.in.count; j++) {
        copy(matrices[j], ALL_LANES, s[1 + j].low);
        if (s.has(TRANSPOSED)) transpose(matrices[j]);
    }
    write_lanes(s, low_bits(8 * s.in.count), 16, (const u8*)matrices);
    s.warp.synchronize();
}

HANDLER(transpose_matrix) {
    if (!gather_whole_warp(s)) return;
    copy(s[0].low, ALL_LANES, s[1].low);
    transpose(s[0].low);
}

// The packed elements of a register, as [elements, lanes].
template <class Format> INLINE void unpack(Format format, int bits, const Lanes& packed, double (*to)[32]) {
    for (int shift = 0; shift < 32; shift += bits, to++) {
        Lanes values;
        FOR_PARTS(part) values.parts[part] = Words(format.decode(packed.parts[part] >> shift));
        UNROLLED for (int lane = 0; lane < 32; lane += 4) *(FourDoubles*)(*to + lane) = doubles_at(values.floats + lane);
    }
}

// Consecutive operands, each a register of packed elements. The arrays are [elements, lanes], and aligned.
struct Fragment {
    const Step& s;
    Type type;
    int first, elements;  // in each lane

    int per_register() const { return 32 >> __builtin_ctz(type.bits); }
    int registers() const { return elements * type.bits >> 5; }
    int end() const { return first + registers(); }

    // From `instead` of its registers, if given.
    OUT_OF_LINE void read(double (*to)[32], const Lanes* instead = nullptr) const {
        if (!type.exponent && type.bits == 32) {
            for (int i = 0; i < elements; i++) std::copy_n((const int*)s[first + i].low.words, 32, to[i]);
            return;
        }
        with_decoder(type, [&, bits = type.bits, count = registers(), run = per_register()](auto format) {
            for (int i = 0; i < count; i++) unpack(format, bits, instead ? instead[i] : s[first + i].low, to + i * run);
        });
    }

    INLINE void write(const double (*from)[32]) const {
        for (int operand = first; operand < end(); operand++, from += per_register()) {
            Lanes& to = s[operand].low;
            if (type.mantissa == 23) {
                FOR_PARTS(part) to.parts[part] = Single().encode(floats_of((const FourDoubles*)(*from + WIDTH * part)));
            } else if (type.exponent) {
                for (int lane = 0; lane < 32; lane++) to[lane] = type.encode_nearest(from[0][lane]) | type.encode_nearest(from[1][lane]) << 16;
            } else {
                for (int lane = 0; lane < 32; lane++) to[lane] = i64(s.has(STAYS_FINITE) ? std::clamp(from[0][lane], -0x1p31, 0x1p31 - 1) : from[0][lane]);
            }
        }
    }
};

// Lane 4 n + t of a register of B goes to 8 t + 4 (n % 2) + n / 2, so that a row's even and odd columns are each a vector.
INLINE void arrange_by_rows(const Lanes& from, Lanes& to) {
#if HAS_AVX2
    const __m256* const rows = (const __m256*)from.parts;
    const __m256 left[] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])};
    const __m256 right[] = {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
    to.parts[0] = Words(_mm256_shuffle_ps(left[0], left[1], 0x44)), to.parts[1] = Words(_mm256_shuffle_ps(left[0], left[1], 0xEE));
    to.parts[2] = Words(_mm256_shuffle_ps(right[0], right[1], 0x44)), to.parts[3] = Words(_mm256_shuffle_ps(right[0], right[1], 0xEE));
#else
    for (int i = 0; i < 32; i++) to[i] = from[4 * (i % 4 * 2 + i / 4 % 2) + i / 8];
#endif
}

// For A and then B, the operands from `first` are the register of scales, its first byte, and which threads of each quad
// supply it. The arrays are as in `mma`.
OUT_OF_LINE void apply_scales(const Step& s, int first, int run, double (*left)[32], double (*right)[32]) {
    static thread_local double values[2][256];  // of ue8m0 and ue4m3
    double* const value_of = values[s.type(3).mantissa > 0];
    if (!value_of[1]) for (int code = 0; code < 256; code++) value_of[code] = s.type(3).decode(code);
    const Lanes &of_a = s[first].low, &a_bytes = s[first + 1].low, &of_b = s[first + 3].low, &b_bytes = s[first + 4].low;
    const int a_thread = (s[first + 2].low[0] & 1) * 2, b_thread = s[first + 5].low[0] & 3;
    for (int depth = 0; depth < 2; depth++) {
        const int blocks[] = {depth * s.in.count / 2, (2 * depth + 1) * s.in.count / 4};  // of t < 2, and of the others
        auto scale = [&](const Lanes& scales, const Lanes& bytes, int lane, int t) { return value_of[u8(scales[lane] >> 8 * ((bytes[lane] + blocks[t / 2]) & 3))]; };
        auto multiply = [&](double (*elements)[32], int lane, FourDoubles factors) {
            for (int j = 0; j < run; j++) *(FourDoubles*)(elements[j] + lane) *= factors;
        };
        for (int row = 0; row < 16; row++) {
            const int lane = row % 8 * 4 + a_thread + row / 8;
            const double near = scale(of_a, a_bytes, lane, 0), far = scale(of_a, a_bytes, lane, 2);
            multiply(left + (2 * depth + row / 8) * run, row % 8 * 4, FourDoubles{near, near, far, far});
        }
        for (int t = 0; t < 4; t += 2)
            for (int odd = 0; odd < 2; odd++) {
                auto of_column = [&](int pair) { return scale(of_b, b_bytes, (2 * pair + odd) * 4 + b_thread, t); };
                const FourDoubles factors{of_column(0), of_column(1), of_column(2), of_column(3)};
                multiply(right + depth * run, 8 * t + 4 * odd, factors), multiply(right + depth * run, 8 * t + 8 + 4 * odd, factors);
            }
    }
}

// One fragment of A mostly serves several products in a row, so the last is kept.
struct DecodedFragment {
    alignas(64) double values[32][32];
    Lanes registers[4];
    Type type;
    int count;

    INLINE void update(const Fragment& fragment) {
        Words differences{};
        for (int i = 0; i < fragment.registers(); i++) {
            const Lanes& given = fragment.s[fragment.first + i].low;
            FOR_PARTS(part) differences |= registers[i].parts[part] ^ given.parts[part];
            copy(registers[i], ALL_LANES, given);
        }
        if (!bits_of(differences != 0) && count == fragment.registers() && !memcmp(&type, &fragment.type, sizeof type)) return;
        type = fragment.type, count = fragment.registers();
        fragment.read(values, registers);
    }
};

// The types are those of D, A, B and C, except that C's gives way to that of the scales, if there are any. The mode
// is k, the offset m, and the count the number of scales along k. The sum is rounded once.
HANDLER(mma) {
    if (!gather_whole_warp(s)) return;
    const int m = s.in.offset, k = s.in.mode, scales = s.in.count;
    const Fragment d{s, s.type(0), 0, m / 4}, a{s, s.type(1), d.end(), m * k / 32}, b{s, s.type(2), a.end(), k / 4};
    const Fragment c{s, s.type(scales ? 0 : 3), b.end(), m / 4};
    const int run = a.per_register(), halves = m / 8;
    static thread_local DecodedFragment last_a;
    DecodedFragment& left = last_a;
    alignas(64) double right[16][32], sums[4][32];  // [elements, lanes]

    Lanes by_rows[4];
    for (int i = 0; i < b.registers(); i++) arrange_by_rows(s[b.first + i].low, by_rows[i]);
    left.update(a), b.read(right, by_rows);
    if (scales) apply_scales(s, c.end(), run, left.values, right), left.count = 0;
    const bool is_single = c.type.mantissa == 23;
    if (!is_single) c.read(sums);

    for (int half = 0; half < halves; half++) {
        const float* const singles[] = {s[c.first + is_single * 2 * half].low.floats, s[c.first + is_single * (2 * half + 1)].low.floats};
        for (int first = 0; first < 32; first += 16) {  // the lanes of four rows
            FourDoubles totals[4][2] = {};
            for (int depth = 0; depth < b.registers(); depth++) {
                const double* of_a = left.values[(depth * halves + half) * run] + first;
                const FourDoubles* of_b = (const FourDoubles*)right[depth * run];
                for (int j = 0; j < run; j++, of_a += 32)
                    UNROLLED for (int t = 0; t < 4; t++, of_b += 2) {
                        const FourDoubles columns[] = {held_in_a_register(of_b[0]), held_in_a_register(of_b[1])};
                        UNROLLED for (int i = 0; i < 8; i++) totals[i / 2][i % 2] = add_product(totals[i / 2][i % 2], of_a[i / 2 * 4 + t], columns[i % 2]);
                    }
            }
            UNROLLED for (int i = 0; i < 8; i++) {
                FourDoubles& sum = *(FourDoubles*)(sums[2 * half + i % 2] + first + i / 2 * 4);
                sum = (is_single ? doubles_at(singles[i % 2] + first + i / 2 * 4) : sum) + totals[i / 2][i % 2];
            }
        }
    }
    d.write(sums);
}

// The usual form of the instruction below: A by rows, B by columns, and sums in float32. Lanes go four at a time.
INLINE void add_volta_products(const double (*a)[32], const double (*b)[32], double (*sums)[32]) {
    for (int quad = 0; quad < 32; quad += 4) {
        FourDoubles totals[8];
        UNROLLED for (int i = 0; i < 8; i++) totals[i] = *(FourDoubles*)(sums[i] + quad);
        UNROLLED for (int k = 0; k < 4; k++) {
            UNROLLED for (int i = 0; i < 8; i++) {
                const double *rows = a[k] + quad + (i & 2), *columns = b[k] + quad % 16 + i / 4 * 16 + (i & 1);
                FourDoubles products{rows[0], rows[1], rows[0], rows[1]};
                products *= FourDoubles{columns[0], columns[0], columns[2], columns[2]};
                totals[i] = totals[i] + products;
            }
        }
        UNROLLED for (int i = 0; i < 8; i++) *(FourDoubles*)(sums[i] + quad) = totals[i];
    }
}

// Volta's m8n8k4 is four products. Lanes 4 p to 4 p + 3 hold rows 0 to 3 of product p, and the lanes 16 higher rows 4
// to 7. Bit 0 of the mode says that A is by columns, and bit 1 that B is by rows.
HANDLER(volta_mma) {
    if (!gather_whole_warp(s)) return;
    const Fragment d{s, s.type(0), 0, 8}, a{s, s.type(1), d.end(), 4}, b{s, s.type(2), a.end(), 4};
    const Fragment c{s, s.type(3), b.end(), 8};
    alignas(64) double held[8][32], sides[2][4][8][4], sums[4][8][8];  // sides: [A or B, product, row of A or column of B, k]

    if (!s.in.mode && c.type.bits == 32 && d.type.bits == 32) {
        alignas(64) double of_a[4][32], of_b[4][32];
        a.read(of_a), b.read(of_b), c.read(held);
        add_volta_products(of_a, of_b, held);
        return d.write(held);
    }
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
