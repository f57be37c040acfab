#include "ir/scalar_op.h"

#include <array>

namespace kiln {
namespace {

using enum ScalarTraits::Domain;

// In the order of ScalarOp. `mod` takes the divisor's sign and `fmod` the dividend's.
constexpr auto kScalars = std::to_array<ScalarTraits>({
    {"cast", 1, Any},
    {"bitcast", 1, Any},
    {"saturate", 1, Floats},
    {"select", 3, Any},
    {"add", 2, Numbers},
    {"sub", 2, Numbers},
    {"mul", 2, Numbers},
    {"div", 2, Numbers},
    {"mod", 2, Numbers},
    {"fmod", 2, Numbers},
    {"pow", 2, Numbers},
    {"min", 2, Numbers},
    {"max", 2, Numbers},
    {"neg", 1, Numbers},
    {"abs", 1, Numbers},
    {"sign", 1, Numbers},
    {"sqrt", 1, Floats},
    {"rsqrt", 1, Floats},
    {"exp", 1, Floats},
    {"log", 1, Floats},
    {"expm1", 1, Floats},
    {"log1p", 1, Floats},
    {"sin", 1, Floats},
    {"cos", 1, Floats},
    {"tan", 1, Floats},
    {"asin", 1, Floats},
    {"acos", 1, Floats},
    {"atan", 1, Floats},
    {"sinh", 1, Floats},
    {"cosh", 1, Floats},
    {"tanh", 1, Floats},
    {"asinh", 1, Floats},
    {"acosh", 1, Floats},
    {"atanh", 1, Floats},
    {"erf", 1, Floats},
    {"sigmoid", 1, Floats},
    {"gelu", 1, Floats},
    {"gelu_tanh", 1, Floats},
    {"floor", 1, Floats},
    {"ceil", 1, Floats},
    {"round", 1, Floats},
    {"bit_and", 2, Integers},
    {"bit_or", 2, Integers},
    {"bit_xor", 2, Integers},
    {"shift_left", 2, Integers},
    {"shift_right", 2, Integers},
    {"equal", 2, Any, true},
    {"less", 2, Numbers, true},
    {"less_equal", 2, Numbers, true},
    {"is_nan", 1, Floats, true},
    {"both", 2, Booleans},
    {"either", 2, Booleans},
    {"invert", 1, Booleans},
});
static_assert(kScalars.size() == static_cast<size_t>(ScalarOp::Not) + 1);

constexpr auto kReducers =
    std::to_array<std::string_view>({"sum", "mean", "product", "min", "max"});

}  // namespace

bool ScalarTraits::accepts(DType dtype) const {
  if (domain == Any || is_tiny(dtype)) return domain == Any;
  if (domain == Floats) return is_float(dtype);
  if (domain == Integers) return is_integer(dtype);
  return (domain == Booleans) == (dtype == DType::Bool);
}

const ScalarTraits& traits_of(ScalarOp op) { return kScalars[static_cast<size_t>(op)]; }

std::optional<ScalarOp> scalar_op_named(std::string_view name) {
  for (size_t i = 0; i < kScalars.size(); ++i) {
    if (kScalars[i].name == name) return static_cast<ScalarOp>(i);
  }
  return std::nullopt;
}

ScalarOp function_of(Reducer reducer) {
  using enum ScalarOp;
  return std::array{Add, Add, Mul, Min, Max}[static_cast<size_t>(reducer)];
}

std::string_view name_of(Reducer reducer) { return kReducers[static_cast<size_t>(reducer)]; }

std::optional<Reducer> reducer_named(std::string_view name) {
  for (size_t i = 0; i < kReducers.size(); ++i) {
    if (kReducers[i] == name) return static_cast<Reducer>(i);
  }
  return std::nullopt;
}

}  // namespace kiln
