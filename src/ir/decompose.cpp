#include "ir/decompose.h"

#include <cmath>

#include "ir/evaluate.h"
#include "ir/formula.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

Shape positions_of(Value node) { return sublist(node->shape(), 1, node->rank() - 1); }
Axes tap_axes_of(Value node) { return sequence(node->rank() - 1, 2 * node->rank() - 3); }

Value apply_score_mod(Builder& b, const ScoreMod& mod, Value score, Values::const_iterator term) {
  for (const auto& [kind, number] : mod) {
    if (kind == ScoreStep::Add) {
      score = b.apply(Add, {score, *term++});
    } else if (kind == ScoreStep::Fill) {
      score = b.apply(Select, {b.apply(Equal, {*term++, 0.0}), score, number});
    } else {
      const ScalarOp function = kind == ScoreStep::Max ? Max : kind == ScoreStep::Min ? Min : Mul;
      score = b.apply(function, {score, number});
    }
  }
  return score;
}

Value decompose_conv(Builder& b, Value node, const op::Conv& conv) {
  const Value weights = node->inputs[1],
              bias = node->inputs.size() == 3 ? node->inputs[2] : nullptr;
  const Shape taps = sublist(weights->shape(), 0, weights->rank() - 2);
  const Value patches = unfold(b, node->inputs[0], conv.sliding, taps, positions_of(node),
                               b.scalar(node->dtype(), 0));
  const Shape pixels = sublist(node->shape(), 0, node->rank() - 1);
  const Dim channels = weights->dim(-2), filters = floor_div(node->dim(-1), conv.groups),
            depth = product(taps) * channels;
  const auto finish = [&](Value sums) {
    sums = b.reshape(sums, node->shape());
    return b.cast(bias ? b.apply(Add, {sums, b.cast(bias, sums->dtype())}) : sums, node->dtype());
  };
  if (channels == 1 && filters == 1) {
    const auto wide = [&](Value x) { return b.cast(x, widened(x->dtype())); };
    const Value terms =
        b.apply(Mul, {wide(patches), wide(b.squeeze(weights, {weights->rank() - 2}))});
    return finish(b.reduce(terms, Reducer::Sum, tap_axes_of(node)));
  }
  if (conv.groups == 1) {
    const Values factors = {b.reshape(patches, joined(pixels, {depth})),
                            b.reshape(weights, {depth, filters})};
    const bool takes_bias = bias && widened(node->dtype()) == DType::F32 && is_less(0, depth);
    return takes_bias ? b.add(op::MatMul{}, joined(factors, {bias}), node->type)
                      : finish(b.add(op::MatMul{}, factors, node->type));
  }
  const Value rows = b.move_axis(
      b.reshape(patches, {product(pixels), product(taps), conv.groups, channels}), 2, 0);
  const Value sums = b.matmul(b.reshape(rows, {conv.groups, product(pixels), depth}),
                              b.move_axis(b.reshape(weights, {depth, conv.groups, filters}), 1, 0),
                              bias && is_narrow_float(rows->dtype()) ? DType::F32 : node->dtype());
  return finish(b.move_axis(sums, 0, 1));
}

}  // namespace

Value unfold(Builder& b, Value image, const op::Sliding& sliding, const Shape& taps,
             const Shape& positions, Value filler) {
  const int count = static_cast<int>(taps.size());
  const Shape shape = joined(joined(joined({image->dim(0)}, positions), taps), {image->dim(-1)});
  if (taps == Shape(count, 1) && sliding.before == Shape(count, 0) &&
      sliding.strides == Axes(count, 1) && positions == positions_of(image))
    return b.reshape(image, shape);
  Values coordinates;
  for (int i = 0; i < count; ++i) {
    const int stride = sliding.strides[i], dilation = sliding.dilations[i];
    const Dim reach = (positions[i] - 1) * stride + (taps[i] - 1) * dilation + 1;
    image = b.surround(image, 1 + i, sliding.before[i],
                       maximum(reach - sliding.before[i] - image->dim(1 + i), 0), filler);
    coordinates.push_back(
        b.apply(Add, {b.apply(Mul, {b.line(shape, 1 + i), b.size(stride)}),
                      b.apply(Mul, {b.line(shape, 1 + count + i), b.size(dilation)})}));
  }
  return b.gather(image, joined(joined({0}, Axes(count, op::Gather::kIndexed)), {2 * count + 1}),
                  coordinates, shape);
}

