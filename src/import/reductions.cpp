#include "import/registry.h"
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

/// Before opset 13, everything from the axis onward is one row.
Axes softmax_axes(NodeContext& n) {
  const int rank = n.input(0)->rank(),
            axis = to_axis(n.integer("axis", n.opset() < 13 ? 1 : -1), rank);
  return sequence(axis, n.opset() < 13 ? rank : axis + 1);
}

Value log_softmax(Builder& b, Value x, const Axes& axes) {
  const Value shifted = b.apply(Sub, {x, b.reduce(x, Reducer::Max, axes)});
  return b.apply(Sub,
                 {shifted, b.apply(Log, {b.reduce(b.apply(Exp, {shifted}), Reducer::Sum, axes)})});
}

/// For each position on `axis`, the sum of those before it and, unless `exclusive`, of itself. This
/// takes time in the square of the length, and no memory.
Value sums_so_far(Builder& b, Value x, int axis, bool exclusive) {
  const Shape square = joined({x->dim(axis), x->dim(axis)}, Shape(x->rank() - axis - 1, 1));
  const Value counts =
      b.apply(exclusive ? Less : LessEqual, {b.iota(square, 1), b.iota(square, 0)});
  const Value terms = b.apply(Select, {counts, b.unsqueeze(x, {axis}), 0.0});
  return b.squeeze(b.reduce(terms, Reducer::Sum, {axis + 1}), {axis + 1});
}

/// Sums within runs, and then across their totals.
Value cumulative_sum(NodeContext& n) {
  constexpr int kRun = 32;
  const Value x = n.widen(n.input(0));
  const int axis = to_axis(static_cast<int64_t>(n.number(1)), x->rank());
  const Dim length = x->dim(axis), runs = ceil_div(length, kRun);
  const bool reverses = n.flag("reverse");
  const auto turn = [&](Value v) {
    return reverses ? n.slice(v, axis, length - 1, length, -1) : v;
  };

  const Value padded = n.pad(turn(x), axis, runs * kRun, 0);
  const Value by_run = n.reshape(padded, joined(joined(sublist(x->shape(), 0, axis), {runs, kRun}),
                                                sublist(x->shape(), axis + 1, x->rank())));
  const Value before_run = sums_so_far(n, n.reduce(by_run, Reducer::Sum, {axis + 1}), axis, true);
  const Value sums =
      n.apply(Add, {sums_so_far(n, by_run, axis + 1, n.flag("exclusive")), before_run});
  return n.cast(turn(n.slice(n.reshape(sums, padded->shape()), axis, 0, length)),
                n.input(0)->dtype());
}

}  // namespace

void add_reduction_operators(Domain& standard) {
  standard.add("ReduceSum", 1, reducing(by(Reducer::Sum)));
  standard.add("ReduceMean", 1, reducing(by(Reducer::Mean)));
  standard.add("ReduceProd", 1, reducing(by(Reducer::Product)));
  standard.add("ReduceMin", 1, reducing(by(Reducer::Min)));
  standard.add("ReduceMax", 1, reducing(by(Reducer::Max)));
  standard.add("ReduceSumSquare", 1, reducing(widely(sum_of_squares)));
  standard.add("ReduceL2", 1, reducing(widely(euclidean_norm)));
  standard.add("ReduceL1", 1, reducing([](Builder& b, Value x, const Axes& axes) {
                 return b.reduce(b.apply(Abs, {x}), Reducer::Sum, axes);
               }));
  standard.add("CumSum", 11, cumulative_sum);
  standard.add("Softmax", 1, [](NodeContext& n) { return n.softmax(n.input(0), softmax_axes(n)); });
  standard.add("LogSoftmax", 1,
               [](NodeContext& n) { return widely(log_softmax)(n, n.input(0), softmax_axes(n)); });
}

}  // namespace kiln
