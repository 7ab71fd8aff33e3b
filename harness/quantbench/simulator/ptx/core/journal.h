// What some bytes of host memory held, kept as they are about to be written.
#pragma once

#include <map>

#include "numbers.h"

class Journal {
    static constexpr u64 LINE = 64, LINES = 16, PAGE = LINE * LINES;

    struct Page {
        u64 kept[LINES] = {};  // a bit for each byte
        u8 values[PAGE];
    };

    std::map<u64, Page> pages;  // by address / PAGE
    u64 last_number = 0;
    Page* last_page = nullptr;

public:
    // Only the first value of a byte is kept. Whether any was new.
    bool keep(const u8* at, u64 size) {
        bool is_any_new = false;
        for (u64 address = u64(at), end = address + size; address < end;) {
            if (address / PAGE != last_number) last_page = &pages[last_number = address / PAGE];
            const u64 count = std::min(end - address, LINE - address % LINE);
            u64& kept = last_page->kept[address % PAGE / LINE];
            u64 fresh = (~kept >> address % LINE) & low_bits(count);
            kept |= fresh << address % LINE, is_any_new |= fresh != 0;
            u8* const to = last_page->values + address % PAGE;
            if (fresh == low_bits(count)) memcpy(to, (const u8*)address, count);
            else for (; fresh; fresh &= fresh - 1) to[__builtin_ctzll(fresh)] = ((const u8*)address)[__builtin_ctzll(fresh)];
            address += count;
        }
        return is_any_new;
    }

    // `visit(at, values, size)`, for each run of bytes that were kept, by rising address.
    template <class F> void each_run(F visit) const {
        for (const auto& [number, page] : pages)
            for (u64 line = 0; line < LINES; line++)
                for (u64 rest = page.kept[line]; rest;) {
                    const u64 first = __builtin_ctzll(rest), gaps = ~(rest >> first), size = gaps ? __builtin_ctzll(gaps) : LINE;
                    visit((u8*)(number * PAGE + line * LINE + first), page.values + line * LINE + first, size);
                    rest &= ~low_bits(first + size);
                }
    }

    // Of the same bytes.
    Journal as_it_is_now() const {
        Journal now;
        each_run([&](const u8* at, const u8*, u64 size) { now.keep(at, size); });
        return now;
    }

    // It writes only where it must: some tensors are mapped read-only.
    void put_back() const {
        each_run([](u8* at, const u8* values, u64 size) { if (memcmp(at, values, size)) memcpy(at, values, size); });
    }

    void undo() { put_back(), pages.clear(), last_number = 0; }
};
