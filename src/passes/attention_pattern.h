#pragma once

#include "ir/graph.h"

namespace kiln {

/// matmul(softmax(scores), v), where the scores are a matmul under scalings, a cap, additions and
/// fillings.
struct AttentionPattern {
  Values scores;  ///< From the first matmul to the softmax's operand.
  Value softmax = nullptr;
  bool zeroes_nan = false;
  std::string mismatch;  ///< If not empty, why this is no attention that can be fused.
};

AttentionPattern match_attention(Value matmul, const std::function<bool(Value)>& is_used_once);

/// Whether `filler` is so low that adding it to a score, in float32, replaces the score.
bool absorbs_scores(Value filler);

/// For each softmax that lies between two matmuls, its name and why it is still there.
std::vector<std::string> explain_unfused_softmaxes(const Graph& graph);

}  // namespace kiln
