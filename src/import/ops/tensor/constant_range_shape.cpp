// Constant, ConstantOfShape, EyeLike, Range, Shape and Size.

#include <cmath>

#include "import/registry.h"
#include "ir/fold.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

Value constant(NodeContext& n) {
  for (const char* name : {"value", "sparse_value"}) {
    if (const auto tensor = n.find<Tensor>(name)) return n.constant(*tensor);
  }
  if (const auto x = n.find<float>("value_float")) return n.scalar(DType::F32, *x);
  if (const auto x = n.find<int64_t>("value_int")) return n.size(*x);
  if (const auto xs = n.find<Extents>("value_ints"))
    return n.constant(Tensor::of(DType::I64, {std::ssize(*xs)}, *xs));
  if (const auto xs = n.find<std::vector<float>>("value_floats")) {
    return n.constant(Tensor::of<double>(DType::F32, {std::ssize(*xs)}, {xs->begin(), xs->end()}));
  }
  reject("only numeric constants are supported");
}

Value constant_of_shape(NodeContext& n) {
  const auto value = n.find<Tensor>("value");
  return n.broadcast(value ? n.reshape(n.constant(*value), {}) : n.scalar(DType::F32, 0),
                     n.shape(0));
}

/// The bounds of a Range of floats are followed exactly where they are multiples of 1 / kFraction.
constexpr int64_t kFraction = 256;

/// A float scalar times kFraction, if that is a whole number that follows from sizes alone.
std::optional<Dim> in_fractions(Value value, int depth = 0) {
  constexpr int kDeepest = 8;
  value = beneath_reshapes(value);
  if (const auto tensor = known_tensor(value)) {
    const double x = tensor->values<double>()[0] * kFraction;
    if (x != std::trunc(x) || std::fabs(x) > INT32_MAX) return std::nullopt;
    return Dim(static_cast<int64_t>(x));
  }
  if (const auto dims = known_dims(value))
    return is_modest(dims->front()) ? std::optional(dims->front() * kFraction) : std::nullopt;
  if (depth == kDeepest || !is_float(value->dtype()) || !value->is<op::Elementwise>())
    return std::nullopt;
  if (value->applies(Cast)) return in_fractions(value->inputs[0], depth + 1);
  if (value->inputs.size() != 2) return std::nullopt;
  const auto a = in_fractions(value->inputs[0], depth + 1),
             b = in_fractions(value->inputs[1], depth + 1);
  if (!a || !b || !is_modest(*a) || !is_modest(*b)) return std::nullopt;
  if (value->applies(Add)) return *a + *b;
  if (value->applies(Sub)) return *a - *b;
  if (value->applies(Mul)) return exact_div(*a * *b, kFraction);
  return value->applies(Div) && b->is_constant() ? exact_div(*a * kFraction, *b) : std::nullopt;
}

Dim range_length(NodeContext& n) {
  const double step = n.number(2);
  if (step == 0) reject("the step must not be zero");
  const auto steps_in = [&](const Dim& span, const Dim& stride) {
    return maximum(step > 0 ? ceil_div(span, stride) : ceil_div(-span, -stride), 0);
  };
  if (!is_float(n[0]->dtype())) return steps_in(n.dims(1)[0] - n.dims(0)[0], n.dims(2)[0]);
  const auto start = in_fractions(n[0]), limit = in_fractions(n[1]), stride = in_fractions(n[2]);
  if (start && limit && stride) return steps_in(n.resolve(*limit - *start), *stride);
  // Rounding decides the length here, so it is worked out for each value of the bounds: in float64,
  // as ONNX Runtime does.
  const double length = std::ceil((n.number(1) - n.number(0)) / step);
  if (!(length < 0x1p62)) reject("the range is endless");
  return static_cast<int64_t>(std::max(length, 0.0));
}

Value range(NodeContext& n) {
  n.ignore("stash_type");
  const Value start = n.reshape(n.input(0), {}), step = n.reshape(n.input(2), {});
  n.reshape(n.input(1), {});
  const Value steps = n.cast(n.iota({range_length(n)}, 0), widened(start->dtype()));
  return n.cast(n.apply(Add, {n.apply(Mul, {steps, n.widen(step)}), n.widen(start)}),
                start->dtype());
}

Value shape_of(NodeContext& n) {
  const Value x = n.input(0);
  const int64_t rank = x->rank();
  const auto bound = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const int64_t start = bound(n.integer("start", 0)),
                end = std::max(start, bound(n.integer("end", rank)));
  return n.sizes({x->shape().begin() + start, x->shape().begin() + end}, {end - start});
}

Value constant_fill(NodeContext& n) {
  const Shape extra = to_shape(n.find<Extents>("extra_shape").value_or(Extents()));
  const bool holds_shape = n.flag("input_as_shape");
  const Shape shape = !n.has_input(0) ? to_shape(n.get<Extents>("shape"))
                      : holds_shape   ? n.shape(0)
                                      : n[0]->shape();
  for (const Dim& dim : joined(shape, extra))
    n.require(Check::AtMost, 0, dim, "a size must be at least zero");
  return n.splat({n.dtype("dtype", DType::F32), joined(shape, extra)}, n.real("value", 0));
}

Value eye_like(NodeContext& n) {
  const Value x = n.input(0, 2);
  return (n.along(x->shape(), 1) - n.along(x->shape(), 0))
      .equals(n.integer("k", 0))
      .as(n.dtype("dtype", x->dtype()));
}

const Registration kConstantRangeShapeOperators([](Domains& to) {
  to.standard.add("Constant", 1, constant);
  to.standard.add("ConstantOfShape", 9, constant_of_shape);
  to.standard.add("Range", 11, range);
  to.standard.add("Shape", 1, shape_of);
  to.standard.add("Size", 1, [](NodeContext& n) { return n.size(n.input(0)->type.count()); });
  to.standard.add("ConstantFill", 1, constant_fill);
  to.standard.add("EyeLike", 9, eye_like);
});

}  // namespace
}  // namespace kiln
