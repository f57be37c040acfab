#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "support/formatter.h"

namespace kiln {

enum class DType : uint8_t { Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64 };

/// NumPy's name, such as "float32".
std::string_view name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

int size_of(DType dtype);

inline bool is_float(DType dtype) { return dtype >= DType::F16; }
inline bool is_narrow_float(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
inline bool is_integer(DType dtype) { return dtype != DType::Bool && !is_float(dtype); }

/// The type in which arithmetic on `dtype` is done: float32 for the 16-bit floats.
inline DType widened(DType dtype) { return is_narrow_float(dtype) ? DType::F32 : dtype; }

/// To and from ONNX's TensorProto.DataType. An unsupported code is refused by name.
int onnx_code(DType dtype);
DType dtype_from_onnx(int64_t code);

}  // namespace kiln

template <>
struct fmt::formatter<kiln::DType>
    : kiln::SpellingFormatter<kiln::DType, std::string_view, kiln::name_of> {};
