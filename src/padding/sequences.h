#pragma once

#include "padding/region.h"

namespace kiln::padding {

/// [batch, length]: whether any of these attentions can see a position. The others are padding.
Value find_live_tokens(Rewriter& b, const std::vector<KeyMask>& masks);

/// Which tokens a region keeps, as values that a run computes from the masks.
///
/// A row keeps those from its first live one to its last. Any holes between them stay, and the mask
/// hides them as before. So a kept token's position is its number plus the row's start.
///
/// A row keeps all its tokens if the model's answer needs any of its padding: if it has no live
/// token, if a live one may attend to nothing but padding, or if a padded one is read.
class Sequences {
 public:
  /// With `keeps_padding`, each row keeps every token, and is only rotated to start at its first
  /// live one. `graph` is what `b` rebuilds.
  Sequences(const Graph& graph, Rewriter& b, const Region& region, bool keeps_padding);

  /// The kept tokens of a tensor, as [tokens, features...].
  Value pack(Value padded, const TokenAxes& axes) const;
  /// The inverse. A position that was not kept gets the last token of its row.
  Value unpack(Value packed, const Shape& shape, const TokenAxes& axes) const;
  /// One position of that, for an axis that holds the length alone.
  Value unpack_at(Value packed, Shape shape, TokenAxes axes, const Dim& position) const;

  Dim tokens;       ///< How many are kept, as a device size.
  Value offsets;    ///< [batch + 1]: where each row starts among those.
  Value positions;  ///< [batch, length]: where in its row each one was.

 private:
  Value wrapped(Value position) const;

  Builder& b_;
  Dim length_;
  Value row_of_token_, position_of_token_;  // [tokens]
  Value token_at_;                          // [batch, length]
};

}  // namespace kiln::padding
