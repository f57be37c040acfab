#include "targets/cuda/codegen/conv/im2col.h"

#include <utility>

#include "support/algorithm.h"
#include "targets/cuda/codegen/conv/shaping.h"

namespace kiln::cuda {
namespace {

/// An image and its windows, as TMA is to see them.
struct ImageView {
  Shape extents, strides, taps;
  op::Sliding sliding;
};

/// Without padding, the taps of a line are one run in memory. As the channels of one wide pixel,
/// they fill the K tiles that a few channels would leave mostly empty.
void join_taps_of_a_line(ImageView& view, Value node) {
  const int line = node->rank() - 2;  // The last of the windows' axes, as an axis of the image.
  op::Sliding& sliding = view.sliding;
  const Dim reach = (node->dim(line) - 1) * sliding.strides.back() + view.taps.back();
  const Dim channels = view.extents.back();
  const int64_t pixel_bytes = channels.offset() * size_of(node->inputs[0]->dtype());
  if (pixel_bytes % shared_layout::WgmmaGemm::K_TILE_BYTES == 0 || node->conv()->groups != 1 ||
      sliding.dilations.back() != 1 || sliding.before.back() != 0 ||
      !is_nonnegative(view.extents[line] - reach) || view.strides[line] != channels)
    return;
  view.extents[line] = node->dim(line);
  view.extents.back() = channels * std::exchange(view.taps.back(), 1);
  view.strides[line] *= std::exchange(sliding.strides.back(), 1);
}

TensorMap image_map(const ImageView& view, Value node, const Address& image) {
  const DType dtype = node->inputs[0]->dtype();
  TensorMap map{.address = image,
                .dtype = dtype,
                .extents = {view.extents.back()},
                .rounds_to_tf32 = dtype == DType::F32};
  // TMA has no empty tensors. The windows of an empty image read beyond its channels, as zeros.
  const auto add_axis = [&](int axis) {
    map.extents.push_back(maximum(view.extents[axis], 1));
    map.strides.push_back(maximum(view.strides[axis] * size_of(dtype), 16));
  };
  const WindowGeometry windows(node, 0);
  for (int axis = windows.axes() - 1; axis >= windows.axes() - windows.tma_axes(); --axis) {
    add_axis(1 + axis);
    map.windows.push_back(
        {-view.sliding.before[axis], node->dim(1 + axis), view.sliding.strides[axis]});
  }
  add_axis(0);
  return map;
}

/// The weights are a matrix for each tap.
OperandMaps im2col_maps(const ImageView& view, Value node, const Address& image,
                        const GemmCall& call) {
  TensorMap weights = maps_of(call).b;
  weights.extents[2] = product(view.taps);
  weights.strides[1] = call.k * size_of(call.operand_type);
  const Dim pixels = product(sublist(view.extents, 1, node->rank() - 1));
  const Dim first_channel = indicate_less(pixels, 1) * view.extents.back();
  return {image_map(view, node, image), weights, view.taps, view.sliding,
          joined(positions_and_starts(node, 3), {first_channel})};
}

GemmProblem::Line line_of(const ImageView& view, Value node) {
  constexpr int kMostHalo = 64;
  constexpr int64_t kLikelySide = 256, kLikelyLength = 1 << 14;  // Of an input of open size.
  const int last = static_cast<int>(view.taps.size()) - 1;
  if (view.sliding.strides[last] != 1 || view.taps[last] == 1) return {};
  WindowGeometry windows(node, 0);
  const Dim width = windows.positions[last];
  const int64_t likely =
      width.with_every_symbol_at(windows.tma_axes() == 1 ? kLikelyLength : kLikelySide);
  const auto span = static_cast<int>(windows.span(last));
  // The halo's windows must be within TMA's reach too.
  int most_halo = std::min(span - 1, kMostHalo);
  for (windows.positions[last] += most_halo; !windows.suits_tma(); --most_halo)
    windows.positions[last] += -1;
  return {width, std::max<int64_t>(likely, 1), static_cast<int>(view.taps[last].offset()),
          view.sliding.dilations[last], most_halo};
}

}  // namespace

bool is_implicit_gemm(Value node) {
  const Value weights = node->inputs[1];
  // A K tile may read on into the next group, where only padding or an integer makes that harmless.
  const bool groups_are_apart =
      node->conv()->groups == 1 || node->conv()->pads_weights || !is_float(weights->dtype());
  return node->rank() >= 4 && has_k_major_filters(node) && groups_are_apart &&
         weights->dim(-2).offset() * size_of(weights->dtype()) % 16 == 0;
}

bool tma_can_read_image(Value node, const StridedView& view) {
  const Value image = node->inputs[0];
  const auto is_aligned = [&](const Dim& x) {
    return is_nonnegative(x) && exact_div(x, 16 / size_of(image->dtype()));
  };
  const auto suits = [&](int axis) {
    return image->dim(axis) == 1 || (view.strides[axis] != 0 && is_aligned(view.strides[axis]));
  };
  return view.strides.back() == 1 && is_aligned(view.offset) &&
         std::ranges::all_of(sequence(0, image->rank() - 1), suits);
}

std::pair<GemmProblem, OperandMaps> connect_implicit_gemm(StepBuilder& b, const Anchor& anchor) {
  const Value node = anchor.node;
  const ProductOperands operands = ProductOperands::of(node);
  const int groups = node->conv()->groups;
  ImageView view{operands.input->shape(), anchor.operands[0].strides, taps_of(node),
                 sliding_of(node)};
  join_taps_of_a_line(view, node);
  const Dim k = floor_div(view.extents.back(), groups), taps = product(view.taps);
  const GemmCall call{.operand_type = operands.input->dtype(),
                      .result_type = node->dtype(),
                      .batch = 1,
                      .m = product(sublist(node->shape(), 0, node->rank() - 1)),
                      .n = node->dim(-1),
                      .k = k,
                      .b = {b.read(anchor.operands[1].base), true, taps * k},
                      .bias = read_row(b, anchor, operands.bias)};
  count_flops(b, {node});
  const Address image = b.read(anchor.operands[0].base, anchor.operands[0].offset);
  return {{call, taps.offset(), groups, line_of(view, node)}, im2col_maps(view, node, image, call)};
}

}  // namespace kiln::cuda
