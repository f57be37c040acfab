#pragma once

#include "ir/builder.h"

namespace kiln {

/// The steps of an attention. All but the last are [B, H, S, T], in widened precision.
struct AttentionSteps {
  Value scaled, biased;  ///< `biased` is `scaled` plus the bias, with no cap.
  Value logits, weights, result;
};

/// Attention in matmuls and a softmax: its meaning on `ref`, and its fallback elsewhere.
AttentionSteps decompose_attention(Builder& b, const op::Attention& attention,
                                   const Values& inputs);

/// A product as a sum of elementwise products, for types that no matrix unit takes.
Value decompose_matmul(Builder& b, const Values& inputs);

}  // namespace kiln
