#include "ir/decompose.h"

namespace kiln {

using enum ScalarOp;

AttentionSteps decompose_attention(Builder& b, const op::Attention& attention,
                                   const Values& inputs) {
  const Value q = inputs[0];
  const auto for_each_head = [&](Value x) {
    const Dim batch = x->dim(0), groups = x->dim(1), keys = x->dim(2), depth = x->dim(3);
    if (groups == q->dim(1)) return x;
    const Value repeated = b.broadcast(b.unsqueeze(x, {2}),
                                       {batch, groups, floor_div(q->dim(1), groups), keys, depth});
    return b.reshape(repeated, {batch, q->dim(1), keys, depth});
  };
  const Value bias = inputs.size() > 3 ? inputs[3] : nullptr;
  const auto plus = [&](Value x, Value term) { return term ? b.apply(Add, {x, term}) : x; };
  const auto cap = [&](Value x) {
    return b.apply(Mul, {b.apply(Tanh, {b.apply(Div, {x, attention.softcap})}), attention.softcap});
  };

  const Value scaled = b.apply(
      Mul,
      {b.matmul(q, b.transpose(for_each_head(inputs[1])), widened(q->dtype())), attention.scale});
  const Value biased = plus(scaled, bias);
  Value logits = biased;
  if (attention.softcap != 0 && attention.caps_bias && bias) {
    logits =
        plus(cap(biased),
             b.apply(Select, {b.apply(LessEqual, {bias, op::Attention::kMasking}), bias, 0.0}));
  } else if (attention.softcap != 0) {
    logits = plus(cap(scaled), bias);
  }
  Value weights = b.softmax(logits, {3});
  if (attention.zero_hidden_rows)
    weights = b.apply(Select, {b.apply(IsNan, {weights}), 0.0, weights});
  const Value heads = b.matmul(b.cast(weights, q->dtype()), for_each_head(inputs[2]));
  return {scaled, biased, logits, weights, b.transpose(heads, {0, 2, 1, 3})};
}

Value decompose_matmul(Builder& b, const Values& inputs) {
  const int inner = inputs[0]->rank() - 1;
  const Value products = b.apply(
      Mul, {b.unsqueeze(inputs[0], {inner + 1}), b.unsqueeze(inputs[1], {inputs[1]->rank() - 2})});
  const Value sums = b.squeeze(b.reduce(products, Reducer::Sum, {inner}), {inner});
  return inputs.size() == 3 ? b.apply(Add, {sums, inputs[2]}) : sums;
}

}  // namespace kiln
