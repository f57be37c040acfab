// Rewrites and kernels may change a value's last bits. A smooth function of it then changes as
// little, but floor(x * 416 / 704) may change by one, and acos(d / sqrt(p * q)) may become NaN.
// This finds the values that such a reader sees, by walking back from it as far as the matmuls and
// convolutions, whose sums have no order that is written down.

#include "passes/fences.h"

#include <array>
#include <cmath>

#include "ir/fence.h"
#include "passes/match.h"
#include "passes/rewriter.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

bool applies_any(Value node, std::initializer_list<ScalarOp> functions) {
  return node->is<op::Elementwise>() && contains(functions, node->as<op::Elementwise>()->function);
}

bool is_product(Value node) {
  return node->is<op::MatMul, op::Conv, op::Attention, op::Recurrent, op::LinearAttention,
                  op::GroupedMatMul>();
}

bool picks_extreme(Value node) {
  const auto* reduce = node->as<op::Reduce>();
  return reduce && (reduce->reducer == Reducer::Min || reduce->reducer == Reducer::Max);
}

/// Whether targets differ in its last bits whatever they do, as it adds many terms.
bool is_long_sum(Value node) {
  return is_product(node) || node->is<op::Norm, op::Softmax>() ||
         (node->is<op::Reduce>() && is_float(node->dtype()) && !picks_extreme(node));
}

/// Whether it is a step that a matmul or a convolution might take into its weights or its bias.
bool scales_or_shifts(Value node) {
  return applies_any(node, {Add, Sub, Mul}) && std::ranges::any_of(node->inputs, [](Value x) {
           return x->is<op::Broadcast>() || is_made_of_constants(x);
         });
}

/// For each node, whether no rounding can make it negative.
std::vector<bool> find_nonnegative(const Graph& graph) {
  constexpr int kLongestVariance = 1 << 13;  // Of a batch norm.
  std::vector<bool> found(graph.size());
  const auto is_found = [&](Value x) -> bool { return found[x->id]; };
  const auto test = [&](Value node) {
    const Values& in = node->inputs;
    if (const auto* constant = node->as<op::Constant>()) {
      return constant->value.count() <= kLongestVariance &&
             std::ranges::none_of(constant->value.values<double>(), [](double x) { return x < 0; });
    }
    if (node->dtype() == DType::Bool || node->is<op::Softmax>() ||
        applies_any(node, {Abs, Sqrt, Rsqrt, Exp, Sigmoid, Cosh}))
      return true;
    if (node->applies(Mul) && without_float_casts(in[0]) == without_float_casts(in[1])) return true;
    if (const auto power = match_with_number(node, Pow); power && std::fmod(power->number, 2) == 0)
      return true;
    if (node->applies(Max)) return std::ranges::any_of(in, is_found);
    const bool keeps_sign = node->is_view() || node->is<op::Concat, op::Reduce, op::Pool>() ||
                            applies_any(node, {Cast, Select, Add, Mul, Div, Min, Pow});
    return keeps_sign && std::ranges::all_of(in, is_found);
  };
  for (const Value node : graph.nodes()) found[node->id] = test(node);
  return found;
}

/// Whether `y` goes to zero as `x` does.
bool vanishes_with(Value y, Value x, int steps = 4) {
  if (y == x || splat_value(y) == 0) return true;
  const auto vanishes = [&](Value operand) { return vanishes_with(operand, x, steps - 1); };
  if (steps == 0) return false;
  if (y->applies(Mul)) return std::ranges::any_of(y->inputs, vanishes);
  return applies_any(y, {Div, Neg, Expm1}) && vanishes(y->inputs[0]);
}

/// Whether it chooses by the sign of a value between two sides that meet at zero, as LeakyRelu
/// does.
bool is_continuous_select(Value node) {
  if (!node->applies(Select) || !applies_any(node->inputs[0], {Less, LessEqual})) return false;
  const Values& compared = node->inputs[0]->inputs;
  return std::ranges::any_of(std::array{0, 1}, [&](int side) {
    return splat_value(compared[1 - side]) == 0 && vanishes_with(node->inputs[1], compared[side]) &&
           vanishes_with(node->inputs[2], compared[side]);
  });
}

/// The steps of a QuantizeLinear after its division, from the last one back. Otherwise none.
Values quantiser_steps(Value node) {
  if (!node->applies(Cast)) return {};
  Values steps = {node};
  for (const ScalarOp step : {Min, Max, Add, Cast, Round}) {
    if (steps.back()->inputs[0]->applies(step)) steps.push_back(steps.back()->inputs[0]);
  }
  const bool is_quantiser = is_float(node->dtype())
                                ? is_tiny(node->dtype())
                                : steps.back()->applies(Round) && node->inputs[0]->applies(Min);
  return is_quantiser ? steps : Values();
}

