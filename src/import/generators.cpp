// Operators that make a tensor from attributes and sizes.

#include <cmath>

#include "import/registry.h"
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

Dim range_length(NodeContext& n) {
  const double step = n.number(2);
  if (step == 0) reject("the step must not be zero");
  if (is_float(n.input(0)->dtype()) && !n.input(1)->applies(Cast)) {
    const double length = std::ceil((n.number(1) - n.number(0)) / step);
    if (!(length < 0x1p62)) reject("the range is endless");
    return static_cast<int64_t>(std::max(length, 0.0));
  }
  const Dim span = n.dims(1)[0] - n.dims(0)[0], stride = n.dims(2)[0];
  return maximum(step > 0 ? ceil_div(span, stride) : ceil_div(-span, -stride), 0);
}

Value range(NodeContext& n) {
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

const Family kGeneratorsFamily([](Domains& to) {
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
