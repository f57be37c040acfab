#include "targets/cpu/elements.h"

#include <cstring>

#include "ir/scalar_math.h"
#include "model/elements.h"

namespace kiln::cpu {
namespace {

using enum ScalarOp;

template <class Visitor>
void with_held_type(DType held, const Visitor& visit) {
  if (held == DType::F32) return visit(float{});
  with_number_type(held, visit);
}

/// Bool stands for any type that has no vector conversion to float32.
template <class T>
constexpr DType kIntegerOf = std::is_same_v<T, int8_t>    ? DType::I8
                             : std::is_same_v<T, uint8_t> ? DType::U8
                             : std::is_same_v<T, int32_t> ? DType::I32
                                                          : DType::Bool;

template <class From, class To>
void convert_run(const void* from, int64_t from_step, void* to, int64_t to_step, int64_t count) {
  const auto* source = static_cast<const char*>(from);
  auto* target = static_cast<char*>(to);
  if (from_step == 1 && to_step == 1) {
    constexpr DType kNarrow =
        std::is_same_v<From, Float16> || std::is_same_v<To, Float16> ? DType::F16 : DType::BF16;
    if constexpr (std::is_same_v<From, To>) {
      return void(std::memmove(to, from, count * sizeof(To)));
    } else if constexpr (std::is_class_v<From> && sizeof(From) == 2 && std::is_same_v<To, float>) {
      return vector_kernels().widen(kNarrow, source, static_cast<float*>(to), count);
    } else if constexpr (std::is_class_v<To> && sizeof(To) == 2 && std::is_same_v<From, float>) {
      return vector_kernels().narrow(kNarrow, static_cast<const float*>(from), target, count);
    } else if constexpr (kIntegerOf<From> != DType::Bool && std::is_same_v<To, float>) {
      return vector_kernels().widen_integers(kIntegerOf<From>, source, static_cast<float*>(to),
                                             count);
    }
  }
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, source + i * from_step * int64_t{sizeof(From)}, sizeof(From));
    const To result = convert<To>(value);
    std::memcpy(target + i * to_step * int64_t{sizeof(To)}, &result, sizeof(To));
  }
}

template <DType To>
void saturate_run(const void* from, int64_t from_step, void* to, int64_t to_step, int64_t count) {
  const auto* source = static_cast<const float*>(from);
  auto* target = static_cast<char*>(to);
  if constexpr (To == DType::F8E4M3FN) {
    static const Converter put = converter(DType::F64, To);
    for (int64_t i = 0; i < count; ++i) {
      const double quantised = saturate(source[i * from_step], To);
      put(&quantised, 1, target + i * to_step, 1, 1);
    }
  } else if (from_step == 1 && to_step == 1) {
    vector_kernels().saturate(To, source, target, count);
  } else {
    constexpr int64_t kPiece = 64;
    std::array<float, kPiece> floats;
    std::array<char, kPiece> quantised;
    for (int64_t first = 0; first < count; first += kPiece) {
      const int64_t length = std::min(kPiece, count - first);
      for (int64_t i = 0; i < length; ++i) floats[i] = source[(first + i) * from_step];
      vector_kernels().saturate(To, floats.data(), quantised.data(), length);
      for (int64_t i = 0; i < length; ++i) target[(first + i) * to_step] = quantised[i];
    }
  }
}

/// What indices, masks and norms are made of is spelled out, so that it is inlined.
template <ScalarOp Function, class T>
auto apply(T a, T b) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
  if constexpr (Function == Equal || Function == Less || Function == LessEqual) {
    return static_cast<float>(Function == Equal ? a == b : Function == Less ? a < b : a <= b);
  } else if constexpr (Function == IsNan) {
    return static_cast<float>(std::isnan(a));
  } else if constexpr (Function == Rsqrt && std::is_same_v<T, double>) {
    return 1 / std::sqrt(a);
  } else if constexpr (Function == Div && std::is_same_v<T, double>) {
    return a / b;
  } else if constexpr (Function == Add || Function == Sub || Function == Mul) {
    const auto x = static_cast<Wrapping>(a), y = static_cast<Wrapping>(b);
    return static_cast<T>(Function == Add ? x + y : Function == Sub ? x - y : x * y);
  } else {
    return static_cast<T>(
        apply_scalar<std::conditional_t<std::is_integral_v<T>, T, double>>(Function, a, b, 0));
  }
}

template <ScalarOp Function, class T>
void apply_to_grid(const Grid& result, const std::array<Grid, 3>& operands, Extent extent) {
  const Grid &left = operands[0], &right = operands[1].data ? operands[1] : left;
  const int64_t a_step = left.by_lane, b_step = right.by_lane;
  for (int64_t row = 0; row < extent.rows; ++row) {
    const T *a = left.row<T>(row), *b = right.row<T>(row);
    auto* to = result.row<decltype(apply<Function>(*a, *b))>(row);
    for (int64_t i = 0; i < extent.lanes; ++i)
      to[i] = apply<Function>(a[i * a_step], b[i * b_step]);
  }
}

template <class T>
void select_in_grid(const Grid& result, const std::array<Grid, 3>& operands, Extent extent) {
  const auto [truths, yes, no] = operands;
  for (int64_t row = 0; row < extent.rows; ++row) {
    const float* truth = truths.row<float>(row);
    const T *a = yes.row<T>(row), *b = no.row<T>(row);
    T* const to = result.row<T>(row);
    for (int64_t i = 0; i < extent.lanes; ++i)
      to[i] = truth[i * truths.by_lane] != 0 ? a[i * yes.by_lane] : b[i * no.by_lane];
  }
}

template <class T, size_t... Functions>
GridFunction scalar_function(ScalarOp function, std::index_sequence<Functions...>) {
  static constexpr std::array kAll = {&apply_to_grid<static_cast<ScalarOp>(Functions), T>...};
  return function == Select ? select_in_grid<T> : kAll[static_cast<size_t>(function)];
}

}  // namespace

DType held_as(DType stored) {
  if (stored == DType::F64 || stored == DType::U64) return stored;
  return is_integer(stored) ? DType::I64 : DType::F32;
}

Converter converter(DType from, DType to) {
  Converter found = nullptr;
  if (held_as(from) == from) {
    with_held_type(from, [&]<class From>(From) {
      with_storage_type(to, [&]<class To>(To) { found = convert_run<From, To>; });
    });
  } else {
    with_held_type(to, [&]<class To>(To) {
      with_storage_type(from, [&]<class From>(From) { found = convert_run<From, To>; });
    });
  }
  return found;
}

Converter saturator(DType to) {
  return to == DType::I8   ? saturate_run<DType::I8>
         : to == DType::U8 ? saturate_run<DType::U8>
                           : saturate_run<DType::F8E4M3FN>;
}

GridFunction grid_function(ScalarOp function, DType held) {
  GridFunction found = held == DType::F32   ? vector_kernels().function(function)
                       : held == DType::I64 ? vector_kernels().index_function(function)
                                            : nullptr;
  if (found) return found;
  with_held_type(held, [&]<class T>(T) {
    found = scalar_function<T>(function, std::make_index_sequence<static_cast<size_t>(Not) + 1>());
  });
  return found;
}

}  // namespace kiln::cpu
