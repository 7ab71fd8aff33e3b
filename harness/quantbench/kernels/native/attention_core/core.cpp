// The C interface of attention. attention.py checks every shape, dtype and stride before it calls in.
#include <vector>

#include "attend.h"

struct Cache {
    const uint8_t* packed;  // [pages, kv_heads, keys and values, page_bytes], so that a page is one run of memory
    int64_t pages, window;  // a window of 0 is none
    int32_t format, kv_heads, head_dim;
    float score_scale, value_scale;
};

namespace {

constexpr int LEAST_PAGES_A_SPLIT = 2 * CHUNK;

template <class Use>
void with_format(int format, Use use) {
    format == 0 ? use(Dense{}) : format == 1 ? use(Fp8{}) : use(Nvfp4{});
}

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t first_token(const Cache& cache, int64_t length) {
    return cache.window ? std::max<int64_t>(0, length - cache.window) : 0;
}

// What one split of a request's context comes to, for each of its heads.
struct Partial {
    std::vector<float> largest, total, out;  // as in Heads
};

// Calls use(first head, heads). A large group takes several even passes over each chunk, while that is in the cache.
template <class Use>
void for_each_pass(int kv_heads, int group, Use use) {
    const int pass = divide_up(group, divide_up(group, MOST_HEADS));
    for (int kv_head = 0; kv_head < kv_heads; kv_head++)
        for (int first = 0; first < group; first += pass) use(kv_head * group + first, std::min(pass, group - first));
}

template <class Format>
Partial attend_split(const Cache& cache, const uint16_t* q, int group, const int32_t* table, int64_t length, int split,
                     int splits) {
    const int dim = cache.head_dim, heads = cache.kv_heads * group;
    Partial partial{std::vector<float>(heads, -INFINITY), std::vector<float>(heads * LANES),
                    std::vector<float>(heads * dim)};
    std::vector<Factor> factors(heads * dim);
    for_each_pass(cache.kv_heads, group, [&](int first, int count) {
        Factor* next = &factors[first * dim];
        for (int block = 0; block < dim / TERMS; block++)
            for (int head = first; head < first + count; head++)
                for (int term = 0; term < TERMS; term++) *next++ = to_factor(q[head * dim + block * TERMS + term]);
    });

    const int64_t start = first_token(cache, length), pages = divide_up(length, PAGE) - start / PAGE;
    const int64_t begin = start / PAGE + pages * split / splits, end = start / PAGE + pages * (split + 1) / splits;
    const int64_t piece = page_bytes<Format>(dim), pieces = 2 * cache.kv_heads;
    // A chunk's piece of this number, which may run on into the next chunk.
    const auto pieces_at = [&](int64_t page, int number) {
        Pages found;
        page += number / pieces * CHUNK;
        for (int i = 0; i < CHUNK; i++)
            found.at[i] = cache.packed + (table[std::min(page + i, end - 1)] * pieces + number % pieces) * piece;
        return found;
    };
    const float scale = cache.score_scale * Format::FACTOR * float(M_LOG2E);
    for (int64_t page = begin; page < end; page += CHUNK) {
        const int count = std::min<int64_t>(CHUNK, end - page);
        const Span span{int(std::max<int64_t>(0, start - page * PAGE)),
                        int(std::min<int64_t>(count * PAGE, length - page * PAGE))};
        for_each_pass(cache.kv_heads, group, [&](int first, int own) {
            const int keys = 2 * (first / group);
            const Chunk chunk{pieces_at(page, keys), pieces_at(page, keys + 1), pieces_at(page, keys + 2),
                              pieces_at(page, keys + 3), count, span};
            const Heads state{&factors[first * dim], &partial.largest[first], &partial.total[first * LANES],
                              &partial.out[first * dim]};
            attend_chunk<Format>(own, chunk, dim, scale, state);
        });
    }
    return partial;
}

void join_splits(Partial* partials, int splits, int heads, int dim, float value_scale, uint16_t* out) {
    for (int head = 0; head < heads; head++) {
        float top = -INFINITY, total = 0, *sums = &partials[0].out[head * dim];
        for (int split = 0; split < splits; split++) top = std::max(top, partials[split].largest[head]);
        for (int split = 0; split < splits; split++) {
            const Partial& partial = partials[split];
            const float fade = std::exp2(partial.largest[head] - top);
            for (int lane = 0; lane < LANES; lane++) total += partial.total[head * LANES + lane] * fade;
            for (int i = 0; i < dim; i++) sums[i] = (split ? sums[i] : 0) + partial.out[head * dim + i] * fade;
        }
        const float scale = value_scale / total;
        for (int i = 0; i < dim; i++) out[head * dim + i] = to_bfloat16(sums[i] * scale);
    }
}

}  // namespace

