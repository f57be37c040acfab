#pragma once

#include <map>

#include "passes/rewriter.h"

/// The masks and biases of attention, as functions of batch, head, query and key.
namespace kiln::padding {

enum ScoreAxis : uint8_t { kBatch, kHead, kQuery, kKey };

/// Rewrites each term so that its arithmetic is done on tensors with those four axes, and with a 1
/// on each along which it does not vary. Exporters spell out even a padding mask for every query.
/// Nothing, if no term depends on an input.
std::optional<Graph> with_plain_terms(const Graph& graph);

/// For sequences that have been rotated, so that each starts at its first live token: rebuilds such
/// terms for the new positions.
class RotatedTerms {
 public:
  /// `positions` [batch, length] has the old position of each new one. `graph` is what `b`
  /// rebuilds.
  RotatedTerms(const Graph& graph, Rewriter& b, Value positions, bool wraps_around);

  Value operator()(Value term);

 private:
  Value rotate(Value old, int depth);
  Value look_up(Value old);

  Rewriter& b_;
  Value positions_;
  std::vector<bool> reads_input_;
  /// For each node, by how much it grows when the query and the key both move on by one, if that is
  /// known. A causal mask, a window and a relative bias do not change at all.
  std::vector<std::optional<int64_t>> drift_;
  std::map<Value, Value> rotated_;
};

}  // namespace kiln::padding