class Sensitivity {
 public:
  Sensitivity(const Graph& graph, bool has_later_readers)
      : is_nonnegative_(find_nonnegative(graph)),
        follows_sums_(graph.depends_on(is_long_sum)),
        is_smooth_(find_smooth(graph)),
        is_seen_(graph.size()),
        is_result_(graph.size()),
        is_scaled_or_shifted_(graph.size()) {
    for (const Value output : graph.outputs) {
      is_result_[output->id] = true;
      // What the later graphs do is unknown. A network's layers keep their fusions even so.
      is_seen_[output->id] = has_later_readers && !follows_sums_[output->id];
    }
    for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) visit(*node);
  }

  bool needs_fence(Value node) const {
    if (!is_seen_[node->id] || !is_float(node->dtype()) || is_tiny(node->dtype())) return false;
    // A product is rounded when it is stored, unless a rewrite gives it more work or replaces it.
    if (node->is<op::MatMul>() && node->inputs[0]->dim(-1) == 1) return true;
    if (is_product(node)) return is_scaled_or_shifted_[node->id] && is_result_[node->id];
    if (applies_any(node, {Mul, Div, Pow, Sqrt, Rsqrt}) && !is_narrow_float(node->dtype()))
      return true;
    // Within one operator of the model, 16 bits need not be rounded.
    const bool rounds =
        node->is<op::Elementwise, op::Reduce, op::Norm, op::Softmax>() && !picks_extreme(node) &&
        !applies_any(node, {Cast, Bitcast, Select, Min, Max, Neg, Abs, Sign, Floor, Ceil, Round});
    return rounds && is_narrow_float(node->dtype()) && is_result_[node->id];
  }

  /// The exponent, if it is a power that rewrites make a root of, and its base may be -inf. Only
  /// the power is defined there.
  std::optional<double> root_of_negative(Value node) const {
    const auto power = match_with_number(node, Pow);
    const bool is_root = power && std::fabs(power->number) == 0.5;
    return is_root && !is_nonnegative_[power->value->id] ? std::optional(power->number)
                                                         : std::nullopt;
  }

 private:
  /// The readers that seem to jump, but whose jumps do not count.
  std::vector<bool> find_smooth(const Graph& graph) const {
    std::vector<bool> is_smooth(graph.size());
    std::vector<int> other_uses = graph.use_counts();
    for (const Value node : graph.nodes()) {
      if (is_continuous_select(node) && --other_uses[node->inputs[0]->id] == 0)
        is_smooth[node->inputs[0]->id] = true;
      // A softmax is NaN or not however its own result is rounded.
      if (node->applies(IsNan) && without_float_casts(node->inputs[0])->is<op::Softmax>())
        is_smooth[node->id] = true;
      // No tie in a layer's sums is exact, and a quantised network allows for one step either way.
      if (!follows_sums_[node->id]) continue;
      for (const Value step : quantiser_steps(node)) is_smooth[step->id] = true;
    }
    return is_smooth;
  }

  /// Whether the last bit of this operand can change the result by much more.
  bool is_sensitive(Value node, size_t operand) const {
    if (is_smooth_[node->id]) return false;
    if (node->is<op::Sort, op::Nms>() || (node->is<op::RoiAlign>() && operand == 1)) return true;
    if (!node->is<op::Elementwise>()) return false;
    if (!is_float(node->dtype()) || is_tiny(node->dtype()) ||
        applies_any(node, {Bitcast, Floor, Ceil, Round, Sign, Mod, Fmod, Asin, Acos, Acosh, Atanh}))
      return true;
    // The rest have a pole or the end of their domain at zero, or below.
    if (node->applies(Div)) return operand == 1 && !is_nonnegative_[node->inputs[1]->id];
    const auto power = match_with_number(node, Pow);
    if (power && power->number >= 0 && power->number == std::floor(power->number)) return false;
    return applies_any(node, {Sqrt, Rsqrt, Log, Log1p, Pow}) &&
           !is_nonnegative_[node->inputs[0]->id];
  }

  /// Whether whoever sees the last bits of `node` sees those of its operands too.
  bool passes_on(Value node) const {
    // Dynamic quantisation takes its scale from the extremes of a layer's result.
    if (picks_extreme(node) && node->dtype() == DType::F32) return !follows_sums_[node->id];
    return is_float(node->dtype()) && !is_product(node) && !is_fence(node) && !is_smooth_[node->id];
  }

  void visit(Value node) {
    const bool shows_operands = is_seen_[node->id] && passes_on(node);
    const bool shows_affine_step =
        shows_operands && (node->is_view() || node->applies(Cast) ? is_scaled_or_shifted_[node->id]
                                                                  : scales_or_shifts(node));
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      const int id = node->inputs[i]->id;
      const bool is_other_operator = node->inputs[i]->origins != node->origins;
      if (shows_operands || is_sensitive(node, i)) is_seen_[id] = true;
      if (is_other_operator || (node->is_view() && is_result_[node->id])) is_result_[id] = true;
      if (shows_affine_step) is_scaled_or_shifted_[id] = true;
    }
  }

  // By node.
  std::vector<bool> is_nonnegative_, follows_sums_, is_smooth_, is_seen_;
  std::vector<bool> is_result_;  // Of an operator of the model, and not only a step within one.
  std::vector<bool> is_scaled_or_shifted_;
};

}  // namespace

Graph fence_arithmetic(const Graph& graph, bool has_later_readers) {
  const Sensitivity sensitivity(graph, has_later_readers);
  return Rewriter::rebuild(graph, {.fold_constants = false}, [&](Rewriter& b, Value old) {
    Value node = b.copy(old);
    if (const auto exponent = sensitivity.root_of_negative(old)) {
      const Value is_lowest = b.apply(Equal, {b[old->inputs[0]], -HUGE_VAL});
      node = b.apply(Select, {is_lowest, std::pow(-HUGE_VAL, *exponent), node});
    }
    return sensitivity.needs_fence(old) ? b.add(op::Elementwise{Cast}, {node}, node->type) : node;
  });
}

}  // namespace kiln
