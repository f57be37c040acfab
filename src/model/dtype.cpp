#include "model/dtype.h"

#include <array>
#include <cmath>
#include <map>

#include "support/error.h"

namespace kiln {
namespace {

struct Traits {
  std::string_view name;
  int bits;
  int onnx_code;
};

// In the order of DType.
constexpr auto kTraits = std::to_array<Traits>({
    {"bool", 8, 9},
    {"int8", 8, 3},
    {"int16", 16, 5},
    {"int32", 32, 6},
    {"int64", 64, 7},
    {"uint8", 8, 2},
    {"uint16", 16, 4},
    {"uint32", 32, 12},
    {"uint64", 64, 13},
    {"int4", 4, 22},
    {"int2", 2, 26},
    {"uint4", 4, 21},
    {"uint2", 2, 25},
    {"float16", 16, 10},
    {"bfloat16", 16, 16},
    {"float32", 32, 1},
    {"float64", 64, 11},
    {"float8_e4m3fn", 8, 17},
    {"float8_e4m3fnuz", 8, 18},
    {"float8_e5m2", 8, 19},
    {"float8_e5m2fnuz", 8, 20},
    {"float8_e8m0fnu", 8, 24},
    {"float4_e2m1fn", 4, 23},
});

const Traits& traits(DType dtype) { return kTraits[static_cast<size_t>(dtype)]; }

}  // namespace

std::string_view name_of(DType dtype) { return traits(dtype).name; }
int size_of(DType dtype) { return (bits_of(dtype) + 7) / 8; }
int bits_of(DType dtype) { return traits(dtype).bits; }
int onnx_code(DType dtype) { return traits(dtype).onnx_code; }

double least_of(DType dtype) {
  return is_float(dtype) ? -greatest_of(dtype) : is_signed(dtype) ? -greatest_of(dtype) - 1 : 0;
}

double greatest_of(DType dtype) {
  static const std::map<DType, double> floats = {{DType::F8E4M3FN, 448}, {DType::F8E4M3FNUZ, 240},
                                                 {DType::F8E5M2, 57344}, {DType::F8E5M2FNUZ, 57344},
                                                 {DType::F4E2M1, 6},     {DType::F8E8M0, 0x1p127}};
  return is_float(dtype) ? floats.at(dtype)
                         : std::ldexp(1, bits_of(dtype) - (is_signed(dtype) ? 1 : 0)) - 1;
}

DType widened(DType dtype) {
  if (is_float(dtype)) return dtype == DType::F64 ? dtype : DType::F32;
  return !is_tiny(dtype) ? dtype : dtype <= DType::I2 ? DType::I8 : DType::U8;
}

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t i = 0; i < kTraits.size(); ++i) {
    if (kTraits[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

DType dtype_from_onnx(int64_t code) {
  for (size_t i = 0; i < kTraits.size(); ++i) {
    if (kTraits[i].onnx_code == code) return static_cast<DType>(i);
  }
  static const std::map<int64_t, std::string_view> others = {
      {8, "string"}, {14, "complex64"}, {15, "complex128"}, {27, "float6e2m3"}, {28, "float6e3m2"}};
  if (!others.contains(code)) reject("{} is not an ONNX element type", code);
  reject("the element type {} is not supported", others.at(code));
}

}  // namespace kiln
