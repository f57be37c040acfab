// ReduceSum and the other reductions, ArgMax, ArgMin, CumSum, CumProd and LogCumSumExp.

#include <cmath>

#include "import/registry.h"
#include "ir/argmax.h"
#include "ir/radices.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// Reduces over the axes, and keeps them.
using Reduction = std::function<Value(Builder&, Value, const Axes&)>;

Importer reducing(const Reduction& reduction) {
  return [=](NodeContext& n) {
    const Value x = n.input(0);
    Axes axes = to_axes(n.integers("axes", 1).value_or(Extents()), x->rank());
    if (!n.flag("noop_with_empty_axes") && axes.empty()) axes = sequence(0, x->rank());
    const Value result = reduction(n, x, axes);
    return n.flag("keepdims", true) ? result : n.squeeze(result, axes);
  };
}

Reduction by(Reducer reducer) {
  return [=](Builder& b, Value x, const Axes& axes) { return b.reduce(x, reducer, axes); };
}

/// The same, with 16-bit floats widened throughout, as a square soon overflows them.
Reduction widely(const Reduction& reduction) {
  return [=](Builder& b, Value x, const Axes& axes) {
    return b.cast(reduction(b, b.cast(x, widened(x->dtype())), axes), x->dtype());
  };
}

Value sum_of_squares(Builder& b, Value x, const Axes& axes) {
  return b.reduce(b.apply(Mul, {x, x}), Reducer::Sum, axes);
}

Value euclidean_norm(Builder& b, Value x, const Axes& axes) {
  return b.apply(Sqrt, {sum_of_squares(b, is_float(x->dtype()) ? x : b.cast(x, DType::F64), axes)});
}

Value log_sum_exp(Builder& b, Value value, const Axes& axes) {
  const Formula x(b, is_float(value->dtype()) ? value : b.cast(value, DType::F64)),
      top = x.reduce(Reducer::Max, axes);
  const Formula shift = (top.map(Abs) < HUGE_VAL).choose(top, 0);
  return (x - shift).map(Exp).reduce(Reducer::Sum, axes).map(Log) + shift;
}

Value log_sum(Builder& b, Value x, const Axes& axes) {
  return b.apply(Log,
                 {b.reduce(is_float(x->dtype()) ? x : b.cast(x, DType::F64), Reducer::Sum, axes)});
}

Value accumulate(NodeContext& n, Reducer reducer) {
  const int axis = to_axis(static_cast<int64_t>(n.number(1)), n[0]->rank());
  const auto in_direction = [&](Formula x) { return n.flag("reverse") ? x.reverse(axis) : x; };
  Formula x = in_direction(n[0]);
  if (n.flag("exclusive"))
    x = n(n.surround(x, axis, 1, 0, x.like(reducer == Reducer::Sum ? 0 : 1)))
            .slice(axis, 0, x->dim(axis));
  return in_direction(n(n.scan(x, reducer, axis)));
}

/// No one shift is safe for all prefixes, so this is a Hillis-Steele scan of log-sum-exps. Each
/// step joins `radix` results of the step before, which lie as far apart as they reach.
Value running_log_sum_exp(NodeContext& n) {
  constexpr int kSteps = 4;
  const int axis = to_axis(n.integer("axis", 0), n[0]->rank());
  Formula x = n[0].wide();
  Dim reach = 1;
  n.require(Check::AtMost, x->dim(axis), int64_t{1} << kMostCoveredBits, "the axis is too long");
  for (const Dim& radix : radices_covering(x->dim(axis), kSteps)) {
    const Shape places = {x->dim(axis), radix};
    const Formula source = n.along(places, 0) - n.along(places, 1) * reach;
    const Formula terms =
        (source >= 0).placed(axis, x->rank() + 1).choose(n.take(x, axis, source.max(0)), -HUGE_VAL);
    x = n(log_sum_exp(n, terms, {axis + 1})).squeeze({axis + 1});
    reach *= radix;
  }
  return x.as(n[0]->dtype());
}

Value find_position(NodeContext& n, bool greatest) {
  const int axis = to_axis(n.integer("axis", 0), n[0]->rank());
  const Formula position = find_extreme(n, n[0], axis, greatest, n.flag("select_last_index"));
  return n.flag("keepdims", true) ? position : position.squeeze({axis});
}

const Registration kReduceOperators([](Domains& to) {
  to.standard.add("ReduceSum", 1, reducing(by(Reducer::Sum)));
  to.standard.add("ReduceMean", 1, reducing(by(Reducer::Mean)));
  to.standard.add("ReduceProd", 1, reducing(by(Reducer::Product)));
  to.standard.add("ReduceMin", 1, reducing(by(Reducer::Min)));
  to.standard.add("ReduceMax", 1, reducing(by(Reducer::Max)));
  to.standard.add("ReduceSumSquare", 1, reducing(widely(sum_of_squares)));
  to.standard.add("ReduceL2", 1, reducing(widely(euclidean_norm)));
  to.standard.add("ReduceL1", 1, reducing([](Builder& b, Value x, const Axes& axes) {
                    return b.reduce(b.apply(Abs, {x}), Reducer::Sum, axes);
                  }));
  to.standard.add("ReduceLogSum", 1, reducing(widely(log_sum)));
  to.standard.add("ReduceLogSumExp", 1, reducing(widely(log_sum_exp)));
  to.standard.add("CumSum", 11, [](NodeContext& n) { return accumulate(n, Reducer::Sum); });
  to.standard.add("CumProd", 26, [](NodeContext& n) { return accumulate(n, Reducer::Product); });
  to.standard.add("LogCumSumExp", 29, running_log_sum_exp);
  to.standard.add("ArgMax", 1, [](NodeContext& n) { return find_position(n, true); });
  to.standard.add("ArgMin", 1, [](NodeContext& n) { return find_position(n, false); });
});

}  // namespace
}  // namespace kiln
