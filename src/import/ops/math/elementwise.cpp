// Add, Exp, Less, Where and the other elementwise operators, except the activations.

#include <cmath>
#include <limits>

#include "import/ops/nn/softmax.h"
#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// Before opset 7, the second operand could line up with the first from any axis.
Value second_operand(NodeContext& n) {
  const Value y = n.input(1);
  if (n.opset() >= 7) return y;
  n.ignore("broadcast");
  const auto axis = n.find<int64_t>("axis");
  if (!axis) return y;
  const int rank = n.input(0)->rank();
  return n.unsqueeze(y, sequence(y->rank(), rank - to_axis(*axis, rank)));
}

Importer unary(ScalarOp function) {
  return [=](NodeContext& n) { return n.apply(function, {n.input(0)}); };
}

Importer binary(ScalarOp function) {
  return [=](NodeContext& n) { return n.apply(function, {n.input(0), second_operand(n)}); };
}

Importer mirrored(ScalarOp function) {
  return [=](NodeContext& n) { return n.apply(function, {second_operand(n), n.input(0)}); };
}

Value combine_all(NodeContext& n, ScalarOp function) {
  Value result = nullptr;
  for (const Value x : n.all_inputs()) result = result ? n.apply(function, {result, x}) : x;
  return result;
}

Value power(NodeContext& n) {
  const Value base = n.input(0), exponent = second_operand(n);
  if (base->dtype() == exponent->dtype()) return n.apply(Pow, {base, exponent});
  DType common = widened(base->dtype());
  if (!is_float(common) && is_float(exponent->dtype())) common = DType::F64;
  return n.cast(n.apply(Pow, {n.cast(base, common), n.cast(exponent, common)}), base->dtype());
}

Value clip(NodeContext& n) {
  constexpr float kGreatest = std::numeric_limits<float>::max();
  Value x = n.input(0);
  for (const auto& [function, name, index, old_default] :
       {std::tuple(Max, "min", 1, -kGreatest), std::tuple(Min, "max", 2, kGreatest)}) {
    // A bound that is written as a list of one must not give a scalar an axis.
    if (n.has_input(index))
      x = n.apply(function, {x, x->rank() == 0 ? n.scalar_input(index) : n[index]});
    std::optional<float> bound = n.find<float>(name);
    if (!bound && !n.has_input(index) && n.opset() < 11 && is_float(x->dtype()))
      bound = old_default;
    if (bound) x = n.apply(function, {x, *bound});
  }
  return x;
}

Value is_infinite(NodeContext& n) {
  const Value x = n.widen(n.input(0));
  const auto detect = [&](std::string_view name, double infinity) {
    return n.flag(name, true) ? n.apply(Equal, {x, infinity})
                              : n.splat({DType::Bool, x->shape()}, 0);
  };
  return n.apply(Or, {detect("detect_negative", -HUGE_VAL), detect("detect_positive", HUGE_VAL)});
}

Outputs dropout(NodeContext& n) {
  n.ignore("seed");
  n.ignore("ratio");
  n.ignore("is_test");
  const bool drops = n.has_input(2) && n.number(2) != 0 && (!n.has_input(1) || n.number(1) != 0);
  if (drops) reject("training mode is not supported");
  n.optional_input(1);
  const Value x = n.input(0);
  return Values{x, n.splat({n.opset() < 10 ? x->dtype() : DType::Bool, x->shape()}, 1)};
}

Value shift_bits(NodeContext& n) {
  n.get<std::string>("direction");
  if (n.choice("direction", {"LEFT", "RIGHT"}) == "LEFT") return n[0].zip(ShiftLeft, n[1]);
  if (!is_signed(n[0]->dtype())) return n[0].zip(ShiftRight, n[1]);
  // A count that is negative or too large leaves only copies of the sign bit.
  const int most = bits_of(n[0]->dtype()) - 1;
  return n[0].zip(ShiftRight, (n[1] < 0).choose(most, n[1].min(most)));
}

