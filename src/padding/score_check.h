#pragma once

#include <cmath>

#include "padding/sequences.h"

namespace kiln::padding {

/// Bounds the scores of attentions whose masks are lesser ones, such as -10000. By Cauchy-Schwarz,
/// no score exceeds the largest Euclidean norm of a query times that of a key.
class ScoreCheck {
 public:
  ScoreCheck(Rewriter& b, const Sequences& sequences) : b_(b), sequences_(sequences) {}

  /// Q and K are packed, or else they are the attention's own.
  void add(const KeyMask& mask, Value q, Value k);
  /// A boolean scalar: whether every mask has hidden its keys. Null if nothing was added.
  Value finish(const Region& region) const;

 private:
  void raise(Values& peaks, Value rows, double scale) const;
  Value largest_of(const Values& peaks, const Region& region) const;

  Rewriter& b_;
  const Sequences& sequences_;
  // The largest squared norms so far, for each token and head. Layers of one shape share a tensor.
  Values query_peaks_, key_peaks_;
  std::vector<Values> biases_;  // For each attention.
  double largest_score_ = HUGE_VAL;
};

}  // namespace kiln::padding
