// The host's stand-in for conv/back_to_back.cuh. What is generated for that kernel is real.
#pragma once

#include <gemm/wgmma_gemm.cuh>

namespace back_to_back {

// Two filters of one window.
template <class C>
struct OperandFragment {
  static constexpr int ITEMS = 1, V = 2;
  float* values;
  i64 own_row, vector;

  i64 row(int /*k*/) const { return own_row; }
  i64 at(int /*k*/) const { return vector; }
  bool has(int /*k*/) const { return true; }
  void read(float (&to)[V], int /*k*/, int /*distance*/) const {
    EACH(e, V) to[e] = op::cast<typename C::Result>(values[e]);
  }
  void write(const float (&x)[V], int /*k*/) const {
    EACH(e, V) values[e] = op::cast<typename C::Element>(x[e]);
  }
};

template <class Config>
struct Kernel {
  using C = wgmma_gemm::Traits<Config>;
  using Fragment = wgmma_gemm::Fragment<C>;
  using OperandFragment = back_to_back::OperandFragment<C>;
  using Result = typename C::Result;
  static constexpr int THREADS = C::THREADS;

  template <class Between, class Epilogue>
  static void run(const TensorMap& a, const TensorMap& b, wgmma_gemm::ColumnOperands<C> columns,
                  const wgmma_gemm::TileScheduler<C>& tiles, const Im2col<C>& im2col,
                  const wgmma_gemm::Residual<C>& residual, const TensorMap& weights,
                  const Result* first_bias, const Between& between, const Epilogue& epilogue) {
    static wgmma_gemm::Staging<C> staging;
    static Factors<C> window, filters[C::MIDDLE];
    static float second[C::N][C::MIDDLE];
    await_previous_kernel();
    if (thread_index() == 0) {
      EACH(i, C::MIDDLE) {
        wgmma_gemm::read_column<C>(filters[i], b, 0, i);
        EACH(j, C::N) second[j][i] = element_in<typename C::Element, true>(weights, 0, j, i);
      }
    }
    block_barrier();
    tiles.for_each_row([&](int top) {
      const int own = int(thread_index());
      const int row = top + own;
      const bool has_row = own < C::BLOCK_M && row < tiles.results;
      float middle[C::MIDDLE];
      if (has_row) read_window<C>(window, a, im2col.window_of(top, 0), own);
      for (int i = 0; has_row && i < C::MIDDLE; ++i) {
        middle[i] = float((C::HAS_FIRST_BIAS ? float(first_bias[i]) : 0) +
                          sum_of_products(window, filters[i], GEMM_K<C>));
        if (i % 2 == 1) between(OperandFragment{&middle[i - 1], row, i / 2});
      }
      for (int left = 0; left < C::N; left += C::BLOCK_N) {
        for (int j = 0; has_row && j < op::min(C::BLOCK_N, C::N - left); ++j) {
          const double sum = (C::HAS_BIAS ? float(columns.bias[left + j]) : 0) +
                             sum_of_products(middle, second[left + j], C::MIDDLE);
          staging.sums[0][own][j] = op::cast<Result>(float(sum));
        }
        if (thread_index() < 32 * C::CONSUMER_WARPS) residual.prefetch(tiles, {0, top, left});
        block_barrier();
        wgmma_gemm::run_epilogue(staging, tiles, {0, top, left}, 0, thread_index() / 32,
                                 THREADS / 32, epilogue);
        block_barrier();
      }
    });
  }
};

}  // namespace back_to_back
