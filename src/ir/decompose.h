#pragma once

#include "ir/builder.h"

namespace kiln {

/// The steps of an attention. All but the last are [B, H, S, T], in widened precision.
struct AttentionSteps {
  Value scaled, capped, logits, weights, result;
};

/// Attention in matmuls and a softmax: its meaning on `ref`, and its fallback elsewhere.
AttentionSteps decompose_attention(Builder& b, const op::Attention& attention,
                                   const Values& inputs);

/// The result alone, for a node that may also be a packed or a paged attention.
Value decompose_any_attention(Builder& b, Value node);

/// The logits that a score_mod makes of `score`. Its terms start at `term`.
Value apply_score_mod(Builder& b, const ScoreMod& mod, Value score, Values::const_iterator term);

/// A product as a sum of elementwise products, for types that no matrix unit takes.
Value decompose_matmul(Builder& b, const Values& inputs);

/// An op::Fft as small matmuls in float64, with twiddle factors between them.
Value decompose_fft(Builder& b, Value node);

/// im2col: the windows of an image, as [N, positions..., taps..., C], with the scalar `filler`
/// outside it.
Value unfold(Builder& b, Value image, const op::Sliding& sliding, const Shape& taps,
             const Shape& positions, Value filler);

/// A convolution or a pooling as arithmetic on its unfolded image. Any other node stays as it is,
/// and so do the kinds of convolution that targets make.
Value decompose_windows(Builder& b, Value node);

}  // namespace kiln
