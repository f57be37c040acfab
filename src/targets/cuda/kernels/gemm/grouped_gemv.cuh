// A grouped matmul of few rows, as in decoding. Each row of the result is a GEMV of its own, so
// nothing is sorted, and only the weights of the chosen groups are read.
//
// A CTA takes BLOCK_N columns of one row. The Config has what gemm/grouped_weights.cuh lists,
// BLOCK_N, and:
//   V             The elements of a vector along K or, for quantised weights, along N.
//   PREFETCHES    Whether no kernel writes the weights, and the groups are likely to be there
//   early.
#pragma once

#include <arch/mma_sync.cuh>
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

  // Before the previous kernel has ended, so it may be stale. A volatile load leaves none in L1.
  DEVICE static int early_group(const Problem& p, u32 row) {
    return grouped::group_at<C, volatile i64>(p.groups, row);
  }

  // A warp takes COLUMNS rows of K-major weights, a vector to a lane in each step. They come
  // through STAGES stages of shared memory, which holds more in flight than the registers could. A
  // thread reads only what it has copied itself, so there is no barrier.
  struct FloatWeights {
    using Own = Vector<Element, V>;
    static constexpr int COLUMNS = BLOCK_N / WARPS, STEPS = (K + 32 * V - 1) / (32 * V), STAGES = 3;

    const Element* weights;
    int column;

    DEVICE static int term(int step) { return (step * 32 + thread_index() % 32) * V; }
    DEVICE static Own& at(int step, int c) {
      BLOCK_SHARED Own stages[STAGES][COLUMNS][THREADS];
      return stages[step % STAGES][c][thread_index()];
    }

    // Each step commits a group of copies, even an empty one, so that a wait can count them.
    DEVICE void start(int group, int step) const {
      EACH(c, COLUMNS) {
        const bool exists = term(step) < K && column + c < N;
        const Element* from =
            weights + (exists ? (i64(group) * N + column + c) * K + term(step) : 0);
        if constexpr (sizeof(Own) == 16) {
          if (step < STEPS) cp_async_streamed(&at(step, c), from, exists);
        } else {
          at(step, c) = load(reinterpret_cast<const Own*>(from), 0, exists);
        }
      }
      cp_async_commit();
    }
    DEVICE void fill(int group) const {
      EACH(step, STAGES) start(group, step);
    }
  };

  // The first weights are on their way before the previous kernel has ended, so DRAM does not idle
  // meanwhile. If it then turns out that the group was stale, they are fetched again.
  DEVICE static void multiply_floats(const Problem& p, u32 row, const Element* x, Element* y,
                                     int first) {
    constexpr int COLUMNS = FloatWeights::COLUMNS, STAGES = FloatWeights::STAGES;
    constexpr int LINE = 128 / sizeof(Element);
    const FloatWeights weights = {p.weights, first + int(thread_index() / 32 * COLUMNS)};
    const int guess = C::PREFETCHES ? early_group(p, row) : -1;
    if (C::PREFETCHES) weights.fill(guess);
    await_previous_kernel();
    if (int(thread_index()) * LINE < K) prefetch_l1(x + thread_index() * LINE);
    const int group = grouped::group_at<C>(p.groups, row);
    if (group != guess) {
      cp_async_wait_all();
      weights.fill(group);
    }
    Number sums[COLUMNS] = {};
    NO_UNROLL for (int step = 0; step < FloatWeights::STEPS; ++step) {
      Number own[V];
      load(own, x, FloatWeights::term(step), FloatWeights::term(step) < K);
      cp_async_wait<STAGES - 1>();
      EACH(c, COLUMNS) {
        Number factors[V];
        load(factors, FloatWeights::at(step, c).elements, 0, true);
        EACH(e, V) sums[c] += own[e] * factors[e];
      }
      weights.start(group, step + STAGES);
    }
    EACH(c, COLUMNS) {
      UNROLL for (int distance = 16; distance > 0; distance /= 2) {
        sums[c] += shuffled(sums[c], distance);
      }
      store(y, weights.column + c, sums[c], thread_index() % 32 == 0 && weights.column + c < N);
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

  // Starts a CTA's quantised weights on their way to L2. A stale group only wastes that.
  DEVICE static void prefetch(const u32* weights, int group, int first) {
    static_assert(BLOCK_N * sizeof(u32) <= 128);
    constexpr i64 WORDS = grouped::QuantisedRun<C, V>::GROUP_WORDS;
    for (i64 at = i64(thread_index()) * N; at < WORDS; at += i64(THREADS) * N) {
      prefetch_l2(weights + group * WORDS + at + first);
    }
  }

  DEVICE static void multiply(const Problem& p) {
    constexpr int TILES_N = (N + BLOCK_N - 1) / BLOCK_N;
    const u32 row = block_index() / TILES_N;
    const int first = block_index() % TILES_N * BLOCK_N;
    const Element* const x = p.input + i64(row / u32(p.experts_per_row)) * K;
    Element* const y = p.result + i64(row) * N;
    if constexpr (C::BITS == 0) {
      multiply_floats(p, row, x, y, first);
    } else {
      if (C::PREFETCHES) prefetch(p.weights, early_group(p, row), first);
      await_previous_kernel();
      multiply_quantised<grouped::QuantisedRun<C, V>>(
          x, p.weights, grouped::group_at<C>(p.groups, row), y, first);
    }
  }
};

}  // namespace grouped_gemv
