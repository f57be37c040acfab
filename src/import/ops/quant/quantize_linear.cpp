// QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear, and TensorRT's forms of them.

#include "import/ops/quant/quantize_linear.h"

#include "import/ops/tensor/cast.h"
#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// A scale or a zero point, spread over the first input: one for all, or one for each position or
/// block of positions on an axis.
Formula spread(NodeContext& n, const Formula& x) {
  const int64_t given_axis = n.integer("axis", 1), block = n.integer("block_size", 0);
  if (block < 0) reject("'block_size' must be at least zero, found {}", block);
  if (x->type.count() == 1 && block == 0) return x.reshape({});
  Shape shape = n[0]->shape();
  const int rank = n[0]->rank(), axis = to_axis(given_axis, rank);
  const Dim length = shape[axis];
  if (block == 0)
    return n(n.conform(x, {length},
                       "there must be a scale and a zero point for each position of the axis"))
        .placed(axis, rank);
  shape[axis] = ceil_div(length, block);
  return n(n.take(n.conform(x, shape, "there must be a scale and a zero point for each block"),
                  axis, n.along({length}, 0) / block));
}

/// The second input. TensorRT's microscaling operators keep the exponent of a scale in a uint8.
Formula scales_of(NodeContext& n) {
  const bool holds_exponents = n.node().op_type.starts_with("TRT_MX") && n[1]->dtype() == DType::U8;
  return holds_exponents ? n(n.bitcast(n[1], DType::F8E8M0)) : n[1];
}

Value quantise(NodeContext& n, DType fallback) {
  const DType dtype = n.dtype("output_dtype", n.has_input(2) ? n[2]->dtype() : fallback);
  if (n.has_input(2) && n[2]->dtype() != dtype)
    reject("the zero point must be {}, found {}", dtype, n[2]->dtype());
  if (dtype == DType::Bool || dtype == DType::F8E8M0 || bits_of(dtype) > (is_float(dtype) ? 8 : 32))
    reject("cannot quantise to {}", dtype);
  const DType scale = n[1]->dtype();
  const DType precision =
      n.dtype("precision", is_float(scale) && !is_tiny(scale) ? scale : DType::F32);
  return quantised(n[0].as(precision) / spread(n, scales_of(n)).as(precision),
                   n.has_input(2) ? spread(n, n[2]) : n(n.scalar(dtype, 0)),
                   n.flag("saturate", true));
}

/// Float32 holds the difference of small integers exactly.
Formula centred_floats(const Formula& x, Value zero_point) {
  if (is_integer(x->dtype()) && bits_of(x->dtype()) > 16)
    return centred(x, zero_point).as(DType::F32);
  return zero_point ? x.as(DType::F32) - x.like(zero_point).as(DType::F32) : x.as(DType::F32);
}

Value dequantise(NodeContext& n) {
  const Value zero = n.has_input(2) ? Value(spread(n, n[2])) : nullptr;
  if (zero && zero->dtype() != n[0]->dtype())
    reject("the zero point must be {}, found {}", n[0]->dtype(), zero->dtype());
  if (n[0]->dtype() == DType::Bool) reject("expected integers, found {}", n[0]->dtype());
  const Formula scales = scales_of(n);
  return (centred_floats(n[0], zero) * spread(n, scales).as(DType::F32))
      .as(n.dtype("output_dtype", is_tiny(scales->dtype()) ? DType::F32 : scales->dtype()));
}

/// TensorRT's dynamic quantisation, in which each block of an axis gets a scale from its largest
/// magnitude. With a second input, as in NVFP4, those scales are quantised to FP8 by that one.
/// Otherwise, as in MXFP8, they are rounded up to powers of two.
Outputs quantise_blocks(NodeContext& n, DType fallback, int64_t default_block) {
  const DType dtype = n.dtype("output_dtype", fallback),
              scale_type = n.has_input(1) ? DType::F8E4M3FN : DType::F8E8M0;
  if (dtype != fallback || n.dtype("scale_type", scale_type) != scale_type)
    reject("only {} with scales in {} is supported", fallback, scale_type);
  const Formula x = n[0].as(DType::F32);
  const int axis = to_axis(n.integer("axis", -1), x->rank());
  const int64_t block = n.positive("block_size", default_block);
  Shape shape = x->shape();
  shape[axis] = n.divide_evenly(shape[axis], block, "the block size must divide the axis");
  shape.insert(shape.begin() + axis + 1, block);
  const Formula blocks = x.reshape(shape),
                exact = blocks.map(Abs).reduce(Reducer::Max, {axis + 1}) / greatest_of(dtype);
  const Formula outer = n.has_input(1) ? n.scalar_input(1).as(DType::F32) : x.like(1);
  const Formula scales = n.has_input(1) ? to_tiny_float(exact / outer, scale_type, true)
                                        : to_power_of_two(exact, "up", true);
  const Formula divisor = scales.wide() * outer;
  return Values{
      to_tiny_float((divisor > 0).choose(blocks / divisor, 0), dtype, true).reshape(x->shape()),
      scales.squeeze({axis + 1})};
}

