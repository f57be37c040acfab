#pragma once

#include "ir/dim.h"
#include "model/tensor.h"

/// Types, numbers and index expressions in the words of the prelude.
namespace kiln::cuda {

std::string_view storage_type(DType dtype);
inline std::string_view register_type(DType dtype) { return storage_type(widened(dtype)); }

/// Exactly, and in the register type.
std::string spell_number(DType dtype, double value);
std::string spell_number(const Tensor& scalar);

/// A size symbol is this and its number.
constexpr std::string_view kSizePrefix = "size";

/// `name_of` gives the name of the variable with each number.
std::string spell(const Dim& dim, const std::function<std::string(int)>& name_of = {});

}  // namespace kiln::cuda
