// Cast, CastLike and BitCast.

#include "import/ops/tensor/cast.h"

#include "import/registry.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// ONNX leaves open what a float beyond the range becomes. Its reference gives zero.
Formula to_tiny_integer(const Formula& x, DType dtype) {
  return ((x > least_of(dtype) - 1) & (x < greatest_of(dtype) + 1)).choose(x, 0).as(dtype);
}

Value cast_input(NodeContext& n, DType dtype) {
  const bool saturates = n.flag("saturate", true);
  const std::string mode = n.choice("round_mode", {"up", "down", "nearest"});
  if (is_tiny(dtype) && is_integer(dtype) && is_float(n[0]->dtype()))
    return to_tiny_integer(n[0].wide(), dtype);
  if (!is_tiny(dtype) || !is_float(dtype) || dtype == n[0]->dtype()) return n[0].as(dtype);
  const Formula x = n[0].as(DType::F32);
  return dtype == DType::F8E8M0 ? to_power_of_two(x, mode, saturates)
                                : to_tiny_float(x, dtype, saturates);
}

Value cast_bits(NodeContext& n) {
  const DType dtype = dtype_from_onnx(n.get<int64_t>("to"));
  // Any byte but zero is true, and a target need not keep which.
  return dtype == DType::Bool ? n.cast(n.bitcast(n[0], DType::U8), dtype) : n.bitcast(n[0], dtype);
}

const Registration kCastOperators([](Domains& to) {
  to.standard.add("Cast", 6, [](NodeContext& n) {
    return cast_input(n, dtype_from_onnx(n.get<int64_t>("to")));
  });
  to.standard.add("CastLike", 15, [](NodeContext& n) { return cast_input(n, n[1]->dtype()); });
  to.standard.add("BitCast", 26, cast_bits);
});

}  // namespace

Formula to_power_of_two(Formula x, const std::string& mode, bool saturates) {
  if (saturates) x = x.map(Abs).min(greatest_of(DType::F8E8M0));
  // A cast to this type rounds down.
  const Formula below = x.as(DType::F8E8M0).wide();
  if (mode != "down") x = (mode == "up" ? x > below : x >= below * 1.5).choose(below * 2, x);
  return x.as(DType::F8E8M0);
}

Formula to_tiny_float(Formula x, DType dtype, bool saturates) {
  // A type without NaN has zero for it.
  if (dtype == DType::F4E2M1) x = x.map(IsNan).choose(0, x);
  return (saturates ? x.clamp(least_of(dtype), greatest_of(dtype)) : x).as(dtype);
}

}  // namespace kiln
