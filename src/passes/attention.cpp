#include <cmath>
#include <utility>

#include "passes/attention_pattern.h"
#include "passes/hidden_keys.h"
#include "passes/match.h"
#include "passes/rules.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// Gives `attention` the scale, the cap and the score_mod of a chain of scores, and returns the
/// terms. Only the factors before the first mask are joined.
Values transcribe(Rewriter& b, const Values& chain, DType wide, op::Attention& attention) {
  ScoreMod& mod = attention.score_mod;
  Values terms;
  for (size_t i = 1; i < chain.size(); ++i) {
    const Value step = chain[i], scores = chain[i - 1];
    const auto number = [&] { return splat_value(other_operand(step, scores)).value(); };
    if (const auto scaling = match_scaling(step); scaling && mod.empty()) {
      attention.scale *= scaling->number;
      attention.softcap *= scaling->number;
    } else if (scaling) {
      mod.push_back({ScoreStep::Multiply, scaling->number});
    } else if (step->applies(Tanh)) {
      attention.softcap = 1;
    } else if (step->is<op::Reshape>()) {
      for (Value& term : terms) term = b.reshape(term, step->shape());
    } else if (step->applies(Add)) {
      mod.push_back({ScoreStep::Add});
      terms.push_back(b.cast(other_operand(step, scores), wide));
    } else if (step->applies(Select)) {
      const Value condition = step->inputs[0];
      mod.push_back({ScoreStep::Fill, number()});
      const Value fills = step->inputs[2] == scores ? condition : b.apply(Not, {condition});
      terms.push_back(b.cast(fills, wide));
    } else if (!step->applies(Cast)) {
      mod.push_back({step->applies(Max) ? ScoreStep::Max : ScoreStep::Min, number()});
    }
  }
  return terms;
}

/// Whether the result of the last arithmetic in a chain of scores is held in that type.
bool ends_in(const Values& chain, DType dtype) {
  for (auto step = chain.rbegin(); (*step)->dtype() != dtype; ++step) {
    if (!(*step)->applies(Cast) && !(*step)->is<op::Reshape>()) return false;
  }
  return true;
}

/// Moves any positive factors of `x`, even from behind views, into `scale`.
Value take_out_scale(Rewriter& b, Value x, double& scale) {
  if (const auto scaling = match_scaling(x); scaling && scaling->number > 0) {
    scale *= scaling->number;
    return take_out_scale(b, scaling->value, scale);
  }
  return x->is_view() ? b.same_view(x, take_out_scale(b, x->inputs[0], scale)) : x;
}

bool turns_matrices(Value x) {
  const auto* transpose = x->as<op::Transpose>();
  return transpose && x->rank() >= 2 &&
         transpose->order == joined(sequence(0, x->rank() - 2), {x->rank() - 1, x->rank() - 2});
}

/// PyTorch turns keys as one batch of matrices, which hides what they are from their turning back.
Value before_turning_twice(Value x) {
  const Value turned = turns_matrices(x) ? without<op::Reshape>(x->inputs[0]) : nullptr;
  const bool cancels = turned && turns_matrices(turned) && turned->dim(-1) == x->dim(-2) &&
                       turned->dim(-2) == x->dim(-1);
  return cancels ? turned->inputs[0] : x;
}

/// [B, G, T, D], if `x` repeats each of those heads for a group of query heads.
Value without_repeated_heads(Rewriter& b, Value x) {
  const Value repeated = without<op::Reshape>(before_turning_twice(x));
  if (!repeated->is<op::Broadcast>() || repeated->rank() != 5) return x;
  const Shape &in = repeated->inputs[0]->shape(), &out = repeated->shape();
  if (in != collapsed(out, {2}) || x->shape() != Shape{out[0], out[1] * out[2], out[3], out[4]})
    return x;
  return b.squeeze(repeated->inputs[0], {2});
}

/// Batch axes of any number as a batch and heads.
Value with_heads(Rewriter& b, Value x, const Shape& batch) {
  const Shape matrix = {x->dim(-2), x->dim(-1)};

  if (batch.size() < 2) return b.reshape(x, joined({product(batch), 1}, matrix));
  return b.reshape(x, joined({product(sublist(batch, 0, batch.size() - 1)), batch.back()}, matrix));
}

