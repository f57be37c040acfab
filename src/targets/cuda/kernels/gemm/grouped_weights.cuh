// What the kernels of a grouped matmul share.
//
// Their Config has Element, its register type Number, THREADS, GROUPS, N, K and BITS, which is zero
// for weights [GROUPS, N, K] of Element. Quantised weights are u32 [GROUPS, blocks, HEAD + WORDS,
// N]. A block starts with its zero point, unless HEAD is 1 and all have ZERO_POINT, and then its
// scale, both as floats. RUN divides WORDS.
//
// The groups of the rows lie in runs of CHOICES, which start CHOICES_PITCH apart.
#pragma once

#include <common/memory.cuh>

namespace grouped {

template <class C>
using Weight = Either<C::BITS == 0, typename C::Element, u32>;

// RUN successive words of each of V neighbouring columns, with the head of their block.
template <class C, int V>
struct QuantisedRun {
  static constexpr int PER_WORD = 32 / C::BITS, TERMS = C::RUN * PER_WORD, COUNT = C::K / TERMS;
  static constexpr i64 GROUP_WORDS = i64(C::K / PER_WORD / C::WORDS) * (C::HEAD + C::WORDS) * C::N;

  u32 words[C::RUN][V], head[C::HEAD][V];

  // Without the `guard`, its scales are zero.
  DEVICE void fetch(const u32* weights, i64 group, int run, int column, bool guard) {
    const int block = run * C::RUN / C::WORDS;
    const i64 start = group * GROUP_WORDS + i64(block) * (C::HEAD + C::WORDS) * C::N + column;
    EACH(i, C::HEAD) load(head[i], weights, start + i64(i) * C::N, guard);
    EACH(i, C::RUN) {
      load(words[i], weights, start + i64(C::HEAD + run * C::RUN % C::WORDS + i) * C::N, guard);
    }
  }

  DEVICE float scale(int v) const { return bit_cast<float>(head[C::HEAD - 1][v]); }

  // A value less its zero point.
  DEVICE float centred(int term, int v) const {
    const float zero = C::HEAD == 1 ? float(C::ZERO_POINT) : bit_cast<float>(head[0][v]);
    const u32 value =
        words[term / PER_WORD][v] >> term % PER_WORD * C::BITS & ((1U << C::BITS) - 1);
    return bit_cast<float>(BITS_OF_2_TO_23 | value) - (0x1p23F + zero);
  }
};

// The gather that checks a group raises a fault for a bad one, and the run goes on meanwhile.
template <class C, class Group>
DEVICE int group_at(const Group* groups, i64 row) {
  const i64 group = groups[row / C::CHOICES * C::CHOICES_PITCH + row % C::CHOICES];
  return int(op::min<u64>(group, C::GROUPS - 1));
}

}  // namespace grouped