Value decompose_windows(Builder& b, Value node) {
  if (const auto* conv = node->as<op::Conv>())
    return conv->pads_weights ? node : decompose_conv(b, node, *conv);
  const auto* pool = node->as<op::Pool>();
  if (!pool) return node;
  const Value filler = pool->reducer == Reducer::Max ? b.constant(extreme_of(node->dtype(), false))
                                                     : b.scalar(node->dtype(), 0);
  const Value patches =
      unfold(b, node->inputs[0], pool->sliding, pool->taps, positions_of(node), filler);
  return b.reshape(b.reduce(patches, pool->reducer, tap_axes_of(node)), node->shape());
}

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
  const auto cap = [&](Value x) {
    return b.apply(Mul, {b.apply(Tanh, {b.apply(Div, {x, attention.softcap})}), attention.softcap});
  };

  const Value scaled = b.apply(
      Mul,
      {b.matmul(q, b.transpose(for_each_head(inputs[1])), widened(q->dtype())), attention.scale});
  const Value capped = attention.softcap != 0 ? cap(scaled) : scaled;
  Value logits = apply_score_mod(b, attention.score_mod, capped, inputs.begin() + 3);
  if (attention.rounds_masks) {
    const Value rounded = b.cast(b.cast(logits, q->dtype()), logits->dtype());
    logits = b.apply(Select, {b.apply(Less, {logits, op::Attention::kMasked}), rounded, logits});
  }
  Value weights = b.softmax(logits, {3});
  if (attention.zero_nan_rows) {
    weights = b.apply(Select, {b.apply(IsNan, {weights}), 0.0, weights});
  } else if (attention.zero_hidden_rows) {
    const Value is_hidden = b.apply(Equal, {b.reduce(logits, Reducer::Max, {3}), -HUGE_VAL});
    weights = b.apply(Select, {is_hidden, 0.0, weights});
  }
  const Value heads = b.matmul(b.cast(weights, q->dtype()), for_each_head(inputs[2]));
  return {scaled, capped, logits, weights, b.transpose(heads, {0, 2, 1, 3})};
}

Value decompose_paged_attention(Builder& b, Value node) {
  using Paged = op::PagedAttention;
  const Values& in = node->inputs;
  const auto table = [&](Paged::Table which) {
    return Formula(b, in[in.size() - Paged::kTableCount + which]).as(DType::I64);
  };
  Values terms = terms_of(node);
  const Dim tokens = node->dim(0), page_length = in[1]->dim(2);
  const Dim keys = terms.empty() ? in.back()->dim(1) * page_length : terms[0]->dim(3);
  const Formula key(b, b.line({tokens, keys}, 1));
  const Formula first = table(Paged::kFirst).unsqueeze({1}),
                end = table(Paged::kEnd).unsqueeze({1});
  // The other entries of a page may hold anything, so a hidden key reads a visible one's.
  const Formula read = key.clamp(first, end - 1);
  const Value page =
      b.gather(table(Paged::kPages), {op::Gather::kIndexed, op::Gather::kIndexed},
               {table(Paged::kRunOf).unsqueeze({1}), read / page_length}, {tokens, keys});
  const auto gathered = [&](Value pool) {
    return b.gather(pool, {op::Gather::kIndexed, 1, op::Gather::kIndexed, 3},
                    {b.unsqueeze(page, {1, 3}), (read % page_length).unsqueeze({1, 3})},
                    {tokens, pool->dim(1), keys, pool->dim(3)});
  };
  op::Attention attention = *node->attention();
  attention.score_mod.push_back({ScoreStep::Fill, -HUGE_VAL});
  terms.push_back((!key.equals(read))
                      .as(widened(node->dtype()))
                      .unsqueeze({1, 2})
                      .broadcast({tokens, node->dim(2), 1, keys}));
  return decompose_attention(b, attention, joined({in[0], gathered(in[1]), gathered(in[2])}, terms))
      .result;
}

Value decompose_matmul(Builder& b, const Values& inputs) {
  const int inner = inputs[0]->rank() - 1;
  const Value products = b.apply(
      Mul, {b.unsqueeze(inputs[0], {inner + 1}), b.unsqueeze(inputs[1], {inputs[1]->rank() - 2})});
  const Value sums = b.squeeze(b.reduce(products, Reducer::Sum, {inner}), {inner});
  return inputs.size() == 3 ? b.apply(Add, {sums, inputs[2]}) : sums;
}

}  // namespace kiln
