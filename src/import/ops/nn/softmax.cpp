// Softmax, LogSoftmax and Hardmax, and the losses NegativeLogLikelihoodLoss and
// SoftmaxCrossEntropyLoss.

#include "import/ops/nn/softmax.h"

#include "import/registry.h"
#include "ir/argmax.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// Before opset 13, everything from the axis onward is one row.
Axes softmax_axes(NodeContext& n) {
  const int rank = n.input(0)->rank(),
            axis = to_axis(n.integer("axis", n.opset() < 13 ? 1 : -1), rank);
  return sequence(axis, n.opset() < 13 ? rank : axis + 1);
}

/// log(sum(exp(shifted))), where the greatest is zero. Its term is 1, which would round away the
/// others where it is nearly certain, so the sum leaves that out.
Formula log_of_total(const Formula& shifted, const Axes& axes) {
  const Formula is_greatest = shifted.equals(0);
  const Formula others = is_greatest.choose(0, shifted.map(Exp)).reduce(Reducer::Sum, axes),
                ties = is_greatest.as(shifted->dtype()).reduce(Reducer::Sum, axes) - 1;
  return (others + ties).map(Log1p);
}

/// Whether it is some x, less the greatest of x over these axes.
bool is_shifted_by_greatest(Value shifted, const Axes& axes) {
  if (!shifted->applies(Sub) || !shifted->inputs[1]->is<op::Broadcast>()) return false;
  const Value greatest = shifted->inputs[1]->inputs[0];
  return greatest->op == Op(op::Reduce{Reducer::Max, axes}) &&
         beneath_reshapes(greatest->inputs[0]) == beneath_reshapes(shifted->inputs[0]);
}

Value log_softmax(Builder& b, Value x, const Axes& axes) {
  const Value shifted = b.apply(Sub, {x, b.reduce(x, Reducer::Max, axes)});
  return b.apply(Sub, {shifted, log_of_total({b, shifted}, axes)});
}

Value hard_max(NodeContext& n) {
  const Shape& shape = n[0]->shape();
  const Axes axes = softmax_axes(n);
  const Formula rows =
      n[0].reshape({product(sublist(shape, 0, axes[0])), product(select(shape, axes)),
                    product(sublist(shape, axes.back() + 1, shape.size()))});
  if (rows->dim(1) == 0) return n[0];
  return n.along(rows->shape(), 1)
      .equals(find_extreme(n, rows, 1, true, false))
      .as(rows->dtype())
      .reshape(shape);
}

Value likelihood_loss(NodeContext& n, Formula scores) {
  const std::string reduction = n.choice("reduction", {"mean", "sum", "none"});
  const Shape shape = joined({scores->dim(0)}, sublist(scores->shape(), 2, scores->rank()));
  const Formula given =
      n(n.conform(n[1], shape, "there must be a label for each item")).as(DType::I64);
  const auto ignored = n.find<int64_t>("ignore_index");
  const Formula counts = ignored ? !given.equals(*ignored) : n(n.splat({DType::Bool, shape}, 1)),
                labels = counts.choose(given, 0);
  const Axes all = sequence(0, labels->rank());
  const Formula picked =
      n(n.gather(scores, joined({0, op::Gather::kIndexed}, sublist(all, 1, all.size())), {labels},
                 shape, "a label must be a class"));
  const Formula weights =
      n.has_input(2)
          ? n(n.take(n.conform(n[2], {scores->dim(1)}, "there must be a weight for each class"), 0,
                     labels))
                .wide()
          : scores.like(1);
  const Formula losses = counts.choose(-picked * weights, 0), total = losses.sum(all);
  return (reduction == "none"  ? losses
          : reduction == "sum" ? total
                               : total / counts.choose(weights, 0).sum(all))
      .as(n[0]->dtype());
}

Outputs cross_entropy(NodeContext& n) {
  const Formula logarithms = n(log_softmax(n, n.image(0).wide(), {1}));
  return Values{likelihood_loss(n, logarithms), logarithms.as(n[0]->dtype())};
}

const Registration kSoftmaxOperators([](Domains& to) {
  to.standard.add("Hardmax", 1, hard_max);
  to.standard.add("NegativeLogLikelihoodLoss", 12,
                  [](NodeContext& n) { return likelihood_loss(n, n.image(0).wide()); });
  to.standard.add("SoftmaxCrossEntropyLoss", 12, cross_entropy);
  to.standard.add("Softmax", 1,
                  [](NodeContext& n) { return n.softmax(n.input(0), softmax_axes(n)); });
  to.standard.add("LogSoftmax", 1, [](NodeContext& n) {
    return n.cast(log_softmax(n, n.widen(n.input(0)), softmax_axes(n)), n.input(0)->dtype());
  });
});

}  // namespace

Value logarithm(Builder& b, Value x) {
  const auto* total = x->as<op::Reduce>();
  const bool is_denominator = total && total->reducer == Reducer::Sum &&
                              x->inputs[0]->applies(Exp) &&
                              is_shifted_by_greatest(x->inputs[0]->inputs[0], total->axes);
  if (!is_denominator) return b.apply(Log, {x});
  return log_of_total(Formula(b, x->inputs[0]->inputs[0]).wide(), total->axes).as(x->dtype());
}

}  // namespace kiln
