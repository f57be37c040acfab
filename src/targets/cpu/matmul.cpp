#include <utility>

#include "support/algorithm.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {
namespace {

/// A matmul whose leading axes are divided into a batch and rows.
struct PlannedMatMul {
  Shape batch, left_strides, right_strides;
  Dim rows, columns, depth;
  PlannedFactors left, right;
  std::optional<Fields> fields;
  bool quantises_left, batch_invariant;
};

struct Bound final : Products {
  const PlannedMatMul& planned;
  const TaskFrame& frame;
  /// If the batch has been merged into the rows, how many rows each of its items has. Otherwise
  /// zero.
  int64_t merged_rows = 0;

  Bound(const PlannedMatMul& plan, const TaskFrame& run) : planned(plan), frame(run) {
    for (const Dim& extent : planned.batch) count *= frame(extent);
    rows = frame(planned.rows);
    // A transposed operand, such as the sequence-first input of an LSTM, leaves many items of few
    // rows. Each would read all the weights again, so their rows are copied together instead.
    constexpr int64_t kFewRows = 4 * VectorKernels::kTileRows;
    if (planned.right_strides.empty() && count > 1 && rows < kFewRows) {
      merged_rows = rows;
      rows *= std::exchange(count, 1);
    }
    columns = frame(planned.columns);
    depth = frame(planned.depth);
    left_type = planned.left.dtype;
    fields = planned.fields;
    quantises_left = planned.quantises_left;
    batch_invariant = planned.batch_invariant;
  }

  Matrix find(const PlannedFactors& factors, const Shape& strides, int64_t item) const {
    int64_t offset = 0;
    for (size_t axis = strides.size(); axis-- > 0; item /= frame(planned.batch[axis]))
      offset += item % frame(planned.batch[axis]) * frame(strides[axis]);
    return factors.bind(frame).first.moved(offset);
  }

  template <class T>
  RowsOf<T> read_left(int64_t item, Range own_rows, Range terms, T* room) const {
    if (merged_rows == 0)
      return read_rows(find(planned.left, planned.left_strides, item), own_rows, terms, room);
    for (int64_t row = own_rows.first; row < own_rows.last;) {
      const int64_t first = row % merged_rows;
      const int64_t taken = std::min(merged_rows - first, own_rows.last - row);
      copy_rows(find(planned.left, planned.left_strides, row / merged_rows), {first, first + taken},
                terms, room + (row - own_rows.first) * terms.size(), terms.size());
      row += taken;
    }
    return {room, terms.size()};
  }

  FloatRows left(int64_t item, Range own_rows, Range terms, float* room) const override {
    return read_left(item, own_rows, terms, room);
  }
  RowsOf<uint16_t> left_pairs(int64_t item, Range own_rows, Range terms,
                              uint16_t* room) const override {
    return read_left(item, own_rows, terms, room);
  }
  RowsOf<uint8_t> left_int8(int64_t item, Range own_rows, uint8_t* room) const override {
    return read_left(item, own_rows, {0, depth}, room);
  }
  std::span<const char> upcoming(int64_t item, Range own_rows) const override {
    const Matrix all = find(planned.left, planned.left_strides, item);
    if (merged_rows > 0 || all.column_stride != 1 || all.row_stride != depth) return {};
    return {all.moved(own_rows.first * depth).data, all.moved(own_rows.last * depth).data};
  }
  Matrix right(int64_t item) const override {
    return find(planned.right, planned.right_strides, item);
  }
};

std::optional<Fields> fields_of(Value weights) {
  const auto* unpack = weights->as<op::Unpack>();
  if (!unpack) return std::nullopt;
  const Value words = weights->inputs[0];
  return Fields{unpack->bits, int64_t{unpack->block} * unpack->bits / 32, words->dim(0).offset(),
                unpack->zero_point};
}

/// The right matrices of a matmul, and the strides of its `batch` axes through them. They can be
/// packed if they vary along one of those axes at most.
std::pair<PlannedFactors, Shape> read_right(TaskBuilder& b, const StridedView& right,
                                            const Shape& batch, const Dim& depth,
                                            const Dim& columns) {
  Shape strides = sublist(right.strides, 0, right.strides.size() - 2);
  Factors factors{{right.base, right.offset, {0, right.strides.end()[-2], right.strides.back()}},
                  1,
                  depth,
                  columns};
  Axes varying = sequence(0, static_cast<int>(strides.size()));
  std::erase_if(varying, [&](int axis) { return strides[axis] == 0 || batch[axis] == 1; });
  if (varying.size() > 1) {
    return {{b.read(right.base, right.offset), right.base->dtype(), factors.layout.strides, false},
            strides};
  }
  for (const int axis : varying) {
    factors.count = batch[axis];
    factors.layout.strides[0] = strides[axis];
  }
  const PlannedFactors planned = b.read_factors(factors);
  for (const int axis : varying) strides[axis] = planned.strides[0];
  return {planned, strides};
}

}  // namespace

Task lower_matmul(TaskBuilder& b, const Anchor& anchor, const PlannedEpilogue& epilogue) {
  const Value node = anchor.node;
  const StridedView &left = anchor.operands[0], &right = anchor.operands[1];
  const bool has_one_right = node->inputs[1]->rank() == 2;
  int first_row = node->rank() - 2;
  Dim rows = node->dim(-2), row_stride = left.strides[first_row];
  // Against one matrix, all the axes that one stride can walk are rows.
  for (; has_one_right && first_row > 0; rows *= node->dim(--first_row)) {
    if (rows == 1) row_stride = left.strides[first_row - 1];
    if (node->dim(first_row - 1) != 1 && left.strides[first_row - 1] != rows * row_stride) break;
  }
  const Dim depth = node->inputs[0]->dim(-1);
  const std::optional<Fields> fields = fields_of(node->inputs[1]);
  const Shape batch = sublist(node->shape(), 0, first_row);
  // The words of an op::Unpack have three axes, but are one matrix.
  const StridedView matrices{
      right.base, right.offset,
      has_one_right ? Shape(right.strides.end() - 2, right.strides.end()) : right.strides};
  // Were these nested in the next initialiser, g++ 12 would destroy one twice if the other threw.
  const PlannedFactors first{b.read(left.base, left.offset),
                             left.base->dtype(),
                             {0, row_stride, left.strides.back()},
                             false};
  const auto [second, right_strides] =
      read_right(b, matrices, batch, fields ? fields->rows() : depth, node->dim(-1));
  const bool quantises_left =
      fields && fields->bits == 4 && node->as<op::MatMul>()->input_bits == 8;
  const PlannedMatMul planned{batch,
                              sublist(left.strides, 0, first_row),
                              right_strides,
                              rows,
                              node->dim(-1),
                              depth,
                              first,
                              second,
                              fields,
                              quantises_left,
                              b.arithmetic.batch_invariant};
  b.step.flops = 2 * node->type.count() * depth;
  return [planned, epilogue](const TaskFrame& frame) {
    multiply(Bound(planned, frame), epilogue.bind(frame), frame);
  };
}

}  // namespace kiln::cpu
