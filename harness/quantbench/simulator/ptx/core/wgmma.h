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

// `count` is a multiple of 32.
template <class Code> INLINE void decode_codes(Type type, const Code* codes, int count, float* to) {
    using Codes = typename VectorOf<Code, WIDTH>::Type;
    with_decoder(type, [=](auto format) {
        for (int i = 0; i < count; i += WIDTH) *(Floats*)(to + i) = format.decode(__builtin_convertvector(load_as<Codes>(codes + i), Words));
    });
}

OUT_OF_LINE void decode_bytes(Type type, const void* bytes, int size, float* to) {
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
    ChunkAccesses chunks(agent, false);
    auto read = [&](u32 address, int to) { chunks.read(address, tile + to); };
    if (is_transposed)
        for (int k = 0; k < 16; k++)
            for (int row = first; row < end; row += 8) read(matrix.along_rows(row / 8, k), 2 * (k * height + row));
    else
        for (int row = first; row < end; row++)
            for (int half = 0; half < 2; half++) read(matrix.along_k(row, half), 32 * row + 16 * half);
    chunks.finish();
}

inline void decode_tile(Type type, const void* bytes, int height, bool is_transposed, WgmmaTile& tile) {
    decode_bytes(type, bytes, 32 * height, tile.values);
    tile.row_stride = is_transposed ? 1 : 256 / type.bits, tile.k_stride = is_transposed ? height : 1;
}

