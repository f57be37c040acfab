// The host's stand-in for the float32 matmul, whose instructions only an H100 has. It checks what
// is generated for that kernel: the tensor maps and the sizes.

#include <prelude.cuh>
#include <windows.cuh>

using Element = float;
#include <read_window.h>

constexpr int THREADS = 384;

inline float element_in(const TensorMap& map, i64 tap, i64 row, i64 column) {
  if (column >= map.extents[0] || row >= map.extents[1] || tap >= map.extents[2]) __builtin_trap();
  return reinterpret_cast<const float*>(map.base + tap * map.strides[1] +
                                        row * map.strides[0])[column];
}

inline void multiply(const TensorMap& a, const TensorMap& b, const float* bias, float* result,
                     int rows, const Windows& windows) {
  await_previous_kernel();
  if (thread_index() != 0 || block_index() != 0) return;
  static Factors left, right[COLUMNS];
  EACH(column, COLUMNS)
    EACH(i, TERMS) {
      right[column][i] = B_IS_COLUMN_MAJOR ? element_in(b, i / DEPTH, column, i % DEPTH)
                                           : element_in(b, 0, i, column);
    }
  for (int row = 0; row < rows; ++row) {
    if (IS_CONVOLUTION) read_window(left, a, windows.start_of(row / 128 * 128, 0), row % 128);
    EACH(k, IS_CONVOLUTION ? 0 : DEPTH) left[k] = element_in(a, 0, row, k);
    EACH(column, COLUMNS) {
      *result++ = float((bias ? bias[column] : 0) + sum_of_products(left, right[column], TERMS));
    }
  }
}
