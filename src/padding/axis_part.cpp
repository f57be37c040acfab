#include "padding/axis_part.h"

#include "kernel/domain.h"
#include "support/algorithm.h"

namespace kiln::padding {
namespace {

constexpr int kUnread = -1, kMixed = -2;

Axes sources_in_table(Value gather) {
  const Axes& sources = gather->as<op::Gather>()->sources;
  return mapped(sequence(0, gather->rank()), [&](int axis) {
    const auto source = static_cast<int>(std::ranges::find(sources, axis) - sources.begin());
    if (source == std::ssize(sources)) return kUnread;
    const bool is_whole = gather->inputs[0]->dim(source) == gather->dim(axis);
    return is_whole && std::ranges::count(sources, axis) == 1 ? source : kMixed;
  });
}

Axes sources_in_factor(Value matmul, int operand) {
  const int rank = matmul->rank(), own_rank = matmul->inputs[operand]->rank();
  Axes sources = own_rank == rank ? sequence(0, rank) : Axes(rank, kUnread);
  if (operand > 0) sources[rank - 2] = kUnread;
  sources.back() = operand == 0 ? kUnread : own_rank - 1;
  return sources;
}

/// For a node whose operand has the same axes as its result.
Axes sources_in_place(Value node, Value operand) {
  const auto* slice = node->as<op::Slice>();
  const auto* concat = node->as<op::Concat>();
  const Axes* reduced = reduction_axes(node);
  return mapped(sequence(0, node->rank()), [&](int axis) {
    if (operand->dim(axis) != node->dim(axis)) return node->is<op::Broadcast>() ? kUnread : kMixed;
    const bool is_mixed = (slice && (slice->starts[axis] != 0 || slice->steps[axis] != 1)) ||
                          (concat && concat->axis == axis) || (reduced && contains(*reduced, axis));
    return is_mixed ? kMixed : axis;
  });
}

/// For each axis of a node's result, the axis of an operand that it walks in step with.
Axes sources_of(Value node, int operand) {
  const auto only = [&](int axis, int source) {
    Axes sources(node->rank(), kMixed);
    sources[axis] = source;
    return sources;
  };
  if (const auto* transpose = node->as<op::Transpose>()) return transpose->order;
  if (node->is<op::Gather>() && operand == 0) return sources_in_table(node);
  if (node->is<op::MatMul>()) return sources_in_factor(node, operand);
  if (node->is<op::Elementwise, op::Broadcast, op::Slice, op::Concat, op::Gather>() ||
      reduction_axes(node))
    return sources_in_place(node, node->inputs[operand]);
  if (node->is<op::Attention, op::Scan, op::Sort>()) return only(0, 0);
  if (node->has_windows() || node->is<op::Scatter, op::Update>())
    return only(0, operand == 0 ? 0 : kUnread);
  if (node->is<op::Fft>()) return {0, kMixed, 2, kMixed};
  if (node->is<op::Nms>()) return only(0, operand < 2 ? 0 : kUnread);
  if (const auto* cell = node->as<op::Recurrent>(); cell && !cell->quantises_state)
    return only(2, std::array{2, kUnread, kUnread, 2, 0}[operand]);
  return Axes(node->rank(), kMixed);
}

/// A reshape keeps the distance between neighbours, in elements.
std::optional<AxisPart> reshaped(const AxisPart& part, const Shape& from, const Shape& to) {
  // The sizes within may be spelled differently, where they are only assumed to be equal.
  const size_t outer = part.axis + 1;
  if (to.size() >= outer && sublist(from, 0, outer) == sublist(to, 0, outer)) return part;
  const Dim distance = part.inner * strides_of(from)[part.axis];
  const Shape strides = strides_of(to);
  for (int axis = 0; axis < std::ssize(to); ++axis) {
    const auto inner = exact_div(distance, strides[axis]);
    if (inner && exact_div(to[axis], *inner * part.extent))
      return AxisPart{axis, part.extent, *inner};
  }
  return std::nullopt;
}

}  // namespace

std::optional<AxisPart> part_in_result(Value node, int operand, const AxisPart& part) {
  if (node->is<op::Reshape>()) return reshaped(part, node->inputs[0]->shape(), node->shape());
  const Axes sources = sources_of(node, operand);
  const auto axis = static_cast<int>(std::ranges::find(sources, part.axis) - sources.begin());
  if (axis == node->rank()) return std::nullopt;
  return AxisPart{axis, part.extent, part.inner};
}

OperandPart part_in_operand(Value node, int operand, const AxisPart& part) {
  if (node->is<op::Reshape>()) {
    const auto own = reshaped(part, node->shape(), node->inputs[0]->shape());
    return {!own, own};
  }
  const int source = sources_of(node, operand)[part.axis];
  if (source < 0) return {.is_mixed = source == kMixed};
  return {.part = AxisPart{source, part.extent, part.inner}};
}

}  // namespace kiln::padding