Outputs quantise_dynamically(NodeContext& n) {
  const auto [values, scale, zero_point] = quantised_by_range(n[0]);
  return Values{values, scale, zero_point};
}

/// A zero point that may be left out, for values of `dtype`.
Formula zero_point_at(NodeContext& n, int index, DType dtype) {
  if (!n.has_input(index)) return n(n.scalar(dtype, 0));
  if (n[index]->dtype() != dtype)
    reject("the zero point must be {}, found {}", dtype, n[index]->dtype());
  return n.scalar_input(index);
}

const Registration kQuantizeLinearOperators([](Domains& to) {
  const auto quantiser = [](DType fallback) {
    return [fallback](NodeContext& n) { return quantise(n, fallback); };
  };
  to.standard.add("QuantizeLinear", 10, quantiser(DType::U8));
  to.standard.add("DequantizeLinear", 10, dequantise);
  to.standard.add("DynamicQuantizeLinear", 11, quantise_dynamically);
  to.microsoft.add("QuantizeLinear", 1, quantiser(DType::U8));
  to.microsoft.add("DequantizeLinear", 1, dequantise);
  for (const auto& [format, dtype] :
       {std::pair("FP8", DType::F8E4M3FN), std::pair("MXFP8", DType::F8E4M3FN),
        std::pair("INT4", DType::I4)}) {
    to.tensorrt.add(fmt::format("TRT_{}QuantizeLinear", format), 1, quantiser(dtype));
    to.tensorrt.add(fmt::format("TRT_{}DequantizeLinear", format), 1, dequantise);
  }
  to.tensorrt.add("TRT_FP4DynamicQuantize", 1,
                  [](NodeContext& n) { return quantise_blocks(n, DType::F4E2M1, 16); });
  to.tensorrt.add("TRT_MXFP8DynamicQuantize", 1,
                  [](NodeContext& n) { return quantise_blocks(n, DType::F8E4M3FN, 32); });
});

}  // namespace

Formula centred(const Formula& x, Value zero_point) {
  if (!is_integer(x->dtype())) reject("expected integers, found {}", x->dtype());
  return zero_point ? x.as(DType::I32) - x.like(zero_point).as(DType::I32) : x.as(DType::I32);
}

Formula quantised(const Formula& x, const Formula& zero_point, bool saturates) {
  const DType dtype = zero_point->dtype();
  if (is_float(dtype)) return to_tiny_float(x.as(DType::F32) + zero_point.wide(), dtype, saturates);
  const DType exact = bits_of(dtype) > 16 ? DType::F64 : DType::F32;
  const Formula shifted = x.map(Round).as(exact) + zero_point.as(exact);
  return shifted.clamp(least_of(dtype), greatest_of(dtype)).as(dtype);
}

QuantisedOperand quantised_by_range(const Formula& x) {
  const Axes all = sequence(0, x->rank());
  const Formula low = x.fold(Reducer::Min, all).min(0),
                range = x.fold(Reducer::Max, all).max(0) - low;
  const Formula scale = range.equals(0).choose(1, range / 255);
  const Formula zero = (-low / scale).clamp(0, 255).map(Round).as(DType::U8);
  return {quantised(x / scale, zero), scale, zero};
}

Formula dequantised_matmul(NodeContext& n, const QuantisedOperand& a, const QuantisedOperand& b,
                           Value bias) {
  const Value sums =
      n.matmul(centred(n(a.values), a.zero_point), centred(n(b.values), b.zero_point));
  const auto for_sums = [&](Value x) { return n.broadcast(x, sums->shape()); };
  const Formula y = n(sums).as(DType::F32) * for_sums(n(a.scale).wide() * n(b.scale).wide());
  return (bias ? y + for_sums(n(bias).wide()) : y).as(a.scale->dtype());
}

Formula dequantised_input(NodeContext& n, int index) {
  if (!is_integer(n[index]->dtype())) reject("expected integers, found {}", n[index]->dtype());
  return centred_floats(n[index], zero_point_at(n, index + 2, n[index]->dtype())) *
         n.scalar_input(index + 1);
}

Formula requantised(NodeContext& n, const Formula& x, int index, DType dtype) {
  return quantised(x / n.scalar_input(index), zero_point_at(n, index + 1, dtype));
}

}  // namespace kiln
