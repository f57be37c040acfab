#include "targets/cuda/codegen/spelling.h"

#include <array>
#include <cmath>

namespace kiln::cuda {

std::string_view storage_type(DType dtype) {
  static constexpr std::array kNames = {"bool",     "i8",   "i16",      "i32",   "i64",    "u8",
                                        "u16",      "u32",  "u64",      "i4",    "i2",     "u4",
                                        "u2",       "half", "bfloat",   "float", "double", "e4m3fn",
                                        "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0",  "e2m1"};
  return kNames[static_cast<size_t>(dtype)];
}

std::string spell_number(DType dtype, double value) {
  if (dtype != DType::F64) value = Tensor::of<double>(DType::F32, {}, {value}).values<double>()[0];
  std::string digits = std::isnan(value) ? "not_a_number()"
                       : value < 0       ? "-infinity()"
                                         : "infinity()";
  if (std::isfinite(value)) digits = fmt::format("{:#}", value);
  return fmt::format("{}({})", register_type(dtype), digits);
}

std::string spell_number(const Tensor& scalar) {
  if (is_float(scalar.dtype())) return spell_number(scalar.dtype(), scalar.values<double>()[0]);
  return fmt::format("{}({}ULL)", register_type(scalar.dtype()), scalar.values<uint64_t>()[0]);
}

std::string spell(const Dim& dim, const std::function<std::string(int)>& name_of) {
  return dim.format([&](const Atom& atom) {
    if (atom.kind == Atom::Size) return fmt::format("{}{}", kSizePrefix, atom.id);
    if (atom.kind == Atom::Index) return name_of(atom.id);
    if (atom.kind == Atom::Remainder) {
      return "(" + spell(atom.left - atom.right * floor_div(atom.left, atom.right), name_of) + ")";
    }
    const char* function = atom.kind == Atom::Min   ? "op::min<i64>"
                           : atom.kind == Atom::Max ? "op::max<i64>"
                           : atom.nonnegative       ? "natural_div"
                                                    : "floor_div";
    return fmt::format("{}({}, {})", function, spell(atom.left, name_of),
                       spell(atom.right, name_of));
  });
}

}  // namespace kiln::cuda