// As Warpgroup::b has it.
inline void decode_columns(Type type, const u8* bytes, int n, bool is_transposed, float* to) {
    const int depth = 256 / type.bits;
    if (is_transposed) {
        using Row = u16 __attribute__((vector_size(16)));
        Row rows[32 * 16];
        for (int eight = 0; eight < n / 8; eight++)
            for (int k = 0; k < 16; k++) {
                const Row row = load_as<Row>(bytes + 2 * (k * n + 8 * eight));
                rows[16 * eight + k] = SHUFFLE(row, row, 0, 2, 4, 6, 1, 3, 5, 7);
            }
        return decode_bytes(type, rows, 32 * n, to);
    }
    Lanes offsets;  // of four words of each of 32 columns
    with_decoder(type, [&](auto format) {
        for (int first = 0; first < n; first += 32)
            for (int half = 0; half < 2; half++) {
                FOR_PARTS(part) {
                    const Words lane = LANE_NUMBERS.parts[part];
                    offsets.parts[part] = 32 * (first + lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2) + 16 * half;
                }
                Lanes words[4], *const places[] = {words, words + 1, words + 2, words + 3};
                gather_words<4>(bytes, offsets, places);
                for (int i = 0, k = half * depth / 2; i < 4; i++)
                    for (int shift = 0; shift < 32; shift += type.bits, k++)
                        FOR_PARTS(part)
                            *(Floats*)(to + ((first + WIDTH * part) / 8 * depth + k) * 8 + WIDTH * part % 8) = format.decode(words[i].parts[part] >> shift);
            }
    });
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
    decode_columns(s.type(2), bytes, n, mode & B_TRANSPOSED, group.b);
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

// [k, 16 rows], with any negation.
inline void columns_of_a(const Step& s, const Warpgroup& group, int depth, float (*columns)[16]) {
    const float sign = s.in.mode & NEGATED ? -1 : 1;
    if (!(s.in.mode & A_IN_REGISTERS)) {
        const float* const from = group.a.values + 16 * place_in_warpgroup(s) * group.a.row_stride;
        for (int k = 0; k < depth; k++)
            UNROLLED for (int row = 0; row < 16; row++) columns[k][row] = sign * from[row * group.a.row_stride + k * group.a.k_stride];
        return;
    }
    const int run = depth / 8;
    Lanes offsets, words[4], *const places[] = {words, words + 1, words + 2, words + 3}, given[4];
    for (int i = 0; i < 4; i++) copy(given[i], ALL_LANES, s[3 + i].low);
    FOR_PARTS(part) offsets.parts[part] = 16 * LANE_NUMBERS.parts[part];
    gather_words<4>((const u8*)given, offsets, places);  // words[t] is [left or right, row]
    with_decoder(s.type(1), [&](auto format) {
        for (int t = 0; t < 4; t++)
            for (int j = 0; j < run; j++)
                FOR_PARTS(part)
                    *(Floats*)(columns[(WIDTH * part / 16 * 4 + t) * run + j] + WIDTH * part % 16) = sign * format.decode(words[t].parts[part] >> j * 32 / run);
    });
}

// Eight rows of A by eight columns of B, as the lanes hold them: [even or odd column].
INLINE void multiply_eights(const float* a, const float* b, int depth, Lanes (&sums)[2]) {
    constexpr int PIECES = 8 / WIDTH;
    Floats rows[8][PIECES] = {};
    for (int k = 0; k < depth; k++, a += 16, b += 8)
        UNROLLED for (int piece = 0; piece < PIECES; piece++) {
            const Floats columns = held_in_a_register(((const Floats*)b)[piece]);
            UNROLLED for (int row = 0; row < 8; row++) rows[row][piece] = add_product(rows[row][piece], a[row], columns);
        }
    FOR_PARTS(part) {
#if HAS_AVX2
        sums[0].parts[part] = Words(_mm256_permute2f128_ps(rows[2 * part][0], rows[2 * part + 1][0], 0x20));
        sums[1].parts[part] = Words(_mm256_permute2f128_ps(rows[2 * part][0], rows[2 * part + 1][0], 0x31));
#else
        sums[0].parts[part] = Words(rows[part][0]), sums[1].parts[part] = Words(rows[part][1]);
#endif
    }
}

// Sets each part of a register of D to update(part, its sums so far), wrapped.
template <class F> INLINE void accumulate(Register d, bool keeps, u32 wrapping, F update) {
    const Lanes& sums = is_wrapped(d.low[0]) ? d.high : d.low;
    FOR_PARTS(part) d.high.parts[part] = Words(update(part, sums.parts[part] & -u32(keeps)));
    fill(d.low, ALL_LANES, wrapping);
}

// Rounded once.
OUT_OF_LINE Words add_to_halves(Type type, Words old, const float* even, const float* odd) {
    for (int i = 0; i < WIDTH; i++)
        old[i] = type.encode_nearest(type.decode_narrow(old[i]) + even[i]) | type.encode_nearest(type.decode_narrow(old[i] >> 16) + odd[i]) << 16;
    return old;
}

INLINE Words add_to_integers(Words old, Floats products, bool saturates) {
    const Words added = Words(__builtin_convertvector(products, Ints)), sum = old + added;
    return (Ints((old ^ sum) & (added ^ sum)) < 0) & -int(saturates) ? (old >> 31) + INT_MAX : sum;
}

// Nothing, whether D is kept, B's descriptor, A's descriptor or four registers, and D. The offset is n. The types are
// those of D, A and B. The products of one instruction are summed in float32, which is exact for integers.
HANDLER(wgmma) {
    Warpgroup& group = warpgroup_of(s);
    const int n = s.in.offset, depth = 256 / s.type(1).bits;
    if (!gather_whole_warp(s) || !meet_warpgroup(s, group, n)) return;
    alignas(64) float a[32][16];
    columns_of_a(s, group, depth, a);
    const Type type = s.type();
    const bool keeps = s[1][0] & 1, saturates = s.has(STAYS_FINITE);
    const u32 wrapping = WRAPPED | (group.warps[place_in_warpgroup(s)].committed & GROUP_BITS);
    for (int column = 0, d = s.in.mode & A_IN_REGISTERS ? 7 : 4; column < n; column += 8)
        for (int top = 0; top < 16; top += 8) {
            Lanes sums[2];
            multiply_eights(a[0] + top, group.b + column * depth, depth, sums);
            auto as_halves = [&](int part, Words old) { return add_to_halves(type, old, sums[0].floats + WIDTH * part, sums[1].floats + WIDTH * part); };
            if (type.bits == 16) accumulate(s[d++], keeps, wrapping, as_halves);
            else UNROLLED for (int odd = 0; odd < 2; odd++) {
                auto as_floats = [&](int part, Words old) { return Floats(old) + Floats(sums[odd].parts[part]); };
                auto as_integers = [&](int part, Words old) { return add_to_integers(old, Floats(sums[odd].parts[part]), saturates); };
                if (type.exponent) accumulate(s[d++], keeps, wrapping, as_floats);
                else accumulate(s[d++], keeps, wrapping, as_integers);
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
