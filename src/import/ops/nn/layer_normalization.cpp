// LayerNormalization and RMSNormalization, and com.microsoft's Skip, Embed and Gated forms of them.

#include "import/ops/quant/quantize_linear.h"
#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// The norm of `x`, which is wide already, times `scale` plus `bias`, rounded once into `dtype`.
Value normalise(NodeContext& n, Value x, const op::Norm& norm, Value scale, Value bias,
                DType dtype) {
  const auto fitted = [&](Value weight) {
    return n.broadcast(n.cast(weight, x->dtype()), x->shape());
  };
  const Value scaled = n.apply(Mul, {n.norm(x, norm), fitted(scale)});
  return n.cast(bias ? n.apply(Add, {scaled, fitted(bias)}) : scaled, dtype);
}

Value inverse_deviation(NodeContext& n, Value x, const op::Norm& norm) {
  if (norm.centered) x = n.apply(Sub, {x, n.reduce(x, Reducer::Mean, norm.axes)});
  const Value variance = n.reduce(n.apply(Mul, {x, x}), Reducer::Mean, norm.axes);
  return n.apply(Rsqrt, {n.apply(Add, {variance, norm.epsilon})});
}

Outputs trailing_norm(NodeContext& n, bool centered) {
  const Value x = n.widen(n.input(0)), scale = n.input(1);
  const op::Norm norm{sequence(to_axis(n.integer("axis", -1), x->rank()), x->rank()),
                      n.real("epsilon", 1e-5F), centered};
  const DType stash = dtype_from_onnx(n.integer("stash_type", 1));
  Values outputs = {centered
                        ? normalise(n, x, norm, scale, n.optional_input(2), n.input(0)->dtype())
                        : normalise(n, x, norm, scale, nullptr, scale->dtype())};
  if (n.output_count() == 1) return outputs;
  if (centered) outputs.push_back(n.cast(n.reduce(x, Reducer::Mean, norm.axes), stash));
  outputs.push_back(n.cast(inverse_deviation(n, x, norm), stash));
  return outputs;
}

op::Norm last_axis_norm(NodeContext& n, Value x, bool centered) {
  return {{to_axis(-1, x->rank())}, n.real("epsilon", 1e-12F), centered};
}

Outputs skip_norm(NodeContext& n, bool centered) {
  Value x = n.input(0);
  if (const Value bias = n.optional_input(centered ? 4 : 3))
    x = n.apply(Add, {x, n.broadcast(bias, x->shape())});
  const Value sum = n.apply(Add, {x, n.broadcast(n.input(1), x->shape())});
  const Value beta = centered ? n.optional_input(3) : nullptr;
  return Values{
      normalise(n, n.widen(sum), last_axis_norm(n, x, centered), n.input(2), beta, x->dtype()),
      nullptr, nullptr, sum};
}

/// Each group of the last axis that is as long as the scale has a norm of its own.
Value gated_norm(NodeContext& n) {
  const Formula x = n[0].wide(),
                gate = n(n.conform(n[2], x->shape(), "the gate must match the input")).wide();
  const Value scale = n.input(1, 1);
  const int last = to_axis(-1, x->rank());
  const Dim groups =
      n.divide_evenly(x->dim(last), scale->dim(0), "the scale's length must divide the last axis");
  const Shape grouped = joined(sublist(x->shape(), 0, last), {groups, scale->dim(0)});
  const Formula normalised =
      n(normalise(n, x.reshape(grouped), {{last + 1}, n.real("epsilon", 1e-5F), false}, scale,
                  nullptr, x->dtype()));
  const bool is_plain = n.choice("activation", {"silu", "swish", "sigmoid"}) == "sigmoid";
  const Formula opening = is_plain ? gate.map(Sigmoid) : gate * gate.map(Sigmoid);
  return (normalised * opening.reshape(grouped)).reshape(x->shape()).as(n[0]->dtype());
}

/// In the quantised form, the tables, the scale and the bias each have a scale and a zero point.
Outputs embed_norm(NodeContext& n, bool is_quantised) {
  n.ignore("mask_index_type");
  const Value ids = n.input(0, 2);
  const DType dtype = is_quantised ? DType::F32 : n.input(2)->dtype();
  const auto real = [&](int index, Value x) -> Value {
    if (!is_quantised) return n.widen(x);
    return centred(n(x), n.scalar_input(index + 11)).as(dtype) * n.scalar_input(index + 6);
  };
  const auto embed = [&](int table, Value indices) {
    return real(table, n.take(n.input(table, 2), 0, n.broadcast(indices, ids->shape()),
                              "an id must be a row of its table"));
  };
  const Value positions = !is_quantised && n.has_input(8) ? n.input(8) : n.iota(ids->shape(), 1);
  Value sum = n.apply(Add, {embed(2, ids), embed(3, positions)});
  if (n.has_input(1) || n.has_input(4)) sum = n.apply(Add, {sum, embed(4, n.input(1))});

  const Value mask = n.has_input(7) ? n.input(7, 2) : n.splat(ids->type, 0);
  const Value lengths =
      n.reduce(n.cast(n.apply(Equal, {mask, 1.0}), DType::I32), Reducer::Sum, {1});
  return Values{
      normalise(n, sum, last_axis_norm(n, sum, true), real(5, n[5]), real(6, n[6]), dtype),
      n.squeeze(lengths, {1}), n.cast(sum, dtype)};
}

const Registration kLayerNormalizationOperators([](Domains& to) {
  // ONNX Runtime's optimiser writes the first two into models of any opset.
  to.standard.add("LayerNormalization", 1, [](NodeContext& n) { return trailing_norm(n, true); });
  to.standard.add("SimplifiedLayerNormalization", 1,
                  [](NodeContext& n) { return trailing_norm(n, false); });
  to.standard.add("RMSNormalization", 23, [](NodeContext& n) { return trailing_norm(n, false); });
  to.microsoft.add("SkipLayerNormalization", 1, [](NodeContext& n) { return skip_norm(n, true); });
  to.microsoft.add("SkipSimplifiedLayerNormalization", 1,
                   [](NodeContext& n) { return skip_norm(n, false); });
  to.microsoft.add("GatedRMSNorm", 1, gated_norm);
  to.microsoft.add("EmbedLayerNormalization", 1,
                   [](NodeContext& n) { return embed_norm(n, false); });
  to.microsoft.add("QEmbedLayerNormalization", 1,
                   [](NodeContext& n) { return embed_norm(n, true); });
});

}  // namespace
}  // namespace kiln
