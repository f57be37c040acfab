// The standard Attention operator, from opset 23, and FlexAttention.

#include <array>
#include <cmath>

#include "import/ops/nn/attention_common.h"
#include "ir/decompose.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// From opset 24, a mask may stop short of the last keys, which it then hides.
Value mask_of(NodeContext& n, const Dim& keys) {
  const Value mask = n.input(3);
  if (n.opset() < 24 || mask->rank() == 0 || mask->dim(-1) == 1) return mask;
  n.require(Check::AtMost, mask->dim(-1), keys, "the mask must be no longer than the keys");
  return n.pad(mask, mask->rank() - 1, keys, mask->dtype() == DType::Bool ? 0 : -HUGE_VAL);
}

Value exported_scores(NodeContext& n, Value attention) {
  const int64_t mode = n.integer("qk_matmul_output_mode", 0);
  if (mode < 0 || mode > 3) reject("'qk_matmul_output_mode' must be from 0 to 3, found {}", mode);
  if (!n.wants_output(3)) return nullptr;
  const AttentionSteps steps =
      decompose_attention(n, *attention->as<op::Attention>(), attention->inputs);
  return n.cast(std::array{steps.scaled, steps.capped, steps.logits, steps.weights}[mode],
                attention->dtype());
}

Outputs standard_attention(NodeContext& n) {
  for (const char* name : {"softmax_precision", "q_num_heads", "kv_num_heads"}) n.ignore(name);
  if (n.has_input(4) != n.has_input(5)) reject("past keys and past values must come together");
  const bool is_packed = n.input(0)->rank() == 3;
  const auto heads_of = [&](int index, std::string_view count) {
    return is_packed ? split_heads(n, n.input(index, 3), head_count(n, count)) : n.input(index, 4);
  };
  const auto after_past = [&](int index, Value x) {
    return n.has_input(index) ? n.concat({n.input(index, 4), x}, 2) : x;
  };
  const Value q = heads_of(0, "q_num_heads");
  const Value k = after_past(4, heads_of(1, "kv_num_heads")),
              v = after_past(5, heads_of(2, "kv_num_heads"));

  ScoreBias bias(n, q, k);
  if (n.has_input(3)) {
    const Value mask = mask_of(n, k->dim(2));
    mask->dtype() == DType::Bool ? bias.hide(mask, -HUGE_VAL) : bias.add(mask);
  }
  // The tokens before the first query: those of the past or, in a static cache, all that are in use
  // but the queries' own.
  Value past = n.size(n.has_input(4) ? n.input(4)->dim(2) : 0);
  if (n.has_input(6)) {
    const Value lengths = n.unsqueeze(
        n.conform(n.input(6), {q->dim(0)}, "there must be a key length for each sequence"),
        {1, 2, 3});
    bias.hide(n.apply(Less, {bias.key(), lengths}), -HUGE_VAL);
    if (!n.has_input(4)) past = n.apply(Sub, {lengths, n.size(q->dim(2))});
  }
  if (n.flag("is_causal")) bias.hide_future(past, -HUGE_VAL);
  for (const bool is_left : {true, false}) {
    const std::string_view name = is_left ? "left_window_size" : "right_window_size";
    const int64_t window = n.integer(name, -1);
    if (window < -1) reject("'{}' must be at least zero, or -1 for none, found {}", name, window);
    if (window == -1) continue;
    const Formula behind = n(bias.query(past)) - bias.key();
    bias.hide(is_left ? behind <= window : behind >= -window, -HUGE_VAL);
  }

  const bool adds_mask = n.has_input(3) && n.input(3)->dtype() != DType::Bool;
  const Value result =
      n.biased_attention(q, k, n.cast(v, q->dtype()), bias.value(),
                         {.scale = scale_for(n, q),
                          .zero_hidden_rows = true,
                          .softcap = std::max(n.real("softcap", 0), 0.0),
                          .rounds_masks = adds_mask && is_narrow_float(q->dtype())});
  return Values{is_packed ? join_heads(n, result) : n.transpose(result, {0, 2, 1, 3}), k, v,
                exported_scores(n, result)};
}

/// The subgraphs are spelled out between two matmuls. The pass that recognises attention then makes
/// the scores' function part of a fused kernel, where it has a form that the kernels take.
Value flex_attention(NodeContext& n) {
  const Value q = n.input(0, 4);
  const DType wide = widened(q->dtype());
  const auto for_each_head = [&](int index) {
    const Formula x = n(n.input(index, 4));
    const Dim heads_per_group = n.divide_evenly(
        q->dim(1), x->dim(1), "the key and value heads must divide the query heads");
    return x.unsqueeze({2})
        .broadcast({q->dim(0), x->dim(1), heads_per_group, x->dim(2), x->dim(3)})
        .reshape({q->dim(0), q->dim(1), x->dim(2), x->dim(3)});
  };
  const auto modified = [&](std::string_view name, Value x) {
    const auto body = n.find<onnx::Subgraph>(name);
    if (!body) return x;
    const Value result = n.call(**body, x);
    if (result->dtype() != x->dtype())
      reject("'{}' must give {}, found {}", name, x->dtype(), result->dtype());
    return n.conform(result, x->shape(), "a subgraph must keep the shape of the scores");
  };
  const auto stated = n.find<float>("scale");
  const Formula scores =
      n(n.matmul(q, n.transpose(for_each_head(1)), wide)) * (stated ? *stated : scale_for(n, q));
  const Value logits = modified("score_mod", scores.as(n.dtype("softmax_precision", wide)));
  const Value weights = modified("prob_mod", n.softmax(logits, {3}));
  return n.matmul(n.cast(weights, q->dtype()), for_each_head(2));
}

const Registration kAttentionOperators([](Domains& to) {
  to.standard.add("Attention", 23, standard_attention);
  to.preview.add("FlexAttention", 1, flex_attention);
  to.preview.limit("FlexAttention",
                   "It is one kernel where `score_mod` only scales, caps, clamps, adds or masks, "
                   "and there is no `prob_mod`");
});

}  // namespace
}  // namespace kiln
