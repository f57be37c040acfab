#include "ir/decompose.h"

namespace graphkiln {

using enum ScalarOp;

Value decompose_attention(Builder& b, const op::Attention& attention, const Values& inputs) {
  const Value q = inputs[0];
  const auto for_each_head = [&](Value x) {
    const Dim batch = x->dim(0), groups = x->dim(1), keys = x->dim(2), depth = x->dim(3);
    if (groups == q->dim(1)) return x;
    const Value repeated = b.broadcast(b.unsqueeze(x, {2}),
                                       {batch, groups, floor_div(q->dim(1), groups), keys, depth});
    return b.reshape(repeated, {batch, q->dim(1), keys, depth});
  };
  Value scores = b.matmul(q, b.transpose(for_each_head(inputs[1])), widened(q->dtype()));
  scores = b.apply(Mul, {scores, attention.scale});
  if (inputs.size() == 4) scores = b.apply(Add, {scores, inputs[3]});
  Value weights = b.softmax(scores, {3});
  if (attention.zero_hidden_rows)
    weights = b.apply(Select, {b.apply(IsNan, {weights}), 0.0, weights});
  return b.transpose(b.matmul(b.cast(weights, q->dtype()), for_each_head(inputs[2])), {0, 2, 1, 3});
}

Value decompose_matmul(Builder& b, const Values& inputs) {
  const int inner = inputs[0]->rank() - 1;
  const Value products = b.apply(
      Mul, {b.unsqueeze(inputs[0], {inner + 1}), b.unsqueeze(inputs[1], {inputs[1]->rank() - 2})});
  const Value sums = b.squeeze(b.reduce(products, Reducer::Sum, {inner}), {inner});
  return inputs.size() == 3 ? b.apply(Add, {sums, inputs[2]}) : sums;
}

}  // namespace graphkiln
