// A convolution as a matmul whose first operand TMA gathers from the image.

#include <utility>

#include "support/algorithm.h"
#include "targets/cuda/codegen/matmul.h"
#include "targets/cuda/codegen/spelling.h"
#include "targets/cuda/codegen/windows.h"

namespace kiln::cuda {
namespace {

/// An image and its windows, as the kernel is to see them.
struct View {
  Shape extents, strides, taps;
  op::Sliding sliding;
};

/// Without padding, the taps of a line are one run in memory. As the channels of one wide pixel,
/// they fill the steps that a few channels would leave mostly empty.
void join_taps_of_a_line(View& view, Value node) {
  const Dim reach = (node->dim(2) - 1) * view.sliding.strides[1] + view.taps[1];
  const Dim channels = view.extents[3];
  if (channels.offset() * size_of(node->inputs[0]->dtype()) % 128 == 0 ||
      node->as<op::Conv>()->groups != 1 || view.sliding.dilations[1] != 1 ||
      view.sliding.before[1] != 0 || !is_nonnegative(view.extents[2] - reach) ||
      view.strides[2] != channels)
    return;
  view.extents[2] = node->dim(2), view.extents[3] = channels * std::exchange(view.taps[1], 1);
  view.strides[2] *= std::exchange(view.sliding.strides[1], 1);
}

ImageWindows windows_of(const View& view, Value node, const plan::Address& address) {
  const DType dtype = node->inputs[0]->dtype();
  // TMA has no empty tensors. The windows of an empty image read beyond its channels, as zeros.
  const auto extent = [&](int axis) { return maximum(view.extents[axis], 1); };
  const auto bytes = [&](int axis) { return maximum(view.strides[axis] * size_of(dtype), 16); };
  const Dim first_channel = indicate_less(view.extents[1] * view.extents[2], 1) * view.extents[3];
  const auto starts = [&](int axis) {
    return plan::TensorMap::Starts{-view.sliding.before[axis], node->dim(1 + axis),
                                   view.sliding.strides[axis]};
  };
  return {
      {.address = address,
       .dtype = dtype,
       .extents = {extent(3), extent(2), extent(1), extent(0)},
       .strides = {bytes(2), bytes(1), bytes(0)},
       .rounds_to_tf32 = dtype == DType::F32,
       .windows = std::array{starts(1), starts(0)}},
      spell_sliding(view.taps, view.sliding),
      spell_as_ints({node->dim(1), node->dim(2), starts(0).first, starts(1).first, first_channel})};
}

}  // namespace

bool convolution_can_read(Value node, int operand, const Layout& layout) {
  const Value image = node->inputs[0];
  const auto is_aligned = [&](const Dim& x) {
    return is_nonnegative(x) && exact_div(x, 16 / size_of(image->dtype()));
  };
  const auto suits = [&](int axis) {
    return image->dim(axis) == 1 || (layout.strides[axis] != 0 && is_aligned(layout.strides[axis]));
  };
  return operand == 0 && layout.strides[3] == 1 && is_aligned(layout.offset) &&
         std::ranges::all_of(std::array{0, 1, 2}, suits);
}

void lower_convolution(StepBuilder& b, const MatMulStep& step, const LoweringOptions& options) {
  const Value node = step.bundle.head->root, image = node->inputs[0];
  const std::vector<Layout>& operands = step.bundle.head->operands;
  const int groups = node->as<op::Conv>()->groups;
  View view{image->shape(), operands[0].strides, taps_of(node), sliding_of(node)};
  join_taps_of_a_line(view, node);
  const Dim depth = floor_div(view.extents[3], groups), taps = product(view.taps);
  const plan::MatMulCall call{
      .operand_type = image->dtype(),
      .result_type = node->dtype(),
      .batch = 1,
      .rows = product(sublist(node->shape(), 0, 3)),
      .columns = node->dim(3),
      .depth = depth,
      .b = {b.read(operands[1].base), true, taps * depth},
      .bias = operands.size() == 3 ? std::optional(b.read(operands[2].base)) : std::nullopt};
  b.step.flops = 2 * node->type.count() * taps * depth;
  b.step.flop_cost = is_narrow_float(image->dtype()) ? 1 : 2;
  const ImageWindows windows = windows_of(view, node, b.read(operands[0].base, operands[0].offset));
  const Epilogue epilogue(b, step.bundle);
  const Product whole{
      .call = call, .taps = taps.offset(), .groups = groups, .effort = epilogue.effort()};
  add_wgmma_variants(b, step, whole, epilogue, options, &windows);
}

}  // namespace kiln::cuda
