// The host's stand-in for the kernel of a pair. What is generated for it is real.

#include <matmul_wgmma.cuh>

// Two filters of one window.
struct Middle {
  static constexpr int ITEMS = 1;
  float* values;
  i64 own_row, vector;

  i64 row(int) const { return own_row; }
  i64 at(int) const { return vector; }
  bool has(int) const { return true; }
  void read(float (&to)[2], int, int) const {
    EACH(e, 2) to[e] = op::cast<Result>(values[e]);
  }
  void write(const float (&x)[2], int) const {
    EACH(e, 2) values[e] = op::cast<Element>(x[e]);
  }
};

template <class Between, class Epilogue>
void multiply(const TensorMap& a, const TensorMap& b, const Result* bias, const Tiles& tiles,
              const Windows& windows, const Residual& residual, const TensorMap& weights,
              const Result* first_bias, const Between& between, const Epilogue& epilogue) {
  static Staging staging;
  static Factors window, filters[MIDDLE];
  static float columns[COLUMNS][MIDDLE];
  await_previous_kernel();
  if (thread_index() == 0) {
    EACH(i, MIDDLE) {
      read_column(filters[i], b, 0, i);
      EACH(j, COLUMNS) columns[j][i] = element_in<true>(weights, 0, j, i);
    }
  }
  block_barrier();
  tiles.for_each_row([&](int top) {
    const int own = int(thread_index()), row = top + own;
    const bool has_row = own < TILE_ROWS && row < tiles.rows;
    float middle[MIDDLE];
    if (has_row) read_window(window, a, windows.start_of(top, 0), own);
    for (int i = 0; has_row && i < MIDDLE; ++i) {
      middle[i] = float((HAS_FIRST_BIAS ? float(first_bias[i]) : 0) +
                        sum_of_products(window, filters[i], TERMS));
      if (i % 2 == 1) between(Middle{&middle[i - 1], row, i / 2});
    }
    for (int left = 0; left < COLUMNS; left += TILE_COLUMNS) {
      for (int j = 0; has_row && j < op::min(TILE_COLUMNS, COLUMNS - left); ++j) {
        const double sum = (HAS_BIAS ? float(bias[left + j]) : 0) +
                           sum_of_products(middle, columns[left + j], MIDDLE);
        staging.sums[0][own][j] = op::cast<Result>(float(sum));
      }
      if (thread_index() < 32 * MULTIPLIERS) residual.fetch(tiles, {0, top, left});
      block_barrier();
      finish_tile(staging, tiles, {0, top, left}, 0, thread_index() / 32, THREADS / 32, epilogue);
      block_barrier();
    }
  });
}
