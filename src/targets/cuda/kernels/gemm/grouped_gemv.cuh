// A grouped matmul of few rows, as in decoding. Each row of the result is a GEMV of its own, so
// nothing is sorted, and only the weights of the chosen groups are read.
//
// A CTA takes BLOCK_N columns of one row. The Config has what gemm/grouped_weights.cuh lists,
// BLOCK_N, PREFETCHES, and V: the elements of a vector along K or, for quantised weights, along N.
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

  // Weights are read once, so they should not push those that were prefetched for the next GEMM out
  // of L2.
  DEVICE static Vector<Element, V> load_weights(const Element* weights, i64 offset, bool guard) {
    using Loaded = Vector<Element, V>;
    if constexpr (sizeof(Loaded) == 16) {
      Words<Element, V> words = {};
      load_streaming(words.elements, weights + offset, guard);
      return bit_cast<Loaded>(words);
    } else {
      return load(reinterpret_cast<const Loaded*>(weights + offset), 0, guard);
    }
  }

  // A warp takes COLUMNS rows of K-major weights, and keeps LOADS vectors of each in flight.
  DEVICE static void multiply_floats(const Element* x, const Element* weights, Element* y,
                                     int first) {
    constexpr int COLUMNS = BLOCK_N / WARPS, LOADS = 4;
    const int lane = thread_index() % 32, column = first + thread_index() / 32 * COLUMNS;
    Number sums[COLUMNS] = {};
    for (int start = 0; start < K; start += LOADS * 32 * V) {
      const auto term = [&](int i) { return start + (i * 32 + lane) * V; };
      Vector<Element, V> w[LOADS][COLUMNS];
      Number own[LOADS][V];
      EACH(i, LOADS) {
        EACH(c, COLUMNS) {
          w[i][c] =
              load_weights(weights, i64(column + c) * K + term(i), term(i) < K && column + c < N);
        }
        load(own[i], x, term(i), term(i) < K);
      }
      EACH(i, LOADS) {
        EACH(c, COLUMNS) {
          EACH(e, V) sums[c] += own[i][e] * Number(w[i][c].elements[e]);
        }
      }
    }
    EACH(c, COLUMNS) {
      UNROLL for (int distance = 16; distance > 0; distance /= 2) {
        sums[c] += shuffled(sums[c], distance);
      }
      store(y, column + c, sums[c], lane == 0 && column + c < N);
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

  // Starts a CTA's weights on their way to L2.
  DEVICE static void prefetch(const Problem& p, int group, int first) {
    constexpr int LINE = 128 / sizeof(grouped::Weight<C>);
    if constexpr (C::BITS == 0) {
      const Element* const weights = p.weights + (i64(group) * N + first) * K;
      const i64 count = i64(op::min(BLOCK_N, N - first)) * K;
      for (i64 at = thread_index() * LINE; at < count; at += THREADS * LINE)
        prefetch_l2(weights + at);
    } else {
      static_assert(BLOCK_N <= LINE);
      constexpr i64 WORDS = grouped::QuantisedRun<C, V>::GROUP_WORDS;
      for (i64 at = i64(thread_index()) * N; at < WORDS; at += i64(THREADS) * N) {
        prefetch_l2(p.weights + group * WORDS + at + first);
      }
    }
  }

  DEVICE static void multiply(const Problem& p) {
    constexpr int TILES_N = (N + BLOCK_N - 1) / BLOCK_N;
    const u32 row = block_index() / TILES_N;
    const int first = block_index() % TILES_N * BLOCK_N;
    const Element* const x = p.input + i64(row / u32(p.experts_per_row)) * K;
    Element* const y = p.result + i64(row) * N;
    // Unless the previous kernel makes the groups, DRAM need not idle while it runs. A stale group
    // would only waste the prefetch, and a volatile load leaves none in L1.
    if constexpr (C::PREFETCHES) {
      prefetch(p, grouped::group_at<C, volatile i64>(p.groups, row), first);
    }
    await_previous_kernel();
    const int group = grouped::group_at<C>(p.groups, row);
    if constexpr (C::BITS == 0) {
      multiply_floats(x, p.weights + i64(group) * N * K, y, first);
    } else {
      multiply_quantised<grouped::QuantisedRun<C, V>>(x, p.weights, group, y, first);
    }
  }
};

}  // namespace grouped_gemv
