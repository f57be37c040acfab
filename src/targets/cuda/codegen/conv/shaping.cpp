#include "targets/cuda/codegen/conv/shaping.h"

#include <utility>

#include "support/algorithm.h"

namespace kiln::cuda {
namespace {

Axes k_major_layout(int rank) { return joined({rank - 1}, sequence(0, rank - 1)); }

}  // namespace

WindowGeometry::WindowGeometry(Value node, int spare_axis)
    : sliding(sliding_of(node)),
      taps(taps_of(node)),
      positions(sublist(node->shape(), 1, node->rank() - 1)),
      pixels(sublist(node->inputs[0]->shape(), 1, node->rank() - 1)) {
  if (node->rank() > 3) return;
  const auto insert = [&](auto& list, int value) { list.insert(list.begin() + spare_axis, value); };
  insert(sliding.before, 0);
  insert(sliding.strides, 1);
  insert(sliding.dilations, 1);
  insert(taps, 1);
  insert(positions, 1);
  insert(pixels, 1);
}

bool WindowGeometry::suits_tma() const {
  // The axes share 16 bits for a tap's offset, and 16 for the signed distance of the first window
  // from the image's start, and of the last from its end.
  const int bits = 16 / tma_axes();
  const int64_t longest_span = 1 << bits, farthest_start = longest_span / 2 - 1;
  // Padding is the same at every size to within a stride, so any large size tells how much there
  // is.
  const auto distance = [](const Dim& x) { return std::abs(x.with_every_symbol_at(1 << 16)); };
  return std::ranges::all_of(sequence(0, axes()), [&](int axis) {
    const TensorMap::Starts starts{-sliding.before[axis], positions[axis], sliding.strides[axis]};
    const int64_t farthest = std::max(distance(starts.first), distance(starts.last(pixels[axis])));
    return starts.stride <= kLargestTmaStride && span(axis) <= longest_span &&
           farthest + starts.stride <= farthest_start;
  });
}

bool WindowGeometry::is_padded_evenly(int axis) const {
  const Dim& before = sliding.before[axis];
  if (before == 0 && pixels[axis] == reach(axis)) return true;
  const Dim room = pixels[axis] + 2 * before - span(axis);
  return is_nonnegative(before) &&
         positions[axis] == maximum(floor_div(room, sliding.strides[axis]) + 1, 0);
}

bool WindowGeometry::is_idle(int axis) const {
  return taps[axis] == 1 && sliding.before[axis] == 0 && sliding.strides[axis] == 1 &&
         positions[axis] == pixels[axis];
}

bool WindowGeometry::is_pointwise() const {
  return std::ranges::all_of(sequence(0, axes()), [&](int axis) { return is_idle(axis); });
}

WindowedNode::WindowedNode(Builder& builder, Value original, int spare_axis)
    : WindowGeometry(original, spare_axis),
      b(builder),
      node(original),
      operands(ProductOperands::of(original)) {
  if (node->conv()) groups = node->conv()->groups;
  if (operands.padding) operands.padding = b.cast(operands.padding, operands.input->dtype());
  if (node->rank() > 3) return;
  operands.input = b.unsqueeze(operands.input, {1 + spare_axis});
  if (operands.weights) operands.weights = b.unsqueeze(operands.weights, {spare_axis});
}

void WindowedNode::pad(int axis, const Dim& length) {
  const Value image = operands.input;
  const Dim before = std::exchange(sliding.before[axis], 0);
  const Value padded =
      b.surround(image, 1 + axis, before, maximum(length - before - pixels[axis], 0),
                 operands.padding ? operands.padding : b.scalar(image->dtype(), 0));
  operands.input = b.slice(padded, 1 + axis, 0, length);
  pixels[axis] = operands.input->dim(1 + axis);
}

void WindowedNode::pad_where_needed() {
  for (int axis = 0; axis < axes(); ++axis) {
    if (sliding.before[axis] != 0 || !is_nonnegative(pixels[axis] - reach(axis)))
      pad(axis, reach(axis));
  }
}

void WindowedNode::allow_zero_padding() {
  Value& weights = operands.weights;
  if (pads_weights || !is_float(weights->dtype())) return;
  pads_weights = true;
  weights = b.apply(ScalarOp::Select, {b.apply(ScalarOp::Equal, {weights, 0.0}), 0.0, weights});
}

Value WindowedNode::add(const Op& op, DType result) const {
  ProductOperands own = operands;
  own.padding = nullptr;  // It is in the image by now.
  const Shape shape = joined(joined({own.input->dim(0)}, positions), {node->dim(-1)});
  return b.add(op, own.list(), {result, shape});
}

Value WindowedNode::add_conv(DType result) {
  operands.weights = b.lay_out(operands.weights, k_major_layout(operands.weights->rank()));
  const op::Conv conv{sliding, groups, pads_weights};
  return add(node->is_quantised() ? Op(op::QuantisedConv{conv}) : Op(conv), result);
}

Value WindowedNode::add_conv_with_later_bias() {
  const Value bias = std::exchange(operands.bias, nullptr);
  operands.input = b.cast(operands.input, DType::F32);
  operands.weights = b.cast(operands.weights, DType::F32);
  const Value sums = add_conv(DType::F32);
  return b.cast(bias ? b.apply(ScalarOp::Add, {sums, b.cast(bias, DType::F32)}) : sums,
                node->dtype());
}

Value fold_idle_axes(Builder& b, Value node) {
  if (node->rank() <= 4) return node;
  WindowGeometry windows(node, 0);
  int axis = 0;
  const auto can_join_previous = [&] {
    return windows.is_idle(axis) && (axis == 0 || windows.is_idle(axis - 1));
  };
  while (axis < windows.axes() && !can_join_previous()) ++axis;
  if (axis == windows.axes()) return node;

  const auto erase = [&](auto& list) { list.erase(list.begin() + axis); };
  erase(windows.sliding.before);
  erase(windows.sliding.strides);
  erase(windows.sliding.dilations);
  erase(windows.taps);
  // An image has its batch first, so the windows' axis is one further on there.
  const auto folded = [&](Shape shape) {
    shape[axis + 1] *= shape[axis];
    erase(shape);
    return shape;
  };
  Op op = node->op;
  Values operands = node->inputs;
  operands[0] = b.reshape(operands[0], folded(operands[0]->shape()));
  if (auto* pool = std::get_if<op::Pool>(&op)) {
    *pool = {windows.sliding, windows.taps, pool->reducer};
  } else {
    auto* quantised = std::get_if<op::QuantisedConv>(&op);
    (quantised ? quantised->conv : std::get<op::Conv>(op)).sliding = windows.sliding;
    operands[1] = b.squeeze(operands[1], {axis});
  }
  return fold_idle_axes(b, b.add(op, operands, {node->dtype(), folded(node->shape())}));
}

Shape sizes_on_axes(Value image, int axes) {
  return joined(Shape(axes + 2 - image->rank(), 1), sublist(image->shape(), 1, image->rank() - 1));
}

Shape positions_and_starts(Value node, int axes) {
  Shape members = joined(sizes_on_axes(node, axes), Shape(axes + 2 - node->rank(), 0));
  for (const Dim& before : sliding_of(node).before) members.push_back(-before);
  return members;
}

bool has_k_major_filters(Value node) {
  return node->inputs[1]->type.layout == k_major_layout(node->rank());
}

Refusal why_no_window_kernel(Value node, int most_axes) {
  constexpr int kLargest = 1 << 24;
  const Value image = node->inputs[0];
  if (node->rank() - 2 > most_axes) return fmt::format("it has more than {} axes", most_axes);
  if (!std::ranges::all_of(joined(taps_of(node), {image->dim(-1), node->dim(-1)}),
                           [](const Dim& size) { return is_fixed(size, kLargest); }))
    return "the filter's size or the channels are not fixed";
  if (node->type.count() == 0 || image->type.count() == 0) return "it is empty";
  return std::nullopt;
}

}  // namespace kiln::cuda
