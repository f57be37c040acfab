#pragma once

#include "ir/formula.h"

namespace kiln::generate {

/// Copies a decoder's nodes so that they work on a fixed window of the KV cache. The cache's length
/// is then a value on the device and not a size, so shapes stay the same from one step to the next.
///
/// An axis that depends on that length is padded to the extent that a full window would give it.
/// The true elements come first. The padding holds garbage, which is masked out of every reduction.
class KvWindow {
 public:
  KvWindow(Builder& builder, Value cache_length) : b_(builder), cache_length_(cache_length) {}

  /// The shape of the copy of a value.
  static Shape padded(const Shape& old);
  /// A size, with any index variables in it running along the axes of `shape`.
  Formula computed(const Dim& dim, const Shape& shape = {});

  /// `operands` are the copies of the node's. Refuses what cannot be done on padded axes.
  Value copy(Value old, Values operands);
  /// Whether copy() can do without that operand.
  static bool ignores(Value old, size_t operand);

  /// What must hold of the sizes in every step.
  std::vector<Check> checks;

 private:
  /// `x`, the copy of `old`, with `filler` beyond the true elements of these axes.
  Value masked(Value x, Value old, const Axes& axes, Value filler);
  Value looked_up(Value table, const Axes& sources, Values indices, const Shape& shape);

  Value copy_sizes(Value old);
  Value copy_view(Value old, Value operand);
  Value copy_concat(Value old, const Values& parts);
  Value copy_gather(Value old, const Values& operands);
  Value copy_scatter(Value old, const Values& operands);
  static bool moves_elements(Value view);

  Builder& b_;
  Value cache_length_;
};

}  // namespace kiln::generate
