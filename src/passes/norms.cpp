#include "passes/match.h"
#include "passes/rules.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// What is left of a statistic without its broadcast and casts.
Value statistic(Value value) {
  return without_float_casts(without<op::Broadcast>(without_float_casts(value)));
}

const op::Reduce* as_mean(Value value) {
  const auto* reduce = value->as<op::Reduce>();
  return reduce && reduce->reducer == Reducer::Mean ? reduce : nullptr;
}

/// The norm whose divisor is `factor`, if that is rsqrt(mean(x * x) + epsilon).
std::optional<op::Norm> match_inverse_rms(Value factor, Value x) {
  if (!factor->applies(Rsqrt)) return std::nullopt;
  const Value radicand = without_float_casts(factor->inputs[0]);
  const auto [squares, epsilon] =
      match_with_number(radicand, Add).value_or(WithNumber{radicand, 0});
  const Value mean = without_float_casts(squares);
  if (!as_mean(mean)) return std::nullopt;
  const Value square = without_float_casts(mean->inputs[0]);
  if (!square->applies(Mul) || square->inputs[0] != square->inputs[1]) return std::nullopt;
  if (without_float_casts(square->inputs[0]) != without_float_casts(x)) return std::nullopt;
  return op::Norm{as_mean(mean)->axes, epsilon, false};
}

Value recognise_rms_norm(Rewriter& b, Value node) {
  if (!node->applies(Mul)) return nullptr;
  for (const int side : {0, 1}) {
    const Value x = node->inputs[side];
    if (const auto norm = match_inverse_rms(statistic(node->inputs[1 - side]), x))
      return b.norm(x, *norm);
  }
  return nullptr;
}

/// LayerNorm is the RMS norm of x - mean(x).
Value recognise_centring(Rewriter& b, Value node) {
  const auto* norm = node->as<op::Norm>();
  const Value difference = norm ? without_float_casts(node->inputs[0]) : nullptr;
  if (!difference || !difference->applies(Sub)) return nullptr;
  const Value x = difference->inputs[0], mean = statistic(difference->inputs[1]);
  if (!as_mean(mean) || as_mean(mean)->axes != norm->axes) return nullptr;
  if (without_float_casts(mean->inputs[0]) != without_float_casts(x)) return nullptr;
  return b.cast(b.norm(x, {norm->axes, norm->epsilon, true}), node->dtype());
}

}  // namespace

Rules norm_rules() { return {recognise_rms_norm, recognise_centring}; }

}  // namespace kiln
