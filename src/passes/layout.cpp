#include "passes/layout.h"

#include <ranges>

#include "ir/fence.h"
#include "passes/match.h"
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

/// Whether it holds the results of windows, with their channels still last.
bool rearranges_windows(Value node) {
  for (; node->is_view() || node->is<op::Concat>() || is_fence(node); node = node->inputs[0]) {
    const auto* transpose = node->as<op::Transpose>();
    if (transpose && transpose->order.back() != node->rank() - 1) return false;
  }
  return node->is<op::Conv, op::Pool>();
}

bool gathers_pixels(Value node) {
  const auto* gather = node->as<op::Gather>();
  return gather && gather->sources.size() > 3 && gather->sources[0] == 0 &&
         gather->sources[1] == 1 && is_float(node->dtype());
}

/// What a norm reads, beneath the cast and the reshape with which a group norm is spelled.
Value normed_image(Value norm) {
  const Value rows = norm->inputs[0];
  return without<op::Reshape>(rows->applies(ScalarOp::Cast) ? rows->inputs[0] : rows);
}

bool norms_groups(Value node) {
  const auto* norm = node->as<op::Norm>();
  return norm && node->rank() > 2 && norm->axes == sequence(2, node->rank()) &&
         normed_image(node)->rank() > 0 && node->dim(0) == normed_image(node)->dim(0);
}

/// For each node, whether it is an image that is better read with its channels last: by windows, a
/// Resize or a group norm, perhaps after pointwise work.
std::vector<bool> find_read_as_images(const Graph& graph) {
  std::vector<bool> is_image(graph.size());
  for (const Value node : std::views::reverse(graph.nodes())) {
    if (gathers_pixels(node)) is_image[node->inputs[0]->id] = true;
    if (norms_groups(node) && normed_image(node)->rank() > 3)
      is_image[normed_image(node)->id] = true;
    const bool reads_pixels = node->has_windows() || node->is<op::RoiAlign>();
    if (reads_pixels && node->rank() > 3 && node->inputs[0]->is<op::Transpose>())
      is_image[node->inputs[0]->inputs[0]->id] = true;
    if (!is_image[node->id] || !node->is<op::Elementwise, op::Reshape>()) continue;
    for (const Value operand : node->inputs) is_image[operand->id] = true;
  }
  return is_image;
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
      [&](op::Reshape&) {
        return sublist(node->shape(), 0, 2) == sublist(node->inputs[0]->shape(), 0, 2);
      },
      [&](op::Concat& concat) {
        concat.axis = places[concat.axis];
        return true;
      },
      [](op::Slice& slice) {
        slice = {rotated(slice.starts), rotated(slice.steps)};
        return true;
      },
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

class Turning {
 public:
  explicit Turning(const Graph& graph)
      : is_read_as_image_(find_read_as_images(graph)),
        is_image_(graph.size()),
        grouped_(graph.size()) {}

  Value translate(Rewriter& b, Value old) {
    is_image_[old->id] = puts_channels_first(old) &&
                         (rearranges_windows(old->inputs[0]) || is_read_as_image_[old->id]);
    Value turned = turn(b, old);
    if (!turned) turned = grouped_[old->id] = turn_groups(b, old);
    if (!turned) return b.copy(old);
    const Value back = b.transpose(turned, places_of_axes(turned->rank()));
    is_image_[old->id] = back->shape() == old->shape();
    return b.reshape(back, old->shape());
  }

 private:
  Value turn(Rewriter& b, Value old) const {
    const bool follows =
        std::ranges::any_of(old->inputs, [&](Value x) -> bool { return is_image_[x->id]; }) &&
        std::ranges::all_of(old->inputs, [&](Value x) {
          // A reshape may make an image of a sequence of tokens.
          return x->rank() == old->rank() ||
                 (old->is<op::Reshape>() && x->rank() < old->rank() && is_read_as_image_[old->id]);
        });
    const auto op = follows ? rotated_operator(old) : std::nullopt;
    if (!op) return nullptr;
    const Values operands =
        mapped(old->inputs, [&](Value x) { return with_channels_last(b, b[x]); });
    return b.add(*op, operands, {old->dtype(), rotated(old->shape())});
  }

  /// A group norm is spelled on an image that is reshaped to [N, G, the rest], and back.
  Value turn_groups(Rewriter& b, Value old) const {
    if (old->is<op::Norm>()) return turn_group_norm(b, old);
    const auto grouped = std::ranges::find_if(
        old->inputs, [&](Value x) { return grouped_[x->id] && !is_image_[x->id]; });
    if (grouped == old->inputs.end() || !old->is<op::Reshape, op::Elementwise>()) return nullptr;
    const Value image = grouped_[(*grouped)->id];
    if (old->is<op::Reshape>()) return image;
    const Shape shape = select(image->shape(), places_of_axes(image->rank()));
    const Values operands = mapped(old->inputs, [&](Value x) {
      return grouped_[x->id] && grouped_[x->id]->shape() == image->shape()
                 ? grouped_[x->id]
                 : with_channels_last(b, b.reshape(b[x], shape));
    });
    return b.add(old->op, operands, {old->dtype(), image->shape()});
  }

  Value turn_group_norm(Rewriter& b, Value old) const {
    const Value image = normed_image(old);
    if (!is_image_[image->id] || !norms_groups(old)) return nullptr;
    op::Norm norm = *old->as<op::Norm>();
    const auto channels = exact_div(image->dim(1), old->dim(1));
    if (!channels) return nullptr;
    const Value turned = b.cast(with_channels_last(b, b[image]), old->dtype());
    const Dim pixels = product(sublist(image->shape(), 2, image->rank()));
    norm.axes = {1, 3};
    return b.reshape(b.norm(b.reshape(turned, {old->dim(0), pixels, old->dim(1), *channels}), norm),
                     turned->shape());
  }

  std::vector<bool> is_read_as_image_, is_image_;
  Values grouped_;  // For what is made of a group norm, the image that it is a reshape of.
};

}  // namespace

Graph keep_channels_last(const Graph& graph, Builder::Options options) {
  Turning turning(graph);
  return Rewriter::rebuild(graph, options,
                           [&](Rewriter& b, Value old) { return turning.translate(b, old); });
}

}  // namespace kiln
