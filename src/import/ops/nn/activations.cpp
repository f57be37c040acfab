// Relu, Sigmoid, Gelu and the other activations.

#include "import/ops/nn/activations.h"

#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

struct ActivationSpec {
  int64_t first_opset;
  std::vector<std::pair<std::string_view, float>> attributes;
  Formula (*function)(Formula x, double first, double second);
};

Formula hard_sigmoid(Formula x, double slope, double offset) {
  return (x * slope + offset).clamp(0, 1);
}
Formula softplus(Formula x) { return x.max(0) + (-x.map(Abs)).map(Exp).map(Log1p); }
Formula swish(Formula x, double alpha) { return x * (x * alpha).map(Sigmoid); }

const std::map<std::string, ActivationSpec>& activations() {
  static const std::map<std::string, ActivationSpec> table = {
      {"Relu", {1, {}, [](Formula x, double, double) { return x.max(0); }}},
      {"Sigmoid", {1, {}, [](Formula x, double, double) { return x.map(Sigmoid); }}},
      {"Tanh", {1, {}, [](Formula x, double, double) { return x.map(Tanh); }}},
      {"LeakyRelu",
       {1,
        {{"alpha", 0.01F}},
        [](Formula x, double alpha, double) { return (x < 0).choose(x * alpha, x); }}},
      {"ThresholdedRelu",
       {1,
        {{"alpha", 1}},
        [](Formula x, double alpha, double) { return (x > alpha).choose(x, 0); }}},
      {"HardSigmoid", {1, {{"alpha", 0.2F}, {"beta", 0.5F}}, hard_sigmoid}},
      {"HardSwish",
       {14, {}, [](Formula x, double, double) { return x * hard_sigmoid(x, 1.0 / 6, 0.5); }}},
      {"Swish",
       {24, {{"alpha", 1}}, [](Formula x, double alpha, double) { return swish(x, alpha); }}},
      {"Elu",
       {1,
        {{"alpha", 1}},
        [](Formula x, double alpha, double) { return (x < 0).choose(x.map(Expm1) * alpha, x); }}},
      {"Celu",
       {12,
        {{"alpha", 1}},
        [](Formula x, double alpha, double) {
          return (x < 0).choose((x / alpha).map(Expm1) * alpha, x);
        }}},
      {"Selu",
       {1,
        {{"alpha", 1.67326319F}, {"gamma", 1.05070102F}},
        [](Formula x, double alpha, double gamma) {
          return (x < 0).choose(x.map(Expm1) * alpha, x) * gamma;
        }}},
      {"Softplus", {1, {}, [](Formula x, double, double) { return softplus(x); }}},
      {"Softsign", {1, {}, [](Formula x, double, double) { return x / (x.map(Abs) + 1); }}},
      {"Mish", {18, {}, [](Formula x, double, double) { return x * softplus(x).map(Tanh); }}},
  };
  return table;
}

Formula gelu(NodeContext& n, const Formula& x) {
  return x.map(n.choice("approximate", {"none", "tanh"}) == "tanh" ? GeluTanh : Gelu);
}

/// The second input of a gated linear unit (GLU), widened.
Formula linear_half(NodeContext& n) {
  if (n[0]->dtype() != n[1]->dtype())
    reject("the operands must have one type, found {} and {}", n[0]->dtype(), n[1]->dtype());
  return n(n.conform(n[1], n[0]->shape(), "the two halves must have one shape")).wide();
}

Value microsoft_swiglu(NodeContext& n) {
  // It asks for one more rounding to the input's type.
  n.ignore("round_activation");
  ClampedSwiglu swiglu{n.real("activation_alpha", 1), n.real("activation_beta", 0), {}};
  if (const auto limit = n.find<float>("limit"); limit > 0) swiglu.limit = limit;
  const Formula x = n[0].wide();
  if (n.has_input(1)) return swiglu(x, linear_half(n)).as(n[0]->dtype());
  const int last = to_axis(-1, x->rank());
  const Dim half = n.divide_evenly(x->dim(last), 2, "the last axis must be even");
  return swiglu(x.slice(last, 0, half), x.slice(last, half, half)).as(n[0]->dtype());
}

Value scaled_silu(NodeContext& n) {
  const Formula x = n[0].wide(), alpha = x.like(n.real("alpha", 1));
  const Formula scaled =
      (x * (n.has_input(1) ? n.scalar_input(1).as(x->dtype()) : alpha)).as(n[0]->dtype());
  return scaled * scaled.map(Sigmoid);
}

