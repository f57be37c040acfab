#pragma once

#include "ir/fold.h"

/// Small questions that rules ask of a value.
namespace kiln {

/// The operand of `value` if that is a Kind, and otherwise `value` itself.
template <class Kind>
Value without(Value value) {
  return value->is<Kind>() ? value->inputs[0] : value;
}

/// `value` before any casts from one float to another. It stops at a fence.
Value without_float_casts(Value value);

/// A value and the number that it is combined with.
struct WithNumber {
  Value value;
  double number;
};

/// Matches function(value, number), in that order.
std::optional<WithNumber> match_with_number(Value node, ScalarOp function);

/// Matches a product with, or a quotient by, a number, and gives the factor.
std::optional<WithNumber> match_scaling(Value node);

/// Whether it follows from constants alone, in no more than that many steps.
bool is_made_of_constants(Value x, int steps = 8);

/// Whether a value that is made of constants can scale the terms of a sum instead of the sum. Terms
/// that overflow would add up to NaN, and so would an infinite pixel times a weight that
/// underflows.
bool is_moderate_scale(Value x);

/// Whether it is a plain 1 x 1 convolution.
bool takes_each_pixel_alone(Value node);

/// For each node, whether it can be computed before any input is known.
std::vector<bool> find_static_nodes(const Graph& graph);

}  // namespace kiln
