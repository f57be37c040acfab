// A grouped matmul of few rows, as in decoding. Each row of the result is a GEMV of its own, so
// nothing is sorted, and only the weights of the chosen groups are read.
//
// A CTA takes BLOCK_N columns of one row. The Config has what gemm/grouped_weights.cuh lists,
// BLOCK_N, and:
//   V             The elements of a vector along K or, for quantised weights, along N.
//   HAS_PROLOGUE  Whether each CTA computes its row of the input, as an activation does.
//   PREFETCHES    Whether no kernel writes the weights, and the groups are likely ready early.
#pragma once

#include <common/reduce.cuh>
#include <gemm/grouped_weights.cuh>

namespace grouped_gemv {

template <class C>
struct Kernel {
  using Element = typename C::Element;
  using Number = typename C::Number;
  static constexpr int THREADS = C::THREADS, WARPS = THREADS / 32;
  static constexpr int N = C::N, K = C::K, V = C::V, BLOCK_N = C::BLOCK_N;

  struct Problem {
    const Element* input;
    const grouped::Weight<C>* weights;
    const i64* groups;
    Element* result;
    i64 experts_per_row;  // The rows of the result for each row of the input.
  };

  // A warp takes COLUMNS rows of K-major weights, and keeps LOADS vectors of each in flight.
  struct FloatWeights {
    using Elements = Vector<Element, V>;
    // As words, two narrow floats stay in one register.
    using Own = Either<sizeof(Elements) == 16, Vector<u32, 4>, Elements>;
    static constexpr int COLUMNS = BLOCK_N / WARPS, LOADS = 4, TERMS = LOADS * 32 * V;

    int column;
    Own of[LOADS][COLUMNS];

    DEVICE static int term(int start, int i) { return start + (i * 32 + thread_index() % 32) * V; }
    DEVICE static bool has_term(int start, int i) { return K % TERMS == 0 || term(start, i) < K; }
    DEVICE bool has_column(int c) const { return N % BLOCK_N == 0 || column + c < N; }

    // Weights are read once, so they should not push anything else out of L2.
    DEVICE static Own load_once(const Element* from, bool guard) {
      if constexpr (sizeof(Own) == 16) {
        Own words = {};
        load_streaming(words.elements, from, guard);
        return words;
      } else {
        return load(reinterpret_cast<const Own*>(from), 0, guard);
      }
    }

    DEVICE void fetch(const Element* weights, int group, int start) {
      const Element* const from = weights + (i64(group) * N + column) * K + term(start, 0);
      EACH(i, LOADS) {
        EACH(c, COLUMNS) {
          of[i][c] = load_once(from + i64(c) * K + i * 32 * V, has_term(start, i) && has_column(c));
        }
      }
    }
  };

  // `weights` has the group's first ones already.
  DEVICE static void multiply_floats(const Element* x, FloatWeights& weights, const Element* all,
                                     int group, Element* y) {
    constexpr int COLUMNS = FloatWeights::COLUMNS;
    Number sums[COLUMNS] = {};
    NO_UNROLL for (int start = 0; start < K; start += FloatWeights::TERMS) {
      if (start > 0) weights.fetch(all, group, start);
      EACH(i, FloatWeights::LOADS) {
        Number own[V];
        load(own, x + FloatWeights::term(start, 0), i * 32 * V, FloatWeights::has_term(start, i));
        EACH(c, COLUMNS) {
          const auto factors = bit_cast<typename FloatWeights::Elements>(weights.of[i][c]);
          EACH(e, V) sums[c] += own[e] * Number(factors.elements[e]);
        }
      }
    }
    EACH(c, COLUMNS) {
      UNROLL for (int distance = 16; distance > 0; distance /= 2) {
        sums[c] += shuffled(sums[c], distance);
      }
      store(y, weights.column + c, sums[c], thread_index() % 32 == 0 && weights.has_column(c));
    }
  }

