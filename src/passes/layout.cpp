#include "passes/layout.h"

#include "passes/rewriter.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// Where each axis of an image goes when its channels do. It is also the transpose that undoes
/// that.
Axes places_of_axes(int rank) { return joined({0, rank - 1}, sequence(1, rank - 1)); }

bool puts_channels_first(Value node) {
  const auto* transpose = node->as<op::Transpose>();
  return transpose && node->rank() > 2 && transpose->order == places_of_axes(node->rank());
}

template <class T>
std::vector<T> rotated(std::vector<T> by_axis) {
  std::rotate(by_axis.begin() + 1, by_axis.begin() + 2, by_axis.end());
  return by_axis;
}

Value with_channels_last(Builder& b, Value x) {
  if (puts_channels_first(x)) return x->inputs[0];
  if (x->is<op::Broadcast>())
    return b.broadcast(with_channels_last(b, x->inputs[0]), rotated(x->shape()));
  return b.move_axis(x, 1, x->rank() - 1);
}

/// The same operator for operands with their channels last, if there is one.
std::optional<Op> rotated_operator(Value node) {
  const Axes places = places_of_axes(node->rank());
  Op op = node->op;
  const Overloaded rotate{
      [](op::Elementwise&) { return true; },
      [&](op::Concat& concat) { return concat.axis = places[concat.axis], true; },
      [](op::Slice& slice) { return slice = {rotated(slice.starts), rotated(slice.steps)}, true; },
      [&](op::Gather& gather) {
        if (gather.sources[1] != 1) return false;
        gather.sources = mapped(rotated(gather.sources),
                                [&](int axis) { return axis < 0 ? axis : places[axis]; });
        return true;
      },
      [&](auto& other) {
        if constexpr (requires { other.axes; }) {
          for (int& axis : other.axes) axis = places[axis];
          std::ranges::sort(other.axes);
        }
        return requires { other.axes; };
      }};
  return std::visit(rotate, op) ? std::optional(op) : std::nullopt;
}

}  // namespace

Graph keep_channels_last(const Graph& graph, Builder::Options options) {
  std::vector<bool> is_image(graph.size());
  return Rewriter::rebuild(graph, options, [&](Rewriter& b, Value old) {
    is_image[old->id] = puts_channels_first(old) && old->inputs[0]->is<op::Conv, op::Pool>();
    const bool follows =
        std::ranges::any_of(old->inputs, [&](Value x) -> bool { return is_image[x->id]; }) &&
        std::ranges::all_of(old->inputs, [&](Value x) { return x->rank() == old->rank(); });
    const auto op = follows ? rotated_operator(old) : std::nullopt;
    if (!op) return b.copy(old);
    is_image[old->id] = true;
    const Values operands =
        mapped(old->inputs, [&](Value x) { return with_channels_last(b, b[x]); });
    return b.transpose(b.add(*op, operands, {old->dtype(), rotated(old->shape())}),
                       places_of_axes(old->rank()));
  });
}

}  // namespace kiln
