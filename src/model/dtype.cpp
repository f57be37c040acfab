#include "model/dtype.h"

#include <array>
#include <map>

#include "support/error.h"

namespace kiln {
namespace {

struct Traits {
  std::string_view name;
  int size;
  int onnx_code;
};

// In the order of DType.
constexpr std::array<Traits, 13> kTraits = {{
    {"bool", 1, 9},
    {"int8", 1, 3},
    {"int16", 2, 5},
    {"int32", 4, 6},
    {"int64", 8, 7},
    {"uint8", 1, 2},
    {"uint16", 2, 4},
    {"uint32", 4, 12},
    {"uint64", 8, 13},
    {"float16", 2, 10},
    {"bfloat16", 2, 16},
    {"float32", 4, 1},
    {"float64", 8, 11},
}};

const Traits& traits(DType dtype) { return kTraits[static_cast<size_t>(dtype)]; }

}  // namespace

std::string_view name_of(DType dtype) { return traits(dtype).name; }
int size_of(DType dtype) { return traits(dtype).size; }
int onnx_code(DType dtype) { return traits(dtype).onnx_code; }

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
  static const std::map<int64_t, std::string_view> others = {{8, "string"},
                                                             {14, "complex64"},
                                                             {15, "complex128"},
                                                             {17, "float8e4m3fn"},
                                                             {18, "float8e4m3fnuz"},
                                                             {19, "float8e5m2"},
                                                             {20, "float8e5m2fnuz"},
                                                             {21, "uint4"},
                                                             {22, "int4"},
                                                             {23, "float4e2m1"},
                                                             {24, "float8e8m0"},
                                                             {25, "uint2"},
                                                             {26, "int2"}};
  if (!others.contains(code)) reject("{} is not an ONNX element type", code);
  reject("the element type {} is not supported", others.at(code));
}

}  // namespace kiln
