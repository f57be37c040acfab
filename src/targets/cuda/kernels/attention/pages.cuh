// The tables of a paged attention, as op::PagedAttention describes them.
//
// Beyond what attention/logits.cuh lists, the Config of a kernel that takes them has:
//   ALL_HEADS, GROUP      The query heads, and how many of them share one head of K and V.
//   HAS_TERMS             Whether the score_mod reads any.
//   SKIPS_FIRST_KEYS      Whether `first` may hold anything but zeros.
//   TABLES_ARE_INPUTS     If so, they can be read before the previous kernel has ended.
#pragma once

#include <attention/problem.cuh>

namespace attention {

struct IndexTable {
  const i32* base;
  i64 pitch;

  DEVICE int at(int row, int column = 0) const { return base[row * pitch + column]; }
};

template <class C>
struct Pages {
  IndexTable run_of, first, end, runs, pages;
  int page_length;

  DEVICE int first_key(int token) const { return C::SKIPS_FIRST_KEYS ? first.at(token) : 0; }
  DEVICE int page_of(int run, int key) const { return pages.at(run, u32(key) / page_length); }

  // Where a key or a value lies, given its page.
  DEVICE const typename C::Element* entry(const Strided<C>& pool, int page, int group,
                                          int key) const {
    return pool.base + page * pool.batch + group * pool.head + u32(key) % page_length * pool.row;
  }
};

}  // namespace attention
