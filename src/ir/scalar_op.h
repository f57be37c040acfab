#pragma once

#include <optional>
#include <string_view>

#include "model/dtype.h"

namespace kiln {

/// The functions of an elementwise node. Each target defines every one under the same name.
enum class ScalarOp : uint8_t {
  Cast,
  Select,
  Add,
  Sub,
  Mul,
  Div,
  Mod,
  Fmod,
  Pow,
  Min,
  Max,
  Neg,
  Abs,
  Sign,
  Sqrt,
  Rsqrt,
  Exp,
  Log,
  Sin,
  Cos,
  Tanh,
  Erf,
  Sigmoid,
  Gelu,
  GeluTanh,
  Floor,
  Ceil,
  Round,
  Equal,
  Less,
  LessEqual,
  IsNan,
  And,
  Or,
  Not,
};

struct ScalarTraits {
  enum Domain : uint8_t { Any, Numbers, Floats, Booleans };

  std::string_view name;
  int arity;
  Domain domain;
  bool is_predicate = false;

  bool accepts(DType dtype) const;
};

const ScalarTraits& traits_of(ScalarOp op);
std::optional<ScalarOp> scalar_op_named(std::string_view name);

enum class Reducer : uint8_t { Sum, Mean, Product, Min, Max };

std::string_view name_of(Reducer reducer);
std::optional<Reducer> reducer_named(std::string_view name);

}  // namespace kiln
