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
/// How many nodes down a proof about a term looks.
constexpr int kDeepestProof = 8;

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

bool has_element(const Tensor& tensor, const std::function<bool(double)>& test) {
  constexpr int64_t kChunk = 1 << 12;
  std::vector<double> chunk;
  for (int64_t first = 0; first < tensor.count(); first += kChunk) {
    chunk.resize(std::min(kChunk, tensor.count() - first));
    tensor.read<double>(first, chunk);
    if (std::ranges::any_of(chunk, test)) return true;
  }
  return false;
}

/// Whether the graph shows that every element is zero or, for `truth`, that none is.
bool is_always(Value x, bool truth, int depth) {
  if (const auto* constant = x->as<op::Constant>())
    return !has_element(constant->value, [&](double element) { return (element != 0) != truth; });
  const auto holds = [&](int operand, bool wanted) {
    return depth > 0 && is_always(x->inputs[operand], wanted, depth - 1);
  };
  // A cast may round a number to zero, but makes nothing else of a zero.
  if (x->is_view() || (x->applies(ScalarOp::Cast) && !truth)) return holds(0, truth);
  if (x->applies(ScalarOp::Not)) return holds(0, !truth);
  return x->applies(ScalarOp::Select) &&
         ((holds(1, truth) && holds(0, true)) || (holds(2, truth) && holds(0, false)));
}

/// The operands whose magnitudes can reach a node's result.
Values magnitudes_in(Value node) {
  if (node->is<op::Gather>()) return {node->inputs[0]};
  const bool passes_them_on = node->is_view() || node->is<op::Elementwise, op::Concat, op::Fill>();
  return passes_them_on ? node->inputs : Values();
}

/// The nodes whose magnitudes can reach a term.
Values magnitudes_behind(Value term) {
  Values cone;
  const auto visit = [&](Value node) {
    if (node->dtype() != DType::Bool) find_or_append(cone, node);
  };
  visit(term);
  for (size_t i = 0; i < cone.size(); ++i) std::ranges::for_each(magnitudes_in(cone[i]), visit);
  return cone;
}

bool is_huge(double x) { return std::fabs(x) >= kSmallestHidingGap / 2; }

}  // namespace

bool is_all_zeros(Value term) { return is_always(term, false, kDeepestProof); }

bool may_hide_keys(Value term) {
  return std::ranges::any_of(magnitudes_behind(term), [](Value node) {
    const auto* constant = node->as<op::Constant>();
    return node->is<op::Input>() || node->applies(ScalarOp::Log) ||
           (constant && has_element(constant->value, is_huge));
  });
}

std::optional<double> smallest_penalty(Value term) {
  std::optional<double> smallest;
  const auto note = [&](double x) {
    if (is_huge(x)) smallest = std::min(smallest.value_or(HUGE_VAL), std::fabs(x));
    return false;
  };
  for (const Value node : magnitudes_behind(term)) {
    if (const auto* constant = node->as<op::Constant>()) has_element(constant->value, note);
    if (node->applies(ScalarOp::Log) || (node->is<op::Input>() && is_float(node->dtype())))
      note(HUGE_VAL);
  }
  return smallest;
}

double small_score(const op::Attention& attention) {
  return (kSmallestHidingGap - kUnderflow) / (kGapPerScore * gain_of(attention.score_mod));
}

double certain_gap(const op::Attention& attention) {
  if (attention.softcap != 0 && std::fabs(attention.softcap) <= small_score(attention))
    return kSmallestHidingGap;
  return std::max(kSmallestHidingGap, attention.score_range * gain_of(attention.score_mod));
}

bool is_zero_or_below(Value term, double limit) {
  return is_zero_or_below(term, limit, kDeepestProof);
}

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
