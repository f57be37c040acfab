#include "passes/match.h"

#include <algorithm>
#include <cmath>

#include "ir/evaluate.h"
#include "ir/fence.h"
#include "ir/stored_copy.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// Whether it is pointwise work on small constants, which is quick to evaluate.
bool is_short_formula(Value x) {
  const auto* slice = x->as<op::Slice>();
  return (x->is_view() || x->is<op::Constant, op::Elementwise>()) &&
         is_fixed(x->type.count(), 1 << 16) && (!slice || static_extents(slice->starts)) &&
         std::ranges::all_of(x->inputs, is_short_formula);
}

}  // namespace

Value without_float_casts(Value value) {
  while (value->applies(ScalarOp::Cast) && is_float(value->dtype()) &&
         is_float(value->inputs[0]->dtype()) && !is_fence(value)) {
    value = value->inputs[0];
  }
  return value;
}

std::optional<WithNumber> match_with_number(Value node, ScalarOp function) {
  const auto number = node->applies(function) ? splat_value(node->inputs[1]) : std::nullopt;
  return number ? std::optional(WithNumber{node->inputs[0], *number}) : std::nullopt;
}

std::optional<WithNumber> match_scaling(Value node) {
  if (!is_float(node->dtype())) return std::nullopt;
  if (const auto quotient = match_with_number(node, ScalarOp::Div))
    return WithNumber{quotient->value, 1 / quotient->number};
  return match_with_number(node, ScalarOp::Mul);
}

bool is_made_of_constants(Value x, int steps) {
  return x->is<op::Constant>() ||
         (steps > 0 && !x->inputs.empty() && std::ranges::all_of(x->inputs, [&](Value operand) {
            return is_made_of_constants(operand, steps - 1);
          }));
}

bool is_moderate_scale(Value x) {
  constexpr double kLeast = 0x1p-64, kGreatest = 0x1p16;
  if (!is_short_formula(x)) return false;
  std::map<Value, Tensor> known;
  return std::ranges::all_of(evaluate_from_sizes(x, {}, known).values<double>(), [](double scale) {
    return scale == 0 || (std::fabs(scale) >= kLeast && std::fabs(scale) <= kGreatest);
  });
}

bool takes_each_pixel_alone(Value node) {
  const auto* conv = node->as<op::Conv>();
  if (!conv || conv->groups != 1 || node->dtype() != node->inputs[0]->dtype()) return false;
  const size_t axes = node->rank() - 2;
  return conv->sliding.before == Shape(axes, 0) && conv->sliding.strides == Axes(axes, 1) &&
         sublist(node->inputs[1]->shape(), 0, axes) == Shape(axes, 1) &&
         sublist(node->inputs[0]->shape(), 0, axes + 1) == sublist(node->shape(), 0, axes + 1);
}

std::vector<bool> find_static_nodes(const Graph& graph) {
  std::vector<bool> is_static(graph.size());
  for (const Value node : graph.nodes()) {
    const auto* slice = node->as<op::Slice>();
    const auto is_known = [&](Value x) { return is_static[x->id] && !is_stored_copy(x); };
    is_static[node->id] = !node->is<op::Input, op::Sizes>() && static_extents(node->shape()) &&
                          (!slice || static_extents(slice->starts)) &&
                          std::ranges::all_of(node->inputs, is_known);
  }
  return is_static;
}

}  // namespace kiln
