#include "support/algorithm.h"
#include "targets/cuda/codegen/step_builder.h"

namespace graphkiln::cuda {
namespace {

/// The one stride that walks the axes [first, last) as if they were a single axis.
std::optional<Dim> joint_stride(const Shape& shape, const Shape& strides, int first, int last) {
  std::optional<Dim> stride;
  Dim span = 1;
  for (int axis = last - 1; axis >= first; --axis) {
    if (shape[axis] == 1) continue;
    if (!stride) stride = strides[axis];
    if (strides[axis] != *stride * span) return std::nullopt;
    span *= shape[axis];
  }
  return stride.value_or(0);
}

/// An operand as a batch of matrices whose rows are the axes from `first_row` to the last but one.
std::optional<plan::Matrix> as_matrix(const Shape& shape, const Shape& strides, int first_row) {
  const int last = static_cast<int>(shape.size()) - 1;
  const auto batch_stride = joint_stride(shape, strides, 0, first_row),
             row_stride = joint_stride(shape, strides, first_row, last);
  if (!batch_stride || !row_stride || !is_nonnegative(*batch_stride)) return std::nullopt;
  const Dim rows = product(sublist(shape, first_row, last)), &columns = shape[last];
  const Dim between_rows = rows == 1 ? columns : *row_stride,
            between_columns = columns == 1 ? rows : strides[last];
  if ((columns == 1 || strides[last] == 1) && is_nonnegative(between_rows - columns)) {
    return plan::Matrix{{}, false, between_rows, *batch_stride};
  }
  if ((rows == 1 || *row_stride == 1) && is_nonnegative(between_columns - rows)) {
    return plan::Matrix{{}, true, between_columns, *batch_stride};
  }
  return std::nullopt;
}

/// Against one matrix, all the leading axes are rows.
int first_row_axis(Value node, int operand) {
  return node->inputs[1]->rank() == 2 ? 0 : node->inputs[operand]->rank() - 2;
}

}  // namespace

bool matmul_can_read(Value node, int operand, const Layout& layout) {
  if (operand == 2) return layout.strides[0] == 1 && layout.offset == 0;
  return as_matrix(node->inputs[operand]->shape(), layout.strides, first_row_axis(node, operand))
      .has_value();
}

void lower_matmul(StepBuilder& b, const Group& group, bool allows_tf32) {
  const Value node = group.root;
  const auto matrix = [&](int operand) {
    const Layout& layout = group.operands[operand];
    const Shape& shape = node->inputs[operand]->shape();
    // A dense operand that is empty has strides of zero, and is never read.
    plan::Matrix result =
        as_matrix(shape, layout.strides, first_row_axis(node, operand)).value_or(plan::Matrix());
    result.address = b.read(layout.base, layout.offset);
    return result;
  };
  const int first_row = first_row_axis(node, 0);
  plan::MatMulCall call{.operand_type = node->inputs[0]->dtype(),
                        .result_type = node->dtype(),
                        .allows_tf32 = allows_tf32,
                        .batch = product(sublist(node->shape(), 0, first_row)),
                        .rows = product(sublist(node->shape(), first_row, node->rank() - 1)),
                        .columns = node->dim(-1),
                        .depth = node->inputs[0]->dim(-1),
                        .a = matrix(0),
                        .b = matrix(1),
                        .result = b.write(node)};
  if (group.operands.size() == 3) call.bias = b.read(group.operands[2].base);
  b.step.flops = 2 * node->type.count() * call.depth;
  b.step.flop_cost = is_narrow_float(call.operand_type)               ? 1
                     : allows_tf32 && call.operand_type == DType::F32 ? 2
                                                                      : 16;
  b.step.variants.push_back({0, {call}});
  b.clear_if_empty(node, call.depth);
}

}  // namespace graphkiln::cuda
