#include "ir/products.h"

#include "support/algorithm.h"

namespace kiln {

ProductOperands ProductOperands::of(Value product) {
  auto next = product->inputs.begin();
  const auto take = [&](bool is_possible) {
    return is_possible && next != product->inputs.end() ? *next++ : nullptr;
  };
  return {.input = take(true),
          .weights = take(true),
          .bias = take(true),
          .scale = take(product->is_quantised() && is_float(product->dtype())),
          .padding = take(product->is<op::QuantisedConv>())};
}

Values ProductOperands::list() const {
  Values operands = {input, weights, bias, scale, padding};
  std::erase(operands, nullptr);
  return operands;
}

Shape taps_of(Value node) {
  if (const auto* pool = node->as<op::Pool>()) return pool->taps;
  return sublist(node->inputs[1]->shape(), 0, node->rank() - 2);
}

const op::Sliding& sliding_of(Value node) {
  const auto* pool = node->as<op::Pool>();
  return pool ? pool->sliding : node->conv()->sliding;
}

Dim terms_per_sum(Value product) {
  if (product->is_matmul()) return product->inputs[0]->dim(-1);
  return kiln::product(taps_of(product)) * product->inputs[1]->dim(-2);
}

Op matmul_for(Value convolution) {
  return convolution->is_quantised() ? Op(op::QuantisedMatMul{}) : Op(op::MatMul{});
}

Dim attention_flops(Value attention) {
  const Value q = attention->inputs[0];
  const Value offsets = offsets_of(attention);
  const Dim keys = offsets ? floor_div(q->dim(0), maximum(offsets->dim(0) - 1, 1))
                           : attention->inputs[1]->dim(2);
  return 2 * keys * (q->type.count() + attention->type.count());
}

}  // namespace kiln
