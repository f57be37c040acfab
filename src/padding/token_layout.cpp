#include "padding/token_layout.h"

#include "support/algorithm.h"

namespace kiln::padding {

TokenAxes token_axes_of(const Shape& shape, int length_axis) {
  TokenAxes axes{.length = AxisPart{length_axis, shape[length_axis]}};
  if (shape[0] != 1) axes.batch = AxisPart{0, shape[0]};
  return axes;
}

std::optional<TokenAxes> axes_in_result(Value node, int operand, const TokenAxes& axes) {
  const auto follow = [&](const std::optional<AxisPart>& part) {
    return part ? part_in_result(node, operand, *part) : std::nullopt;
  };
  const TokenAxes result{follow(axes.batch), follow(axes.length)};
  return result.is_like(axes) ? std::optional(result) : std::nullopt;
}

std::optional<TokenAxes> axes_in_operand(Value node, int operand, const TokenAxes& axes) {
  const auto follow = [&](const std::optional<AxisPart>& part) {
    return part ? part_in_operand(node, operand, *part) : OperandPart();
  };
  const OperandPart batch = follow(axes.batch), length = follow(axes.length);
  if (batch.is_mixed || length.is_mixed) return std::nullopt;
  return TokenAxes{batch.part, length.part};
}

TokenLayout::TokenLayout(const Shape& shape, const TokenAxes& axes)
    : shape_(shape),
      tokens_{axes.batch ? axes.batch->extent : 1, axes.length ? axes.length->extent : 1} {
  const std::array parts = {axes.batch, axes.length};
  const bool batch_is_outer =
      !axes.batch || !axes.length || exact_div(axes.batch->inner, axes.length->inner * tokens_[1]);
  std::array<Axes, 2> fronts;
  Axes others;
  const auto cut = [&](Axes& kind, const Dim& extent) {
    if (extent == 1) return;
    kind.push_back(static_cast<int>(split_.size()));
    split_.push_back(extent);
  };
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    Dim uncut = shape[axis], feature = shape[axis];
    for (const int i : batch_is_outer ? std::array{0, 1} : std::array{1, 0}) {
      const std::optional<AxisPart>& part = parts[i];
      if (!part || part->axis != axis) continue;
      cut(others, exact_div(uncut, part->extent * part->inner).value());
      cut(fronts[i], part->extent);
      uncut = part->inner;
      feature = exact_div(feature, part->extent).value();
    }
    cut(others, uncut);
    if (feature == 1 && shape[axis] != 1) continue;
    features_.push_back(feature);
    feature_axes_.push_back(axis);
  }
  order_ = joined(joined(fronts[0], fronts[1]), others);
}

int TokenLayout::packed_axis(int axis) const {
  return 1 + static_cast<int>(std::ranges::find(feature_axes_, axis) - feature_axes_.begin());
}

Value TokenLayout::to_front(Builder& b, Value x) const {
  if (!std::ranges::is_sorted(order_)) x = b.transpose(b.reshape(x, split_), order_);
  return b.reshape(x, joined(tokens_, features_));
}

Value TokenLayout::from_front(Builder& b, Value x) const {
  if (!std::ranges::is_sorted(order_))
    x = b.transpose(b.reshape(x, select(split_, order_)), inverse_of(order_));
  return b.reshape(x, shape_);
}

Value TokenLayout::spread(Builder& b, Value of_tokens) const {
  const Value thin = b.reshape(of_tokens, joined(tokens_, Shape(features_.size(), 1)));
  return from_front(b, b.broadcast(thin, joined(tokens_, features_)));
}

}  // namespace kiln::padding
