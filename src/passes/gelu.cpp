// GELU is x (1 + f(p(x))) / 2, for f of erf or tanh and a polynomial p, in any order of factors.

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "passes/match.h"
#include "passes/rules.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// Coefficients, from the constant one upward.
using Cubic = std::array<double, 4>;

std::optional<Cubic> as_cubic(Value node, Value x, int depth = 0) {
  if (node == x) return Cubic{0, 1};
  if (const auto number = splat_value(node)) return Cubic{*number};
  if (depth <= 6 && node->applies(Neg)) {
    auto terms = as_cubic(node->inputs[0], x, depth + 1);
    if (terms) std::ranges::transform(*terms, terms->begin(), std::negate());
    return terms;
  }
  if (depth > 6 || !(node->applies(Add) || node->applies(Mul) || match_scaling(node)))
    return std::nullopt;
  auto left = as_cubic(node->inputs[0], x, depth + 1),
       right = as_cubic(node->inputs[1], x, depth + 1);
  if (!left || !right) return std::nullopt;
  if (node->applies(Div)) right->front() = 1 / right->front();
  Cubic result{};
  for (int i = 0; i < 4; ++i) {
    if (node->applies(Add)) {
      result[i] = (*left)[i] + (*right)[i];
      continue;
    }
    for (int j = 0; j < 4; ++j) {
      const double term = (*left)[i] * (*right)[j];
      if (term == 0) continue;
      if (i + j > 3) return std::nullopt;
      result[i + j] += term;
    }
  }
  return result;
}

/// Whether the coefficients differ only as much as exporters' digits and the type's rounding do.
bool is_close(const Cubic& found, const Cubic& exact, DType dtype) {
  const double tolerance = dtype == DType::BF16  ? 0x1p-6
                           : dtype == DType::F16 ? 0x1p-9
                           : dtype == DType::F32 ? 4e-6
                                                 : 1e-14;
  return std::ranges::equal(found, exact,
                            [&](double a, double b) { return std::fabs(a - b) <= tolerance * b; });
}

/// Which GELU has `gate` as its 1 + f(p(x)).
std::optional<ScalarOp> match_gate(Value gate, Value x) {
  const auto sum = match_with_number(gate, Add);
  if (!sum || sum->number != 1 || !(sum->value->applies(Erf) || sum->value->applies(Tanh)))
    return std::nullopt;
  const double slope = std::sqrt(2 / std::numbers::pi);
  const bool is_exact = sum->value->applies(Erf);
  const Cubic expected =
      is_exact ? Cubic{0, 1 / std::numbers::sqrt2} : Cubic{0, slope, 0, 0.044715 * slope};
  const auto argument = as_cubic(sum->value->inputs[0], x);
  if (!argument || !is_close(*argument, expected, x->dtype())) return std::nullopt;
  return is_exact ? Gelu : GeluTanh;
}

/// `value` as itself and, if it is scaled, as what is scaled.
std::vector<WithNumber> readings_of(Value value) {
  const auto scaling = match_scaling(value);
  return scaling ? std::vector{WithNumber{value, 1}, *scaling} : std::vector{WithNumber{value, 1}};
}

Value recognise_gelu(Rewriter& b, Value node) {
  if (!node->applies(Mul)) return nullptr;
  for (const int side : {0, 1}) {
    const WithNumber gate = readings_of(node->inputs[side]).back();
    for (const WithNumber& x : readings_of(node->inputs[1 - side])) {
      const auto function = match_gate(gate.value, x.value);
      // If the half is still to come, the algebra will cancel this factor against it.
      if (function)
        return b.apply(Mul, {b.apply(*function, {x.value}), 2 * gate.number * x.number});
    }
  }
  return nullptr;
}

}  // namespace

Rules gelu_rules() { return {recognise_gelu}; }

}  // namespace kiln
