// Attention is matmul(softmax(scores), v), where the scores are a matmul under any sequence of
// scalings, additions and fillings.

#include <cmath>

#include "passes/match.h"
#include "passes/rules.h"
#include "support/algorithm.h"

namespace graphkiln {
namespace {

using enum ScalarOp;

/// The operations between the first matmul and the softmax, from the matmul on.
using ScoreChain = Values;

/// Whether putting `filler` in a score's place is the same as adding it, in float32.
bool absorbs_scores(Value filler) { return splat_value(filler).value_or(0) <= -1e30; }

/// The operands through which scores may reach `node`.
Values score_operands(Value node) {
  if (match_scaling(node) || without_float_casts(node) != node) return {node->inputs[0]};
  if (node->applies(Add)) return node->inputs;
  if (node->applies(Select) && absorbs_scores(node->inputs[2])) return {node->inputs[1]};
  if (node->applies(Select) && absorbs_scores(node->inputs[1])) return {node->inputs[2]};
  return {};
}

std::optional<ScoreChain> find_scores(const Rewriter& b, Value node, int depth = 0) {
  if (!b.is_used_once(node) || depth > 12) return std::nullopt;
  if (node->is<op::MatMul>() && node->inputs.size() == 2) return ScoreChain{node};
  for (const Value operand : score_operands(node)) {
    if (const auto chain = find_scores(b, operand, depth + 1)) return joined(*chain, {node});
  }
  return std::nullopt;
}

/// scale * matmul + bias, where a null bias is zero.
struct Scores {
  double scale = 1;
  Value bias = nullptr;
};

Scores summarise(Rewriter& b, const ScoreChain& chain, DType wide) {
  Scores scores;
  for (size_t i = 1; i < chain.size(); ++i) {
    const Value step = chain[i];
    const Values& in = step->inputs;
    if (const auto scaling = match_scaling(step)) {
      scores.scale *= scaling->number;
      if (scores.bias) scores.bias = b.apply(Mul, {scores.bias, scaling->number});
    } else if (step->applies(Add)) {
      const Value term = b.cast(in[in[0] == chain[i - 1] ? 1 : 0], wide);
      scores.bias = scores.bias ? b.apply(Add, {scores.bias, term}) : term;
    } else if (step->applies(Select)) {
      const Value kept = scores.bias ? scores.bias : b.scalar(wide, 0);
      const auto arm = [&](Value x) { return x == chain[i - 1] ? kept : b.cast(x, wide); };
      scores.bias = b.apply(Select, {in[0], arm(in[1]), arm(in[2])});
    }
  }
  return scores;
}

/// Moves any positive factors of `x`, even from behind views, into `scale`.
Value take_out_scale(Rewriter& b, Value x, double& scale) {
  if (const auto scaling = match_scaling(x); scaling && scaling->number > 0) {
    scale *= scaling->number;
    return take_out_scale(b, scaling->value, scale);
  }
  return x->is_view() ? b.same_view(x, take_out_scale(b, x->inputs[0], scale)) : x;
}

/// [B, G, T, D], if `x` repeats each of those heads for a group of query heads.
Value without_repeated_heads(Rewriter& b, Value x) {
  const Value repeated = without<op::Reshape>(x);
  if (!repeated->is<op::Broadcast>() || repeated->rank() != 5) return x;
  const Shape &in = repeated->inputs[0]->shape(), &out = repeated->shape();
  if (in != collapsed(out, {2}) || x->shape() != Shape{out[0], out[1] * out[2], out[3], out[4]})
    return x;
  return b.squeeze(repeated->inputs[0], {2});
}

/// The operand of select(is_nan(p), 0, p), which exporters add for rows with no visible key.
Value without_nan_guard(Value node) {
  const bool is_guard = node->applies(Select) && node->inputs[0]->applies(IsNan) &&
                        node->inputs[0]->inputs[0] == node->inputs[2] &&
                        splat_value(node->inputs[1]) == 0.0;
  return is_guard ? node->inputs[2] : node;
}

/// Batch axes of any number as a batch and heads.
Value with_heads(Rewriter& b, Value x, const Shape& batch) {
  const Shape matrix = {x->dim(-2), x->dim(-1)};
  x = b.broadcast(x, joined(batch, matrix));
  if (batch.size() < 2) return b.reshape(x, joined({product(batch), 1}, matrix));
  return b.reshape(x, joined({product(sublist(batch, 0, batch.size() - 1)), batch.back()}, matrix));
}

Value recognise_attention(Rewriter& b, Value node) {
  if (!node->is<op::MatMul>() || node->inputs.size() != 2 || !b.is_used_once(node->inputs[0]))
    return nullptr;
  const Value weights = without_float_casts(node->inputs[0]);
  const Value softmax = without_float_casts(without_nan_guard(weights));
  if (!softmax->is<op::Softmax>() || softmax->as<op::Softmax>()->axes != Axes{node->rank() - 1})
    return nullptr;
  const auto chain = find_scores(b, softmax->inputs[0]);
  if (!chain) return nullptr;

  // Exports in mixed precision widen some of the three. The narrow type serves if all began in it.
  const Values& factors = chain->front()->inputs;
  const Values qkv = mapped(Values{factors[0], factors[1], node->inputs[1]}, without_float_casts);
  const bool agree = qkv[0]->dtype() == qkv[1]->dtype() && qkv[0]->dtype() == qkv[2]->dtype();
  const DType dtype =
      agree && size_of(qkv[0]->dtype()) < size_of(node->dtype()) ? qkv[0]->dtype() : node->dtype();

  auto [scale, bias] = summarise(b, *chain, widened(dtype));
  const Shape batch = sublist(node->shape(), 0, node->rank() - 2);
  const Value q = with_heads(b, b.cast(take_out_scale(b, factors[0], scale), dtype), batch);
  const Value k =
      with_heads(b, b.transpose(b.cast(take_out_scale(b, factors[1], scale), dtype)), batch);
  const Value v = with_heads(b, b.cast(node->inputs[1], dtype), batch);
  if (bias) bias = with_heads(b, b.broadcast(bias, softmax->shape()), batch);
  const Value result = b.attention(q, k, v, bias, {scale, without_nan_guard(weights) != weights});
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

}  // namespace

Rules attention_rules() { return {recognise_attention, share_heads}; }

}  // namespace graphkiln
