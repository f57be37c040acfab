// What a matmul or a convolution can take in of the nodes around it.

#include "passes/match.h"
#include "passes/rules.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// The vector that `term` repeats along all axes but its last, if it does.
Value as_row(Rewriter& b, Value term) {
  const Value row = without<op::Broadcast>(term);
  return row->type.count() == term->dim(-1) && row->dim(-1) == term->dim(-1)
             ? b.reshape(row, {term->dim(-1)})
             : nullptr;
}

Value fold_bias(Rewriter& b, Value node) {
  if (!node->applies(ScalarOp::Add) || node->rank() == 0) return nullptr;
  if (!is_float(node->dtype()) || node->dtype() == DType::F64) return nullptr;
  for (const int side : {0, 1}) {
    const Value view = node->inputs[side], product = without<op::Reshape>(view);
    if (!product->is<op::MatMul>() || !b.is_used_once(view) || !b.is_used_once(product)) continue;
    const Values& factors = product->inputs;
    if (factors.size() != 2 || factors[1]->rank() != 2 || factors[1]->dtype() != node->dtype())
      continue;
    if (product->dim(-1) != node->dim(-1) || !is_less(0, factors[1]->dim(0))) continue;
    if (const Value bias = as_row(b, node->inputs[1 - side])) {
      return b.add(op::Reshape{}, {b.add(product->op, joined(factors, {bias}), product->type)},
                   node->type);
    }
  }
  return nullptr;
}

/// A scale or a shift, for all channels or for each as in a batch norm, goes into the weights and
/// the bias.
Value fold_into_conv(Rewriter& b, Value node) {
  using enum ScalarOp;
  if ((!node->applies(Add) && !node->applies(Sub) && !node->applies(Mul)) ||
      node->dtype() != DType::F32)
    return nullptr;
  const Value conv = node->inputs[0];
  if (!conv->is<op::Conv>() || !b.is_used_once(conv) || !is_made_of_constants(node->inputs[1]))
    return nullptr;
  const Value term = without<op::Broadcast>(node->inputs[1]);
  const Value row = term->type.count() == 1 ? b.broadcast(b.reshape(term, {1}), {node->dim(-1)})
                                            : as_row(b, node->inputs[1]);
  if (!row || (node->applies(Mul) && !is_moderate_scale(row))) return nullptr;
  const Values& in = conv->inputs;
  const Value bias =
      b.apply(node->as<op::Elementwise>()->function, {in.size() == 3 ? Operand(in[2]) : 0.0, row});
  return b.add(conv->op, {in[0], node->applies(Mul) ? b.apply(Mul, {in[1], row}) : in[1], bias},
               node->type);
}

/// Zeros around an image are what its windows read beyond it anyway.
Value fold_padding(Rewriter& b, Value node) {
  if (!node->is<op::Conv>()) return nullptr;
  const Value image = node->inputs[0], padded = without<op::Transpose>(image);
  if (!padded->is<op::Concat>()) return nullptr;
  const int own_axis = padded->as<op::Concat>()->axis;
  const Axes order =
      image == padded ? sequence(0, node->rank()) : image->as<op::Transpose>()->order;
  const auto axis = std::ranges::find(order, own_axis) - order.begin();
  const auto is_margin = [&](Value x) {
    return splat_value(x) == 0 && x->dim(own_axis).is_constant();
  };
  const auto inner = std::ranges::find_if_not(padded->inputs, is_margin);
  if (axis == 0 || axis == node->rank() - 1 || inner == padded->inputs.end() ||
      !std::all_of(inner + 1, padded->inputs.end(), is_margin))
    return nullptr;
  op::Conv conv = *node->as<op::Conv>();
  for (auto margin = padded->inputs.begin(); margin != inner; ++margin)
    conv.sliding.before[axis - 1] += (*margin)->dim(own_axis);
  Values inputs = node->inputs;
  inputs[0] = image == padded ? *inner : b.transpose(*inner, order);
  return b.add(conv, inputs, node->type);
}

}  // namespace

Rules bias_rules() { return {fold_bias, fold_into_conv, fold_padding}; }

}  // namespace kiln
