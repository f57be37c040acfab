// Matmuls in float64, such as the steps of an FFT. They have no vector kernel, but a plain loop
// over a few columns at a time is far faster than a generated reduction.

#include "support/algorithm.h"
#include "targets/cpu/memory.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {
namespace {

/// So many sums stay in registers.
constexpr int kStripColumns = 8;
using StripRow = std::array<double, kStripColumns>;

StripRow times_strip(const double* row, const StripRow* strip, int64_t depth, StripRow sums) {
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll kStripColumns
    for (int j = 0; j < kStripColumns; ++j) sums[j] += row[k] * strip[k][j];
  }
  return sums;
}

}  // namespace

bool is_double_gemm(Value node) {
  return node->is<op::MatMul>() && node->dtype() == DType::F64 && node->inputs[1]->rank() == 2;
}

Task lower_double_gemm(TaskBuilder& b, const Anchor& anchor) {
  const Value node = anchor.node;
  const auto operands =
      mapped(anchor.operands, [&](const StridedView& x) { return b.read(x.base); });
  const Shape sizes =
      joined({product(sublist(node->shape(), 0, node->rank() - 1))}, node->inputs[1]->shape());
  b.step.flops = 2 * product(sizes);
  return [operands, sizes, result = b.write(node)](const TaskFrame& frame) {
    constexpr int64_t kBlockRows = 256;
    const int64_t rows = frame(sizes[0]), depth = frame(sizes[1]), columns = frame(sizes[2]),
                  strips = ceil_div(columns, kStripColumns);
    const double *left = frame.at<double>(operands[0]), *right = frame.at<double>(operands[1]);
    auto* const results = frame.at<double>(result);
    const auto multiply_block = [&](Range own, int64_t first_column) {
      thread_local Scratch room;
      const int64_t width = std::min<int64_t>(kStripColumns, columns - first_column);
      const auto part_of = [&](const double* row) {
        StripRow part = {};
        std::copy_n(row + first_column, width, part.begin());
        return part;
      };
      auto* const strip = room.room_for<StripRow>(depth);
      for (int64_t k = 0; k < depth; ++k) strip[k] = part_of(right + k * columns);
      const StripRow bias =
          operands.size() > 2 ? part_of(frame.at<double>(operands[2])) : StripRow{};
      for (int64_t row = own.first; row < own.last; ++row) {
        std::copy_n(times_strip(left + row * depth, strip, depth, bias).begin(), width,
                    results + row * columns + first_column);
      }
    };
    share_out(frame.team, ceil_div(rows, kBlockRows) * strips,
              std::min(rows, kBlockRows) * kStripColumns * depth, [&](Range tasks) {
                for (int64_t task = tasks.first; task < tasks.last; ++task) {
                  const int64_t first = task / strips * kBlockRows;
                  multiply_block({first, std::min(first + kBlockRows, rows)},
                                 task % strips * kStripColumns);
                }
              });
  };
}

}  // namespace kiln::cpu