Value modulo(NodeContext& n) {
  if (n.flag("fmod")) return n[0].zip(Fmod, n[1]);
  const Formula rest = n[0] % n[1];
  if (!is_float(rest->dtype())) return rest;
  // Even a zero has the sign of the divisor.
  return rest.equals(0).choose((n[1] < 0).choose(rest.like(-0.0), 0), rest);
}

const Registration kElementwiseOperators([](Domains& to) {
  for (const auto& [name, function] : std::initializer_list<std::pair<const char*, ScalarOp>>{
           {"Abs", Abs},   {"Acos", Acos},   {"Acosh", Acosh}, {"Asin", Asin}, {"Asinh", Asinh},
           {"Atan", Atan}, {"Atanh", Atanh}, {"Cosh", Cosh},   {"Sinh", Sinh}, {"Tan", Tan},
           {"Ceil", Ceil}, {"Cos", Cos},     {"Erf", Erf},     {"Exp", Exp},   {"Floor", Floor},

           {"Neg", Neg},   {"Not", Not},     {"Round", Round},

           {"Sign", Sign}, {"Sin", Sin},     {"Sqrt", Sqrt}}) {
    to.standard.add(name, 1, unary(function));
  }
  to.standard.add("Add", 1, binary(Add));
  to.standard.add("Sub", 1, binary(Sub));
  to.standard.add("Mul", 1, binary(Mul));
  to.standard.add("Div", 1, binary(Div));
  to.standard.add("Pow", 1, power);
  to.standard.add("Mod", 10, modulo);
  to.standard.add("Log", 1, [](NodeContext& n) { return logarithm(n, n.input(0)); });
  to.standard.add("Log1p", 29, unary(Log1p));
  to.standard.add("Expm1", 29, unary(Expm1));
  to.standard.add("Reciprocal", 1, [](NodeContext& n) { return n.apply(Div, {1.0, n.input(0)}); });
  to.standard.add("Min", 1, [](NodeContext& n) { return combine_all(n, Min); });
  to.standard.add("Max", 1, [](NodeContext& n) { return combine_all(n, Max); });
  to.standard.add("Sum", 1, [](NodeContext& n) { return combine_all(n, Add); });
  to.standard.add("Mean", 1, [](NodeContext& n) {
    return n.apply(Div, {combine_all(n, Add), static_cast<double>(n.all_inputs().size())});
  });
  to.standard.add("Clip", 1, clip);

  to.standard.add("Equal", 1, binary(Equal));
  to.standard.add("Less", 1, binary(Less));
  to.standard.add("LessOrEqual", 12, binary(LessEqual));
  to.standard.add("Greater", 1, mirrored(Less));
  to.standard.add("GreaterOrEqual", 12, mirrored(LessEqual));
  to.standard.add("IsInf", 10, is_infinite);
  to.standard.add("And", 1, binary(And));
  to.standard.add("Or", 1, binary(Or));
  to.standard.add("Xor", 1,
                  [](NodeContext& n) { return n.apply(Not, {binary(Equal)(n).values[0]}); });
  to.standard.add("Where", 9, [](NodeContext& n) {
    return n.apply(Select, {n.input(0), n.input(1), n.input(2)});
  });

  to.standard.add("Identity", 1, [](NodeContext& n) { return n.input(0); });
  to.standard.add("Dropout", 1, dropout);
  to.standard.limit("Dropout", "Training mode is refused");
  to.standard.add("IsNaN", 1, [](NodeContext& n) { return n[0].wide().map(IsNan); });
  to.standard.add("BitwiseAnd", 18, binary(BitAnd));
  to.standard.add("BitwiseOr", 18, binary(BitOr));
  to.standard.add("BitwiseXor", 18, binary(BitXor));
  to.standard.add("BitwiseNot", 18, [](NodeContext& n) { return n[0].zip(BitXor, Dim(-1)); });
  to.standard.add("BitShift", 11, shift_bits);
  to.microsoft.add("BiasAdd", 1, [](NodeContext& n) { return n[0] + n.input(1, 1) + n[2]; });
});

}  // namespace
}  // namespace kiln