extern "C" {

const char* qb_isa() { return ISA_NAME; }

int qb_has_threads() {
#ifdef _OPENMP
    return 1;
#else
    return 0;
#endif
}

int64_t qb_page_bytes(int format, int head_dim) {
    int64_t bytes = 0;
    with_format(format, [&](auto kind) { bytes = page_bytes<decltype(kind)>(head_dim); });
    return bytes;
}

// Fills every other piece of Cache::packed. `count` is pages times KV heads.
void qb_pack_pages(int format, int is_keys, const uint8_t* codes, const uint8_t* scales, int64_t count, int head_dim,
                   uint8_t* packed) {
    with_format(format, [&](auto kind) {
        using Format = decltype(kind);
        const auto pack = is_keys ? pack_page<Format, true> : pack_page<Format, false>;
        for (int64_t page = 0; page < count; page++)
            pack(codes + page * PAGE * head_dim * Format::BITS / 8, scales ? scales + page * head_dim : nullptr,
                 head_dim, packed + (2 * page + !is_keys) * page_bytes<Format>(head_dim));
    });
}

// q and out [m, kv_heads, group, head_dim], table [m, width]. Returns 0, or 1 + the first row that leaves the cache.
int64_t qb_attend(const Cache* given, const uint16_t* q, const int32_t* table, const int32_t* lengths, int64_t m,
                  int group, int64_t width, uint16_t* out, int threads) {
    const Cache& cache = *given;
    int64_t most_pages = 0;
    for (int64_t row = 0; row < m; row++) {
        if (lengths[row] < 1 || lengths[row] > width * PAGE) return 1 + row;
        const int64_t begin = first_token(cache, lengths[row]) / PAGE, end = divide_up(lengths[row], PAGE);
        for (int64_t page = begin; page < end; page++)
            if (table[row * width + page] < 0 || table[row * width + page] >= cache.pages) return 1 + row;
        most_pages = std::max(most_pages, end - begin);
    }

    // Contexts are split only where there are too few requests to keep the threads even.
    const int heads = cache.kv_heads * group, size = heads * cache.head_dim;
    const int64_t wanted = threads > 1 ? divide_up(2 * threads, std::max<int64_t>(m, 1)) : 1;
    const int splits = std::clamp<int64_t>(most_pages / LEAST_PAGES_A_SPLIT, 1, wanted);
    std::vector<Partial> partials(splits > 1 ? m * splits : 0);
    with_format(cache.format, [&](auto kind) {
        using Format = decltype(kind);
        const float value_scale = cache.value_scale * Format::FACTOR;
#pragma omp parallel for num_threads(threads) if (threads > 1) schedule(dynamic)
        for (int64_t item = 0; item < m * splits; item++) {
            const int64_t row = item / splits;
            Partial partial = attend_split<Format>(cache, q + row * size, group, table + row * width, lengths[row],
                                                   item % splits, splits);
            if (splits > 1)
                partials[item] = std::move(partial);
            else
                join_splits(&partial, 1, heads, cache.head_dim, value_scale, out + row * size);
        }
        for (int64_t row = 0; splits > 1 && row < m; row++)
            join_splits(&partials[row * splits], splits, heads, cache.head_dim, value_scale, out + row * size);
    });
    return 0;
}
}
