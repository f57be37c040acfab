#pragma once

#include "ir/builder.h"

namespace kiln {

/// log(x). Where `x` is the denominator of a softmax that a model spells out, this keeps the digits
/// of a result near zero, as LogSoftmax does.
Value logarithm(Builder& b, Value x);

}  // namespace kiln
