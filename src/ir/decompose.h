#pragma once

#include "ir/builder.h"

namespace graphkiln {

/// Attention in matmuls and a softmax: its meaning on `ref`, and its fallback elsewhere.
Value decompose_attention(Builder& b, const op::Attention& attention, const Values& inputs);

/// A product as a sum of elementwise products, for types that no matrix unit takes.
Value decompose_matmul(Builder& b, const Values& inputs);

}  // namespace graphkiln