Value gated_add(NodeContext& n) {
  const Formula gate = n.has_input(3) ? n(n.matmul(n[2], n.input(3, 2))).map(Sigmoid) : n[2];
  const Shape shape = n[0]->shape();
  return n[0] + n(n.conform(n[1], shape, "the two terms must have one shape")) *
                    n.conform(gate, collapsed(shape, {to_axis(-1, n[0]->rank())}),
                              "there must be a gate for each row");
}

Formula biased_input(NodeContext& n) { return n.has_input(1) ? n[0] + n.input(1, 1) : n[0]; }

Value parametric_relu(NodeContext& n) {
  Formula slope = n[1];
  // Before opset 7, a list had a slope for each channel.
  if (n.opset() < 7 && slope->rank() == 1 && n[0]->rank() > 2)
    slope = slope.placed(1, n[0]->rank());
  return (n[0] < 0).choose(n[0] * slope.broadcast(n[0]->shape()), n[0]);
}

Value shrink(NodeContext& n) {
  const Formula x = is_float(n[0]->dtype()) ? n[0] : n[0].as(DType::F64);
  const double bias = n.real("bias", 0), threshold = n.real("lambd", 0.5F);
  return (x < -threshold).choose(x + bias, (x > threshold).choose(x - bias, 0)).as(n[0]->dtype());
}

Value split_gelu(NodeContext& n) {
  const Formula sum = n(n.input(0, 3)) + n.input(1, 1);
  const Dim half = n.divide_evenly(sum->dim(2), 2, "the last axis must be even");
  return sum.slice(2, 0, half) * sum.slice(2, half, half).map(Gelu);
}

const Registration kActivationsOperators([](Domains& to) {
  for (const auto& [name, activation] : activations()) {
    to.standard.add(name, activation.first_opset, [&own = activation](NodeContext& n) {
      const auto read = [&](const auto& attribute) {
        return n.find<float>(attribute.first).value_or(attribute.second);
      };
      return activate(n[0], n.node().op_type, mapped(own.attributes, read));
    });
  }
  to.standard.add("PRelu", 1, parametric_relu);
  to.standard.add("Shrink", 9, shrink);
  to.standard.add("Gelu", 20, [](NodeContext& n) { return gelu(n, n[0]); });
  to.standard.add("GeGLU", 29, [](NodeContext& n) {
    return (gelu(n, n[0].wide()) * linear_half(n)).as(n[0]->dtype());
  });
  to.standard.add("SwiGLU", 28, [](NodeContext& n) {
    return (swish(n[0].wide(), n.real("alpha", 1)) * linear_half(n)).as(n[0]->dtype());
  });

  to.microsoft.add("Gelu", 1, [](NodeContext& n) { return n[0].map(Gelu); });
  to.microsoft.add("BiasGelu", 1, [](NodeContext& n) { return biased_input(n).map(Gelu); });
  to.microsoft.add("FastGelu", 1, [](NodeContext& n) { return biased_input(n).map(GeluTanh); });
  to.microsoft.add("QuickGelu", 1,
                   [](NodeContext& n) { return swish(n[0], n.real("alpha", 1.702F)); });
  to.microsoft.add("BiasSplitGelu", 1, split_gelu);
  to.microsoft.add("SwiGLU", 1, microsoft_swiglu);
  to.microsoft.add("ScaledSiLU", 1, scaled_silu);
  to.microsoft.add("GatedAdd", 1, gated_add);
});

}  // namespace

Formula ClampedSwiglu::operator()(const Formula& gate, const Formula& up) const {
  if (!limit) return swish(gate, alpha) * (up + beta);
  return swish(gate.min(*limit), alpha) * (up.clamp(-*limit, *limit) + beta);
}

Formula ClampedSwiglu::limiting_afterwards(const Formula& gate, const Formula& up) const {
  if (!limit) return (*this)(gate, up);
  return swish(gate, alpha).min(*limit) * (up.clamp(-*limit, *limit) + beta);
}

Formula activate(const Formula& x, const std::string& name, const std::vector<float>& attributes) {
  if (name == "Clip" && attributes.size() == 2) return x.clamp(attributes[0], attributes[1]);
  if (!activations().contains(name)) reject("the activation '{}' is not supported", name);
  const ActivationSpec& activation = activations().at(name);
  const auto attribute = [&](size_t i) -> double {
    return i < attributes.size()              ? attributes[i]
           : i < activation.attributes.size() ? activation.attributes[i].second
                                              : 0;
  };
  return activation.function(x, attribute(0), attribute(1));
}

}  // namespace kiln
