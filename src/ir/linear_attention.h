#pragma once

#include "ir/graph.h"

namespace kiln {

/// The sizes of an op::LinearAttention, in either of its forms.
///
/// The packed form has B = 1, and the tokens of N sequences one after another. Two int32 operands
/// follow the others: offsets [N + 1], which rise from 0 and say where each sequence starts, and
/// slots [N], which say which of the first states [P, H, K, V] is its own. The result starts with N
/// last states. The outputs of any tokens after the last sequence are unspecified.
struct LinearAttentionSizes {
  static constexpr size_t kOffsets = 6, kSlots = 7;

  explicit LinearAttentionSizes(Value node)
      : is_packed(node->inputs.size() > kSlots),
        sequences(node->inputs[is_packed ? kSlots : 0]->dim(0)),
        length(node->inputs[0]->dim(1)),
        tokens(node->inputs[0]->dim(0) * length),
        depth(node->inputs[0]->dim(3).offset()),
        width(node->inputs[2]->dim(3).offset()),
        heads(node->inputs[2]->dim(2).offset()),
        output_heads(std::max(node->inputs[0]->dim(2).offset(), heads)) {}

  /// The rows of the result that come before the outputs.
  Dim state_rows() const { return sequences * heads * depth; }
  Shape result() const { return {state_rows() + tokens * output_heads, width}; }

  bool is_packed;
  Dim sequences;
  Dim length;  ///< T. In the packed form, it is that of all the sequences together.
  Dim tokens;
  int64_t depth, width;  ///< K and V.
  int64_t heads, output_heads;
};

}  // namespace kiln
