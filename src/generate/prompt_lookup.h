#pragma once

#include "model/tensor.h"

namespace kiln::generate {

/// Speculation by prompt lookup (Saxena, 2023). Where a text ends as some earlier part of it did,
/// the tokens that followed there are a draft. One step reads them all and samples after each, and
/// keeps what it has sampled for as long as that agrees with the draft. So the text is the same.
class PromptLookup {
 public:
  /// Up to `most` tokens. The longer the match, the more.
  Extents draft(const Extents& tokens, int64_t most) const;
  /// A draft that fails has cost time, so the next one must have a longer match.
  void learn(int64_t drafted, int64_t accepted);

 private:
  static constexpr int64_t kShortestMatch = 2, kLongestMatch = 16;

  int64_t least_match_ = 4;
};

}  // namespace kiln::generate
