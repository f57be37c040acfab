// Finds the heads whose scores are all small, so that attention may skip the keys that a finite
// mask hides. By Cauchy-Schwarz, no score exceeds the largest Euclidean norm of a query times that
// of a key.
//
// A CTA takes one head. The Config has what attention/problem.cuh lists, and:
//   THREADS
//   V               The elements in one load.
//   SMALL_PRODUCT   The largest product of a query and a key that counts as small.
#pragma once

#include <attention/problem.cuh>
#include <common/reduce.cuh>

namespace score_bounds {

template <class C>
struct Kernel {
  using Element = typename C::Element;
  using Problem = attention::Problem<C>;
  using Strided = attention::Strided<C>;
  static constexpr int THREADS = C::THREADS, V = C::V;
  static_assert(C::KEY_SIZE % V == 0);

  // A NaN wins.
  DEVICE static float block_maximum(float own) {
    Fold<float, op::max<float>> largest = {own};
    ThreadGroup<THREADS, THREADS, 1>::in_block(0).all_reduce(largest);
    return largest.value;
  }

  DEVICE static float largest_squared_length(const Element* rows, i64 pitch, int count) {
    float largest = 0;
    for (int row = thread_index(); row < count; row += THREADS) {
      float sum = 0;
      EACH(i, C::KEY_SIZE / V) {
        float x[V];
        load(x, rows, row * pitch + i * V, true);
        EACH(e, V) sum += x[e] * x[e];
      }
      largest = op::max(largest, sum);
    }
    return block_maximum(largest);
  }

  // Whether small scores would let this head skip any block that it cannot skip anyway.
  DEVICE static bool can_gain(const Problem& problem, const attention::Queries& at) {
    const u8* codes = problem.codes_of(at, 0);
    bool found = false;
    for (int i = thread_index(); i < problem.mask_rows * problem.mask_columns(); i += THREADS)
      found |= (codes[i] & (VISIBLE | PROMINENT)) == VISIBLE;
    return block_maximum(found) != 0;
  }

  DEVICE static void run(const Strided& q, const Strided& k, u8* is_small, const Problem& problem) {
    const attention::Queries at = {int(block_index() / problem.heads),
                                   int(block_index() % problem.heads), 0};
    const int group = at.head / problem.heads_per_group;
    await_previous_kernel();
    float bound = infinity();
    if (can_gain(problem, at)) {
      const Element* queries = q.matrix(at, at.head);
      const Element* keys = k.matrix(at, group);
      bound = op::sqrt(largest_squared_length(queries, q.row, problem.queries));
      bound *= op::sqrt(largest_squared_length(keys, k.row, problem.keys));
    }
    if (thread_index() == 0) is_small[block_index()] = bound <= C::SMALL_PRODUCT;
  }
};

}  // namespace score_bounds
