#include "targets/cuda/codegen/survey.h"

#include <cmath>

#include "kernel/kernel.h"
#include "passes/match.h"
#include "support/algorithm.h"

namespace graphkiln::cuda {
namespace {

using enum ScalarOp;

constexpr int kSquare = 64;

/// A key is hidden where its bias is this far below the best in its row: it would take products
/// nearly as far apart to give it any weight. The usual mask of -10000 is beyond it.
constexpr double kHidingGap = 8192;

bool is_zero_or_minus_infinity(Value bias, int depth = 0) {
  if (const auto number = splat_value(bias)) return *number == 0 || *number == -HUGE_VAL;
  const auto holds = [&](Value x) { return depth < 8 && is_zero_or_minus_infinity(x, depth + 1); };
  if (bias->is_view() || bias->applies(Cast)) return holds(bias->inputs[0]);
  return bias->applies(Select) && holds(bias->inputs[1]) && holds(bias->inputs[2]);
}

/// Whether each square holds a true element.
Value any_in_square(Builder& b, Value x, bool has_rows) {
  const int64_t height = has_rows ? kSquare : 1;
  const Dim rows = ceil_div(x->dim(2), height), columns = ceil_div(x->dim(3), kSquare);
  const Value padded = b.pad(b.pad(x, 2, rows * height, 0), 3, columns * kSquare, 0);
  const Value squares = b.reshape(padded, {x->dim(0), x->dim(1), rows, height, columns, kSquare});
  return b.cast(b.reduce(squares, Reducer::Max, {3, 5}), DType::U8);
}

}  // namespace

Surveyor::Surveyor(const Graph& graph) {
  const std::vector<bool> is_cheap = find_cheap_nodes(graph);
  is_stored_ = mapped(graph.nodes(), [&](Value node) -> bool {
    return node->is<op::Input>() || (node->is<op::Constant>() && !splat_value(node)) ||
           (!is_cheap[node->id] && !node->is_view());
  });
}

Value Surveyor::survey(Rewriter& b, Value old_bias) const {
  const Coordinates at = variables_over(old_bias->shape());
  const kernel::Kernel kernel =
      kernel::build_kernel({.root = old_bias, .results = {{old_bias, at}}}, is_stored_);
  Value bias = b[old_bias];
  for (const int axis : {0, 1, 2}) {
    if (!kernel.varies_with(at[axis])) bias = b.slice(bias, axis, 0, minimum(bias->dim(axis), 1));
  }
  Value is_hidden = b.apply(Equal, {bias, -HUGE_VAL});
  if (!is_zero_or_minus_infinity(old_bias)) {
    const Value floor = b.apply(Sub, {b.reduce(bias, Reducer::Max, {3}), kHidingGap});
    is_hidden = b.apply(Or, {is_hidden, b.apply(Less, {bias, floor})});
  }
  const bool has_rows = kernel.varies_with(at[2]);
  const Value visible = any_in_square(b, b.apply(Not, {is_hidden}), has_rows);
  const Value biased = any_in_square(b, b.apply(Not, {b.apply(Equal, {bias, 0.0})}), has_rows);
  return b.squeeze(b.apply(Add, {visible, b.apply(Mul, {biased, 2.0})}), {3, 5});
}

}  // namespace graphkiln::cuda