Value recognise_attention(Rewriter& b, Value node) {
  if (!node->is<op::MatMul>()) return nullptr;
  const AttentionPattern pattern =
      match_attention(node, [&](Value x) { return b.is_used_once(x); });
  if (!pattern.mismatch.empty()) return nullptr;
  const Value product = pattern.scores.front(), logits = pattern.scores.back();

  // Exports in mixed precision widen some of the three. The narrow type serves if all began in it.
  const Values& factors = product->inputs;
  const Values qkv = mapped(Values{factors[0], factors[1], node->inputs[1]}, without_float_casts);
  const bool agree = qkv[0]->dtype() == qkv[1]->dtype() && qkv[0]->dtype() == qkv[2]->dtype();
  const DType dtype =
      agree && size_of(qkv[0]->dtype()) < size_of(node->dtype()) ? qkv[0]->dtype() : node->dtype();

  op::Attention attention{.zero_hidden_rows = pattern.zeroes_nan,
                          .zero_nan_rows = pattern.zeroes_nan};
  Values terms = transcribe(b, pattern.scores, widened(dtype), attention);
  attention.score_range =
      score_range_of(product->dtype()) * std::max(std::fabs(attention.scale), 1.0);
  attention.rounds_masks = is_narrow_float(dtype) && ends_in(pattern.scores, dtype) &&
                           !masks_are_zero_or_below(attention.score_mod, terms, -HUGE_VAL);
  // Each operand has the batch axes of its own matmul, which may be grouped differently.
  const auto batch_of = [](Value x) { return sublist(x->shape(), 0, x->rank() - 2); };
  const Shape batch = batch_of(logits->rank() > node->rank() ? logits : node);
  const auto regroup = [&](Value x, Value user) {
    return with_heads(b, b.broadcast(x, joined(batch_of(user), {x->dim(-2), x->dim(-1)})), batch);
  };
  const Value q = regroup(b.cast(take_out_scale(b, factors[0], attention.scale), dtype), product);
  const Value k =
      regroup(b.transpose(b.cast(take_out_scale(b, factors[1], attention.scale), dtype)), product);
  const Value v = regroup(b.cast(node->inputs[1], dtype), node);
  for (Value& term : terms) term = regroup(term, logits);
  b.origins = pattern.softmax->origins;  // The name by which users know it.
  const Value result = b.attention(q, k, v, terms, attention);
  return b.reshape(b.transpose(b.cast(result, node->dtype()), {0, 2, 1, 3}), node->shape());
}

/// Lets the kernel read shared heads where they are, not from a copy for each query head.
Value share_heads(Rewriter& b, Value node) {
  if (!node->is<op::Attention>()) return nullptr;
  Values inputs = node->inputs;
  for (const int i : {1, 2}) inputs[i] = without_repeated_heads(b, inputs[i]);
  if (inputs == node->inputs || inputs[1]->dim(1) != inputs[2]->dim(1)) return nullptr;
  return b.add(node->op, inputs, node->type);
}

/// How many heads were merged into the batch of `q`, by the views that did so. Otherwise 1.
Dim heads_in_batch(Value q) {
  const Dim &batch = q->dim(0), &size = q->dim(3);
  for (Value x = q; x->is_view() && x->inputs[0]->rank() > 0; x = x->inputs[0]) {
    const Shape& before = x->inputs[0]->shape();
    if (before.back() != size) return exact_div(before.back(), size).value_or(1);
    if (before.size() == 4 && before[1] != 1 && before[0] * before[1] == batch) return before[1];
  }
  return 1;
}

/// PyTorch's MultiheadAttention merges the heads into the batch. No one stride walks such a batch
/// in a packed projection, so the operands and the result would have to be copied.
Value split_merged_heads(Rewriter& b, Value node) {
  if (!node->is<op::Attention>() || node->dim(2) != 1 || node->inputs[0]->dim(3) == 0)
    return nullptr;
  const Dim heads = heads_in_batch(node->inputs[0]);
  if (!heads.is_constant() || heads.offset() < 2) return nullptr;
  const auto batch = exact_div(node->dim(0), heads);
  if (!batch) return nullptr;
  const Values inputs = mapped(
      node->inputs, [&](Value x) { return b.reshape(x, {*batch, heads, x->dim(2), x->dim(3)}); });
  const Value result =
      b.add(node->op, inputs, {node->dtype(), {*batch, node->dim(1), heads, node->dim(3)}});
  return b.reshape(b.transpose(result, {0, 2, 1, 3}), node->shape());
}

/// A model that is given no padding mask often exports one that keeps every key.
Value drop_empty_masks(Rewriter& b, Value node) {
  const Values terms = terms_of(node);
  if (!node->is<op::Attention>() || std::ranges::none_of(terms, is_all_zeros)) return nullptr;
  op::Attention attention = *node->as<op::Attention>();
  Values inputs = sublist(node->inputs, 0, 3);
  auto next_term = terms.begin();
  for (const ScoreStep& step : std::exchange(attention.score_mod, {})) {
    const Value term = step.takes_term() ? *next_term++ : nullptr;
    if (term && is_all_zeros(term)) continue;
    attention.score_mod.push_back(step);
    if (term) inputs.push_back(term);
  }
  return b.add(attention, inputs, node->type);
}

}  // namespace

Rules attention_rules() {
  return {recognise_attention, split_merged_heads, share_heads, drop_empty_masks};
}

}  // namespace kiln
