#pragma once

#include "ir/builder.h"
#include "padding/axis_part.h"

namespace kiln::padding {

/// Where a tensor has its sequences, and their positions. It may be the same for all of either, and
/// a batch that is fixed at 1 has no axis.
struct TokenAxes {
  std::optional<AxisPart> batch, length;

  bool is_empty() const { return !batch && !length; }
  /// Whether it has the same two, wherever they lie.
  bool is_like(const TokenAxes& other) const {
    return batch.has_value() == other.batch.has_value() &&
           length.has_value() == other.length.has_value();
  }
  bool operator==(const TokenAxes&) const = default;
};

/// For a tensor that has each on an axis of its own, and the batch on the first.
TokenAxes token_axes_of(const Shape& shape, int length_axis);

// Each gives nothing if the node mixes tokens.
std::optional<TokenAxes> axes_in_result(Value node, int operand, const TokenAxes& axes);
std::optional<TokenAxes> axes_in_operand(Value node, int operand, const TokenAxes& axes);

/// Views that bring a tensor's tokens to the front. Packed, it is [tokens, features...].
class TokenLayout {
 public:
  TokenLayout(const Shape& shape, const TokenAxes& axes);

  /// What each token has: the tensor's shape without its sequences and positions.
  const Shape& features() const { return features_; }
  /// The axes of the tensor that are left in those.
  const Axes& feature_axes() const { return feature_axes_; }
  /// Where one of them lies in the packed tensor.
  int packed_axis(int axis) const;

  /// The tensor as [batch, length, features...], with a 1 for either that it lacks.
  Value to_front(Builder& b, Value x) const;
  Value from_front(Builder& b, Value x) const;
  /// [batch, length] in the tensor's shape: the same for all of a token's features.
  Value spread(Builder& b, Value of_tokens) const;

 private:
  Shape shape_, tokens_, features_;
  Axes feature_axes_;
  Shape split_;  // The shape with the batch and the length on axes of their own.
  Axes order_;   // Of those axes, with the two in front.
};

}  // namespace kiln::padding