  // ACROSS threads span the CTA's columns. The other threads split K, by runs of words.
  template <class Run>
  DEVICE static void multiply_quantised(const Element* x, const u32* weights, int group, Element* y,
                                        int first) {
    constexpr int ACROSS = BLOCK_N / V, SLICES = THREADS / ACROSS;
    BLOCK_SHARED float partials[WARPS][BLOCK_N];
    const int own_column = thread_index() % ACROSS * V;
    float sums[V] = {};
    NO_UNROLL for (int number = thread_index() / ACROSS; number < Run::COUNT; number += SLICES) {
      Run run;
      run.fetch(weights, group, number, first + own_column, first + own_column < N);
      float unscaled[V] = {};
      EACH(word, C::RUN) {
        float own[Run::PER_WORD];
        load(own, x, number * Run::TERMS + word * Run::PER_WORD, true);
        EACH(e, Run::PER_WORD) {
          EACH(v, V) unscaled[v] += own[e] * run.centred(word * Run::PER_WORD + e, v);
        }
      }
      EACH(v, V) sums[v] += unscaled[v] * run.scale(v);
    }
    EACH(v, V) {
      UNROLL for (int distance = 16; distance >= ACROSS; distance /= 2) {
        sums[v] += shuffled(sums[v], distance);
      }
      if (thread_index() % 32 < ACROSS) partials[thread_index() / 32][own_column + v] = sums[v];
    }
    block_barrier();
    if (thread_index() >= BLOCK_N) return;
    float total = 0;
    EACH(warp, WARPS) total += partials[warp][thread_index()];
    store(y, first + thread_index(), total, first + thread_index() < N);
  }

  // Starts a CTA's quantised weights on their way to L2.
  DEVICE static void prefetch(const u32* weights, int group, int first) {
    static_assert(BLOCK_N * sizeof(u32) <= 128);
    constexpr i64 WORDS = grouped::QuantisedRun<C, V>::GROUP_WORDS;
    for (i64 at = i64(thread_index()) * N; at < WORDS; at += i64(THREADS) * N) {
      prefetch_l2(weights + group * WORDS + at + first);
    }
  }

  // The whole CTA calls `prologue(input, row)`, which writes that row of the input. Here only that
  // row exists.
  template <class Prologue>
  DEVICE static const Element* row_of_input(const Problem& p, u32 row, const Prologue& prologue) {
    if constexpr (C::HAS_PROLOGUE) {
      BLOCK_SHARED Vector<Element, (K + 7) / 8 * 8> own;
      prologue(own.elements - i64(row) * K, row);
      block_barrier();
      return own.elements;
    } else {
      constexpr int LINE = 128 / sizeof(Element);
      const Element* const x = p.input + i64(row) * K;
      if (int(thread_index()) * LINE < K) prefetch_l1(x + thread_index() * LINE);
      return x;
    }
  }

  // The first weights are on their way before the previous kernel has ended, so that DRAM does not
  // idle meanwhile.
  template <class Prologue>
  DEVICE static void run(const Problem& p, const Prologue& prologue) {
    constexpr int TILES_N = (N + BLOCK_N - 1) / BLOCK_N;
    const u32 row = block_index() / TILES_N;
    const int first = block_index() % TILES_N * BLOCK_N;
    FloatWeights weights = {first + int(thread_index() / 32) * FloatWeights::COLUMNS};
    // The group may still be stale. A volatile load leaves none in L1.
    const int guess = C::PREFETCHES ? grouped::group_at<C, volatile i64>(p.groups, row) : -1;
    if constexpr (C::PREFETCHES && C::BITS == 0) weights.fetch(p.weights, guess, 0);
    if constexpr (C::PREFETCHES && C::BITS != 0) prefetch(p.weights, guess, first);
    await_previous_kernel();
    const int group = grouped::group_at<C>(p.groups, row);
    const Element* const x = row_of_input(p, row / u32(p.experts_per_row), prologue);
    Element* const y = p.result + i64(row) * N;
    if constexpr (C::BITS == 0) {
      if (group != guess) weights.fetch(p.weights, group, 0);
      multiply_floats(x, weights, p.weights, group, y);
    } else {
      multiply_quantised<grouped::QuantisedRun<C, V>>(x, p.weights, group, y, first);
    }
  }
};

}  // namespace grouped_gemv
