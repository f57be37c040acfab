#include "import/registry.h"

namespace kiln {
namespace {

using enum ScalarOp;

Value gelu(NodeContext& n) {
  const std::string form = n.find<std::string>("approximate").value_or("none");
  if (form != "none" && form != "tanh")
    reject("'approximate' must be none or tanh, found {}", form);
  return n.apply(form == "tanh" ? GeluTanh : Gelu, {n.input(0)});
}

Value biased_input(NodeContext& n) {
  return n.has_input(1) ? n.apply(Add, {n.input(0), n.input(1, 1)}) : n.input(0);
}

Value leak(NodeContext& n, Operand slope) {
  const Value x = n.input(0);
  return n.apply(Select, {n.apply(Less, {x, 0.0}), n.apply(Mul, {x, slope}), x});
}

Value hard_sigmoid(NodeContext& n, double slope, double offset) {
  const Value line = n.apply(Add, {n.apply(Mul, {n.input(0), slope}), offset});
  return n.apply(Min, {n.apply(Max, {line, 0.0}), 1.0});
}

Value swish(NodeContext& n, float default_alpha) {
  const Value x = n.input(0);
  return n.apply(Mul, {x, n.apply(Sigmoid, {n.apply(Mul, {x, n.real("alpha", default_alpha)})})});
}

}  // namespace

void add_activation_operators(Domain& standard, Domain& microsoft) {
  standard.add("Relu", 1, [](NodeContext& n) { return n.apply(Max, {n.input(0), 0.0}); });
  standard.add("LeakyRelu", 1, [](NodeContext& n) { return leak(n, n.real("alpha", 0.01F)); });
  standard.add("PRelu", 7, [](NodeContext& n) { return leak(n, n.input(1)); });
  standard.add("HardSigmoid", 1, [](NodeContext& n) {
    return hard_sigmoid(n, n.real("alpha", 0.2F), n.real("beta", 0.5F));
  });
  standard.add("HardSwish", 14, [](NodeContext& n) {
    return n.apply(Mul, {n.input(0), hard_sigmoid(n, 1.0 / 6, 0.5)});
  });
  standard.add("Swish", 24, [](NodeContext& n) { return swish(n, 1); });
  standard.add("Gelu", 20, gelu);

  microsoft.add("Gelu", 1, [](NodeContext& n) { return n.apply(Gelu, {n.input(0)}); });
  microsoft.add("BiasGelu", 1, [](NodeContext& n) { return n.apply(Gelu, {biased_input(n)}); });
  microsoft.add("FastGelu", 1, [](NodeContext& n) { return n.apply(GeluTanh, {biased_input(n)}); });
  microsoft.add("QuickGelu", 1, [](NodeContext& n) { return swish(n, 1.702F); });
}

}  // namespace kiln
