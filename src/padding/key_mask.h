#pragma once

#include "passes/rewriter.h"

namespace kiln::padding {

/// What in the terms of an attention hides keys. They must be plain: see with_plain_terms().
///
/// It is known by what it does. A run computes what the score_mod makes of a score of zero, and a
/// key is padding if that is hugely negative for every head and query. So the mask may have any
/// spelling and any values.
class KeyMask {
 public:
  /// Nothing, unless the values of an input can hide a key.
  static std::optional<KeyMask> of(Value attention);

  Value attention() const { return attention_; }
  /// The nodes that it is computed from, and the inputs of the graph that those read.
  Values parts() const;
  const Values& inputs() const { return inputs_; }

  /// Whether no score can make up for it, as with -inf or the lowest number. A lesser mask, such as
  /// -10000, hides its keys only while the scores and these biases stay below largest_score().
  bool is_certain() const { return is_certain_; }
  const Values& biases() const { return biases_; }
  double largest_score() const;

  // These give booleans in the graph that `b` builds.

  /// [batch, keys]: whether any query can see a key.
  Value is_live(Rewriter& b) const;
  /// [batch, keys]: whether nothing hides a key from the query at the same position.
  Value sees_itself(Rewriter& b) const;
  /// [batch, 1]: whether each query has a key that nothing hides.
  Value sees_a_key(Rewriter& b) const;

 private:
  explicit KeyMask(Value attention) : attention_(attention) {}

  void sort_addends(Value term, Values& masks, int depth);
  Value logits(Rewriter& b) const;
  Value by_batch(Rewriter& b, Value reduced, const Dim& columns) const;

  Value attention_;
  ScoreMod steps_;
  std::vector<Values> terms_;  // Of those steps. Each is the sum of its values.
  Values biases_, inputs_;
  bool is_certain_ = true;
  double gap_ = 0;  // A logit below minus this hides its key.
};

/// The inputs of the graph that these values depend on, in their order.
Values inputs_behind(const Values& values);

}  // namespace kiln::padding
