#include "passes/hidden_keys.h"

#include <algorithm>
#include <cmath>

#include "ir/fold.h"
#include "ir/stored_copy.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// The exponential of minus this is zero in float32.
constexpr double kUnderflow = 128;
/// Scores can narrow a gap from both ends, and rounding their sums with a mask can double that.
constexpr double kGapPerScore = 4;

bool is_zero_or_below(Value term, double limit, int depth) {
  if (const auto number = splat_value(term)) return *number == 0 || *number <= limit;
  const auto holds = [&](Value x) { return depth > 0 && is_zero_or_below(x, limit, depth - 1); };
  if (term->is_view() || is_stored_copy(term))
    return is_zero_or_below(term->inputs[0], limit, depth);
  if (term->applies(ScalarOp::Cast)) return holds(term->inputs[0]);
  if (term->is<op::Concat>())
    return term->inputs.size() == 2 && std::ranges::all_of(term->inputs, holds);
  return term->applies(ScalarOp::Select) && holds(term->inputs[1]) && holds(term->inputs[2]);
}

bool holds_huge_number(const Tensor& tensor) {
  constexpr int64_t kChunk = 1 << 12;
  const auto is_huge = [](double x) { return std::fabs(x) >= kSmallestHidingGap / 2; };
  std::vector<double> chunk;
  for (int64_t first = 0; first < tensor.count(); first += kChunk) {
    chunk.resize(std::min(kChunk, tensor.count() - first));
    tensor.read<double>(first, chunk);
    if (std::ranges::any_of(chunk, is_huge)) return true;
  }
  return false;
}

/// The operands whose magnitudes can reach a node's result.
Values magnitudes_in(Value node) {
  if (node->is<op::Gather>()) return {node->inputs[0]};
  const bool passes_them_on = node->is_view() || node->is<op::Elementwise, op::Concat, op::Fill>();
  return passes_them_on ? node->inputs : Values();
}

}  // namespace

bool may_hide_keys(Value term) {
  Values cone = {term};
  for (size_t i = 0; i < cone.size(); ++i) {
    const Value node = cone[i];
    if (node->dtype() == DType::Bool) continue;
    const auto* constant = node->as<op::Constant>();
    if (node->is<op::Input>() || node->applies(ScalarOp::Log) ||
        (constant && holds_huge_number(constant->value)))
      return true;
    for (const Value operand : magnitudes_in(node)) find_or_append(cone, operand);
  }
  return false;
}

double small_score(const op::Attention& attention) {
  return (kSmallestHidingGap - kUnderflow) / (kGapPerScore * gain_of(attention.score_mod));
}

double certain_gap(const op::Attention& attention) {
  if (attention.softcap != 0 && std::fabs(attention.softcap) <= small_score(attention))
    return kSmallestHidingGap;
  return std::max(kSmallestHidingGap, attention.score_range * gain_of(attention.score_mod));
}

bool is_zero_or_below(Value term, double limit) { return is_zero_or_below(term, limit, 8); }

bool masks_are_zero_or_below(const ScoreMod& mod, const Values& terms, double limit) {
  auto term = terms.begin();
  for (const ScoreStep& step : mod) {
    if (step.kind == ScoreStep::Add && !is_zero_or_below(*term, limit)) return false;
    if (step.kind == ScoreStep::Fill && !(step.number <= limit)) return false;
    if (step.takes_term()) ++term;
  }
  return !clamps(mod);
}

}  // namespace kiln
