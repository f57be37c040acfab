// The host's stand-in for the float32 matmul, whose instructions only an H100 has. It checks what
// is generated for that kernel: the tensor maps and the sizes.

#include <tensor_map.h>

#include <prelude.cuh>

constexpr int THREADS = 384;

inline double element_in(const TensorMap& map, i64 row, i64 column) {
  if (column >= map.extents[0] || row >= map.extents[1]) __builtin_trap();
  return reinterpret_cast<const float*>(map.base + row * map.strides[0])[column];
}

inline void multiply(const TensorMap& a, const TensorMap& b, const float* bias, float* result,
                     int rows) {
  await_previous_kernel();
  if (thread_index() != 0) return;
  for (i64 i = block_index(); i < i64(rows) * COLUMNS; i += block_count()) {
    const i64 row = i / COLUMNS, column = i % COLUMNS;
    double sum = bias ? bias[column] : 0;
    EACH(k, DEPTH) {
      sum += element_in(a, row, k) *
             (B_IS_COLUMN_MAJOR ? element_in(b, column, k) : element_in(b, k, column));
    }
    result[i] = float(sum);
  }
}
