#pragma once

#include "ir/graph.h"

/// What follows from sizes alone. For one token, a causal mask hides nothing, and the sum of a mask
/// of ones is its length.
namespace kiln::generate {

/// Whether every element of `x` is certain to be zero.
bool is_certainly_zero(Value x);

/// The integer that fills `x`, if one is certain to.
std::optional<Dim> uniform_integer(Value x);

}  // namespace kiln::generate
