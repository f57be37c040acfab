#include <cmath>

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

Value cast_input(NodeContext& n, DType dtype) {
  n.ignore("saturate"), n.ignore("round_mode");  // These concern 8-bit floats alone.
  return n.cast(n.input(0), dtype);
}

Value clip(NodeContext& n) {
  Value x = n.input(0);
  for (const auto& [function, name, index] :
       {std::tuple(Max, "min", 1), std::tuple(Min, "max", 2)}) {
    if (n.has_input(index)) x = n.apply(function, {x, n.input(index)});
    if (const auto bound = n.find<float>(name)) x = n.apply(function, {x, *bound});
  }
  return x;
}

Value is_infinite(NodeContext& n) {
  const Value x = n.input(0);
  const auto detect = [&](std::string_view name, double infinity) {
    return n.flag(name, true) ? n.apply(Equal, {x, infinity})
                              : n.splat({DType::Bool, x->shape()}, 0);
  };
  return n.apply(Or, {detect("detect_negative", -HUGE_VAL), detect("detect_positive", HUGE_VAL)});
}

Outputs dropout(NodeContext& n) {
  n.ignore("seed"), n.ignore("ratio"), n.ignore("is_test");
  const bool drops = n.has_input(2) && n.number(2) != 0 && (!n.has_input(1) || n.number(1) != 0);
  if (drops) reject("training mode is not supported");
  n.optional_input(1);
  const Value x = n.input(0);
  return Values{x, n.splat({n.opset() < 10 ? x->dtype() : DType::Bool, x->shape()}, 1)};
}

}  // namespace

void add_elementwise_operators(Domain& standard) {
  for (const auto& [name, function] :
       std::initializer_list<std::pair<const char*, ScalarOp>>{{"Abs", Abs},
                                                               {"Ceil", Ceil},
                                                               {"Cos", Cos},
                                                               {"Erf", Erf},
                                                               {"Exp", Exp},
                                                               {"Floor", Floor},
                                                               {"IsNaN", IsNan},
                                                               {"Log", Log},
                                                               {"Neg", Neg},
                                                               {"Not", Not},
                                                               {"Round", Round},
                                                               {"Sigmoid", Sigmoid},
                                                               {"Sign", Sign},
                                                               {"Sin", Sin},
                                                               {"Sqrt", Sqrt},
                                                               {"Tanh", Tanh}}) {
    standard.add(name, 1, unary(function));
  }
  standard.add("Add", 1, binary(Add));
  standard.add("Sub", 1, binary(Sub));
  standard.add("Mul", 1, binary(Mul));
  standard.add("Div", 1, binary(Div));
  standard.add("Pow", 1, power);
  standard.add("Mod", 10, [](NodeContext& n) { return binary(n.flag("fmod") ? Fmod : Mod)(n); });
  standard.add("Reciprocal", 1, [](NodeContext& n) { return n.apply(Div, {1.0, n.input(0)}); });
  standard.add("Min", 1, [](NodeContext& n) { return combine_all(n, Min); });
  standard.add("Max", 1, [](NodeContext& n) { return combine_all(n, Max); });
  standard.add("Sum", 1, [](NodeContext& n) { return combine_all(n, Add); });
  standard.add("Mean", 1, [](NodeContext& n) {
    return n.apply(Div, {combine_all(n, Add), static_cast<double>(n.all_inputs().size())});
  });
  standard.add("Clip", 1, clip);

  standard.add("Equal", 1, binary(Equal));
  standard.add("Less", 1, binary(Less));
  standard.add("LessOrEqual", 12, binary(LessEqual));
  standard.add("Greater", 1, mirrored(Less));
  standard.add("GreaterOrEqual", 12, mirrored(LessEqual));
  standard.add("IsInf", 10, is_infinite);
  standard.add("And", 1, binary(And));
  standard.add("Or", 1, binary(Or));
  standard.add("Xor", 1, [](NodeContext& n) { return n.apply(Not, {binary(Equal)(n).values[0]}); });
  standard.add("Where", 9, [](NodeContext& n) {
    return n.apply(Select, {n.input(0), n.input(1), n.input(2)});
  });

  standard.add("Cast", 6,
               [](NodeContext& n) { return cast_input(n, dtype_from_onnx(n.get<int64_t>("to"))); });
  standard.add("CastLike", 15, [](NodeContext& n) { return cast_input(n, n.input(1)->dtype()); });
  standard.add("Identity", 1, [](NodeContext& n) { return n.input(0); });
  standard.add("Dropout", 1, dropout);
}

}  // namespace kiln
